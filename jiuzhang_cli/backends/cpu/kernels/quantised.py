"""Kernels on quantised matrices, whose format `machines/packing.py` gives. Activations stay float32."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from jiuzhang_cli.backends.cpu.encoding import BFLOAT16, FLOAT32, Q4, Q8
from jiuzhang_cli.backends.cpu.kernels.dots import PREFETCH_BYTES, TILE_ROWS
from jiuzhang_cli.backends.cpu.kernels.scalars import arguments, read, stack_floats, write
from jiuzhang_cli.backends.cpu.kernels.vectors import (
    F32,
    FLOATS,
    I32,
    I64,
    INTS,
    LANES,
    emit_fma,
    emit_load,
    emit_prefetch,
    emit_store,
    get,
    kernel,
    llvm,
    pointer,
    primitive,
    repeated,
    splat,
    total,
)
from jiuzhang_cli.machines.packing import BLOCK_ROWS, Q4_BYTES, Q4_GROUP, Q8_BYTES, Q8_GROUP

I8 = ir.IntType(8)
COLUMNS = {Q8: Q8_GROUP, Q4: Q4_GROUP}
# Of `x`, for each group. For q4 its sum follows, in a vector of its own.
X_FLOATS = {Q8: Q8_GROUP, Q4: Q4_GROUP + LANES}
# Sums kept apart so that one multiply-add need not wait for the last.
CHAINS = 4
one_group = stack_floats(Q8_GROUP * BLOCK_ROWS)


def emit_column(builder: Any, kind: int, group: Any, lane: Any, column: int) -> Any:
    """The integers of one column, for the rows from `lane`.

    A nibble is masked where it lies, which saves a shift and leaves it `nibble_gain` times too large.
    """
    element, start = (I8, 32 + column * BLOCK_ROWS) if kind == Q8 else (I32, 16 + column // 8 * BLOCK_ROWS)
    lanes, source = ir.VectorType(element, LANES), pointer(builder, group, element, builder.add(lane, I64(start)))
    raw = builder.load(builder.bitcast(source, lanes.as_pointer()), typ=lanes, align=1)
    if kind == Q4:
        place = column % 8
        raw = (
            builder.lshr(raw, INTS([28] * LANES)) if place == 7 else builder.and_(raw, INTS([15 << 4 * place] * LANES))
        )
    return builder.sitofp(raw, FLOATS)


def nibble_gain(column: int) -> float:
    return 16.0 ** (column % 8 % 7)


def emit_per_row(builder: Any, group: Any, lane: Any, index: int) -> Any:
    return emit_load(builder, BFLOAT16, group, builder.add(lane, I64(index * BLOCK_ROWS)))


def tile(kind: int, rows: int) -> Any:
    group_bytes, group_floats, columns = Q8_BYTES if kind == Q8 else Q4_BYTES, X_FLOATS[kind], COLUMNS[kind]

    @primitive(types.void, *[types.int64] * 6)
    def emit(builder: Any, out: Any, x: Any, row_count: Any, block: Any, groups: Any, lane: Any) -> None:
        def scalar(start: Any, index: int) -> Any:
            return repeated(builder, builder.load(pointer(builder, start, F32, I64(index)), typ=F32))

        last = builder.sub(row_count, I64(1))
        firsts = [builder.mul(llvm(builder, "llvm.smin.i64", I64, I64(row), last), groups) for row in range(rows)]
        totals = [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in firsts]
        with cgutils.for_range(builder, groups) as loop:
            group = builder.add(block, builder.mul(loop.index, I64(group_bytes)))
            starts = [builder.add(x, builder.mul(builder.add(f, loop.index), I64(4 * group_floats))) for f in firsts]
            sums, lines = [[FLOATS(None)] * CHAINS for _ in starts], -(-group_bytes // 64)
            for column in range(columns):
                if column * lines % columns < lines:  # spread evenly among the arithmetic
                    emit_prefetch(builder, builder.add(group, I64(PREFETCH_BYTES + column * lines // columns * 64)))
                values = emit_column(builder, kind, group, lane, column)
                for start, chains in zip(starts, sums, strict=True):
                    chains[column % CHAINS] = emit_fma(builder, scalar(start, column), values, chains[column % CHAINS])
            for start, (a, b, c, d), slot in zip(starts, sums, totals, strict=True):
                dot = builder.fadd(builder.fadd(a, b), builder.fadd(c, d))
                result = emit_fma(builder, dot, emit_per_row(builder, group, lane, 0), builder.load(slot))
                if kind == Q4:
                    result = emit_fma(builder, scalar(start, columns), emit_per_row(builder, group, lane, 1), result)
                builder.store(result, slot)
        for row, slot in enumerate(totals):
            emit_store(builder, out, builder.add(lane, I64(row * BLOCK_ROWS)), builder.load(slot))

    return emit


def dots_of(kind: int) -> Any:
    one_row, several_rows, group_floats = tile(kind, 1), tile(kind, TILE_ROWS), X_FLOATS[kind]

    @kernel
    def dots(out: int, x: int, rows: int, block: int, groups: int) -> None:
        """out[row, 16] for one block. For q4, `x` is as `prepare_for_q4` leaves it."""
        for row in range(0, rows, TILE_ROWS):
            target, source = out + 4 * row * BLOCK_ROWS, x + 4 * row * groups * group_floats
            for lane in range(0, BLOCK_ROWS, LANES):
                if rows - row == 1:
                    one_row(target, source, 1, block, groups, lane)
                else:
                    several_rows(target, source, rows - row, block, groups, lane)

    return dots


q8_dots, q4_dots = dots_of(Q8), dots_of(Q4)


@primitive(types.void, types.int64, types.int64)
def divide_by_gains(builder: Any, out: Any, x: Any) -> None:
    gains = FLOATS([1 / nibble_gain(column) for column in range(LANES)])
    for index in map(I64, range(0, Q4_GROUP, LANES)):
        emit_store(builder, out, index, builder.fmul(emit_load(builder, FLOAT32, x, index), gains))


@kernel
def prepare_for_q4(out: int, x: int, groups: int) -> None:
    """Each group of `x`, divided by its nibbles' gains, and then its sum, which the offsets multiply."""
    for group in range(groups):
        target, source, sums = out + 4 * group * (Q4_GROUP + LANES), x + 4 * group * Q4_GROUP, splat(0.0)
        divide_by_gains(target, source)
        for lane in range(0, Q4_GROUP, LANES):
            sums = sums + get(source, lane)
        write(target, Q4_GROUP, total(sums))


def group_unpacker(kind: int) -> Any:
    @primitive(types.void, *[types.int64] * 4)
    def emit(builder: Any, out: Any, stride: Any, group: Any, lane: Any) -> None:
        scales = emit_per_row(builder, group, lane, 0)
        for column in range(COLUMNS[kind]):
            values = emit_column(builder, kind, group, lane, column)
            if kind == Q4:
                values = builder.fmul(values, FLOATS([1 / nibble_gain(column)] * LANES))
            offsets = emit_per_row(builder, group, lane, 1) if kind == Q4 else FLOATS(None)
            emit_store(
                builder,
                out,
                builder.add(lane, builder.mul(stride, I64(column))),
                emit_fma(builder, values, scales, offsets),
            )

    return emit


unpack_q8, unpack_q4 = group_unpacker(Q8), group_unpacker(Q4)


@kernel
def unpack_group(kind: int, out: int, stride: int, weight: int, group: int) -> None:
    """out[column, row], with `stride` floats from one column to the next."""
    for lane in range(0, BLOCK_ROWS, LANES):
        if kind == Q8:
            unpack_q8(out, stride, weight + group * Q8_BYTES, lane)
        else:
            unpack_q4(out, stride, weight + group * Q4_BYTES, lane)


@kernel
def unpack(start: int, end: int, at: int) -> None:
    """The transposed float32 matrix, for Torch's products. An item is a group of columns."""
    out, weight, kind, blocks, groups = arguments(at)[:5]
    columns = Q8_GROUP if kind == Q8 else Q4_GROUP
    for group in range(start, end):
        for block in range(blocks):
            target = out + 4 * (group * columns * blocks + block) * BLOCK_ROWS
            unpack_group(kind, target, blocks * BLOCK_ROWS, weight, block * groups + group)


@kernel
def unpack_row(kind: int, out: int, weight: int, row: int, width: int) -> None:
    columns = Q8_GROUP if kind == Q8 else Q4_GROUP
    values, groups = one_group(), width // columns
    for group in range(groups):
        unpack_group(kind, values, BLOCK_ROWS, weight, row // BLOCK_ROWS * groups + group)
        for column in range(columns):
            write(out, group * columns + column, read(values, column * BLOCK_ROWS + row % BLOCK_ROWS))
