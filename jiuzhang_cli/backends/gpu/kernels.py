"""Steps as calls that never wait for the device. What the host must know, it has from its own copy of the rows.

The one exception is a mixture of experts on many tokens, which waits to learn how many chose each expert.
"""

import sys
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jiuzhang_cli.backends.reference.backend import plain_operands
from jiuzhang_cli.engine.buffers import Buffer, OnDemand
from jiuzhang_cli.engine.machine import MACHINES, Machine
from jiuzhang_cli.engine.plan import FLOATS, Spec, Step
from jiuzhang_cli.engine.scheduler import Launch
from jiuzhang_cli.machines.attention import attend_with_mask, sinks_and_rows
from jiuzhang_cli.machines.experts import Mixture, choices, one_expert
from jiuzhang_cli.machines.packing import rearranged

SHORTEST_BUCKET = 256


def launch(step: Step, buffers: Mapping[str, Buffer], rows: Mapping[str, np.ndarray], arithmetic: str) -> Launch:
    """Make the call that runs a step: a kernel of this file where one suits it, or else its plain compute."""
    out = buffers[step.write]
    reads = [buffers[name] for name in step.reads]
    if step.machine == "update_cache" and _has_a_token_a_row(reads[1], reads[-1]):
        return partial(append_token, *_tensors(*reads))
    if step.machine == "cached_attention" and _has_a_token_a_row(out, reads[-1]):
        return partial(decode_attention, *_tensors(out, *reads), host_rows=rows[step.reads[-1]], **step.options)
    if step.machine == "linear" and all(weight.dtype == out.dtype for weight in reads[1:]):
        return partial(product, *_tensors(out, *reads))
    machine = MACHINES[step.machine]
    if step.machine == "mixture_of_experts" and can_pick_on_device(reads, step.options["top"]):
        machine = machine._replace(compute=picked_experts)
    return _converting_launch(machine, step, buffers, rows, arithmetic)


def _has_a_token_a_row(x: Buffer, rows: Buffer) -> bool:
    return x.shape[0] * x.shape[1] == rows.shape[0]


def _tensors(*buffers: Buffer) -> list[Tensor]:
    return [buffer.torch() for buffer in buffers]


def bucket(length: int) -> int:
    """Round a length up to one of two sizes an octave, so an answer meets few shapes and masks few keys."""
    octave = 1 << (length - 1).bit_length()
    grain = max(octave // 4, SHORTEST_BUCKET)
    return length + -length % grain


def append_token(cache: Tensor, new: Tensor, rows: Tensor) -> None:
    _, heads, size, head_width = cache.shape
    positions = rows[:, -2]
    pages = rows.gather(1, positions[:, None] // size % (rows.shape[1] - 2))[:, 0]
    cache[pages, :, positions % size] = new.view(-1, heads, head_width).to(cache.dtype)


def decode_attention(
    out: Tensor,
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    *last: Tensor,
    host_rows: np.ndarray,
    window: int | None = None,
) -> None:
    """Attend for one token a row. Torch has no attention over pages, so each row's newest positions are gathered."""
    sinks, rows = sinks_and_rows(last)
    _, key_heads, size, head_width = keys.shape
    longest = int(host_rows[:, -1].max())
    ages = torch.arange(min(bucket(longest), window or sys.maxsize), device=q.device)
    newest = rows[:, -2, None]
    # A short row repeats its first position, since any other place may hold a NaN, which a mask would not hide.
    positions = (newest - ages).clamp(min=0)
    pages = rows.gather(1, positions // size % (rows.shape[1] - 2))
    seen_keys, seen_values = (cache[pages, :, positions % size].transpose(1, 2) for cache in (keys, values))
    # The queries that share a key head lie along that head's query axis.
    queries = q.view(len(rows), key_heads, -1, head_width).to(keys.dtype)
    sinks = None if sinks is None else sinks.view(key_heads, -1)
    mixed = attend_with_mask(queries, seen_keys, seen_values, (ages <= newest)[:, None, None], sinks)
    # As in the plain machine, a row of NaN scores must not pass for a masked one.
    mixed = mixed + 0 * queries + 0 * seen_keys[:, :, :1]
    out.copy_(mixed.reshape(out.shape))


def product(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
    """Compute a linear step straight into its pond."""
    left = x.flatten(0, -2).to(out.dtype)
    right = weight.flatten(1).T
    if bias is None:
        torch.mm(left, right, out=out.flatten(0, -2))
    else:
        torch.addmm(bias, left, right, out=out.flatten(0, -2))


def _converting_launch(
    machine: Machine, step: Step, buffers: Mapping[str, Buffer], rows: Mapping[str, np.ndarray], arithmetic: str
) -> Launch:
    """Make the call that converts a step's reads to their working types, and runs its plain compute."""
    out = buffers[step.write].torch()
    reads = plain_operands(step, buffers, rows)
    dtypes = _working_types(machine, [buffers[name].spec for name in step.reads], arithmetic)
    options: dict[str, Any] = step.options
    for name in machine.tables:  # uploaded once, and not at every call
        table = torch.from_numpy(np.array(options[name]))  # which Torch's default type does not reach
        options[name] = (table.float() if table.is_floating_point() else table).to(out.device)

    def run() -> None:
        converted = [read.to(getattr(torch, dtypes[i])) if i in dtypes else read for i, read in enumerate(reads)]
        result = machine.compute(*converted, **options)
        if step.action != "update_cache":
            out.copy_(result)

    return run


def _working_types(machine: Machine, reads: list[Spec], arithmetic: str) -> dict[int, str]:
    """Return, by index, the type that each read is converted to. The others are used as they are."""
    if machine.kind in ("move", "lookup"):
        return {}
    if machine.kind == "product":  # its weights follow its input
        return {0: reads[-1].dtype if reads[-1].dtype in FLOATS else arithmetic}
    dtype = arithmetic if machine.kind == "attention" else "float32"
    return {index: dtype for index, read in enumerate(reads) if read.dtype in FLOATS}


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
