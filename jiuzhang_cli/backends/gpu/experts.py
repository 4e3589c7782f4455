"""A mixture of experts for a few tokens, in which the device itself picks the experts and the host never waits."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from jiuzhang_cli.engine.buffers import Buffer
from jiuzhang_cli.engine.pieces import OnDemand
from jiuzhang_cli.machines.experts import Mixture, choices, one_expert
from jiuzhang_cli.machines.packing import rearranged


def can_pick_on_device(reads: Sequence[Buffer], top: int) -> bool:
    """Say whether there are no more choices than experts. Each copies its expert, so more are better grouped."""
    scores = reads[1]
    experts = scores.shape[-1]
    is_streamed = any(isinstance(read, OnDemand) for read in reads)
    return scores.level // experts * top <= experts and not is_streamed


def picked_experts(x: Tensor, scores: Tensor, *weights: Any, **attributes: Any) -> Tensor:
    """Compute what `mixture_of_experts` gives. The matrices must be stacked."""
    mixture = Mixture(**attributes)
    inputs = x.flatten(0, -2)
    scales, biases, stacks = mixture.sorted(weights)
    chosen, shares = choices(scores, scales, mixture)

    def pick(expert: Tensor, stack: Tensor) -> Tensor:
        return stack.view(scores.shape[-1], -1, *stack.shape[1:]).index_select(0, expert)[0]

    def through(token: int, expert: Tensor) -> Tensor:
        matrices = [rearranged(stack, partial(pick, expert)) for stack in stacks]
        return one_expert(inputs[token], matrices, [pick(expert, bias) for bias in biases], mixture)

    def mixed(token: int) -> Tensor:
        results = torch.stack([through(token, expert) for expert in chosen[token].split(1)])
        return (shares[token, :, None] * results).sum(0)

    return torch.stack([mixed(token) for token in range(len(inputs))]).view_as(x)
