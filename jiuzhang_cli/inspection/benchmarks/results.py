"""A benchmark's samples, summed up."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import isfinite
from statistics import fmean, median

import numpy as np

from jiuzhang_cli.errors import RunError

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
