"""3x3 convolution by Winograd's F(4x4, 3x3), which takes 36 multiplications for what would be 144.

The transformed weights are four times the stored ones, so they are made in the cache as they are used, never kept.
"""

from jiuzhang_cli.backends.cpu.encoding import FLOAT32
from jiuzhang_cli.backends.cpu.heavy_encoding import CHANNEL_BLOCK, PANEL, PLACES, SKEW, TILE_BLOCK
from jiuzhang_cli.backends.cpu.kernels.panels import panel_product, stored_panel
from jiuzhang_cli.backends.cpu.kernels.scalars import arguments, stack_floats, word
from jiuzhang_cli.backends.cpu.kernels.vectors import (
    LANES,
    fma,
    get,
    inlined,
    kernel,
    load,
    prefetch,
    put,
    splat,
    store,
)

# One thread's scratch, in floats: sums [place, tile, PANEL], then weights [place, channel, PANEL], then their raw taps.
SUMS_STRIDE, WEIGHTS_STRIDE = TILE_BLOCK * PANEL + SKEW, CHANNEL_BLOCK * PANEL + SKEW
WEIGHTS_AT, TAPS_AT = PLACES * SUMS_STRIDE, PLACES * (SUMS_STRIDE + WEIGHTS_STRIDE)

one_patch = stack_floats(PLACES * LANES)
multiply = panel_product(row_stride=CHANNEL_BLOCK, step=1, adds=True, lookahead=6144)


@inlined
def input_line(out: int, stride: int, source: int, step: int) -> None:
    d0, d1, d2 = get(source, 0), get(source, step), get(source, 2 * step)
    d3, d4, d5 = get(source, 3 * step), get(source, 4 * step), get(source, 5 * step)
    even, odd, near, far = fma(splat(-4.0), d2, d4), fma(splat(-4.0), d1, d3), d4 - d2, d3 - d1
    put(out, 0, fma(splat(4.0), d0 - d2, near))
    put(out, stride, even + odd)
    put(out, 2 * stride, even - odd)
    put(out, 3 * stride, fma(splat(2.0), far, near))
    put(out, 4 * stride, fma(splat(-2.0), far, near))
    put(out, 5 * stride, fma(splat(-4.0), far, d5 - d3))


@inlined
def weight_line(out: int, stride: int, source: int, step: int) -> None:
    """Without the rows' constant factors, which `output_line` applies far less often."""
    g0, g1, g2 = get(source, 0), get(source, step), get(source, 2 * step)
    ends, weighted = g0 + g2, fma(splat(4.0), g2, g0)
    put(out, 0, g0)
    put(out, stride, ends + g1)
    put(out, 2 * stride, ends - g1)
    put(out, 3 * stride, fma(splat(2.0), g1, weighted))
    put(out, 4 * stride, fma(splat(-2.0), g1, weighted))
    put(out, 5 * stride, g2)


@inlined
def output_line(out: int, stride: int, source: int, step: int) -> None:
    m1, m2, m3, m4 = get(source, step), get(source, 2 * step), get(source, 3 * step), get(source, 4 * step)
    near_sum, near_gap = (m1 + m2) * splat(-1 / 6), (m1 - m2) * splat(-1 / 6)
    far_sum, far_gap = (m3 + m4) * splat(1 / 24), (m3 - m4) * splat(1 / 12)
    put(out, 0, fma(splat(0.25), get(source, 0), near_sum + far_sum))
    put(out, stride, near_gap + far_gap)
    put(out, 2 * stride, fma(splat(4.0), far_sum, near_sum))
    put(out, 3 * stride, fma(splat(4.0), far_gap, near_gap) + get(source, 5 * step))


@inlined
def tile_corner(tile: int, height: int, width: int) -> tuple[int, int, int]:
    """The picture in the batch, and the tile's top and left."""
    down, across = (height + 3) // 4, (width + 3) // 4
    return tile // across // down, tile // across % down * 4, tile % across * 4


@kernel
def winograd_input(start: int, end: int, at: int) -> None:
    """Writes patches[block, channel block, place, tile, channel]. If `doubled`, it reads `x` as if upsampled."""
    patches, x, first, block = word(at, 0), word(at, 1), word(at, 2), word(at, 4)
    height, width, channels, doubled = arguments(at)[5:9]
    stored_height, stored_width = (height + doubled) >> doubled, (width + doubled) >> doubled
    stride, channel_blocks = block * CHANNEL_BLOCK + SKEW, -(-channels // CHANNEL_BLOCK)
    pixels, half_done = one_patch(), one_patch()
    for tile in range(start, end):
        picture, top, left = tile_corner(first + tile, height, width)
        for channel in range(0, channels, LANES):
            for row in range(6):
                y = top + row - 1
                line = (picture * stored_height + (y >> doubled)) * stored_width
                for column in range(6):
                    inside = 0 <= y < height and 0 <= left + column - 1 < width
                    index = (line + ((left + column - 1) >> doubled)) * channels + channel
                    put(pixels, column * LANES, load(x, index, channels - channel if inside else 0))
                input_line(half_done + 4 * row * 6 * LANES, LANES, pixels, LANES)
            section = (tile // block * channel_blocks + channel // CHANNEL_BLOCK) * PLACES * stride
            target = patches + 4 * (section + tile % block * CHANNEL_BLOCK + channel % CHANNEL_BLOCK)
            for column in range(6):
                input_line(target + 4 * column * stride, 6 * stride, half_done + 4 * column * LANES, 6 * LANES)


@kernel
def transform_weights(scratch: int, kind: int, weight: int, first: int, stride: int, outputs: int, inputs: int) -> None:
    weights, taps, half_done = scratch + 4 * WEIGHTS_AT, scratch + 4 * TAPS_AT, one_patch()
    stored_panel(kind, taps, weight, first, stride, outputs, 9 * inputs)
    for channel in range(inputs):
        for lane in range(0, PANEL, LANES):
            for row in range(3):
                weight_line(
                    half_done + 4 * row * 6 * LANES, LANES, taps + 4 * ((9 * channel + 3 * row) * PANEL + lane), PANEL
                )
            for column in range(6):
                target = weights + 4 * (column * WEIGHTS_STRIDE + channel * PANEL + lane)
                weight_line(target, 6 * WEIGHTS_STRIDE, half_done + 4 * column * LANES, 6 * LANES)


@kernel
def write_tile(at: int, sums: int, tile: int, first_output: int) -> None:
    out, height, width, outputs = word(at, 0), word(at, 5), word(at, 6), word(at, 9)
    bias, addend, addend_stride = arguments(at)[12:15]
    (picture, top, left), half_done, pixels = tile_corner(tile, height, width), one_patch(), one_patch()
    for lane in range(0, min(PANEL, outputs - first_output), LANES):
        channel = first_output + lane
        for column in range(6):
            output_line(
                half_done + 4 * column * LANES, 6 * LANES, sums + 4 * (column * SUMS_STRIDE + lane), 6 * SUMS_STRIDE
            )
        shift = load(bias, channel, outputs - channel)
        for row in range(min(4, height - top)):
            output_line(pixels, LANES, half_done + 4 * row * 6 * LANES, LANES)
            for column in range(min(4, width - left)):
                pixel, value = (
                    (picture * height + top + row) * width + left + column,
                    get(pixels, column * LANES) + shift,
                )
                if addend:
                    value = value + load(addend, pixel * addend_stride + channel, outputs - channel)
                store(out, pixel * outputs + channel, outputs - channel, value)


@kernel
def winograd_product(start: int, end: int, at: int, scratch: int) -> None:
    """An item is a block of tiles by a panel of output channels."""
    patches, first, count, block = arguments(at)[1:5]
    inputs, outputs, weight, kind = word(at, 7), word(at, 9), word(at, 10), word(at, 11)
    stride, channel_blocks = block * CHANNEL_BLOCK + SKEW, -(-inputs // CHANNEL_BLOCK)
    panels, element_bytes = -(-outputs // PANEL), 4 if kind == FLOAT32 else 2
    # In a doubled picture of even size, neighbouring pixels cancel exactly in row 2 and column 2 of every patch.
    sparse = word(at, 8) != 0 and word(at, 5) % 2 == 0 and word(at, 6) % 2 == 0
    for item in range(start, end):
        first_tile, first_output = item // panels * block, item % panels * PANEL
        tiles = min(block, count - first_tile)
        for place in range(PLACES):
            for index in range(0, (tiles + 3) // 4 * 4 * PANEL, LANES):
                put(scratch, place * SUMS_STRIDE + index, splat(0.0))
        for channel in range(0, inputs, CHANNEL_BLOCK):
            depth, corner = min(CHANNEL_BLOCK, inputs - channel), 9 * (first_output * inputs + channel)
            transform_weights(scratch, kind, weight, corner, 9 * inputs, min(PANEL, outputs - first_output), depth)
            section = (item // panels * channel_blocks + channel // CHANNEL_BLOCK) * PLACES
            for place in range(PLACES):
                if place < PANEL:  # the next channels' weights arrive from memory while these are multiplied
                    upcoming = weight + element_bytes * (corner + 9 * (place * inputs + CHANNEL_BLOCK))
                    for line in range(0, 9 * CHANNEL_BLOCK * element_bytes, 64):
                        prefetch(upcoming + line)
                if not (sparse and (place // 6 == 2 or place % 6 == 2)):
                    sums, weights = (
                        scratch + 4 * place * SUMS_STRIDE,
                        scratch + 4 * (WEIGHTS_AT + place * WEIGHTS_STRIDE),
                    )
                    multiply(sums, patches + 4 * (section + place) * stride, weights, tiles, depth)
        for tile in range(tiles):
            write_tile(at, scratch + 4 * tile * PANEL, first + first_tile + tile, first_output)
