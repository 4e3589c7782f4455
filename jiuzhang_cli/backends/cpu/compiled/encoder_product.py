"""An encoder's products in float32: many rows, and matrices that are small enough to take whole rows of.

A band of outputs is turned once, and meets every row. A tile's sums stay in registers for the whole depth and are
added in the order of the columns, so a row's result does not depend on the others.
"""

from collections.abc import Callable
from itertools import product
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from jiuzhang_cli.backends.cpu.compiled.activations import gelu, tanh_gelu
from jiuzhang_cli.backends.cpu.compiled.arguments import GELU, TANH_GELU, EncoderProduct
from jiuzhang_cli.backends.cpu.compiled.dots import emit_row_starts
from jiuzhang_cli.backends.cpu.compiled.language import (
    F32,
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
)
from jiuzhang_cli.backends.cpu.compiled.panels import transposer
from jiuzhang_cli.backends.cpu.compiled.scalars import stack_floats
from jiuzhang_cli.backends.cpu.compiled.sizes import BAND, BAND_ROWS, tile_rows
from jiuzhang_cli.backends.cpu.compiled.vectors import (
    FEATURES,
    FLOATS,
    LANES,
    element_bytes,
    emit_fma,
    emit_get,
    emit_prefetch,
    emit_put,
    emit_splat,
    get,
    load,
    prefetch,
    put,
    splat,
    store,
)

# A tile has this many vectors of outputs for each of its rows.
VECTORS = 2
TILE_OUTPUTS = VECTORS * LANES
OUTPUT_LANES = range(0, TILE_OUTPUTS, LANES)
ROWS = tile_rows(LANES)
UNROLLED = 4

turn_rows = transposer(VECTORS, lane_stride=TILE_OUTPUTS, vector_stride=LANES * TILE_OUTPUTS)
room_for_sums = stack_floats(BAND_ROWS * BAND)
room_for_biases = stack_floats(BAND)


class Tile:
    """Writes the instructions for a tile's sums. `weights` are [column, output]. Past `rows`, the last row repeats."""

    def __init__(
        self,
        builder: Builder,
        height: int,
        x: Value,
        rows: Value,
        stride: Value,
        weights: Value,
        outputs: int = TILE_OUTPUTS,
    ) -> None:
        self.builder = builder
        self.starts = emit_row_starts(builder, x, height, rows, builder.mul(stride, I64(4)))
        self.weights = weights
        self.outputs = outputs  # in each column of the weights
        places = product(range(height), OUTPUT_LANES)
        self.totals = {place: cgutils.alloca_once_value(builder, FLOATS(None)) for place in places}

    def weights_of(self, column: Value) -> dict[int, Value]:
        builder = self.builder
        first = builder.mul(column, I64(self.outputs))
        return {lane: emit_get(builder, self.weights, builder.add(first, I64(lane))) for lane in OUTPUT_LANES}

    def input_of(self, row: int, column: Value) -> Value:
        builder = self.builder
        return emit_splat(builder, builder.load(pointer(builder, self.starts[row], F32, column), typ=F32))

    def add_product(self, slot: Value, left: Value, right: Value, sign: int = 1) -> None:
        """Add to a sum. On x86 the instruction is spelled out, or LLVM moves sums about and runs out of registers."""
        builder = self.builder
        if "+fma" in FEATURES:
            instruction = f"{'vfmadd' if sign > 0 else 'vfnmadd'}231ps $3, $2, $0"
            signature = ir.FunctionType(FLOATS, [FLOATS] * 3)
            total = builder.asm(signature, instruction, "=v,0,v,v", [builder.load(slot), left, right], side_effect=True)
        else:
            total = emit_fma(builder, left if sign > 0 else builder.fneg(left), right, builder.load(slot))
        builder.store(total, slot)

    def add_column(self, column: Value) -> None:
        weights = self.weights_of(column)
        for (row, lane), slot in self.totals.items():
            if lane == 0:
                factor = self.input_of(row, column)
            self.add_product(slot, factor, weights[lane])

    def add_columns(self, width: Value, turn: int, add_turn: Callable[[Value], None], upcoming: Value) -> None:
        """Add every column: `turn` at a time by `add_turn`, which takes the first, and then the rest one by one.

        Meanwhile fetch this tile's share of the next rows, from `upcoming` on.
        """
        builder = self.builder
        in_whole_turns = builder.sub(width, builder.urem(width, I64(turn)))
        with cgutils.for_range_slice(builder, I64(0), in_whole_turns, I64(turn)) as (column, _):
            column_bytes = 4 * len(self.starts) * TILE_OUTPUTS // BAND
            ahead = builder.add(upcoming, builder.mul(column, I64(column_bytes)))
            for line in range(0, turn * column_bytes, 64):
                emit_prefetch(builder, builder.add(ahead, I64(line)))
            add_turn(column)
        with cgutils.for_range_slice(builder, in_whole_turns, width, I64(1)) as (column, _):
            self.add_column(column)


@primitive(VOID, *[INT] * 7)
def multiply_tile(
    builder: Builder, sums: Value, biases: Value, x: Value, rows: Value, weights: Value, width: Value, upcoming: Value
) -> None:
    """Fill one tile of sums [row, BAND]."""
    tile = Tile(builder, ROWS, x, rows, width, weights)

    def add_turn(first: Value) -> None:
        for offset in range(UNROLLED):
            tile.add_column(builder.add(first, I64(offset)))

    tile.add_columns(width, UNROLLED, add_turn, upcoming)
    for (row, lane), slot in tile.totals.items():
        biased = builder.fadd(builder.load(slot), emit_get(builder, biases, I64(lane)))
        emit_put(builder, sums, I64(row * BAND + lane), biased)


@compiled
def turn_outputs(a: EncoderProduct, turned: int, first: int) -> None:
    """Lay a tile's weights out as [column, output]."""
    turn_rows(a.format, turned, a.weight, first * a.width, a.width, a.outputs - first, a.width)


@inlined
def copy_biases(a: EncoderProduct, biases: int, first_output: int) -> None:
    for lane in range(0, BAND, LANES):
        output = first_output + lane
        put(biases, lane, load(a.bias, output, a.outputs - output) if a.bias else splat(0.0))


@inlined
def fetch_outputs(a: EncoderProduct, first_row: int, rows: int, first_output: int, outputs: int) -> None:
    """Ask for the lines that a tile's results will need, so that they come while its sums are made."""
    for row in range(first_row, first_row + rows):
        start = 4 * (row * a.outputs + first_output)
        for line in range(0, 4 * outputs, 64):
            prefetch(a.out + start + line)
            if a.residual:
                prefetch(a.residual + start + line)


@inlined
def write_band(a: EncoderProduct, sums: int, first_row: int, rows: int, first_output: int) -> None:
    """Write sums [row, BAND] out, through any activation and with any residual."""
    if a.activation == GELU:
        for index in range(0, rows * BAND, 2 * LANES):
            put(sums, index, gelu(get(sums, index)))
            put(sums, index + LANES, gelu(get(sums, index + LANES)))
    elif a.activation == TANH_GELU:
        for index in range(0, rows * BAND, LANES):
            put(sums, index, tanh_gelu(get(sums, index)))
    count = a.outputs - first_output
    for row in range(rows):
        target = (first_row + row) * a.outputs + first_output
        if count < BAND:
            _write_row(a, sums + 4 * row * BAND, target, count)
        else:  # with a constant count, the loop is unrolled and needs no masks
            _write_row(a, sums + 4 * row * BAND, target, BAND)


@inlined
def _write_row(a: EncoderProduct, sums: int, target: int, count: int) -> None:
    for lane in range(0, count, LANES):
        y = get(sums, lane)
        if a.residual:
            y = y + load(a.residual, target + lane, count - lane)
        store(a.out, target + lane, count - lane, y)


def band_product(prepare: Any, fill_tile: Any, height: int, row_extra: int) -> Any:
    """Make a routine whose tiles are `height` rows high. So many more floats follow each row of its `x`."""

    def multiply(start: int, end: int, a: EncoderProduct, scratch: int) -> None:
        """Compute the product. An item is a block of rows by a block of outputs, which is some whole bands."""
        output_blocks = ceil_divide(a.outputs, a.output_block)
        turned_bytes = 4 * TILE_OUTPUTS * (a.width + LANES)
        band_bytes = BAND * a.width * element_bytes(a.format)
        row_bytes = 4 * (a.width + row_extra)
        sums = room_for_sums()
        biases = room_for_biases()
        for item in range(start, end):
            first_row = item // output_blocks * a.row_block
            last_row = min(first_row + a.row_block, a.rows)
            first_output = item % output_blocks * a.output_block
            for output in range(first_output, min(first_output + a.output_block, a.outputs), BAND):
                tiles = ceil_divide(min(BAND, a.outputs - output), TILE_OUTPUTS)
                for tile in range(tiles):
                    prepare(a, scratch + tile * turned_bytes, output + tile * TILE_OUTPUTS)
                copy_biases(a, biases, output)
                upcoming = a.weight + (output // BAND + 1) * band_bytes
                share = ceil_divide(band_bytes, tiles * ceil_divide(last_row - first_row, height))
                for row in range(first_row, last_row, BAND_ROWS):
                    rows = min(BAND_ROWS, last_row - row)
                    next_rows = a.x + (row + BAND_ROWS) * row_bytes
                    for tile in range(tiles):
                        for skipped in range(0, rows, height):
                            for line in range(upcoming, upcoming + share, 64):
                                prefetch(line)
                            upcoming += share
                            lane = tile * TILE_OUTPUTS
                            fetch_outputs(a, row + skipped, height, output + lane, TILE_OUTPUTS)
                            x = a.x + (row + skipped) * row_bytes
                            target = sums + 4 * (skipped * BAND + lane)
                            turned = scratch + tile * turned_bytes
                            fill_tile(target, biases + 4 * lane, x, rows - skipped, turned, a.width, next_rows)
                            next_rows += height * row_bytes * TILE_OUTPUTS // BAND
                    write_band(a, sums, row, rows, output)

    return multiply


multiply = band_product(turn_outputs, multiply_tile, ROWS, row_extra=0)
