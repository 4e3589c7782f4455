"""How each quantised type stores a block: some neighbouring values of one row of a matrix.

Every type is the same sum, and differs only in where its numbers lie:

    value = fraction * scale * subscale * integer + offset * suboffset

The scale and the offset are floats, one of each for the block. The subscales and suboffsets are small integers,
each for an equal part of the block, and the fraction is a constant of the type. Torch's compute and the CPU's kernels
are both made from this table. Some types look their integers up, in tables that come from the `gguf` package.

A checkpoint reader hands over a quantised matrix as a `StoredTensor` of the file's own bytes, with the spec that
`packing.stored_spec(rows, columns, "Q4_K")` gives: uint8 [row, block, byte]. Rows do not depend on each other, so
`StoredTensor.split` cuts such a matrix as it does a plain one, and `StoredTensor.with_rows` puts its rows in another
order. That is how a reader undoes llama.cpp's permutation of q and k. Only a machine that `takes_quantised` can read
the result, and it cannot be transposed. Kernels that want another layout get it from the loader, not from the reader.
"""

from collections.abc import Iterable
from functools import cache
from typing import Literal, NamedTuple

# What the bits of a number stand for.
Coding = Literal[
    "unsigned",
    "signed",  # a whole byte, in two's complement
    "odd",  # 2 * bits + 1
    "ternary",  # a digit of a byte that is a fraction in base 3. A run's `shift` counts digits, from the first.
    "e4m3",  # a whole byte that is no integer, but a float
    "ue4m3",  # the same with its sign ignored, and with no NaN
]
UE4M3_NANS = {0x7F: 0.0, 0xFF: 480.0}  # what llama.cpp reads in those bytes
FLOAT_BYTES = {"e8m0": 1, "float16": 2, "bfloat16": 2, "float32": 4}


class Run(NamedTuple):
    """Neighbouring bytes, each of which has bits of one integer, from bit `shift` up. They may run on into the next."""

    start: int
    length: int
    shift: int


class Plane(NamedTuple):
    """`width` bits of each of a series of integers, in order."""

    width: int
    runs: tuple[Run, ...]

    @property
    def places(self) -> list[tuple[int, int]]:
        """List the byte and the shift of each integer's bits."""
        return [(run.start + index, run.shift) for run in self.runs for index in range(run.length)]


class Grid(NamedTuple):
    """A table in which each entry has `width` neighbouring integers."""

    name: str  # of the type in the `gguf` package that has it
    width: int
    gain: float = 1  # the package's entries are multiplied by this
    # A bit for each integer, set if it is negative, in groups of eight. With only seven, the last makes the count even.
    signs: Plane | None = None
    nudges: Plane | None = None  # a bit for each equal part of the block, which adds 1 if it is clear and -1 if set


class Integers(NamedTuple):
    """A series of integers. Their bits come from the planes, lowest first, and then `zero` is taken away.

    With a `table` or a `grid`, the bits are an index into it. `zero` is then larger than any integer's size, or 0 if
    they take a whole byte. The kernels add it to the entries, since they multiply unsigned weights fastest.
    """

    planes: tuple[Plane, ...]
    zero: int = 0
    coding: Coding = "unsigned"
    table: str = ""  # the type in the `gguf` package that has these sixteen levels
    grid: Grid | None = None

    @property
    def length(self) -> int:
        return sum(run.length for run in self.planes[0].runs) * (self.grid.width if self.grid else 1)


class Block(NamedTuple):
    """Where one block of a quantised type keeps its numbers.

    `scale` and `offset` are the bytes at which those floats start. A scale may also be scattered, or absent.
    """

    nbytes: int
    integers: Integers
    scale: int | Integers | None
    subscales: Integers | None = None
    offset: int | None = None
    suboffsets: Integers | None = None  # a block that has these subtracts its offset
    float_type: str = "float16"  # e8m0 is one byte, which here stands for 2 ** (byte - 128)
    fraction: float = 1
    rotated: int = 0  # if set, each so many columns of the matrix were multiplied by `unpacking.rotation`

    @property
    def columns(self) -> int:
        return self.integers.length


@cache
def table_levels(name: str) -> tuple[int, ...]:
    """Fetch a type's sixteen levels. Compiled kernels hold a copy, so a run on them need not import `gguf`."""
    from gguf import quants

    return tuple(getattr(quants, name).kvalues)


@cache
def grid_entries(grid: Grid) -> tuple[tuple[int, ...], ...]:
    """Fetch a grid's entries, before any sign or nudge."""
    from gguf import quants

    kind = getattr(quants, grid.name)
    kind.init_grid()
    return tuple(map(tuple, (kind.grid * grid.gain).astype(int).reshape(-1, grid.width).tolist()))


def plane(width: int, start: int, nbytes: int, run: int) -> Plane:
    """Describe the usual order: the lowest bits of `run` bytes, then their next bits, and then the next bytes."""
    starts = range(start, start + nbytes, run)
    return Plane(width, tuple(Run(first, run, shift) for first in starts for shift in range(0, 8, width)))


def fields(width: int, starts: Iterable[int], *bits: int) -> Plane:
    """Describe a field at each of the `bits`, counted from each of the bytes in `starts`."""
    return Plane(width, tuple(Run(start + bit // 8, 1, bit % 8) for start in starts for bit in bits))


def whole_bytes(start: int, count: int) -> Plane:
    return plane(8, start, count, count)


def unsigned(*planes: Plane, zero: int = 0) -> Integers:
    return Integers(planes, zero)


def signed_bytes(start: int, count: int) -> Integers:
    return Integers((whole_bytes(start, count),), coding="signed")


def odd(bits: Plane) -> Integers:
    return Integers((bits,), coding="odd")


def nonlinear(start: int, nbytes: int) -> Integers:
    """Describe four bits that choose one of sixteen levels, which lie closer together near zero."""
    return Integers((plane(4, start, nbytes, 16),), table="IQ4_NL")


def doubled_float4(start: int, nbytes: int, run: int) -> Integers:
    """Describe 4-bit floats of the e2m1 kind. Doubled, they are integers."""
    return Integers((plane(4, start, nbytes, run),), zero=16, table="MXFP4")


def ternary(*groups: tuple[int, int, int]) -> Integers:
    """Describe -1, 0 and 1 as digits. Each group gives its first byte, its count of bytes and the digits in each."""
    runs = tuple(Run(start, length, digit) for start, length, digits in groups for digit in range(digits))
    return Integers((Plane(2, runs),), zero=1, coding="ternary")


def six_bits(start: int, shift: int) -> Integers:
    """Describe the eight subscales or suboffsets of Q4_K or Q5_K. The last four lie in the room that is left."""
    low = Plane(4, (Run(start, 4, 0), Run(12, 4, shift)))
    high = Plane(2, (Run(start, 4, 4), Run(start, 4, 6)))
    return unsigned(low, high)


# What the `quant` option makes. Its scales have float32's range, so that no matrix is too small or too large for them.
OWN_BLOCKS = {
    "q8": Block(66, signed_bytes(2, 64), scale=0, float_type="bfloat16"),
    "q4": Block(20, unsigned(plane(4, 4, 16, 4)), scale=0, offset=2, float_type="bfloat16"),
}

# ComfyUI's 8-bit matrices, as they are held. A file has one scale for a whole row or matrix, which each block repeats.
SCALED_INT8 = Block(68, signed_bytes(4, 64), scale=0, float_type="float32")
ROTATED_GROUPS = (4, 16, 64, 256, 1024, 4096)
SCALED_BLOCKS = {
    "scaled_fp8": SCALED_INT8._replace(integers=SCALED_INT8.integers._replace(coding="e4m3")),
    "scaled_int8": SCALED_INT8,
    **{f"scaled_int8_convrot{group}": SCALED_INT8._replace(rotated=group) for group in ROTATED_GROUPS},
}

# By the names that GGUF gives them.
GGUF_BLOCKS = {
    "Q8_0": Block(34, signed_bytes(2, 32), scale=0),
    "Q4_0": Block(18, unsigned(plane(4, 2, 16, 16), zero=8), scale=0),
    "Q4_1": Block(20, unsigned(plane(4, 4, 16, 16)), scale=0, offset=2),
    "Q5_0": Block(22, unsigned(plane(4, 6, 16, 16), plane(1, 2, 4, 1), zero=16), scale=0),
    "Q5_1": Block(24, unsigned(plane(4, 8, 16, 16), plane(1, 4, 4, 1)), scale=0, offset=2),
    "Q2_K": Block(
        84,
        unsigned(plane(2, 16, 64, 32)),
        scale=80,
        subscales=unsigned(Plane(4, (Run(0, 16, 0),))),
        offset=82,
        suboffsets=unsigned(Plane(4, (Run(0, 16, 4),))),
    ),
    "Q3_K": Block(
        110,
        unsigned(plane(2, 32, 64, 32), plane(1, 0, 32, 32), zero=4),
        scale=108,
        subscales=unsigned(plane(4, 96, 8, 8), plane(2, 104, 4, 4), zero=32),
    ),
    "Q4_K": Block(
        144,
        unsigned(plane(4, 16, 128, 32)),
        scale=0,
        subscales=six_bits(4, 0),
        offset=2,
        suboffsets=six_bits(8, 4),
    ),
    "Q5_K": Block(
        176,
        unsigned(plane(4, 48, 128, 32), plane(1, 16, 32, 32)),
        scale=0,
        subscales=six_bits(4, 0),
        offset=2,
        suboffsets=six_bits(8, 4),
    ),
    "Q6_K": Block(
        210,
        unsigned(plane(4, 0, 128, 64), plane(2, 128, 64, 32), zero=32),
        scale=208,
        subscales=signed_bytes(192, 16),
    ),
    "IQ4_NL": Block(18, nonlinear(2, 16), scale=0),
    "IQ4_XS": Block(
        136,
        nonlinear(8, 128),
        scale=0,
        subscales=unsigned(plane(4, 4, 4, 1), plane(2, 2, 2, 1), zero=32),
    ),
    "IQ3_S": Block(
        110,
        Integers((whole_bytes(2, 64), plane(1, 66, 8, 1)), 16, grid=Grid("IQ3_S", 4, signs=whole_bytes(74, 32))),
        scale=0,
        subscales=odd(plane(4, 106, 4, 1)),
    ),
    "IQ3_XXS": Block(
        98,
        Integers(
            (whole_bytes(2, 64),),
            32,
            grid=Grid("IQ3_XXS", 4, gain=1 / 2, signs=fields(7, range(66, 98, 4), 0, 7, 14, 21)),
        ),
        scale=0,
        subscales=odd(fields(4, range(66, 98, 4), 28)),
        fraction=1 / 2,
    ),
    "IQ2_S": Block(
        82,
        Integers((whole_bytes(2, 32), plane(2, 66, 8, 1)), 64, grid=Grid("IQ2_S", 8, signs=whole_bytes(34, 32))),
        scale=0,
        subscales=odd(plane(4, 74, 8, 1)),
        fraction=1 / 8,
    ),
    "IQ2_XS": Block(
        74,
        Integers(
            (fields(8, range(2, 66, 2), 0), fields(1, range(2, 66, 2), 8)),
            64,
            grid=Grid("IQ2_XS", 8, signs=fields(7, range(2, 66, 2), 9)),
        ),
        scale=0,
        subscales=odd(plane(4, 66, 8, 1)),
        fraction=1 / 8,
    ),
    "IQ2_XXS": Block(
        66,
        Integers(
            (fields(8, range(2, 66, 8), 0, 8, 16, 24),),
            64,
            grid=Grid("IQ2_XXS", 8, signs=fields(7, range(6, 66, 8), 0, 7, 14, 21)),
        ),
        scale=0,
        subscales=odd(fields(4, range(6, 66, 8), 28)),
        fraction=1 / 8,
    ),
    "IQ1_M": Block(
        56,
        Integers(
            (whole_bytes(0, 32), fields(3, range(32, 48), 0, 4)),
            16,
            grid=Grid("IQ1_M", 8, gain=8, nudges=fields(1, range(32, 48), 3, 7)),
        ),
        scale=unsigned(*(fields(4, [start], 12) for start in range(48, 56, 2))),
        subscales=odd(fields(3, range(48, 56, 2), 0, 3, 6, 9)),
        fraction=1 / 8,
    ),
    "IQ1_S": Block(
        50,
        Integers(
            (whole_bytes(2, 32), fields(3, range(34, 50, 2), 0, 3, 6, 9)),
            16,
            grid=Grid("IQ1_S", 8, gain=8, nudges=fields(1, range(34, 50, 2), 15)),
        ),
        scale=0,
        subscales=odd(fields(3, range(34, 50, 2), 12)),
        fraction=1 / 8,
    ),
    "TQ1_0": Block(54, ternary((0, 32, 5), (32, 16, 5), (48, 4, 4)), scale=52),
    "TQ2_0": Block(66, unsigned(plane(2, 0, 64, 32), zero=1), scale=64),
    "MXFP4": Block(17, doubled_float4(1, 16, 16), scale=0, float_type="e8m0"),
    "NVFP4": Block(
        36,
        doubled_float4(4, 32, 8),
        scale=None,
        subscales=Integers((whole_bytes(0, 4),), coding="ue4m3"),
        fraction=1 / 2,
    ),
}

# An NVFP4 matrix with a scale for the whole of it, which each block repeats.
SCALED_NVFP4 = "scaled_nvfp4"

# The blocks that may be put into tiles with the values that their file gives them. `quant` leaves them as they are.
KEPT_BLOCKS = GGUF_BLOCKS | {
    SCALED_NVFP4: Block(
        40,
        doubled_float4(8, 32, 8),
        scale=0,
        subscales=Integers((whole_bytes(4, 4),), coding="e4m3"),
        float_type="float32",
        fraction=1 / 2,
    )
}
