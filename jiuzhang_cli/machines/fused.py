"""Fused machines. Each is a small tree of plain ones, from which it takes its rule, its cost and its meaning.

They declare no traits, so passes that ask for those run before steps are fused.
"""

from collections.abc import Callable
from functools import cache
from inspect import getfullargspec
from typing import Any, TypeAlias

from jiuzhang_cli.engine.machine import MACHINES, Machine
from jiuzhang_cli.engine.plan import Spec

# A number is the fused step's read at that index. A tuple is a machine's name, and then its reads.
Tree: TypeAlias = "int | tuple[Any, ...]"

FUSIONS: dict[str, tuple[Any, ...]] = {
    "gated_linear": ("multiply", ("silu", ("linear", 0, 1)), ("linear", 0, 2)),
    "linear_add": ("add", 2, ("linear", 0, 1)),
    "gated_add": ("add", 0, ("multiply", 1, 2)),
    "norm_silu": ("silu", ("rms_norm", 0, 1)),
    "group_norm_silu": ("silu", ("group_norm", 0, 1, 2)),
    "biased_linear_add": ("add", 3, ("linear", 0, 1, 2)),
    "geglu_linear": ("geglu", ("linear", 0, 1, 2)),
    "swiglu_linear": ("swiglu", ("linear", 0, 1)),
    "conv2d_add": ("add", 3, ("conv2d", 0, 1, 2)),
    "upsampled_conv2d": ("conv2d", ("upsample", 0), 1, 2),
    "gelu_linear": ("gelu", ("linear", 0, 1, 2)),
}
# Few kernels have these, so a pass must ask for them by name.
ONLY_ON_REQUEST = ("gelu_linear",)
USUAL_FUSIONS = tuple(name for name in FUSIONS if name not in ONLY_ON_REQUEST)

# Applies one machine of a tree to its operands and its own attributes.
Apply = Callable[[Machine, list[Any], dict[str, Any]], Any]


@cache
def _attribute_names(machine: str) -> list[str]:
    return getfullargspec(MACHINES[machine].compute).kwonlyargs


def _evaluate(tree: Tree, reads: tuple[Any, ...], attributes: dict[str, Any], apply: Apply) -> Any:
    if isinstance(tree, int):
        return reads[tree]
    name, *branches = tree
    operands = [_evaluate(branch, reads, attributes, apply) for branch in branches]
    own_attributes = {key: value for key, value in attributes.items() if key in _attribute_names(name)}
    return apply(MACHINES[name], operands, own_attributes)


def _fused_machine(name: str, tree: Tree) -> Machine:
    def compute(*reads: Any, **attributes: Any) -> Any:
        return _evaluate(tree, reads, attributes, lambda part, operands, own: part.compute(*operands, **own))

    def rule(*reads: Spec, **attributes: Any) -> Any:
        return _evaluate(tree, reads, attributes, lambda part, operands, own: part.rule(*operands, **own))

    def flops(out: Spec, *reads: Spec, **attributes: Any) -> int:
        counts = []

        def count(part: Machine, operands: list[Spec], own: dict[str, Any]) -> Spec:
            result = part.rule(*operands, **own)
            counts.append(part.flops(result, *operands, **own))
            return result

        _evaluate(tree, reads, attributes, count)
        return sum(counts)

    return Machine(name, compute, rule, flops)


MACHINES.update({name: _fused_machine(name, tree) for name, tree in FUSIONS.items()})
