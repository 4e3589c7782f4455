"""The machines of a Gated DeltaNet, which keeps a summary of fixed size where attention keeps every token.

Each state has a pair of machines. The first reads the state as it was before the run's tokens, and gives their
outputs. The second writes the state after them, to the pages that `engine/states.py` describes.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from jiuzhang_cli.engine.machine import machine, per_element, require
from jiuzhang_cli.engine.plan import Spec
from jiuzhang_cli.engine.states import kept_states
from jiuzhang_cli.machines.caches import by_row, check_rows

if TYPE_CHECKING:
    from torch import Tensor

# Added to a query's or a key's squared length before it is scaled to one.
LENGTH_EPS = 1e-6
# The plain compute solves for this many tokens at a time.
CHUNK = 64


def used_bytes(state: Spec, rows: Spec) -> int:
    return state.nbytes // state.shape[0] * rows.shape[0]


def read_traffic(out: Spec, state: Spec, x: Spec, *others: Spec, **_: Any) -> int:
    return used_bytes(state, others[-1]) + sum(spec.nbytes for spec in (out, x, *others))


def update_traffic(out: Spec, state: Spec, x: Spec, *others: Spec, **_: Any) -> int:
    return 2 * used_bytes(state, others[-1]) + sum(spec.nbytes for spec in others)


def keep_recent_rule(recent: Spec, x: Spec, rows: Spec) -> Spec:
    check_rows(x, rows, fewest_pages=2)
    require(len(recent.shape) == 3 and recent.shape[2] == x.shape[2], "the state holds tokens of another width")
    return recent


def short_convolution_rule(recent: Spec, x: Spec, taps: Spec, rows: Spec) -> Spec:
    _, earlier, channels = keep_recent_rule(recent, x, rows).shape
    require(taps.shape == (earlier + 1, 1, channels), "each channel needs a tap for its token and for each one kept")
    return Spec(x.shape)


def short_convolution_flops(out: Spec, recent: Spec, x: Spec, taps: Spec, rows: Spec) -> int:
    return (2 * taps.shape[0] + 4) * out.level


@machine(short_convolution_rule, short_convolution_flops, read_traffic)
def short_convolution(recent: Tensor, x: Tensor, taps: Tensor, rows: Tensor) -> Tensor:
    """Return SiLU of each channel's weighted sum over its last few tokens. `recent` has those from before `x`."""
    import torch
    import torch.nn.functional as F

    sums = torch.zeros_like(x)
    for row, (tokens, own_sums) in by_row(rows, x, sums):
        joined = torch.cat([recent[int(row.pages[0])], tokens])
        for start, tap in enumerate(taps):
            own_sums += joined[start : start + row.tokens] * tap.float()
    return F.silu(sums)


@machine(keep_recent_rule, traffic=update_traffic, action="update_cache", kind="move")
def keep_recent(recent: Tensor, x: Tensor, rows: Tensor) -> Tensor:
    """Keep the last few of the tokens that each row had before and those that it has now."""
    import torch

    for row, (tokens,) in by_row(rows, x):
        joined = torch.cat([recent[int(row.pages[0])], tokens])
        for page, taken in kept_states(row).items():
            recent[page] = joined[taken : taken + recent.shape[1]]
    return recent


def log_decay_rule(x: Spec, log_rates: Spec, bias: Spec) -> Spec:
    require(log_rates.shape == bias.shape == x.shape[-1:], "each head needs a rate and a bias")
    return Spec(x.shape)


@machine(log_decay_rule, per_element(10), rowwise=True)
def log_decay(x: Tensor, log_rates: Tensor, bias: Tensor) -> Tensor:
    """Return the logarithm of the share of its state that each head keeps at each token."""
    import torch.nn.functional as F

    return -log_rates.float().exp() * F.softplus(x + bias.float())


class DeltaHeads(NamedTuple):
    """The sizes of a DeltaNet's heads.

    A state is [pages, heads, key width, value width]. A token's channels are its queries, keys and values.
    """

    heads: int
    key_width: int
    value_width: int
    key_heads: int  # several heads may share one head's queries and keys

    @classmethod
    def of(cls, state_shape: tuple[int, ...], channels: int) -> DeltaHeads:
        _, heads, key_width, value_width = state_shape
        return cls(heads, key_width, value_width, (channels - heads * value_width) // (2 * key_width))

    @property
    def key_channels(self) -> int:
        return self.key_heads * self.key_width

    @property
    def value_channels(self) -> int:
        return self.heads * self.value_width

    @property
    def channels(self) -> int:
        return 2 * self.key_channels + self.value_channels

    def split(self, qkv: Tensor, tiled: bool) -> tuple[Tensor, Tensor, Tensor]:
        """Split one row into its queries, keys and values, each as [heads, tokens, width].

        Heads that share a key head are neighbours, unless they are `tiled`: then the key heads take turns.
        """
        q, k, v = qkv.split_with_sizes([self.key_channels, self.key_channels, self.value_channels], dim=1)
        group = self.heads // self.key_heads

        def for_each_head(shared: Tensor) -> Tensor:
            apart = by_head(shared, self.key_heads)
            return apart.repeat(group, 1, 1) if tiled else apart[:, None].expand(-1, group, -1, -1).flatten(0, 1)

        return for_each_head(q), for_each_head(k), by_head(v, self.heads)


def by_head(x: Tensor, heads: int) -> Tensor:
    return x.reshape(len(x), heads, -1).transpose(0, 1)


def delta_rule_rule(state: Spec, qkv: Spec, log_decays: Spec, strengths: Spec, rows: Spec, *, tiled: bool) -> Spec:
    check_rows(qkv, rows, fewest_pages=2)
    require(len(state.shape) == 4, "the state must have a matrix for each head")
    sizes = DeltaHeads.of(state.shape, qkv.shape[2])
    are_whole = sizes.key_heads > 0 and sizes.channels == qkv.shape[2]
    require(are_whole and sizes.heads % sizes.key_heads == 0, "the heads do not fit the state")
    for_each_head = (*qkv.shape[:2], sizes.heads)
    require(log_decays.shape == strengths.shape == for_each_head, "each head needs a decay and a strength")
    return Spec((*qkv.shape[:2], 2 * sizes.value_channels))


def state_flops(per_value: int) -> Any:
    """Make a counter of flops, for a machine that spends `per_value` on each value of one state at each token."""
    return lambda out, state, qkv, *_, **__: per_value * state.level // state.shape[0] * qkv.shape[0] * qkv.shape[1]


def delta_temporaries(out: Spec, state: Spec, qkv: Spec, *_: Spec, **__: Any) -> int:
    """Count the bytes of the result twice, and of one row's queries, keys, copies of its state and chunk of work."""
    heads, key_width, value_width = state.shape[1:]
    chunk_floats = CHUNK * (8 * CHUNK + 6 * key_width + 6 * value_width)
    floats = qkv.shape[1] * 5 * key_width + 4 * key_width * value_width + chunk_floats
    return 2 * out.nbytes + 4 * heads * floats


@machine(delta_rule_rule, state_flops(6), read_traffic, temporaries=delta_temporaries)
def delta_rule(
    state: Tensor, qkv: Tensor, log_decays: Tensor, strengths: Tensor, rows: Tensor, *, tiled: bool
) -> Tensor:
    """Return each token's outputs, and then its corrections, from which `update_delta_state` makes the next state.

    With keys of length one, and queries of length one over the root of their width, each head does this at each token:

        S = decay * S
        correction = sigmoid(strength) * (value - key @ S)
        S = S + outer(key, correction)
        output = query @ S

    The corrections are given divided by their keys' lengths, so that they go with the keys as those are in `qkv`.
    """
    import torch

    sizes = DeltaHeads.of(state.shape, qkv.shape[2])
    results = qkv.new_empty(*qkv.shape[:2], 2, sizes.heads, sizes.value_width)
    for row, (own_qkv, own_decays, own_strengths, own_results) in by_row(rows, qkv, log_decays, strengths, results):
        q, k, v = sizes.split(own_qkv, tiled)
        key_scales = _unit_scales(k)
        operands = [q * _unit_scales(q) * sizes.key_width**-0.5, k * key_scales, v]
        operands += [by_head(own_decays, sizes.heads), by_head(own_strengths, sizes.heads).sigmoid()]
        current = state[int(row.pages[0])]
        for start in range(0, row.tokens, CHUNK):
            chunk = slice(start, start + CHUNK)
            outputs, corrections, current = _solved(current, *(operand[:, chunk] for operand in operands))
            own_results[chunk] = torch.stack([outputs, corrections * key_scales[:, chunk]]).permute(2, 0, 1, 3)
    return results.flatten(2)


def _unit_scales(x: Tensor) -> Tensor:
    return (x.square().sum(-1, keepdim=True) + LENGTH_EPS).rsqrt()


def _solved(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decays: Tensor, strengths: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Work out the outputs and the corrections of several tokens at once, and the state after them.

    A correction depends linearly on the earlier ones, so together they are the solution of a triangular system.
    """
    import torch

    state_left = log_decays.cumsum(1).exp()  # at each token, of the state that there was before them all
    # At [i, j]: what is left at token i of token j's correction.
    left = log_decays.expand(-1, -1, k.shape[1]).tril(-1).cumsum(1).exp().tril()
    overlaps = strengths * left * (k @ k.mT)
    errors = strengths * (v - state_left * (k @ state))
    corrections = torch.linalg.solve_triangular(overlaps, errors, upper=False, unitriangular=True)
    outputs = state_left * (q @ state) + (left * (q @ k.mT)) @ corrections
    return outputs, corrections, _advanced(state, k, log_decays, corrections)


def _advanced(state: Tensor, k: Tensor, log_decays: Tensor, corrections: Tensor) -> Tensor:
    import torch.nn.functional as F

    # What is left after the last token: first of the state, and then of each token's correction.
    left = F.pad(log_decays, (0, 0, 0, 1)).flip(1).cumsum(1).flip(1).exp()
    return left[:, :1] * state + (left[:, 1:] * k).mT @ corrections


def update_delta_state_rule(
    state: Spec, qkv: Spec, log_decays: Spec, results: Spec, rows: Spec, *, tiled: bool
) -> Spec:
    expected = delta_rule_rule(state, qkv, log_decays, log_decays, rows, tiled=tiled)
    require(results.shape == expected.shape, "each head needs an output and a correction")
    return state


@machine(update_delta_state_rule, state_flops(3), update_traffic, action="update_cache")
def update_delta_state(
    state: Tensor, qkv: Tensor, log_decays: Tensor, results: Tensor, rows: Tensor, *, tiled: bool
) -> Tensor:
    """Decay each row's state, and add the corrections in `delta_rule`'s `results`."""
    sizes = DeltaHeads.of(state.shape, qkv.shape[2])
    for row, (own_qkv, own_decays, own_results) in by_row(rows, qkv, log_decays, results):
        _, k, _ = sizes.split(own_qkv, tiled)
        decays = by_head(own_decays, sizes.heads)
        corrections = by_head(own_results[:, sizes.value_channels :], sizes.heads)
        for page, taken in kept_states(row).items():
            state[page] = _advanced(state[int(row.pages[0])], k[:, :taken], decays[:, :taken], corrections[:, :taken])
    return state
