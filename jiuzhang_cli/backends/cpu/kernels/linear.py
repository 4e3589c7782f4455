"""Matrix products with few rows, with a bias, a SwiGLU gate or a residual applied on the way out."""

from jiuzhang_cli.backends.cpu.encoding import BFLOAT16, FLOAT16, MAX_LINEAR_ROWS, OUTPUT_BLOCK, Q4, Q8
from jiuzhang_cli.backends.cpu.kernels.dots import TILE_ROWS, bfloat16_dots, float16_dots, float32_dots, streamed_dots
from jiuzhang_cli.backends.cpu.kernels.quantised import prepare_for_q4, q4_dots, q8_dots
from jiuzhang_cli.backends.cpu.kernels.scalars import arguments, stack_floats
from jiuzhang_cli.backends.cpu.kernels.vectors import LANES, kernel, load, silu, store
from jiuzhang_cli.machines.packing import BLOCK_ROWS, Q4_BYTES, Q4_GROUP, Q8_BYTES, Q8_GROUP

STREAMED_OUTPUTS = 1024
block_of_sums = stack_floats(max((MAX_LINEAR_ROWS + TILE_ROWS) * OUTPUT_BLOCK, STREAMED_OUTPUTS))


@kernel
def block_dots(kind: int, out: int, x: int, rows: int, weight: int, first: int, count: int, width: int) -> None:
    if kind == BFLOAT16:
        bfloat16_dots(out, x, rows, weight + 2 * first * width, count, width)
    elif kind == FLOAT16:
        float16_dots(out, x, rows, weight + 2 * first * width, count, width)
    elif kind == Q8:
        q8_dots(out, x, rows, weight + first // BLOCK_ROWS * (width // Q8_GROUP) * Q8_BYTES, width // Q8_GROUP)
    elif kind == Q4:
        q4_dots(out, x, rows, weight + first // BLOCK_ROWS * (width // Q4_GROUP) * Q4_BYTES, width // Q4_GROUP)
    else:
        float32_dots(out, x, rows, weight + 4 * first * width, count, width)


@kernel
def linear(start: int, end: int, at: int, scratch: int) -> None:
    out, x, weight, bias, up, residual = arguments(at)[:6]
    kind, rows, width, outputs = arguments(at)[6:10]
    sums, ups = block_of_sums(), block_of_sums()
    if kind == Q4:
        prepare_for_q4(scratch, x, rows * width // Q4_GROUP)
        x = scratch
    streams = rows == 1 and kind < Q8
    block, last = STREAMED_OUTPUTS if streams else OUTPUT_BLOCK, min(end * OUTPUT_BLOCK, outputs)
    for first in range(start * OUTPUT_BLOCK, last, block):
        count = min(block, last - first)
        for side in range(2 if up else 1):
            if streams:
                streamed_dots(kind, ups if side else sums, x, up if side else weight, first, count, width)
            else:
                block_dots(kind, ups if side else sums, x, rows, up if side else weight, first, count, width)
        for row in range(rows):
            for lane in range(0, count, LANES):
                source, target, left = row * OUTPUT_BLOCK + lane, row * outputs + first + lane, count - lane
                y = load(sums, source, left)
                if bias:
                    y = y + load(bias, first + lane, left)
                if up:
                    y = silu(y) * load(ups, source, left)
                if residual:
                    y = y + load(residual, target, left)
                store(out, target, left, y)
