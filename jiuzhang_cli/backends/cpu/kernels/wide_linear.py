"""Matrix products with many rows. The weights are widened a panel at a time in L1."""

from jiuzhang_cli.backends.cpu.encoding import FLOAT32, Q8
from jiuzhang_cli.backends.cpu.heavy_encoding import DEPTH_BLOCK, PANEL, PANELS_AT_ONCE, ROW_BLOCK
from jiuzhang_cli.backends.cpu.kernels.panels import panel_product, stored_panel
from jiuzhang_cli.backends.cpu.kernels.quantised import unpack_group
from jiuzhang_cli.backends.cpu.kernels.rowwise import copy_floats
from jiuzhang_cli.backends.cpu.kernels.scalars import arguments, word
from jiuzhang_cli.backends.cpu.kernels.vectors import LANES, gelu, get, kernel, load, prefetch, put, silu, splat, store
from jiuzhang_cli.machines.packing import BLOCK_ROWS, Q4_GROUP, Q8_GROUP

# One thread's scratch, in floats: sums [panel, row, PANEL], then one panel of weights.
SUMS_FLOATS = ROW_BLOCK * PANEL
WEIGHTS_AT = PANELS_AT_ONCE * SUMS_FLOATS
# After each run of this many rows, an eighth of the next panel is fetched.
ROW_RUN = ROW_BLOCK // 8

multiply = panel_product(row_stride=DEPTH_BLOCK, step=1, adds=True, lookahead=12 * 4 * DEPTH_BLOCK)


@kernel
def block_rows(start: int, end: int, at: int) -> None:
    """Writes blocked[row block, depth block, row, depth], so that a product reads it as one stream."""
    blocked, x, width, block = arguments(at)[:4]
    depth_blocks = -(-width // DEPTH_BLOCK)
    for row in range(start, end):
        for first in range(0, width, DEPTH_BLOCK):
            target = ((row // block * depth_blocks + first // DEPTH_BLOCK) * block + row % block) * DEPTH_BLOCK
            copy_floats(blocked + 4 * target, x + 4 * (row * width + first), min(DEPTH_BLOCK, width - first))


@kernel
def widen_panel(kind: int, out: int, weight: int, output: int, outputs: int, first: int, width: int) -> None:
    count, depth = min(PANEL, outputs - output), min(DEPTH_BLOCK, width - first)
    if kind < Q8:
        stored_panel(kind, out, weight, output * width + first, width, count, depth)
        return
    size = Q8_GROUP if kind == Q8 else Q4_GROUP
    for row in range(0, count, BLOCK_ROWS):
        for column in range(0, depth, size):
            group = ((output + row) // BLOCK_ROWS * width + first + column) // size
            unpack_group(kind, out + 4 * (column * PANEL + row), PANEL, weight, group)


@kernel
def write_panel(at: int, sums: int, first_row: int, rows: int, output: int) -> None:
    out, bias, up, residual, outputs = word(at, 0), word(at, 3), word(at, 4), word(at, 5), word(at, 9)
    up_bias = word(at, 12)
    for row in range(rows):
        for lane in range(0, min(PANEL, outputs - output), LANES):
            y, left = get(sums, row * PANEL + lane), outputs - output - lane
            target = (first_row + row) * outputs + output + lane
            if bias:
                y = y + load(bias, output + lane, left)
            if up_bias:
                y = gelu(y) * (get(sums, SUMS_FLOATS + row * PANEL + lane) + load(up_bias, output + lane, left))
            elif up:
                y = silu(y) * get(sums, SUMS_FLOATS + row * PANEL + lane)
            if residual:
                y = y + load(residual, target, left)
            store(out, target, left, y)


@kernel
def wide_linear(start: int, end: int, at: int, scratch: int) -> None:
    """An item is a block of rows by `span` panels of outputs. With an `up` weight, each panel has two sums."""
    blocked, weight, up, kind, rows = word(at, 1), word(at, 2), word(at, 4), word(at, 6), word(at, 7)
    width, outputs, block, span = arguments(at)[8:12]
    spans, depth_blocks, sides = -(-outputs // (span * PANEL)), -(-width // DEPTH_BLOCK), 2 if up else 1
    weights, element_bytes = scratch + 4 * WEIGHTS_AT, 0 if kind >= Q8 else 4 if kind == FLOAT32 else 2
    for item in range(start, end):
        first_row, first_output = item // spans * block, item % spans * span * PANEL
        count, slots = min(block, rows - first_row), sides * min(span, -(-(outputs - first_output) // PANEL))
        for slot in range(slots):
            for index in range(0, (count + 3) // 4 * 4 * PANEL, LANES):
                put(scratch, slot * SUMS_FLOATS + index, splat(0.0))
        for first in range(0, width, DEPTH_BLOCK):
            source = blocked + 4 * (item // spans * depth_blocks + first // DEPTH_BLOCK) * block * DEPTH_BLOCK
            for slot in range(slots):
                widen_panel(
                    kind,
                    weights,
                    up if slot % sides else weight,
                    first_output + slot // sides * PANEL,
                    outputs,
                    first,
                    width,
                )
                following = (slot + 1) % slots
                corner = (first_output + following // sides * PANEL) * width + first + (0 if following else DEPTH_BLOCK)
                upcoming = (up if following % sides else weight) + element_bytes * corner
                for row in range(0, count, ROW_RUN):
                    for line in range(row // ROW_RUN * 4, row // ROW_RUN * 4 + 4):
                        for offset in range(0, element_bytes * DEPTH_BLOCK + 1, 64):
                            prefetch(upcoming + element_bytes * line * width + offset)
                    sums, left = scratch + 4 * (slot * SUMS_FLOATS + row * PANEL), source + 4 * row * DEPTH_BLOCK
                    multiply(sums, left, weights, min(ROW_RUN, count - row), min(DEPTH_BLOCK, width - first))
        for slot in range(0, slots, sides):
            write_panel(at, scratch + 4 * slot * SUMS_FLOATS, first_row, count, first_output + slot // sides * PANEL)
