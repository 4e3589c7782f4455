"""The inner loop of decoding: dot products of a few float32 rows with stored rows, which stream from memory once.

Every product of a text model adds in the order that is natural here, so a token has the same bits in a prompt as alone:

1. A row is cut into equal stretches.
2. In a stretch, each lane of a vector adds up its own columns, from first to last.
3. The upper half of the lanes is added to the lower half, again and again, until one total is left.
4. The stretches' totals are added to zero, from first to last.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from jiuzhang_cli.backends.cpu.compiled.arguments import Format
from jiuzhang_cli.backends.cpu.compiled.language import (
    F32,
    FORMAT,
    I8,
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
    emit_widen_float8,
    put,
    splat,
)

# A tile keeps up to REGISTER_ROWS x REGISTER_COLUMNS sums in registers, of which AVX-512 has twice as many.
REGISTER_ROWS = 6 if LANES == 16 else 3
REGISTER_COLUMNS = 4
LINE_BYTES = 64
# Hardware prefetch stops at every page, so each stream is requested this far ahead.
STREAM_PREFETCH_BYTES = 2048
# Up to so many rows take up to so many outputs at a time, so that their streams of weights are long.
STREAMED_ROWS = 3
STREAMED_OUTPUTS = 1024


def emit_four_totals(builder: Builder, sums: list[Value]) -> Value:
    """Add up the lanes of four vectors into one short vector. Folding them together takes a third of the shuffles."""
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


def emit_vector_loop(builder: Builder, first: Value, length: Value, body: Callable[[Value, Value], None]) -> None:
    """Call `body(index, None)` for each whole vector from `first`, then `body(index, lanes)` for any part of one."""
    in_whole_vectors = builder.and_(length, I64(-LANES))
    with cgutils.for_range_slice(builder, first, in_whole_vectors, I64(LANES)) as (index, _):
        body(index, None)
    with builder.if_then(builder.icmp_signed("<", in_whole_vectors, length), likely=False):
        body(in_whole_vectors, builder.sub(length, in_whole_vectors))


def emit_row_starts(builder: Builder, address: Value, wanted: int, count: Value, stride: Value) -> list[Value]:
    """List the addresses of `wanted` rows.

    Past `count`, the last row repeats, so a tile at the edge reads nothing outside its matrix.
    """
    last = builder.sub(count, I64(1))
    return [builder.add(address, builder.mul(smaller(builder, I64(row), last), stride)) for row in range(wanted)]


class Stretch(NamedTuple):
    """The operands of a tile: `length` columns of some rows of `x`, and of up to REGISTER_COLUMNS stored rows."""

    x: Value
    width: Value  # of a row of `x`
    stored: Value
    count: Value  # of stored rows
    stride: Value  # bytes from one of them to the next
    length: Value
    ahead: Value  # where to start fetching, in rows that are as far apart
    pace: Value  # bytes by which fetching moves on for each line that is read, unless the rows are streamed


def emit_tile(builder: Builder, format: Format, out: Value, rows: int, a: Stretch, is_streamed: bool) -> None:
    """Add the products of so many rows to out[row, column]."""
    size = ELEMENT_BYTES[format]
    x_rows = [builder.add(a.x, builder.mul(a.width, I64(4 * row))) for row in range(rows)]
    stored_rows = emit_row_starts(builder, a.stored, REGISTER_COLUMNS, a.count, a.stride)
    sums = [[cgutils.alloca_once_value(builder, FLOATS(None)) for _ in stored_rows] for _ in x_rows]
    starts = [builder.add(a.ahead, builder.mul(a.stride, I64(column))) for column in range(REGISTER_COLUMNS)]
    queue = [cgutils.alloca_once_value(builder, start) for start in starts]

    def fetch_every_stream(index: Value) -> None:
        """Ask for each line several times, since a core that is busy with memory drops some requests."""
        for start in starts:
            emit_prefetch(builder, builder.add(start, builder.mul(index, I64(size))), level=1)

    def fetch_in_turn() -> None:
        """Ask for only as many lines as are read, which leaves more time for arithmetic."""
        for _ in range(REGISTER_COLUMNS * LANES * size // LINE_BYTES):
            first, *others = [builder.load(slot) for slot in queue]
            emit_prefetch(builder, first, level=1)
            for slot, address in zip(queue, [*others, builder.add(first, a.pace)], strict=True):
                builder.store(address, slot)

    def add_products(row_values: list[Value], weights: Value, column: int) -> None:
        for values, row_sums in zip(row_values, sums, strict=True):
            slot = row_sums[column]
            builder.store(emit_fma(builder, values, weights, builder.load(slot)), slot)

    def accumulate_pair(index: Value) -> None:
        """Take two vectors of 8-bit floats, which share the integer steps of their widening."""
        fetch_every_stream(index)
        pair = ir.VectorType(I8, 2 * LANES)
        places = index, builder.add(index, I64(LANES))
        row_values = [[emit_get(builder, start, place) for start in x_rows] for place in places]
        for column, start in enumerate(stored_rows):
            source = builder.bitcast(pointer(builder, start, I8, index), pair.as_pointer())
            stored = builder.load(source, typ=pair, align=1)
            for values, first in zip(row_values, (0, LANES), strict=True):
                add_products(values, emit_widen_float8(builder, stored, first), column)

    def accumulate(index: Value, lanes: Value) -> None:
        if is_streamed:
            fetch_every_stream(index)
        else:
            fetch_in_turn()
        row_values = [emit_get(builder, start, index, lanes) for start in x_rows]
        for column, start in enumerate(stored_rows):
            add_products(row_values, emit_load(builder, format, start, index, lanes), column)

    in_pairs = I64(0)
    if is_streamed and format == Format.float8_e4m3fn:
        in_pairs = builder.and_(a.length, I64(-2 * LANES))
        with cgutils.for_range_slice(builder, I64(0), in_pairs, I64(2 * LANES)) as (index, _):
            accumulate_pair(index)
    emit_vector_loop(builder, in_pairs, a.length, accumulate)
    emit_totals(builder, out, sums)


def tiles(most_rows: int, is_streamed: bool) -> Any:
    """Make a primitive with a tile for each count of rows, so that no arithmetic is wasted."""

    @primitive(VOID, FORMAT, INT, INT, *[INT] * len(Stretch._fields))
    def emit(builder: Builder, format: Format, out: Value, rows: Value, *stretch: Value) -> None:
        for count in range(1, most_rows + 1):
            with builder.if_then(builder.icmp_signed("==", rows, I64(count))):
                emit_tile(builder, format, out, count, Stretch(*stretch), is_streamed)

    return emit


add_rows = tiles(REGISTER_ROWS, is_streamed=False)
add_streamed_rows = tiles(STREAMED_ROWS, is_streamed=True)
room_for_tile = stack_floats(STREAMED_ROWS * OUTPUT_BLOCK)


@compiled
def clear_rows(out: int, rows: int) -> None:
    for index in range(0, rows * OUTPUT_BLOCK, LANES):
        put(out, index, splat(0.0))


@compiled
def dots(format: Format, out: int, x: int, rows: int, stored: int, count: int, width: int) -> None:
    """Write out[row, column] for up to OUTPUT_BLOCK stored rows.

    A stretch of a few rows of `x` stays in the first level of cache while it meets all the stored rows. Between them,
    the groups of rows fetch the stretch that comes next.
    """
    size = element_bytes(format)
    stride = size * width
    stretch = even_stretch(width)
    groups = ceil_divide(rows, REGISTER_ROWS)
    pace = ceil_divide(LINE_BYTES, groups)
    clear_rows(out, rows)
    for first in range(0, width, stretch):
        length = min(stretch, width - first)
        upcoming = size * stretch if first + stretch < width else OUTPUT_BLOCK * stride - size * first
        for group in range(groups):
            row = rows * group // groups
            height = rows * (group + 1) // groups - row
            source = x + 4 * (row * width + first)
            for column in range(0, count, REGISTER_COLUMNS):
                target = out + 4 * (row * OUTPUT_BLOCK + column)
                columns = stored + column * stride + size * first
                ahead = columns + upcoming + size * length * group // groups
                if groups == 1:  # then the very next tile is fetched, which is still in the first level when it is read
                    is_last = column + REGISTER_COLUMNS == OUTPUT_BLOCK
                    ahead = ahead - column * stride if is_last else columns + REGISTER_COLUMNS * stride
                add_rows(format, target, height, source, width, columns, count - column, stride, length, ahead, pace)


@compiled
def streamed_dots(format: Format, out: int, x: int, rows: int, stored: int, count: int, width: int) -> None:
    """Write out[row, STREAMED_OUTPUTS]. Stored rows are read as four distant streams, for more bandwidth."""
    size = element_bytes(format)
    stretch = even_stretch(width)
    gap = ceil_divide(count, REGISTER_COLUMNS)
    stride = gap * width * size
    sums = room_for_tile()
    for output in range(gap):
        streams = ceil_divide(count - output, gap)
        clear_rows(sums, rows)
        for first in range(0, width, stretch):
            length = min(stretch, width - first)
            columns = stored + size * (output * width + first)
            ahead = columns + STREAM_PREFETCH_BYTES
            add_streamed_rows(format, sums, rows, x + 4 * first, width, columns, streams, stride, length, ahead, 0)
        for row in range(rows):
            for stream in range(streams):
                write(out, row * STREAMED_OUTPUTS + output + stream * gap, read(sums, row * OUTPUT_BLOCK + stream))
