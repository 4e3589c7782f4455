"""How each quantised type stores a block: some neighbouring values of one row of a matrix.

Every type is the same sum, and differs only in where its numbers lie:

    value = scale * subscale * integer + offset * suboffset

The scale and the offset are floats, one of each for the block. The subscales and suboffsets are small integers,
each for an equal part of the block. Torch's compute and the CPU's kernels are both made from this table.

A checkpoint reader hands over a quantised matrix as a `StoredTensor` of the file's own bytes, with the spec that
`packing.stored_spec(rows, columns, "Q4_K")` gives: uint8 [row, block, byte]. Rows do not depend on each other, so
`StoredTensor.split` cuts such a matrix as it does a plain one, and `StoredTensor.with_rows` puts its rows in another
order. That is how a reader undoes llama.cpp's permutation of q and k. Only a machine that `takes_quantised` can read
the result, and it cannot be transposed. Kernels that want another layout get it from the loader, not from the reader.
"""

from typing import NamedTuple


class Run(NamedTuple):
    """Neighbouring bytes, each of which has bits of one integer, from bit `shift` up."""

    start: int
    length: int
    shift: int


class Plane(NamedTuple):
    """`width` bits of each of a series of integers, in order."""

    width: int
    runs: tuple[Run, ...]


class Integers(NamedTuple):
    """A series of integers. Their bits come from the planes, lowest first, and then `zero` is taken away."""

    planes: tuple[Plane, ...]
    zero: int = 0
    is_signed: bool = False  # for whole bytes in two's complement
    table: tuple[int, ...] = ()  # if there is one, the bits are an index into it
    is_float8: bool = False  # for whole bytes that are not integers, but floats of the e4m3 kind

    @property
    def length(self) -> int:
        return sum(run.length for run in self.planes[0].runs)


class Block(NamedTuple):
    """`scale` and `offset` are the bytes at which those floats start."""

    nbytes: int
    integers: Integers
    scale: int
    subscales: Integers | None = None
    offset: int | None = None
    suboffsets: Integers | None = None  # a block that has these subtracts its offset
    float_type: str = "float16"
    rotated: int = 0  # if set, each so many columns of the matrix were multiplied by `unpacking.rotation`

    @property
    def columns(self) -> int:
        return self.integers.length


def plane(width: int, start: int, nbytes: int, run: int) -> Plane:
    """The usual order: the lowest bits of `run` bytes, then their next bits, and so on, and then the next bytes."""
    starts = range(start, start + nbytes, run)
    return Plane(width, tuple(Run(first, run, shift) for first in starts for shift in range(0, 8, width)))


def unsigned(*planes: Plane, zero: int = 0) -> Integers:
    return Integers(planes, zero)


def signed_bytes(start: int, count: int) -> Integers:
    return Integers((plane(8, start, count, count),), is_signed=True)


def nonlinear(start: int, nbytes: int) -> Integers:
    """Four bits choose one of sixteen levels, which lie closer together near zero."""
    levels = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
    return Integers((plane(4, start, nbytes, 16),), table=levels)


def six_bits(start: int, shift: int) -> Integers:
    """Eight subscales or suboffsets of Q4_K or Q5_K. The last four lie in what room the first four leave."""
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
    "scaled_fp8": SCALED_INT8._replace(integers=SCALED_INT8.integers._replace(is_float8=True)),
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
}
