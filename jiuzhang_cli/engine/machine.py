"""What a machine is, and the registry that steps name machines from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from jiuzhang_cli.engine.plan import Action, PlanError, Spec

Compute = TypeVar("Compute", bound=Callable[..., Tensor])


class Cost(NamedTuple):
    flops: int
    bytes: int


@dataclass(frozen=True)
class Machine:
    """A pure function with its level rule and cost.

    All take the step's reads in order and its attributes by keyword: `compute` as tensors, the others as specs.
    `flops` and `traffic` get the output's spec first.
    """

    name: str
    action: Action
    compute: Callable[..., Tensor]
    rule: Callable[..., Spec]
    flops: Callable[..., int]
    traffic: Callable[..., int]

    def cost(self, reads: Sequence[Spec], attributes: dict[str, Any]) -> Cost:
        out = self.rule(*reads, **attributes)
        return Cost(self.flops(out, *reads, **attributes), self.traffic(out, *reads, **attributes))


MACHINES: dict[str, Machine] = {}


def every_byte(*specs: Spec, **_: Any) -> int:
    return sum(spec.nbytes for spec in specs)


def per_element(flops: int) -> Callable[..., int]:
    return lambda out, *_, **__: flops * out.level


def machine(
    rule: Callable[..., Spec],
    flops: Callable[..., int] = lambda *_, **__: 0,
    traffic: Callable[..., int] = every_byte,
    action: Action = "compute",
) -> Callable[[Compute], Compute]:
    """Register the decorated function, under its own name, as a machine's plain Torch compute."""

    def register(compute: Compute) -> Compute:
        MACHINES[compute.__name__] = Machine(compute.__name__, action, compute, rule, flops, traffic)
        return compute

    return register


def require(condition: bool, problem: str) -> None:
    """For level rules. The caller adds the step and its ponds to the message."""
    if not condition:
        raise PlanError(problem)
