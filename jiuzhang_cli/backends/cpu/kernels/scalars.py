"""Single words of memory, and the atomic operations that threads meet on."""

import os
import platform
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from jiuzhang_cli.backends.cpu.kernels.vectors import F32, I64, llvm, pointer, primitive
from jiuzhang_cli.backends.cpu.program import ARGUMENT_WORDS


@primitive(types.int64, types.int64, types.int64)
def word(builder: Any, address: Any, index: Any) -> Any:
    return builder.load(pointer(builder, address, I64, index), typ=I64)


@primitive(types.UniTuple(types.int64, ARGUMENT_WORDS), types.int64)
def arguments(builder: Any, address: Any) -> Any:
    """An op's arguments, to be sliced. The loads that a kernel does not use are optimised away."""
    words = [builder.load(pointer(builder, address, I64, I64(index)), typ=I64) for index in range(ARGUMENT_WORDS)]
    return cgutils.pack_array(builder, words)


@primitive(types.float32, types.int64, types.int64)
def read(builder: Any, address: Any, index: Any) -> Any:
    return builder.load(pointer(builder, address, F32, index), typ=F32)


@primitive(types.void, types.int64, types.int64, types.float32)
def write(builder: Any, address: Any, index: Any, value: Any) -> None:
    builder.store(value, pointer(builder, address, F32, index))


@primitive(types.float64, types.int64)
def from_bits(builder: Any, bits: Any) -> Any:
    return builder.bitcast(bits, ir.DoubleType())


def stack_floats(count: int) -> Any:
    """A call that gives the address of `count` floats on the calling kernel's stack."""

    @primitive(types.int64)
    def allocate(builder: Any) -> Any:
        memory = cgutils.alloca_once(builder, F32, size=count, zfill=False)
        memory.align = 64
        return builder.ptrtoint(memory, I64)

    return allocate


@primitive(types.int64, types.int64, types.int64)
def increment(builder: Any, address: Any, index: Any) -> Any:
    """Gives the value before."""
    return builder.atomic_rmw("add", pointer(builder, address, I64, index), I64(1), "acq_rel")


@primitive(types.int64, types.int64, types.int64)
def shared_word(builder: Any, address: Any, index: Any) -> Any:
    return builder.load_atomic(pointer(builder, address, I64, index), "acquire", 8, typ=I64)


@primitive(types.void)
def pause(builder: Any) -> None:
    if platform.machine().lower() in ("x86_64", "amd64"):
        llvm(builder, "llvm.x86.sse2.pause", ir.VoidType())


@primitive(types.void)
def yield_core(builder: Any) -> None:
    if os.name == "posix":
        llvm(builder, "sched_yield", ir.IntType(32))
