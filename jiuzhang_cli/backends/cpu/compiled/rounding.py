"""Rounding the inputs of an integer product to bytes.

A span of a row becomes its bytes, their scale, and a term that is made from their sum. For a type with offsets, the
term is the float that they multiply. For any other it is the integer that a dot product starts from, to make up for
the weights' zero. Spans lie as the product reads them: [stretch, row, span].
"""

from collections.abc import Callable
from functools import partial, reduce

from llvmlite import ir

from jiuzhang_cli.backends.cpu.compiled.arguments import PACKED_FORMATS, Format
from jiuzhang_cli.backends.cpu.compiled.instruction_sets import LARGEST_INPUT, QUAD, SIGNED_BITS, best_set
from jiuzhang_cli.backends.cpu.compiled.language import (
    FORMAT,
    I8,
    I32,
    I64,
    INT,
    VOID,
    Builder,
    Value,
    call,
    compiled,
    format_constant,
    primitive,
    smaller,
)
from jiuzhang_cli.backends.cpu.compiled.tiles import block_of, weight_bits
from jiuzhang_cli.backends.cpu.compiled.vectors import (
    FLOATS,
    INTS,
    LANES,
    LEAST_SCALE,
    ROUNDER,
    emit_fma,
    emit_get,
    emit_put,
    floats,
    ints,
)
from jiuzhang_cli.machines.blocks import Block

# So many columns of a tile stay in registers: one span, or two.
STRETCH = 32
# A span's bytes are followed by two words: their scale, and the term.
SPAN_EXTRA_BYTES = 8


def span_of(block: Block) -> int:
    """Count the inputs that share a scale. Beside 8-bit weights their rounding is much of the error, so fewer do."""
    if weight_bits(block) == SIGNED_BITS:
        return 16
    return block.columns // block.subscales.length if block.subscales else STRETCH


def zero_of(block: Block) -> int:
    """Say by how much the dot products take each weight to be too large."""
    return best_set().signed_excess if weight_bits(block) == SIGNED_BITS else block.integers.zero


SPANS = {format: span_of(block_of(format)) for format in PACKED_FORMATS}
STRETCH_BYTES = {format: STRETCH // span * (span + SPAN_EXTRA_BYTES) for format, span in SPANS.items()}
span_columns = format_constant(SPANS)
stretch_bytes = format_constant(STRETCH_BYTES)


def emit_folded(builder: Builder, spans: list[list[Value]], combine: Callable[[Value, Value], Value]) -> Value:
    """Combine all the values of each of LANES spans into one lane. Together they need few shuffles."""
    vectors = [reduce(combine, span) for span in spans]
    even, odd = (INTS(list(range(first, 2 * LANES, 2))) for first in (0, 1))
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [combine(builder.shuffle_vector(a, b, even), builder.shuffle_vector(a, b, odd)) for a, b in pairs]
    return vectors[0]


def emit_reaches(builder: Builder, spans: list[list[Value]], limits_pairs: bool) -> Value:
    """Find the size that each span's largest byte stands for. Sizes are compared as integers, so NaN is largest."""
    larger = partial(call, builder, f"llvm.smax.v{LANES}i32", INTS)

    def size(values: Value) -> Value:
        return builder.and_(builder.bitcast(values, INTS), ints(0x7FFFFFFF))

    def reach(values: Value) -> Value:
        if not limits_pairs:
            return size(values)
        neighbours = builder.shuffle_vector(values, values, INTS([lane ^ 1 for lane in range(LANES)]))
        return larger(size(values), size(builder.fadd(values, neighbours)))

    largest = emit_folded(builder, [list(map(reach, span)) for span in spans], larger)
    return builder.bitcast(larger(largest, size(floats(LEAST_SCALE))), FLOATS)


@primitive(VOID, FORMAT, *[INT] * 5)
def round_spans(builder: Builder, format: Format, out: Value, rows: Value, x: Value, first: Value, last: Value) -> None:
    """Round LANES spans of one row, from the `first` on. Past the `last`, that one repeats."""
    block = block_of(format)
    columns = SPANS[format]
    numbers = [smaller(builder, builder.add(first, I64(lane)), last) for lane in range(LANES)]
    starts = [builder.add(x, builder.mul(number, I64(4 * columns))) for number in numbers]
    spans = [[emit_get(builder, start, I64(lane)) for lane in range(0, columns, LANES)] for start in starts]
    reaches = emit_reaches(builder, spans, best_set().limits_pairs and weight_bits(block) == SIGNED_BITS)
    scales = builder.fmul(reaches, floats(1 / LARGEST_INPUT))
    gains = builder.fdiv(floats(LARGEST_INPUT), reaches)

    def rounded(values: Value, lane: int) -> Value:
        rounder = floats(ROUNDER)
        shifted = emit_fma(builder, values, builder.shuffle_vector(gains, gains, ints(lane)), rounder)
        return builder.sub(builder.bitcast(shifted, INTS), builder.bitcast(rounder, INTS))

    integers = [[rounded(values, lane) for values in span] for lane, span in enumerate(spans)]
    totals = emit_folded(builder, integers, builder.add)
    if block.offset is None:
        terms = builder.mul(totals, ints(-zero_of(block)))
    else:
        terms = builder.fmul(builder.sitofp(totals, FLOATS), scales)
    for lane, (number, span) in enumerate(zip(numbers, integers, strict=True)):
        in_stretch = builder.urem(number, I64(STRETCH // columns))
        place = builder.add(builder.mul(builder.sub(number, in_stretch), rows), in_stretch)
        target = builder.add(out, builder.mul(place, I64(columns + SPAN_EXTRA_BYTES)))
        for index, vector in enumerate(span):
            emit_put(builder, target, I64(index * LANES // QUAD), builder.trunc(vector, ir.VectorType(I8, LANES)))
        for index, words in enumerate((scales, terms), start=columns // QUAD):
            emit_put(builder, target, I64(index), builder.extract_element(words, I32(lane)))


@compiled
def round_rows(format: Format, out: int, x: int, rows: int, width: int) -> None:
    spans = width // span_columns(format)
    for row in range(rows):
        for first in range(0, spans, LANES):
            round_spans(format, out + row * stretch_bytes(format), rows, x + 4 * row * width, first, spans - 1)
