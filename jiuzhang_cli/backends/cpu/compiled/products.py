"""What matrix products share: the bias, gate and residual on their way out, and the loops over blocks of many rows."""

from collections.abc import Callable

from jiuzhang_cli.backends.cpu.compiled.activations import gelu, silu
from jiuzhang_cli.backends.cpu.compiled.arguments import Product
from jiuzhang_cli.backends.cpu.compiled.language import ceil_divide, compiled
from jiuzhang_cli.backends.cpu.compiled.panels import clear_sums
from jiuzhang_cli.backends.cpu.compiled.sizes import PANEL, PANELS_AT_ONCE, ROW_BLOCK
from jiuzhang_cli.backends.cpu.compiled.vectors import LANES, element_bytes, get, load, store

# A thread's scratch holds sums [slot, row, PANEL], and then one panel of weights. A gated panel takes two slots.
SUMS_BYTES = 4 * ROW_BLOCK * PANEL
WEIGHTS_AT = PANELS_AT_ONCE * SUMS_BYTES


@compiled
def write_outputs(
    a: Product, sums: int, up_sums: int, stride: int, first_row: int, rows: int, first_output: int, count: int
) -> None:
    """Write a block of `rows` by `count` outputs. Their sums lie `stride` floats from one row to the next."""
    for row in range(rows):
        for lane in range(0, count, LANES):
            left = count - lane
            output = first_output + lane
            source = row * stride + lane
            target = (first_row + row) * a.outputs + output
            y = get(sums, source)
            if a.bias:
                y = y + load(a.bias, output, left)
            if a.up_bias:
                y = gelu(y) * (get(up_sums, source) + load(a.up_bias, output, left))
            elif a.up:
                y = silu(y) * get(up_sums, source)
            if a.residual:
                y = y + load(a.residual, target, left)
            store(a.out, target, left, y)


def blocked_product(
    stretch_of: Callable[[int], int],
    rows_at: Callable[[Product, int, int, int], int],
    fill_panel: Callable[..., None],
    add_panel: Callable[..., None],
) -> Callable[[int, int, Product, int], None]:
    """Make the routine for a product of many rows, which takes the columns a stretch at a time.

    `stretch_of` gives a stretch's length, and `rows_at` the address of a block of rows in one stretch. `fill_panel`
    lays out a panel of weights, and `add_panel` adds its products to the sums while it fetches the next.
    """

    def multiply(start: int, end: int, a: Product, scratch: int) -> None:
        """Compute the product. An item is a block of rows by a block of panels."""
        output_blocks = ceil_divide(a.outputs, a.panel_block * PANEL)
        stretch = stretch_of(a.width)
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
            for first in range(0, a.width, stretch):
                depth = min(stretch, a.width - first)
                x = rows_at(a, first_row, first, stretch)
                for slot in range(slots):
                    output = first_output + slot // sides * PANEL
                    matrix = a.up if slot % sides else a.weight
                    count = min(PANEL, a.outputs - output)
                    fill_panel(a.format, weights, matrix, output * a.width + first, a.width, count, depth)
                    next_slot = (slot + 1) % slots
                    next_output = first_output + next_slot // sides * PANEL
                    next_first = first if next_slot else first + stretch
                    upcoming = (a.up if next_slot % sides else a.weight) + size * (next_output * a.width + next_first)
                    add_panel(scratch + slot * SUMS_BYTES, x, weights, rows, depth, upcoming, size, a.width)
            for slot in range(0, slots, sides):
                output = first_output + slot // sides * PANEL
                sums = scratch + slot * SUMS_BYTES
                write_outputs(
                    a, sums, sums + SUMS_BYTES, PANEL, first_row, rows, output, min(PANEL, a.outputs - output)
                )

    return multiply
