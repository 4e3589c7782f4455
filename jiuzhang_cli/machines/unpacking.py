"""The values of quantised blocks, on Torch. `blocks.py` says where their numbers lie."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING

from jiuzhang_cli.machines.blocks import Block, Integers

if TYPE_CHECKING:
    import torch
    from torch import Tensor


@cache
def _levels(table: tuple[int, ...], device: torch.device) -> Tensor:
    """Made once, as a GPU cannot record a copy from the host in a graph."""
    import torch

    return torch.tensor(table, dtype=torch.float32, device=device)


@cache
def _float8_levels(device: torch.device) -> Tensor:
    """The value of each byte. Not every device has the type itself."""
    import torch

    return torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().to(device)


@cache
def rotation(group: int, device: torch.device) -> Tensor:
    """A Kronecker power of the 4x4 matrix that is 1/2 everywhere but on its anti-diagonal, where it is -1/2."""
    import torch

    smallest = 0.5 - torch.eye(4, dtype=torch.float32, device=device).flip(0)
    return smallest if group == 4 else torch.kron(smallest, rotation(group // 4, device))


def unrotated(matrix: Tensor, group: int) -> Tensor:
    """Undoes the rotation of each `group` of columns, if there is one. A rotation is its own inverse."""
    if not group:
        return matrix
    return (matrix.view(-1, group) @ rotation(group, matrix.device)).view_as(matrix)


def _integers(series: Integers, blocks: Tensor) -> Tensor:
    """As float32 [..., integer]."""
    import torch

    bits = blocks.new_zeros(())
    for plane in reversed(series.planes):
        runs = [blocks[..., run.start : run.start + run.length] >> run.shift for run in plane.runs]
        bits = (bits << plane.width) | (torch.cat(runs, -1) & (2**plane.width - 1))
    if series.is_float8:
        return _float8_levels(blocks.device)[bits.int()]
    if series.table:
        return _levels(series.table, blocks.device)[bits.int()]
    return (bits.view(torch.int8) if series.is_signed else bits).float().sub_(series.zero)


def _factors(block: Block, blocks: Tensor, start: int, parts: Integers | None) -> Tensor:
    """The scale or offset of each part of a block, as [..., part, 1]."""
    import torch

    dtype = getattr(torch, block.float_type)
    stored = blocks[..., start : start + dtype.itemsize].clone(memory_format=torch.contiguous_format)
    factor = stored.view(dtype).float()
    return (factor * _integers(parts, blocks) if parts else factor)[..., None]


def block_values(block: Block, blocks: Tensor) -> Tensor:
    """From bytes [..., byte] to float32 [..., column]."""
    scales = _factors(block, blocks, block.scale, block.subscales)
    values: Tensor = _integers(block.integers, blocks).unflatten(-1, (scales.shape[-2], -1)).mul_(scales)
    if block.offset is not None:
        offsets = _factors(block, blocks, block.offset, block.suboffsets)
        values += -offsets if block.suboffsets else offsets
    return values.flatten(-2)
