"""Attention over a cache, for a few new tokens. Query heads that share a key head read it together, once."""

import math
from typing import Any

from numba.core import cgutils

from jiuzhang_cli.backends.cpu.compiled.activations import exp
from jiuzhang_cli.backends.cpu.compiled.arguments import Attention, Format
from jiuzhang_cli.backends.cpu.compiled.dots import dots
from jiuzhang_cli.backends.cpu.compiled.language import (
    F32,
    FORMAT,
    I64,
    INT,
    VOID,
    Builder,
    Value,
    ceil_divide,
    compiled,
    inlined,
    pointer,
    primitive,
    rolled_loop,
)
from jiuzhang_cli.backends.cpu.compiled.scalars import read, read_int, stack_floats, write
from jiuzhang_cli.backends.cpu.compiled.sizes import HEAD_BLOCK, OUTPUT_BLOCK
from jiuzhang_cli.backends.cpu.compiled.vectors import (
    ELEMENT_BYTES,
    FLOATS,
    LANES,
    element_bytes,
    emit_fma,
    emit_load,
    emit_prefetch,
    emit_put,
    emit_splat,
    fill,
    fma,
    get,
    largest,
    load,
    put,
    splat,
    store,
    total,
)

# Keys are taken this many at a time with a running softmax, so no buffer grows with the context.
KEY_BLOCK = 4 * OUTPUT_BLOCK
# So many channels of every head are summed at a time, in half of the registers.
MIXED_LANES = 64 if LANES == 16 else 16

block_of_mixed = stack_floats(HEAD_BLOCK * MIXED_LANES)
block_of_scores = stack_floats(HEAD_BLOCK * KEY_BLOCK)
one_per_head = stack_floats(HEAD_BLOCK)


@inlined
def score_index(head: int, key: int) -> int:
    """Scores lie as `dots` writes them: [block of keys, head, key]."""
    return (key // OUTPUT_BLOCK * HEAD_BLOCK + head) * OUTPUT_BLOCK + key % OUTPUT_BLOCK


@compiled
def update_softmax(scores: int, head: int, count: int, scale: float, peaks: int, sums: int) -> float:
    """Turns one head's scores into weights, and gives the factor by which all earlier weights must shrink."""
    for key in range(count, ceil_divide(count, LANES) * LANES):
        write(scores, score_index(head, key), -math.inf)
    earlier_peak = read(peaks, head)
    peak = earlier_peak
    for key in range(0, count, LANES):
        peak = max(peak, largest(get(scores, score_index(head, key))))
    weights = splat(0.0)
    for key in range(0, count, LANES):
        weight = exp((get(scores, score_index(head, key)) - splat(peak)) * splat(scale))
        put(scores, score_index(head, key), weight)
        weights = weights + weight
    shrink: float = largest(exp(splat((earlier_peak - peak) * scale)))
    write(peaks, head, peak)
    write(sums, head, read(sums, head) * shrink + total(weights))
    return shrink


def mixing_tile(vectors: int) -> Any:
    """A primitive for sums[head, lane] over a block of keys, and `vectors` vectors of the values.

    With a single vector, only the lanes before the `width` are read. The next block of values is fetched meanwhile.
    """

    @primitive(VOID, FORMAT, *[INT] * 6)
    def emit(
        builder: Builder,
        format: Format,
        out: Value,
        weights: Value,
        values: Value,
        count: Value,
        width: Value,
        lane: Value,
    ) -> None:
        size = ELEMENT_BYTES[format]
        lanes = builder.sub(width, lane) if vectors == 1 else None
        sums = [[cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(vectors)] for _ in range(HEAD_BLOCK)]
        ahead = builder.add(values, builder.mul(builder.add(width, lane), I64(size * KEY_BLOCK)))
        with rolled_loop(builder, count) as key:
            reached = builder.add(ahead, builder.mul(key, I64(size * vectors * LANES)))
            for line in range(0, size * vectors * LANES, 64):
                emit_prefetch(builder, builder.add(reached, I64(line)), level=1)
            first = builder.add(builder.mul(key, width), lane)
            row = [
                emit_load(builder, format, values, builder.add(first, I64(v * LANES)), lanes) for v in range(vectors)
            ]
            whole_blocks = builder.and_(key, I64(-OUTPUT_BLOCK))
            place = builder.add(key, builder.mul(whole_blocks, I64(HEAD_BLOCK - 1)))  # as `score_index` gives it
            for head, slots in enumerate(sums):
                source = pointer(builder, weights, F32, builder.add(place, I64(head * OUTPUT_BLOCK)))
                weight = emit_splat(builder, builder.load(source, typ=F32))
                for value, slot in zip(row, slots, strict=True):
                    builder.store(emit_fma(builder, weight, value, builder.load(slot)), slot)
        for head, slots in enumerate(sums):
            for vector, slot in enumerate(slots):
                emit_put(builder, out, I64(head * MIXED_LANES + vector * LANES), builder.load(slot))

    return emit


mix_many_lanes = mixing_tile(MIXED_LANES // LANES)
mix_few_lanes = mixing_tile(1)


@compiled
def mix_values(
    format: Format, out: int, weights: int, shrinks: int, values: int, heads: int, count: int, width: int
) -> None:
    """Shrinks each head's output, and adds the weighted values of a block of keys."""
    mixed = block_of_mixed()
    first = 0
    while first < width:
        if width - first >= MIXED_LANES:
            mix_many_lanes(format, mixed, weights, values, count, width, first)
            end = first + MIXED_LANES
        else:
            mix_few_lanes(format, mixed, weights, values, count, width, first)
            end = first + LANES
        for head in range(heads):
            shrink = splat(read(shrinks, head))
            for lane in range(first, end, LANES):
                earlier = load(out, head * width + lane, width - lane)
                added = get(mixed, head * MIXED_LANES + lane - first)
                store(out, head * width + lane, width - lane, fma(earlier, shrink, added))
        first = end


@compiled
def attend_heads(format: Format, a: Attention, query: int, history: int, heads: int, start: int, end: int) -> None:
    """Blocks of keys end at fixed positions, and where a ring wraps. `query` and `history` are offsets in bytes."""
    out = a.out + query
    q = a.q + query
    width = a.head_width
    key_bytes = element_bytes(format) * width
    scores = block_of_scores()
    peaks = one_per_head()
    sums = one_per_head()
    shrinks = one_per_head()
    fill(scores, HEAD_BLOCK * KEY_BLOCK, splat(0.0))
    fill(out, heads * width, splat(0.0))
    for head in range(heads):
        write(peaks, head, -math.inf)
        write(sums, head, 0.0)
    while start < end:
        first = start % a.positions
        count = min(KEY_BLOCK - start % KEY_BLOCK, a.positions - first, end - start)
        start += count
        keys = a.keys + history + first * key_bytes
        for key in range(0, count, OUTPUT_BLOCK):
            target = scores + 4 * score_index(0, key)
            dots(format, target, q, heads, keys + key * key_bytes, min(OUTPUT_BLOCK, count - key), width)
        for head in range(heads):
            write(shrinks, head, update_softmax(scores, head, count, 1 / math.sqrt(width), peaks, sums))
        mix_values(format, out, scores, shrinks, a.values + history + first * key_bytes, heads, count, width)
    for head in range(heads):
        for lane in range(0, width, LANES):
            index = head * width + lane
            store(out, index, width - lane, load(out, index, width - lane) / splat(read(sums, head)))


def attend(start: int, end: int, a: Attention, scratch: int) -> None:
    """An item is one token's block of query heads that share a key head."""
    blocks = ceil_divide(a.group, HEAD_BLOCK)
    key_heads = a.heads // a.group
    for item in range(start, end):
        first_head = item % blocks * HEAD_BLOCK
        key_head = item // blocks % key_heads
        token = item // blocks // key_heads
        row = token // a.queries
        slot = read_int(a.slots, 2 * row)
        keys_end = read_int(a.slots, 2 * row + 1) - a.queries + token % a.queries + 1
        first_key = max(0, keys_end - a.window)
        query = 4 * (token * a.heads + key_head * a.group + first_head) * a.head_width
        history = element_bytes(a.format) * (slot * key_heads + key_head) * a.positions * a.head_width
        heads = min(HEAD_BLOCK, a.group - first_head)
        attend_heads(a.format, a, query, history, heads, first_key, keys_end)
