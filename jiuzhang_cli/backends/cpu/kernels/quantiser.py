"""Packing a matrix. Rows lie along the vector lanes, so 16 of them search for their scales at once."""

from typing import Any

from llvmlite import ir
from numba import types

from jiuzhang_cli.backends.cpu.encoding import Q8
from jiuzhang_cli.backends.cpu.heavy_encoding import PANEL
from jiuzhang_cli.backends.cpu.kernels.panels import stored_panel
from jiuzhang_cli.backends.cpu.kernels.quantised import I8
from jiuzhang_cli.backends.cpu.kernels.scalars import arguments
from jiuzhang_cli.backends.cpu.kernels.vectors import (
    FLOATS,
    I16,
    INTS,
    LANES,
    fma,
    get,
    inlined,
    kernel,
    larger,
    primitive,
    splat,
    vector,
)
from jiuzhang_cli.machines.packing import BLOCK_ROWS, Q4_BYTES, Q4_GROUP, Q8_BYTES, Q8_GROUP

REFITS = 3
TINY = 1e-30  # a group of zeros still needs a scale to divide by


def emit_put(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


@primitive(vector, types.int64, vector)
def put_bfloat16(builder: Any, address: Any, value: Any) -> Any:
    """Stores the value cut to bfloat16, and gives what was stored."""
    high = builder.lshr(builder.bitcast(value, INTS), INTS([16] * LANES))
    emit_put(builder, address, builder.trunc(high, ir.VectorType(I16, LANES)))
    return builder.bitcast(builder.shl(high, INTS([16] * LANES)), FLOATS)


@primitive(types.void, types.int64, vector)
def put_bytes(builder: Any, address: Any, value: Any) -> None:
    emit_put(builder, address, builder.trunc(builder.fptosi(value, INTS), ir.VectorType(I8, LANES)))


@primitive(types.void, types.int64, vector, vector)
def put_halves(builder: Any, address: Any, low: Any, high: Any) -> None:
    upper = builder.shl(builder.fptosi(high, INTS), INTS([16] * LANES))
    emit_put(builder, address, builder.or_(upper, builder.fptosi(low, INTS)))


@inlined
def nearest(x: Any, low: float, high: float) -> Any:
    """The nearest integer in [low, high], or one of those for NaN."""
    rounder = splat(1.5 * 2**23)
    return rounder - larger(splat(0.0) - larger(x, splat(low)), splat(-high)) - rounder


@kernel
def pack_lanes(scheme: int, group: int, lane: int, columns: int, size: int) -> None:
    top = bottom = get(columns, 0)
    sums = splat(0.0)
    for column in range(size):
        x = get(columns, column * PANEL)
        top, bottom, sums = larger(x, top), splat(0.0) - larger(splat(0.0) - x, splat(0.0) - bottom), sums + x
    spoiled = sums * splat(0.0)  # NaN if any weight is not finite, which the scale then carries into every product
    if scheme == Q8:
        reach = larger(larger(top, splat(0.0) - bottom), splat(TINY))
        inverse = splat(1.0) / put_bfloat16(group + 2 * lane, fma(reach, splat(1 / 126.5), spoiled))
        for column in range(size):
            put_bytes(
                group + 32 + column * BLOCK_ROWS + lane, nearest(get(columns, column * PANEL) * inverse, -127.0, 127.0)
            )
        return
    scale, offset, count = larger(top - bottom, splat(TINY)) * splat(1 / 15), bottom, splat(size)
    for _ in range(REFITS):  # round, then fit the scale and offset to those integers by least squares
        inverse, levels, squares, products = splat(1.0) / scale, splat(0.0), splat(0.0), splat(0.0)
        for column in range(size):
            x = get(columns, column * PANEL)
            q = nearest((x - offset) * inverse, 0.0, 15.0)
            levels, squares, products = levels + q, fma(q, q, squares), fma(q, x, products)
        scale = larger(
            (count * products - levels * sums) / (count * squares - levels * levels + splat(1e-3)), splat(TINY)
        )
        offset = (sums - scale * levels) / count
    inverse = splat(1.0) / put_bfloat16(group + 2 * lane, fma(scale, splat(1.003), spoiled))
    offset = put_bfloat16(group + 32 + 2 * lane, offset * splat(1.003))
    for first in range(0, size, 8):
        low = high = splat(0.0)
        for place in range(3, -1, -1):
            low = fma(low, splat(16.0), nearest((get(columns, (first + place) * PANEL) - offset) * inverse, 0.0, 15.0))
            high = fma(
                high, splat(16.0), nearest((get(columns, (first + place + 4) * PANEL) - offset) * inverse, 0.0, 15.0)
            )
        put_halves(group + 64 + 4 * (first // 8 * BLOCK_ROWS + lane), low, high)


@kernel
def quantise(start: int, end: int, at: int, scratch: int) -> None:
    """An item is a panel of rows."""
    out, matrix, kind, scheme, rows, width = arguments(at)[:6]
    size, group_bytes = (Q8_GROUP, Q8_BYTES) if scheme == Q8 else (Q4_GROUP, Q4_BYTES)
    groups = width // size
    for first in range(start * PANEL, end * PANEL, PANEL):
        count = min(PANEL, rows - first)
        for group in range(groups):
            stored_panel(kind, scratch, matrix, first * width + group * size, width, count, size)
            for row in range(0, count, LANES):
                target = out + ((first + row) // BLOCK_ROWS * groups + group) * group_bytes
                pack_lanes(scheme, target, row % BLOCK_ROWS, scratch + 4 * row, size)
