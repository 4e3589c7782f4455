"""A mixture of experts. Which ones run depends on the data, so the whole mixture is one machine of fixed shape."""

from collections.abc import Iterator
from itertools import product
from math import prod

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


def one_expert(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return linear(F.silu(linear(x, gate)) * linear(x, up), down)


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
        out.index_add_(0, tokens, shares * one_expert(rows[tokens], *weights[3 * expert : 3 * expert + 3]))
    return out.view_as(x)


def stacked_rule(x: Spec, scores: Spec, *stacks: Spec, top: int) -> Spec:
    count = scores.shape[-1]
    require(all(stack.shape[0] % count == 0 for stack in stacks), "each stack needs a matrix for each expert")
    return experts_rule(
        x, scores, *[Spec((s.shape[0] // count, *s.shape[1:]), s.dtype) for s in stacks] * count, top=top
    )


def stacked_runs(x: Spec, scores: Spec, top: int) -> tuple[int, int]:
    """How many experts' matrices are read, and how many tokens go through each."""
    tokens, count = x.level // x.shape[-1], scores.shape[-1]
    return (tokens * top, 1) if tokens * top < count else (count, tokens)


def stacked_flops(out: Spec, x: Spec, scores: Spec, gates: Spec, *_: Spec, top: int) -> int:
    return 6 * prod(stacked_runs(x, scores, top)) * prod(matrix_size(gates)) // scores.shape[-1]


def stacked_traffic(out: Spec, x: Spec, scores: Spec, *stacks: Spec, top: int) -> int:
    return 2 * x.nbytes + stacked_runs(x, scores, top)[0] * sum(stack.nbytes for stack in stacks) // scores.shape[-1]


@machine(stacked_rule, stacked_flops, stacked_traffic)
def stacked_experts(x: Tensor, scores: Tensor, gates: Tensor, ups: Tensor, downs: Tensor, *, top: int) -> Tensor:
    """The same mixture with no look at the data. A few tokens fetch their experts; many go through every one."""
    rows, count = x.flatten(0, -2), scores.shape[-1]
    stacks = [stack.unflatten(0, (count, -1)) for stack in (gates, ups, downs)]
    best, chosen = scores.flatten(0, -2).topk(top)
    shares, out = best.softmax(-1), torch.zeros_like(rows, dtype=torch.float32)
    if len(rows) * top < count:
        for token, rank in product(range(len(rows)), range(top)):
            matrices = (stack.index_select(0, chosen[token, rank, None])[0] for stack in stacks)
            out[token].add_(shares[token, rank, None] * one_expert(rows[token], *matrices))
    else:
        for expert, share in enumerate(shares.new_zeros(len(rows), count).scatter_(1, chosen, shares).split(1, dim=1)):
            out += torch.where(share == 0, 0, share * one_expert(rows, *(stack[expert] for stack in stacks)))
    return out.view_as(x)
