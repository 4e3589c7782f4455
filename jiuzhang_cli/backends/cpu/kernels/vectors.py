"""Float32 vectors for Numba, as portable LLVM operations. Memory is reached by plain integer addresses."""

import operator
import platform
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import infer_global, make_concrete_template
from numba.extending import lower_builtin, models, register_model, type_callable

from jiuzhang_cli.backends.cpu.encoding import BFLOAT16, FLOAT16, FLOAT32

_features = numba.config.CPU_FEATURES
FEATURES = set((binding.get_host_cpu_features().flatten() if _features is None else _features).split(","))
LANES = 16 if "+avx512f" in FEATURES else 8
CONVERTS_HALVES = "+f16c" in FEATURES or platform.machine().lower() in ("arm64", "aarch64")

I16, I32, I64, F32 = ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
FLOATS, INTS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
ELEMENT_BYTES = {BFLOAT16: 2, FLOAT16: 2, FLOAT32: 4}
# Least squares for the relative error of exp on [-ln(2) / 2, ln(2) / 2], highest power first.
EXP_COEFFICIENTS = (0.0082917407, 0.0419152737, 0.16667664, 0.499988969, 0.999999665, 1.00000007)
# Least squares for the normal tail past x, as exp(-x^2 / 2) times a polynomial in t = 1 / (1 + TAIL_SCALE x).
TAIL_SCALE = 0.275
TAIL_COEFFICIENTS = (-0.1143460052, 0.4499067455, -0.3276006347, 0.3312014247, 0.04320201969, 0.1176364633, 0.0)

# No fast-math: NaN must survive, and sums must not depend on the optimiser's mood.
kernel = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
inlined = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True)


class VectorType(types.Type):  # type: ignore[misc]
    pass


vector = VectorType("vector")
register_model(VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


def primitive(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *values)`, which writes LLVM instructions, callable from kernels."""

    def define(emit: Callable[..., Any]) -> Any:
        def stub() -> None: ...

        template = make_concrete_template(emit.__name__, stub, [result(*parameters)])
        infer_global(stub, types.Function(template))

        @lower_builtin(stub, *parameters)
        def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
            value = emit(builder, *values)
            return context.get_dummy_value() if result is types.void else value

        return stub

    return define


def llvm(builder: Any, name: str, result: Any, *values: Any) -> Any:
    function = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, function, name), values)


def pointer(builder: Any, address: Any, element: Any, index: Any) -> Any:
    return builder.gep(builder.inttoptr(address, element.as_pointer()), [index], source_etype=element)


def repeated(builder: Any, value: Any) -> Any:
    lanes = ir.VectorType(value.type, LANES)
    first = builder.insert_element(lanes(ir.Undefined), value, I32(0))
    return builder.shuffle_vector(first, first, INTS([0] * LANES))


def first_lanes(builder: Any, count: Any) -> Any:
    bounded = llvm(builder, "llvm.smin.i64", I64, count, I64(LANES))
    return builder.icmp_signed("<", INTS(list(range(LANES))), repeated(builder, builder.trunc(bounded, I32)))


def emit_load(builder: Any, kind: int, address: Any, index: Any, count: Any = None) -> Any:
    """Widen a vector of `kind` to float32. Lanes from `count` on are zero, and their memory is not touched."""
    element, suffix = (F32, "f32") if kind == FLOAT32 else (I16, "i16")
    lanes = ir.VectorType(element, LANES)
    source = builder.bitcast(pointer(builder, address, element, index), lanes.as_pointer())
    if count is None:
        raw = builder.load(source, typ=lanes, align=1)  # old safetensors files leave tensors unaligned
    else:
        mask = first_lanes(builder, count)
        raw = llvm(builder, f"llvm.masked.load.v{LANES}{suffix}.p0", lanes, source, I32(1), mask, lanes(None))
    if kind == BFLOAT16:
        return builder.bitcast(builder.shl(builder.zext(raw, INTS), INTS([16] * LANES)), FLOATS)
    return widened_halves(builder, raw) if kind == FLOAT16 else raw


def widened_halves(builder: Any, raw: Any) -> Any:
    if CONVERTS_HALVES:
        return builder.fpext(builder.bitcast(raw, ir.VectorType(ir.HalfType(), LANES)), FLOATS)

    def ints(value: int) -> Any:
        return INTS([value] * LANES)

    bits = builder.zext(raw, INTS)
    size = builder.and_(bits, ints(0x7FFF))
    rebias = builder.select(builder.icmp_signed(">=", size, ints(0x7C00)), ints(224 << 23), ints(112 << 23))
    normal = builder.add(builder.shl(size, ints(13)), rebias)
    subnormal = builder.bitcast(builder.fmul(builder.sitofp(size, FLOATS), FLOATS([2.0**-24] * LANES)), INTS)
    magnitude = builder.select(builder.icmp_signed("<", size, ints(0x400)), subnormal, normal)
    return builder.bitcast(builder.or_(magnitude, builder.shl(builder.xor(bits, size), ints(16))), FLOATS)


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return llvm(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, a, b, c)


def emit_prefetch(builder: Any, address: Any, level: int = 2) -> None:
    """Into the first or second level of cache. A bad address is harmless."""
    llvm(
        builder,
        "llvm.prefetch.p0",
        ir.VoidType(),
        pointer(builder, address, ir.IntType(8), I64(0)),
        I32(0),
        I32(4 - level),
        I32(1),
    )


def emit_store(builder: Any, address: Any, index: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(pointer(builder, address, F32, index), FLOATS.as_pointer()), align=4)


def emit_larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def loader(kind: int) -> Any:
    return primitive(vector, types.int64, types.int64, types.int64)(lambda b, *values: emit_load(b, kind, *values))


load, load_bfloat16, load_float16 = loader(FLOAT32), loader(BFLOAT16), loader(FLOAT16)
# Whole vectors, for scratch memory that has room for them.
get = primitive(vector, types.int64, types.int64)(lambda builder, *values: emit_load(builder, FLOAT32, *values))
put = primitive(types.void, types.int64, types.int64, vector)(emit_store)
larger = primitive(vector, vector, vector)(emit_larger)
fma = primitive(vector, vector, vector, vector)(emit_fma)
splat = primitive(vector, types.float32)(repeated)
prefetch = primitive(types.void, types.int64)(emit_prefetch)


@primitive(types.void, types.int64, types.int64, types.int64, vector)
def store(builder: Any, address: Any, index: Any, count: Any, value: Any) -> None:
    target = builder.bitcast(pointer(builder, address, F32, index), FLOATS.as_pointer())
    with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, partial):
        with whole:
            emit_store(builder, address, index, value)
        with partial:
            mask = first_lanes(builder, count)
            llvm(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), value, target, I32(4), mask)


@primitive(types.float32, vector)
def total(builder: Any, value: Any) -> Any:
    return folded(builder, value, builder.fadd)


@primitive(types.float32, vector)
def largest(builder: Any, value: Any) -> Any:
    return folded(builder, value, lambda a, b: emit_larger(builder, a, b))


def folded(builder: Any, value: Any, combine: Callable[[Any, Any], Any]) -> Any:
    for distance in (8, 4, 2, 1)[LANES == 8 :]:
        value = combine(value, builder.shuffle_vector(value, value, INTS([lane ^ distance for lane in range(LANES)])))
    return builder.extract_element(value, I32(0))


def floats(value: float) -> Any:
    return FLOATS([value] * LANES)


def emit_exp(builder: Any, x: Any) -> Any:
    """For x up to 88: 2^n times a polynomial in the remainder, within 3 ulps. NaN gives NaN.

    Below -64 it stays at exp(-64), which is nothing beside a softmax's largest weight of 1, and keeps products with it
    out of the subnormal range, where they are very slow.
    """
    x = emit_larger(builder, floats(-64.0), x)
    rounder = floats(1.5 * 2**23 + 127)  # adding it rounds to an integer, which lands biased in the low bits
    shifted = emit_fma(builder, x, floats(1.4426950408889634), rounder)
    n = builder.fsub(shifted, rounder)
    remainder = emit_fma(builder, n, floats(2.12194440e-4), emit_fma(builder, n, floats(-0.693359375), x))
    series = floats(EXP_COEFFICIENTS[0])
    for coefficient in EXP_COEFFICIENTS[1:]:
        series = emit_fma(builder, series, remainder, floats(coefficient))
    return builder.fmul(
        series, builder.bitcast(builder.shl(builder.bitcast(shifted, INTS), INTS([23] * LANES)), FLOATS)
    )


exp = primitive(vector, vector)(emit_exp)


@primitive(vector, vector)
def silu(builder: Any, x: Any) -> Any:
    falling = builder.fneg(emit_larger(builder, floats(-64.0), x))
    return builder.fdiv(x, builder.fadd(floats(1.0), emit_exp(builder, falling)))


@primitive(vector, vector)
def gelu(builder: Any, x: Any) -> Any:
    """The exact kind, x times the normal distribution's function, to float32's precision. NaN gives NaN."""
    size = llvm(builder, f"llvm.fabs.v{LANES}f32", FLOATS, x)
    t = builder.fdiv(floats(1.0), emit_fma(builder, size, floats(TAIL_SCALE), floats(1.0)))
    series = floats(TAIL_COEFFICIENTS[0])
    for coefficient in TAIL_COEFFICIENTS[1:]:
        series = emit_fma(builder, series, t, floats(coefficient))
    tail = builder.fmul(series, emit_exp(builder, builder.fmul(builder.fmul(x, x), floats(-0.5))))
    is_negative = builder.fcmp_ordered("<", x, floats(0.0))
    return builder.fmul(x, builder.select(is_negative, tail, builder.fsub(floats(1.0), tail)))


def define_operator(symbol: Any, instruction: str) -> None:
    type_callable(symbol)(lambda _: lambda a, b: vector if a is b is vector else None)
    lower_builtin(symbol, vector, vector)(lambda _, builder, __, values: getattr(builder, instruction)(*values))


for _symbol, _instruction in {
    operator.add: "fadd",
    operator.sub: "fsub",
    operator.mul: "fmul",
    operator.truediv: "fdiv",
}.items():
    define_operator(_symbol, _instruction)
