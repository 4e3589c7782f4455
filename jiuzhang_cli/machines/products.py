"""Machines that multiply by, or look up in, a weight matrix."""

from __future__ import annotations

from math import isqrt, prod
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from jiuzhang_cli.engine.buffers import Buffer, spec_of
from jiuzhang_cli.engine.machine import machine, no_halo, per_element, require
from jiuzhang_cli.engine.plan import Spec
from jiuzhang_cli.machines.packing import FORMATS, Matrix, matrix_size, rearranged, widened

if TYPE_CHECKING:
    from torch import Tensor

# A convolution takes a large picture in slabs of about this size, as Torch may gather every patch of what it is given.
SLAB_BYTES = 32 << 20
# A weight of another type than its input is converted this many elements at a time.
WIDENED_AT_ONCE = 1 << 24


def widening_bytes(weight: Spec) -> int:
    """What `linear` takes for temporaries, to turn this weight into float32."""
    if weight.dtype == "float32":
        return 0
    bytes_each = 16 if weight.is_packed else 4
    return bytes_each * min(prod(matrix_size(weight)), WIDENED_AT_ONCE)


def embedding_rule(ids: Spec, table: Spec) -> Spec:
    require(ids.dtype == "int64", "it takes integer ids")
    _, width = matrix_size(table)
    return Spec((*ids.shape, width))


def embedding_traffic(out: Spec, ids: Spec, table: Spec) -> int:
    entries, _ = matrix_size(table)
    return out.nbytes + ids.level * table.nbytes // entries


def embedding_temporaries(out: Spec, ids: Spec, table: Spec) -> int:
    """From a packed table, each id unpacks a whole block."""
    return 4 * out.level * (48 if table.is_packed else 2)


@machine(
    embedding_rule, traffic=embedding_traffic, kind="lookup", takes_quantised=True, temporaries=embedding_temporaries
)
def embedding(ids: Tensor, table: Matrix) -> Tensor:
    import torch
    import torch.nn.functional as F

    if not isinstance(table, Buffer):
        return F.embedding(ids, table).float()
    block_rows = FORMATS[table.spec.format].rows
    blocks = widened(rearranged(table, itemgetter(ids.flatten() // block_rows)))
    block_starts = block_rows * torch.arange(ids.numel(), device=ids.device).view_as(ids)
    return F.embedding(block_starts + ids % block_rows, blocks)


def grid_sample_rule(places: Spec, table: Spec) -> Spec:
    require(len(places.shape) == 3 and places.shape[2] == 2, "each place needs a row and a column")
    entries, width = matrix_size(table)
    require(isqrt(entries) ** 2 == entries, "the table is not a square grid")
    return Spec((*places.shape[:2], width))


@machine(grid_sample_rule, per_element(8), kind="lookup", takes_quantised=True)
def grid_sample(places: Tensor, table: Matrix) -> Tensor:
    """Looks up fractional (row, column) places in a square grid of embeddings, blending the four around each."""
    entries, _ = matrix_size(table)
    side = isqrt(entries)
    before = places.floor().long().clamp(0, side - 1)
    after = places.ceil().long().clamp(0, side - 1)
    down, right = (places - before).split(1, dim=-1)

    def along_row(row: Tensor) -> Tensor:
        left_value = embedding(row * side + before[..., 1], table)
        right_value = embedding(row * side + after[..., 1], table)
        return left_value.lerp(right_value, right)

    return along_row(before[..., 0]).lerp(along_row(after[..., 0]), down)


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


def conv2d_rule(x: Spec, weight: Spec, bias: Spec, *, stride: int, padding: tuple[int, int]) -> Spec:
    require(len(x.shape) == len(weight.shape) == 4, "it takes [batch, height, width, channels] and a 2D kernel")
    batch, height, width, channels = x.shape
    outputs, inputs, kernel_height, kernel_width = weight.shape
    require(channels == inputs, f"{channels} channels cannot feed a {inputs}-channel port")
    require(bias.shape == (outputs,), "the bias is not as wide as the output")
    out_height = (height + sum(padding) - kernel_height) // stride + 1
    out_width = (width + sum(padding) - kernel_width) // stride + 1
    require(min(out_height, out_width) > 0, "the picture is smaller than the kernel")
    return Spec((batch, out_height, out_width, outputs))


def conv2d_halo(out: Spec, x: Spec, weight: Spec, bias: Spec, *, stride: int, padding: tuple[int, int]) -> int | None:
    """Bands of the input and of the output line up only if the stride alone relates their heights."""
    return weight.shape[2] // 2 if x.shape[1] == stride * out.shape[1] else None


def conv2d_temporaries(out: Spec, x: Spec, weight: Spec, bias: Spec, **_: Any) -> int:
    """Its output, a few slabs, and two float32 copies of the weight."""
    slabs = min(8 * (x.level + out.level), 3 * SLAB_BYTES)
    return 4 * out.level + slabs + 8 * weight.level


@machine(conv2d_rule, product_flops, kind="product", rowwise=True, halo=conv2d_halo, temporaries=conv2d_temporaries)
def conv2d(x: Tensor, weight: Tensor, bias: Tensor, *, stride: int, padding: tuple[int, int]) -> Tensor:
    """`padding` is the zeros before and after, on both axes."""
    import torch.nn.functional as F

    shape = conv2d_rule(spec_of(x), spec_of(weight), spec_of(bias), stride=stride, padding=padding).shape
    batch, height, width, _ = shape
    weight = weight.to(x.dtype)
    bias = bias.to(x.dtype)

    def convolved(picture: Tensor, zeros: int) -> Tensor:
        return F.conv2d(picture.permute(0, 3, 1, 2), weight, bias, stride, zeros).permute(0, 2, 3, 1)

    bytes_per_row = 4 * batch * stride**2 * width * max(weight.shape[:2])
    slab_rows = max(SLAB_BYTES // bytes_per_row, 1)
    if slab_rows >= height and padding[0] == padding[1]:
        return convolved(x, padding[0])
    out = x.new_empty(shape)
    for first in range(0, height, slab_rows):
        last = min(first + slab_rows, height) - 1
        top = first * stride - padding[0]
        bottom = last * stride - padding[0] + weight.shape[2]
        above = max(-top, 0)
        below = max(bottom - x.shape[1], 0)
        slab = F.pad(x[:, max(top, 0) : bottom], (0, 0, *padding, above, below))
        out[:, first : last + 1] = convolved(slab, 0)
    return out
