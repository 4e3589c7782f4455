"""Positions and times, turned into angles."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from jiuzhang_cli.engine.machine import machine, per_element, require
from jiuzhang_cli.engine.plan import Spec

if TYPE_CHECKING:
    from torch import Tensor

Pairing = Literal["halves", "neighbours"]


def sinusoids_rule(
    positions: Spec,
    is_long: Spec | None = None,
    *,
    frequencies: tuple[float, ...],
    axes: tuple[int, ...],
    scale: float = 1.0,
    growth: float = 0.0,
    period: int = 1,
) -> Spec:
    require(len(frequencies) == len(axes) * (1 if is_long is None else 2), "each frequency needs an axis")
    require(is_long in (None, Spec(positions.shape[:-1], "int64")), "each token needs one integer to say if it is long")
    require(period > 0, "the period must be above 0")
    require(all(0 <= axis < positions.shape[-1] for axis in axes), "the positions have too few axes")
    return Spec((*positions.shape[:-1], 2 * len(axes)))


@machine(sinusoids_rule, per_element(10), tables=("frequencies", "axes"))
def sinusoids(
    positions: Tensor,
    is_long: Tensor | None = None,
    *,
    frequencies: tuple[float, ...],
    axes: tuple[int, ...],
    scale: float = 1.0,
    growth: float = 0.0,
    period: int = 1,
) -> Tensor:
    """Compute the cosines, then the sines, of each frequency times the position on that frequency's axis.

    With `is_long`, there are two sets of frequencies, and a token where that is not 0 takes the second.
    With `growth`, a token's values are also multiplied by 1 + growth * ln(1 + position // period).
    """
    import torch

    chosen = positions[..., torch.as_tensor(axes, device=positions.device)]
    rates = torch.as_tensor(frequencies, dtype=torch.float32, device=positions.device)
    if is_long is not None:
        short, long = rates.chunk(2)
        rates = torch.where(is_long[..., None] != 0, long, short)
    angles = chosen.float() * rates
    table = scale * torch.cat([angles.cos(), angles.sin()], dim=-1)
    if not growth:
        return table
    periods = positions[..., :1].clamp(min=0) // period
    return table * (1 + growth * periods.float().log1p())


def rope_rule(x: Spec, table: Spec, *, pairing: Pairing, head_width: int = 0) -> Spec:
    require(x.shape[:-1] == table.shape[:-1], "each token needs its own angles")
    turned = table.shape[-1]
    head_width = head_width or turned
    require(turned % 2 == 0 and turned <= head_width, "the angles do not fit the heads")
    require(x.shape[-1] % head_width == 0, "the channels do not split into heads")
    return Spec(x.shape)


@machine(rope_rule, per_element(3))
def rope(x: Tensor, table: Tensor, *, pairing: Pairing, head_width: int = 0) -> Tensor:
    """Rotate every head by a table from `sinusoids`. Where `head_width` is more than the table's, the rest stays."""
    import torch

    turned = table.shape[-1]
    if head_width > turned:
        heads = x.unflatten(-1, (-1, head_width))
        starts = rope(heads[..., :turned].flatten(-2), table, pairing=pairing).unflatten(-1, (-1, turned))
        return torch.cat([starts, heads[..., turned:]], dim=-1).flatten(-2)
    cos, sin = table[..., None, :].chunk(2, dim=-1)
    pairs = cos.shape[-1]
    head_shape = (2, pairs) if pairing == "halves" else (pairs, 2)
    pair_axis = -2 if pairing == "halves" else -1
    first, second = x.unflatten(-1, (-1, *head_shape)).unbind(pair_axis)
    rotated = [first * cos - second * sin, first * sin + second * cos]
    return torch.stack(rotated, dim=pair_axis).flatten(-3)
