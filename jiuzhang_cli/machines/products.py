"""The product with a weight matrix, plain or quantised."""

from __future__ import annotations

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
    """What `linear` takes for temporaries, to turn this weight into float32."""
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
