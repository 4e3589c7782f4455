"""What --stats records of a pond's values."""

from functools import cache
from math import sqrt
from typing import Any

import numpy as np
import torch
from torch import Tensor

# These define log format 1: a change would make old logs incomparable with new ones.
PROJECTIONS = 8
FOLD = 1021


@cache
def _directions(seed: int, rows: int) -> Tensor:
    """NumPy promises that this legacy generator never changes, and more rows only extend fewer."""
    return torch.from_numpy(np.random.RandomState(seed).standard_normal((rows, PROJECTIONS))).float()


def projection(values: Tensor) -> list[float]:
    """Dot products with fixed random directions, scaled so that two ponds' differ by about the RMS of their difference.

    Unlike the other statistics, they change when values swap places or signs.
    """
    whole = len(values) // FOLD
    within, across = _directions(1, FOLD), _directions(2, 1 << whole.bit_length())
    rest = values[whole * FOLD :]
    folded = torch.cat([values[: whole * FOLD].view(whole, FOLD) @ within, rest[None] @ within[: len(rest)]])
    return [total / sqrt(len(values)) for total in (folded.double() * across[: whole + 1]).sum(0).tolist()]


def statistics(tensor: Tensor) -> dict[str, Any]:
    """NaN and infinity are counted, and stand as zeros in the rest, which keeps the log valid JSON."""
    values, bad = tensor.cpu().flatten().float(), 0
    low, high = torch.aminmax(values)
    if not (low.isfinite() and high.isfinite()):
        bad, values = int((~values.isfinite()).sum()), values.nan_to_num(0, 0, 0)
        low, high = torch.aminmax(values)
    # Scaled down first, as the squares of large finite values would overflow.
    scale = max(-low.item(), high.item(), 1e-30)
    values = values / scale
    figures = {"min": low.item(), "max": high.item(), "mean": scale * values.mean().item()}
    figures |= {"rms": scale * values.square().mean().sqrt().item(), "non_finite": bad}
    return figures | {"projection": [scale * value for value in projection(values)]}
