"""Convolutions over a picture, and over a few frames of one."""

from __future__ import annotations

from math import prod
from typing import TYPE_CHECKING, Any

from jiuzhang_cli.engine.buffers import spec_of
from jiuzhang_cli.engine.machine import machine, require
from jiuzhang_cli.engine.plan import Spec
from jiuzhang_cli.machines.products import product_flops

if TYPE_CHECKING:
    from torch import Tensor

# A convolution takes a large picture in slabs of about this size, as Torch may gather every patch of what it is given.
SLAB_BYTES = 32 << 20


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
    """Count the rows that a band needs beyond its own.

    Bands of the input and of the output line up only if the stride alone relates their heights.
    """
    return weight.shape[2] // 2 if x.shape[1] == stride * out.shape[1] else None


def conv2d_temporaries(out: Spec, x: Spec, weight: Spec, bias: Spec, **_: Any) -> int:
    """Count the bytes of the output, a few slabs, and two float32 copies of the weight."""
    slabs = min(8 * (x.level + out.level), 3 * SLAB_BYTES)
    return 4 * out.level + slabs + 8 * weight.level


@machine(conv2d_rule, product_flops, kind="product", rowwise=True, halo=conv2d_halo, temporaries=conv2d_temporaries)
def conv2d(x: Tensor, weight: Tensor, bias: Tensor, *, stride: int, padding: tuple[int, int]) -> Tensor:
    """Convolve pictures. `padding` is the zeros before and after, on both axes."""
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


def conv3d_rule(x: Spec, weight: Spec, bias: Spec, *, frames: int) -> Spec:
    require(len(x.shape) == 4 and x.shape[1] % frames == 0, f"it takes {frames} frames, one below the other")
    require(weight.shape[1:] == (x.shape[3], 3, 3, 3), "it takes a 3x3x3 kernel that is as wide as its input")
    require(bias.shape == weight.shape[:1], "the bias is not as wide as the output")
    return Spec((*x.shape[:3], weight.shape[0]))


def conv3d_flops(out: Spec, x: Spec, weight: Spec, bias: Spec, *, frames: int) -> int:
    """Count the operations. The first and the last frame each lack a neighbour."""
    frame_pairs = 3 * frames - 2
    return 2 * out.level // frames * frame_pairs * x.shape[3] * prod(weight.shape[3:])


def conv3d_temporaries(out: Spec, x: Spec, weight: Spec, bias: Spec, *, frames: int) -> int:
    """Count the bytes of the output, and what one frame's convolution takes."""
    out_frame = Spec((out.level // frames,))
    x_frame = Spec((x.level // frames,))
    return 4 * out.level + conv2d_temporaries(out_frame, x_frame, Spec((weight.level // 3,)), bias)


@machine(conv3d_rule, conv3d_flops, kind="product", rowwise=True, temporaries=conv3d_temporaries)
def conv3d(x: Tensor, weight: Tensor, bias: Tensor, *, frames: int) -> Tensor:
    """Convolve with a 3x3x3 kernel and zeros on every side, as a sum of flat convolutions.

    The frames lie one below the other in a picture, so that other machines, such as a group norm, take them as one.
    """
    import torch

    sources = x.chunk(frames, dim=1)
    out = bias.to(x.dtype).repeat(*x.shape[:3], 1)
    no_bias = torch.zeros_like(bias)
    for frame, target in enumerate(out.chunk(frames, dim=1)):
        for source in range(max(frame - 1, 0), min(frame + 2, frames)):
            kernel = weight[:, :, source - frame + 1].contiguous()
            target += conv2d(sources[source], kernel, no_bias, stride=1, padding=(1, 1))
    return out
