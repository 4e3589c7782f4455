"""Matrix products with many rows. The weights are widened a panel at a time, into the first level of cache."""

from jiuzhang_cli.backends.cpu.compiled.arguments import BlockRows, Product
from jiuzhang_cli.backends.cpu.compiled.language import by_format, ceil_divide, compiled, inlined
from jiuzhang_cli.backends.cpu.compiled.panels import (
    ROW_RUN,
    fetched_beside,
    panel_product,
    transpose_panel,
)
from jiuzhang_cli.backends.cpu.compiled.products import blocked_product
from jiuzhang_cli.backends.cpu.compiled.sizes import DEPTH_BLOCK, PANEL
from jiuzhang_cli.backends.cpu.compiled.unpacking import rotate, unpack_panel
from jiuzhang_cli.backends.cpu.compiled.vectors import copy_floats, prefetch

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


@inlined
def depth_block(width: int) -> int:
    return DEPTH_BLOCK


@inlined
def rows_at(a: Product, first_row: int, first_column: int, stretch: int) -> int:
    """Find a block of rows where `block_rows` has left it."""
    return a.x + 4 * (first_row * ceil_divide(a.width, stretch) * stretch + first_column * a.row_block)


multiply = blocked_product(depth_block, rows_at, fill_panel, multiply_while_fetching)
