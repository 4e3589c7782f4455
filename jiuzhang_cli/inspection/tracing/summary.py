"""Totals of a run, and its steps in groups whose number does not grow with the layers or the iterations."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from jiuzhang_cli.engine.plan import DTYPE_BYTES
from jiuzhang_cli.engine.scheduler import Event
from jiuzhang_cli.inspection.hardware.estimate import Estimate, time_json
from jiuzhang_cli.inspection.tracing.recorder import Record

# The caches' levels are kept for this many first iterations, and for the last.
FIRST_KEPT = 3


@cache
def group_name(pond: str) -> str:
    """`model.layers.7.mlp.down_proj.add` belongs to `model.layers.*.mlp`."""
    if match := re.match(r"(?P<stack>.*?)\.\d+\.(?P<sublayer>[^.]+)", pond):
        return f"{match['stack']}.*.{match['sublayer']}"
    return ".".join(pond.split(".")[:3])


@dataclass
class Totals:
    steps: int = 0
    seconds: float = 0.0
    flops: int = 0
    bytes: int = 0
    peak_bytes: int = 0
    largest_pond_bytes: int = 0

    def add(self, record: Record) -> None:
        (written,) = record["writes"]
        self.steps += 1
        self.seconds += record["seconds"]
        self.flops += record["flops"]
        self.bytes += record["bytes"]
        self.peak_bytes = max(self.peak_bytes, record["reserved_bytes"])
        self.largest_pond_bytes = max(self.largest_pond_bytes, written["level"] * DTYPE_BYTES[written["dtype"]])

    @classmethod
    def of(cls, parts: Collection["Totals"]) -> "Totals":
        return cls(
            steps=sum(part.steps for part in parts),
            seconds=sum(part.seconds for part in parts),
            flops=sum(part.flops for part in parts),
            bytes=sum(part.bytes for part in parts),
            peak_bytes=max((part.peak_bytes for part in parts), default=0),
            largest_pond_bytes=max((part.largest_pond_bytes for part in parts), default=0),
        )


@dataclass
class StepGroup:
    """The steps of a stage's first iteration whose ponds have one `group_name`."""

    steps: int = 0
    machines: list[str] = field(default_factory=list)
    last_written: Record = field(default_factory=dict)  # a cache only if the group wrote nothing else

    def add(self, record: Record) -> None:
        (written,) = record["writes"]
        self.steps += 1
        if record["machine"] not in self.machines:
            self.machines.append(record["machine"])
        if written["role"] != "cache" or not self.last_written:
            self.last_written = written


@dataclass
class StageSummary:
    machines: dict[str, Totals] = field(default_factory=lambda: defaultdict(Totals))
    iterations: int = 0
    groups: dict[str, StepGroup] = field(default_factory=dict)  # in the order of their last steps
    caches: set[str] = field(default_factory=set)
    recurrent_states: set[str] = field(default_factory=set)
    last_cache_written: dict[int, Record] = field(default_factory=dict)  # by iteration
    output_levels: dict[str, set[int]] = field(default_factory=dict)  # by pond

    @property
    def totals(self) -> Totals:
        return Totals.of(self.machines.values())

    def add(self, record: Record, is_recurrent: bool) -> None:
        """`is_recurrent` says that the step writes a state without positions."""
        (written,) = record["writes"]
        iteration = record["iteration"]
        self.machines[record["machine"]].add(record)
        self.iterations = iteration + 1
        if is_recurrent:
            self.recurrent_states.add(written["pond"])
        elif written["role"] == "cache":
            self.caches.add(written["pond"])
            self.last_cache_written[iteration] = written
            if iteration > FIRST_KEPT:
                self.last_cache_written.pop(iteration - 1, None)
        if written["role"] == "output":
            self.output_levels.setdefault(written["pond"], set()).add(written["level"])
        if iteration == 0:
            name = group_name(written["pond"])
            group = self.groups.pop(name, None) or StepGroup()
            group.add(record)
            self.groups[name] = group


class Summary:
    def __init__(self) -> None:
        self.stages: dict[str, StageSummary] = defaultdict(StageSummary)
        self.facts: dict[str, Any] = {}  # about the run as a whole
        self.estimate: Estimate | None = None

    def __call__(self, record: Record, event: Event) -> None:
        written = event.stage.plan.pond[event.step.write]
        self.stages[record["stage"]].add(record, is_recurrent=written.state_kind == "recurrent")

    @property
    def totals(self) -> Totals:
        return Totals.of([stage.totals for stage in self.stages.values()])

    @property
    def machines(self) -> dict[str, Totals]:
        by_machine = defaultdict(list)
        for stage in self.stages.values():
            for name, totals in stage.machines.items():
                by_machine[name].append(totals)
        return {name: Totals.of(parts) for name, parts in by_machine.items()}

    def as_json(self) -> dict[str, Any]:
        stages = [
            {"name": name, "iterations": stage.iterations, **vars(stage.totals)} for name, stage in self.stages.items()
        ]
        estimate = {}
        if self.estimate:
            estimate = self.estimate.as_json()
            stages = [stage | time_json(self.estimate.stages[stage["name"]]) for stage in stages]
        machines = [{"name": name, **vars(totals)} for name, totals in self.machines.items()]
        return {**self.facts, **vars(self.totals), **estimate, "stages": stages, "machines": machines}
