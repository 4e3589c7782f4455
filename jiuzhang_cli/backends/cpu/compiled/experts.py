"""A mixture of experts. Tokens are grouped by expert, so each chosen expert is read once and no other is touched.

A run has a stretch of `inputs` and a stretch of `results` to itself, and works back and forth between the two.
"""

import math

from jiuzhang_cli.backends.cpu.compiled import narrow_product, wide_product
from jiuzhang_cli.backends.cpu.compiled.activations import clamped_gate, silu, tanh_gelu
from jiuzhang_cli.backends.cpu.compiled.arguments import BlockRows, ExpertProducts, ExpertRows, Product, Routing
from jiuzhang_cli.backends.cpu.compiled.language import ceil_divide, compiled
from jiuzhang_cli.backends.cpu.compiled.scalars import read, read_int, write, write_int
from jiuzhang_cli.backends.cpu.compiled.sizes import ROW_BLOCK, RUN_ROW_MULTIPLE, RUN_WORDS
from jiuzhang_cli.backends.cpu.compiled.vectors import LANES, copy_floats, fma, load, splat, store

block_rows = compiled(wide_product.block_rows)
wide_multiply = compiled(wide_product.multiply)


@compiled
def read_run(runs: int, run: int) -> tuple[int, int, int]:
    """Return a run's expert, its first row and its count of rows."""
    first_word = run * RUN_WORDS
    return read_int(runs, first_word), read_int(runs, first_word + 1), read_int(runs, first_word + 2)


@compiled
def write_run(runs: int, run: int, expert: int, first_row: int, rows: int) -> None:
    first_word = run * RUN_WORDS
    write_int(runs, first_word, expert)
    write_int(runs, first_word + 1, first_row)
    write_int(runs, first_word + 2, rows)


@compiled
def padded(rows: int) -> int:
    return RUN_ROW_MULTIPLE * ceil_divide(rows, RUN_ROW_MULTIPLE)


def choose(start: int, end: int, a: Routing, scratch: int) -> None:
    """Find each token's best experts, and their shares. NaN counts as best, so that it reaches the result."""
    is_taken = scratch
    for token in range(start, end):
        scores = a.scores + 4 * token * a.experts
        choices = range(token * a.top, (token + 1) * a.top)
        for expert in range(a.experts):
            write_int(is_taken, expert, 0)
        for choice in choices:
            best = -1
            for expert in range(a.experts):
                score = read(scores, expert)
                if not read_int(is_taken, expert) and (best < 0 or score > read(scores, best) or math.isnan(score)):
                    best = expert
            write_int(is_taken, best, 1)
            write_int(a.chosen, choice, best)
        peak = read(scores, read_int(a.chosen, token * a.top))
        total = 0.0
        for expert in range(a.experts):
            if read_int(is_taken, expert) or not a.renormalise:
                total += math.exp(read(scores, expert) - peak)
        for choice in choices:
            expert = read_int(a.chosen, choice)
            scale = read(a.scales, expert) if a.scales else 1.0
            write(a.shares, choice, scale * math.exp(read(scores, expert) - peak) / total)


def group(start: int, end: int, a: Routing, scratch: int) -> None:
    """Lay out the runs and give every choice its row, by a counting sort on the expert. There is one item."""
    counts = scratch
    current_runs = scratch + 8 * a.experts
    for expert in range(a.experts):
        write_int(counts, expert, 0)
    for choice in range(a.tokens * a.top):
        expert = read_int(a.chosen, choice)
        write_int(counts, expert, read_int(counts, expert) + 1)

    run = 0
    first_row = 0
    for expert in range(a.experts):
        write_int(current_runs, expert, run)
        count = read_int(counts, expert)
        parts = ceil_divide(count, ROW_BLOCK)
        for part in range(parts):
            rows = count * (part + 1) // parts - count * part // parts
            write_run(a.runs, run, expert, first_row, rows)
            run += 1
            first_row += padded(rows)
    for empty_run in range(run, a.most_runs):
        write_run(a.runs, empty_run, -1, 0, 0)

    filled = counts  # from here on, the rows that are taken in each expert's current run
    for expert in range(a.experts):
        write_int(filled, expert, 0)
    for choice in range(a.tokens * a.top):
        expert = read_int(a.chosen, choice)
        _, first_row, rows = read_run(a.runs, read_int(current_runs, expert))
        row = read_int(filled, expert)
        write_int(a.row_tokens, first_row + row, choice // a.top)
        write_int(a.places, choice, first_row * a.result_stride + row * a.width)
        write_int(filled, expert, (row + 1) % rows)
        if row + 1 == rows:
            write_int(current_runs, expert, read_int(current_runs, expert) + 1)


@compiled
def put_row(a: ExpertRows, first_row: int, rows: int, row: int, source: int, scratch: int) -> None:
    """Copy one of a run's rows to where its product reads it."""
    inputs = a.inputs + 4 * first_row * a.input_stride
    if a.is_wide:
        blocking = BlockRows(inputs, source - 4 * row * a.width, a.width, padded(rows), rotated=0)
        block_rows(row, row + 1, blocking, scratch)
    else:
        copy_floats(inputs + 4 * row * a.width, source, a.width)


def gather(start: int, end: int, a: ExpertRows, scratch: int) -> None:
    """Fill each run's inputs with its tokens."""
    for run in range(start, end):
        _, first_row, rows = read_run(a.runs, run)
        for row in range(rows):
            token = read_int(a.row_tokens, first_row + row)
            put_row(a, first_row, rows, row, a.source + 4 * token * a.width, scratch)


def activate(start: int, end: int, a: ExpertRows, scratch: int) -> None:
    """Fill each run's inputs with its activated gates times its ups, which are the two halves of its results."""
    for run in range(start, end):
        _, first_row, rows = read_run(a.runs, run)
        results = a.source + 4 * first_row * a.result_stride
        for row in range(rows):
            first_half = results + 4 * row * a.width * (2 if a.is_fused else 1)
            second_half = first_half + 4 * a.width * (1 if a.is_fused else rows)
            gates = second_half if a.is_up_first else first_half
            ups = first_half if a.is_up_first else second_half
            for lane in range(0, a.width, LANES):
                left = a.width - lane
                gate = load(gates, lane, left)
                up = load(ups, lane, left)
                if a.is_clamped:
                    gated = clamped_gate(gate, up, splat(a.limit), splat(a.gain))
                else:
                    gated = (tanh_gelu(gate) if a.is_gelu else silu(gate)) * up
                store(gates, lane, left, gated)
            put_row(a, first_row, rows, row, gates, scratch)


@compiled
def product_of(a: ExpertProducts, number: int) -> Product:
    """Describe a product. They are numbered by run, and then by matrix. A run's results lie end to end."""
    expert, first_row, rows = read_run(a.runs, number // a.matrices)
    matrix = number % a.matrices
    biases = a.second_biases if matrix else a.first_biases
    return Product(
        format=a.format,
        out=a.results + 4 * (first_row * a.result_stride + (a.first_matrix + matrix) * rows * a.outputs),
        x=a.inputs + 4 * first_row * a.input_stride,
        weight=read_int(a.weights, matrix * a.experts + expert) if rows else 0,
        bias=biases + 4 * expert * a.outputs if biases else 0,
        up=0,
        up_bias=0,
        residual=0,
        rows=rows,
        width=a.width,
        outputs=a.outputs,
        row_block=padded(rows),
        panel_block=a.panel_block,
    )


def multiply_narrow(start: int, end: int, a: ExpertProducts, scratch: int) -> None:
    """Multiply for the items of each product in turn."""
    for number in range(start // a.items, ceil_divide(end, a.items)):
        product = product_of(a, number)
        if product.rows:
            before = number * a.items
            narrow_product.multiply(max(start - before, 0), min(end - before, a.items), product, scratch)


def multiply_wide(start: int, end: int, a: ExpertProducts, scratch: int) -> None:
    for item in range(start, end):
        product = product_of(a, item // a.items)
        if product.rows:
            wide_multiply(item % a.items, item % a.items + 1, product, scratch)


def combine(start: int, end: int, a: Routing, scratch: int) -> None:
    """Add up each token's results, best expert first, so the sum does not depend on the other tokens."""
    for token in range(start, end):
        for lane in range(0, a.width, LANES):
            left = a.width - lane
            mixed = splat(0.0)
            for choice in range(token * a.top, (token + 1) * a.top):
                result = load(a.results, read_int(a.places, choice) + lane, left)
                mixed = fma(splat(read(a.shares, choice)), result, mixed)
            store(a.out, token * a.width + lane, left, mixed)
