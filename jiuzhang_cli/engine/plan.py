"""A plan is plain data: ponds, which hold tensors, and the steps that read and write them.

Specs, ponds and steps are named tuples because a model has thousands, and a command's start-up pays for each.
"""

import json
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import Any, Literal, NamedTuple, Self, TypeAlias

from jiuzhang_cli.errors import ModelError

Role = Literal["input", "weight", "scratch", "cache", "output"]
Action = Literal["compute", "copy", "concat", "update_cache"]
Shape = tuple[int, ...]
Attribute: TypeAlias = "bool | int | float | str | None | tuple[Attribute, ...]"
Attributes = tuple[tuple[str, Attribute], ...]

DTYPE_BYTES = {
    "float64": 8,
    "float32": 4,
    "bfloat16": 2,
    "float16": 2,
    "float8_e4m3fn": 1,
    "int64": 8,
    "int32": 4,
    "int16": 2,
    "int8": 1,
    "uint8": 1,
    "bool": 1,
}
FLOATS = ("float32", "bfloat16", "float16")
FLOAT8 = "float8_e4m3fn"  # which only a matrix of weights may be, in a plan that asks for it
PLAIN = "plain"
TURNED = "turned"  # the last two axes have changed places in memory, which only a kernel needs to know


class PlanError(ModelError):
    """A plan, or a run of one, breaks one of the five laws."""


class Spec(NamedTuple):
    """All that is known of a tensor before it has values.

    `format` names how the values are stored. If they are packed, `shape` and `dtype` describe the packed bytes.
    """

    shape: Shape
    dtype: str = "float32"
    format: str = PLAIN

    @property
    def level(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * DTYPE_BYTES[self.dtype]

    @property
    def is_packed(self) -> bool:
        return self.format not in (PLAIN, TURNED)


class Pond(NamedTuple):
    """A named home for one tensor. Its `spec` is the largest tensor that it can hold."""

    name: str
    role: Role
    spec: Spec
    domain: str | None = None  # of a weight: the part of the model that it belongs to
    axes: tuple[str | None, ...] = ()  # of an input: the named dimensions, along which a run may be smaller
    steady: bool = False  # of an input: it seldom changes from run to run
    is_late: bool = False  # of an input: its values come just before the step that reads it, from a function
    copies: int = 1  # above 1, the pond holds one row that stands for this many equal rows
    parts: tuple[str, ...] = ()  # of a weight that is made by joining these stored weights end to end
    state_kind: str | None = None  # of a cache: a key of `states.STATE_KINDS`
    window: int | None = None  # of a cache that drops its old pages: how many tokens a query sees, itself included

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def dtype(self) -> str:
        return self.spec.dtype

    @property
    def capacity(self) -> int:
        return prod(self.spec.shape)

    @property
    def stored_names(self) -> tuple[str, ...]:
        return self.parts or (self.name,)


class Step(NamedTuple):
    """One call of a machine, known by the pond that it writes.

    A step that touches a cache reads, last, a table of each sequence's pages, which `states.py` describes.
    """

    action: Action
    machine: str
    reads: tuple[str, ...]
    write: str
    attributes: Attributes = ()
    replaces: tuple[str, ...] = ()  # of a fused step: the steps that it stands for

    @property
    def options(self) -> dict[str, Any]:
        """Give the attributes as keyword arguments."""
        return dict(self.attributes)

    def renamed(self, names: Mapping[str, str]) -> "Step":
        """Make the same step on other ponds. A pond that is not in `names` stays."""
        reads = tuple(names.get(name, name) for name in self.reads)
        return self._replace(reads=reads, write=names.get(self.write, self.write))

    def __str__(self) -> str:
        return f"step {self.write} ({self.machine})"


class Landmark(NamedTuple):
    """A second name, such as `layers.3.residual`, which means the same in every transformer."""

    name: str
    ponds: tuple[str, ...]  # several where a layer keeps runs of its tokens apart
    head_width: int = 0  # if its channels are heads
    # Where the plan goes straight past these ponds: steps that write them, and can replace the last one's namesake.
    longhand: tuple[Step, ...] = ()

    def renamed(self, names: Mapping[str, str]) -> "Landmark":
        ponds = tuple([names.get(name, name) for name in self.ponds])
        return self._replace(ponds=ponds, longhand=tuple([step.renamed(names) for step in self.longhand]))


class Traits(NamedTuple):
    """What a plan says of itself. Backends, the budget and observers ask these, and never go by a plan's names."""

    # A generation loop runs it again and again, and so holds it beside the loop's other plans.
    in_loop: bool = False
    # It reads text, cut into runs anywhere and beside any other text. So a token's bits may depend on neither.
    by_token: bool = False
    # It is part of a picture's denoiser. Its large products may be added up in any order.
    denoises: bool = False
    # It only feeds the denoiser, as a ControlNet does. An edit or an attention map means it only by its stage's name.
    assists: bool = False
    # Its weights are a language model's. Quantised ones meet rounded inputs, and float16 may overflow.
    has_language_weights: bool = False
    # It is never quantised, and never works in float16.
    needs_precision: bool = False
    # Its values pass float16's largest, so it takes bfloat16 in place of that.
    needs_range: bool = False

    @property
    def is_main_denoiser(self) -> bool:
        return self.denoises and not self.assists


@dataclass(frozen=True)
class Plan:
    """Ponds and steps.

    The first `prologue` steps read only weights and steady inputs, so a run skips them while those stay the same.
    """

    stage: str
    domain: str
    ponds: tuple[Pond, ...]
    steps: tuple[Step, ...]
    traits: Traits = Traits()
    prologue: int = 0
    arithmetic: str = "float32"  # the type that its products and attention work in
    landmarks: tuple[Landmark, ...] = ()  # as the model was written. Lowering may fuse their ponds away.
    prompt_tokens: int | None = None  # of a denoiser whose every run starts with the prompt
    # The verifier leaves here what the level rules give for the largest inputs. A changed plan starts empty again.
    verified_specs: dict[str, Spec] = field(default_factory=dict, init=False, compare=False, repr=False)

    @cached_property
    def pond(self) -> Mapping[str, Pond]:
        return {pond.name: pond for pond in self.ponds}

    @cached_property
    def landmark(self) -> Mapping[str, Landmark]:
        return {landmark.name: landmark for landmark in self.landmarks}

    @cached_property
    def specs(self) -> Mapping[str, Spec]:
        return {pond.name: pond.spec for pond in self.ponds}

    @cached_property
    def distinct_steps(self) -> list[Step]:
        """List one step of each sort, so that a question about sizes is asked once for all like layers."""
        sort_of = {pond.name: (pond.role, pond.spec) for pond in self.ponds}.__getitem__
        steps = {(s.machine, s.attributes, sort_of(s.write), *map(sort_of, s.reads)): s for s in self.steps}
        return list(steps.values())

    def having(self, role: Role) -> list[Pond]:
        return [pond for pond in self.ponds if pond.role == role]

    def with_steps(self, steps: Iterable[Step], ponds: Iterable[Pond] | None = None) -> Self:
        """Copy the plan with other steps, and perhaps other ponds, less the scratch and weights that go unused."""
        steps = tuple(steps)
        touched = {step.write for step in steps}.union(*[step.reads for step in steps])
        candidates = self.ponds if ponds is None else ponds
        kept = [pond for pond in candidates if pond.name in touched or pond.role not in ("scratch", "weight")]
        return replace(self, ponds=tuple(kept), steps=steps)

    def with_specs(self, specs: Mapping[str, Spec]) -> Self:
        """Copy the plan with these ponds' specs changed. Names that it lacks are ignored."""
        changed = {name: spec for name, spec in specs.items() if self.specs.get(name, spec) != spec}
        if not changed:
            return self
        ponds = [pond._replace(spec=changed[pond.name]) if pond.name in changed else pond for pond in self.ponds]
        return replace(self, ponds=tuple(ponds))

    def with_dtypes(self, dtypes: Mapping[str, str]) -> Self:
        return self.with_specs({name: Spec(self.specs[name].shape, dtype) for name, dtype in dtypes.items()})

    def to_json(self) -> str:
        return json.dumps(
            {
                "stage": self.stage,
                "domain": self.domain,
                "ponds": [pond._asdict() for pond in self.ponds],
                "steps": [step._asdict() for step in self.steps],
                "traits": self.traits._asdict(),
                "prologue": self.prologue,
                "arithmetic": self.arithmetic,
                "landmarks": self.landmarks,
                "prompt_tokens": self.prompt_tokens,
            }
        )

    @classmethod
    def from_json(cls, text: str) -> Self:
        fields = _with_tuples(json.loads(text))
        fields["ponds"] = tuple(Pond(**pond | {"spec": Spec(*pond["spec"])}) for pond in fields["ponds"])
        fields["steps"] = tuple(Step(**step) for step in fields["steps"])
        fields["traits"] = Traits(**fields["traits"])
        fields["landmarks"] = tuple(
            Landmark(name, ponds, head_width, tuple(Step(*step) for step in longhand))
            for name, ponds, head_width, longhand in fields.get("landmarks", ())
        )
        return cls(**fields)


def unused_name(stem: str, taken: Container[str]) -> str:
    name = stem
    count = 1
    while name in taken:
        count += 1
        name = f"{stem}_{count}"
    return name


def _with_tuples(value: Any) -> Any:
    """Put a tuple in place of every list in parsed JSON."""
    if isinstance(value, dict):
        return {key: _with_tuples(item) for key, item in value.items()}
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
