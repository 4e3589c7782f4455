"""A Gated DeltaNet's steps. Tokens are taken one by one, so no bit depends on how a prompt is cut into runs."""

import math

from jiuzhang_cli.backends.cpu.compiled.activations import exp, silu, times_sigmoid
from jiuzhang_cli.backends.cpu.compiled.arguments import DeltaRule, LogDecay, ShortConvolution
from jiuzhang_cli.backends.cpu.compiled.language import compiled, inlined
from jiuzhang_cli.backends.cpu.compiled.scalars import read, write
from jiuzhang_cli.backends.cpu.compiled.tables import Row, read_row, state_after
from jiuzhang_cli.backends.cpu.compiled.vectors import (
    LANES,
    copy_floats,
    fma,
    get,
    load,
    load_stored,
    prefetch,
    put,
    splat,
    store,
    total,
)
from jiuzhang_cli.machines.recurrence import LENGTH_EPS

# A value channel's column of the state owes nothing to the others. This many are followed through the tokens together.
STRIP = 2 * LANES
# So many rows of a head's state stay in the first cache while they are updated.
UPDATED_ROWS = 32
# Past this, softplus is its argument to float32's precision.
SOFTPLUS_LIMIT = 20
# A head's channels lie a page or more apart from token to token, so the processor does not fetch them ahead itself.
TOKENS_AHEAD = 2
CACHE_LINE = 64


@inlined
def token_at(a: ShortConvolution, row: Row, token: int) -> int:
    """Give the address of a token's channels. One before the row's first is among the recent ones in its state."""
    if token >= 0:
        return a.x + 4 * (row.first_token + token) * a.channels
    return a.recent + 4 * ((state_after(row, -1) + 1) * a.kept + token) * a.channels


def short_convolution(start: int, end: int, a: ShortConvolution, scratch: int) -> None:
    """Convolve items that are each a token."""
    number = 0
    row = read_row(a.rows, a.columns, number)
    for item in range(start, end):
        while item >= row.first_token + row.tokens:
            number += 1
            row = read_row(a.rows, a.columns, number)
        first_token = item - row.first_token - a.kept
        for lane in range(0, a.channels, LANES):
            left = a.channels - lane
            sums = splat(0.0)
            for tap in range(a.kept + 1):
                weights = load_stored(a.format, a.taps, tap * a.channels + lane, left)
                sums = fma(load(token_at(a, row, first_token + tap), lane, left), weights, sums)
            store(a.out, item * a.channels + lane, left, silu(sums))


def keep_recent(start: int, end: int, a: ShortConvolution, scratch: int) -> None:
    """Keep the last few tokens' inputs, which the next convolution reads. An item is a row."""
    for number in range(start, end):
        row = read_row(a.rows, a.columns, number)
        for token in range(row.tokens):
            page = state_after(row, token)
            if token + 1 == row.tokens or page != state_after(row, token + 1):
                for place in range(a.kept):
                    target = a.recent + 4 * (page * a.kept + place) * a.channels
                    copy_floats(target, token_at(a, row, token + 1 - a.kept + place), a.channels)


def log_decay(start: int, end: int, a: LogDecay, scratch: int) -> None:
    for token in range(start, end):
        for head in range(a.heads):
            x = read(a.x, token * a.heads + head) + read(a.bias, head)
            softplus = x if x > SOFTPLUS_LIMIT else math.log1p(math.exp(x))
            write(a.out, token * a.heads + head, -math.exp(read(a.log_rates, head)) * softplus)


@inlined
def state_at(a: DeltaRule, page: int, head: int) -> int:
    return a.state + 4 * (page * a.heads + head) * a.key_width * a.value_width


@inlined
def key_of(a: DeltaRule, token: int, head: int) -> int:
    """Return the address of a head's key at a token. Tokens are counted through all the rows."""
    key_head = head % a.key_heads if a.is_tiled else head * a.key_heads // a.heads
    return a.qkv + 4 * (token * a.channels + (a.key_heads + key_head) * a.key_width)


@inlined
def prefetch_floats(address: int, count: int) -> None:
    for offset in range(0, 4 * count, CACHE_LINE):
        prefetch(address + offset)


@inlined
def dot(first: int, second: int, width: int) -> float:
    sums = splat(0.0)
    for lane in range(0, width, LANES):
        sums = fma(load(first, lane, width - lane), load(second, lane, width - lane), sums)
    product: float = total(sums)
    return product


@compiled
def follow_strip(a: DeltaRule, row: Row, head: int, column: int, strip: int) -> None:
    """Take `strip`, a copy of some columns of a head's state, through the row's tokens, and write their results.

    One pass over the strip applies the token before, and multiplies by this token's key and query. Each name that ends
    in 0 or 1 is one of the strip's two vectors.
    """
    left = a.value_width - column
    value_channels = a.heads * a.value_width
    channel = head * a.value_width + column
    to_query = -4 * a.key_heads * a.key_width
    ahead = 4 * TOKENS_AHEAD * a.channels
    decay = splat(1.0)
    correction0 = correction1 = splat(0.0)
    key_before = key_of(a, row.first_token, head)
    for token in range(row.first_token, row.first_token + row.tokens):
        key = key_of(a, token, head)
        query = key + to_query
        value = a.qkv + 4 * ((token + 1) * a.channels - value_channels + channel)
        prefetch_floats(key + ahead, a.key_width)
        prefetch_floats(query + ahead, a.key_width)
        prefetch_floats(value + ahead, STRIP)
        key_scale = splat(1 / math.sqrt(dot(key, key, a.key_width) + LENGTH_EPS))
        query_scale = splat(1 / math.sqrt((dot(query, query, a.key_width) + LENGTH_EPS) * a.key_width))
        overlap = splat(dot(key, query, a.key_width))
        strength = times_sigmoid(key_scale, splat(read(a.strengths, token * a.heads + head)))

        recalled0 = recalled1 = answer0 = answer1 = splat(0.0)
        for index in range(a.key_width):
            before = splat(read(key_before, index))
            state0 = fma(before, correction0, decay * get(strip, index * STRIP))
            state1 = fma(before, correction1, decay * get(strip, index * STRIP + LANES))
            put(strip, index * STRIP, state0)
            put(strip, index * STRIP + LANES, state1)
            key_part = splat(read(key, index))
            recalled0 = fma(key_part, state0, recalled0)
            recalled1 = fma(key_part, state1, recalled1)
            query_part = splat(read(query, index))
            answer0 = fma(query_part, state0, answer0)
            answer1 = fma(query_part, state1, answer1)

        key_before = key
        decay = exp(splat(read(a.log_decays, token * a.heads + head)))
        correction0 = strength * (load(value, 0, left) - decay * key_scale * recalled0)
        correction1 = strength * (load(value, LANES, left - LANES) - decay * key_scale * recalled1)
        out = a.results + 4 * (2 * token * value_channels + channel)
        store(out, 0, left, query_scale * fma(overlap, correction0, decay * answer0))
        store(out, LANES, left - LANES, query_scale * fma(overlap, correction1, decay * answer1))
        store(out, value_channels, left, correction0)
        store(out, value_channels + LANES, left - LANES, correction1)


def delta_rule(start: int, end: int, a: DeltaRule, scratch: int) -> None:
    """Write each token's outputs and corrections. An item is one head of one row."""
    for item in range(start, end):
        row = read_row(a.rows, a.columns, item // a.heads)
        head = item % a.heads
        state = state_at(a, state_after(row, -1), head)
        prefetch_floats(state, a.key_width * a.value_width)
        for column in range(0, a.value_width, STRIP):
            for index in range(a.key_width):
                for lane in range(0, STRIP, LANES):
                    values = load(state, index * a.value_width + column + lane, a.value_width - column - lane)
                    put(scratch, index * STRIP + lane, values)
            follow_strip(a, row, head, column, scratch)


def update_delta_state(start: int, end: int, a: DeltaRule, scratch: int) -> None:
    """Write each row's next state. An item is one head of one row."""
    for item in range(start, end):
        row = read_row(a.rows, a.columns, item // a.heads)
        head = item % a.heads
        for first in range(0, a.key_width, UPDATED_ROWS):
            for token in range(row.first_token, row.first_token + row.tokens):
                before = state_at(a, state_after(row, token - row.first_token - 1), head)
                after = state_at(a, state_after(row, token - row.first_token), head)
                key = key_of(a, token, head)
                corrections = a.results + 4 * ((2 * token + 1) * a.heads + head) * a.value_width
                prefetch_floats(key + 4 * (TOKENS_AHEAD * a.channels + first), UPDATED_ROWS)
                prefetch_floats(corrections + 4 * TOKENS_AHEAD * 2 * a.heads * a.value_width, a.value_width)
                decay = exp(splat(read(a.log_decays, token * a.heads + head)))
                for lane in range(0, a.value_width, LANES):
                    left = a.value_width - lane
                    correction = load(corrections, lane, left)
                    for index in range(first, min(first + UPDATED_ROWS, a.key_width)):
                        place = index * a.value_width + lane
                        decayed = decay * load(before, place, left)
                        store(after, place, left, fma(splat(read(key, index)), correction, decayed))
