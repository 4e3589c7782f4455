"""The small steps between the products. Each kernel does work items [start, end) with the arguments at `at`."""

import math

import numpy as np

from jiuzhang_cli.backends.cpu.encoding import BFLOAT16, FLOAT16, Q8
from jiuzhang_cli.backends.cpu.kernels.quantised import unpack_row
from jiuzhang_cli.backends.cpu.kernels.scalars import arguments, from_bits, read, word, write
from jiuzhang_cli.backends.cpu.kernels.vectors import (
    LANES,
    fma,
    kernel,
    load,
    load_bfloat16,
    load_float16,
    splat,
    store,
    total,
)


@kernel
def copy_floats(target: int, source: int, count: int) -> None:
    for index in range(0, count, LANES):
        store(target, index, count - index, load(source, index, count - index))


@kernel
def copy(start: int, end: int, at: int) -> None:
    out, x, skipped, stride, count = arguments(at)[:5]
    for run in range(start, end):
        copy_floats(out + 4 * run * count, x + 4 * (run * stride + skipped), count)


@kernel
def rms_norm(start: int, end: int, at: int) -> None:
    out, x, weight, width, eps = word(at, 0), word(at, 1), word(at, 2), word(at, 3), from_bits(word(at, 4))
    for row in range(start * width, end * width, width):
        squares = splat(0.0)
        for lane in range(0, width, LANES):
            values = load(x, row + lane, width - lane)
            squares = fma(values, values, squares)
        scale = splat(1 / math.sqrt(total(squares) / width + eps))
        for lane in range(0, width, LANES):
            left = width - lane
            store(out, row + lane, left, load(x, row + lane, left) * scale * load(weight, lane, left))


@kernel
def rope(start: int, end: int, at: int) -> None:
    out, x, table, width, head_width = arguments(at)[:5]
    half = head_width // 2
    for token in range(start, end):
        for lane in range(0, half, LANES):
            angle, left = token * head_width + lane, half - lane
            cos, sin = load(table, angle, left), load(table, angle + half, left)
            for index in range(token * width + lane, (token + 1) * width, head_width):
                first, second = load(x, index, left), load(x, index + half, left)
                store(out, index, left, first * cos - second * sin)
                store(out, index + half, left, first * sin + second * cos)


@kernel
def update_cache(start: int, end: int, at: int) -> None:
    cache, new, rows, tokens = arguments(at)[:4]
    heads, positions, width = arguments(at)[4:7]
    for token in range(start, end):
        slot, length = word(rows, token // tokens * 2), word(rows, token // tokens * 2 + 1)
        position = length - tokens + token % tokens
        for head in range(heads):
            target = cache + 4 * ((slot * heads + head) * positions + position) * width
            copy_floats(target, new + 4 * (token * heads + head) * width, width)


@kernel
def embedding(start: int, end: int, at: int) -> None:
    out, ids, table, kind, vocabulary, width = arguments(at)[:6]
    for token in range(start, end):
        row = word(ids, token)
        if kind >= Q8 and 0 <= row < vocabulary:
            unpack_row(kind, out + 4 * token * width, table, row, width)
            continue
        for lane in range(0, width, LANES):
            index, left = row * width + lane, width - lane
            if not 0 <= row < vocabulary:  # no level rule sees the ids, and a kernel cannot raise
                values = splat(math.nan)
            elif kind == BFLOAT16:
                values = load_bfloat16(table, index, left)
            elif kind == FLOAT16:
                values = load_float16(table, index, left)
            else:
                values = load(table, index, left)
            store(out, token * width + lane, left, values)


@kernel
def sinusoids(start: int, end: int, at: int) -> None:
    out, positions, frequencies, count = arguments(at)[:4]
    for token in range(start, end):
        for index in range(count):
            angle = np.float32(word(positions, token)) * read(frequencies, index)
            write(out, 2 * token * count + index, math.cos(angle) * from_bits(word(at, 4)))
            write(out, (2 * token + 1) * count + index, math.sin(angle) * from_bits(word(at, 4)))
