"""Machines that multiply by, or look up in, a weight matrix."""

from math import isqrt, prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from jiuzhang_cli.engine.machine import machine, per_element, require
from jiuzhang_cli.engine.plan import Spec
from jiuzhang_cli.engine.scheduler import spec_of
from jiuzhang_cli.machines.packing import BLOCK_ROWS, matrix_size, widened

# A convolution takes a large picture in slabs of about this size, as Torch may gather every patch of what it is given.
SLAB_BYTES = 32 << 20
# A weight of another type than its input is converted this many elements at a time.
WIDENED_AT_ONCE = 1 << 24


def embedding_rule(ids: Spec, table: Spec) -> Spec:
    require(ids.dtype == "int64", "it takes integer ids")
    return Spec((*ids.shape, matrix_size(table)[1]))


@machine(embedding_rule, traffic=lambda out, ids, table: out.nbytes + ids.level * table.nbytes // matrix_size(table)[0])
def embedding(ids: Tensor, table: Tensor) -> Tensor:
    if table.dtype != torch.uint8:
        return F.embedding(ids, table).float()
    firsts = BLOCK_ROWS * torch.arange(ids.numel(), device=ids.device).view_as(ids)
    return F.embedding(firsts + ids % BLOCK_ROWS, widened(table[ids.flatten() // BLOCK_ROWS]))


def grid_sample_rule(places: Spec, table: Spec) -> Spec:
    require(len(places.shape) == 3 and places.shape[2] == 2, "each place needs a row and a column")
    require(len(table.shape) == 2 and isqrt(table.shape[0]) ** 2 == table.shape[0], "the table is not a square grid")
    return Spec((*places.shape[:2], table.shape[1]))


@machine(grid_sample_rule, per_element(8))
def grid_sample(places: Tensor, table: Tensor) -> Tensor:
    """Look up fractional (row, column) places in a square grid of embeddings, blending the four around each."""
    side = isqrt(len(table))
    before, after = places.floor().long().clamp(0, side - 1), places.ceil().long().clamp(0, side - 1)
    down, right = (places - before).split(1, dim=-1)
    upper, lower = (
        torch.lerp(embedding(row * side + before[..., 1], table), embedding(row * side + after[..., 1], table), right)
        for row in (before[..., 0], after[..., 0])
    )
    return torch.lerp(upper, lower, down)


def product_flops(out: Spec, x: Spec, weight: Spec, *_: Spec, **__: Any) -> int:
    return 2 * out.level * matrix_size(weight)[1]


def linear_rule(x: Spec, weight: Spec, bias: Spec | None = None) -> Spec:
    outputs, port = matrix_size(weight)
    require(x.shape[-1] == port, f"a {x.shape[-1]}-wide input cannot feed a {port}-wide port")
    require(bias is None or bias.shape == (outputs,), "the bias is not as wide as the output")
    return Spec((*x.shape[:-1], outputs))


@machine(linear_rule, product_flops)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rows = (
        len(weight) if weight.dtype == x.dtype else max(len(weight) * WIDENED_AT_ONCE // prod(matrix_size(weight)), 1)
    )
    if rows >= len(weight):
        return F.linear(x, widened(weight, x.dtype), None if bias is None else bias.to(x.dtype))
    out = torch.cat([F.linear(x, widened(block, x.dtype)) for block in weight.split(rows)], dim=-1)
    return out if bias is None else out + bias.to(x.dtype)


def conv2d_rule(x: Spec, weight: Spec, bias: Spec, *, stride: int, padding: tuple[int, int]) -> Spec:
    require(len(x.shape) == len(weight.shape) == 4, "it takes [batch, height, width, channels] and a 2D kernel")
    require(x.shape[3] == weight.shape[1], f"{x.shape[3]} channels cannot feed a {weight.shape[1]}-channel port")
    require(bias.shape == weight.shape[:1], "the bias is not as wide as the output")
    height, width = ((x.shape[1 + axis] + sum(padding) - weight.shape[2 + axis]) // stride + 1 for axis in (0, 1))
    require(min(height, width) > 0, "the picture is smaller than the kernel")
    return Spec((x.shape[0], height, width, weight.shape[0]))


@machine(conv2d_rule, product_flops)
def conv2d(x: Tensor, weight: Tensor, bias: Tensor, *, stride: int, padding: tuple[int, int]) -> Tensor:
    """`padding` is the zeros before and after, on both axes."""
    batch, height, width, _ = shape = conv2d_rule(
        *map(spec_of, (x, weight, bias)), stride=stride, padding=padding
    ).shape
    rows = max(SLAB_BYTES // (4 * batch * stride**2 * width * max(weight.shape[:2])), 1)
    weight, bias = weight.to(x.dtype), bias.to(x.dtype)
    if rows >= height and padding[0] == padding[1]:
        return F.conv2d(x.permute(0, 3, 1, 2), weight, bias, stride, padding[0]).permute(0, 2, 3, 1)
    out = x.new_empty(shape)
    for first in range(0, height, rows):
        top = first * stride - padding[0]
        bottom = top + (min(rows, height - first) - 1) * stride + weight.shape[2]
        slab = F.pad(x[:, max(top, 0) : bottom], (0, 0, *padding, max(-top, 0), max(bottom - x.shape[1], 0)))
        out[:, first : first + rows] = F.conv2d(slab.permute(0, 3, 1, 2), weight, bias, stride).permute(0, 2, 3, 1)
    return out
