"""Packing a matrix. Rows lie along the vector lanes, so several of them search for their scales at once."""

from llvmlite import ir

from jiuzhang_cli.backends.cpu.compiled.arguments import Pack
from jiuzhang_cli.backends.cpu.compiled.language import I16, INT, VOID, Builder, Value, compiled, inlined, primitive
from jiuzhang_cli.backends.cpu.compiled.panels import transpose_panel
from jiuzhang_cli.backends.cpu.compiled.sizes import PANEL
from jiuzhang_cli.backends.cpu.compiled.vectors import (
    FLOATS,
    INTS,
    LANES,
    LEAST_SCALE,
    ROUNDER,
    VECTOR,
    Vector,
    fma,
    get,
    ints,
    larger,
    splat,
)
from jiuzhang_cli.machines.packing import FORMATS, TILE_ROWS

Q8_GROUP = FORMATS["q8"].columns
Q8_BYTES = FORMATS["q8"].nbytes
Q4_GROUP = FORMATS["q4"].columns
Q4_BYTES = FORMATS["q4"].nbytes
# A tile starts with a bfloat16 scale for each row, and for q4 an offset too. Words of integers follow.
OFFSETS_AT = 2 * TILE_ROWS
Q8_INTEGERS_AT = 2 * TILE_ROWS
Q4_INTEGERS_AT = 4 * TILE_ROWS

REFITS = 3
# Cutting to bfloat16 rounds toward zero, by this much on average.
TRUNCATION = 1.003


def emit_write(builder: Builder, address: Value, value: Value) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


@primitive(VECTOR, INT, VECTOR)
def put_bfloat16(builder: Builder, address: Value, value: Value) -> Value:
    """Store the value cut to bfloat16, and return what was stored."""
    high = builder.lshr(builder.bitcast(value, INTS), ints(16))
    emit_write(builder, address, builder.trunc(high, ir.VectorType(I16, LANES)))
    return builder.bitcast(builder.shl(high, ints(16)), FLOATS)


@primitive(VOID, INT, *[VECTOR] * 4)
def put_words(builder: Builder, address: Value, *four_bytes: Value) -> None:
    words = ints(0)
    for place, value in enumerate(four_bytes):
        byte = builder.and_(builder.fptosi(value, INTS), ints(255))
        words = builder.or_(words, builder.shl(byte, ints(8 * place)))
    emit_write(builder, address, words)


@inlined
def lesser(a: Vector, b: Vector) -> Vector:
    return splat(0.0) - larger(splat(0.0) - a, splat(0.0) - b)


@inlined
def nearest(x: Vector, low: float, high: float) -> Vector:
    """Round to the nearest integer in [low, high]. NaN becomes one of those two."""
    rounder = splat(ROUNDER)
    return rounder + lesser(larger(x, splat(low)), splat(high)) - rounder


@inlined
def extremes_and_sums(columns: int, size: int) -> tuple[Vector, Vector, Vector]:
    """Find the least and greatest value of each row, and its sum."""
    least = greatest = get(columns, 0)
    sums = splat(0.0)
    for column in range(size):
        x = get(columns, column * PANEL)
        least = lesser(x, least)
        greatest = larger(x, greatest)
        sums = sums + x
    return least, greatest, sums


@inlined
def one_byte(columns: int, column: int, inverse: Vector) -> Vector:
    return nearest(get(columns, column * PANEL) * inverse, -127.0, 127.0)


@compiled
def pack_q8(group: int, lane: int, columns: int) -> None:
    least, greatest, sums = extremes_and_sums(columns, Q8_GROUP)
    fault = sums * splat(0.0)  # NaN if any weight is not finite, which the scale then carries into every product
    reach = larger(larger(greatest, splat(0.0) - least), splat(LEAST_SCALE))
    inverse = splat(1.0) / put_bfloat16(group + 2 * lane, fma(reach, splat(1 / 126.5), fault))
    for first in range(0, Q8_GROUP, 4):
        put_words(
            group + Q8_INTEGERS_AT + first * TILE_ROWS + 4 * lane,
            one_byte(columns, first, inverse),
            one_byte(columns, first + 1, inverse),
            one_byte(columns, first + 2, inverse),
            one_byte(columns, first + 3, inverse),
        )


@inlined
def two_nibbles(columns: int, column: int, offset: Vector, inverse: Vector) -> Vector:
    """Round a column and the fourth after it, and join them in one byte."""
    low = nearest((get(columns, column * PANEL) - offset) * inverse, 0.0, 15.0)
    high = nearest((get(columns, (column + 4) * PANEL) - offset) * inverse, 0.0, 15.0)
    return fma(high, splat(16.0), low)


@compiled
def pack_q4(group: int, lane: int, columns: int) -> None:
    least, greatest, sums = extremes_and_sums(columns, Q4_GROUP)
    fault = sums * splat(0.0)
    count = splat(Q4_GROUP)
    scale = larger(greatest - least, splat(LEAST_SCALE)) * splat(1 / 15)
    offset = least
    for _ in range(REFITS):  # round, then fit the scale and offset to those integers by least squares
        inverse = splat(1.0) / scale
        integers = squares = products = splat(0.0)
        for column in range(Q4_GROUP):
            x = get(columns, column * PANEL)
            q = nearest((x - offset) * inverse, 0.0, 15.0)
            integers = integers + q
            squares = fma(q, q, squares)
            products = fma(q, x, products)
        covariance = count * products - integers * sums
        variance = count * squares - integers * integers
        scale = larger(covariance / (variance + splat(1e-3)), splat(LEAST_SCALE))
        offset = (sums - scale * integers) / count
    inverse = splat(1.0) / put_bfloat16(group + 2 * lane, fma(scale, splat(TRUNCATION), fault))
    offset = put_bfloat16(group + OFFSETS_AT + 2 * lane, offset * splat(TRUNCATION))
    for first in range(0, Q4_GROUP, 8):
        put_words(
            group + Q4_INTEGERS_AT + 4 * (first // 8 * TILE_ROWS + lane),
            two_nibbles(columns, first, offset, inverse),
            two_nibbles(columns, first + 1, offset, inverse),
            two_nibbles(columns, first + 2, offset, inverse),
            two_nibbles(columns, first + 3, offset, inverse),
        )


def pack(start: int, end: int, a: Pack, scratch: int) -> None:
    """Quantise a matrix. An item is a panel of rows."""
    size = Q4_GROUP if a.to_q4 else Q8_GROUP
    groups = a.width // size
    for first_row in range(start * PANEL, end * PANEL, PANEL):
        rows = min(PANEL, a.rows - first_row)
        for group in range(groups):
            transpose_panel(a.format, scratch, a.matrix, first_row * a.width + group * size, a.width, rows, size)
            for row in range(0, rows, LANES):
                index = (first_row + row) // TILE_ROWS * groups + group
                if a.to_q4:
                    pack_q4(a.out + index * Q4_BYTES, row % TILE_ROWS, scratch + 4 * row)
                else:
                    pack_q8(a.out + index * Q8_BYTES, row % TILE_ROWS, scratch + 4 * row)
