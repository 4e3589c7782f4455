"""Positions and times, turned into angles."""

from typing import Literal

import torch
from torch import Tensor

from jiuzhang_cli.engine.machine import machine, per_element, require
from jiuzhang_cli.engine.plan import Spec

Pairing = Literal["halves", "neighbours"]


def sinusoids_rule(
    positions: Spec, *, frequencies: tuple[float, ...], axes: tuple[int, ...], scale: float = 1.0
) -> Spec:
    require(len(axes) == len(frequencies), "each frequency needs an axis")
    require(all(0 <= axis < positions.shape[-1] for axis in axes), "the positions have too few axes")
    return Spec((*positions.shape[:-1], 2 * len(frequencies)))


@machine(sinusoids_rule, per_element(10))
def sinusoids(
    positions: Tensor, *, frequencies: tuple[float, ...], axes: tuple[int, ...], scale: float = 1.0
) -> Tensor:
    """The cosines, then the sines, of each frequency times the position on that frequency's axis."""
    chosen = positions[..., torch.as_tensor(axes, device=positions.device)]
    angles = chosen.float() * torch.as_tensor(frequencies, device=positions.device)
    return scale * torch.cat([angles.cos(), angles.sin()], dim=-1)


def rope_rule(x: Spec, table: Spec, *, pairing: Pairing) -> Spec:
    require(x.shape[:-1] == table.shape[:-1], "each token needs its own angles")
    require(table.shape[-1] % 2 == 0 and x.shape[-1] % table.shape[-1] == 0, "the angles do not fit the heads")
    return Spec(x.shape)


@machine(rope_rule, per_element(3))
def rope(x: Tensor, table: Tensor, *, pairing: Pairing) -> Tensor:
    """Rotate every head by a table from `sinusoids`, which is one head wide."""
    cos, sin = table[..., None, :].chunk(2, dim=-1)
    pair_axis, pairs = (-2, (2, cos.shape[-1])) if pairing == "halves" else (-1, (cos.shape[-1], 2))
    first, second = x.unflatten(-1, (-1, *pairs)).unbind(pair_axis)
    return torch.stack([first * cos - second * sin, first * sin + second * cos], dim=pair_axis).flatten(-3)
