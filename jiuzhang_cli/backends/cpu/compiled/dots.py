"""The inner loop of decoding: dot products of a few float32 rows with stored rows, which stream from memory once.

Every product of a text model adds in the order that is natural here, so a token has the same bits in a prompt as alone:

1. A row is cut into equal stretches.
2. In a stretch, each lane of a vector adds up its own columns, from first to last.
3. The upper half of the lanes is added to the lower half, again and again, until one total is left.
4. The stretches' totals are added to zero, from first to last.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from jiuzhang_cli.backends.cpu.compiled.arguments import Format
from jiuzhang_cli.backends.cpu.compiled.language import (
    F32,
    FORMAT,
    I32,
    I64,
    INT,
    VOID,
    Builder,
    Value,
    ceil_divide,
    compiled,
    even_stretch,
    pointer,
    primitive,
    smaller,
)
from jiuzhang_cli.backends.cpu.compiled.scalars import read, stack_floats, write
from jiuzhang_cli.backends.cpu.compiled.sizes import OUTPUT_BLOCK
from jiuzhang_cli.backends.cpu.compiled.vectors import (
    ELEMENT_BYTES,
    FLOATS,
    INTS,
    LANES,
    element_bytes,
    emit_fma,
    emit_get,
    emit_load,
    emit_prefetch,
    put,
    splat,
)

# A tile keeps REGISTER_ROWS x REGISTER_COLUMNS sums in registers, of which AVX-512 has twice as many.
REGISTER_ROWS = 4 if LANES == 16 else 2
REGISTER_COLUMNS = 4
# Hardware prefetch stops at every page, so the stream is requested at least this far ahead.
PREFETCH_BYTES = 4096
STREAM_PREFETCH_BYTES = 2048


def emit_four_totals(builder: Builder, sums: list[Value]) -> Value:
    """The lane totals of four vectors as one short vector. Folding them together takes a third of the shuffles."""
    run = LANES  # how many neighbouring lanes still belong to one total
    while run > 1:
        lower = [lane for lane in range(2 * LANES) if lane % run < run // 2]
        upper = [lane + run // 2 for lane in lower]
        pairs = zip(sums[::2], sums[1::2] or sums, strict=True)
        sums = [
            builder.fadd(builder.shuffle_vector(a, b, INTS(lower)), builder.shuffle_vector(a, b, INTS(upper)))
            for a, b in pairs
        ]
        run //= 2
    return builder.shuffle_vector(sums[0], sums[0], ir.VectorType(I32, 4)([0, 1, 2, 3]))


def emit_totals(builder: Builder, out: Value, sums: list[list[Value]]) -> None:
    """Add the totals of a tile's variables to out[row, column]."""
    for row, row_sums in enumerate(sums):
        totals = emit_four_totals(builder, [builder.load(slot) for slot in row_sums])
        target = builder.bitcast(pointer(builder, out, F32, I64(row * OUTPUT_BLOCK)), totals.type.as_pointer())
        builder.store(builder.fadd(builder.load(target, typ=totals.type, align=4), totals), target, align=4)


def emit_vector_loop(builder: Builder, length: Value, body: Callable[[Value, Value], None]) -> None:
    """Calls `body(index, None)` for each whole vector, and then `body(index, lanes)` for any part of one."""
    in_whole_vectors = builder.and_(length, I64(-LANES))
    with cgutils.for_range_slice(builder, I64(0), in_whole_vectors, I64(LANES)) as (index, _):
        body(index, None)
    with builder.if_then(builder.icmp_signed("<", in_whole_vectors, length), likely=False):
        body(in_whole_vectors, builder.sub(length, in_whole_vectors))


def emit_row_starts(builder: Builder, address: Value, wanted: int, count: Value, stride: Value) -> list[Value]:
    """Past `count`, the last row repeats, so a tile at the edge reads nothing outside its matrix."""
    last = builder.sub(count, I64(1))
    return [builder.add(address, builder.mul(smaller(builder, I64(row), last), stride)) for row in range(wanted)]


def tile(rows: int, far_apart: bool = False) -> Any:
    """Make a primitive that adds to out[row, column] the products of one stretch, `length` long from `first` on.

    It takes `rows` rows of `x`, and REGISTER_COLUMNS stored rows that are `gap` rows apart.
    If the stored rows are `far_apart`, each is a stream with its own prefetch.
    """

    @primitive(VOID, FORMAT, *[INT] * 9)
    def emit(
        builder: Builder,
        format: Format,
        out: Value,
        x: Value,
        row_count: Value,
        stored: Value,
        stored_count: Value,
        width: Value,
        gap: Value,
        first: Value,
        length: Value,
    ) -> None:
        size = ELEMENT_BYTES[format]
        row_bytes = builder.mul(width, I64(size))
        x_stretch = builder.add(x, builder.mul(first, I64(4)))
        stored_stretch = builder.add(stored, builder.mul(first, I64(size)))
        x_rows = emit_row_starts(builder, x_stretch, rows, row_count, builder.mul(width, I64(4)))
        stored_stride = builder.mul(row_bytes, gap)
        stored_rows = emit_row_starts(builder, stored_stretch, REGISTER_COLUMNS, stored_count, stored_stride)
        sums = [[cgutils.alloca_once_value(builder, FLOATS(None)) for _ in stored_rows] for _ in x_rows]
        next_tile = builder.add(stored, builder.mul(row_bytes, I64(REGISTER_COLUMNS)))

        def fetch_ahead(index: Value) -> None:
            if far_apart:
                offset = builder.add(builder.mul(index, I64(size)), I64(STREAM_PREFETCH_BYTES))
                for start in stored_rows:
                    emit_prefetch(builder, builder.add(start, offset), level=1)
            else:
                reached = builder.add(next_tile, builder.mul(builder.add(first, index), I64(REGISTER_COLUMNS * size)))
                for line in range(0, LANES * REGISTER_COLUMNS * size, 64):
                    emit_prefetch(builder, builder.add(reached, I64(PREFETCH_BYTES + line)), level=1)

        def accumulate(index: Value, lanes: Value) -> None:
            fetch_ahead(index)
            columns = [emit_load(builder, format, start, index, lanes) for start in stored_rows]
            for start, row_sums in zip(x_rows, sums, strict=True):
                values = emit_get(builder, start, index, lanes)
                for column, slot in zip(columns, row_sums, strict=True):
                    builder.store(emit_fma(builder, values, column, builder.load(slot)), slot)

        emit_vector_loop(builder, length, accumulate)
        emit_totals(builder, out, sums)

    return emit


one_row = tile(1)
several_rows = tile(REGISTER_ROWS)
four_streams = tile(1, far_apart=True)
four_sums = stack_floats(REGISTER_COLUMNS)


@compiled
def clear_rows(out: int, rows: int) -> None:
    for index in range(0, rows * OUTPUT_BLOCK, LANES):
        put(out, index, splat(0.0))


@compiled
def dots(format: Format, out: int, x: int, rows: int, stored: int, count: int, width: int) -> None:
    """Write out[row, column] for up to OUTPUT_BLOCK stored rows. `out` needs room for whole tiles."""
    stretch = even_stretch(width)
    clear_rows(out, rows + REGISTER_ROWS)
    for column in range(0, count, REGISTER_COLUMNS):
        columns = stored + column * width * element_bytes(format)
        for row in range(0, rows, REGISTER_ROWS):
            target = out + 4 * (row * OUTPUT_BLOCK + column)
            source = x + 4 * row * width
            for first in range(0, width, stretch):
                length = min(stretch, width - first)
                if rows - row == 1:
                    one_row(format, target, source, 1, columns, count - column, width, 1, first, length)
                else:
                    several_rows(format, target, source, rows - row, columns, count - column, width, 1, first, length)


@compiled
def streamed_dots(format: Format, out: int, x: int, stored: int, count: int, width: int) -> None:
    """Multiply one row by `count` stored ones, read as four distant streams: a core draws more bandwidth that way."""
    stretch = even_stretch(width)
    gap = ceil_divide(count, REGISTER_COLUMNS)
    sums = four_sums()
    for row in range(gap):
        streams = ceil_divide(count - row, gap)
        columns = stored + row * width * element_bytes(format)
        for stream in range(REGISTER_COLUMNS):
            write(sums, stream, 0.0)
        for first in range(0, width, stretch):
            four_streams(format, sums, x, 1, columns, streams, width, gap, first, min(stretch, width - first))
        for stream in range(streams):
            write(out, row + stream * gap, read(sums, stream))
