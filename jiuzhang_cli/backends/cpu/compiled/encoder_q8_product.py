"""An encoder's products with q8 matrices, in integers.

A block of rows is rounded to bytes, with a scale for each of the weights' blocks of columns, and then meets every
output. A tile's integer sums stay in registers for a whole block. They are exact, and are scaled and added in the order
of the columns, so a row's result does not depend on the others.
"""

from collections.abc import Callable
from functools import reduce
from itertools import product
from typing import NamedTuple

from llvmlite import ir

from jiuzhang_cli.backends.cpu.compiled.arguments import EncoderProduct, Format
from jiuzhang_cli.backends.cpu.compiled.dots import emit_row_starts
from jiuzhang_cli.backends.cpu.compiled.encoder_product import (
    copy_biases,
    fetch_outputs,
    room_for_biases,
    room_for_sums,
    write_band,
)
from jiuzhang_cli.backends.cpu.compiled.instruction_sets import (
    LARGEST_INPUT,
    QUAD,
    SHORTS,
    SIGNED_BITS,
    avx2_pairs,
    avx2_widened,
    best_set,
    emit_joined,
)
from jiuzhang_cli.backends.cpu.compiled.integer_product import emit_keep_order
from jiuzhang_cli.backends.cpu.compiled.language import (
    F32,
    I8,
    I16,
    I32,
    I64,
    INT,
    VOID,
    Builder,
    Value,
    call,
    ceil_divide,
    compiled,
    pointer,
    primitive,
    rolled_loop,
)
from jiuzhang_cli.backends.cpu.compiled.rounding import emit_folded, emit_reaches
from jiuzhang_cli.backends.cpu.compiled.sizes import BAND, BAND_ROWS, tile_rows
from jiuzhang_cli.backends.cpu.compiled.tiles import TileReader, block_of
from jiuzhang_cli.backends.cpu.compiled.vectors import (
    FLOATS,
    INTS,
    LANES,
    ROUNDER,
    emit_fma,
    emit_get,
    emit_put,
    emit_splat,
    floats,
    get,
    ints,
    prefetch,
    put,
)
from jiuzhang_cli.machines.packing import TILE_ROWS

BLOCK = block_of(Format["q8"])
COLUMNS = BLOCK.columns
TILE_BYTES = TILE_ROWS * BLOCK.nbytes
# Without an instruction for a whole quad, the products of so many columns are added up in 16 bits.
RUN = 16
# A block of BAND_ROWS rows is rounded into words: each row's bytes, the rows' scales, and what their sums start from,
# which makes up for the weights' excess. That is a word for each row, or with runs a word for each run of each row.
ROW_WORDS = COLUMNS // QUAD
RUNS = COLUMNS // RUN
SCALES_AT = BAND_ROWS * ROW_WORDS
STARTS_AT = SCALES_AT + 16
ROUNDED_BYTES = 4 * (STARTS_AT + RUNS * BAND_ROWS)
# So many rows are rounded together, each in a lane.
ROUNDED_ROWS = tile_rows(LANES)
# Inputs whose sizes add up to at most this cannot overflow 16 bits, even when each has been rounded up.
LARGEST_RUN = (2**15 - 1) // LARGEST_INPUT - RUN // 4 - 1
# A tile has so many outputs and rows that its sums fit in the registers.
TILE_OUTPUTS = 64 if LANES == 16 else 16
ROWS_AT_ONCE = 6 if LANES == 16 else 3


def emit_picked(builder: Builder, vector: Value, lanes: list[int]) -> Value:
    return builder.shuffle_vector(vector, vector, ir.VectorType(I32, len(lanes))(lanes))


def emit_run_sums(builder: Builder, vectors: list[Value], add: Callable[[Value, Value], Value]) -> Value:
    """Add up the values that meet in each 16-bit sum. Each run gives those of its quads' first and second halves."""
    span = emit_joined(builder, vectors)
    for distance in (RUN // 2, QUAD, 1):
        firsts = [lane for lane in range(span.type.count) if not lane & distance]
        seconds = [lane + distance for lane in firsts]
        span = add(emit_picked(builder, span, firsts), emit_picked(builder, span, seconds))
    return span


def emit_run_reach(builder: Builder, vectors: list[Value]) -> Value:
    """Compute lower bounds for the peak by which inputs are scaled, so that no run's 16-bit sum overflows.

    They alternate in sign, so that the limit on neighbours does not add them up.
    """
    share = LARGEST_INPUT / LARGEST_RUN
    sizes = [call(builder, f"llvm.fabs.v{LANES}f32", FLOATS, values) for values in vectors]
    sums = emit_run_sums(builder, sizes, builder.fadd)
    return builder.fmul(
        emit_joined(builder, [sums] * (LANES // sums.type.count)), FLOATS([share, -share] * (LANES // 2))
    )


@primitive(VOID, *[INT] * 5)
def round_block(builder: Builder, out: Value, first: Value, x: Value, rows: Value, row_bytes: Value) -> None:
    """Round one block of ROUNDED_ROWS rows, which are numbered from `first` on. Past `rows`, the last repeats."""
    in_runs = best_set().limits_pairs
    excess = best_set().signed_excess
    starts = emit_row_starts(builder, x, ROUNDED_ROWS, rows, row_bytes)

    def span_at(start: Value) -> list[Value]:
        return [emit_get(builder, start, I64(lane)) for lane in range(0, COLUMNS, LANES)]

    def put_words(index: int, words_in_row: int, values: Value) -> None:
        emit_put(builder, builder.add(out, builder.mul(first, I64(4 * words_in_row))), I64(index), values)

    spans = list(map(span_at, starts))
    if in_runs:
        spans = [[*span, emit_run_reach(builder, span)] for span in spans]
    reaches = emit_reaches(builder, spans + spans[ROUNDED_ROWS - LANES :], in_runs)
    put_words(SCALES_AT, 1, builder.fmul(reaches, floats(1 / LARGEST_INPUT)))
    gains = builder.fdiv(floats(LARGEST_INPUT), reaches)
    rounder = floats(ROUNDER)
    totals = []
    for row, start in enumerate(starts):
        emit_keep_order(builder)
        gain = builder.shuffle_vector(gains, gains, ints(row))
        shifted = [builder.bitcast(emit_fma(builder, values, gain, rounder), INTS) for values in span_at(start)]
        integers = [builder.sub(values, builder.bitcast(rounder, INTS)) for values in shifted]
        as_bytes = builder.trunc(emit_joined(builder, shifted), ir.VectorType(I8, COLUMNS))
        put_words(row * ROW_WORDS, ROW_WORDS, as_bytes)
        totals.append([reduce(builder.add, integers)])
        if in_runs:
            terms = builder.mul(
                emit_run_sums(builder, integers, builder.add), emit_splat(builder, I32(-excess), 2 * RUNS)
            )
            put_words(STARTS_AT + row * RUNS, RUNS, builder.trunc(terms, ir.VectorType(I16, 2 * RUNS)))
    if not in_runs:
        sums = emit_folded(builder, totals + totals[ROUNDED_ROWS - LANES :], builder.add)
        put_words(STARTS_AT, 1, builder.mul(sums, ints(-excess)))


class Rounded(NamedTuple):
    """Writes the instructions that read a rounded block, for the rows from `first` on."""

    builder: Builder
    address: Value
    first: Value

    def repeated(self, index: int, words_in_row: int, row: int, element: Value = I32) -> Value:
        builder = self.builder
        place = builder.add(builder.mul(self.first, I64(words_in_row)), I64(index + row * words_in_row))
        return emit_splat(builder, builder.load(pointer(builder, self.address, element, place), typ=element))


Dots = dict[tuple[int, int], Value]  # by row, and by vector of outputs


def emit_dots(builder: Builder, x: Rounded, readers: list[TileReader]) -> Dots:
    places = product(range(ROWS_AT_ONCE), range(len(readers)))
    dots = {(row, vector): x.repeated(STARTS_AT, 1, row) for row, vector in places}
    for column in range(0, COLUMNS, QUAD):
        quads = [reader.quad(column) for reader in readers]
        for row in range(ROWS_AT_ONCE):
            inputs = x.repeated(column // QUAD, ROW_WORDS, row)
            for vector, quad in enumerate(quads):
                dots[row, vector] = best_set().dot(builder, dots[row, vector], [quad], [inputs], SIGNED_BITS)
        emit_keep_order(builder)
    return dots


def emit_dots_in_runs(builder: Builder, x: Rounded, readers: list[TileReader]) -> Dots:
    """Do the same with AVX2. The weights' excess may wrap a 16-bit sum round, and what it starts from undoes that."""
    places = list(product(range(ROWS_AT_ONCE), range(len(readers))))
    dots = dict.fromkeys(places, ints(0))
    for run in range(RUNS):
        starts = [builder.bitcast(x.repeated(STARTS_AT + run, RUNS, row), SHORTS) for row in range(ROWS_AT_ONCE)]
        shorts = {(row, vector): starts[row] for row, vector in places}
        for column in range(run * RUN, (run + 1) * RUN, QUAD):
            quads = [reader.quad(column) for reader in readers]
            for row in range(ROWS_AT_ONCE):
                inputs = x.repeated(column // QUAD, ROW_WORDS, row)
                for vector, quad in enumerate(quads):
                    pairs = avx2_pairs(builder, quad, inputs, SIGNED_BITS)
                    shorts[row, vector] = emit_pinned(builder, builder.add(shorts[row, vector], pairs))
        for place in places:
            dots[place] = emit_pinned(builder, builder.add(dots[place], avx2_widened(builder, shorts[place])))
    return dots


def emit_pinned(builder: Builder, value: Value) -> Value:
    """Have a vector worked out just here, on x86. Or else LLVM reorders integer sums, and runs out of registers."""
    return builder.asm(ir.FunctionType(value.type, [value.type]), "", "=v,0", [value], side_effect=True)


@primitive(VOID, *[INT] * 6)
def add_tile(builder: Builder, sums: Value, x: Value, first: Value, strip: Value, strips: Value, blocks: Value) -> None:
    """Add to sums [row, BAND] for one tile. `x` is rounded blocks, of whose rows it takes those from `first` on.

    Past `strips`, the last strip repeats.
    """
    starts = emit_row_starts(builder, strip, TILE_OUTPUTS // TILE_ROWS, strips, builder.mul(blocks, I64(TILE_BYTES)))
    with rolled_loop(builder, blocks) as block:
        tiles = [builder.add(start, builder.mul(block, I64(TILE_BYTES))) for start in starts]
        readers = [TileReader(builder, BLOCK, tile, I64(lane)) for tile in tiles for lane in range(0, TILE_ROWS, LANES)]
        rounded = Rounded(builder, builder.add(x, builder.mul(block, I64(ROUNDED_BYTES))), first)
        dots = (emit_dots_in_runs if best_set().limits_pairs else emit_dots)(builder, rounded, readers)
        scales = [reader.scale(0) for reader in readers]
        for (row, vector), dot in dots.items():
            scale = builder.fmul(scales[vector], rounded.repeated(SCALES_AT, 1, row, F32))
            index = I64(row * BAND + vector * LANES)
            total = emit_fma(builder, builder.sitofp(dot, FLOATS), scale, emit_get(builder, sums, index))
            emit_put(builder, sums, index, total)


@compiled
def round_rows(out: int, x: int, rows: int, blocks: int) -> None:
    """Round rows into [group of BAND_ROWS rows, block]."""
    row_bytes = 4 * blocks * COLUMNS
    share = 4 * ROUNDED_ROWS * COLUMNS
    for row in range(0, rows, ROUNDED_ROWS):
        for block in range(blocks):
            upcoming = x + (row + ROUNDED_ROWS) * row_bytes + block * share
            for line in range(upcoming, upcoming + share, 64):
                prefetch(line)
            target = out + (row // BAND_ROWS * blocks + block) * ROUNDED_BYTES
            round_block(target, row % BAND_ROWS, x + row * row_bytes + 4 * block * COLUMNS, rows - row, row_bytes)


def multiply(start: int, end: int, a: EncoderProduct, scratch: int) -> None:
    """Compute the product. An item is a block of rows by a block of outputs, which is some whole bands."""
    output_blocks = ceil_divide(a.outputs, a.output_block)
    blocks = a.width // COLUMNS
    sums = room_for_sums()
    biases = room_for_biases()
    for item in range(start, end):
        first_row = item // output_blocks * a.row_block
        last_row = min(first_row + a.row_block, a.rows)
        first_output = item % output_blocks * a.output_block
        round_rows(scratch, a.x + 4 * first_row * a.width, last_row - first_row, blocks)
        for output in range(first_output, min(first_output + a.output_block, a.outputs), BAND):
            copy_biases(a, biases, output)
            for row in range(first_row, last_row, BAND_ROWS):
                rows = min(BAND_ROWS, last_row - row)
                for index in range(0, BAND_ROWS * BAND, LANES):
                    put(sums, index, get(biases, index % BAND))
                x = scratch + (row - first_row) // BAND_ROWS * blocks * ROUNDED_BYTES
                for first in range(output, min(output + BAND, a.outputs), TILE_OUTPUTS):
                    strip = a.weight + first // TILE_ROWS * blocks * TILE_BYTES
                    for skipped in range(0, rows, ROWS_AT_ONCE):
                        fetch_outputs(a, row + skipped, ROWS_AT_ONCE, first, TILE_OUTPUTS)
                        target = sums + 4 * (skipped * BAND + first - output)
                        add_tile(target, x, skipped, strip, (a.outputs - first) // TILE_ROWS, blocks)
                write_band(a, sums, row, rows, output)
