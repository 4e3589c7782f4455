"""Matrix products with many rows. The weights are widened a panel at a time, into the first level of cache."""

from jiuzhang_cli.backends.cpu.compiled.arguments import BlockRows, Product
from jiuzhang_cli.backends.cpu.compiled.epilogue import write_outputs
from jiuzhang_cli.backends.cpu.compiled.language import by_format, ceil_divide, compiled
from jiuzhang_cli.backends.cpu.compiled.panels import (
    ROW_RUN,
    clear_sums,
    fetched_beside,
    panel_product,
    transpose_panel,
)
from jiuzhang_cli.backends.cpu.compiled.sizes import DEPTH_BLOCK, PANEL, PANELS_AT_ONCE, ROW_BLOCK
from jiuzhang_cli.backends.cpu.compiled.unpacking import rotate, unpack_panel
from jiuzhang_cli.backends.cpu.compiled.vectors import copy_floats, element_bytes, prefetch

# A thread's scratch holds sums [slot, row, PANEL], and then one panel of weights. A gated panel takes two slots.
SUMS_BYTES = 4 * ROW_BLOCK * PANEL
WEIGHTS_AT = PANELS_AT_ONCE * SUMS_BYTES

fill_panel = by_format(transpose_panel, unpack_panel)
multiply_panel = panel_product(row_stride=DEPTH_BLOCK, step=1, adds=True, lookahead=ROW_RUN * 4 * DEPTH_BLOCK)


def block_rows(start: int, end: int, a: BlockRows, scratch: int) -> None:
    """Rearrange the rows, so that a product reads them as one stream."""
    depth_blocks = ceil_divide(a.width, DEPTH_BLOCK)
    for row in range(start, end):
        source = a.x + 4 * row * a.width
        if a.rotated:
            copy_floats(scratch, source, a.width)
            rotate(scratch, a.width, a.rotated)
            source = scratch
        for first in range(0, a.width, DEPTH_BLOCK):
            block = row // a.row_block * depth_blocks + first // DEPTH_BLOCK
            target = a.out + 4 * (block * a.row_block + row % a.row_block) * DEPTH_BLOCK
            copy_floats(target, source + 4 * first, min(DEPTH_BLOCK, a.width - first))


@compiled
def multiply_while_fetching(
    sums: int, x: int, weights: int, rows: int, depth: int, upcoming: int, size: int, width: int
) -> None:
    """Add one panel's products, and meanwhile fetch the `upcoming` panel, whose elements have `size` bytes."""
    for row in range(0, rows, ROW_RUN):
        for fetched in range(*fetched_beside(row, rows)):
            for offset in range(0, size * DEPTH_BLOCK + 1, 64):
                prefetch(upcoming + size * fetched * width + offset)
        multiply_panel(sums + 4 * row * PANEL, x + 4 * row * DEPTH_BLOCK, weights, min(ROW_RUN, rows - row), depth)


def multiply(start: int, end: int, a: Product, scratch: int) -> None:
    """Compute the product. An item is a block of rows by a block of panels. `x` is as `block_rows` leaves it."""
    output_blocks = ceil_divide(a.outputs, a.panel_block * PANEL)
    depth_blocks = ceil_divide(a.width, DEPTH_BLOCK)
    sides = 2 if a.up else 1
    size = element_bytes(a.format)
    weights = scratch + WEIGHTS_AT
    for item in range(start, end):
        first_row = item // output_blocks * a.row_block
        first_output = item % output_blocks * a.panel_block * PANEL
        rows = min(a.row_block, a.rows - first_row)
        slots = sides * min(a.panel_block, ceil_divide(a.outputs - first_output, PANEL))
        for slot in range(slots):
            clear_sums(scratch + slot * SUMS_BYTES, rows)
        for first in range(0, a.width, DEPTH_BLOCK):
            depth = min(DEPTH_BLOCK, a.width - first)
            x = a.x + 4 * (first_row * depth_blocks * DEPTH_BLOCK + first * a.row_block)
            for slot in range(slots):
                output = first_output + slot // sides * PANEL
                matrix = a.up if slot % sides else a.weight
                count = min(PANEL, a.outputs - output)
                fill_panel(a.format, weights, matrix, output * a.width + first, a.width, count, depth)
                next_slot = (slot + 1) % slots
                next_output = first_output + next_slot // sides * PANEL
                next_first = first if next_slot else first + DEPTH_BLOCK
                upcoming = (a.up if next_slot % sides else a.weight) + size * (next_output * a.width + next_first)
                multiply_while_fetching(scratch + slot * SUMS_BYTES, x, weights, rows, depth, upcoming, size, a.width)
        for slot in range(0, slots, sides):
            output = first_output + slot // sides * PANEL
            sums = scratch + slot * SUMS_BYTES
            write_outputs(a, sums, sums + SUMS_BYTES, PANEL, first_row, rows, output, min(PANEL, a.outputs - output))
