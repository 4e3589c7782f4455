"""The product with a weight matrix, plain or quantised."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from math import prod
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from jiuzhang_cli.engine.machine import machine, no_halo, require
from jiuzhang_cli.engine.plan import Spec
from jiuzhang_cli.machines.packing import Matrix, matrix_size, rearranged, widened

if TYPE_CHECKING:
    from torch import Tensor

# A weight of another type than its input is converted this many elements at a time.
WIDENED_AT_ONCE = 1 << 24


def widening_bytes(weight: Spec) -> int:
    """Count the bytes that `linear` takes to turn this weight into float32."""
    if weight.dtype == "float32":
        return 0
    bytes_each = 16 if weight.is_packed else 4
    return bytes_each * min(prod(matrix_size(weight)), WIDENED_AT_ONCE)


def product_flops(out: Spec, x: Spec, weight: Spec, *_: Spec, **__: Any) -> int:
    _outputs, inputs = matrix_size(weight)
    return 2 * out.level * inputs


def linear_rule(x: Spec, weight: Spec, bias: Spec | None = None) -> Spec:
    outputs, inputs = matrix_size(weight)
    require(x.shape[-1] == inputs, f"a {x.shape[-1]}-wide input cannot feed a {inputs}-wide port")
    require(bias is None or bias.shape == (outputs,), "the bias is not as wide as the output")
    return Spec((*x.shape[:-1], outputs))


@machine(linear_rule, product_flops, kind="product", rowwise=True, halo=no_halo, takes_quantised=True)
def linear(x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
    import torch
    import torch.nn.functional as F

    bias = None if bias is None else bias.to(x.dtype)
    length = weight.shape[0]
    at_once = max(length * WIDENED_AT_ONCE // prod(matrix_size(weight)), 1)
    if weight.dtype == x.dtype or at_once >= length:
        return F.linear(x, widened(weight, x.dtype), bias)
    pieces = (rearranged(weight, itemgetter(slice(start, start + at_once))) for start in range(0, length, at_once))
    out = torch.cat([F.linear(x, widened(piece, x.dtype)) for piece in pieces], dim=-1)
    return out if bias is None else out + bias


def span_spec(weight: Spec, rows: int) -> Spec:
    """Give the spec of so many neighbouring rows of a matrix."""
    strips, remainder = divmod(rows * weight.shape[0], matrix_size(weight)[0])
    require(not remainder, "a span cuts a strip of the packed matrix")
    return weight._replace(shape=(strips, *weight.shape[1:]))


def partial_linear_rule(x: Spec, weight: Spec, *, spans: Sequence[Sequence[int]]) -> Spec:
    *others, outputs = linear_rule(x, weight).shape
    require(bool(spans) and all(0 <= start < end <= outputs for start, end in spans), "a span lies outside the matrix")
    for edge in chain.from_iterable(spans):
        span_spec(weight, edge)
    return Spec((*others, sum(end - start for start, end in spans)))


def partial_linear_traffic(out: Spec, x: Spec, weight: Spec, **_: Any) -> int:
    return out.nbytes + x.nbytes + span_spec(weight, out.shape[-1]).nbytes


@machine(partial_linear_rule, product_flops, partial_linear_traffic, kind="product", rowwise=True, takes_quantised=True)
def partial_linear(x: Tensor, weight: Matrix, *, spans: Sequence[Sequence[int]]) -> Tensor:
    """Multiply by just the rows of the matrix from each start to each end."""
    import torch

    rows, _ = matrix_size(weight)
    strips = weight.shape[0]
    cuts = [slice(start * strips // rows, end * strips // rows) for start, end in spans]
    return torch.cat([linear(x, rearranged(weight, itemgetter(cut))) for cut in cuts], dim=-1)
