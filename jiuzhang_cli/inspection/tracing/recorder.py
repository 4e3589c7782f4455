"""The observer: turns each step that the scheduler runs into a record, and hands it to whoever is listening."""

import re
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from jiuzhang_cli.engine.buffers import Buffer
from jiuzhang_cli.engine.machine import MACHINES, Cost
from jiuzhang_cli.engine.memory import arena_bytes, lifetimes
from jiuzhang_cli.engine.plan import Attributes, Spec
from jiuzhang_cli.engine.scheduler import Event, Stage
from jiuzhang_cli.engine.streaming import streaming_bytes
from jiuzhang_cli.errors import RunError
from jiuzhang_cli.inspection.tracing.log_format import Record
from jiuzhang_cli.inspection.tracing.log_writing import LogWriter

if TYPE_CHECKING:
    from torch import Tensor


def filled_tensor(event: Event, name: str) -> "Tensor":
    """Give the values in use as a tensor, in the pond's own type and on its device."""
    import torch

    tensor: Tensor = _filled(event, name, Buffer.torch, torch.cat)
    return tensor


def filled_array(event: Event, name: str) -> np.ndarray:
    """Give the values in use as an array.

    A GPU's pond or a bfloat16 cache must be copied, so Torch cuts it first. Only a run on Torch has either.
    """
    pond = event.stage.plan.pond[name]
    if not event.stage.stream.weight_cache.device.is_host or (pond.role, pond.dtype) == ("cache", "bfloat16"):
        return Buffer.of(filled_tensor(event, name)).numpy()
    array: np.ndarray = _filled(event, name, Buffer.numpy, np.concatenate)
    return array


def _filled(event: Event, name: str, values_of: Callable[[Buffer], Any], join: Callable[[list[Any], int], Any]) -> Any:
    stage = event.stage
    pond = stage.plan.pond[name]
    if name in stage.stream.ponds:
        return values_of(stage.stream.fetch(pond))
    if pond.role == "cache":
        _, buffer, pages = stage.caches.states[name]
        return join(pages.filled(values_of(buffer)), pages.joining_axis)
    values = values_of(event.buffers[name])
    return join([values] * pond.copies, 0) if pond.copies > 1 else values


Listener = Callable[[Record, Event], None]


class StageMemory(NamedTuple):
    arena_bytes: int
    live_bytes: list[int]  # of the arena, at each step
    streaming_bytes: int


def stage_memory(stage: Stage) -> StageMemory:
    plan = stage.plan
    device = stage.stream.weight_cache.device
    changes = [0] * (len(plan.steps) + 2)
    for name, (first, last) in lifetimes(plan).items():
        changes[first] += plan.specs[name].nbytes
        changes[last + 1] -= plan.specs[name].nbytes
    streamed = {name: pond.spec.nbytes for name, pond in stage.stream.ponds.items()}
    return StageMemory(
        arena_bytes=arena_bytes(plan, device.shares_arena),
        live_bytes=list(accumulate(changes)),
        streaming_bytes=streaming_bytes(plan, streamed, device.is_host),
    )


def filled_spec(event: Event, name: str) -> Spec:
    """Give a pond's spec in this run. A cache counts for its pages in use."""
    if event.stage.plan.pond[name].role == "cache":
        return event.stage.caches.states[name].filled_spec()
    return event.buffers[name].spec


def cost_of(event: Event) -> Cost:
    step = event.step
    return _cost(step.machine, tuple(filled_spec(event, name) for name in step.reads), step.attributes)


@lru_cache
def _cost(machine: str, reads: tuple[Spec, ...], attributes: Attributes) -> Cost:
    """Count a machine's cost. The answer is cached, as each layer asks what the one before it did."""
    return MACHINES[machine].cost(reads, dict(attributes))


class Recorder:
    """Makes each step's record. Memory is counted from the plans, so a dry run gives the same figures."""

    def __init__(
        self, listeners: Sequence[Listener], stats: bool, kept: Collection[str] = (), logs: Sequence[LogWriter] = ()
    ) -> None:
        """Log the `kept` ponds as the scratch that they would otherwise be, so that any two logs compare."""
        self.kept = kept
        self.logs = logs
        self.listeners = listeners
        self.stats = stats
        self.weights: dict[object, int] = {}  # the size of each that any stage has read
        self.weight_bytes = 0
        self.held_bytes = 0  # of the weights that are in memory now
        self.cache_bytes = 0
        self.most_cache_bytes = 0
        self.reserved_bytes = 0
        self._stages: WeakKeyDictionary[Stage, StageMemory] = WeakKeyDictionary()
        self._run: tuple[str, int] | None = None
        # A step that touches no cache has the same record in each run on the same shapes, but for its time and values.
        self._binding_number = -1
        self._lasting_records: dict[int, Record] = {}
        self._live_in_arena: list[int] = []

    def __call__(self, event: Event) -> None:
        run = (event.stage.name, event.iteration)
        if run != self._run:
            self._run = run
            self._begin_run(event)
        record = (self._lasting_records.get(event.index) or self._describe(event)).copy()
        record["stage"], record["iteration"] = run
        record["seconds"] = event.seconds
        record["live_bytes"] = self.held_bytes + self.cache_bytes + self._live_in_arena[event.index]
        record["reserved_bytes"] = self.reserved_bytes
        record["weight_bytes"] = self.held_bytes
        record["cache_bytes"] = self.cache_bytes
        values = filled_array(event, event.step.write) if self.stats else None
        has_bad_value = values is not None and not np.isfinite(values).all()
        for log in self.logs:
            log.add(record, values)
        for listener in self.listeners:
            listener(record, event)
        if has_bad_value:
            raise first_bad_value(event)

    def _begin_run(self, event: Event) -> None:
        self._count_memory(event.stage)
        self._live_in_arena = self._stages[event.stage].live_bytes
        self.most_cache_bytes = max(self.most_cache_bytes, self.cache_bytes)
        if event.binding_number != self._binding_number:
            self._binding_number = event.binding_number
            self._lasting_records = {}

    def _describe(self, event: Event) -> Record:
        step = event.step
        cost = cost_of(event)
        record: Record = {
            "stage": event.stage.name,
            "iteration": event.iteration,
            "step": event.index,
            "domain": event.stage.plan.domain,
            "action": step.action,
            "machine": step.machine,
            "reads": step.reads,
            "writes": [self._written(event)],
            "flops": cost.flops,
            "bytes": cost.bytes,
        }
        if step.replaces:
            record["replaces"] = step.replaces
        if event.stage.caches.states.keys().isdisjoint((*step.reads, step.write)):
            self._lasting_records[event.index] = record
        return record

    def _written(self, event: Event) -> Record:
        pond = event.stage.plan.pond[event.step.write]
        written: Record = {
            "pond": pond.name,
            "role": "scratch" if pond.name in self.kept else pond.role,
            "shape": list(filled_spec(event, pond.name).shape),
            "dtype": pond.dtype,
            "level": event.level,
            "capacity": pond.capacity,
        }
        if pond.copies > 1:
            written["copies"] = pond.copies
        if pond.window:
            written["dropped"] = event.stage.caches.states[pond.name].pages.dropped
        return written

    def _count_memory(self, stage: Stage) -> None:
        plan = stage.plan
        if stage not in self._stages:
            self._stages[stage] = stage_memory(stage)
            self.weights |= {(stage.model, plan.domain, pond.name): pond.spec.nbytes for pond in plan.having("weight")}
            self.weight_bytes = sum(self.weights.values())
        self.cache_bytes = sum(caches.nbytes for caches in {alive.caches for alive in self._stages})
        weight_caches = {alive.stream.weight_cache for alive in self._stages}
        self.held_bytes = sum(cache.nbytes for cache in weight_caches) + self._stages[stage].streaming_bytes
        arenas = sum(memory.arena_bytes for memory in self._stages.values())
        self.reserved_bytes = self.held_bytes + self.cache_bytes + arenas


def first_bad_value(event: Event) -> RunError:
    """Make the error for a step that has just written a NaN or an infinity, with the likely cause."""
    step = event.step
    where = f"stage {event.stage.name}, iteration {event.iteration}, step {event.index}"
    if layer := re.match(r".*\.\d+(?=\.)", step.write):
        where += f", layer {layer[0]}"
    causes = []
    for name in step.reads:
        if name != step.write and not np.isfinite(filled_array(event, name)).all():
            role = "weight" if event.stage.plan.pond[name].role == "weight" else "input"
            causes.append(f"Its {role} {name} was already bad.")
    cause = " ".join(causes) or "Its inputs and weights were finite, so it overflowed here."
    return RunError(f"The first NaN or infinity is in pond {step.write} ({where}, machine {step.machine}).\n{cause}")
