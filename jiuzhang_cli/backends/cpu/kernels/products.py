"""Matrix products on the compiled routines, with any bias, gate and residual."""

from collections.abc import Sequence
from functools import cache, cached_property
from typing import ClassVar

from jiuzhang_cli.backends.cpu.cache import Routine
from jiuzhang_cli.backends.cpu.compiled.arguments import BlockRows, Format, Product, TurnRows
from jiuzhang_cli.backends.cpu.compiled.sizes import (
    DEPTH_BLOCK,
    INTEGER_ROWS,
    LONGEST_STRETCH,
    OUTPUT_BLOCK,
    PANEL,
    PANELS_AT_ONCE,
    ROW_BLOCK,
    SCRATCH_BYTES,
    SKEW,
    WIDEST_INTEGER_ROW,
    ceil_divide,
    even_row_block,
    even_stretch,
    tile_rows,
    vector_lanes,
)
from jiuzhang_cli.backends.cpu.kernels.kernel import (
    Kernel,
    Operands,
    Regions,
    Work,
    are_float32,
    format_of,
    has_format,
)
from jiuzhang_cli.backends.cpu.processor import target_processor
from jiuzhang_cli.backends.cpu.program import HEAVY, Op
from jiuzhang_cli.engine.buffers import Buffer
from jiuzhang_cli.engine.plan import Spec
from jiuzhang_cli.machines.fused import ONLY_ON_REQUEST
from jiuzhang_cli.machines.packing import FORMATS, TILE_ROWS, lies_in_rows, matrix_size
from jiuzhang_cli.machines.products import span_spec

# What each machine reads, in order.
READS = {
    "linear": ("x", "weight", "bias"),
    "linear_add": ("x", "weight", "residual"),
    "biased_linear_add": ("x", "weight", "bias", "residual"),
    "gelu_linear": ("x", "weight", "bias"),
    "gated_linear": ("x", "weight", "up"),
    "geglu_linear": ("x", "weight", "bias"),  # the first half of each is the value's, and the second the gate's
    "swiglu_linear": ("x", "weight"),  # here the gate's half comes first
}
# A wide product takes this many rows at a time. With more, widening the weights for Torch costs too little to matter.
MOST_ROWS = 2048
# Each chunk of an integer product rounds its rows anew. With this much work for each output, that costs about 1%.
OUTPUT_WORK = 1024


@cache
def is_torch_narrow() -> bool:
    """Say whether Torch's products run at half the speed of ours, as MKL leaves AVX-512 unused on AMD's CPUs."""
    processor = target_processor()
    return processor.name.startswith("znver") and "+avx512f" in processor.features.split(",")


def narrow_routine_reads(matrix: Spec) -> bool:
    return has_format(matrix) and (not matrix.is_packed or matrix_size(matrix)[1] <= WIDEST_INTEGER_ROW)


class ProductKernel(Kernel):
    """The sizes and conditions that every kernel for a product shares."""

    machines: ClassVar[tuple[str, ...]] = tuple(machine for machine in READS if machine not in ONLY_ON_REQUEST)
    is_for_packed: ClassVar[bool] = False

    def __init__(self, operands: Operands) -> None:
        super().__init__(operands)
        self.read_names = READS[self.machine]
        self.specs = dict(zip(self.read_names, operands.reads, strict=False))
        self.weight = self.specs["weight"]
        self.is_halved = self.machine in ("geglu_linear", "swiglu_linear")
        self.is_gated = self.is_halved or "up" in self.specs
        stored_rows, self.width = matrix_size(self.weight)
        self.outputs = stored_rows // 2 if self.is_halved else stored_rows
        self.rows = self.specs["x"].level // self.width

    def accepts(self) -> bool:
        """Accept a readable weight whose halves are alike, unless a residual makes the result larger."""
        if self.operands.out.shape != (*self.specs["x"].shape[:-1], self.outputs):
            return False
        if self.is_halved and self.weight.shape[0] % 2:
            return False
        is_readable = has_format(self.weight) and self.weight.is_packed == self.is_for_packed
        return is_readable and self.specs.get("up", self.weight) == self.weight


class CompiledProduct(ProductKernel):
    routine_path: ClassVar[str]

    def accepts(self) -> bool:
        """Accept float32 operands of exact shapes, since the routines convert and broadcast nothing."""
        out = self.operands.out
        is_exact = are_float32(self.specs["x"], self.specs.get("bias")) and self.specs.get("residual", out) == out
        return is_exact and super().accepts()

    @cached_property
    def format(self) -> Format:
        return format_of(self.weight)

    @cached_property
    def routine(self) -> Routine:
        return Routine(self.routine_path, self.format)

    def arguments(self, out: Buffer, reads: Sequence[Buffer]) -> Product:
        address = {"bias": 0, "up": 0, "up_bias": 0, "residual": 0}
        for name, read in zip(self.read_names, reads, strict=False):
            address[name] = read.address
        if self.machine == "swiglu_linear":
            address["up"] = address["weight"] + self.weight.nbytes // 2
        elif self.is_halved:
            address["up"] = address["weight"]
            address["up_bias"] = address["bias"]
            address["weight"] += self.weight.nbytes // 2
            address["bias"] += 4 * self.outputs
        return Product(
            format=self.format, out=out.address, rows=self.rows, width=self.width, outputs=self.outputs, **address
        )

    def of_rows(self, whole: Product, first: int, rows: int) -> Product:
        """Narrow a product's arguments to just these rows."""
        offset = 4 * first * self.outputs
        residual = whole.residual + offset if whole.residual else 0
        return whole._replace(out=whole.out + offset, x=whole.x + 4 * first * self.width, residual=residual, rows=rows)

    def even_panel_block(self, row_blocks: int, panels: int, most: int) -> int:
        """Count the `panels` that a work item takes: up to `most`, and so that no thread is idle at the end."""
        output_blocks = ceil_divide(panels, most)
        while output_blocks * row_blocks % self.operands.threads and output_blocks < panels:
            output_blocks += 1
        return ceil_divide(panels, output_blocks)


class IntegerProduct(CompiledProduct):
    """The product of a quantised matrix and any number of rows. It rounds the inputs to bytes, which is lossy."""

    routine_path = "integer_product.multiply"
    is_for_packed = True

    def accepts(self) -> bool:
        """Accept where inputs may be rounded: always in text, as in llama.cpp, and in pictures if `quant` asked."""
        may_round = self.operands.plan.traits.by_token or not lies_in_rows(self.weight)
        return may_round and super().accepts() and narrow_routine_reads(self.weight)

    def bind(self, out: Buffer, reads: Sequence[Buffer], workspace: Buffer) -> Work:
        row_block = ceil_divide(self.rows, ceil_divide(self.rows, INTEGER_ROWS))
        row_blocks = ceil_divide(self.rows, row_block)
        items = row_blocks * ceil_divide(self.outputs, TILE_ROWS)
        work = self.weight.nbytes if self.rows == 1 else row_blocks * self.outputs * OUTPUT_WORK
        product = self.arguments(out, reads)._replace(row_block=row_block)
        return [Op(self.routine, product, items, work, stream=reads[1] if row_blocks == 1 else None)]


class NarrowProduct(CompiledProduct):
    """A product of few rows, where the time goes on reading the weights."""

    routine_path = "narrow_product.multiply"

    def __init__(self, operands: Operands) -> None:
        super().__init__(operands)
        self.items = ceil_divide(self.outputs, OUTPUT_BLOCK)
        self.work = self.weight.nbytes * (2 if "up" in self.specs else 1)

    def accepts(self) -> bool:
        return not self.operands.has_many_rows and super().accepts()

    def bind(self, out: Buffer, reads: Sequence[Buffer], workspace: Buffer) -> Work:
        return [Op(self.routine, self.arguments(out, reads), self.items, self.work, stream=reads[1])]


class WideProduct(CompiledProduct):
    """A product of many rows, where the time goes on arithmetic. They are first copied into blocks."""

    routine_path = "wide_product.multiply"
    rotated = 0

    def __init__(self, operands: Operands) -> None:
        super().__init__(operands)
        self.rows_at_once = ceil_divide(self.rows, ceil_divide(self.rows, MOST_ROWS))
        row_blocks = ceil_divide(self.rows_at_once, ROW_BLOCK)
        self.row_block = even_row_block(self.rows_at_once, ROW_BLOCK)
        self.panels = ceil_divide(self.outputs, PANEL)
        self.panel_block = self.even_panel_block(row_blocks, self.panels, PANELS_AT_ONCE // (2 if self.is_gated else 1))
        depth_blocks = ceil_divide(self.width, DEPTH_BLOCK)
        self.regions = Regions(blocked=Spec((row_blocks, depth_blocks, self.row_block, DEPTH_BLOCK)))

    def accepts(self) -> bool:
        suits_torch = self.rows > MOST_ROWS or self.weight.dtype == "float32"
        return super().accepts() and (not suits_torch or is_torch_narrow())

    def bind(self, out: Buffer, reads: Sequence[Buffer], workspace: Buffer) -> Work:
        whole = self.arguments(out, reads)
        blocked = self.regions.addresses(workspace)["blocked"]
        ops = []
        for first in range(0, self.rows, self.rows_at_once):
            rows = min(self.rows_at_once, self.rows - first)
            part = self.of_rows(whole, first, rows)
            blocking = BlockRows(
                out=blocked, x=part.x, width=self.width, row_block=self.row_block, rotated=self.rotated
            )
            product = part._replace(x=blocked, row_block=self.row_block, panel_block=self.panel_block)
            items = ceil_divide(rows, self.row_block) * ceil_divide(self.panels, self.panel_block)
            ops.append(Op(Routine("wide_product.block_rows"), blocking, rows, 4 * rows * self.width))
            ops.append(Op(self.routine, product, items, HEAVY))
        return ops


class OrderedProduct(CompiledProduct):
    """Multiplies many rows of a text model, to the very bits that a narrow product gives."""

    routine_path = "ordered_product.multiply"

    def __init__(self, operands: Operands) -> None:
        super().__init__(operands)
        lanes = vector_lanes(target_processor().features)
        self.tile_rows = tile_rows(lanes)
        self.tiles = ceil_divide(self.rows, self.tile_rows)
        self.row_blocks = ceil_divide(self.rows, ROW_BLOCK)
        self.panels = ceil_divide(self.outputs, PANEL)
        most_panels = PANELS_AT_ONCE // (2 if self.is_gated else 1)
        self.panel_block = self.even_panel_block(self.row_blocks, self.panels, most_panels)
        stretches = ceil_divide(self.width, even_stretch(self.width))
        self.regions = Regions(turned=Spec((stretches, self.tiles, lanes, LONGEST_STRETCH + SKEW)))

    def accepts(self) -> bool:
        return self.operands.plan.traits.by_token and super().accepts()

    def bind(self, out: Buffer, reads: Sequence[Buffer], workspace: Buffer) -> Work:
        whole = self.arguments(out, reads)
        turned = self.regions.addresses(workspace)["turned"]
        turning = TurnRows(out=turned, x=whole.x, rows=self.rows, width=self.width)
        row_block = self.tile_rows * ceil_divide(self.tiles, self.row_blocks)
        product = whole._replace(x=turned, row_block=row_block, panel_block=self.panel_block)
        items = ceil_divide(self.rows, row_block) * ceil_divide(self.panels, self.panel_block)
        return [
            Op(Routine("ordered_product.turn_rows"), turning, self.tiles, 4 * self.rows * self.width),
            Op(self.routine, product, items, HEAVY),
        ]


class UnpackingProduct(WideProduct):
    """The exact product with a quantised matrix. To rotate the inputs is cheaper than to undo the matrix's rotation."""

    is_for_packed = True

    def __init__(self, operands: Operands) -> None:
        super().__init__(operands)
        if self.weight.is_packed:
            self.rotated = FORMATS[self.weight.format].block.rotated

    def accepts(self) -> bool:
        row_fits_scratch = 4 * self.width <= SCRATCH_BYTES
        return lies_in_rows(self.weight) and row_fits_scratch and CompiledProduct.accepts(self)


class PartialProduct(Kernel):
    """Multiplies one row by spans of a matrix. Each span is a product of its own, which fills part of the output."""

    machines = ("partial_linear",)

    def __init__(self, operands: Operands) -> None:
        super().__init__(operands)
        x, weight = operands.reads
        kind = IntegerProduct if weight.is_packed else NarrowProduct
        step = operands.step._replace(machine="linear", attributes=())
        self.products = []
        for start, end in self.options["spans"]:
            out = Spec((*x.shape[:-1], end - start))
            reads = (x, span_spec(weight, end - start))
            self.products.append(kind(operands._replace(step=step, out=out, reads=reads)))

    def accepts(self) -> bool:
        return all(product.rows == 1 and product.accepts() for product in self.products)

    def bind(self, out: Buffer, reads: Sequence[Buffer], workspace: Buffer) -> Work:
        x, weight = reads
        rows, _ = matrix_size(weight.spec)
        work: Work = []
        filled = 0
        for (start, _), product in zip(self.options["spans"], self.products, strict=True):
            stretch = out.view(product.operands.out, filled)
            span = weight.view(product.weight, start * weight.nbytes // rows)
            work = [*work, *product.bind(stretch, [x, span], workspace)]
            filled += stretch.nbytes
        return work
