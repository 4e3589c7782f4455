"""A benchmark's samples, summed up and laid out as text."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from math import isfinite
from statistics import fmean, median
from typing import Any

import numpy as np

from jiuzhang_cli.errors import RunError
from jiuzhang_cli.inspection.tables import WIDTH, table, wrapped

FORMAT = 1
OURS = "jz"
WHOLE_COMMAND = "whole command"
SHARE = "%"
COSINE_GAP = "1 - lowest cosine"  # between a text's vector and our exact one
# Every other figure is in milliseconds. In each unit, less is better.
UNITS = {
    "prefill": "ms/token",
    "decode": "ms/token",
    "answer": "ms/token",
    "embed": "ms/token",
    COSINE_GAP: "",
    "wrong guesses": SHARE,
    "peak memory": "MB",
    "weights": "MB",
    "KL divergence": "nats",
    "top-1 disagreement": SHARE,
}

# One run's samples, by the name of the figure.
Figures = dict[str, list[float]]


@dataclass(frozen=True)
class Result:
    """One engine's samples of one figure."""

    name: str
    engine: str
    unit: str
    p50: float
    p95: float
    p99: float
    samples: int
    runs: list[float]  # each run's mean
    typical: float  # their median
    ratio: float | None  # another engine's typical figure over ours
    share_of_limit: float | None  # the least time that bandwidth and matrix rate allow, over the typical time


def summarise(
    name: str, engine: str, runs: Sequence[Sequence[float]], ours: Result | None = None, limit: float | None = None
) -> Result:
    """Sum up one engine's samples of a figure. A share's are all or nothing, so its percentiles are of its runs."""
    samples = [sample for run in runs for sample in run]
    if not all(map(isfinite, samples)):
        raise RunError(f"The {name} of {engine} is NaN or infinite. The weights may be damaged.")
    unit = UNITS.get(name, "ms")
    means = [fmean(run) for run in runs]
    p50, p95, p99 = np.percentile(means if unit == SHARE else samples, [50, 95, 99]).tolist()
    typical = median(means)
    return Result(
        name=name,
        engine=engine,
        unit=unit,
        p50=p50,
        p95=p95,
        p99=p99,
        samples=len(samples),
        runs=means,
        typical=typical,
        ratio=typical / ours.typical if ours and ours.typical else None,
        share_of_limit=limit / typical if limit else None,
    )


HEADINGS = ["", "typical", "p50", "p95", "p99", "samples", "tokens/s", "over jz", "of limit"]


def as_text(report: dict[str, Any]) -> str:
    lines = []
    for label, levels in report.get("largest_pixel_difference", {}).items():
        lines.append(f"The picture from {label} differs from ours by at most {levels}/255.")
    for label, size in report.get("batch_sizes", {}).items():
        lines.append(f"{label} was fastest in batches of {size}.")
    for change in report.get("baseline", ()):
        verdict = "WORSE" if change["regressed"] else "ok   "
        lines.append(f"{verdict} {change['name']}: {change_text(change)} on the baseline")
    if limits := report.get("limits"):
        gigabytes = limits["bytes_per_second"] / 1e9
        gigaflops = limits["flops_per_second"] / 1e9
        lines.append(f"limits: {gigabytes:.1f} GB/s, {gigaflops:.0f} GFLOP/s")
    for name, value in report["conditions"].items():
        shown = ", ".join(f"{package} {number}" for package, number in value.items()) if name == "versions" else value
        lines.append(f"{name}: {shown}")
    return _results_table(report["results"]) + "\n" + "".join(wrapped(line, indent=2) for line in lines)


def change_text(change: dict[str, Any]) -> str:
    if change["percent"] is None:
        return f"{figure_text(change['after'])}, up from 0"
    return f"{change['percent']:+.1f}%"


def figure_text(figure: float) -> str:
    return f"{figure:.0f}" if figure >= 100 else f"{figure:.3g}"


def _results_table(results: list[dict[str, Any]]) -> str:
    """Lay out each figure under its name and unit, with a row for each engine."""
    by_figure = defaultdict(list)
    for result in results:
        by_figure[f"{result['name']}, {result['unit']}"].append(_result_row(result))
    rows = [HEADINGS]
    for figure, engines in by_figure.items():
        rows += [[figure, *[""] * (len(HEADINGS) - 1)], *engines]
    return table(rows, left=1, width=WIDTH)


def _result_row(result: dict[str, Any]) -> list[str]:
    percentiles = ["" if result["unit"] == SHARE else figure_text(result[key]) for key in ("p50", "p95", "p99")]
    return [
        f"  {result['engine']}",
        figure_text(result["typical"]),
        *percentiles,
        str(result["samples"]),
        f"{1000 / result['typical']:.1f}" if result["unit"] == "ms/token" else "",
        f"{result['ratio']:.2f}x" if result["ratio"] else "",
        f"{result['share_of_limit']:.0%}" if result["share_of_limit"] else "",
    ]
