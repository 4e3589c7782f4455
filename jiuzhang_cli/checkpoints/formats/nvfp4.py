"""NVFP4 matrices: 4-bit floats, an 8-bit scale for each 16 of them, and one more scale for the whole matrix.

ComfyUI's files keep the three apart, and GGUF files keep the last apart. Both are held as `scaled_nvfp4` blocks: a
block of GGUF's, with the matrix's scale before it.
"""

from collections.abc import Container
from functools import partial

import numpy as np

from jiuzhang_cli.checkpoints.formats.stored import StoredTensor, Tensors
from jiuzhang_cli.engine.buffers import WHOLE, Buffer, Piece
from jiuzhang_cli.engine.plan import Spec
from jiuzhang_cli.machines.blocks import SCALED_NVFP4
from jiuzhang_cli.machines.packing import FORMATS, widened

GROUP = 16  # columns that share an 8-bit scale
BLOCK = FORMATS[SCALED_NVFP4]
GROUPS_IN_BLOCK = BLOCK.columns // GROUP
# ComfyUI lays the 8-bit scales out as cuBLAS reads them: in padded tiles of this many rows, each one block wide.
SCALE_TILE_ROWS = 128
REPACKED_ROWS = 64  # so many stay in the processor's cache
SCALE_SUFFIXES = (".scale", ".input_scale")  # of the tensors that a GGUF file may have beside a matrix


def with_matrix_scales(stored: Tensors, known: Container[str]) -> Tensors:
    """Fold a GGUF file's `scale` tensors into their NVFP4 matrices, unless a name is `known` to mean something else.

    A stack of experts has a scale for each. An `input_scale` serves to round the activations to 4 bits, and is dropped.
    """
    tensors = dict(stored)
    for name, matrix in stored.items():
        if matrix.spec.format != "NVFP4":
            continue
        layer = name.removesuffix(".weight")
        tensors.pop(f"{layer}.input_scale", None)
        scale = None if f"{layer}.scale" in known else stored.get(f"{layer}.scale")
        if scale and scale.spec.dtype == "float32" and matrix.spec.shape[0] % scale.spec.level == 0:
            del tensors[f"{layer}.scale"]
            spec = Spec((*matrix.spec.shape[:2], BLOCK.nbytes), "uint8", SCALED_NVFP4)
            load = partial(_scaled_piece, matrix, scale, spec)
            tensors[name] = StoredTensor(spec, load, cast_from_bytes=matrix.spec.nbytes, load_piece=load)
    return tensors


def _scaled_piece(matrix: StoredTensor, scale: StoredTensor, spec: Spec, piece: Piece = WHOLE) -> Buffer:
    row_scales = scale.buffer().numpy().repeat(spec.shape[0] // scale.spec.level)
    spec = piece.spec(spec)
    words = np.empty((*spec.shape[:2], BLOCK.nbytes // 4), np.uint32)
    words[..., 0] = row_scales.view(np.uint32).reshape(piece.total, -1, 1)[piece.number]
    words[..., 1:] = matrix.piece(piece).buffer().owner.view(np.uint32).reshape(*spec.shape[:2], -1)
    words[..., 1] = _as_e4m3(words[..., 1].copy().view(np.uint8)).view(np.uint32)
    return Buffer(spec, words.reshape(-1).view(np.uint8))


def _as_e4m3(group_scales: np.ndarray) -> np.ndarray:
    """Recode GGUF's 8-bit scales, whose sign llama.cpp ignores, and in which it reads 0x7F as zero rather than NaN."""
    recoded: np.ndarray = (group_scales & 0x7F) * (group_scales != 0x7F)
    return recoded


def tiled_scales_shape(rows: int, columns: int) -> tuple[int, int]:
    """Return the shape of ComfyUI's 8-bit scales for a matrix of this size."""
    return rows + -rows % SCALE_TILE_ROWS, (columns + -columns % BLOCK.columns) // GROUP


def scales_by_row(tiled: StoredTensor, rows: int) -> StoredTensor:
    """Take ComfyUI's 8-bit scales out of their tiles."""
    return tiled.decoded(_untiled, Spec((rows, tiled.spec.shape[1]), "uint8"), tiled.spec.level)


def _untiled(stored: Buffer, spec: Spec) -> Buffer:
    """Reorder the words that each hold one block's scales. In a tile, rows 0, 32, 64 and 96 come first, and then 1."""
    rows, groups = spec.shape
    blocks = groups // GROUPS_IN_BLOCK
    words = stored.owner.view(np.uint32).reshape(-1, blocks, 32, SCALE_TILE_ROWS // 32)
    by_row = np.ascontiguousarray(words.transpose(0, 3, 2, 1)).reshape(-1, blocks)[:rows]
    return Buffer(spec, by_row.reshape(-1).view(np.uint8))


def from_pairs(pairs: StoredTensor, group_scales: StoredTensor, scale: StoredTensor) -> StoredTensor:
    """Restore a matrix of ComfyUI's, which has two values a byte. One that fills no whole blocks becomes float32."""
    rows, columns = pairs.spec.shape[0], 2 * pairs.spec.shape[1]
    packed = Spec((rows, group_scales.spec.shape[1] // GROUPS_IN_BLOCK, BLOCK.nbytes), "uint8", SCALED_NVFP4)
    blocks = pairs.decoded(partial(_in_blocks, group_scales, scale), packed, pairs.spec.nbytes)
    if columns % BLOCK.columns:
        return blocks.decoded(_without_padding, Spec((rows, columns)), pairs.spec.nbytes)
    return blocks


def _in_blocks(group_scales: StoredTensor, scale: StoredTensor, stored: Buffer, spec: Spec) -> Buffer:
    """Repack the values.

    ComfyUI has neighbours in one byte, the first in its high half. A block has the first eight of a group in the low
    halves of eight bytes, and the last eight in their high halves.
    """
    rows, blocks, _ = spec.shape
    words = np.empty((rows, blocks, BLOCK.nbytes // 4), np.uint32)
    words[..., 0] = scale.buffer().numpy().astype(np.float32).view(np.uint32).item()
    words[..., 1] = group_scales.buffer().owner.view(np.uint32).reshape(rows, blocks)
    pairs = stored.owner.reshape(rows, -1)
    if missing := blocks * BLOCK.columns // 2 - pairs.shape[1]:
        pairs = np.pad(pairs, ((0, 0), (0, missing)))
    for start in range(0, rows, REPACKED_ROWS):
        some = slice(start, start + REPACKED_ROWS)
        wide = pairs[some].astype("<u2")
        apart = (wide >> 4 | (wide & 15) << 8).view("<u8").reshape(len(wide), blocks, GROUPS_IN_BLOCK, 2)
        words[some, :, 2:] = (apart[..., 0] | apart[..., 1] << 4).view(np.uint32)
    return Buffer(spec, words.reshape(-1).view(np.uint8))


def _without_padding(blocks: Buffer, spec: Spec) -> Buffer:
    return Buffer.of(widened(blocks)[:, : spec.shape[1]].contiguous())
