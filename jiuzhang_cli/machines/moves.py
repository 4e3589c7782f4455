"""Machines that cut, join and reshape ponds."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from jiuzhang_cli.engine.machine import machine, require
from jiuzhang_cli.engine.plan import FLOATS, Shape, Spec

if TYPE_CHECKING:
    from torch import Tensor


def resized(shape: Shape, axis: int, size: int) -> Shape:
    sizes = list(shape)
    sizes[axis] = size
    return tuple(sizes)


def take_rule(x: Spec, *, axis: int, start: int, end: int | None) -> Spec:
    size = len(range(x.shape[axis])[start:end])
    require(size > 0 and (end or 0) <= x.shape[axis], "the range lies outside the pond")
    return Spec(resized(x.shape, axis, size), x.dtype)


def take_traffic(out: Spec, x: Spec, **_: Any) -> int:
    return 2 * out.nbytes


@machine(take_rule, traffic=take_traffic, action="copy", kind="move")
def take(x: Tensor, *, axis: int, start: int, end: int | None) -> Tensor:
    """Take `x[start:end]` along one axis."""
    span = range(x.shape[axis])[start:end]
    return x.narrow(axis, span.start, len(span))


def take_per_group_rule(x: Spec, *, groups: int, start: int, end: int) -> Spec:
    require(x.shape[-1] % groups == 0, f"the channels do not split into {groups} groups")
    require(0 <= start < end <= x.shape[-1] // groups, "the range lies outside a group")
    return Spec(resized(x.shape, -1, groups * (end - start)), x.dtype)


@machine(take_per_group_rule, traffic=take_traffic, action="copy", kind="move")
def take_per_group(x: Tensor, *, groups: int, start: int, end: int) -> Tensor:
    """Take channels `[start:end]` of each of the equal groups that the channels form."""
    return x.reshape(*x.shape[:-1], groups, -1)[..., start:end].flatten(-2)


def reshape_rule(x: Spec, *, shape: Shape) -> Spec:
    out = Spec(shape, x.dtype)
    require(out.level == x.level, "the shape holds another number of values")
    return out


@machine(reshape_rule, action="copy", kind="move")
def reshape(x: Tensor, *, shape: Shape) -> Tensor:
    return x.reshape(shape)


def concat_rule(*parts: Spec, axis: int) -> Spec:
    apart_from_axis = {(resized(part.shape, axis, 0), part.dtype in FLOATS) for part in parts}
    require(len(apart_from_axis) == 1, "the other axes differ")
    length = sum(part.shape[axis] for part in parts)
    return Spec(resized(parts[0].shape, axis, length), parts[0].dtype)


@machine(concat_rule, action="concat", kind="move")
def concat(*parts: Tensor, axis: int) -> Tensor:
    import torch

    return torch.cat(parts, dim=axis)


def pad_tokens_rule(x: Spec, token: Spec, *, multiple: int) -> Spec:
    require(len(x.shape) == 3 and token.shape == (1, x.shape[2]), "it takes a sequence, and one token of its width")
    tokens = x.shape[1]
    return Spec(resized(x.shape, 1, tokens + -tokens % multiple))


@machine(pad_tokens_rule, kind="move")
def pad_tokens(x: Tensor, token: Tensor, *, multiple: int) -> Tensor:
    """Follow each sequence with copies of `token`, until its length is a `multiple`."""
    import torch

    rows, tokens, _ = x.shape
    return torch.cat([x.float(), token.float().expand(rows, -tokens % multiple, -1)], dim=1)


def merge_tokens_rule(x: Spec, *, count: int) -> Spec:
    require(len(x.shape) == 3 and x.shape[1] % count == 0, f"the tokens do not come in groups of {count}")
    return Spec((x.shape[0], x.shape[1] // count, x.shape[2] * count))


@machine(merge_tokens_rule, action="copy", kind="move")
def merge_tokens(x: Tensor, *, count: int) -> Tensor:
    """Lay each `count` neighbouring tokens side by side, as one."""
    return x.reshape(len(x), -1, x.shape[2] * count)
