"""Exact products with quantised matrices: the wide product, on panels that are unpacked as they are used."""

import numpy as np

from jiuzhang_cli.backends.cpu.compiled.arguments import Format
from jiuzhang_cli.backends.cpu.compiled.instruction_sets import QUAD
from jiuzhang_cli.backends.cpu.compiled.language import FORMAT, I64, INT, VOID, Builder, Value, compiled, primitive
from jiuzhang_cli.backends.cpu.compiled.scalars import read, stack_floats, write
from jiuzhang_cli.backends.cpu.compiled.sizes import PANEL
from jiuzhang_cli.backends.cpu.compiled.tiles import (
    LARGEST_TILE_BYTES,
    TileReader,
    block_bytes,
    block_columns,
    block_of,
    emit_number,
    make_tile,
)
from jiuzhang_cli.backends.cpu.compiled.vectors import LANES, emit_put
from jiuzhang_cli.machines.packing import TILE_ROWS

# In every type, this many neighbouring columns share their scale and offset.
SHARING_COLUMNS = 16

room_for_tile = stack_floats(LARGEST_TILE_BYTES // 4)


def emit_columns(reader: TileReader, out: Value, first: int) -> None:
    builder = reader.builder
    scale = reader.scale(first)
    offset = reader.offset(first)
    for start in range(0, SHARING_COLUMNS, QUAD):
        quad = reader.quad(first + start)
        for place in range(QUAD):
            byte = reader.moved(quad, 8 * place, 0, 0xFF)
            values = builder.fmul(emit_number(builder, reader.block.integers, byte), scale)
            if offset is not None:
                values = builder.fadd(values, offset)
            emit_put(builder, out, builder.add(reader.lane, I64((start + place) * PANEL)), values)


@primitive(VOID, FORMAT, INT, INT, INT, INT)
def unpack_columns(builder: Builder, format: Format, out: Value, tile: Value, lane: Value, first: Value) -> None:
    """Turn SHARING_COLUMNS of a tile, from `first` on, into as many rows of a panel. Each place has its own code."""
    block = block_of(format)
    for column in range(0, block.columns, SHARING_COLUMNS):
        with builder.if_then(builder.icmp_signed("==", first, I64(column))):
            reader = TileReader(builder, block, tile, lane, range(column, column + SHARING_COLUMNS))
            emit_columns(reader, out, column)


def unpack_panel(format: Format, out: int, source: int, first: int, stride: int, rows: int, columns: int) -> None:
    """Fill a panel as `transpose_panel` does, from a matrix whose blocks lie row by row."""
    tile = room_for_tile()
    row_bytes = stride // block_columns(format) * block_bytes(format)
    for strip in range(0, PANEL, TILE_ROWS):
        row = min(strip, rows - 1)
        for column in range(0, columns, SHARING_COLUMNS):
            block, within = divmod(first + column, block_columns(format))
            if column == 0 or within == 0:
                make_tile(format, tile, source + row * row_bytes + block * block_bytes(format), row_bytes, rows - row)
            for lane in range(0, TILE_ROWS, LANES):
                unpack_columns(format, out + 4 * (column * PANEL + strip), tile, lane, within)


@compiled
def rotate(values: int, count: int, group: int) -> None:
    """Multiply each `group` of floats by `machines.unpacking.rotation`, in place, one 4x4 factor at a time."""
    gap = 1
    while gap < group:
        for start in range(0, count, 4 * gap):
            for index in range(start, start + gap):
                first = read(values, index)
                second = read(values, index + gap)
                third = read(values, index + 2 * gap)
                fourth = read(values, index + 3 * gap)
                half_sum = (first + second + third + fourth) / np.float32(2)
                write(values, index, half_sum - fourth)
                write(values, index + gap, half_sum - third)
                write(values, index + 2 * gap, half_sum - second)
                write(values, index + 3 * gap, half_sum - first)
        gap *= 4
