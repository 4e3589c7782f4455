"""A run of ops as one table of integers, which a team of threads works through in a single call."""

import struct
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from jiuzhang_cli.backends.cpu.cache import Routine
from jiuzhang_cli.backends.cpu.compiled.arguments import OpHeader
from jiuzhang_cli.backends.cpu.team import Team
from jiuzhang_cli.engine.buffers import Buffer

# Less work than this is not worth handing to another core.
SMALLEST_CHUNK = 32 << 10
# Past this size, more chunks let a fast thread take over from a slow one.
LARGEST_CHUNK = 2 << 20
# The work of an op whose every item should be handed out by itself.
HEAVY = 1 << 50


class Op(NamedTuple):
    """One call of a routine, whose items the threads share."""

    routine: Routine
    arguments: tuple[Any, ...]  # one of the records in `compiled/arguments.py`
    items: int
    work: int  # roughly the bytes touched, which decides how finely the items are shared
    stream: Buffer | None = None  # read in order as the items go, so a thread that must wait can fetch ahead
    table: np.ndarray | None = None  # constants that the arguments point to, which must live as long as the op


@cache
def row_layout(record: type) -> struct.Struct:
    """Return the layout of a program's row: an op's header, and then the arguments in `record`."""
    fields = [*OpHeader.__annotations__.values(), *record.__annotations__.values()]
    return struct.Struct("".join("d" if field is float else "q" for field in fields))


def chunk_count(items: int, work: int, threads: int) -> int:
    rounds = -(-work // (threads * LARGEST_CHUNK))
    return max(1, min(items, threads * rounds, work // SMALLEST_CHUNK))


class Program:
    """A run of ops as a table, which calling it runs. Each op comes with whether it must wait for all before it."""

    def __init__(
        self, ops: Iterable[tuple[Op, bool]], team: Team, addresses: Mapping[Routine, int], owners: object
    ) -> None:
        self.team = team
        self.addresses = addresses
        self.owners = owners  # keeps alive all the memory whose addresses are in the table
        self.chunks = 0
        rows = []
        waits_for = 0
        for op, must_wait in ops:
            if must_wait:
                waits_for = self.chunks
            layout = row_layout(type(op.arguments))
            header = OpHeader(
                routine=addresses[op.routine],
                items=op.items,
                first_chunk=self.chunks,
                chunks=chunk_count(op.items, op.work, team.threads),
                waits_for=waits_for,
                stream=op.stream.address if op.stream else 0,
                stream_bytes_per_item=len(op.stream.owner) // op.items if op.stream else 0,
                nbytes=layout.size,
            )
            rows.append(layout.pack(*header, *op.arguments))
            self.chunks += header.chunks
        self.table = np.frombuffer(b"".join(rows), np.int64)
        self.address = self.table.ctypes.data

    def __call__(self) -> None:
        self.team.run(self.address, self.chunks, self.addresses)
