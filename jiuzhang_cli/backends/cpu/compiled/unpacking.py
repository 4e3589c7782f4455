"""Exact products with quantised matrices: the wide product, on panels that are unpacked as they are used."""

import math

import numpy as np

from jiuzhang_cli.backends.cpu.compiled.arguments import Format
from jiuzhang_cli.backends.cpu.compiled.language import FORMAT, I64, INT, VOID, Builder, Value, compiled, primitive
from jiuzhang_cli.backends.cpu.compiled.scalars import read, stack_floats, write
from jiuzhang_cli.backends.cpu.compiled.sizes import PANEL
from jiuzhang_cli.backends.cpu.compiled.tiles import (
    LARGEST_TILE_BYTES,
    QUAD,
    TileReader,
    block_bytes,
    block_columns,
    block_of,
    make_tile,
)
from jiuzhang_cli.backends.cpu.compiled.vectors import FLOATS, LANES, emit_put, floats, ints
from jiuzhang_cli.machines.blocks import Integers
from jiuzhang_cli.machines.packing import TILE_ROWS

# In every type, this many neighbouring columns share their scale and offset.
SHARING_COLUMNS = 16

room_for_tile = stack_floats(LARGEST_TILE_BYTES // 4)


def emit_float8(builder: Builder, byte: Value) -> Value:
    """From a sign-extended byte: a sign, four bits of exponent biased by 7, and three of fraction."""
    unsigned = builder.and_(byte, ints(0x7F))
    normal = builder.bitcast(builder.add(builder.shl(unsigned, ints(20)), ints((127 - 7) << 23)), FLOATS)
    subnormal = builder.fmul(builder.sitofp(unsigned, FLOATS), floats(2.0**-9))
    magnitude = builder.select(builder.icmp_signed("<", unsigned, ints(8)), subnormal, normal)
    magnitude = builder.select(builder.icmp_signed("==", unsigned, ints(0x7F)), floats(math.nan), magnitude)
    return builder.select(builder.icmp_signed("<", byte, ints(0)), builder.fneg(magnitude), magnitude)


def emit_unscaled(builder: Builder, series: Integers, quad: Value, place: int) -> Value:
    """The number in one byte of each word, as a float."""
    byte = builder.ashr(builder.shl(quad, ints(24 - 8 * place)), ints(24))
    if series.is_float8:
        return emit_float8(builder, byte)
    return builder.sitofp(builder.sub(byte, ints(series.zero)), FLOATS)


def emit_columns(reader: TileReader, out: Value, first: int) -> None:
    builder = reader.builder
    scale = reader.scale(first)
    offset = reader.offset(first)
    for start in range(0, SHARING_COLUMNS, QUAD):
        quad = reader.quad(first + start)
        for place in range(QUAD):
            values = builder.fmul(emit_unscaled(builder, reader.block.integers, quad, place), scale)
            if offset is not None:
                values = builder.fadd(values, offset)
            emit_put(builder, out, builder.add(reader.lane, I64((start + place) * PANEL)), values)


@primitive(VOID, FORMAT, INT, INT, INT, INT)
def unpack_columns(builder: Builder, format: Format, out: Value, tile: Value, lane: Value, first: Value) -> None:
    """SHARING_COLUMNS of a tile, from `first` on, become as many rows of a panel. Each place has its own code."""
    reader = TileReader(builder, block_of(format), tile, lane)
    for column in range(0, reader.block.columns, SHARING_COLUMNS):
        with builder.if_then(builder.icmp_signed("==", first, I64(column))):
            emit_columns(reader, out, column)


def unpack_panel(format: Format, out: int, source: int, first: int, stride: int, rows: int, columns: int) -> None:
    """As `transpose_panel`, for a matrix whose blocks lie row by row."""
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
    """Multiplies each `group` of floats by `machines.unpacking.rotation`, in place, one 4x4 factor at a time."""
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
