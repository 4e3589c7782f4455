"""A denoiser's large matrix products, by Strassen's method."""

from collections.abc import Sequence

from jiuzhang_cli.backends.cpu.cache import Routine
from jiuzhang_cli.backends.cpu.compiled.arguments import QuarterRows
from jiuzhang_cli.backends.cpu.compiled.sizes import (
    FACTOR_STRIDE,
    PANEL,
    QUARTER_DEPTH,
    QUARTER_PANELS,
    ROW_BLOCK,
    ceil_divide,
    even_row_block,
    vector_lanes,
)
from jiuzhang_cli.backends.cpu.kernels.kernel import Operands, Regions, Work
from jiuzhang_cli.backends.cpu.kernels.products import CompiledProduct
from jiuzhang_cli.backends.cpu.processor import has_spare_adders, target_processor
from jiuzhang_cli.backends.cpu.program import HEAVY, Op
from jiuzhang_cli.engine.buffers import Buffer
from jiuzhang_cli.engine.plan import Spec

FACTORS = 7
# With less than these, adding up the quarters costs more than the eighth product would.
FEWEST_ROWS = 384
SHORTEST_SIDE = 256
# A pass takes about this many bytes of left factors, which then stay in the last level of cache.
PASS_BYTES = 8 << 20


def uses_pairs() -> bool:
    """Say whether Winograd's inner product pays. On a Zen it gains up to a tenth with AVX2, and little with AVX-512."""
    return has_spare_adders() and vector_lanes(target_processor().features) == 8


class StrassenProduct(CompiledProduct):
    """Multiplies in passes, each of which first combines some rows into the workspace."""

    routine_path = "strassen.multiply"

    def __init__(self, operands: Operands) -> None:
        super().__init__(operands)
        self.panels = ceil_divide(self.outputs if self.is_gated else self.outputs // 2, PANEL)
        self.half_rows = ceil_divide(self.rows, 2)
        self.row_block = even_row_block(self.half_rows, ROW_BLOCK)
        block = Spec((FACTORS, ceil_divide(self.width, 2 * QUARTER_DEPTH), self.row_block, FACTOR_STRIDE))
        row_blocks = min(ceil_divide(PASS_BYTES, block.nbytes), ceil_divide(self.half_rows, self.row_block))
        self.half_rows_in_a_pass = row_blocks * self.row_block
        self.regions = Regions(factors=Spec((row_blocks, *block.shape)))

    def accepts(self) -> bool:
        """Accept a denoiser's large products, and never a text's: a row's rounding depends on its partner's."""
        if not self.operands.is_denoising_step:
            return False
        is_large = self.rows >= FEWEST_ROWS and min(self.width, self.outputs) >= SHORTEST_SIDE
        has_whole_quarters = self.rows % 2 == 0 and self.width % PANEL == 0 and self.outputs % (2 * PANEL) == 0
        return is_large and has_whole_quarters and super().accepts()

    def bind(self, out: Buffer, reads: Sequence[Buffer], workspace: Buffer) -> Work:
        whole = self.arguments(out, reads)._replace(is_paired=uses_pairs())
        factors = self.regions.addresses(workspace)["factors"]
        ops = []
        for first in range(0, self.half_rows, self.half_rows_in_a_pass):
            half_rows = min(self.half_rows_in_a_pass, self.half_rows - first)
            part = self.of_rows(whole, 2 * first, 2 * half_rows)
            combining = QuarterRows(
                out=factors,
                x=part.x,
                half_rows=half_rows,
                width=self.width,
                row_block=self.row_block,
                is_paired=part.is_paired,
            )
            row_blocks = ceil_divide(half_rows, self.row_block)
            panel_block = self.even_panel_block(row_blocks, self.panels, QUARTER_PANELS)
            product = part._replace(x=factors, row_block=self.row_block, panel_block=panel_block)
            ops.append(Op(Routine("strassen.combine_rows"), combining, half_rows, 8 * half_rows * self.width))
            ops.append(Op(self.routine, product, row_blocks * ceil_divide(self.panels, panel_block), HEAVY))
        return ops
