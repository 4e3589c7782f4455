"""An encoder's products in float32, for processors whose adders can work beside their multipliers.

Winograd's inner product (1968) trades one of two multiplications for two additions:

    x0 w0 + x1 w1 = (x0 + w1)(x1 + w0) - x0 x1 - w0 w1

The last two terms are summed once for each row of `x` and of the matrix. Only some columns go in pairs, so that both
kinds of unit are kept busy. Two things keep the rounding near that of plain sums. Each row is first scaled to a size
of one. And every other pair takes the form -(x0 - w1)(x1 - w0), so the last two terms cancel and do not pile up.
"""

import math

from jiuzhang_cli.backends.cpu.compiled.arguments import EncoderProduct
from jiuzhang_cli.backends.cpu.compiled.encoder_product import (
    OUTPUT_LANES,
    TILE_OUTPUTS,
    Tile,
    band_product,
    turn_outputs,
)
from jiuzhang_cli.backends.cpu.compiled.language import I64, INT, VOID, Builder, Value, call, compiled, primitive
from jiuzhang_cli.backends.cpu.compiled.scalars import read, write
from jiuzhang_cli.backends.cpu.compiled.sizes import BAND, SCALED_ROW_EXTRA, pairing
from jiuzhang_cli.backends.cpu.compiled.vectors import (
    FLOATS,
    LANES,
    LEAST_SCALE,
    VECTOR,
    Vector,
    emit_fma,
    emit_get,
    emit_put,
    fma,
    get,
    load,
    put,
    splat,
    store,
    total,
)

SIGNS = pairing(LANES)
# The registers have room for the sums of this many rows, beside the operands of a pair.
ROWS = 12 if LANES == 16 else 4

root = primitive(VECTOR, VECTOR)(lambda builder, x: call(builder, f"llvm.sqrt.v{LANES}f32", FLOATS, x))


def scale_rows(start: int, end: int, a: EncoderProduct, scratch: int) -> None:
    """Copy each row of `x` to `out` at a size of one. After it come its own size, and the sum of its x0 x1."""
    for row in range(start, end):
        x = a.x + 4 * row * a.width
        out = a.out + 4 * row * (a.width + SCALED_ROW_EXTRA)
        squares = own = splat(0.0)
        for lane in range(0, a.width, LANES):
            values = load(x, lane, a.width - lane)
            squares = fma(values, values, squares)
            own = fma(values * load(a.signs, lane, a.width - lane), load(x, lane + 1, a.width - lane - 1), own)
        size = math.sqrt(total(squares) / a.width + LEAST_SCALE)
        gain = splat(1 / size)
        for lane in range(0, a.width, LANES):
            store(out, lane, a.width - lane, load(x, lane, a.width - lane) * gain)
        write(out, a.width, size)
        write(out, a.width + 1, total(own * gain * gain))


@compiled
def scale_outputs(turned: int, width: int, stride: int, squares: Vector, own: Vector) -> None:
    """Scale a vector of outputs' weights to a size of one. After them come their sizes, and then their w0 w1."""
    size = root(squares / splat(width) + splat(LEAST_SCALE))
    gain = splat(1.0) / size
    for index in range(0, width * stride, stride):
        put(turned, index, get(turned, index) * gain)
    put(turned, width * stride, size)
    put(turned, (width + 1) * stride, own * gain * gain)


@compiled
def prepare_outputs(a: EncoderProduct, turned: int, first: int) -> None:
    """Turn a tile's weights, and scale each output's to a size of one."""
    turn_outputs(a, turned, first)
    left_squares = left_own = left_signed = right_squares = right_own = right_signed = splat(0.0)
    for column in range(a.width):
        left = get(turned, column * TILE_OUTPUTS)
        right = get(turned, column * TILE_OUTPUTS + LANES)
        sign = splat(read(a.signs, column))
        left_squares, right_squares = fma(left, left, left_squares), fma(right, right, right_squares)
        left_own, right_own = fma(left_signed, left, left_own), fma(right_signed, right, right_own)
        left_signed, right_signed = left * sign, right * sign
    scale_outputs(turned, a.width, TILE_OUTPUTS, left_squares, left_own)
    scale_outputs(turned + 4 * LANES, a.width, TILE_OUTPUTS, right_squares, right_own)


def emit_add_pair(tile: Tile, column: Value, partner: Value, sign: int) -> None:
    builder = tile.builder
    combine = builder.fadd if sign > 0 else builder.fsub
    first_weights, second_weights = tile.weights_of(column), tile.weights_of(partner)
    for row in range(len(tile.starts)):
        first, second = tile.input_of(row, column), tile.input_of(row, partner)
        for lane in OUTPUT_LANES:
            left = combine(first, second_weights[lane])
            right = combine(second, first_weights[lane])
            tile.add_product(tile.totals[row, lane], left, right, sign)


@primitive(VOID, *[INT] * 7)
def multiply_tile(
    builder: Builder, sums: Value, biases: Value, x: Value, rows: Value, weights: Value, width: Value, upcoming: Value
) -> None:
    tile = Tile(builder, ROWS, x, rows, builder.add(width, I64(SCALED_ROW_EXTRA)), weights)

    def add_turn(first: Value) -> None:
        for offset, sign in enumerate(SIGNS):
            if sign:
                emit_add_pair(tile, builder.add(first, I64(offset)), builder.add(first, I64(offset + 1)), sign)
            elif not SIGNS[offset - 1]:
                tile.add_column(builder.add(first, I64(offset)))

    tile.add_columns(width, len(SIGNS), add_turn, upcoming)
    past_width = builder.add(width, I64(1))
    sizes, own_terms = tile.weights_of(width), tile.weights_of(past_width)
    for (row, lane), slot in tile.totals.items():
        dot = builder.fsub(builder.load(slot), builder.fadd(own_terms[lane], tile.input_of(row, past_width)))
        size = builder.fmul(sizes[lane], tile.input_of(row, width))
        emit_put(
            builder, sums, I64(row * BAND + lane), emit_fma(builder, dot, size, emit_get(builder, biases, I64(lane)))
        )


multiply = band_product(prepare_outputs, multiply_tile, ROWS, SCALED_ROW_EXTRA)
