"""Writing a model as equations: each call on a `Value` applies a level rule and appends a step."""

from __future__ import annotations

from dataclasses import dataclass, replace

from jiuzhang_cli.engine.levels import apply_rule
from jiuzhang_cli.engine.machine import MACHINES
from jiuzhang_cli.engine.plan import Attribute, Plan, PlanError, Pond, Shape, Step
from jiuzhang_cli.engine.verifier import verify


@dataclass(frozen=True)
class Value:
    """A handle on a pond. `path` is the scope that it came from, after which later ponds are named."""

    builder: Builder
    pond: Pond
    path: str
    age: int

    @property
    def shape(self) -> Shape:
        return self.pond.shape

    @property
    def width(self) -> int:
        return self.pond.shape[-1]

    def __add__(self, other: Value) -> Value:
        return call("add", self, other)

    def __mul__(self, other: Value) -> Value:
        return call("multiply", self, other)


class Scope:
    """A path in the checkpoint: `w.layers[3].mlp`. Using a weight declares it."""

    def __init__(self, builder: Builder, path: str = "") -> None:
        self._builder, self._path = builder, path

    def __getattr__(self, name: str) -> Scope:
        return self[name]

    def __getitem__(self, name: str | int) -> Scope:
        return Scope(self._builder, f"{self._path}.{name}".lstrip("."))

    def __str__(self) -> str:
        return self._path

    def __call__(self, *shape: int) -> Value:
        """The tensor stored at this path, which must have this shape."""
        builder = self._builder
        pond = Pond(self._path, "weight", builder.weight_dtype, shape, builder.domain)
        return builder.declare(pond, self._path.rpartition(".")[0])


class Builder:
    """Collects one plan. `limits` gives the largest size of each named dimension."""

    def __init__(self, stage: str, domain: str, weight_dtype: str = "float32", **limits: int) -> None:
        self.stage, self.domain, self.weight_dtype, self.limits = stage, domain, weight_dtype, limits
        self.ponds: dict[str, Pond] = {}
        self.steps: list[Step] = []
        self.root = Scope(self)

    def declare(self, pond: Pond, path: str) -> Value:
        if self.ponds.setdefault(pond.name, pond) != pond:
            raise PlanError(f"Pond {pond.name} is declared twice, differently.")
        return Value(self, pond, path, len(self.steps))

    def input(self, name: str, *dimensions: int | str, dtype: str = "float32", steady: bool = False) -> Value:
        shape = tuple(self.limits[size] if isinstance(size, str) else size for size in dimensions)
        axes = tuple(size if isinstance(size, str) else None for size in dimensions)
        return self.declare(Pond(name, "input", dtype, shape, axes=axes, steady=steady), name)

    def cache(self, at: Scope, heads: int, head_width: int) -> Value:
        shape = (self.limits["slots"], heads, self.limits["positions"], head_width)
        return self.declare(Pond(str(at), "cache", "float32", shape), str(at).rpartition(".")[0])

    def finish(self, **outputs: Value) -> Plan:
        """The verified plan, in which each of `outputs` has become an output pond of that name."""
        names = {value.pond.name: name for name, value in outputs.items()}
        ponds = [replace(p, name=names[p.name], role="output") if p.name in names else p for p in self.ponds.values()]
        steps = [
            replace(step, reads=tuple(names.get(n, n) for n in step.reads), write=names.get(step.write, step.write))
            for step in self.steps
        ]
        return verify(Plan(self.stage, self.domain, tuple(ponds), tuple(steps)))


def call(machine: str, *reads: Value, at: Scope | None = None, **attributes: Attribute) -> Value:
    """Append a step. Its pond is named `at`, or else after the newest value that it reads and the machine."""
    builder, action = reads[0].builder, MACHINES[machine].action
    path = str(at) if at else max(reads, key=lambda value: value.age).path
    name = stem = path if at else f"{path}.{machine}"
    repeats = 1
    while name in builder.ponds:
        repeats += 1
        name = f"{stem}_{repeats}"
    if action == "update_cache":
        name = reads[0].pond.name
    step = Step(action, machine, tuple(value.pond.name for value in reads), name, tuple(attributes.items()))
    spec = apply_rule(step, [value.pond.spec for value in reads])
    builder.steps.append(step)
    return builder.declare(builder.ponds.get(name) or Pond(name, "scratch", spec.dtype, spec.shape), path)
