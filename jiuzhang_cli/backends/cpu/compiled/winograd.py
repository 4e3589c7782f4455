"""3x3 convolution by Winograd's F(4x4, 3x3), which takes 36 multiplications for what would be 144.

The transformed weights are four times the stored ones, so they are made in the cache as they are used, never kept.
Each transform is done along rows and then along columns, by a function for one line: it reads vectors `step` floats
apart and writes vectors `stride` floats apart.
"""

from jiuzhang_cli.backends.cpu.compiled.arguments import Convolution
from jiuzhang_cli.backends.cpu.compiled.language import ceil_divide, compiled, inlined
from jiuzhang_cli.backends.cpu.compiled.panels import clear_sums, panel_product, transpose_panel
from jiuzhang_cli.backends.cpu.compiled.scalars import stack_floats
from jiuzhang_cli.backends.cpu.compiled.sizes import CHANNEL_BLOCK, PANEL, PLACES, SKEW, TILE_BLOCK
from jiuzhang_cli.backends.cpu.compiled.vectors import (
    LANES,
    element_bytes,
    fma,
    get,
    load,
    prefetch,
    put,
    splat,
    store,
)

# A thread's scratch holds sums [place, tile, PANEL], weights [place, channel, PANEL], and those weights' nine taps.
SUMS_STRIDE = TILE_BLOCK * PANEL + SKEW
WEIGHTS_STRIDE = CHANNEL_BLOCK * PANEL + SKEW
WEIGHTS_AT = 4 * PLACES * SUMS_STRIDE
TAPS_AT = WEIGHTS_AT + 4 * PLACES * WEIGHTS_STRIDE

one_patch = stack_floats(PLACES * LANES)
multiply_panel = panel_product(row_stride=CHANNEL_BLOCK, step=1, adds=True, lookahead=6144)


@inlined
def input_line(out: int, stride: int, source: int, step: int) -> None:
    d0, d1, d2 = get(source, 0), get(source, step), get(source, 2 * step)
    d3, d4, d5 = get(source, 3 * step), get(source, 4 * step), get(source, 5 * step)
    even = fma(splat(-4.0), d2, d4)
    odd = fma(splat(-4.0), d1, d3)
    even_gap = d4 - d2
    odd_gap = d3 - d1
    put(out, 0, fma(splat(4.0), d0 - d2, even_gap))
    put(out, stride, even + odd)
    put(out, 2 * stride, even - odd)
    put(out, 3 * stride, fma(splat(2.0), odd_gap, even_gap))
    put(out, 4 * stride, fma(splat(-2.0), odd_gap, even_gap))
    put(out, 5 * stride, fma(splat(-4.0), odd_gap, d5 - d3))


@inlined
def weight_line(out: int, stride: int, source: int, step: int) -> None:
    """Transform a line of three taps, without the constant factors, which `output_line` applies far less often."""
    g0, g1, g2 = get(source, 0), get(source, step), get(source, 2 * step)
    ends = g0 + g2
    weighted_ends = fma(splat(4.0), g2, g0)
    put(out, 0, g0)
    put(out, stride, ends + g1)
    put(out, 2 * stride, ends - g1)
    put(out, 3 * stride, fma(splat(2.0), g1, weighted_ends))
    put(out, 4 * stride, fma(splat(-2.0), g1, weighted_ends))
    put(out, 5 * stride, g2)


@inlined
def output_line(out: int, stride: int, source: int, step: int) -> None:
    m0, m1, m2 = get(source, 0), get(source, step), get(source, 2 * step)
    m3, m4, m5 = get(source, 3 * step), get(source, 4 * step), get(source, 5 * step)
    near_sum = (m1 + m2) * splat(-1 / 6)
    near_gap = (m1 - m2) * splat(-1 / 6)
    far_sum = (m3 + m4) * splat(1 / 24)
    far_gap = (m3 - m4) * splat(1 / 12)
    put(out, 0, fma(splat(0.25), m0, near_sum + far_sum))
    put(out, stride, near_gap + far_gap)
    put(out, 2 * stride, fma(splat(4.0), far_sum, near_sum))
    put(out, 3 * stride, fma(splat(4.0), far_gap, near_gap) + m5)


@inlined
def tile_corner(tile: int, height: int, width: int) -> tuple[int, int, int]:
    """Find a tile's picture in the batch, and its top and left."""
    down = ceil_divide(height, 4)
    across = ceil_divide(width, 4)
    return tile // across // down, tile // across % down * 4, tile % across * 4


def transform_input(start: int, end: int, a: Convolution, scratch: int) -> None:
    """Write the patches. An item is a tile."""
    stored_height = (a.height + a.doubled) >> a.doubled
    stored_width = (a.width + a.doubled) >> a.doubled
    stride = a.tile_block * CHANNEL_BLOCK + SKEW
    channel_blocks = ceil_divide(a.inputs, CHANNEL_BLOCK)
    pixels = one_patch()
    half_done = one_patch()
    for tile in range(start, end):
        picture, top, left = tile_corner(a.first_tile + tile, a.height, a.width)
        for channel in range(0, a.inputs, LANES):
            for row in range(6):
                y = top + row - 1
                line = (picture * stored_height + (y >> a.doubled)) * stored_width
                for column in range(6):
                    x = left + column - 1
                    is_inside = 0 <= y < a.height and 0 <= x < a.width
                    index = (line + (x >> a.doubled)) * a.inputs + channel
                    put(pixels, column * LANES, load(a.x, index, a.inputs - channel if is_inside else 0))
                for x in range(left + 5, left + 9):  # what the next tile adds to this one's pixels
                    prefetch(a.x + 4 * ((line + (x >> a.doubled)) * a.inputs + channel))
                input_line(half_done + 4 * row * 6 * LANES, LANES, pixels, LANES)
            section = (tile // a.tile_block * channel_blocks + channel // CHANNEL_BLOCK) * PLACES * stride
            target = a.patches + 4 * (section + tile % a.tile_block * CHANNEL_BLOCK + channel % CHANNEL_BLOCK)
            for column in range(6):
                input_line(target + 4 * column * stride, 6 * stride, half_done + 4 * column * LANES, 6 * LANES)


@compiled
def transform_weights(scratch: int, channels: int) -> None:
    """Turn the taps in the scratch into the weights there."""
    half_done = one_patch()
    for channel in range(channels):
        for lane in range(0, PANEL, LANES):
            for row in range(3):
                taps = scratch + TAPS_AT + 4 * ((9 * channel + 3 * row) * PANEL + lane)
                weight_line(half_done + 4 * row * 6 * LANES, LANES, taps, PANEL)
            for column in range(6):
                target = scratch + WEIGHTS_AT + 4 * (column * WEIGHTS_STRIDE + channel * PANEL + lane)
                weight_line(target, 6 * WEIGHTS_STRIDE, half_done + 4 * column * LANES, 6 * LANES)


@compiled
def write_tile(a: Convolution, sums: int, tile: int, first_output: int) -> None:
    picture, top, left = tile_corner(tile, a.height, a.width)
    half_done = one_patch()
    pixels = one_patch()
    for lane in range(0, min(PANEL, a.outputs - first_output), LANES):
        channel = first_output + lane
        count = a.outputs - channel
        for column in range(6):
            source = sums + 4 * (column * SUMS_STRIDE + lane)
            output_line(half_done + 4 * column * LANES, 6 * LANES, source, 6 * SUMS_STRIDE)
        bias = load(a.bias, channel, count)
        for row in range(min(4, a.height - top)):
            output_line(pixels, LANES, half_done + 4 * row * 6 * LANES, LANES)
            for column in range(min(4, a.width - left)):
                pixel = (picture * a.height + top + row) * a.width + left + column
                value = get(pixels, column * LANES) + bias
                if a.addend:
                    value = value + load(a.addend, pixel * a.addend_stride + channel, count)
                store(a.out, pixel * a.outputs + channel, count, value)


@compiled
def fetch_tile(a: Convolution, tile: int, first_output: int) -> None:
    """Start to fetch what `write_tile` will touch, which lies too scattered for the processor to guess."""
    picture, top, left = tile_corner(tile, a.height, a.width)
    for row in range(4):
        for column in range(4):
            pixel = (picture * a.height + top + row) * a.width + left + column
            for channel in range(first_output, first_output + PANEL, 16):
                prefetch(a.out + 4 * (pixel * a.outputs + channel))
                if a.addend_stride:
                    prefetch(a.addend + 4 * (pixel * a.outputs + channel))


def multiply(start: int, end: int, a: Convolution, scratch: int) -> None:
    """Multiply the patches and write the output. An item is a block of tiles by a panel of output channels."""
    stride = a.tile_block * CHANNEL_BLOCK + SKEW
    channel_blocks = ceil_divide(a.inputs, CHANNEL_BLOCK)
    panels = ceil_divide(a.outputs, PANEL)
    size = element_bytes(a.format)
    # In a doubled picture of even size, neighbouring pixels cancel exactly in row 2 and column 2 of every patch.
    has_zeros = a.doubled != 0 and a.height % 2 == 0 and a.width % 2 == 0
    for item in range(start, end):
        first_tile = item // panels * a.tile_block
        first_output = item % panels * PANEL
        tiles = min(a.tile_block, a.tiles - first_tile)
        outputs = min(PANEL, a.outputs - first_output)
        for place in range(PLACES):
            clear_sums(scratch + 4 * place * SUMS_STRIDE, tiles)
        for channel in range(0, a.inputs, CHANNEL_BLOCK):
            depth = min(CHANNEL_BLOCK, a.inputs - channel)
            corner = 9 * (first_output * a.inputs + channel)
            transpose_panel(a.format, scratch + TAPS_AT, a.weight, corner, 9 * a.inputs, outputs, 9 * depth)
            transform_weights(scratch, depth)
            section = (item // panels * channel_blocks + channel // CHANNEL_BLOCK) * PLACES
            for place in range(PLACES):
                if place < PANEL:  # the next channels' weights arrive from memory while these are multiplied
                    upcoming = a.weight + size * (corner + 9 * (place * a.inputs + CHANNEL_BLOCK))
                    for line in range(0, 9 * CHANNEL_BLOCK * size, 64):
                        prefetch(upcoming + line)
                if not (has_zeros and (place // 6 == 2 or place % 6 == 2)):
                    sums = scratch + 4 * place * SUMS_STRIDE
                    weights = scratch + WEIGHTS_AT + 4 * place * WEIGHTS_STRIDE
                    multiply_panel(sums, a.patches + 4 * (section + place) * stride, weights, tiles, depth)
        for tile in range(tiles):
            fetch_tile(a, a.first_tile + first_tile + tile + 2, first_output)
            write_tile(a, scratch + 4 * tile * PANEL, a.first_tile + first_tile + tile, first_output)
