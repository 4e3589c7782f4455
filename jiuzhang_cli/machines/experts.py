"""A mixture of experts. Which ones run depends on the data, so the whole mixture is one machine of fixed shape."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from jiuzhang_cli.engine.machine import machine, require
from jiuzhang_cli.engine.plan import Spec
from jiuzhang_cli.machines.packing import matrix_size
from jiuzhang_cli.machines.products import linear


def experts_rule(x: Spec, scores: Spec, *weights: Spec, top: int) -> Spec:
    count, inner = scores.shape[-1], matrix_size(weights[0])[0]
    require(scores.shape[:-1] == x.shape[:-1] and 1 <= top <= count, "each token needs a score for each expert")
    sizes = [(inner, x.shape[-1]), (inner, x.shape[-1]), (x.shape[-1], inner)]
    require(list(map(matrix_size, weights)) == sizes * count, "each expert needs a gate, an up and a down matrix")
    return Spec(x.shape)


def experts_traffic(out: Spec, x: Spec, scores: Spec, *weights: Spec, top: int) -> int:
    """At most: tokens may choose the same experts."""
    reached = min(top * x.level // x.shape[-1], scores.shape[-1])
    return 2 * x.nbytes + reached * sum(weight.nbytes for weight in weights[:3])


def routes(scores: Tensor, top: int) -> Iterator[tuple[int, Tensor, Tensor]]:
    """For each chosen expert: its number, the tokens that chose it, and its share in each."""
    best, chosen = scores.flatten(0, -2).topk(top)
    shares = best.softmax(-1)
    for expert in chosen.unique().tolist():
        tokens, ranks = (chosen == expert).nonzero(as_tuple=True)
        yield expert, tokens, shares[tokens, ranks, None]


@machine(experts_rule, lambda out, x, scores, gate, *_, top: 6 * top * x.level * matrix_size(gate)[0], experts_traffic)
def mixture_of_experts(x: Tensor, scores: Tensor, *weights: Tensor, top: int) -> Tensor:
    """Each expert's matrices stay where the checkpoint has them, so those that no token chooses are never read."""
    rows = x.flatten(0, -2)
    out = torch.zeros_like(rows)
    for expert, tokens, shares in routes(scores, top):
        gate, up, down = weights[3 * expert : 3 * expert + 3]
        out.index_add_(0, tokens, shares * linear(F.silu(linear(rows[tokens], gate)) * linear(rows[tokens], up), down))
    return out.view_as(x)
