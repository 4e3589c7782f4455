"""Quantising a matrix for `quant`, or putting a file's quantised one into tiles, on the compiled routines."""

from collections.abc import Callable
from math import gcd

from jiuzhang_cli.backends.cpu.cache import Routine, load
from jiuzhang_cli.backends.cpu.compiled.arguments import Pack
from jiuzhang_cli.backends.cpu.compiled.sizes import PANEL, ceil_divide
from jiuzhang_cli.backends.cpu.kernels.kernel import format_of
from jiuzhang_cli.backends.cpu.program import Op, Program
from jiuzhang_cli.backends.cpu.team import OwnTeam
from jiuzhang_cli.engine.buffers import Buffer, Piece
from jiuzhang_cli.engine.memory import aligned_zeros
from jiuzhang_cli.engine.plan import Spec
from jiuzhang_cli.machines.blocks import SCALED_BLOCKS
from jiuzhang_cli.machines.packing import TILE_ROWS, matrix_size, widened

# Quantised matrices are cut from blocks this large, so that even small ones lie in huge pages.
PACKING_BYTES = 64 << 20
# At most so many rows at a time are unpacked, to be quantised in another way.
REPACKED_ROWS = 256


class Packer:
    def __init__(self, threads: int, note: Callable[[str], None]) -> None:
        self.team = OwnTeam(threads)
        self.note = note
        self.unused = aligned_zeros(0)

    def pack(self, matrix: Buffer, spec: Spec) -> Buffer:
        """Convert a matrix to the format of `spec`, which `packed_spec` or `tiled_spec` gave."""
        if len(self.unused) < spec.nbytes:
            self.unused = aligned_zeros(max(spec.nbytes, PACKING_BYTES))
        out = Buffer(spec, self.unused[: spec.nbytes])
        self.unused = self.unused[spec.nbytes :]
        if matrix.spec.format not in SCALED_BLOCKS:
            self._fill(out, matrix)
            return out
        rows, _ = matrix_size(matrix)
        count = rows // gcd(rows, REPACKED_ROWS)
        for number in range(count):
            piece = Piece(number, count)
            self._fill(piece.of(out), Buffer.of(widened(piece.of(matrix))))
        return out

    def _fill(self, out: Buffer, matrix: Buffer) -> None:
        rows, width = matrix_size(matrix)
        arguments = Pack(
            format=format_of(matrix.spec),
            out=out.address,
            matrix=matrix.address,
            to_q4=out.spec.format == "q4",
            rows=rows,
            width=width,
        )
        path, item_rows = ("tiles.arrange", TILE_ROWS) if matrix.spec.is_packed else ("quantiser.pack", PANEL)
        op = Op(Routine(path, arguments.format), arguments, ceil_divide(rows, item_rows), matrix.nbytes)
        addresses = load([op.routine, *self.team.routines], self.team.threads, self.note)
        Program([(op, False)], self.team, addresses, owners=(matrix, out))()
