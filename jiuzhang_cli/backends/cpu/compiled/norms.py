"""Normalisations, channels last."""

import math

from jiuzhang_cli.backends.cpu.compiled.activations import silu
from jiuzhang_cli.backends.cpu.compiled.arguments import GroupNorm, Norm
from jiuzhang_cli.backends.cpu.compiled.language import ceil_divide
from jiuzhang_cli.backends.cpu.compiled.scalars import read, write
from jiuzhang_cli.backends.cpu.compiled.sizes import PIXEL_BLOCK
from jiuzhang_cli.backends.cpu.compiled.vectors import LANES, copy_floats, fill, fma, load, splat, store, total


def rms_norm(start: int, end: int, a: Norm, scratch: int) -> None:
    for row in range(start, end):
        x = a.x + 4 * row * a.width
        out = a.out + 4 * row * a.width
        squares = splat(0.0)
        for lane in range(0, a.width, LANES):
            values = load(x, lane, a.width - lane)
            squares = fma(values, values, squares)
        scale = splat(1 / math.sqrt(total(squares) / a.width + a.eps))
        for lane in range(0, a.width, LANES):
            left = a.width - lane
            store(out, lane, left, load(x, lane, left) * scale * (load(a.weight, lane, left) + splat(a.offset)))


def layer_norm(start: int, end: int, a: Norm, scratch: int) -> None:
    for row in range(start, end):
        x = a.x + 4 * row * a.width
        out = a.out + 4 * row * a.width
        sums = splat(0.0)
        for lane in range(0, a.width, LANES):
            sums = sums + load(x, lane, a.width - lane)
        mean = splat(total(sums) / a.width)
        squares = splat(0.0)
        for lane in range(0, a.width, LANES):
            left = a.width - lane
            store(out, lane, left, load(x, lane, left) - mean)
            deviation = load(out, lane, left)  # read back, so that lanes past the end are zero
            squares = fma(deviation, deviation, squares)
        scale = splat(1 / math.sqrt(total(squares) / a.width + a.eps))
        for lane in range(0, a.width, LANES):
            left = a.width - lane
            y = load(out, lane, left) * scale
            if a.weight:
                y = fma(y, load(a.weight, lane, left), load(a.bias, lane, left))
            store(out, lane, left, y)


def group_moments(start: int, end: int, a: GroupNorm, scratch: int) -> None:
    """Write the first value, and the sums of gaps from it and of their squares, for each block and channel.

    A block is of pixels. Summing gaps rather than values keeps the variance of a channel whose mean is large.
    """
    blocks = ceil_divide(a.pixels, PIXEL_BLOCK)
    for item in range(start, end):
        picture = item // blocks
        first_pixel = item % blocks * PIXEL_BLOCK
        source = a.x + 4 * (picture * a.pixels + first_pixel) * a.channels
        origins = a.moments + 4 * 3 * item * a.channels
        sums = origins + 4 * a.channels
        squares = sums + 4 * a.channels
        copy_floats(origins, source, a.channels)
        fill(sums, 2 * a.channels, splat(0.0))
        for pixel in range(min(PIXEL_BLOCK, a.pixels - first_pixel)):
            for lane in range(0, a.channels, LANES):
                left = a.channels - lane
                gap = load(source, pixel * a.channels + lane, left) - load(origins, lane, left)
                store(sums, lane, left, load(sums, lane, left) + gap)
                store(squares, lane, left, fma(gap, gap, load(squares, lane, left)))


def group_scales(start: int, end: int, a: GroupNorm, scratch: int) -> None:
    """Combine the moments in float64. An item is one group of one picture."""
    blocks = ceil_divide(a.pixels, PIXEL_BLOCK)
    size = a.channels // a.groups
    for item in range(start, end):
        picture = item // a.groups
        first_channel = item % a.groups * size
        values = 0.0
        squares = 0.0
        for block in range(blocks):
            count = min(PIXEL_BLOCK, a.pixels - block * PIXEL_BLOCK)
            moments = a.moments + 4 * 3 * (picture * blocks + block) * a.channels
            for channel in range(first_channel, first_channel + size):
                origin = 1.0 * read(moments, channel)
                gaps = 1.0 * read(moments, a.channels + channel)
                values += gaps + count * origin
                squares += read(moments, 2 * a.channels + channel) + origin * (2 * gaps + count * origin)
        mean = values / (a.pixels * size)
        deviation = math.sqrt(abs(squares / (a.pixels * size) - mean * mean) + a.eps)
        for channel in range(first_channel, first_channel + size):
            write(a.scales, 2 * picture * a.channels + channel, mean)
            write(a.scales, (2 * picture + 1) * a.channels + channel, read(a.weight, channel) / deviation)


def group_apply(start: int, end: int, a: GroupNorm, scratch: int) -> None:
    for pixel in range(start, end):
        means = a.scales + 4 * 2 * (pixel // a.pixels) * a.channels
        scales = means + 4 * a.channels
        for lane in range(0, a.channels, LANES):
            left = a.channels - lane
            index = pixel * a.channels + lane
            centred = load(a.x, index, left) - load(means, lane, left)
            y = fma(centred, load(scales, lane, left), load(a.bias, lane, left))
            store(a.out, index, left, silu(y) if a.applies_silu else y)
