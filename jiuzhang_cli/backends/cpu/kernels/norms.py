"""Group and layer normalisation, channels last."""

import math

from jiuzhang_cli.backends.cpu.heavy_encoding import PIXEL_BLOCK
from jiuzhang_cli.backends.cpu.kernels.rowwise import copy_floats
from jiuzhang_cli.backends.cpu.kernels.scalars import arguments, from_bits, read, word, write
from jiuzhang_cli.backends.cpu.kernels.vectors import LANES, fma, kernel, load, silu, splat, store, total


@kernel
def group_moments(start: int, end: int, at: int) -> None:
    """For each block of pixels and each channel: the first value, and the sums of gaps from it and their squares.

    Summing gaps rather than values keeps the variance of a channel whose mean is large.
    """
    moments, x, pixels, channels = arguments(at)[:4]
    blocks = -(-pixels // PIXEL_BLOCK)
    for item in range(start, end):
        first = item % blocks * PIXEL_BLOCK
        source, origins = x + 4 * (item // blocks * pixels + first) * channels, moments + 12 * item * channels
        sums, squares = origins + 4 * channels, origins + 8 * channels
        copy_floats(origins, source, channels)
        for index in range(0, 2 * channels, LANES):
            store(sums, index, 2 * channels - index, splat(0.0))
        for pixel in range(min(PIXEL_BLOCK, pixels - first)):
            for lane in range(0, channels, LANES):
                left = channels - lane
                gap = load(source, pixel * channels + lane, left) - load(origins, lane, left)
                store(sums, lane, left, load(sums, lane, left) + gap)
                store(squares, lane, left, fma(gap, gap, load(squares, lane, left)))


@kernel
def group_scales(start: int, end: int, at: int) -> None:
    """Combines the moments in float64, into scales[picture, (mean, scale), channel]."""
    scales, moments, weight, pixels, channels, groups = arguments(at)[:6]
    blocks, size = -(-pixels // PIXEL_BLOCK), channels // groups
    for item in range(start, end):
        picture, first = item // groups, item % groups * size
        values = squares = 0.0
        for block in range(blocks):
            count, origins = min(PIXEL_BLOCK, pixels - block * PIXEL_BLOCK), (picture * blocks + block) * 3 * channels
            for index in range(origins + first, origins + first + size):
                origin, gaps = 1.0 * read(moments, index), 1.0 * read(moments, index + channels)
                values += gaps + count * origin
                squares += read(moments, index + 2 * channels) + origin * (2 * gaps + count * origin)
        mean = values / (pixels * size)
        deviation = math.sqrt(abs(squares / (pixels * size) - mean * mean) + from_bits(word(at, 6)))
        for channel in range(first, first + size):
            write(scales, 2 * picture * channels + channel, mean)
            write(scales, (2 * picture + 1) * channels + channel, read(weight, channel) / deviation)


@kernel
def group_apply(start: int, end: int, at: int) -> None:
    out, x, scales, bias, pixels, channels = arguments(at)[:6]
    activates = word(at, 6)
    for pixel in range(start, end):
        means = scales + 8 * (pixel // pixels * channels)
        for lane in range(0, channels, LANES):
            index, left = pixel * channels + lane, channels - lane
            y = fma(
                load(x, index, left) - load(means, lane, left),
                load(means, channels + lane, left),
                load(bias, lane, left),
            )
            store(out, index, left, silu(y) if activates else y)


@kernel
def layer_norm(start: int, end: int, at: int) -> None:
    out, x, weight, bias, width, eps = (
        word(at, 0),
        word(at, 1),
        word(at, 2),
        word(at, 3),
        word(at, 4),
        from_bits(word(at, 5)),
    )
    for row in range(start * width, end * width, width):
        values = squares = splat(0.0)
        for lane in range(0, width, LANES):
            values = values + load(x, row + lane, width - lane)
        mean = splat(total(values) / width)
        for lane in range(0, width, LANES):
            store(out, row + lane, width - lane, load(x, row + lane, width - lane) - mean)
            gap = load(out, row + lane, width - lane)  # read back, so that lanes past the end are zero
            squares = fma(gap, gap, squares)
        scale = splat(1 / math.sqrt(total(squares) / width + eps))
        for lane in range(0, width, LANES):
            left = width - lane
            y = load(out, row + lane, left) * scale
            store(out, row + lane, left, fma(y, load(weight, lane, left), load(bias, lane, left)) if weight else y)
