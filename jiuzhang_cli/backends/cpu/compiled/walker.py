"""The loop in which a team's threads run a program.

Each op is cut into chunks, and all chunks are numbered in order. A thread draws the next number, waits until the chunks
that it depends on are done, and runs it. No thread waits for another to arrive, so any number of them will finish.
A thread reads the program only while it holds a chunk, so a late one can never touch a program that has ended.
"""

import platform
import time

from llvmlite import ir
from numba.core import cgutils

from jiuzhang_cli.backends.cpu.compiled.arguments import OpHeader
from jiuzhang_cli.backends.cpu.compiled.language import (
    I32,
    I64,
    INT,
    VOID,
    Builder,
    Value,
    call,
    compiled,
    pointer,
    primitive,
    record_type,
)
from jiuzhang_cli.backends.cpu.compiled.scalars import read_int
from jiuzhang_cli.backends.cpu.compiled.sizes import (
    CHUNKS,
    DONE,
    JOINED,
    PROGRAM,
    RUNS,
    SCRATCH,
    SCRATCH_BYTES,
    UNDRAWN,
)
from jiuzhang_cli.backends.cpu.compiled.vectors import prefetch


@primitive(INT, INT, INT, INT)
def atomic_add(builder: Builder, address: Value, index: Value, amount: Value) -> Value:
    """Add to a word atomically, and return its value before."""
    return builder.atomic_rmw("add", pointer(builder, address, I64, index), amount, "acq_rel")


@primitive(INT, INT, INT)
def atomic_read(builder: Builder, address: Value, index: Value) -> Value:
    return builder.load_atomic(pointer(builder, address, I64, index), "acquire", 8, typ=I64)


@primitive(VOID, INT, INT, INT)
def atomic_write(builder: Builder, address: Value, index: Value, value: Value) -> None:
    builder.atomic_rmw("xchg", pointer(builder, address, I64, index), value, "acq_rel")


@primitive(VOID)
def pause(builder: Builder) -> None:
    """Wait for some nanoseconds. ARM's `yield` takes no time on most cores, so a pipeline flush stands in for it."""
    machine = platform.machine().lower()
    if machine in ("x86_64", "amd64"):
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())
    elif machine in ("arm64", "aarch64"):
        whole_system = I32(15)
        call(builder, "llvm.aarch64.isb", ir.VoidType(), whole_system)


@primitive(VOID)
def yield_core(builder: Builder) -> None:
    call(builder, "sched_yield", I32)


@primitive(INT)
def nanoseconds(builder: Builder) -> Value:
    timespec = ir.LiteralStructType([I64, I64])
    now = cgutils.alloca_once(builder, timespec)
    call(builder, "clock_gettime", I32, I32(time.CLOCK_MONOTONIC), now)
    seconds, fraction = cgutils.unpack_tuple(builder, builder.load(now), 2)
    return builder.add(builder.mul(seconds, I64(10**9)), fraction)


# After this many spins the awaited thread may have lost its core, perhaps to this one.
SPINS = 500
# If offering the core to others takes this many nanoseconds, another thread wanted it.
SLOW_YIELD = 200_000
# A worker waits this many nanoseconds for another program, which is enough for a token to be sampled.
IDLE_SPIN = 1_000_000
FETCHED_WHILE_WAITING = 256 << 10

HEADER_WORDS = len(OpHeader._fields)


@primitive(record_type(OpHeader), INT)
def read_header(builder: Builder, address: Value) -> Value:
    words = ir.ArrayType(I64, HEADER_WORDS)
    return builder.load(builder.inttoptr(address, words.as_pointer()), typ=words)


@primitive(VOID, INT, INT, INT, INT, INT)
def call_routine(builder: Builder, routine: Value, *arguments: Value) -> None:
    signature = ir.FunctionType(I64, [I64] * len(arguments))
    builder.call(builder.inttoptr(routine, signature.as_pointer()), arguments)


@compiled
def give_way(spins: int) -> bool:
    """Take one turn of a wait, and tell whether another thread took the core meanwhile."""
    pause()
    if spins < SPINS:
        return False
    before = nanoseconds()
    yield_core()
    return bool(nanoseconds() - before > SLOW_YIELD)


@compiled
def wait_for(team: int, chunks: int, ahead: int, fetch_end: int) -> bool:
    """Wait until so many chunks are done, fetching memory meanwhile. Return whether the core is shared."""
    spins = 0
    is_shared = False
    while atomic_read(team, DONE) < chunks:
        if ahead < fetch_end:
            for line in range(0, 1024, 64):
                prefetch(ahead + line)
            ahead += 1024
        else:
            is_shared |= give_way(spins)
            spins += 1
    return is_shared


@compiled
def work(team: int, thread: int, may_leave: bool) -> bool:
    """Run chunks until none is left. A thread that `may_leave` stops early, and returns True, if its core is shared."""
    scratch = read_int(team, SCRATCH) + thread * SCRATCH_BYTES
    run = -1
    address = 0
    while True:
        undrawn = atomic_add(team, UNDRAWN, -1)
        if undrawn <= 0:
            return False
        if run != read_int(team, RUNS):
            run = read_int(team, RUNS)
            address = read_int(team, PROGRAM)
        chunk = read_int(team, CHUNKS) - undrawn
        op = read_header(address)
        while chunk >= op.first_chunk + op.chunks:
            address += op.nbytes
            op = read_header(address)
        start = op.items * (chunk - op.first_chunk) // op.chunks
        end = op.items * (chunk - op.first_chunk + 1) // op.chunks
        ahead = op.stream + start * op.stream_bytes_per_item
        fetch_end = ahead + min((end - start) * op.stream_bytes_per_item, FETCHED_WHILE_WAITING)
        is_shared = wait_for(team, op.waits_for, ahead, fetch_end)
        call_routine(op.routine, start, end, address + 8 * HEADER_WORDS, scratch)
        atomic_add(team, DONE, 1)
        if is_shared and may_leave:
            return True


def lead(team: int) -> None:
    """Start the program, work on it, and return when all of it is done."""
    chunks = read_int(team, CHUNKS)
    atomic_write(team, UNDRAWN, chunks)
    work(team, 0, False)
    wait_for(team, chunks, 0, 0)


def assist(team: int, thread: int) -> int:
    """Work on programs as they come. Return 0 when none has come for a while, or 1 on finding the core shared."""
    spins = 0
    idle_since = nanoseconds()
    while nanoseconds() - idle_since < IDLE_SPIN:
        if atomic_read(team, UNDRAWN) > 0:
            if work(team, thread, True):
                return 1
            spins = 0
            idle_since = nanoseconds()
        elif give_way(spins):
            return 1
        spins += 1
    return 0


def join(team: int) -> None:
    """Work on the program, as one of OpenMP's threads. The end of their parallel region waits for them all."""
    work(team, atomic_add(team, JOINED, 1), False)
