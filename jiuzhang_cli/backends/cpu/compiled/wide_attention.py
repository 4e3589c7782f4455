"""Attention with no cache, in which many queries see every key, or those of their own text in a pack.

Queries lie along the vector lanes, so the running softmax needs no sum across lanes and a 40-wide head wastes none.
"""

import math
from functools import reduce

import numpy as np

from jiuzhang_cli.backends.cpu.compiled.activations import LN_2, emit_powers_of_two, power_of_two
from jiuzhang_cli.backends.cpu.compiled.arguments import Attention, Format, PackedAttention
from jiuzhang_cli.backends.cpu.compiled.language import (
    I64,
    INT,
    Builder,
    Value,
    as_float32,
    ceil_divide,
    compiled,
    inlined,
    primitive,
)
from jiuzhang_cli.backends.cpu.compiled.panels import clear_sums, panel_product, transpose_panel
from jiuzhang_cli.backends.cpu.compiled.scalars import read, read_int
from jiuzhang_cli.backends.cpu.compiled.sizes import (
    HEAD_PART,
    PANEL,
    QUERY_PANELS_BYTES,
    SKEW,
    WIDEST_HEAD,
    query_panel_bytes,
)
from jiuzhang_cli.backends.cpu.compiled.vectors import (
    LANES,
    VECTOR,
    element_bytes,
    emit_get,
    emit_put,
    fill,
    fma,
    get,
    larger,
    load_stored,
    prefetch,
    put,
    splat,
    store,
)

AnyAttention = Attention | PackedAttention

KEY_BLOCK = 96
KEY_STRIDE = HEAD_PART + SKEW
# A block of keys or values lies as [part of the head, key, channel].
PART_BYTES = 4 * KEY_BLOCK * KEY_STRIDE
LOWEST_PEAK = -3e38

# Each panel of queries has, in floats: its softmax's peaks and totals, itself [channel, query], and its output.
PEAKS_AT = 0
TOTALS_AT = PEAKS_AT + PANEL
QUERIES_AT = TOTALS_AT + PANEL
# A thread's scratch has, in bytes: the panels, a block of keys, their values, and one panel's scores [key, query].
KEYS_AT = QUERY_PANELS_BYTES
VALUES_AT = KEYS_AT + WIDEST_HEAD // HEAD_PART * PART_BYTES
SCORES_AT = VALUES_AT + WIDEST_HEAD // HEAD_PART * PART_BYTES

score = panel_product(row_stride=KEY_STRIDE, step=1, adds=False)
score_more = panel_product(row_stride=KEY_STRIDE, step=1, adds=True)
mix = panel_product(row_stride=1, step=KEY_STRIDE, adds=True)


panel_bytes = inlined(query_panel_bytes)


@inlined
def mixed_at(head_width: int) -> int:
    """Return where a panel's output starts. It and the queries take half each of what follows the totals."""
    return (QUERIES_AT + panel_bytes(head_width) // 4) // 2


@inlined
def panel_at(scratch: int, query: int, head_width: int) -> int:
    return scratch + query // PANEL * panel_bytes(head_width)


@primitive(VECTOR, INT, INT, VECTOR)
def weigh_four(builder: Builder, scores: Value, index: Value, peak: Value) -> Value:
    """Turn four keys' scores into weights, and return their sum."""
    indexes = [builder.add(index, I64(key * PANEL)) for key in range(4)]
    weights = emit_powers_of_two(builder, [builder.fsub(emit_get(builder, scores, at), peak) for at in indexes])
    for at, weight in zip(indexes, weights, strict=True):
        emit_put(builder, scores, at, weight)
    return reduce(builder.fadd, weights)


@compiled
def update_softmax(panel: int, scores: int, keys: int, head_width: int) -> None:
    """Turn the scores into weights, and shrink what earlier keys gave to match. Keys go in fours."""
    fill(scores + 4 * keys * PANEL, -keys % 4 * PANEL, splat(-math.inf))
    for lane in range(0, PANEL, LANES):
        earlier_peak = get(panel, PEAKS_AT + lane)
        peak = earlier_peak
        for index in range(lane, keys * PANEL, 4 * PANEL):
            first_pair = larger(get(scores, index), get(scores, index + PANEL))
            second_pair = larger(get(scores, index + 2 * PANEL), get(scores, index + 3 * PANEL))
            peak = larger(larger(first_pair, second_pair), peak)
        weights = splat(0.0)
        for index in range(lane, keys * PANEL, 4 * PANEL):
            weights = weights + weigh_four(scores, index, peak)
        shrink = power_of_two(earlier_peak - peak)
        put(panel, PEAKS_AT + lane, peak)
        put(panel, TOTALS_AT + lane, fma(get(panel, TOTALS_AT + lane), shrink, weights))
        for index in range(mixed_at(head_width) + lane, mixed_at(head_width) + head_width * PANEL, PANEL):
            put(panel, index, get(panel, index) * shrink)


@compiled
def attend_panel(panel: int, scratch: int, keys: int, head_width: int, reach: int) -> None:
    """Add the block of keys that is in the scratch. The first query sees up to key `reach`, and each next one more."""
    scores = scratch + SCORES_AT
    queries = panel + 4 * QUERIES_AT
    score(scores, scratch + KEYS_AT, queries, keys, min(head_width, HEAD_PART))
    if head_width > HEAD_PART:
        later_channels = queries + 4 * HEAD_PART * PANEL
        score_more(scores, scratch + KEYS_AT + PART_BYTES, later_channels, keys, head_width - HEAD_PART)
    for key in range(max(reach + 1, 0), keys):
        fill(scores + 4 * key * PANEL, key - reach, splat(-math.inf))
    update_softmax(panel, scores, keys, head_width)
    for channel in range(0, head_width, HEAD_PART):
        mixed = panel + 4 * (mixed_at(head_width) + channel * PANEL)
        values = scratch + VALUES_AT + channel // HEAD_PART * PART_BYTES
        mix(mixed, values, scores, min(head_width - channel, HEAD_PART), keys)


@compiled
def copy_keys(format: Format, a: AnyAttention, scratch: int, history: int, first: int, count: int, stride: int) -> None:
    """Bring a block of keys, scaled, and their values into the scratch."""
    scale = splat(1 / (LN_2 * math.sqrt(a.head_width)))  # so that a weight is 2 to the power of a score
    for key in range(count):
        start = history + (first + key) * stride
        for lane in range(0, a.head_width, LANES):
            source = start + lane
            target = (lane // HEAD_PART * KEY_BLOCK + key) * KEY_STRIDE + lane % HEAD_PART
            put(scratch + KEYS_AT, target, load_stored(format, a.keys, source, a.head_width - lane) * scale)
            put(scratch + VALUES_AT, target, load_stored(format, a.values, source, a.head_width - lane))


@inlined
def fetch_keys(a: AnyAttention, history: int, first: int, end: int, stride: int) -> None:
    """Start to fetch the keys and values that will be copied next."""
    size = element_bytes(a.format)
    for key in range(first, end):
        start = size * (history + key * stride)
        for offset in range(start, start + size * a.head_width + 63, 64):
            prefetch(a.keys + offset)
            prefetch(a.values + offset)


@compiled
def write_panel(a: AnyAttention, panel: int, scratch: int, corner: int, queries: int) -> None:
    """Write a finished panel, from float `corner` of the output on. The room for scores holds it turned."""
    turned = scratch + SCORES_AT
    for channel in range(0, a.head_width, PANEL):
        channels = min(PANEL, a.head_width - channel)
        transpose_panel(as_float32(), turned, panel, mixed_at(a.head_width) + channel * PANEL, PANEL, channels, PANEL)
        for query in range(queries):
            share = splat(np.float32(1) / read(panel, TOTALS_AT + query))
            target = corner + query * a.heads * a.head_width + channel
            for lane in range(0, channels, LANES):
                store(a.out, target + lane, channels - lane, get(turned, query * PANEL + lane) * share)


@compiled
def attend_block(
    a: AnyAttention, scratch: int, corner: int, queries: int, history: int, positions: int, key_width: int, reach: int
) -> None:
    """Attend for one head of some queries, which start at float `corner`, as their keys do at `history`.

    The first query sees the keys up to number `reach`, and each next query one more.
    """
    width = a.heads * a.head_width
    for query in range(0, queries, PANEL):
        panel = panel_at(scratch, query, a.head_width)
        count = min(PANEL, queries - query)
        first = corner + query * width
        transpose_panel(as_float32(), panel + 4 * QUERIES_AT, a.q, first, width, count, a.head_width)
        clear_sums(panel + 4 * mixed_at(a.head_width), a.head_width)
        fill(panel + 4 * PEAKS_AT, PANEL, splat(LOWEST_PEAK))
        fill(panel + 4 * TOTALS_AT, PANEL, splat(0.0))

    fetched_each_panel = ceil_divide(KEY_BLOCK, ceil_divide(queries, PANEL))
    for first_key in range(0, positions, KEY_BLOCK):
        keys = min(KEY_BLOCK, positions - first_key)
        copy_keys(a.format, a, scratch, history, first_key, keys, key_width)
        for query in range(0, queries, PANEL):
            fetched = first_key + KEY_BLOCK + query // PANEL * fetched_each_panel
            fetch_keys(a, history, fetched, min(fetched + fetched_each_panel, positions), key_width)
            own_reach = reach + query - first_key
            if own_reach + PANEL > 0:
                panel = panel_at(scratch, query, a.head_width)
                attend_panel(panel, scratch, min(keys, own_reach + PANEL), a.head_width, own_reach)

    for query in range(0, queries, PANEL):
        panel = panel_at(scratch, query, a.head_width)
        write_panel(a, panel, scratch, corner + query * width, min(PANEL, queries - query))


def attend(start: int, end: int, a: Attention, scratch: int) -> None:
    """Attend to all the keys. An item is a block of one head's queries."""
    width = a.heads * a.head_width
    blocks = ceil_divide(a.queries, a.query_block)
    for item in range(start, end):
        first_query = item % blocks * a.query_block
        head = item // blocks % a.heads
        row = item // blocks // a.heads
        queries = min(a.query_block, a.queries - first_query)
        corner = (row * a.queries + first_query) * width + head * a.head_width
        history = row * a.positions * width + head * a.head_width
        attend_block(a, scratch, corner, queries, history, a.positions, width, a.positions)


@inlined
def text_around(a: PackedAttention, token: int) -> tuple[int, int]:
    """Find where the token's text starts and ends."""
    start = token
    while start > 0 and read_int(a.positions, start) != 0:
        start -= 1
    end = token + 1
    while end < a.tokens and read_int(a.positions, end) != 0:
        end += 1
    return start, end


def attend_packed(start: int, end: int, a: PackedAttention, scratch: int) -> None:
    """Attend within each text. An item is one head of the blocks of queries that begin among some tokens.

    A block lies within one text.
    """
    width = a.heads * a.head_width
    key_width = width // a.group
    for item in range(start, end):
        head = item % a.heads
        token = item // a.heads * a.item_tokens
        last = min(token + a.item_tokens, a.tokens)
        while token < last:
            text_start, text_end = text_around(a, token)
            history = text_start * key_width + head // a.group * a.head_width
            for first in range(token + (text_start - token) % a.query_block, min(last, text_end), a.query_block):
                queries = min(a.query_block, text_end - first)
                keys = (first + queries if a.causal else text_end) - text_start
                reach = first - text_start if a.causal else keys
                attend_block(a, scratch, first * width + head * a.head_width, queries, history, keys, key_width, reach)
            token = text_end
