"""The values of quantised blocks, on Torch. `blocks.py` says where their numbers lie."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING

from jiuzhang_cli.machines.blocks import (
    FLOAT_BYTES,
    UE4M3_NANS,
    Block,
    Grid,
    Integers,
    Plane,
    grid_entries,
    table_levels,
)

if TYPE_CHECKING:
    import torch
    from torch import Tensor

# Each of the tables below is made once for a device, as a GPU cannot record a copy from the host in a graph.


@cache
def _levels(table: str, device: torch.device) -> Tensor:
    import torch

    return torch.tensor(table_levels(table), dtype=torch.float32, device=device)


@cache
def _entries(grid: Grid, device: torch.device) -> Tensor:
    import torch

    return torch.tensor(grid_entries(grid), dtype=torch.float32, device=device)


@cache
def _signs(width: int, device: torch.device) -> Tensor:
    """Tabulate the eight signs that each field of `width` bits stands for, as 1 and -1."""
    import torch

    is_negative = torch.arange(2**width)[:, None] >> torch.arange(8) & 1
    if width == 7:
        is_negative[:, 7] = is_negative.sum(1) % 2
    return (1 - 2 * is_negative).float().to(device)


@cache
def _float8_levels(kind: str, device: torch.device) -> Tensor:
    """Tabulate the value of each byte. Not every device has the types themselves."""
    import torch

    if kind == "e8m0":
        return torch.tensor([2.0 ** (byte - 128) for byte in range(256)], dtype=torch.float32, device=device)
    levels = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    if kind == "ue4m3":
        levels = levels.abs()
        for not_a_number, meant in UE4M3_NANS.items():
            levels[not_a_number] = meant
    return levels.to(device)


@cache
def _places(plane: Plane, device: torch.device) -> Tensor:
    """Tabulate each integer's first byte, its last byte and its shift, as the rows of a matrix."""
    import torch

    places = [(byte, byte + (shift + plane.width > 8), shift) for byte, shift in plane.places]
    return torch.tensor(places, dtype=torch.int32, device=device).T.contiguous()


@cache
def rotation(group: int, device: torch.device) -> Tensor:
    """Make a Kronecker power of the 4x4 matrix that is -1/2 on its anti-diagonal, and 1/2 everywhere else."""
    import torch

    smallest = 0.5 - torch.eye(4, dtype=torch.float32, device=device).flip(0)
    return smallest if group == 4 else torch.kron(smallest, rotation(group // 4, device))


def unrotated(matrix: Tensor, group: int) -> Tensor:
    """Undo the rotation of each `group` of columns, if there is one. A rotation is its own inverse."""
    if not group:
        return matrix
    return (matrix.view(-1, group) @ rotation(group, matrix.device)).view_as(matrix)


def _plane_bits(plane: Plane, blocks: Tensor) -> Tensor:
    """Read a plane, as uint8 [..., integer]."""
    import torch

    if plane.runs[0].length == 1:
        first, last, shifts = _places(plane, blocks.device)
        bits: Tensor = ((blocks[..., first].int() | blocks[..., last].int() << 8) >> shifts).to(torch.uint8)
    else:
        bits = torch.cat([blocks[..., run.start : run.start + run.length] >> run.shift for run in plane.runs], -1)
    return bits & ((1 << plane.width) - 1)


def _bits(series: Integers, blocks: Tensor) -> Tensor:
    """Join the planes, as uint8 [..., integer], or int32 if a byte is too small."""
    *lower, highest = series.planes
    bits = _plane_bits(highest, blocks)
    if sum(plane.width for plane in series.planes) > 8:
        bits = bits.int()
    for plane in reversed(lower):
        bits = (bits << plane.width) | _plane_bits(plane, blocks)
    return bits


def _ternary_digits(plane: Plane, blocks: Tensor) -> Tensor:
    """Read digits in base 3. A product that wraps around drops the digits before the wanted one."""
    import torch

    fractions = torch.cat([blocks[..., run.start : run.start + run.length] * 3**run.shift for run in plane.runs], -1)
    return fractions.short() * 3 >> 8


def _from_grid(grid: Grid, indexes: Tensor, blocks: Tensor) -> Tensor:
    integers = _entries(grid, blocks.device)[indexes.int()].flatten(-2)
    if grid.signs:
        integers *= _signs(grid.signs.width, blocks.device)[_plane_bits(grid.signs, blocks).int()].flatten(-2)
    if grid.nudges:
        nudges = 1 - 2 * _plane_bits(grid.nudges, blocks).float()
        integers.unflatten(-1, (nudges.shape[-1], -1)).add_(nudges[..., None])
    return integers


def _integers(series: Integers, blocks: Tensor) -> Tensor:
    """Read a series, as float32 [..., integer]."""
    import torch

    if series.coding == "ternary":
        return _ternary_digits(series.planes[0], blocks).float().sub_(series.zero)
    bits = _bits(series, blocks)
    if series.grid:
        return _from_grid(series.grid, bits, blocks)
    if series.table:
        return _levels(series.table, blocks.device)[bits.int()]
    if series.coding in ("e4m3", "ue4m3"):
        return _float8_levels(series.coding, blocks.device)[bits.int()]
    if series.coding == "odd":
        return 2 * bits.float() + 1
    return (bits.view(torch.int8) if series.coding == "signed" else bits).float().sub_(series.zero)


def _floats(block: Block, blocks: Tensor, place: int | Integers | None) -> Tensor:
    """Read each block's scale or offset, as float32 [..., 1]."""
    import torch

    if place is None:
        return blocks.new_ones((), dtype=torch.float32)
    if isinstance(place, Integers):
        stored = _bits(place, blocks).short()
    else:
        stored = blocks[..., place : place + FLOAT_BYTES[block.float_type]]
    if block.float_type == "e8m0":
        return _float8_levels("e8m0", blocks.device)[stored.int()]
    return stored.clone(memory_format=torch.contiguous_format).view(getattr(torch, block.float_type)).float()


def _factors(block: Block, blocks: Tensor, place: int | Integers | None, parts: Integers | None) -> Tensor:
    """Work out the scale or offset of each part of a block, as [..., part, 1]."""
    factor = _floats(block, blocks, place)
    return (factor * _integers(parts, blocks) if parts else factor)[..., None]


def block_values(block: Block, blocks: Tensor) -> Tensor:
    """Turn bytes [..., byte] into float32 [..., column]."""
    scales = _factors(block, blocks, block.scale, block.subscales)
    if block.fraction != 1:
        scales *= block.fraction
    values: Tensor = _integers(block.integers, blocks).unflatten(-1, (scales.shape[-2], -1)).mul_(scales)
    if block.offset is not None:
        offsets = _factors(block, blocks, block.offset, block.suboffsets)
        values += -offsets if block.suboffsets else offsets
    return values.flatten(-2)
