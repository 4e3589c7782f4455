"""Totals of a run, and its steps folded so that their number does not follow the layers or the iterations."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from jiuzhang_cli.engine.plan import DTYPE_BYTES
from jiuzhang_cli.inspection.tracing.recorder import Record

# Of a series that grows with the iterations, this many first entries are kept, and the last.
FIRST_KEPT = 3


@cache
def family(pond: str) -> str:
    """`model.layers.7.mlp.down_proj.add` belongs to `model.layers.*.mlp`."""
    match = re.match(r"(.*?)\.\d+\.([^.]+)", pond)
    return f"{match[1]}.*.{match[2]}" if match else ".".join(pond.split(".")[:3])


@dataclass
class Totals:
    steps: int = 0
    seconds: float = 0.0
    flops: int = 0
    bytes: int = 0
    peak_bytes: int = 0
    largest_pond_bytes: int = 0

    def add(self, record: Record) -> None:
        self.steps += 1
        self.seconds += record["seconds"]
        self.flops += record["flops"]
        self.bytes += record["bytes"]
        self.peak_bytes = max(self.peak_bytes, record["reserved_bytes"])
        (written,) = record["writes"]
        self.largest_pond_bytes = max(self.largest_pond_bytes, written["level"] * DTYPE_BYTES[written["dtype"]])


@dataclass
class Fold:
    """The steps of one family in a stage's first iteration, and the last pond that they wrote."""

    steps: int = 0
    machines: dict[str, None] = field(default_factory=dict)
    last: Record = field(default_factory=dict)


@dataclass
class StageSummary:
    totals: Totals = field(default_factory=Totals)
    iterations: int = 0
    folds: dict[str, Fold] = field(default_factory=dict)
    caches: set[str] = field(default_factory=set)
    cache_levels: dict[int, Record] = field(default_factory=dict)  # by iteration
    outputs: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))  # the levels that each has had


class Summary:
    def __init__(self) -> None:
        self.totals = Totals()
        self.stages: dict[str, StageSummary] = defaultdict(StageSummary)
        self.machines: dict[str, Totals] = defaultdict(Totals)
        self.facts: dict[str, Any] = {}

    def __call__(self, record: Record, _: object) -> None:
        stage, written, iteration = self.stages[record["stage"]], record["writes"][0], record["iteration"]
        for totals in (self.totals, stage.totals, self.machines[record["machine"]]):
            totals.add(record)
        stage.iterations = iteration + 1
        if written["role"] == "cache":
            stage.caches.add(written["pond"])
            stage.cache_levels[iteration] = written
            if iteration > FIRST_KEPT:
                stage.cache_levels.pop(iteration - 1, None)
        elif written["role"] == "output":
            stage.outputs[written["pond"]].add(written["level"])
        if iteration == 0:
            name = family(written["pond"])
            stage.folds[name] = fold = stage.folds.pop(name, None) or Fold()  # ordered by each family's last step
            fold.steps, fold.machines[record["machine"]] = fold.steps + 1, None
            fold.last = fold.last if written["role"] == "cache" and fold.last else written

    def as_json(self) -> dict[str, Any]:
        stages = [{"name": name, "iterations": s.iterations, **vars(s.totals)} for name, s in self.stages.items()]
        machines = [{"name": name, **vars(totals)} for name, totals in self.machines.items()]
        return self.facts | vars(self.totals) | {"stages": stages, "machines": machines}
