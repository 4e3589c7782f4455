"""Writing a model as equations: each call on a `Value` applies a level rule and appends a step."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import Literal

from jiuzhang_cli.engine.levels import apply_rule
from jiuzhang_cli.engine.machine import MACHINES
from jiuzhang_cli.engine.plan import Attribute, Landmark, Plan, PlanError, Pond, Shape, Spec, Step, Traits, unused_name
from jiuzhang_cli.engine.verifier import verify

# What a transformer's layer names. Only a layer that also attends to another sequence has the last two.
LayerPond = Literal["residual", "heads", "attention_out", "mlp_out", "cross_heads", "cross_attention_out"]

NO_TRAITS = Traits()
_age = attrgetter("age")


class Value:
    """A handle on a pond. `path` is the scope that it came from, after which later ponds are named."""

    __slots__ = ("age", "builder", "path", "pond")

    def __init__(self, builder: Builder, pond: Pond, path: str) -> None:
        self.builder = builder
        self.pond = pond
        self.path = path
        self.age = len(builder.steps)

    @property
    def shape(self) -> Shape:
        return self.pond.spec.shape

    @property
    def width(self) -> int:
        return self.pond.spec.shape[-1]

    def __add__(self, other: Value) -> Value:
        return call("add", self, other)

    def __mul__(self, other: Value) -> Value:
        return call("multiply", self, other)


class Scope:
    """A path in the checkpoint: `w.layers[3].mlp`. Using a weight declares it."""

    __slots__ = ("_builder", "_path")

    def __init__(self, builder: Builder, path: str = "") -> None:
        self._builder = builder
        self._path = path

    def __getitem__(self, name: str | int) -> Scope:
        return Scope(self._builder, f"{self._path}.{name}" if self._path else str(name))

    def __getattr__(self, name: str) -> Scope:
        return self[name]

    def __str__(self) -> str:
        return self._path

    def __call__(self, *shape: int) -> Value:
        """Declare the weight that is stored at this path, which must have this shape."""
        builder = self._builder
        pond = Pond(self._path, "weight", Spec(shape, builder.weight_dtype), builder.domain)
        return builder.declare(pond, _parent(self._path))


def _parent(path: str) -> str:
    return path.rpartition(".")[0]


class Builder:
    """Collects one plan. `limits` gives the largest size of each named dimension."""

    def __init__(
        self, stage: str, domain: str, weight_dtype: str = "float32", traits: Traits = NO_TRAITS, **limits: int
    ) -> None:
        self.stage = stage
        self.domain = domain
        self.weight_dtype = weight_dtype
        self.traits = traits
        self.limits = limits
        self.ponds: dict[str, Pond] = {}
        self.steps: list[Step] = []
        self.landmarks: list[Landmark] = []
        self.layer = 0  # the one that is being written
        self.prompt_tokens: int | None = None
        self.root = Scope(self)

    def declare(self, pond: Pond, path: str) -> Value:
        declared = self.ponds.setdefault(pond.name, pond)
        if declared is not pond and declared != pond:
            raise PlanError(f"Pond {pond.name} is declared twice, differently.")
        return Value(self, declared, path)

    def input(self, name: str, *dimensions: int | str, dtype: str = "float32", steady: bool = False) -> Value:
        """Declare an input pond.

        Each dimension is a fixed size, or the name of one along which a run may be smaller than its limit.
        """
        shape = tuple(self.limits[size] if isinstance(size, str) else size for size in dimensions)
        axes = tuple(size if isinstance(size, str) else None for size in dimensions)
        return self.declare(Pond(name, "input", Spec(shape, dtype), axes=axes, steady=steady), name)

    def state(self, at: Scope, kind: str, *shape: int, window: int | None = None) -> Value:
        """Declare a pond that outlives a run. Its first axis is its pages, and `states.py` has the kinds."""
        return self.declare(Pond(str(at), "cache", Spec(shape), state_kind=kind, window=window), _parent(str(at)))

    def finish(self, **outputs: Value) -> Plan:
        """Make and verify the plan, in which each of `outputs` becomes an output pond of that name."""
        names = {value.pond.name: name for name, value in outputs.items()}
        ponds = [
            pond._replace(name=names[pond.name], role="output") if pond.name in names else pond
            for pond in self.ponds.values()
        ]
        untouched = names.keys().isdisjoint
        steps = [s if s.write not in names and untouched(s.reads) else s.renamed(names) for s in self.steps]
        marks = [mark if untouched(mark.ponds) else mark.renamed(names) for mark in self.landmarks]
        plan = Plan(
            self.stage,
            self.domain,
            tuple(ponds),
            tuple(steps),
            self.traits,
            landmarks=tuple(marks),
            prompt_tokens=self.prompt_tokens,
        )
        return verify(plan)


def named(kind: LayerPond, value: Value, *later_tokens: Value, head_width: int = 0) -> Value:
    """Give a value its landmark in the layer that is being written, and return it. The `residual` ends that layer."""
    builder = value.builder
    ponds = tuple([each.pond.name for each in (value, *later_tokens)])
    builder.landmarks.append(Landmark(f"layers.{builder.layer}.{kind}", ponds, head_width))
    if kind == "residual":
        builder.layer += 1
    return value


def with_longhand(value: Value, write: Callable[[], Value]) -> Value:
    """Return the value, and note a slower way to it that has more landmarks. That runs only if one is asked for."""
    builder = value.builder
    first_step = len(builder.steps)
    first_landmark = len(builder.landmarks)
    same_pond = {write().pond.name: value.pond.name}
    longhand = tuple([step.renamed(same_pond) for step in builder.steps[first_step:]])
    while len(builder.steps) > first_step:
        del builder.ponds[builder.steps.pop().write]
    added = builder.landmarks[first_landmark:]
    builder.landmarks[first_landmark:] = [landmark._replace(longhand=longhand) for landmark in added]
    return value


def call(machine: str, *reads: Value, at: Scope | None = None, **attributes: Attribute) -> Value:
    """Append a step. Its pond is named `at`, or else after the newest value that it reads and the machine."""
    builder = reads[0].builder
    action = MACHINES[machine].action
    path = max(reads, key=_age).path if at is None else at._path
    if action == "update_cache":
        name = reads[0].pond.name
    else:
        name = unused_name(f"{path}.{machine}" if at is None else path, builder.ponds)
    step = Step(action, machine, tuple([value.pond.name for value in reads]), name, tuple(attributes.items()))
    spec = apply_rule(step, tuple([value.pond.spec for value in reads]))
    builder.steps.append(step)
    return builder.declare(reads[0].pond if action == "update_cache" else Pond(name, "scratch", spec), path)
