"""Large matrix products by one level of Strassen's method, which takes seven products of quarters for eight.

The quarters of x are A11 to A22, those of the transposed weight B11 to B22, and those of the result C11 to C22:

    M1 = (A11 + A22)(B11 + B22)    M4 = A22 (B21 - B11)           C11 = M1 + M4 - M5 + M7
    M2 = (A21 + A22) B11           M5 = (A11 + A12) B22           C12 = M3 + M5
    M3 = A11 (B12 - B22)           M6 = (A21 - A11)(B11 + B12)    C21 = M2 + M4
                                   M7 = (A12 - A22)(B21 + B22)    C22 = M1 - M2 + M3 + M6

Each product is added to just one quarter's sums. After the first three, C11 and C22 both start again from
M1 - M2 + M3. At the end C11 still lacks M2 + M4 - M3 - M5, which is C21 - C12.

In a gated product, the gate's matrix is the left half of B and the other matrix is the right half.
"""

from jiuzhang_cli.backends.cpu.compiled.arguments import Format, Product, QuarterRows
from jiuzhang_cli.backends.cpu.compiled.language import (
    FORMAT,
    I64,
    INT,
    VOID,
    Builder,
    Value,
    ceil_divide,
    compiled,
    inlined,
    primitive,
)
from jiuzhang_cli.backends.cpu.compiled.paired_panels import add_paired, scale_panel, scale_row
from jiuzhang_cli.backends.cpu.compiled.panels import (
    ROW_RUN,
    clear_sums,
    emit_transposed,
    fetched_beside,
    panel_product,
)
from jiuzhang_cli.backends.cpu.compiled.products import write_outputs
from jiuzhang_cli.backends.cpu.compiled.sizes import (
    FACTOR_STRIDE,
    PANEL,
    QUARTER_DEPTH,
    QUARTER_PANELS,
    ROW_BLOCK,
    SKEW,
)
from jiuzhang_cli.backends.cpu.compiled.vectors import (
    LANES,
    VECTOR,
    element_bytes,
    emit_fma,
    emit_load,
    emit_put,
    get,
    prefetch,
    put,
    splat,
)

Q11, Q12, Q21, Q22 = range(4)
# For each product: B's first quarter, the sign of its second (0 for none), that second, and the quarter of C.
PRODUCTS = (
    (Q11, 1, Q22, Q11),
    (Q11, 0, Q11, Q21),
    (Q12, -1, Q22, Q12),
    (Q21, -1, Q11, Q21),
    (Q22, 0, Q22, Q12),
    (Q11, 1, Q12, Q22),
    (Q21, 1, Q22, Q11),
)

# A thread's scratch holds sums [panel, quarter, row, PANEL], and then one panel of weights.
SUMS_BYTES = 4 * (ROW_BLOCK * PANEL + SKEW)
WEIGHTS_AT = 4 * QUARTER_PANELS * SUMS_BYTES

multiply_panel = panel_product(row_stride=FACTOR_STRIDE, step=1, adds=True, lookahead=ROW_RUN * 4 * FACTOR_STRIDE)


def combine_rows(start: int, end: int, a: QuarterRows, scratch: int) -> None:
    """Write the seven left factors. An item is a row of the upper half, with its partner in the lower."""
    half = a.width // 2
    block_floats = a.row_block * FACTOR_STRIDE
    factor_floats = ceil_divide(half, QUARTER_DEPTH) * block_floats
    for row in range(start, end):
        upper = a.x + 4 * row * a.width
        lower = upper + 4 * a.half_rows * a.width
        factors = a.out + 4 * (row // a.row_block * len(PRODUCTS) * factor_floats + row % a.row_block * FACTOR_STRIDE)
        for column in range(0, half, LANES):
            a11, a12 = get(upper, column), get(upper, half + column)
            a21, a22 = get(lower, column), get(lower, half + column)
            target = factors + 4 * (column // QUARTER_DEPTH * block_floats + column % QUARTER_DEPTH)
            put(target, 0, a11 + a22)
            put(target, factor_floats, a21 + a22)
            put(target, 2 * factor_floats, a11)
            put(target, 3 * factor_floats, a22)
            put(target, 4 * factor_floats, a11 + a12)
            put(target, 5 * factor_floats, a21 - a11)
            put(target, 6 * factor_floats, a12 - a22)
        for block in range(half // QUARTER_DEPTH if a.is_paired else 0):
            for factor in range(len(PRODUCTS)):
                scale_row(factors + 4 * (factor * factor_floats + block * block_floats))


@inlined
def sums_at(scratch: int, panel: int, quarter: int) -> int:
    return scratch + (4 * panel + quarter) * SUMS_BYTES


@inlined
def weights_of(a: Product, quarter: int, output: int, column: int) -> int:
    """Return the address of an element of one of B's quarters."""
    size: int = element_bytes(a.format)
    right_half = a.up or a.weight + size * (a.outputs // 2) * a.width
    matrix = right_half if quarter % 2 else a.weight
    return matrix + size * (output * a.width + quarter // 2 * (a.width // 2) + column)


@primitive(VOID, FORMAT, INT, INT, VECTOR, INT, INT)
def transpose_sum(
    builder: Builder, format: Format, out: Value, first: Value, sign: Value, second: Value, stride: Value
) -> None:
    """Add `sign` times one square of weights to another, and write the result's rows as columns of a panel."""
    rows = []
    for row in range(LANES):
        index = builder.mul(stride, I64(row))
        term = emit_load(builder, format, second, index)
        rows.append(emit_fma(builder, sign, term, emit_load(builder, format, first, index)))
    for column, vector in enumerate(emit_transposed(builder, rows)):
        emit_put(builder, out, I64(column * PANEL), vector)


@compiled
def combine_weights(a: Product, scratch: int, product: int, output: int, column: int, depth: int) -> None:
    """Make a panel of a product's right factor."""
    first_quarter, sign, second_quarter, _ = PRODUCTS[product]
    for row in range(0, PANEL, LANES):
        for lane in range(0, depth, LANES):
            first = weights_of(a, first_quarter, output + row, column + lane)
            second = weights_of(a, second_quarter, output + row, column + lane)
            target = scratch + WEIGHTS_AT + 4 * (lane * PANEL + row)
            transpose_sum(a.format, target, first, splat(sign), second, a.width)


@inlined
def fetch_weights(a: Product, product: int, output: int, column: int) -> None:
    """Start to fetch one row of what `combine_weights` will read."""
    first_quarter, _, second_quarter, _ = PRODUCTS[product]
    first = weights_of(a, first_quarter, output, column)
    second = weights_of(a, second_quarter, output, column)
    for offset in range(0, element_bytes(a.format) * QUARTER_DEPTH + 1, 64):
        prefetch(first + offset)
        prefetch(second + offset)


@compiled
def add_product(a: Product, scratch: int, product: int, x: int, rows: int, first_output: int, panels: int) -> None:
    """Add one of the seven products, whose left factor is `x`. While one panel is used, the next is fetched."""
    half = a.width // 2
    for column in range(0, half, QUARTER_DEPTH):
        depth = min(QUARTER_DEPTH, half - column)
        block = x + 4 * (column // QUARTER_DEPTH) * a.row_block * FACTOR_STRIDE
        is_paired = a.is_paired and depth == QUARTER_DEPTH
        for panel in range(panels):
            combine_weights(a, scratch, product, first_output + panel * PANEL, column, depth)
            if is_paired:
                scale_panel(scratch + WEIGHTS_AT)
            next_panel = (panel + 1) % panels
            next_column = column if next_panel else column + QUARTER_DEPTH
            next_product = product
            if next_column >= half:
                next_column = 0
                next_product = (product + 1) % len(PRODUCTS)
            sums = sums_at(scratch, panel, PRODUCTS[product][3])
            for row in range(0, rows, ROW_RUN):
                for fetched in range(*fetched_beside(row, rows)):
                    fetch_weights(a, next_product, first_output + next_panel * PANEL + fetched, next_column)
                left = block + 4 * row * FACTOR_STRIDE
                if is_paired:
                    add_paired(sums + 4 * row * PANEL, left, scratch + WEIGHTS_AT, min(ROW_RUN, rows - row))
                else:
                    multiply_panel(sums + 4 * row * PANEL, left, scratch + WEIGHTS_AT, min(ROW_RUN, rows - row), depth)


@compiled
def add_gap(target: int, copy: int, plus: int, minus: int, rows: int) -> None:
    """Add `plus` less `minus` to the `target` sums, and leave the result in `copy` too."""
    for index in range(0, rows * PANEL, LANES):
        result = get(target, index) + (get(plus, index) - get(minus, index))
        put(target, index, result)
        put(copy, index, result)


@compiled
def write_half(
    a: Product, scratch: int, quarter: int, first_row: int, rows: int, first_output: int, panels: int
) -> None:
    """Write the left `quarter` and the one beside it, row by row, so that memory is met in order."""
    for row in range(rows):
        for side in range(1 if a.up else 2):
            for panel in range(panels):
                sums = sums_at(scratch, panel, quarter + side) + 4 * row * PANEL
                output = side * (a.outputs // 2) + first_output + panel * PANEL
                write_outputs(a, sums, sums + SUMS_BYTES, PANEL, first_row + row, 1, output, PANEL)


def multiply(start: int, end: int, a: Product, scratch: int) -> None:
    """Compute the product. An item is a block of rows by a block of panels, in each quarter.

    `x` is as `combine_rows` leaves it.
    """
    half_rows = a.rows // 2
    all_panels = (a.outputs if a.up else a.outputs // 2) // PANEL
    output_blocks = ceil_divide(all_panels, a.panel_block)
    factor_bytes = 4 * ceil_divide(a.width // 2, QUARTER_DEPTH) * a.row_block * FACTOR_STRIDE
    for item in range(start, end):
        first_row = item // output_blocks * a.row_block
        first_output = item % output_blocks * a.panel_block * PANEL
        rows = min(a.row_block, half_rows - first_row)
        panels = min(a.panel_block, all_panels - first_output // PANEL)
        for product in range(len(PRODUCTS)):
            if product < 3:
                for panel in range(panels):
                    clear_sums(sums_at(scratch, panel, PRODUCTS[product][3]), rows)
            x = a.x + (item // output_blocks * len(PRODUCTS) + product) * factor_bytes
            add_product(a, scratch, product, x, rows, first_output, panels)
            for panel in range(panels):
                c11, c12 = sums_at(scratch, panel, Q11), sums_at(scratch, panel, Q12)
                c21, c22 = sums_at(scratch, panel, Q21), sums_at(scratch, panel, Q22)
                if product == 2:
                    add_gap(c11, c22, c12, c21, rows)
                elif product == 6:
                    add_gap(c11, c11, c21, c12, rows)
        for half in range(2):
            write_half(a, scratch, 2 * half, half * half_rows + first_row, rows, first_output, panels)
