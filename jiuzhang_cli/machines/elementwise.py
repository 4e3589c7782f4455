"""Machines that treat each element, or each pair of channels, alone. One is the step that an edit adds."""

from __future__ import annotations

from collections.abc import Callable
from itertools import zip_longest
from math import prod
from typing import TYPE_CHECKING, Any, Literal

from jiuzhang_cli.engine.machine import Compute, machine, no_halo, per_element, require
from jiuzhang_cli.engine.plan import Spec

if TYPE_CHECKING:
    from torch import Tensor


def elementwise(rule: Callable[..., Spec], flops: int, **traits: Any) -> Callable[[Compute], Compute]:
    """Register a machine that takes this many `flops` for each element, and mixes neither rows nor pixels."""
    return machine(rule, per_element(flops), rowwise=True, halo=no_halo, **traits)


def same_shape(x: Spec, **_: Any) -> Spec:
    return Spec(x.shape)


def broadcast(*operands: Spec, **_: Any) -> Spec:
    last_axis_first = list(zip_longest(*(reversed(operand.shape) for operand in operands), fillvalue=1))
    require(all(len(set(sizes) - {1}) <= 1 for sizes in last_axis_first), "the shapes do not broadcast")
    return Spec(tuple(max(sizes) for sizes in reversed(last_axis_first)))


def halved(x: Spec) -> Spec:
    require(x.shape[-1] % 2 == 0, "the channels do not split in two")
    return Spec((*x.shape[:-1], x.shape[-1] // 2))


@elementwise(broadcast, flops=1)
def add(a: Tensor, b: Tensor) -> Tensor:
    return a.float() + b.float()


@elementwise(broadcast, flops=1)
def multiply(a: Tensor, b: Tensor) -> Tensor:
    return a.float() * b.float()


@elementwise(broadcast, flops=4)
def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    return x * gate.sigmoid()


def affine_rule(x: Spec, *, scale: tuple[float, ...], shift: tuple[float, ...]) -> Spec:
    require({len(scale), len(shift)} <= {1, x.shape[-1]}, "there must be one scale and shift, or one per channel")
    return Spec(x.shape)


@elementwise(affine_rule, flops=2, tables=("scale", "shift"))
def affine(x: Tensor, *, scale: tuple[float, ...], shift: tuple[float, ...]) -> Tensor:
    import torch

    scales = torch.as_tensor(scale, dtype=torch.float32, device=x.device)
    return x.float() * scales + torch.as_tensor(shift, dtype=torch.float32, device=x.device)


@elementwise(same_shape, flops=4)
def silu(x: Tensor) -> Tensor:
    import torch.nn.functional as F

    return F.silu(x)


@elementwise(same_shape, flops=8)
def gelu(x: Tensor, *, approximate: str) -> Tensor:
    import torch.nn.functional as F

    return F.gelu(x, approximate=approximate)


@elementwise(same_shape, flops=5)
def quick_gelu(x: Tensor) -> Tensor:
    return x * (1.702 * x).sigmoid()


@elementwise(same_shape, flops=4)
def tanh(x: Tensor) -> Tensor:
    return x.tanh()


@elementwise(same_shape, flops=6)
def soft_cap(x: Tensor, *, cap: float) -> Tensor:
    """Keep small values as they are, and bend large ones towards plus or minus `cap`."""
    return (x / cap).tanh() * cap


@elementwise(halved, flops=9)
def geglu(x: Tensor) -> Tensor:
    values, gates = x.chunk(2, dim=-1)
    return values * gelu(gates, approximate="none")


@elementwise(halved, flops=5)
def swiglu(x: Tensor) -> Tensor:
    gates, values = x.chunk(2, dim=-1)
    return silu(gates) * values


Operation = Literal["=", "+=", "*="]


def edit_rule(x: Spec, values: Spec, chosen: Spec, *, operation: Operation, row: int | None) -> Spec:
    require(len(values.shape) == len(chosen.shape) == 2 and chosen.dtype == "int64", "it takes two tables")
    tokens = prod(x.shape[:-1])
    require(values.shape[1] == x.shape[-1], "the values have another width")
    require(values.shape[0] >= (tokens if row is None else row + 1), "the values have too few rows")
    require(chosen.shape[0] >= tokens, "each token needs a row of choices")
    require(x.shape[-1] % chosen.shape[1] == 0, f"the channels do not split into {chosen.shape[1]} groups")
    return Spec(x.shape)


@machine(edit_rule, per_element(1))
def edit(x: Tensor, values: Tensor, chosen: Tensor, *, operation: Operation, row: int | None) -> Tensor:
    """Set, add to or multiply the parts of `x` that are chosen, and leave the others' bits alone.

    Every axis but the last counts as tokens. `chosen` is [tokens, groups], and is not zero for each group of channels,
    such as a head, that is to change. Each token has its own row of `values`, unless one `row` is named for all.
    Both tables may have rows to spare.
    """
    grouped = x.float().reshape(-1, chosen.shape[1], x.shape[-1] // chosen.shape[1])
    given = (values[: len(grouped)] if row is None else values[row]).reshape(-1, *grouped.shape[1:])
    edited = given if operation == "=" else grouped + given if operation == "+=" else grouped * given
    return edited.where(chosen[: len(grouped), :, None] != 0, grouped).reshape(x.shape)
