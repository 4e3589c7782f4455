"""Totals of a run, and its steps in groups whose number does not grow with the layers or the iterations."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from jiuzhang_cli.engine.plan import DTYPE_BYTES, Plan
from jiuzhang_cli.engine.scheduler import Event
from jiuzhang_cli.inspection.hardware.estimate import Estimate, time_json
from jiuzhang_cli.inspection.tracing.folding import groups
from jiuzhang_cli.inspection.tracing.log_format import Record

# The caches' levels are kept for this many first iterations, and for the last.
FIRST_KEPT = 3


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


class GroupSummary(NamedTuple):
    """A group of steps, as they ran in a stage's first iteration."""

    name: str
    stack: str
    machines: list[str]
    written: Record  # the pond that stands for the group
    steps: int


@dataclass
class StageSummary:
    plan: Plan  # of its first iteration
    machines: dict[str, Totals] = field(default_factory=lambda: defaultdict(Totals))
    iterations: int = 0
    first_written: list[Record] = field(default_factory=list)  # by each step of the first iteration
    caches: set[str] = field(default_factory=set)
    recurrent_states: set[str] = field(default_factory=set)
    last_cache_written: dict[int, Record] = field(default_factory=dict)  # by iteration
    output_levels: dict[str, set[int]] = field(default_factory=dict)  # by pond

    @property
    def totals(self) -> Totals:
        return Totals.of(self.machines.values())

    @cached_property
    def groups(self) -> list[GroupSummary]:
        found = []
        for group in groups(self.plan):
            machines = list(dict.fromkeys(self.plan.steps[index].machine for index in group.steps))
            written = self.first_written[group.shown]
            found.append(GroupSummary(group.name, group.stack, machines, written, len(group.steps)))
        return found

    def add(self, record: Record, is_recurrent: bool) -> None:
        """Count one step. `is_recurrent` says that it writes a state without positions."""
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
            self.first_written.append(written)


class Summary:
    def __init__(self) -> None:
        self.stages: dict[str, StageSummary] = {}
        self.facts: dict[str, Any] = {}  # about the run as a whole
        self.estimate: Estimate | None = None

    def __call__(self, record: Record, event: Event) -> None:
        written = event.stage.plan.pond[event.step.write]
        if record["stage"] not in self.stages:
            self.stages[record["stage"]] = StageSummary(event.stage.plan)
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
