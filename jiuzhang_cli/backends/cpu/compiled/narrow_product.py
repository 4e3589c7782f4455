"""Matrix products with few rows, which read each weight where it lies."""

from jiuzhang_cli.backends.cpu.compiled import integer_product
from jiuzhang_cli.backends.cpu.compiled.arguments import Format, Product
from jiuzhang_cli.backends.cpu.compiled.dots import STREAMED_OUTPUTS, STREAMED_ROWS, dots, streamed_dots
from jiuzhang_cli.backends.cpu.compiled.language import by_format, compiled
from jiuzhang_cli.backends.cpu.compiled.products import write_outputs
from jiuzhang_cli.backends.cpu.compiled.scalars import stack_floats
from jiuzhang_cli.backends.cpu.compiled.sizes import NARROW_ROWS, OUTPUT_BLOCK
from jiuzhang_cli.backends.cpu.compiled.vectors import element_bytes

block_of_sums = stack_floats(max(NARROW_ROWS * OUTPUT_BLOCK, STREAMED_ROWS * STREAMED_OUTPUTS))


def multiply_plain(format: Format, a: Product, first_output: int, last_output: int, scratch: int) -> None:
    sums = block_of_sums()
    up_sums = block_of_sums()
    is_streamed = a.rows <= STREAMED_ROWS
    outputs_at_once = STREAMED_OUTPUTS if is_streamed else OUTPUT_BLOCK
    for first_row in range(0, a.rows, NARROW_ROWS):
        rows = min(NARROW_ROWS, a.rows - first_row)
        x = a.x + 4 * first_row * a.width
        for output in range(first_output, last_output, outputs_at_once):
            count = min(outputs_at_once, last_output - output)
            for is_up in range(2 if a.up else 1):
                target = up_sums if is_up else sums
                stored = (a.up if is_up else a.weight) + output * a.width * element_bytes(format)
                if is_streamed:
                    streamed_dots(format, target, x, rows, stored, count, a.width)
                else:
                    dots(format, target, x, rows, stored, count, a.width)
            write_outputs(a, sums, up_sums, outputs_at_once, first_row, rows, output, count)


multiply_outputs = by_format(multiply_plain, integer_product.multiply_outputs)


@compiled
def multiply(start: int, end: int, a: Product, scratch: int) -> None:
    """Compute the product. An item is a block of outputs, for every row."""
    multiply_outputs(a.format, a, start * OUTPUT_BLOCK, min(end * OUTPUT_BLOCK, a.outputs), scratch)
