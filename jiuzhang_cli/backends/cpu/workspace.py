"""What kernels share while they run: buffers, and the means to run an op that was not known when they were bound."""

from collections.abc import Callable

import torch
from torch import Tensor

from jiuzhang_cli.backends.cpu.encoding import Op, Opcode, kind_of
from jiuzhang_cli.backends.cpu.program import Program
from jiuzhang_cli.engine.memory import allocate
from jiuzhang_cli.engine.plan import Spec
from jiuzhang_cli.machines.packing import BLOCK_ROWS, matrix_size

# Memory costs nothing until it is touched, and a buffer that regrows strands the old one with the ops bound to it.
RESERVED_ELEMENTS = 1 << 24
# Quantised matrices are cut from blocks this large, so that even small ones lie in huge pages.
PACKING_BYTES = 64 << 20


def is_ready(weight: Tensor) -> bool:
    return weight.dtype == torch.float32 and weight.data_ptr() % 4 == 0


class Workspace:
    def __init__(self, threads: int = 1, note: Callable[[str], None] = lambda message: None) -> None:
        self.threads, self.note = threads, note
        self.buffers: dict[str, Tensor] = {}
        self.unused = allocate(0)

    def matrix(self, use: str, rows: int, columns: int) -> Tensor:
        if use not in self.buffers or len(self.buffers[use]) < rows * columns:
            self.buffers[use] = allocate(4 * max(rows * columns, RESERVED_ELEMENTS)).view(torch.float32)
        return self.buffers[use][: rows * columns].view(rows, columns)

    def run(self, *ops: Op) -> None:
        Program(ops, self.threads, self.note)()

    def transposed(self, weight: Tensor, rows: slice) -> Tensor:
        """These rows of a weight as float32 columns, good until the next call."""
        if weight.dtype != torch.uint8:
            block = weight.flatten(1)[rows]
            return (block if is_ready(block) else self.matrix("weight", *block.shape).copy_(block)).T
        block = weight[rows.start // BLOCK_ROWS : rows.stop // BLOCK_ROWS]
        out = self.matrix("weight", *matrix_size(block)[::-1])
        self.run(Op(Opcode.UNPACK, block.shape[1], (out, block, kind_of(block), *block.shape[:2]), out.nbytes))
        return out

    def quantised(self, matrix: Tensor, spec: Spec) -> Tensor:
        if len(self.unused) < spec.nbytes:
            self.unused = allocate(max(spec.nbytes, PACKING_BYTES))
        out, self.unused = self.unused[: spec.nbytes].view(spec.shape), self.unused[spec.nbytes :]
        arguments = (out, matrix, kind_of(matrix), kind_of(out), len(matrix), matrix.shape[1])
        self.run(Op(Opcode.QUANTISE, -(-len(matrix) // (2 * BLOCK_ROWS)), arguments, matrix.nbytes))
        return out
