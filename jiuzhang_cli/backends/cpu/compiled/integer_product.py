"""Products with quantised matrices, in integers, for any number of rows.

Each span of an input row is rounded to bytes, with a scale of its own. A stretch of a tile is unpacked once, stays in
registers, and meets every row. A span's integer sum is exact, and is scaled and added in the order of the columns. So a
row's result does not depend on how many rows there are.
"""

from itertools import product
from typing import NamedTuple

from jiuzhang_cli.backends.cpu.compiled.arguments import Format, Product
from jiuzhang_cli.backends.cpu.compiled.instruction_sets import QUAD, best_set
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
    pointer,
    primitive,
    rolled_loop,
)
from jiuzhang_cli.backends.cpu.compiled.products import write_outputs
from jiuzhang_cli.backends.cpu.compiled.rounding import (
    SPAN_EXTRA_BYTES,
    SPANS,
    STRETCH,
    STRETCH_BYTES,
    round_rows,
    stretch_bytes,
    zero_of,
)
from jiuzhang_cli.backends.cpu.compiled.scalars import stack_floats
from jiuzhang_cli.backends.cpu.compiled.sizes import INTEGER_ROWS, SCRATCH_BYTES
from jiuzhang_cli.backends.cpu.compiled.tiles import (
    LARGEST_TILE_BYTES,
    TileReader,
    block_bytes,
    block_columns,
    block_of,
    each_vector,
    lines_ahead,
    tile_at,
    weight_bits,
)
from jiuzhang_cli.backends.cpu.compiled.vectors import (
    FLOATS,
    LANES,
    emit_fma,
    emit_get,
    emit_prefetch,
    emit_put,
    emit_splat,
    ints,
    prefetch,
    put,
    splat,
)
from jiuzhang_cli.machines.blocks import Block
from jiuzhang_cli.machines.packing import TILE_ROWS

# Two distant strips of weights are read in step. Four draw less bandwidth, and so does one.
STREAMS = 2
# AVX-512 has the registers for a stretch of both their tiles, which then share their loads of the input.
TILES_AT_ONCE = STREAMS if LANES == 16 else 1
# Each line is asked for twice, so many bytes past the next tile. A core that is busy with memory drops some requests.
PREFETCH_DISTANCES = (256, 3072)
# So much of each stream is asked for before the inputs are rounded, since no earlier tile has fetched it.
HEAD_START_BYTES = 4096
# For a block of more columns, a copy of the code for each vector runs a third slower while weights stream from memory.
LONGEST_UNROLLED_BLOCK = 64
SUMS_BYTES = 4 * INTEGER_ROWS * TILE_ROWS


class Span(NamedTuple):
    """The weights of some neighbouring columns that share a scale, for a vector of a tile's rows."""

    quads: list[Value]
    scale: Value
    offset: Value


def emit_span(reader: TileReader, columns: range) -> Span:
    quads = [reader.quad(column) for column in columns[::QUAD]]
    return Span(quads, reader.scale(columns.start), reader.offset(columns.start))


def emit_word(builder: Builder, x: Value, index: int, element: Value) -> Value:
    """Repeat one word of a rounded span, which `rounding.py` describes, in every lane."""
    return emit_splat(builder, builder.load(pointer(builder, x, element, I64(index)), typ=element))


class Dots(NamedTuple):
    """The integer sums of one row with a span, as floats, and the address of that row's rounded span."""

    span: Span
    sums: Value
    x: Value


def emit_dots(builder: Builder, block: Block, span: Span, x: Value) -> Dots:
    quads = len(span.quads)
    inputs = [emit_word(builder, x, quad, I32) for quad in range(quads)]
    start = emit_word(builder, x, quads + 1, I32) if zero_of(block) else ints(0)
    return Dots(span, builder.sitofp(best_set().dot(builder, start, span.quads, inputs, weight_bits(block)), FLOATS), x)


def emit_add_group(builder: Builder, group: list[Dots], total: Value) -> Value:
    """Scale the sums of spans that share the weights' scale, and add them to the total.

    That scale is applied once for the group, since multiplications are what limit a product of many rows.
    """
    first, *later = group
    quads = len(first.span.quads)
    input_scale = emit_word(builder, first.x, quads, F32)
    if later:
        scaled = builder.fmul(first.sums, input_scale)
        for dots in later:
            scaled = emit_fma(builder, dots.sums, emit_word(builder, dots.x, quads, F32), scaled)
        total = emit_fma(builder, scaled, first.span.scale, total)
    else:
        total = emit_fma(builder, first.sums, builder.fmul(first.span.scale, input_scale), total)
    for dots in group:
        if dots.span.offset is not None:
            total = emit_fma(builder, dots.span.offset, emit_word(builder, dots.x, quads + 1, F32), total)
    return total


def span_groups(format: Format, columns: range) -> list[list[range]]:
    """Split columns into spans, and group those of a stretch that share the weights' scale."""
    size = SPANS[format]
    group = size if block_of(format).subscales else STRETCH
    firsts = columns[::group]
    return [[range(start, start + size) for start in range(first, first + group, size)] for first in firsts]


def emit_fetch_ahead(builder: Builder, block: Block, ahead: Value, lane: Value, part: int, parts: int) -> None:
    """Fetch one part of a vector's share of the tile at `ahead`, so that fetching is spread evenly among the work."""
    share = builder.add(ahead, builder.mul(lane, I64(block.nbytes)))
    lines = range(0, LANES * block.nbytes, 64)
    for line in lines[len(lines) * part // parts : len(lines) * (part + 1) // parts]:
        for distance in PREFETCH_DISTANCES:
            emit_prefetch(builder, builder.add(share, I64(line + distance)), level=1)


def emit_keep_order(builder: Builder) -> None:
    """Keep any load or store from crossing this point.

    Otherwise LLVM starts on later words early, and runs out of registers.
    """
    builder.fence("seq_cst", "singlethread")


def span_address(builder: Builder, format: Format, x: Value, rows: Value, row: Value, column: int) -> Value:
    """Return the address of one row's span that starts at a column of the block. `x` is [stretch, row, span]."""
    place = builder.add(builder.mul(rows, I64(column // STRETCH)), row)
    in_stretch = column % STRETCH // SPANS[format] * (SPANS[format] + SPAN_EXTRA_BYTES)
    return builder.add(x, builder.add(builder.mul(place, I64(STRETCH_BYTES[format])), I64(in_stretch)))


@primitive(VOID, FORMAT, *[INT] * 6)
def add_for_one_row(builder: Builder, format: Format, sums: Value, x: Value, *streams: Value) -> None:
    """Add the products of a tile of each stream to sums [stream, row, output]. A lone row's sums stay in registers.

    `streams` has each one's tile and what to fetch ahead of it.
    """
    block = block_of(format)
    size = SPANS[format]
    groups = span_groups(format, range(block.columns))

    def add_vector(stream: Value, lane: Value) -> None:
        is_first = builder.icmp_signed("==", stream, I64(0))
        reader = TileReader(builder, block, builder.select(is_first, *streams[::2]), lane)
        ahead = builder.select(is_first, *streams[1::2])
        target = builder.add(sums, builder.mul(stream, I64(SUMS_BYTES)))
        total = emit_get(builder, target, lane)
        for group in groups:
            dots = []
            for columns in group:
                emit_fetch_ahead(builder, block, ahead, lane, columns.start // size, block.columns // size)
                source = span_address(builder, format, x, I64(1), I64(0), columns.start)
                dots.append(emit_dots(builder, block, emit_span(reader, columns), source))
            total = emit_add_group(builder, dots, total)
            emit_put(builder, target, lane, total)
            emit_keep_order(builder)

    if block.columns <= LONGEST_UNROLLED_BLOCK:
        for stream, lane in product(range(STREAMS), range(0, TILE_ROWS, LANES)):
            add_vector(I64(stream), I64(lane))
    else:
        with rolled_loop(builder, I64(STREAMS)) as stream, each_vector(builder) as lane:
            add_vector(stream, lane)


@primitive(VOID, FORMAT, *[INT] * 7)
def add_for_rows(builder: Builder, format: Format, sums: Value, x: Value, rows: Value, *streams: Value) -> None:
    """Do the same for several rows, and the first TILES_AT_ONCE streams. A stretch of weights stays in registers."""
    block = block_of(format)
    firsts = range(0, block.columns, STRETCH)
    targets = [builder.add(sums, I64(stream * SUMS_BYTES)) for stream in range(TILES_AT_ONCE)]
    with each_vector(builder) as lane:
        readers = [TileReader(builder, block, tile, lane) for tile in streams[::2][:TILES_AT_ONCE]]
        for part, first in enumerate(firsts):
            emit_keep_order(builder)
            for ahead in streams[1::2][:TILES_AT_ONCE]:
                emit_fetch_ahead(builder, block, ahead, lane, part, len(firsts))
            groups = span_groups(format, range(first, first + STRETCH))
            stretch = [[[emit_span(reader, columns) for columns in group] for reader in readers] for group in groups]
            with rolled_loop(builder, rows) as row:
                output = builder.add(builder.mul(row, I64(TILE_ROWS)), lane)
                totals = [emit_get(builder, target, output) for target in targets]
                for group, by_tile in zip(groups, stretch, strict=True):
                    sources = [span_address(builder, format, x, rows, row, columns.start) for columns in group]
                    for index, spans in enumerate(by_tile):
                        dots = [emit_dots(builder, block, *pair) for pair in zip(spans, sources, strict=True)]
                        totals[index] = emit_add_group(builder, dots, totals[index])
                for target, total in zip(targets, totals, strict=True):
                    emit_put(builder, target, output, total)


room_for_sums = stack_floats(STREAMS * SUMS_BYTES // 4)
room_for_tiles = stack_floats(STREAMS * LARGEST_TILE_BYTES // 4)


@compiled
def add_strips(
    format: Format, sums: int, x: int, rows: int, blocks: int, strip: int, height: int, other: int, other_height: int
) -> None:
    """Fill sums [strip, row, output] for two strips, of so many outputs each. The other may have none."""
    room = room_for_tiles()
    for index in range(0, rows * TILE_ROWS, LANES):
        put(sums, index, splat(0.0))
        put(sums + SUMS_BYTES, index, splat(0.0))
    x_bytes = rows * block_columns(format) // STRETCH * stretch_bytes(format)
    for block in range(blocks):
        source = x + block * x_bytes
        tile = other_tile = tile_at(format, strip, block, blocks, height, room)
        if other_height > 0:
            other_tile = tile_at(format, other, block, blocks, other_height, room + LARGEST_TILE_BYTES)
        ahead = lines_ahead(format, strip, block, blocks)
        other_ahead = lines_ahead(format, other, block, blocks)
        if rows == 1:
            add_for_one_row(format, sums, source, tile, ahead, other_tile, other_ahead)
            continue
        for first in range(0, STREAMS if other_height > 0 else 1, TILES_AT_ONCE):
            add_for_rows(format, sums + first * SUMS_BYTES, source, rows, tile, ahead, other_tile, other_ahead)
            tile, ahead = other_tile, other_ahead


@compiled
def multiply_outputs(format: Format, a: Product, first_output: int, last_output: int, scratch: int) -> None:
    """Compute a range of outputs for every row. The first output is the first of a strip.

    The two streams are the two matrices of a gated product, or else the two halves of the outputs.
    """
    stretches = a.width // STRETCH
    blocks = a.width // block_columns(format)
    output_bytes = blocks * block_bytes(format)
    most_rows = min(INTEGER_ROWS, SCRATCH_BYTES // (stretches * stretch_bytes(format)))
    rows_at_once = ceil_divide(a.rows, ceil_divide(a.rows, most_rows))
    gap = 0 if a.up else TILE_ROWS * ceil_divide(last_output - first_output, STREAMS * TILE_ROWS)
    other_matrix = a.up if a.up else a.weight + gap * output_bytes
    end = last_output if a.up else first_output + gap
    sums = room_for_sums()
    other_sums = sums + SUMS_BYTES
    for line in range(0, HEAD_START_BYTES, 64):
        prefetch(a.weight + first_output * output_bytes + line)
        prefetch(other_matrix + first_output * output_bytes + line)
    for first_row in range(0, a.rows, rows_at_once):
        rows = min(rows_at_once, a.rows - first_row)
        round_rows(format, scratch, a.x + 4 * first_row * a.width, rows, a.width)
        for output in range(first_output, end, TILE_ROWS):
            height = min(TILE_ROWS, last_output - output)
            other_height = min(TILE_ROWS, last_output - output - gap)
            strip = a.weight + output * output_bytes
            other = other_matrix + output * output_bytes
            add_strips(format, sums, scratch, rows, blocks, strip, height, other, other_height)
            write_outputs(a, sums, other_sums, TILE_ROWS, first_row, rows, output, height)
            if not a.up:
                write_outputs(a, other_sums, 0, TILE_ROWS, first_row, rows, output + gap, other_height)


def multiply(start: int, end: int, a: Product, scratch: int) -> None:
    """Compute the product. An item is a strip of outputs for a block of rows, and a block's items are neighbours."""
    strips = ceil_divide(a.outputs, TILE_ROWS)
    for row_block in range(start // strips, ceil_divide(end, strips)):
        first_row = row_block * a.row_block
        skipped = 4 * first_row * a.outputs
        block = Product(
            format=a.format,
            out=a.out + skipped,
            x=a.x + 4 * first_row * a.width,
            weight=a.weight,
            bias=a.bias,
            up=a.up,
            up_bias=a.up_bias,
            residual=a.residual + skipped if a.residual else 0,
            rows=min(a.row_block, a.rows - first_row),
            width=a.width,
            outputs=a.outputs,
            row_block=0,
            panel_block=0,
        )
        first_output = TILE_ROWS * max(start - row_block * strips, 0)
        last_output = min(TILE_ROWS * (end - row_block * strips), a.outputs)
        multiply_outputs(a.format, block, first_output, last_output, scratch)
