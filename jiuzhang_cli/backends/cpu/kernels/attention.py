"""Attention over a cache, for a few new tokens. Query heads that share a key head read it together, once."""

import math

from jiuzhang_cli.backends.cpu.encoding import HEAD_BLOCK, OUTPUT_BLOCK
from jiuzhang_cli.backends.cpu.kernels.dots import float32_dots
from jiuzhang_cli.backends.cpu.kernels.scalars import arguments, read, stack_floats, word, write
from jiuzhang_cli.backends.cpu.kernels.vectors import (
    LANES,
    exp,
    fma,
    kernel,
    largest,
    load,
    prefetch,
    splat,
    store,
    total,
)

# Keys are taken this many at a time with a running softmax, so no buffer grows with the context.
KEY_BLOCK = 4 * OUTPUT_BLOCK
TILE = HEAD_BLOCK * OUTPUT_BLOCK
block_of_scores = stack_floats(HEAD_BLOCK * KEY_BLOCK)
one_per_head = stack_floats(HEAD_BLOCK)


@kernel
def score_index(head: int, key: int) -> int:
    return key // OUTPUT_BLOCK * TILE + head * OUTPUT_BLOCK + key % OUTPUT_BLOCK


@kernel
def soften(scores: int, head: int, count: int, scale: float, peaks: int, sums: int) -> float:
    """Turn one head's scores into weights, and give the factor by which all earlier weights must shrink."""
    for key in range(count, -(-count // LANES) * LANES):
        write(scores, score_index(head, key), -math.inf)
    earlier = peak = read(peaks, head)
    for key in range(0, count, LANES):
        peak = max(peak, largest(load(scores, score_index(head, key), LANES)))
    weights = splat(0.0)
    for key in range(0, count, LANES):
        weight = exp((load(scores, score_index(head, key), LANES) - splat(peak)) * splat(scale))
        store(scores, score_index(head, key), LANES, weight)
        weights = weights + weight
    shrink: float = largest(exp(splat((earlier - peak) * scale)))
    write(peaks, head, peak)
    write(sums, head, read(sums, head) * shrink + total(weights))
    return shrink


@kernel
def mix_values(out: int, scores: int, shrinks: int, values: int, heads: int, count: int, width: int) -> None:
    for lane in range(0, width, LANES):
        a = b = c = d = splat(0.0)
        for key in range(count):
            value, at = load(values, key * width + lane, width - lane), score_index(0, key)
            a = fma(splat(read(scores, at)), value, a)
            b = fma(splat(read(scores, at + OUTPUT_BLOCK)), value, b)
            c = fma(splat(read(scores, at + 2 * OUTPUT_BLOCK)), value, c)
            d = fma(splat(read(scores, at + 3 * OUTPUT_BLOCK)), value, d)
            prefetch(values + 4 * (KEY_BLOCK * (width + lane) + key * LANES))
        for head in range(heads):
            mixed = a if head == 0 else b if head == 1 else c if head == 2 else d
            earlier = load(out, head * width + lane, width - lane)
            store(out, head * width + lane, width - lane, fma(earlier, splat(read(shrinks, head)), mixed))


@kernel
def attend(out: int, q: int, keys: int, values: int, heads: int, length: int, width: int) -> None:
    scores, peaks, sums, shrinks = block_of_scores(), one_per_head(), one_per_head(), one_per_head()
    for index in range(0, HEAD_BLOCK * KEY_BLOCK, LANES):
        store(scores, index, LANES, splat(0.0))
    for index in range(0, heads * width, LANES):
        store(out, index, heads * width - index, splat(0.0))
    store(peaks, 0, HEAD_BLOCK, splat(-math.inf))
    store(sums, 0, HEAD_BLOCK, splat(0.0))
    for first in range(0, length, KEY_BLOCK):
        count = min(KEY_BLOCK, length - first)
        for key in range(0, count, OUTPUT_BLOCK):
            some_keys = keys + 4 * (first + key) * width
            float32_dots(scores + 4 * score_index(0, key), q, heads, some_keys, min(OUTPUT_BLOCK, count - key), width)
        for head in range(heads):
            write(shrinks, head, soften(scores, head, count, 1 / math.sqrt(width), peaks, sums))
        mix_values(out, scores, shrinks, values + 4 * first * width, heads, count, width)
    for head in range(heads):
        for index in range(head * width, (head + 1) * width, LANES):
            left = (head + 1) * width - index
            store(out, index, left, load(out, index, left) / splat(read(sums, head)))


@kernel
def cached_attention(start: int, end: int, at: int) -> None:
    out, q, keys, values, rows = arguments(at)[:5]
    tokens, key_heads, group, positions, width = arguments(at)[5:10]
    blocks = -(-group // HEAD_BLOCK)
    for item in range(start, end):
        first_head, key_head, token = (
            item % blocks * HEAD_BLOCK,
            item // blocks % key_heads,
            item // blocks // key_heads,
        )
        slot, length = word(rows, token // tokens * 2), word(rows, token // tokens * 2 + 1)
        query = 4 * ((token * key_heads + key_head) * group + first_head) * width
        history = 4 * (slot * key_heads + key_head) * positions * width
        heads, seen = min(HEAD_BLOCK, group - first_head), length - tokens + token % tokens + 1
        skipped = max(0, seen - word(at, 10))  # by a sliding window
        history += 4 * skipped * width
        attend(out + query, q + query, keys + history, values + history, heads, seen - skipped, width)
