"""The one scheduler. It runs any plan, on any backend, and tells an observer of every step."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Protocol

import torch
from torch import Tensor

from jiuzhang_cli.engine.caches import Caches, CacheUse, cache_uses
from jiuzhang_cli.engine.levels import survey
from jiuzhang_cli.engine.memory import allocate, lay_out
from jiuzhang_cli.engine.plan import Plan, PlanError, Spec, Step
from jiuzhang_cli.engine.verifier import verify

Launch = Callable[[], object]


class Backend(Protocol):
    def lower(self, plan: Plan) -> Plan:
        """An equivalent plan that this backend runs faster."""

    def bind(self, plan: Plan, tensors: Mapping[str, Tensor], stepwise: bool) -> Sequence[Launch]:
        """Calls that run the plan on these tensors, in place. If `stepwise`, exactly one call per step."""


class Weights(Protocol):
    domain: str

    def spec(self, name: str) -> Spec: ...

    def tensor(self, name: str, dtype: str) -> Tensor: ...


@dataclass(frozen=True)
class Binding:
    """A plan made ready for one set of input shapes."""

    tensors: dict[str, Tensor]
    outputs: dict[str, Tensor]
    prologue: Sequence[Launch]
    launches: Sequence[Launch]
    cache_uses: list[CacheUse]
    row_inputs: set[str]


@dataclass(eq=False)
class Stage:
    """A lowered plan with its memory. Dropping it releases the arena."""

    name: str  # what an observer calls its runs
    plan: Plan
    storage: dict[str, Tensor]
    caches: Caches
    bindings: dict[object, Binding] = field(default_factory=dict)
    settled: tuple[object, ...] = ()  # what the prologue last ran on
    steady_inputs: tuple[Tensor, ...] = ()  # held so that no other tensor can take over their ids


@dataclass(frozen=True, slots=True)
class Event:
    """A step has just run. `tensors` are the ponds themselves: copy what you keep."""

    stage: Stage
    iteration: int  # counts the runs of stages of this name
    index: int
    step: Step
    tensors: Mapping[str, Tensor]
    level: int
    started: float
    seconds: float


def spec_of(tensor: Tensor) -> Spec:
    return Spec(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))


@dataclass(frozen=True)
class Scheduler:
    """A `dry` scheduler applies only the level rules: its ponds have shapes and no memory."""

    backend: Backend
    observer: Callable[[Event], None] | None = None
    dry: bool = False
    iterations: Counter[str] = field(default_factory=Counter)

    @property
    def device(self) -> str:
        return "meta" if self.dry else "cpu"

    def load(self, plan: Plan, weights: Weights, caches: Caches | None = None) -> Stage:
        for pond in plan.having("weight"):
            if pond.domain != weights.domain:
                raise PlanError(f"Weight {pond.name} of domain {pond.domain} cannot be bound from {weights.domain}.")
            if weights.spec(pond.name).shape != pond.shape:
                raise PlanError(f"Weight {pond.name} is {list(weights.spec(pond.name).shape)}, not {list(pond.shape)}.")
        stored = {pond.name: weights.spec(pond.name).dtype for pond in plan.having("weight")}
        plan = verify(self.backend.lower(verify(plan.with_dtypes(stored))))
        device, caches, layout = self.device, caches or Caches(), lay_out(plan)
        arena = torch.empty(layout.nbytes, dtype=torch.uint8, device=device) if self.dry else allocate(layout.nbytes)
        storage = {}
        for pond in plan.ponds:
            dtype = getattr(torch, pond.dtype)
            if pond.role == "cache":
                storage[pond.name] = caches.tensor(pond, device)
            elif pond.name in layout.offsets:
                storage[pond.name] = arena.narrow(0, layout.offsets[pond.name], pond.spec.nbytes).view(dtype)
            elif self.dry:
                storage[pond.name] = torch.empty(pond.shape, dtype=dtype, device=device)
            else:
                storage[pond.name] = weights.tensor(pond.name, pond.dtype)
        return Stage(plan.stage, plan, storage, caches)

    def run(self, stage: Stage, **inputs: Tensor) -> Mapping[str, Tensor]:
        """The output ponds, which the stage's next run overwrites."""
        binding = self.prepare(stage, **inputs)
        stage.caches.admit(binding.cache_uses, {name: inputs[name].tolist() for name in binding.row_inputs})
        for name, tensor in inputs.items():
            binding.tensors[name].copy_(tensor)
        launches = (
            [*binding.prologue, *binding.launches] if self._unsettled(stage, binding, inputs) else binding.launches
        )
        if self.observer:
            for index, launch in enumerate(launches, len(stage.plan.steps) - len(launches)):
                step, start = stage.plan.steps[index], perf_counter()
                launch()
                seconds = 0.0 if self.dry else perf_counter() - start
                appends = step.action == "update_cache"
                level = stage.caches.level(step.write) if appends else binding.tensors[step.write].numel()
                self.observer(
                    Event(stage, self.iterations[stage.name], index, step, binding.tensors, level, start, seconds)
                )
        else:
            for launch in launches:
                launch()
        self.iterations[stage.name] += 1
        return binding.outputs

    def _unsettled(self, stage: Stage, binding: Binding, inputs: Mapping[str, Tensor]) -> bool:
        """Whether the prologue must run: it has not yet, or a steady input is another tensor or has been written to."""
        if not stage.plan.prologue:
            return False
        steady = tuple(tensor for name, tensor in inputs.items() if stage.plan.pond[name].steady)
        before, stage.steady_inputs = stage.settled, steady
        stage.settled = (id(binding), *((id(tensor), tensor._version) for tensor in steady))
        return stage.settled != before

    def _bound(self, plan: Plan, steps: tuple[Step, ...], tensors: Mapping[str, Tensor]) -> Sequence[Launch]:
        if self.dry:
            return [lambda: None] * len(steps)
        return self.backend.bind(replace(plan, steps=steps), tensors, stepwise=self.observer is not None)

    def prepare(self, stage: Stage, **inputs: Tensor) -> Binding:
        """Check the levels and bind the kernels for inputs shaped like these, once."""
        shapes = tuple((name, tensor.shape, tensor.dtype) for name, tensor in inputs.items())
        if shapes not in stage.bindings:
            plan = stage.plan
            specs = survey(plan, {name: spec_of(tensor) for name, tensor in inputs.items()})
            tensors = {name: _filled(stage.storage[name], spec) for name, spec in specs.items()}
            prologue = self._bound(plan, plan.steps[: plan.prologue], tensors)
            launches = self._bound(plan, plan.steps[plan.prologue :], tensors)
            outputs = {pond.name: tensors[pond.name] for pond in plan.having("output")}
            uses = cache_uses(plan, specs)
            stage.bindings[shapes] = Binding(tensors, outputs, prologue, launches, uses, {use.rows for use in uses})
        return stage.bindings[shapes]


def _filled(storage: Tensor, spec: Spec) -> Tensor:
    return storage if storage.shape == spec.shape else storage[: spec.level].view(spec.shape)
