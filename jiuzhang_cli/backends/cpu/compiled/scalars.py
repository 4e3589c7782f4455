"""Single values in memory."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from jiuzhang_cli.backends.cpu.compiled.arguments import Format
from jiuzhang_cli.backends.cpu.compiled.language import (
    F32,
    FLOAT,
    FORMAT,
    I8,
    I16,
    I64,
    INT,
    VOID,
    Builder,
    Value,
    pointer,
    primitive,
)


@primitive(INT, INT, INT)
def read_int(builder: Builder, address: Value, index: Value) -> Value:
    return builder.load(pointer(builder, address, I64, index), typ=I64)


@primitive(VOID, INT, INT, INT)
def write_int(builder: Builder, address: Value, index: Value, value: Value) -> None:
    builder.store(value, pointer(builder, address, I64, index))


@primitive(FLOAT, INT, INT)
def read(builder: Builder, address: Value, index: Value) -> Value:
    return builder.load(pointer(builder, address, F32, index), typ=F32)


@primitive(VOID, INT, INT, FLOAT)
def write(builder: Builder, address: Value, index: Value, value: Value) -> None:
    builder.store(value, pointer(builder, address, F32, index))


@primitive(VOID, FORMAT, INT, INT, FLOAT)
def write_as(builder: Builder, format: Format, address: Value, index: Value, value: Value) -> None:
    """Write in float32, or in float16 on a processor that converts to it."""
    if format == Format.float16:
        value = builder.bitcast(builder.fptrunc(value, ir.HalfType()), I16)
    builder.store(value, pointer(builder, address, value.type, index))


def emit_stack(builder: Builder, nbytes: int) -> Value:
    """Set memory aside on the function's stack, and return its address."""
    memory = cgutils.alloca_once(builder, I8, size=nbytes, zfill=False)
    memory.align = 64
    return builder.ptrtoint(memory, I64)


def stack_floats(count: int) -> Any:
    """Make a primitive that gives the address of `count` floats on the calling function's stack."""
    return primitive(INT)(lambda builder: emit_stack(builder, 4 * count))
