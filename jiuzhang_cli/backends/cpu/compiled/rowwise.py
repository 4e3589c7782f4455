"""The small steps between the products: copies, arithmetic on each element, lookups, edits and gathered patches."""

import math

import numpy as np

from jiuzhang_cli.backends.cpu.compiled.activations import exp, gelu, silu, tanh_gelu, times_sigmoid
from jiuzhang_cli.backends.cpu.compiled.arguments import (
    ADD,
    EDIT_ADD,
    EDIT_MULTIPLY,
    EDIT_SET,
    GELU,
    MULTIPLY,
    SILU,
    Copy,
    Edit,
    Elementwise,
    Embedding,
    Format,
    Gate,
    Patches,
    Rope,
    Scaling,
    Sinusoids,
    Swiglu,
)
from jiuzhang_cli.backends.cpu.compiled.language import by_format
from jiuzhang_cli.backends.cpu.compiled.scalars import read, read_int, write
from jiuzhang_cli.backends.cpu.compiled.sizes import ELEMENT_BLOCK
from jiuzhang_cli.backends.cpu.compiled.tiles import block_bytes, block_columns, is_tiled, tile_at, widen_block
from jiuzhang_cli.backends.cpu.compiled.vectors import (
    LANES,
    copy_floats,
    fill,
    larger,
    load,
    load_stored,
    splat,
    store,
)
from jiuzhang_cli.machines.packing import TILE_ROWS

# Past this, tanh is 1 to float32's precision.
TANH_LIMIT = 20.0


def copy(start: int, end: int, a: Copy, scratch: int) -> None:
    for run in range(start, end):
        copy_floats(a.out + 4 * run * a.run_floats, a.x + 4 * run * a.stride, a.run_floats)


def elementwise(start: int, end: int, a: Elementwise, scratch: int) -> None:
    for index in range(start * ELEMENT_BLOCK, min(end * ELEMENT_BLOCK, a.floats), LANES):
        left = a.floats - index
        x = load(a.x, index, left)
        if a.operation == ADD:
            result = x + load(a.y, index, left)
        elif a.operation == MULTIPLY:
            result = x * load(a.y, index, left)
        elif a.operation == SILU:
            result = silu(x)
        elif a.operation == GELU:
            result = gelu(x)
        else:
            result = tanh_gelu(x)
        store(a.out, index, left, result)


def sigmoid_gate(start: int, end: int, a: Gate, scratch: int) -> None:
    for token in range(start, end):
        for index in range(token * a.width, (token + 1) * a.width, LANES):
            left = (token + 1) * a.width - index
            gates = splat(read(a.gates, token)) if a.gate_width == 1 else load(a.gates, index, left)
            store(a.out, index, left, times_sigmoid(load(a.x, index, left), gates))


def swiglu(start: int, end: int, a: Swiglu, scratch: int) -> None:
    for token in range(start, end):
        for lane in range(0, a.width, LANES):
            left = a.width - lane
            gates = load(a.x, 2 * token * a.width + lane, left)
            values = load(a.x, (2 * token + 1) * a.width + lane, left)
            store(a.out, token * a.width + lane, left, silu(gates) * values)


def rope(start: int, end: int, a: Rope, scratch: int) -> None:
    half = a.turned_width // 2
    for token in range(start, end):
        if a.turned_width < a.head_width:
            copy_floats(a.out + 4 * token * a.width, a.x + 4 * token * a.width, a.width)
        for lane in range(0, half, LANES):
            left = half - lane
            cos = load(a.table, token * a.turned_width + lane, left)
            sin = load(a.table, token * a.turned_width + half + lane, left)
            for index in range(token * a.width + lane, (token + 1) * a.width, a.head_width):
                first = load(a.x, index, left)
                second = load(a.x, index + half, left)
                store(a.out, index, left, first * cos - second * sin)
                store(a.out, index + half, left, first * sin + second * cos)


def widen_plain_row(format: Format, out: int, table: int, row: int, width: int, scratch: int) -> None:
    for lane in range(0, width, LANES):
        store(out, lane, width - lane, load_stored(format, table, row * width + lane, width - lane))


def widen_packed_row(format: Format, out: int, table: int, row: int, width: int, scratch: int) -> None:
    columns = block_columns(format)
    blocks = width // columns
    place = row % TILE_ROWS if is_tiled(format) else 0
    strip = table + (row - place) * blocks * block_bytes(format)
    for block in range(blocks):
        widen_block(format, out + 4 * block * columns, tile_at(format, strip, block, blocks, 1, scratch), place)


widen_row = by_format(widen_plain_row, widen_packed_row)


def embedding(start: int, end: int, a: Embedding, scratch: int) -> None:
    for token in range(start, end):
        row = read_int(a.ids, token)
        target = a.out + 4 * token * a.width
        if 0 <= row < a.vocabulary:
            widen_row(a.format, target, a.table, row, a.width, scratch)
        else:  # no level rule sees the ids, and a routine cannot raise
            fill(target, a.width, splat(math.nan))


def sinusoids(start: int, end: int, a: Sinusoids, scratch: int) -> None:
    for token in range(start, end):
        position = read_int(a.positions, token)
        first = a.frequency_count if a.is_long and read_int(a.is_long, token) else 0
        scale = a.scale * (1 + a.growth * math.log(1 + max(position, 0) // a.period))
        for index in range(a.frequency_count):
            angle = np.float32(position) * read(a.frequencies, first + index)
            write(a.out, 2 * token * a.frequency_count + index, math.cos(angle) * scale)
            write(a.out, (2 * token + 1) * a.frequency_count + index, math.sin(angle) * scale)


def scale(start: int, end: int, a: Scaling, scratch: int) -> None:
    factor = splat(read(a.number, 0))
    for index in range(start * ELEMENT_BLOCK, min(end * ELEMENT_BLOCK, a.floats), LANES):
        left = a.floats - index
        store(a.out, index, left, load(a.x, index, left) * factor)


def soft_cap(start: int, end: int, a: Scaling, scratch: int) -> None:
    cap = splat(read(a.number, 0))
    for index in range(start * ELEMENT_BLOCK, min(end * ELEMENT_BLOCK, a.floats), LANES):
        left = a.floats - index
        decay = exp(splat(-2.0) * larger(splat(-TANH_LIMIT), load(a.x, index, left) / cap))
        store(a.out, index, left, cap * (splat(1.0) - decay) / (splat(1.0) + decay))


def edit(start: int, end: int, a: Edit, scratch: int) -> None:
    for item in range(start, end):
        is_chosen = read_int(a.chosen, item) != 0
        first = item * a.group_width
        first_value = item // a.groups * a.values_stride + item % a.groups * a.group_width
        for index in range(0, a.group_width, LANES):
            left = a.group_width - index
            result = load(a.x, first + index, left)
            value = load(a.values, first_value + index, left)
            if is_chosen and a.operation == EDIT_SET:
                result = value
            elif is_chosen and a.operation == EDIT_ADD:
                result = result + value
            elif is_chosen and a.operation == EDIT_MULTIPLY:
                result = result * value
            store(a.out, first + index, left, result)


def gather_patches(start: int, end: int, a: Patches, scratch: int) -> None:
    """Gather the patches of a 3x3 kernel with a stride of 2.

    An item is a pixel of the output, whose patch is ordered as a weight is.
    """
    for item in range(start, end):
        pixel = a.first_pixel + item
        picture = pixel // a.out_width // a.out_height
        top = 2 * (pixel // a.out_width % a.out_height) - a.padding
        left = 2 * (pixel % a.out_width) - a.padding
        for tap in range(9):
            y = top + tap // 3
            x = left + tap % 3
            is_inside = 0 <= y < a.height and 0 <= x < a.width
            source = a.x + 4 * ((picture * a.height + y) * a.width + x) * a.channels
            target = a.out + 4 * (9 * item * a.channels + tap)
            for channel in range(a.channels):
                write(target, 9 * channel, read(source, channel) if is_inside else 0)
