"""Attention for many queries and narrow heads: unmasked, or causal over a cache.

Queries lie along the vector lanes, so the running softmax needs no sum across lanes and a 40-wide head wastes none.
"""

import math

from jiuzhang_cli.backends.cpu.heavy_encoding import PANEL, QUERY_BLOCK, WIDEST_HEAD
from jiuzhang_cli.backends.cpu.kernels.panels import float32_panel, panel_product
from jiuzhang_cli.backends.cpu.kernels.scalars import arguments, read, word, write
from jiuzhang_cli.backends.cpu.kernels.vectors import LANES, exp, fma, get, kernel, larger, load, put, splat, store

KEY_BLOCK = 96
# One thread's scratch, in floats. Each panel of queries has: itself, its output, and its softmax's peaks and totals.
PANEL_FLOATS = (2 * WIDEST_HEAD + 2) * PANEL
MIXED_AT, PEAKS_AT, TOTALS_AT = WIDEST_HEAD * PANEL, 2 * WIDEST_HEAD * PANEL, (2 * WIDEST_HEAD + 1) * PANEL
KEYS_AT = QUERY_BLOCK // PANEL * PANEL_FLOATS
VALUES_AT, SCORES_AT = KEYS_AT + KEY_BLOCK * WIDEST_HEAD, KEYS_AT + 2 * KEY_BLOCK * WIDEST_HEAD

score = panel_product(row_stride=WIDEST_HEAD, step=1, adds=False)
mix = panel_product(row_stride=1, step=WIDEST_HEAD, adds=True)


@kernel
def soften_panel(panel: int, scores: int, keys: int, head_width: int) -> None:
    """Turn the scores into weights, and shrink what earlier keys gave to match."""
    for lane in range(0, PANEL, LANES):
        earlier = peak = other_peak = get(panel, PEAKS_AT + lane)
        for key in range(0, keys, 2):
            peak = larger(get(scores, key * PANEL + lane), peak)
            other_peak = larger(get(scores, min(key + 1, keys - 1) * PANEL + lane), other_peak)
        peak, weights = larger(peak, other_peak), splat(0.0)
        for index in range(lane, keys * PANEL, PANEL):
            weight = exp(get(scores, index) - peak)
            put(scores, index, weight)
            weights = weights + weight
        shrink = exp(earlier - peak)
        put(panel, PEAKS_AT + lane, peak)
        put(panel, TOTALS_AT + lane, fma(get(panel, TOTALS_AT + lane), shrink, weights))
        for index in range(MIXED_AT + lane, MIXED_AT + head_width * PANEL, PANEL):
            put(panel, index, get(panel, index) * shrink)


@kernel
def wide_attention(start: int, end: int, at: int, scratch: int) -> None:
    """An item is a block of one head's queries. With `rows` of slots and lengths, `k` and `v` are caches."""
    out, q, k, v = arguments(at)[:4]
    queries, keys, heads, head_width = arguments(at)[4:8]
    width, blocks, scale = heads * head_width, -(-queries // QUERY_BLOCK), splat(1 / math.sqrt(head_width))
    rows, group, positions = word(at, 8), word(at, 9), keys
    for item in range(start, end):
        first, head, row = item % blocks * QUERY_BLOCK, item // blocks % heads, item // blocks // heads
        count, corner = min(QUERY_BLOCK, queries - first), (row * queries + first) * width + head * head_width
        # The block's first query sees `reach` keys, and each later one sees one more if there are more.
        first_source, key_stride, reach = row * keys * width + head * head_width, width, keys
        if rows:
            first_source = (word(rows, 2 * row) * heads + head) // group * positions * head_width
            key_stride, reach = head_width, word(rows, 2 * row + 1) - queries + first + 1
            keys = reach + count - 1
        for query in range(0, count, PANEL):
            panel = scratch + 4 * (query // PANEL * PANEL_FLOATS)
            float32_panel(panel, q, corner + query * width, width, min(PANEL, count - query), head_width)
            for index in range(0, (head_width + 3) // 4 * 4 * PANEL, LANES):
                put(panel, MIXED_AT + index, splat(0.0))
            for lane in range(0, PANEL, LANES):
                put(panel, PEAKS_AT + lane, splat(-math.inf))
                put(panel, TOTALS_AT + lane, splat(0.0))
        for first_key in range(0, keys, KEY_BLOCK):
            some_keys = min(KEY_BLOCK, keys - first_key)
            for key in range(some_keys):
                source = first_source + (first_key + key) * key_stride
                for lane in range(0, head_width, LANES):
                    put(scratch, KEYS_AT + key * WIDEST_HEAD + lane, load(k, source + lane, head_width - lane) * scale)
                    put(scratch, VALUES_AT + key * WIDEST_HEAD + lane, load(v, source + lane, head_width - lane))
            for query in range(0, count, PANEL):
                panel, scores = scratch + 4 * (query // PANEL * PANEL_FLOATS), scratch + 4 * SCORES_AT
                seen_by_all = reach + query - first_key
                seen = min(some_keys, seen_by_all + PANEL - 1)
                if seen > 0:
                    score(scores, scratch + 4 * KEYS_AT, panel, seen, head_width)
                    for key in range(max(seen_by_all, 0), seen):
                        for lane in range(0, PANEL, LANES):
                            store(scores, key * PANEL + lane, key - seen_by_all + 1 - lane, splat(-math.inf))
                    soften_panel(panel, scores, seen, head_width)
                    mix(panel + 4 * MIXED_AT, scratch + 4 * VALUES_AT, scores, head_width, seen)
        for query in range(count):
            column = scratch + 4 * (query // PANEL * PANEL_FLOATS + query % PANEL)
            share = 1 / read(column, TOTALS_AT)
            for channel in range(head_width):
                write(out, corner + query * width + channel, read(column, MIXED_AT + channel * PANEL) * share)
