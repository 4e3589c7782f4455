"""Machines that make a picture larger or smaller, by whole squares of pixels."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from jiuzhang_cli.engine.machine import machine, no_halo, require
from jiuzhang_cli.engine.plan import Spec

if TYPE_CHECKING:
    from torch import Tensor


def upsample_rule(x: Spec, *, height: int, width: int) -> Spec:
    halves = ((height + 1) // 2, (width + 1) // 2)
    require(len(x.shape) == 4 and x.shape[1:3] == halves, "that is not twice the size")
    return Spec((x.shape[0], height, width, x.shape[3]))


def upsample_halo(out: Spec, x: Spec, *, height: int, width: int) -> int | None:
    """Say that a band needs no rows beyond its own, unless an odd height keeps the bands from lining up."""
    return 0 if height % 2 == 0 else None


@machine(upsample_rule, action="copy", kind="move", halo=upsample_halo)
def upsample(x: Tensor, *, height: int, width: int) -> Tensor:
    """Double every pixel. An odd size drops the last copy."""
    squares = x[:, :, None, :, None].expand(-1, -1, 2, -1, 2, -1)
    doubled = squares.flatten(3, 4).flatten(1, 2)
    return doubled[:, :height, :width]


def spread_rule(x: Spec, *, factor: int, sources: tuple[int, ...]) -> Spec:
    require(len(x.shape) == 4, "it takes [batch, height, width, channels]")
    batch, height, width, channels = x.shape
    require(len(sources) % factor**2 == 0 and 0 <= min(sources) <= max(sources) < channels, "bad source channels")
    return Spec((batch, height * factor, width * factor, len(sources) // factor**2))


@machine(spread_rule, action="copy", kind="move", halo=no_halo, tables=("sources",))
def spread(x: Tensor, *, factor: int, sources: tuple[int, ...]) -> Tensor:
    """Grow each pixel into a square. `sources` gives the input channel for each (row, column, channel) of it."""
    import torch

    batch, height, width, _ = x.shape
    chosen = x[..., torch.as_tensor(sources, device=x.device)]
    squares = chosen.view(batch, height, width, factor, factor, -1)
    return squares.transpose(2, 3).reshape(batch, height * factor, width * factor, -1)


def pool_rule(x: Spec, *, factor: int, sources: tuple[int, ...], channels: int) -> Spec:
    require(len(x.shape) == 4, "it takes [batch, height, width, channels]")
    batch, height, width, inputs = x.shape
    require(height % factor == width % factor == 0, "the squares do not tile the picture")
    require(len(sources) % channels == 0 and -1 <= min(sources) <= max(sources) < factor**2 * inputs, "bad sources")
    return Spec((batch, height // factor, width // factor, channels))


def pool_flops(out: Spec, x: Spec, **_: Any) -> int:
    return x.level


@machine(pool_rule, pool_flops, halo=no_halo, tables=("sources",))
def pool(x: Tensor, *, factor: int, sources: tuple[int, ...], channels: int) -> Tensor:
    """Shrink each square of pixels to one, whose channels are the means of equal runs of `sources`.

    A source counts through the square's (row, column, channel); -1 is a zero.
    """
    import torch
    import torch.nn.functional as F

    batch, height, width, _ = x.shape
    squares = x.view(batch, height // factor, factor, width // factor, -1).transpose(2, 3).flatten(3)
    ending_in_zero = F.pad(squares, (0, 1))
    chosen = ending_in_zero[..., torch.as_tensor(sources, device=x.device)]
    return chosen.view(*squares.shape[:3], channels, -1).mean(-1)


def mean_of_pixels_rule(x: Spec) -> Spec:
    require(len(x.shape) == 4, "it takes [batch, height, width, channels]")
    return Spec(x.shape)


@machine(mean_of_pixels_rule, pool_flops)
def mean_of_pixels(x: Tensor) -> Tensor:
    """Give every pixel of a picture the mean of them all."""
    return x.mean(dim=(1, 2), keepdim=True).expand_as(x)
