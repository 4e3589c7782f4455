"""A benchmark's report as text."""

from collections import defaultdict
from typing import Any

from jiuzhang_cli.inspection.benchmarks.results import SHARE
from jiuzhang_cli.inspection.tables import WIDTH, table, wrapped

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
