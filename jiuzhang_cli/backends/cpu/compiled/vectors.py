"""Float32 vectors, as portable LLVM operations. An `emit_` function is for use inside other primitives."""

import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from jiuzhang_cli.backends.cpu.compiled.arguments import Format
from jiuzhang_cli.backends.cpu.compiled.language import (
    F32,
    FLOAT,
    FORMAT,
    I8,
    I16,
    I32,
    I64,
    INT,
    VOID,
    Builder,
    Value,
    call,
    compiled,
    format_constant,
    pointer,
    primitive,
    smaller,
)
from jiuzhang_cli.backends.cpu.compiled.sizes import converts_float16, vector_lanes

Vector = Any  # LANES floats, inside a routine

FEATURES = numba.config.CPU_FEATURES.split(",")
LANES = vector_lanes(numba.config.CPU_FEATURES)
CONVERTS_FLOAT16 = converts_float16(numba.config.CPU_FEATURES)

FLOATS = ir.VectorType(F32, LANES)
INTS = ir.VectorType(I32, LANES)
ELEMENT_BYTES = {Format.float8_e4m3fn: 1, Format.bfloat16: 2, Format.float16: 2, Format.float32: 4}
# Adding it rounds to an integer, since a sum this large has no bits for a fraction.
ROUNDER = 1.5 * 2**23
# A scale is at least this, since even a run of zeros needs one to divide by.
LEAST_SCALE = 1e-30


class VectorType(types.Type):  # type: ignore[misc]
    pass


VECTOR = VectorType("vector")
register_model(VectorType)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, FLOATS))


def floats(value: float) -> Value:
    return FLOATS([value] * LANES)


def ints(value: int) -> Value:
    return INTS([value] * LANES)


def emit_splat(builder: Builder, value: Value, count: int = LANES) -> Value:
    lanes = ir.VectorType(value.type, count)
    first = builder.insert_element(lanes(ir.Undefined), value, I32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(I32, count)(None))


def emit_first_lanes(builder: Builder, count: Value) -> Value:
    bounded = builder.trunc(smaller(builder, count, I64(LANES)), I32)
    return builder.icmp_signed("<", INTS(list(range(LANES))), emit_splat(builder, bounded))


def emit_load(builder: Builder, format: Format, address: Value, index: Value, count: Value = None) -> Value:
    """Widen a vector of `format` to float32. Lanes from `count` on are zero, and their memory is not touched."""
    element = F32 if format == Format.float32 else ir.IntType(8 * ELEMENT_BYTES[format])
    lanes = ir.VectorType(element, LANES)
    source = builder.bitcast(pointer(builder, address, element, index), lanes.as_pointer())
    if count is None:
        stored = builder.load(source, typ=lanes, align=1)  # old safetensors files leave tensors unaligned
    else:
        intrinsic = f"llvm.masked.load.v{LANES}{element.intrinsic_name}.p0"
        stored = call(builder, intrinsic, lanes, source, I32(1), emit_first_lanes(builder, count), lanes(None))
    if format == Format.bfloat16:
        return builder.bitcast(builder.shl(builder.zext(stored, INTS), ints(16)), FLOATS)
    if format == Format.float16:
        return emit_widen_float16(builder, stored)
    if format == Format.float8_e4m3fn:
        return emit_widen_float8(builder, stored)
    return stored


def emit_widen_float8(builder: Builder, stored: Value, first: int = 0) -> Value:
    """Widen a vector of the bytes from `first` on: a sign, four bits of exponent biased by 7, and three of fraction.

    Moved into a float16, whose exponent has one more bit and is biased by 15, they spell a 256th of their value.
    """
    count = stored.type.count
    shorts = ir.VectorType(I16, count)
    moved = builder.shl(builder.sext(stored, shorts), shorts([7] * count))
    # The exponent's top bit now repeats the sign, and must be set only for NaN. That has all seven lower bits set, so
    # only there does adding one flip the top bit.
    carried = builder.add(moved, shorts([1 << 7] * count))
    halves = builder.xor(moved, builder.and_(carried, shorts([1 << 14] * count)))
    chosen = builder.shuffle_vector(halves, halves, INTS(list(range(first, first + LANES))))
    return builder.fmul(emit_widen_float16(builder, chosen), floats(256.0))


def emit_widen_float16(builder: Builder, stored: Value) -> Value:
    if CONVERTS_FLOAT16:
        return builder.fpext(builder.bitcast(stored, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
    bits = builder.zext(stored, INTS)
    unsigned = builder.and_(bits, ints(0x7FFF))
    sign = builder.shl(builder.xor(bits, unsigned), ints(16))
    is_not_finite = builder.icmp_signed(">=", unsigned, ints(0x7C00))
    exponent_change = builder.select(is_not_finite, ints(224 << 23), ints(112 << 23))
    normal = builder.add(builder.shl(unsigned, ints(13)), exponent_change)
    subnormal = builder.bitcast(builder.fmul(builder.sitofp(unsigned, FLOATS), floats(2.0**-24)), INTS)
    magnitude = builder.select(builder.icmp_signed("<", unsigned, ints(0x400)), subnormal, normal)
    return builder.bitcast(builder.or_(magnitude, sign), FLOATS)


def emit_get(builder: Builder, address: Value, index: Value, count: Value = None) -> Value:
    return emit_load(builder, Format.float32, address, index, count)


def emit_put(builder: Builder, address: Value, index: Value, value: Value) -> None:
    builder.store(value, builder.bitcast(pointer(builder, address, F32, index), value.type.as_pointer()), align=4)


def emit_fma(builder: Builder, a: Value, b: Value, c: Value) -> Value:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, a, b, c)


def emit_larger(builder: Builder, a: Value, b: Value) -> Value:
    """Choose the larger value in each lane, or `b` if either is NaN."""
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def emit_prefetch(builder: Builder, address: Value, level: int = 2) -> None:
    """Fetch a line into the first or second level of cache. A bad address is harmless."""
    is_write = I32(0)
    locality = I32(4 - level)
    is_data = I32(1)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer(builder, address, I8, I64(0)), is_write, locality, is_data)


def emit_fold(builder: Builder, value: Value, combine: Callable[[Value, Value], Value]) -> Value:
    distance = LANES // 2
    while distance:
        partners = INTS([lane ^ distance for lane in range(LANES)])
        value = combine(value, builder.shuffle_vector(value, value, partners))
        distance //= 2
    return builder.extract_element(value, I32(0))


# `load` and `store` take a count of lanes. `get` and `put` move whole vectors, for scratch memory with room for them.
load = primitive(VECTOR, INT, INT, INT)(emit_get)
get = primitive(VECTOR, INT, INT)(emit_get)
put = primitive(VOID, INT, INT, VECTOR)(emit_put)
larger = primitive(VECTOR, VECTOR, VECTOR)(emit_larger)
fma = primitive(VECTOR, VECTOR, VECTOR, VECTOR)(emit_fma)
splat = primitive(VECTOR, FLOAT)(emit_splat)
prefetch = primitive(VOID, INT)(emit_prefetch)
element_bytes = format_constant(ELEMENT_BYTES)


@primitive(VECTOR, FORMAT, INT, INT, INT)
def load_stored(builder: Builder, format: Format, address: Value, index: Value, count: Value) -> Value:
    """Load `count` lanes of a format. A whole vector takes a plain load.

    Before AVX-512, a masked load of 16 bits takes a lane at a time.
    """
    result = cgutils.alloca_once(builder, FLOATS)
    with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, partial):
        with whole:
            builder.store(emit_load(builder, format, address, index), result)
        with partial:
            builder.store(emit_load(builder, format, address, index, count), result)
    return builder.load(result)


def emit_store(builder: Builder, address: Value, index: Value, count: Value, value: Value) -> None:
    """Store `count` lanes. Masked stores are slow on some processors, so a whole vector takes a plain one."""
    element = value.type.element
    target = builder.bitcast(pointer(builder, address, element, index), value.type.as_pointer())
    with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, partial):
        with whole:
            builder.store(value, target, align=1)
        with partial:
            intrinsic = f"llvm.masked.store.v{LANES}{element.intrinsic_name}.p0"
            call(builder, intrinsic, ir.VoidType(), value, target, I32(1), emit_first_lanes(builder, count))


store = primitive(VOID, INT, INT, INT, VECTOR)(emit_store)


@primitive(VOID, FORMAT, INT, INT, INT, VECTOR)
def store_as(builder: Builder, format: Format, address: Value, index: Value, count: Value, value: Value) -> None:
    """Store `count` lanes in float32, or in float16 on a processor that converts to it."""
    if format == Format.float16:
        value = builder.bitcast(builder.fptrunc(value, ir.VectorType(ir.HalfType(), LANES)), ir.VectorType(I16, LANES))
    emit_store(builder, address, index, count, value)


@primitive(FLOAT, VECTOR)
def total(builder: Builder, value: Value) -> Value:
    return emit_fold(builder, value, builder.fadd)


@primitive(FLOAT, VECTOR)
def largest(builder: Builder, value: Value) -> Value:
    return emit_fold(builder, value, lambda a, b: emit_larger(builder, a, b))


@compiled
def copy_floats(target: int, source: int, count: int) -> None:
    for index in range(0, count, LANES):
        store(target, index, count - index, load(source, index, count - index))


@compiled
def fill(target: int, count: int, value: Vector) -> None:
    for index in range(0, count, LANES):
        store(target, index, count - index, value)


def define_operator(symbol: Any, instruction: str) -> None:
    type_callable(symbol)(lambda _: lambda a, b: VECTOR if a is b is VECTOR else None)
    lower_builtin(symbol, VECTOR, VECTOR)(lambda _, builder, __, values: getattr(builder, instruction)(*values))


define_operator(operator.add, "fadd")
define_operator(operator.sub, "fsub")
define_operator(operator.mul, "fmul")
define_operator(operator.truediv, "fdiv")
