"""Building a picture's plans once, running them, and keeping their stages for the next picture where there is room."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple, TypeVarTuple

import numpy as np

from jiuzhang_cli.checkpoints.parts import Part
from jiuzhang_cli.checkpoints.sources.source import Source
from jiuzhang_cli.checkpoints.weights import manifest
from jiuzhang_cli.engine.buffers import Array, Buffer, spec_of
from jiuzhang_cli.engine.caches import Caches
from jiuzhang_cli.engine.memory import arena_bytes, shared_bytes
from jiuzhang_cli.engine.plan import Plan, Shape, Spec
from jiuzhang_cli.engine.scheduler import Stage
from jiuzhang_cli.engine.weights import Weights
from jiuzhang_cli.errors import not_finite
from jiuzhang_cli.runtime.loading import Adapter
from jiuzhang_cli.runtime.session import Session, Timings

if TYPE_CHECKING:
    from jiuzhang_cli.multimodal.editing import PictureEditor

Sizes = TypeVarTuple("Sizes")

# Enough for a request with the most references, each of another size.
MOST_PLANS = 32


class PlanCache:
    """Gives the same plan object for the same sizes, by which the runner knows a stage that it has kept."""

    def __init__(self) -> None:
        self._plans: dict[Hashable, Plan] = {}  # the most recently used comes last

    def get(self, build: Callable[[*Sizes], Plan], *sizes: *Sizes) -> Plan:
        """Return `build(*sizes)`, which is called only if no recent plan has these sizes."""
        key = (build, sizes)
        plan = self._plans.pop(key, None) or build(*sizes)
        self._plans[key] = plan
        if len(self._plans) > MOST_PLANS:
            del self._plans[next(iter(self._plans))]
        return plan


class LoadedPlan(NamedTuple):
    plan: Plan
    weights: Weights
    stage: Stage


class Runner:
    """Loads each plan when it first runs.

    If the stages are not kept, it holds only what the budget counts on: the loop's plans together, any other alone.
    """

    def __init__(self, source: Source, session: Session) -> None:
        self.source = source
        self.session = session
        self.timings = Timings(session.device)
        self.caches = Caches()
        self.editor: PictureEditor | None = None  # whose parts have been arranged
        self._weights: dict[str, Weights] = {}  # by domain
        self._loaded: dict[int, LoadedPlan] = {}  # by the plan's id, since hashing a plan takes too long for each step
        self._adapted: dict[int, Plan] = {}  # each plan with a LoRA's steps, by the id of the plan without them
        self._keeps_stages = False
        self._arranged_plans: list[Plan] = []
        self._arranged_with: tuple[Adapter, bool, list[Source | None]] | None = None

    def arrange(self, parts: Sequence[Part], adapt: Adapter, advice: str, may_keep: bool) -> None:
        """Check that these parts fit, and open their weights. Keep any stages that they can use again."""
        plans = plans_of(parts)
        arrangement = (adapt, may_keep, [part.source for part in parts])
        if _ids(plans) == _ids(self._arranged_plans) and arrangement == self._arranged_with:
            return
        self._arranged_with = None
        self._drop_unless_used_by(plans)
        opened = self.session.weights.load(self.source, parts, advice, adapt)
        self._weights = {part.domain: weights for part, weights in zip(parts, opened, strict=True)}
        self._keeps_stages = may_keep and self._has_room_for_every_stage(parts)
        for key, loaded in list(self._loaded.items()):
            if not self._keeps_stages or loaded.weights is not self._weights[loaded.plan.domain]:
                del self._loaded[key]
        pairs = (pair for part in parts for pair in zip(part.unadapted, part.plans, strict=False))
        self._adapted = {id(before): after for before, after in pairs}
        self._arranged_plans = plans
        self._arranged_with = arrangement

    def release(self) -> None:
        self._drop_unless_used_by([])
        self._arranged_with = None

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Add the time inside to `timings[name]`, and at the end free the stages that are not kept."""
        try:
            with self.timings.of(name):
                yield
        finally:
            if not self._keeps_stages:
                self._loaded.clear()

    def run(self, plan: Plan, /, **inputs: Array) -> Mapping[str, Buffer]:
        """Run a plan, and return its output ponds.

        Its next run overwrites them, and each holds the stage's whole arena.
        """
        plan = self._adapted.get(id(plan), plan)
        edited = self.editor.plan_for(plan) if self.editor else plan
        loaded = self._loaded.get(id(edited)) or self._load(edited)
        if self.editor:
            return self.editor.run(self.session.scheduler, plan, loaded.stage, inputs)
        return self.session.scheduler.run(loaded.stage, **inputs)

    def results(self, plan: Plan, /, **inputs: Array) -> dict[str, Buffer]:
        """Run a plan, and return copies of its outputs, for a later stage to read."""
        outputs = self.run(plan, **inputs)
        return {pond.name: self.copy(outputs[pond.name]) for pond in plan.having("output")}

    def zeros(self, shape: Shape, dtype: str = "float32") -> Buffer:
        spec = Spec(shape, dtype)
        return Buffer(spec) if self.session.dry else self.session.device.allocate(spec)

    def copy(self, values: Array) -> Buffer:
        """Copy values to the device, where they can fill a step's input without a transfer."""
        spec = spec_of(values)
        copied = self.zeros(spec.shape, spec.dtype)
        copied.write(values)
        return copied

    def joined(self, pieces: Sequence[Buffer], shape: Shape) -> Buffer:
        """Join the pieces' values end to end, in a buffer of this shape."""
        whole = self.zeros(shape)
        offset = 0
        for piece in pieces:
            place = whole.view(Spec(piece.shape), offset)
            place.write(piece)
            offset += place.nbytes
        return whole

    def _load(self, plan: Plan) -> LoadedPlan:
        if not self._keeps_stages and not plan.traits.in_loop:
            self._loaded.clear()
        weights = self._weights[plan.domain]
        stage = self.session.load(plan, weights, self.caches)
        self._loaded[id(plan)] = LoadedPlan(plan, weights, stage)
        return self._loaded[id(plan)]

    def _drop_unless_used_by(self, plans: Sequence[Plan]) -> None:
        """Free the stages and caches that these plans cannot use, before theirs are made."""
        wanted = _ids(plans)
        self._loaded = {key: loaded for key, loaded in self._loaded.items() if key in wanted}
        if not any(loaded.plan.having("cache") for loaded in self._loaded.values()):
            self.caches = Caches()

    def _has_room_for_every_stage(self, parts: Sequence[Part]) -> bool:
        """Say whether all the stages can be kept at once. The budget counts only one part's arenas at a time.

        The sizes are those before lowering, which at most doubles them.
        """
        session = self.session
        if session.weights.cache.residency.way != "resident":
            return False
        plans = plans_of(parts)
        needed = shared_bytes(plans, "cache")
        needed += sum(arena_bytes(plan, session.device.shares_arena) for plan in plans)
        for part in parts:
            needed += sum(self._weights[part.domain].spec(name).nbytes for name in manifest(part.plans))
        return 2 * needed <= session.weights.room(self.source, parts)


def plans_of(parts: Sequence[Part]) -> list[Plan]:
    return [plan for part in parts for plan in part.plans]


def token_rows(sequence: Buffer, start: int, end: int) -> Buffer:
    """View some tokens of a buffer shaped [1, tokens, width]."""
    token = Spec(sequence.shape[2:], sequence.dtype)
    return sequence.view(Spec((1, end - start, *token.shape), token.dtype), start * token.nbytes)


def check_finite(values: Buffer, stage: str) -> None:
    """Raise if a stage's result holds NaN or infinity. On a GPU this waits for the values, and reads them back."""
    has_values = values.owner is not None
    if has_values and not np.isfinite(values.numpy()).all():
        raise not_finite(stage)


def _ids(plans: Sequence[Plan]) -> set[int]:
    return {id(plan) for plan in plans}
