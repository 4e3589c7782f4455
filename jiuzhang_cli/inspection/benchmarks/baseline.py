"""An earlier report, and what has changed since. It must cover the same figures under the same conditions."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from math import isfinite
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.inspection.benchmarks.results import FORMAT, OURS, Result

# Conditions that may differ between a baseline and a run, as finding what they changed is the point.
# The cache's type follows from the version and the other conditions.
FREE_CONDITIONS = ("versions", "runs", "cache")
# A report states these only if its run had them. Any other that a baseline lacks is newer than the baseline.
UNSTATED_CONDITIONS = {"lora": "none", "reference": "none"}


class Change(NamedTuple):
    name: str
    before: float
    after: float
    percent: float | None  # None for a rise from zero
    regressed: bool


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
            return cls(origin, dict(report["conditions"]), _our_runs(report["results"]))
        except (LookupError, TypeError, ValueError, OverflowError) as error:
            raise UsageError(f"{origin} is not a benchmark report. `jz bench --json` writes one.") from error

    def check_conditions(self, conditions: dict[str, Any]) -> None:
        earlier = UNSTATED_CONDITIONS | self.conditions
        for key, now in (UNSTATED_CONDITIONS | conditions).items():
            then = earlier.get(key, now)
            if then != now and key not in FREE_CONDITIONS:
                raise UsageError(f"{self.origin} is not comparable: its {key} is {then}, and this run's is {now}.")

    def check_figures(self, names: Collection[str], partial: bool) -> None:
        """Refuse a baseline whose figures are not this run's `names`, since the odd ones would go unchecked."""
        if self.runs.keys().isdisjoint(names):
            raise UsageError(
                f"{self.origin} has none of this run's figures ({', '.join(names)}). Record the baseline again."
            )
        if partial:
            return
        advice = "Record the baseline again, or add `partial` to compare the rest."
        if unmeasured := [name for name in self.runs if name not in names]:
            raise UsageError(f"{self.origin} has figures that this run lacks: {', '.join(unmeasured)}. {advice}")
        if unrecorded := [name for name in names if name not in self.runs]:
            raise UsageError(f"{self.origin} lacks some of this run's figures: {', '.join(unrecorded)}. {advice}")

    def changes(self, results: Sequence[Result], allowed_percent: float) -> list[Change]:
        ours = [result for result in results if result.engine == OURS and result.name in self.runs]
        return [_change(result, self.runs[result.name], allowed_percent) for result in ours]


def _our_runs(results: Any) -> dict[str, list[float]]:
    runs = {}
    for result in results:
        if result["engine"] != OURS:
            continue
        name = str(result["name"])
        means = [float(mean) for mean in result["runs"]]
        if name in runs or not means or not all(map(isfinite, means)):
            raise ValueError(f"bad result {name}")
        runs[name] = means
    if not runs:
        raise ValueError("no results of ours")
    return runs


def _change(result: Result, earlier_runs: list[float], allowed_percent: float) -> Change:
    """Judge a figure. A rise counts if it passes the allowance, and the middle halves of the runs are apart."""
    before = median(earlier_runs)
    after = result.typical
    percent = _percent_rise(before, after)
    is_too_large = percent is None or percent > allowed_percent
    is_clear = np.percentile(result.runs, 25) > np.percentile(earlier_runs, 75)
    return Change(result.name, before, after, percent, bool(is_too_large and is_clear))


def _percent_rise(before: float, after: float) -> float | None:
    if before > 0:
        return 100 * (after / before - 1)
    return None if after > 0 else 0.0
