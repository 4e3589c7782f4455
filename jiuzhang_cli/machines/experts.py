"""A mixture of experts. Which ones run depends on the data, so the whole mixture is one machine of fixed shape.

It reads the tokens, a score for each expert, perhaps a scale for each, perhaps biases, and then the matrices as they
are stored: a set for each expert in turn, or one set in which each matrix is all the experts' own, stacked along its
rows. A set is a gate, an up and a down matrix, or two matrices if the first two are fused. There is one vector of
biases for each matrix of a set, with all the experts' own end to end.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from math import prod
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar, get_args

import numpy as np

from jiuzhang_cli.engine.buffers import Buffer, OnDemand, Piece, spec_of
from jiuzhang_cli.engine.machine import Selection, machine, require
from jiuzhang_cli.engine.plan import Spec
from jiuzhang_cli.machines.elementwise import gelu, silu
from jiuzhang_cli.machines.packing import Matrix, matrix_size
from jiuzhang_cli.machines.products import linear, widening_bytes

if TYPE_CHECKING:
    from torch import Tensor

Fused = Literal["gate_up", "up_gate"]
Activation = Literal["silu", "tanh_gelu", "clamped"]
Read = TypeVar("Read")


class Mixture(NamedTuple):
    """The machine's attributes."""

    top: int  # how many experts each token chooses
    renormalise: bool = True  # whether the softmax is over the chosen scores alone, and not over them all
    scaled: bool = False  # whether a vector with a factor for each expert's share is read before the matrices
    fused: Fused | None = None  # the order of the gate's and the up matrix's rows, where they are one matrix
    activation: Activation = "silu"
    limit: float = 0.0  # of the `clamped_gate`
    gain: float = 0.0
    biased: bool = False

    @property
    def set_size(self) -> int:
        return 2 if self.fused else 3

    def sorted(self, weights: Sequence[Read]) -> tuple[Read | None, Sequence[Read], Sequence[Read]]:
        """Sort the reads that follow the scores into the scales, the biases and the matrices."""
        vectors = self.scaled + self.biased * self.set_size
        return weights[0] if self.scaled else None, weights[self.scaled : vectors], weights[vectors:]

    def selection(self, scores: Spec, weights: Sequence[object]) -> Selection:
        """Say where the matrices are, given the reads that follow the scores."""
        experts = scores.shape[-1]
        *_, matrices = self.sorted(weights)
        stacked = 1 if len(matrices) == self.set_size * experts else experts
        return Selection(first_read=2 + len(weights) - len(matrices), alternatives=experts, stacked=stacked)

    def expert_specs(self, scores: Spec, weights: Sequence[Spec]) -> list[Spec]:
        """Return the specs of the first expert's matrices."""
        *_, matrices = self.sorted(weights)
        first = Piece(0, self.selection(scores, weights).stacked)
        return [first.spec(matrix) for matrix in matrices[: self.set_size]]


def experts_rule(x: Spec, scores: Spec, *weights: Spec, **attributes: Any) -> Spec:
    mixture = Mixture(**attributes)
    experts = scores.shape[-1]
    require(scores.shape[:-1] == x.shape[:-1], "each token needs a score for each expert")
    require(1 <= mixture.top <= experts, "a token must choose at least one expert, and at most all")
    require(mixture.fused in (None, "gate_up", "up_gate"), "the order of the fused matrices is unknown")
    require(mixture.activation in get_args(Activation), "the activation is unknown")
    require((mixture.activation == "clamped") == (mixture.limit > 0), "a clamped gate, and no other, has a limit")
    require(bool(weights), "it needs the experts' weights")
    scales, biases, matrices = mixture.sorted(weights)
    require(len(matrices) >= mixture.set_size, "each expert needs a gate, an up and a down matrix")
    require(scales is None or scales.shape == (experts,), "each expert needs a scale")

    stacked = mixture.selection(scores, weights).stacked
    width = x.shape[-1]
    _, inner = matrix_size(matrices[mixture.set_size - 1])
    widening = [(2 * inner, width)] if mixture.fused else [(inner, width)] * 2
    one_set = [*widening, (width, inner)]
    sizes = [(stacked * rows, columns) for rows, columns in one_set]
    are_sized = list(map(matrix_size, matrices)) == sizes * (experts // stacked)
    require(are_sized, "each expert needs a gate, an up and a down matrix")
    require(all(matrix.shape[0] % stacked == 0 for matrix in matrices), "a packed block holds rows of two experts")
    bias_shapes = [(experts * rows,) for rows, _ in one_set] if mixture.biased else []
    require([bias.shape for bias in biases] == bias_shapes, "each row of each expert needs a bias")
    return Spec(x.shape)


def experts_selection(x: Spec, scores: Spec, *weights: Spec, **attributes: Any) -> Selection:
    return Mixture(**attributes).selection(scores, weights)


def experts_flops(out: Spec, x: Spec, scores: Spec, *weights: Spec, **attributes: Any) -> int:
    _, inner = matrix_size(weights[-1])
    return 6 * Mixture(**attributes).top * x.level * inner


def experts_traffic(out: Spec, x: Spec, scores: Spec, *weights: Spec, **attributes: Any) -> int:
    """Count the most bytes that it can touch, since tokens may choose the same experts."""
    mixture = Mixture(**attributes)
    reached = min(mixture.top * prod(x.shape[:-1]), scores.shape[-1])
    return 2 * x.nbytes + reached * sum(matrix.nbytes for matrix in mixture.expert_specs(scores, weights))


def experts_temporaries(out: Spec, x: Spec, scores: Spec, *weights: Spec, **attributes: Any) -> int:
    """Count the routing, the output, one expert's work if every token chooses it, and a GPU's copy of that expert."""
    mixture = Mixture(**attributes)
    matrices = mixture.expert_specs(scores, weights)
    width, inner = matrix_size(matrices[-1])
    floats_each = 2 * scores.shape[-1] + 10 * mixture.top + 5 * width + 4 * inner
    is_stacked = mixture.selection(scores, weights).stacked > 1
    copied = sum(matrix.nbytes for matrix in matrices) if is_stacked else 0
    return 4 * prod(x.shape[:-1]) * floats_each + copied + max(map(widening_bytes, matrices))


def choices(scores: Tensor, scales: Tensor | None, mixture: Mixture) -> tuple[Tensor, Tensor]:
    """Return the experts that each token chooses, and the share that it gives each."""
    scores = scores.flatten(0, -2)
    best, chosen = scores.topk(mixture.top)
    shares = best.softmax(-1) if mixture.renormalise else scores.softmax(-1).gather(1, chosen)
    return chosen, shares if scales is None else shares * scales[chosen]


def clamped_gate(gate: Tensor, up: Tensor, limit: float, gain: float) -> Tensor:
    gate = gate.clamp(max=limit)
    return (up.clamp(-limit, limit) + 1) * gate * (gain * gate).sigmoid()


def one_expert(x: Tensor, matrices: Sequence[Matrix], biases: Sequence[Tensor], mixture: Mixture) -> Tensor:
    *widening, down = zip_longest(matrices, biases)
    if mixture.fused is None:
        gate, up = (linear(x, *layer) for layer in widening)
    elif mixture.fused == "gate_up":
        gate, up = linear(x, *widening[0]).chunk(2, dim=-1)
    else:
        up, gate = linear(x, *widening[0]).chunk(2, dim=-1)
    if mixture.activation == "clamped":
        return linear(clamped_gate(gate, up, mixture.limit, mixture.gain), *down)
    activated = silu(gate) if mixture.activation == "silu" else gelu(gate, approximate="tanh")
    return linear(activated * up, *down)


def in_turn(experts: Sequence[int], matrices: Sequence[Matrix], set_size: int, stacked: int) -> Iterator[list[Buffer]]:
    """Yield the matrices of each of these experts. Streamed ones are fetched while the next are read ahead."""

    def pieces(expert: int) -> list[tuple[Buffer, Piece]]:
        stack, place = divmod(expert, stacked)
        return [(Buffer.of(matrix), Piece(place, stacked)) for matrix in matrices[stack * set_size :][:set_size]]

    def read_ahead(some: Sequence[int]) -> list[Any]:
        wanted = [pair for expert in some for pair in pieces(expert)]
        return [matrix.read_ahead(piece) for matrix, piece in wanted if isinstance(matrix, OnDemand)]

    def fetched(matrix: Buffer, piece: Piece) -> Buffer:
        return matrix.fetch(piece) if isinstance(matrix, OnDemand) else piece.of(matrix)

    waits = read_ahead(experts[:1])
    for turn, expert in enumerate(experts):
        for wait in waits:
            wait()
        held = [fetched(matrix, piece) for matrix, piece in pieces(expert)]
        waits = read_ahead(experts[turn + 1 : turn + 2])
        yield held


@machine(
    experts_rule,
    experts_flops,
    experts_traffic,
    kind="product",
    takes_quantised=True,
    temporaries=experts_temporaries,
    selection=experts_selection,
)
def mixture_of_experts(x: Tensor, scores: Tensor, *weights: Any, **attributes: Any) -> Tensor:
    """Run each chosen expert once, on the tokens that chose it. The others are never read."""
    import torch

    mixture = Mixture(**attributes)
    inputs = x.flatten(0, -2)
    scales, biases, all_matrices = mixture.sorted(weights)
    chosen, shares = choices(scores, scales, mixture)
    # This is the one value that the host reads, so a GPU is waited for once.
    experts, counts = np.unique(Buffer.of(chosen).numpy(), return_counts=True)
    by_expert = chosen.flatten().argsort(stable=True)
    tokens_of = (by_expert // mixture.top).split(counts.tolist())
    shares_of = shares.flatten()[by_expert, None].split(counts.tolist())

    stacked = mixture.selection(spec_of(scores), weights).stacked
    matrices_of = in_turn(experts.tolist(), all_matrices, mixture.set_size, stacked)
    out = torch.zeros_like(inputs, dtype=torch.float32)
    for expert, tokens, share, matrices in zip(experts.tolist(), tokens_of, shares_of, matrices_of, strict=True):
        operands = [matrix.operand() for matrix in matrices]
        own_biases = [bias.view(scores.shape[-1], -1)[expert] for bias in biases]
        out.index_add_(0, tokens, share * one_expert(inputs[tokens], operands, own_biases, mixture))
    return out.view_as(x)
