"""Quantised matrices, which a machine that `takes_quantised` accepts in place of a plain weight matrix.

One is bytes shaped [strip, block, byte]. `blocks.py` describes the blocks. As a file stores a matrix, a strip is one
row. The CPU's kernels want a strip of 16 rows, whose blocks are interleaved into tiles, so that one vector holds the
same word of every row. A tile has the same bits as its 16 blocks: the first word of each, then the second, and so on.

Torch has no such types, so plain compute gets a packed matrix as its `Buffer`, whose spec names the format.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from itertools import groupby
from math import prod
from operator import itemgetter
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from jiuzhang_cli.engine.buffers import Buffer, spec_of
from jiuzhang_cli.engine.machine import require
from jiuzhang_cli.engine.plan import Spec
from jiuzhang_cli.machines.blocks import FLOAT_BYTES, GGUF_BLOCKS, KEPT_BLOCKS, OWN_BLOCKS, SCALED_BLOCKS, Block, plane
from jiuzhang_cli.machines.unpacking import block_values, unrotated

if TYPE_CHECKING:
    import torch
    from torch import Tensor

Matrix: TypeAlias = "Tensor | Buffer"

TILE_ROWS = 16
TILED = "_tiled"


class Format(NamedTuple):
    """A way to store a matrix, in strips of `rows`. So many `columns` of a strip take `nbytes`."""

    block: Block
    rows: int
    columns: int
    nbytes: int


def _format(block: Block, rows: int) -> Format:
    return Format(block, rows, block.columns, rows * block.nbytes)


FORMATS = {
    **{name: _format(block, TILE_ROWS) for name, block in OWN_BLOCKS.items()},
    **{name: _format(block, 1) for name, block in KEPT_BLOCKS.items()},
    **{name + TILED: _format(block, TILE_ROWS) for name, block in KEPT_BLOCKS.items()},
    **{name: _format(block, 1) for name, block in SCALED_BLOCKS.items()},
}


@cache
def units(block: Block) -> tuple[tuple[int, int], ...]:
    """List the start and size of each piece that a tile keeps whole: a word, a float, or else two bytes."""
    first_word = block.integers.planes[0].runs[0].start
    pieces = []
    start = 0
    while start < block.nbytes:
        if start in (block.scale, block.offset):
            size = FLOAT_BYTES[block.float_type]
        else:
            size = 2 if (start - first_word) % 4 else 4
        pieces.append((start, size))
        start += size
    return tuple(pieces)


@cache
def in_quads(block: Block) -> Block:
    """Describe the block in a tile, where the bits of four neighbouring integers lie in the four bytes of a word."""
    if block.integers.grid:
        return block
    planes = [
        plane(old.width, old.runs[0].start, 4, 4) if old.runs[0].length == 1 else old for old in block.integers.planes
    ]
    return block._replace(integers=block.integers._replace(planes=tuple(planes)))


def _blocks_of_tiles(block: Block, tiles: Tensor) -> Tensor:
    """Turn [strip, block, byte] into [strip, row, block, byte]."""
    import torch

    pieces = []
    for size, group in groupby(units(block), key=itemgetter(1)):
        starts = [start for start, _ in group]
        interleaved = tiles[..., TILE_ROWS * starts[0] : TILE_ROWS * (starts[-1] + size)]
        pieces.append(interleaved.unflatten(2, (-1, TILE_ROWS, size)).permute(0, 3, 1, 2, 4).flatten(3))
    return torch.cat(pieces, -1)


def stored_spec(rows: int, columns: int, type_name: str) -> Spec:
    """Return the spec of a matrix of one of `GGUF_BLOCKS`, as it lies in its file. A row must be whole blocks."""
    block = GGUF_BLOCKS[type_name]
    require(columns % block.columns == 0, f"a row of {columns} values is not made of {type_name} blocks")
    return Spec((rows, columns // block.columns, block.nbytes), "uint8", type_name)


def packed_spec(matrix: Spec, format_name: str) -> Spec | None:
    """Return the matrix's spec in that format, or None for a shape that the format cannot hold."""
    strip = FORMATS[format_name]
    if len(matrix.shape) != 2 or matrix.shape[0] % strip.rows or matrix.shape[1] % strip.columns:
        return None
    return Spec((matrix.shape[0] // strip.rows, matrix.shape[1] // strip.columns, strip.nbytes), "uint8", format_name)


def tiled_spec(matrix: Spec) -> Spec | None:
    """Return the spec of a file's quantised matrix in tiles, or None if it is no such matrix or fills no tiles."""
    if matrix.format not in KEPT_BLOCKS:
        return None
    return packed_spec(Spec(matrix_size(matrix)), matrix.format + TILED)


def lies_in_rows(matrix: Spec) -> bool:
    """Tell whether the matrix is quantised, and not in tiles."""
    return matrix.is_packed and FORMATS[matrix.format].rows == 1


def matrix_size(weight: Spec | Matrix) -> tuple[int, int]:
    """Count the rows and columns. A plain weight's later axes count as one, so a 1x1 convolution is a matrix too."""
    spec = weight if isinstance(weight, Spec) else spec_of(weight)
    if not spec.is_packed:
        return spec.shape[0], prod(spec.shape[1:])
    require(spec.format in FORMATS, f"{spec.format} is no storage format")
    strip = FORMATS[spec.format]
    require(spec.dtype == "uint8" and spec.shape[2:] == (strip.nbytes,), f"that is not a {spec.format} matrix")
    return spec.shape[0] * strip.rows, spec.shape[1] * strip.columns


def rearranged(weight: Matrix, change: Callable[[Tensor], Tensor]) -> Matrix:
    """Change the matrix along its first axis, which counts rows if it is plain and strips if it is packed."""
    if not isinstance(weight, Buffer):
        return change(weight)
    strips = change(weight.torch())
    return Buffer.of(strips).view(weight.spec._replace(shape=tuple(strips.shape)))


def widened(weight: Matrix, dtype: torch.dtype | None = None) -> Tensor:
    """Return the plain matrix, in float32 unless another type is given."""
    import torch

    if isinstance(weight, Buffer):
        strip = FORMATS[weight.spec.format]
        if strip.rows == TILE_ROWS:
            values = block_values(in_quads(strip.block), _blocks_of_tiles(strip.block, weight.torch()))
        else:
            values = block_values(strip.block, weight.torch())
        weight = unrotated(values.reshape(matrix_size(weight)), strip.block.rotated)
    return weight.flatten(1).to(dtype or torch.float32)
