"""Causal attention over a paged cache, and appending to one.

A line is one head of one query. Lines that share a key head meet its pages together, a page at a time, with a running
softmax. A line's sums have one order whatever is beside it, so a token has the same bits in a prompt as alone.
A page's keys are turned, as [channel, key], so both of its products have the same form and need no sum across lanes.
"""

import math
from typing import Any

from numba.core import cgutils

from jiuzhang_cli.backends.cpu.compiled.activations import LN_2, emit_powers_of_two, power_of_two
from jiuzhang_cli.backends.cpu.compiled.arguments import Format, PagedAttention, UpdateCache
from jiuzhang_cli.backends.cpu.compiled.dots import emit_row_starts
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
from jiuzhang_cli.backends.cpu.compiled.scalars import read, write, write_as
from jiuzhang_cli.backends.cpu.compiled.sizes import MOST_LINES, line_floats
from jiuzhang_cli.backends.cpu.compiled.tables import Row, page_of, read_row
from jiuzhang_cli.backends.cpu.compiled.vectors import (
    FLOATS,
    LANES,
    VECTOR,
    element_bytes,
    emit_first_lanes,
    emit_fma,
    emit_get,
    emit_load,
    emit_prefetch,
    emit_put,
    emit_splat,
    fill,
    fma,
    get,
    larger,
    largest,
    load,
    prefetch,
    put,
    splat,
    store,
    store_as,
    total,
)
from jiuzhang_cli.engine.states import PAGE_TOKENS

TILE_LINES = 6
# A tile of many lines takes so many vectors of each, which fills the registers. Two lines always take four.
TILE_VECTORS = 4 if LANES == 16 else 2

# A thread's scratch holds these for each line, in bytes. The lines' queries follow, and then their outputs.
PEAKS_AT = 0
SHRINKS_AT = PEAKS_AT + 4 * MOST_LINES
TOTALS_AT = SHRINKS_AT + 4 * (MOST_LINES + LANES)  # a vector each, whose lanes are added up at the end
SCORES_AT = TOTALS_AT + 4 * MOST_LINES * LANES
QUERIES_AT = SCORES_AT + 4 * MOST_LINES * PAGE_TOKENS

padded = inlined(line_floats)


def tile(lines: int, vectors: int) -> Any:
    """Make a primitive for out[line, lanes] = left[line, depth] @ right[depth, lanes], plus out times any shrinks.

    With a single vector, only the first `lanes` are read. Meanwhile the next page is fetched, at a `pace` a step,
    as four streams, which come faster than one: its keys from `ahead`, its values `apart` from those, and each again
    `half` a page further on.
    """

    @primitive(VOID, FORMAT, *[INT] * 14)
    def emit(
        builder: Builder,
        format: Format,
        out: Value,
        out_stride: Value,
        shrinks: Value,
        left: Value,
        left_stride: Value,
        count: Value,
        right: Value,
        right_stride: Value,
        lanes: Value,
        depth: Value,
        ahead: Value,
        apart: Value,
        half: Value,
        pace: Value,
    ) -> None:
        outs = emit_row_starts(builder, out, lines, count, builder.mul(out_stride, I64(4)))
        lefts = emit_row_starts(builder, left, lines, count, builder.mul(left_stride, I64(4)))
        sums = [[cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(vectors)] for _ in outs]
        with builder.if_then(builder.icmp_signed("!=", shrinks, I64(0))):
            factors = emit_row_starts(builder, shrinks, lines, count, I64(4))
            for start, factor, slots in zip(outs, factors, sums, strict=True):
                shrink = emit_splat(builder, builder.load(pointer(builder, factor, F32, I64(0)), typ=F32))
                for vector, slot in enumerate(slots):
                    builder.store(builder.fmul(emit_get(builder, start, I64(vector * LANES)), shrink), slot)
        with rolled_loop(builder, depth) as k:
            reached = builder.add(ahead, builder.mul(k, pace))
            for offset in (I64(0), half):
                emit_prefetch(builder, builder.add(reached, offset), level=1)
                emit_prefetch(builder, builder.add(builder.add(reached, apart), offset), level=1)
            first = builder.mul(k, right_stride)
            indexes = [builder.add(first, I64(vector * LANES)) for vector in range(vectors)]
            row = [emit_load(builder, format, right, index, lanes if vectors == 1 else None) for index in indexes]
            for start, slots in zip(lefts, sums, strict=True):
                factor = emit_splat(builder, builder.load(pointer(builder, start, F32, k), typ=F32))
                for value, slot in zip(row, slots, strict=True):
                    builder.store(emit_fma(builder, factor, value, builder.load(slot)), slot)
        for start, slots in zip(outs, sums, strict=True):
            for vector, slot in enumerate(slots):
                emit_put(builder, start, I64(vector * LANES), builder.load(slot))

    return emit


two_lines = tile(2, 4)
three_lines = tile(3, TILE_VECTORS)
four_lines = tile(4, TILE_VECTORS)
six_lines = tile(TILE_LINES, TILE_VECTORS)
one_vector = tile(TILE_LINES, 1)


@compiled
def multiply(
    format: Format,
    out: int,
    shrinks: int,
    left: int,
    left_stride: int,
    lines: int,
    right: int,
    width: int,
    depth: int,
    ahead: int,
    apart: int,
    half: int,
) -> None:
    """Multiply the lines by right[depth, width], and meanwhile fetch half of each stream that `tile` describes."""
    stride = padded(width)
    size = element_bytes(format)
    bytes_each_tile = ceil_divide(half // 2, ceil_divide(lines, TILE_LINES))
    for line in range(0, lines, TILE_LINES):
        count = lines - line
        source = left + 4 * line * left_stride
        factors = shrinks + 4 * line if shrinks else 0
        lane = 0
        while lane < width:
            vectors = 4 if count <= 2 else TILE_VECTORS
            vectors = vectors if width - lane >= vectors * LANES else 1
            pace = ceil_divide(bytes_each_tile * vectors * LANES, width * depth)
            target = out + 4 * (line * stride + lane)
            operands = (target, stride, factors, source, left_stride, count, right + size * lane, width, width - lane)
            if vectors == 1:
                one_vector(format, *operands, depth, ahead, apart, half, pace)
            elif count <= 2:
                two_lines(format, *operands, depth, ahead, apart, half, pace)
            elif count == 3:
                three_lines(format, *operands, depth, ahead, apart, half, pace)
            elif count == 4:
                four_lines(format, *operands, depth, ahead, apart, half, pace)
            else:
                six_lines(format, *operands, depth, ahead, apart, half, pace)
            ahead += pace * depth
            lane += vectors * LANES


@primitive(VOID, INT, INT, INT, VECTOR)
def hide_unseen(builder: Builder, scores: Value, start: Value, end: Value, value: Value) -> None:
    """Put the value in place of a line's scores before `start`, and from `end` on."""
    for key in map(I64, range(0, PAGE_TOKENS, LANES)):
        is_early = emit_first_lanes(builder, builder.sub(start, key))
        is_seen = builder.and_(builder.not_(is_early), emit_first_lanes(builder, builder.sub(end, key)))
        emit_put(builder, scores, key, builder.select(is_seen, emit_get(builder, scores, key), value))


@primitive(VOID, INT, VECTOR)
def weigh_four(builder: Builder, scores: Value, peak: Value) -> None:
    """Turn four vectors of scores into weights."""
    keys = [I64(vector * LANES) for vector in range(4)]
    weights = emit_powers_of_two(builder, [builder.fsub(emit_get(builder, scores, key), peak) for key in keys])
    for key, weight in zip(keys, weights, strict=True):
        emit_put(builder, scores, key, weight)


@compiled
def update_softmax(scratch: int, first: int, end: int, group: int, own_key: int, window: int) -> None:
    """Turn some tokens' scores into weights, and note how much all that they have summed so far must shrink.

    Token `n` sees the `window` keys of the page that end with key `own_key + n`.
    """
    for token in range(first, end):
        seen_end = own_key + token + 1
        is_cut = seen_end < PAGE_TOKENS or seen_end > window
        for line in range(token * group, (token + 1) * group):
            scores = scratch + SCORES_AT + 4 * line * PAGE_TOKENS
            if is_cut:
                hide_unseen(scores, seen_end - window, seen_end, splat(-math.inf))
            earlier_peak = read(scratch + PEAKS_AT, line)
            peaks = splat(earlier_peak)
            for key in range(0, PAGE_TOKENS, LANES):
                peaks = larger(get(scores, key), peaks)
            peak = largest(peaks)
            write(scratch + PEAKS_AT, line, peak)
            write(scratch + SHRINKS_AT, line, earlier_peak - peak)
    for line in range(first * group, end * group, LANES):
        put(scratch + SHRINKS_AT, line, power_of_two(get(scratch + SHRINKS_AT, line)))
    for token in range(first, end):
        seen_end = own_key + token + 1
        is_cut = seen_end < PAGE_TOKENS or seen_end > window
        for line in range(token * group, (token + 1) * group):
            scores = scratch + SCORES_AT + 4 * line * PAGE_TOKENS
            for key in range(0, PAGE_TOKENS, 4 * LANES):
                weigh_four(scores + 4 * key, splat(read(scratch + PEAKS_AT, line)))
            if is_cut:  # the least weight is tiny, and these must be exactly nothing
                hide_unseen(scores, seen_end - window, seen_end, splat(0.0))
            weights = get(scores, 0)
            for key in range(LANES, PAGE_TOKENS, LANES):
                weights = weights + get(scores, key)
            shrink = splat(read(scratch + SHRINKS_AT, line))
            put(scratch + TOTALS_AT, line * LANES, fma(get(scratch + TOTALS_AT, line * LANES), shrink, weights))


@compiled
def attend_pages(a: PagedAttention, row: Row, key_head: int, position: int, tokens: int, scratch: int) -> None:
    """Sum the weighted values for the tokens from `position` on, whose queries are in the scratch."""
    width = a.head_width
    stride = padded(width)
    head_bytes = element_bytes(a.format) * PAGE_TOKENS * width
    half = head_bytes // 2
    apart = a.values - a.keys
    mixed = scratch + QUERIES_AT + 4 * tokens * a.group * stride
    start = max(position - a.window + 1, 0)
    end = position + tokens
    for first_key in range(start - start % PAGE_TOKENS, end, PAGE_TOKENS):
        offset = (page_of(row, first_key) * a.key_heads + key_head) * head_bytes
        if first_key + PAGE_TOKENS < end:
            next_offset = (page_of(row, first_key + PAGE_TOKENS) * a.key_heads + key_head) * head_bytes
        else:  # the next item is likely to start here
            next_offset = (page_of(row, start) * a.key_heads + key_head + 1) * head_bytes
        first_token = max(first_key - position, 0)
        end_token = min(first_key + PAGE_TOKENS + a.window - 1 - position, tokens)
        line = first_token * a.group
        lines = (end_token - first_token) * a.group
        scores = scratch + SCORES_AT + 4 * line * PAGE_TOKENS
        queries = scratch + QUERIES_AT + 4 * line * stride
        keys = a.keys + offset
        ahead = a.keys + next_offset
        multiply(a.format, scores, 0, queries, stride, lines, keys, PAGE_TOKENS, width, ahead, apart, half)
        update_softmax(scratch, first_token, end_token, a.group, position - first_key, a.window)
        multiply(
            a.format,
            mixed + 4 * line * stride,
            scratch + SHRINKS_AT + 4 * line,
            scores,
            PAGE_TOKENS,
            lines,
            keys + apart,
            width,
            min(end - first_key, PAGE_TOKENS),  # later places may hold anything
            ahead + half // 2,
            apart,
            half,
        )


@inlined
def line_at(a: PagedAttention, token: int, key_head: int, line: int) -> int:
    """Give the index of a line in the queries or the output. Lines count from this token's first."""
    return (((token + line // a.group) * a.key_heads + key_head) * a.group + line % a.group) * a.head_width


@compiled
def start_softmax(a: PagedAttention, key_head: int, lines: int, scratch: int) -> None:
    """Start each line's running softmax: empty, or with its head's sink as a first score that has no value."""
    if not a.sinks:
        fill(scratch + TOTALS_AT, lines * LANES, splat(0.0))
        fill(scratch + PEAKS_AT, lines, splat(-math.inf))
        return
    for line in range(lines):
        write(scratch + PEAKS_AT, line, read(a.sinks, key_head * a.group + line % a.group) / LN_2)
        weight = splat(1 / LANES)
        for lane in range(0, a.head_width, LANES):  # an infinite query must give NaN, and not vanish into the sink
            weight = fma(get(scratch + QUERIES_AT, line * padded(a.head_width) + lane), splat(0.0), weight)
        put(scratch + TOTALS_AT, line * LANES, weight)


def attend(start: int, end: int, a: PagedAttention, scratch: int) -> None:
    """Attend for items that are each a block of one row's tokens, for one key head. A short row leaves some empty."""
    width = a.head_width
    stride = padded(width)
    scale = splat(1 / (LN_2 * math.sqrt(width)))  # so that a weight is 2 to the power of a score
    for item in range(start, end):
        key_head = item % a.key_heads
        block = a.blocks - 1 - item // a.key_heads % a.blocks  # the last has most to do, and so starts first
        row = read_row(a.rows, a.columns, item // a.key_heads // a.blocks)
        skipped = block * a.block_tokens
        tokens = min(row.tokens - skipped, a.block_tokens)
        if tokens <= 0:
            continue
        token = row.first_token + skipped
        lines = tokens * a.group
        mixed = scratch + QUERIES_AT + 4 * lines * stride
        for line in range(lines):
            source = line_at(a, token, key_head, line)
            for lane in range(0, width, LANES):
                put(scratch + QUERIES_AT, line * stride + lane, load(a.q, source + lane, width - lane) * scale)
        fill(mixed, lines * stride, splat(0.0))
        start_softmax(a, key_head, lines, scratch)
        attend_pages(a, row, key_head, row.start + skipped, tokens, scratch)
        for line in range(lines):
            target = line_at(a, token, key_head, line)
            weight = splat(total(get(scratch + TOTALS_AT, line * LANES)))
            for lane in range(0, width, LANES):
                store(a.out, target + lane, width - lane, get(mixed, line * stride + lane) / weight)


def update_cache(start: int, end: int, a: UpdateCache, scratch: int) -> None:
    """Append the tokens of items that are each one head of one row."""
    width = a.head_width
    size = element_bytes(a.format)
    for item in range(start, end):
        head = item % a.heads
        row = read_row(a.rows, a.columns, item // a.heads)
        source = (row.first_token * a.heads + head) * width
        for position in range(row.start, row.start + row.tokens):
            page = a.cache + size * (page_of(row, position) * a.heads + head) * PAGE_TOKENS * width
            place = position % PAGE_TOKENS
            if a.is_turned:
                if position == row.start or place % LANES == 0:  # the others lie in the same lines of memory
                    for channel in range(width):
                        prefetch(page + size * (channel * PAGE_TOKENS + place))
                for channel in range(width):
                    write_as(a.format, page, channel * PAGE_TOKENS + place, read(a.new, source + channel))
            else:
                for lane in range(0, width, LANES):
                    store_as(
                        a.format, page, place * width + lane, width - lane, load(a.new, source + lane, width - lane)
                    )
            source += a.heads * width
