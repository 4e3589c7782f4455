"""Kinds of float that files hold and no machine works in, and how each becomes one that they do."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from jiuzhang_cli.engine.buffers import Buffer
from jiuzhang_cli.engine.plan import Spec


class Cast(NamedTuple):
    stored_width: int  # in bytes
    dtype: str  # of the result
    decode: Callable[[np.ndarray], np.ndarray]  # from the stored bytes


def cast(buffer: Buffer, spec: Spec) -> Buffer:
    values = CASTS[buffer.dtype].decode(buffer.owner)
    return Buffer(spec, values.view(np.uint8))


def _from_float64(stored: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return stored.view(np.float64).astype(np.float32)


def _from_e5m2(stored: np.ndarray) -> np.ndarray:
    """Widen this 8-bit float, which is the high byte of a float16."""
    bits = stored.astype(np.uint16)
    bits <<= 8
    return bits.view(np.float16)


def _from_e4m3(stored: np.ndarray) -> np.ndarray:
    values: np.ndarray = _e4m3_values()[stored]
    return values


@cache
def _e4m3_values() -> np.ndarray:
    """List the value of each byte, which is a sign, four bits of exponent biased by 7, and three bits of fraction."""
    exponent, fraction = np.divmod(np.arange(128), 8)
    subnormal = fraction / 8 * 2.0**-6
    normal = (1 + fraction / 8) * 2.0 ** (exponent - 7)
    positive = np.where(exponent == 0, subnormal, normal)
    positive[-1] = np.nan  # the format has no infinity
    return np.concatenate([positive, -positive]).astype(np.float16)


# float16 holds every 8-bit float exactly.
CASTS = {
    "float64": Cast(8, "float32", _from_float64),
    "float8_e4m3fn": Cast(1, "float16", _from_e4m3),
    "float8_e5m2": Cast(1, "float16", _from_e5m2),
}
