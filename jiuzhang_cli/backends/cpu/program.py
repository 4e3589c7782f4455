"""A run of steps as one integer matrix, which all threads walk together inside a single parallel region.

Each op is cut into chunks, and all chunks are numbered in order. A thread draws the next number, waits until the chunks
that it depends on are done, and runs it. No thread waits for another to arrive, so any number of them will finish.
"""

import ctypes
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jiuzhang_cli.backends.cpu.encoding import Op
from jiuzhang_cli.engine.memory import allocate
from jiuzhang_cli.system import resident_bytes

# Words 0, 8 and 16 of the header sit on separate cache lines, as different threads hammer them.
DRAWN, DONE, TOTAL, JOINED, SCRATCH, HEADER_WORDS = 0, 8, 16, 1, 17, 24
# Each thread that joins takes the next piece of the scratch memory.
SCRATCH_BYTES = 1 << 20
# A row is: opcode, items, first chunk, chunks, chunks that must be done first, the stream's address and
# its bytes per item, and then the arguments.
ROW_WORDS, ARGUMENT_WORDS = 24, 17
# Less work than this is not worth handing to another core.
SMALLEST_CHUNK = 32 << 10
# Past this size, more chunks let a fast thread take over from a slow one.
LARGEST_CHUNK = 2 << 20

Span = tuple[int, int]


def span(tensor: Tensor) -> Span:
    return tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes


def overlap(these: Sequence[Span], those: Sequence[Span]) -> bool:
    return any(start < other_end and other_start < end for start, end in these for other_start, other_end in those)


def chunk_count(op: Op, threads: int) -> int:
    rounds = -(-op.work // (threads * LARGEST_CHUNK))
    return max(1, min(op.items, threads * rounds, op.work // SMALLEST_CHUNK))


def matrix(ops: Sequence[Op], threads: int) -> np.ndarray:
    """Neighbouring ops that share no memory, such as the q, k and v products, run with no wait between them."""
    words, chunks, needed = [0] * HEADER_WORDS, 0, 0
    read: list[Span] = []
    written: list[Span] = []
    for op in ops:
        writes, *reads = (span(argument) for argument in op.arguments if isinstance(argument, Tensor))
        if overlap([writes, *reads], written) or overlap([writes], read):
            needed, read, written = chunks, [], []
        read += reads
        written.append(writes)
        arguments = [a.data_ptr() if isinstance(a, Tensor) else a or 0 for a in op.arguments]
        stream = (0, 0) if op.stream is None else (op.stream.data_ptr(), op.stream.nbytes // op.items)
        row = [op.opcode, op.items, chunks, chunk_count(op, threads), needed, *stream, *arguments]
        words += row + [0] * (ROW_WORDS - len(row))
        chunks += row[3]
    words[TOTAL] = chunks
    return np.array(words, dtype=np.int64)


@cache
def team(threads: int) -> Callable[[int, int], object]:
    """A call that runs the C function at an address, with one argument, on every thread.

    It borrows Torch's own OpenMP threads where it can, because a second pool of spinning threads would starve them.
    """
    if parallel := getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None):
        parallel.argtypes, parallel.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
        return lambda function, argument: parallel(function, argument, threads, 0)
    return python_team(threads)


def python_team(threads: int) -> Callable[[int, int], object]:
    pool, callable_at = ThreadPoolExecutor(threads), ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    return lambda function, argument: list(pool.map(callable_at(function), [argument] * threads))


@cache
def scratch(threads: int) -> Tensor:
    return allocate(threads * SCRATCH_BYTES)


class Walker:
    """The compiled kernels' entry point. The first program loads it, so a run with none never imports Numba."""

    function: Any = None
    nbytes = 0  # the resident memory that loading took

    def address(self, note: Callable[[str], None]) -> int:
        if self.function is None:
            before = resident_bytes()
            from jiuzhang_cli.backends.cpu.kernels import compiled_walker

            self.function = compiled_walker(note)
            self.nbytes = resident_bytes() - before
        return int(self.function.address)


WALKER = Walker()


class Program:
    def __init__(self, ops: Sequence[Op], threads: int, note: Callable[[str], None]) -> None:
        self.ops = ops  # keeps alive every tensor whose address is in the matrix
        self.words = matrix(ops, threads)
        self.words[SCRATCH] = scratch(threads).data_ptr()
        self.walk = partial(team(threads if self.words[TOTAL] > 1 else 1), WALKER.address(note), self.words.ctypes.data)

    def __call__(self) -> None:
        self.words[DRAWN] = self.words[DONE] = self.words[JOINED] = 0
        self.walk()
