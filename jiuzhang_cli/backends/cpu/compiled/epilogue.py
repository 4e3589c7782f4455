"""What happens to a product's sums on their way out: a bias, a gate and a residual."""

from jiuzhang_cli.backends.cpu.compiled.activations import gelu, silu
from jiuzhang_cli.backends.cpu.compiled.arguments import Product
from jiuzhang_cli.backends.cpu.compiled.language import compiled
from jiuzhang_cli.backends.cpu.compiled.vectors import LANES, get, load, store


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
