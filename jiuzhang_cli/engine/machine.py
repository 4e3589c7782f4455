"""What a machine is, and the registry that steps name machines from."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

from jiuzhang_cli.engine.plan import Action, Plan, PlanError, Spec, Step

Compute = TypeVar("Compute", bound=Callable[..., Any])

# A product multiplies by weight matrices, a lookup reads some rows of one, and a move changes no value.
Kind = Literal["product", "attention", "lookup", "move", "arithmetic"]


class Cost(NamedTuple):
    flops: int
    bytes: int


class Selection(NamedTuple):
    """The weights of a machine that works with one of several alternatives at a time, and may need only some."""

    first_read: int  # the reads from here on are the alternatives' matrices. The second read has their scores.
    alternatives: int
    stacked: int  # how many alternatives lie in each matrix, in equal pieces


def no_flops(*_: Spec, **__: Any) -> int:
    return 0


def every_byte(*specs: Spec, **_: Any) -> int:
    return sum(spec.nbytes for spec in specs)


def per_element(flops: int) -> Callable[..., int]:
    return lambda out, *_, **__: flops * out.level


def no_halo(*_: Spec, **__: Any) -> int:
    """Serve as the `halo` of a machine whose output pixel depends on the same input pixel alone."""
    return 0


def whole_picture(*_: Spec, **__: Any) -> None:
    """Serve as the `halo` of a machine that cannot work on a band of a picture."""


class Machine(NamedTuple):
    """A pure function with its level rule, its cost and its traits. Passes and backends ask these, and not its name.

    Each function takes the step's reads in order and its attributes by keyword. `compute` takes them as tensors, and
    the others as specs. All but `compute`, `rule` and `selection` get the output's spec first.
    """

    name: str
    compute: Callable[..., Any]
    rule: Callable[..., Spec]
    flops: Callable[..., int] = no_flops
    traffic: Callable[..., int] = every_byte
    action: Action = "compute"
    kind: Kind = "arithmetic"
    # Each row of the output, along the first axis, depends only on the same row of the inputs.
    rowwise: bool = False
    # For a picture cut into bands: how many input rows past a band's edge it reads, or None if it cannot be cut.
    # An attribute called `height` is taken to be the output's, and becomes the band's.
    halo: Callable[..., int | None] = whole_picture
    # Its weight matrices may be in any format of `machines/packing.py`.
    takes_quantised: bool = False
    # The attributes that `compute` turns into tensors, and so also accepts as tensors.
    tables: tuple[str, ...] = ()
    # The bytes that `compute` takes for temporaries, where the reference backend's general estimate does not hold.
    temporaries: Callable[..., int] | None = None
    # If it has one, its streamed matrices are not fetched for it. It gets them `OnDemand`, and fetches what it needs.
    selection: Callable[..., Selection] | None = None

    def cost(self, reads: Sequence[Spec], attributes: dict[str, Any]) -> Cost:
        out = self.rule(*reads, **attributes)
        return Cost(self.flops(out, *reads, **attributes), self.traffic(out, *reads, **attributes))


# Filled as the `machines` package is imported, and only read afterwards.
MACHINES: dict[str, Machine] = {}


def selections(plan: Plan) -> Iterator[tuple[Step, Selection]]:
    """Yield the steps that need only some of their weights."""
    for step in plan.steps:
        if select := MACHINES[step.machine].selection:
            yield step, select(*(plan.specs[name] for name in step.reads), **step.options)


def selectable(plan: Plan) -> set[str]:
    """Name the weights that a run may not need."""
    return {name for step, selection in selections(plan) for name in step.reads[selection.first_read :]}


def machine(
    rule: Callable[..., Spec],
    flops: Callable[..., int] = no_flops,
    traffic: Callable[..., int] = every_byte,
    **traits: Any,
) -> Callable[[Compute], Compute]:
    """Register the decorated function, under its own name, as a machine's plain Torch compute."""

    def register(compute: Compute) -> Compute:
        MACHINES[compute.__name__] = Machine(compute.__name__, compute, rule, flops, traffic, **traits)
        return compute

    return register


def require(condition: bool, problem: str) -> None:
    """Fail a level rule unless the condition holds. The caller adds the step and its ponds to the message."""
    if not condition:
        raise PlanError(problem)
