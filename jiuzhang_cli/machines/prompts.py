"""What is done to a prompt's features once they are encoded."""

from __future__ import annotations

from typing import TYPE_CHECKING

from jiuzhang_cli.engine.machine import machine, per_element, require
from jiuzhang_cli.engine.plan import Spec

if TYPE_CHECKING:
    from torch import Tensor

MOST_RESCALING = 2


def emphasis_rule(x: Spec, weights: Spec) -> Spec:
    require(len(x.shape) == 3 and weights.shape == (*x.shape[:2], 1), "each token needs a weight")
    return Spec(x.shape)


@machine(emphasis_rule, per_element(4))
def emphasis(x: Tensor, weights: Tensor) -> Tensor:
    """Scale each token by its weight, and then each row as a whole so that its mean is what it was.

    That second factor is bounded, since weights that bring the mean near zero would flip the row or blow it up.
    """
    weighted = x.float() * weights
    factor = x.float().mean((1, 2), keepdim=True) / weighted.mean((1, 2), keepdim=True)
    return weighted * factor.nan_to_num(1).clamp(1 / MOST_RESCALING, MOST_RESCALING)
