"""The products of an encoder, which has many rows and no decoding whose bits they must match."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from jiuzhang_cli.backends.cpu.cache import Routine
from jiuzhang_cli.backends.cpu.compiled import arguments
from jiuzhang_cli.backends.cpu.compiled.sizes import (
    BAND,
    BAND_ROWS,
    SCALED_ROW_EXTRA,
    WIDEST_BAND,
    ceil_divide,
    pairing,
    vector_lanes,
)
from jiuzhang_cli.backends.cpu.kernels.kernel import Operands, Regions, Work
from jiuzhang_cli.backends.cpu.kernels.products import CompiledProduct
from jiuzhang_cli.backends.cpu.kernels.rowwise import OPERATIONS
from jiuzhang_cli.backends.cpu.processor import has_spare_adders, target_processor
from jiuzhang_cli.backends.cpu.program import HEAVY, Op
from jiuzhang_cli.backends.passes.rewrites import fuse
from jiuzhang_cli.engine.buffers import Buffer
from jiuzhang_cli.engine.plan import Plan, Spec
from jiuzhang_cli.machines.packing import matrix_size


def is_readable(matrix: Spec) -> bool:
    return (matrix.format == "q8" or not matrix.is_packed) and matrix_size(matrix)[1] <= WIDEST_BAND


def fuse_activations(plan: Plan) -> Plan:
    """Make an encoder's GELU part of the product before it. Only the kernels here can do that."""
    matrices = [plan.specs[step.reads[1]] for step in plan.steps if step.machine == "linear"]
    return fuse(plan, ["gelu_linear"]) if reads_whole_texts(plan) and all(map(is_readable, matrices)) else plan


def reads_whole_texts(plan: Plan) -> bool:
    return plan.traits.by_token and not plan.traits.in_loop


class EncoderProduct(CompiledProduct):
    """Multiplies by a plain matrix. Each work item turns its weights anew, so it takes many rows."""

    machines = ("linear", "linear_add", "biased_linear_add", "gelu_linear")
    routine_path = "encoder_product.multiply"
    # The size of a work item, where that leaves every thread some.
    most_rows: ClassVar[int] = 1536
    most_outputs: ClassVar[int] = 192

    def accepts(self) -> bool:
        return reads_whole_texts(self.operands.plan) and is_readable(self.weight) and super().accepts()

    def bind(self, out: Buffer, reads: Sequence[Buffer], workspace: Buffer) -> Work:
        return [self.op(self.own_arguments(out, reads))]

    def op(self, product: arguments.EncoderProduct) -> Op:
        items = ceil_divide(self.rows, product.row_block) * ceil_divide(self.outputs, product.output_block)
        return Op(self.routine, product, items, HEAVY)

    def own_arguments(self, out: Buffer, reads: Sequence[Buffer]) -> arguments.EncoderProduct:
        row_block = BAND_ROWS * ceil_divide(self.rows, BAND_ROWS * ceil_divide(self.rows, self.most_rows))
        row_blocks = ceil_divide(self.rows, row_block)
        bands = ceil_divide(self.outputs, BAND)
        output_block = BAND * self.even_panel_block(row_blocks, bands, self.most_outputs // BAND)
        shared = self.arguments(out, reads)._asdict()
        return arguments.EncoderProduct(
            **{name: shared[name] for name in ("format", "out", "x", "weight", "bias", "residual")},
            activation=OPERATIONS["gelu", self.options["approximate"]] if self.options else 0,
            rows=self.rows,
            width=self.width,
            outputs=self.outputs,
            row_block=row_block,
            output_block=output_block,
        )


class PairedProduct(EncoderProduct):
    """The same in fewer multiplications and more additions. The rows are first scaled into the workspace."""

    routine_path = "paired_product.multiply"

    def __init__(self, operands: Operands) -> None:
        super().__init__(operands)
        self.regions = Regions(scaled=Spec((self.rows, self.width + SCALED_ROW_EXTRA)))

    def accepts(self) -> bool:
        return super().accepts() and has_spare_adders()

    def bind(self, out: Buffer, reads: Sequence[Buffer], workspace: Buffer) -> Work:
        pattern = pairing(vector_lanes(target_processor().features))
        turns, rest = divmod(self.width, len(pattern))
        signs = np.array(pattern * turns + (0,) * rest, np.float32)
        scaled = self.regions.addresses(workspace)["scaled"]
        product = self.own_arguments(out, reads)._replace(signs=signs.ctypes.data)
        scaling = Routine("paired_product.scale_rows", self.format)
        return [
            Op(scaling, product._replace(out=scaled), self.rows, 4 * self.rows * self.width, table=signs),
            self.op(product._replace(x=scaled)),
        ]


class EncoderQ8Product(EncoderProduct):
    """Multiplies by a q8 matrix, with lossy rounding. Each work item rounds its rows anew, so it takes many outputs."""

    routine_path = "encoder_q8_product.multiply"
    is_for_packed = True
    most_rows = 48
    most_outputs = 1536
