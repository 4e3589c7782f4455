"""The primitives with which threads meet and wait."""

import platform
import time

from llvmlite import ir
from numba.core import cgutils

from jiuzhang_cli.backends.cpu.compiled.language import I32, I64, INT, VOID, Builder, Value, call, pointer, primitive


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
