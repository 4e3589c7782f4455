"""A benchmark's results, and their comparison with an earlier one's."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any

import numpy as np

from jiuzhang_cli.errors import UsageError

FORMAT = 1
OURS = "jz"
# Conditions that may differ between a baseline and a run, as finding what they changed is the point.
FREE_CONDITIONS = ("versions", "runs")


@dataclass(frozen=True)
class Result:
    """Every unit is one in which less is better. Another engine's `ratio` is its typical figure over ours."""

    name: str
    engine: str
    unit: str
    p50: float
    p95: float
    p99: float
    samples: int
    runs: list[float]  # each run's mean
    typical: float  # their median
    ratio: float | None
    share_of_limit: float | None  # the least time that bandwidth and matrix rate allow, over the typical time


def summarise(
    name: str, engine: str, unit: str, runs: Sequence[Sequence[float]], ours: Result | None, limit: float | None = None
) -> Result:
    samples, means = [sample for run in runs for sample in run], list(map(fmean, runs))
    p50, p95, p99 = np.percentile(samples, [50, 95, 99]).tolist()
    typical = median(means)
    ratio = typical / ours.typical if ours and ours.typical else None
    return Result(name, engine, unit, p50, p95, p99, len(samples), means, typical, ratio, limit and limit / typical)


@dataclass(frozen=True)
class Baseline:
    origin: str
    conditions: dict[str, Any]
    runs: dict[str, list[float]]  # of our own results, by name

    @classmethod
    def read(cls, report: Any, origin: str) -> "Baseline":
        try:
            if report["format"] != FORMAT:
                raise UsageError(f"{origin} is in format {report['format']}, and this jz reads {FORMAT}. Upgrade jz.")
            runs = {r["name"]: [float(mean) for mean in r["runs"]] for r in report["results"] if r["engine"] == OURS}
            if runs and all(means and np.isfinite(means).all() for means in runs.values()):
                return cls(origin, dict(report["conditions"]), runs)
        except (LookupError, TypeError, ValueError):
            pass
        raise UsageError(f"{origin} is not a benchmark report. `jz bench --json` writes one.")

    def check_comparable(self, conditions: dict[str, Any]) -> None:
        for key, now in conditions.items():
            if key not in FREE_CONDITIONS and (then := self.conditions.get(key, now)) != now:
                raise UsageError(f"{self.origin} is not comparable: its {key} is {then}, and this run's is {now}.")

    def changes(self, results: Sequence[Result], allowed_percent: float) -> list[dict[str, Any]]:
        """A slowdown counts if it passes the allowance, and the middle halves of the two sets of runs are apart."""
        changes = []
        for result in results:
            if result.engine == OURS and (before := self.runs.get(result.name)) and median(before) > 0:
                percent = 100 * (result.typical / median(before) - 1)
                is_clear = np.percentile(result.runs, 25) > np.percentile(before, 75)
                verdict = {"percent": percent, "regressed": bool(percent > allowed_percent and is_clear)}
                changes.append({"name": result.name, "before": median(before), "after": result.typical} | verdict)
        return changes
