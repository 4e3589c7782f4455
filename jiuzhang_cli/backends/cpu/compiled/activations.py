"""The exponential, and the activations that are made from it. All give NaN for NaN."""

import math
from collections.abc import Sequence

from jiuzhang_cli.backends.cpu.compiled.language import Builder, Value, call, primitive
from jiuzhang_cli.backends.cpu.compiled.vectors import (
    FLOATS,
    INTS,
    LANES,
    ROUNDER,
    VECTOR,
    emit_fma,
    emit_larger,
    floats,
    ints,
)

# Least squares for the relative error of exp on [-ln(2) / 2, ln(2) / 2], highest power first.
# exp(0) is exactly 1, so that a block of keys which a query cannot see changes no bit of its running softmax.
EXP_COEFFICIENTS = (0.0082917407, 0.0419152737, 0.16667664, 0.499988969, 0.999999665, 1.0)
LN_2 = math.log(2)
# The same for 2^x on [-1/2, 1/2].
POWER_COEFFICIENTS = [coefficient * LN_2 ** (5 - place) for place, coefficient in enumerate(EXP_COEFFICIENTS)]
# Adding it rounds to an integer, which lands biased in the low bits.
BIASED_ROUNDER = ROUNDER + 127
LEAST_EXPONENT = -64.0
# Least squares for the normal tail past x, as exp(-x^2 / 2) times a polynomial in t = 1 / (1 + TAIL_SCALE x).
TAIL_SCALE = 0.275
TAIL_COEFFICIENTS = (-0.1143460052, 0.4499067455, -0.3276006347, 0.3312014247, 0.04320201969, 0.1176364633, 0.0)
# The tanh kind of GELU is x times the sigmoid of x (TANH_LINEAR + TANH_CUBIC x^2).
TANH_LINEAR = 2 * 0.7978845608028654
TANH_CUBIC = 0.044715 * TANH_LINEAR


def emit_polynomial(builder: Builder, coefficients: Sequence[float], x: Value) -> Value:
    result = floats(coefficients[0])
    for coefficient in coefficients[1:]:
        result = emit_fma(builder, result, x, floats(coefficient))
    return result


def emit_whole_power(builder: Builder, shifted: Value) -> Value:
    """Make 2^n from n + BIASED_ROUNDER."""
    return builder.bitcast(builder.shl(builder.bitcast(shifted, INTS), ints(23)), FLOATS)


def emit_exp(builder: Builder, x: Value) -> Value:
    """Compute exp(x) for x up to 88, as 2^n times a polynomial in the remainder, within 3 ulps.

    Below -64 it stays at exp(-64), which is nothing beside a softmax's largest weight of 1, and keeps products with it
    out of the subnormal range, where they are very slow.
    """
    x = emit_larger(builder, floats(LEAST_EXPONENT), x)
    rounder = floats(BIASED_ROUNDER)
    shifted = emit_fma(builder, x, floats(1.4426950408889634), rounder)
    n = builder.fsub(shifted, rounder)
    remainder = emit_fma(builder, n, floats(-0.693359375), x)  # ln(2) is taken away in two parts, for precision
    remainder = emit_fma(builder, n, floats(2.12194440e-4), remainder)
    return builder.fmul(emit_polynomial(builder, EXP_COEFFICIENTS, remainder), emit_whole_power(builder, shifted))


def emit_powers_of_two(builder: Builder, exponents: Sequence[Value]) -> list[Value]:
    """Compute 2^x as `emit_exp` does exp(x), with fewer multiplications.

    The vectors go in step, so that their latencies overlap.
    """
    rounder = floats(BIASED_ROUNDER)
    bounded = [emit_larger(builder, floats(LEAST_EXPONENT / LN_2), x) for x in exponents]
    shifted = [builder.fadd(x, rounder) for x in bounded]
    wholes = [builder.fsub(x, rounder) for x in shifted]
    remainders = list(map(builder.fsub, bounded, wholes))
    powers = [floats(POWER_COEFFICIENTS[0])] * len(exponents)
    for coefficient in POWER_COEFFICIENTS[1:]:
        powers = [emit_fma(builder, y, x, floats(coefficient)) for y, x in zip(powers, remainders, strict=True)]
    return [builder.fmul(y, emit_whole_power(builder, x)) for y, x in zip(powers, shifted, strict=True)]


def emit_times_sigmoid(builder: Builder, x: Value, gate: Value) -> Value:
    exponent = builder.fneg(emit_larger(builder, floats(-64.0), gate))
    return builder.fdiv(x, builder.fadd(floats(1.0), emit_exp(builder, exponent)))


exp = primitive(VECTOR, VECTOR)(emit_exp)
power_of_two = primitive(VECTOR, VECTOR)(lambda builder, x: emit_powers_of_two(builder, [x])[0])
times_sigmoid = primitive(VECTOR, VECTOR, VECTOR)(emit_times_sigmoid)


@primitive(VECTOR, VECTOR)
def silu(builder: Builder, x: Value) -> Value:
    return emit_times_sigmoid(builder, x, x)


@primitive(VECTOR, VECTOR, VECTOR, VECTOR, VECTOR)
def clamped_gate(builder: Builder, gate: Value, up: Value, limit: Value, gain: Value) -> Value:
    """Compute the function of that name in `machines/experts.py`."""

    def capped(x: Value) -> Value:
        return builder.select(builder.fcmp_ordered(">", x, limit), limit, x)

    gate = capped(gate)
    up = emit_larger(builder, builder.fneg(limit), capped(up))
    return builder.fmul(builder.fadd(up, floats(1.0)), emit_times_sigmoid(builder, gate, builder.fmul(gate, gain)))


@primitive(VECTOR, VECTOR)
def tanh_gelu(builder: Builder, x: Value) -> Value:
    slope = emit_fma(builder, builder.fmul(x, x), floats(TANH_CUBIC), floats(TANH_LINEAR))
    return emit_times_sigmoid(builder, x, builder.fmul(x, slope))


@primitive(VECTOR, VECTOR)
def gelu(builder: Builder, x: Value) -> Value:
    """Compute the exact GELU, x times the normal distribution's function, to float32's precision."""
    size = call(builder, f"llvm.fabs.v{LANES}f32", FLOATS, x)
    t = builder.fdiv(floats(1.0), emit_fma(builder, size, floats(TAIL_SCALE), floats(1.0)))
    bell = emit_exp(builder, builder.fmul(builder.fmul(x, x), floats(-0.5)))
    tail = builder.fmul(emit_polynomial(builder, TAIL_COEFFICIENTS, t), bell)
    is_negative = builder.fcmp_ordered("<", x, floats(0.0))
    return builder.fmul(x, builder.select(is_negative, tail, builder.fsub(floats(1.0), tail)))
