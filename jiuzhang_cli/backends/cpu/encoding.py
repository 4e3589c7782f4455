"""Steps as rows of integers for the compiled kernels: an opcode, a count of work items, addresses and sizes.

The kernels trust these numbers. The level rules have checked the shapes, and the scheduler checks slots and lengths.
"""

import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor

from jiuzhang_cli.engine.plan import Step
from jiuzhang_cli.machines.packing import Q8_BYTES, matrix_size

# Past these sizes the work is bound by arithmetic rather than memory, and Torch's kernels are faster.
MAX_LINEAR_ROWS = 48
MAX_ATTENTION_TOKENS = 48
# A work item of `linear` is this many outputs, and one of `attention` this many query heads of one key head.
OUTPUT_BLOCK = 16
HEAD_BLOCK = 4

# A q4 product copies its rows into a thread's scratch.
MAX_Q4_FLOATS = 170_000

BFLOAT16, FLOAT16, FLOAT32, Q8, Q4 = range(5)  # the quantised kinds come last
KINDS = {torch.bfloat16: BFLOAT16, torch.float16: FLOAT16, torch.float32: FLOAT32}


class Opcode(IntEnum):
    LINEAR = 0
    ATTENTION = 1
    RMS_NORM = 2
    ROPE = 3
    UPDATE_CACHE = 4
    EMBEDDING = 5
    SINUSOIDS = 6
    COPY = 7
    WINOGRAD_INPUT = 8
    WINOGRAD_PRODUCT = 9
    WIDE_ATTENTION = 10
    GROUP_MOMENTS = 11
    GROUP_SCALES = 12
    GROUP_APPLY = 13
    LAYER_NORM = 14
    UNPACK = 15
    QUANTISE = 16
    BLOCK_ROWS = 17
    WIDE_LINEAR = 18


@dataclass(frozen=True)
class Op:
    opcode: Opcode
    items: int
    arguments: tuple[Tensor | int | None, ...]  # the first is the tensor written; None is address 0
    work: int  # roughly the bytes touched, which decides how finely threads share the items
    stream: Tensor | None = None  # read in order as the items go, so a thread that must wait can fetch ahead


def kind_of(weight: Tensor) -> int:
    if weight.dtype != torch.uint8:
        return KINDS[weight.dtype]
    return Q8 if weight.shape[2] == Q8_BYTES else Q4


def float_bits(value: float) -> int:
    return int(struct.unpack("q", struct.pack("d", value))[0])


def product_arguments(
    out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, up: Tensor | None, residual: Tensor | None
) -> tuple[Tensor | int | None, ...]:
    """Empty where something would have to be broadcast or converted."""
    outputs, width = matrix_size(weight)
    rows = x.numel() // width
    if out.numel() != rows * outputs or (up is not None and (up.dtype, up.shape) != (weight.dtype, weight.shape)):
        return ()
    if residual is not None and (residual.dtype, residual.shape) != (out.dtype, out.shape):
        return ()
    return (out, x, weight, bias, up, residual, kind_of(weight), rows, width, outputs)


def product(
    out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, up: Tensor | None, residual: Tensor | None
) -> Op | None:
    arguments = product_arguments(out, x, weight, bias, up, residual)
    if (
        not arguments
        or x.numel() > MAX_LINEAR_ROWS * x.shape[-1]
        or (kind_of(weight) == Q4 and x.numel() > MAX_Q4_FLOATS)
    ):
        return None
    return Op(
        Opcode.LINEAR, -(-out.shape[-1] // OUTPUT_BLOCK), arguments, weight.nbytes * (1 if up is None else 2), weight
    )


def linear(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Op | None:
    return product(out, x, weight, bias, None, None)


def cached_attention(
    out: Tensor, q: Tensor, keys: Tensor, values: Tensor, rows: Tensor, *, window: int | None = None
) -> Op | None:
    (batch, tokens, width), (_, key_heads, positions, head_width) = q.shape, keys.shape
    if tokens > MAX_ATTENTION_TOKENS:
        return None
    group = width // (key_heads * head_width)
    items = batch * tokens * key_heads * -(-group // HEAD_BLOCK)
    arguments = (out, q, keys, values, rows, tokens, key_heads, group, positions, head_width, window or positions)
    return Op(Opcode.ATTENTION, items, arguments, work=1 << 24)  # it grows with the cache, so always share it finely


def rms_norm(out: Tensor, x: Tensor, weight: Tensor, *, eps: float) -> Op | None:
    if weight.dtype != torch.float32:
        return None
    return Op(Opcode.RMS_NORM, x.numel() // weight.numel(), (out, x, weight, weight.numel(), float_bits(eps)), x.nbytes)


def rope(out: Tensor, x: Tensor, table: Tensor, *, pairing: str) -> Op | None:
    width = x.shape[-1]
    op = Op(Opcode.ROPE, x.numel() // width, (out, x, table, width, table.shape[-1]), x.nbytes)
    return op if pairing == "halves" else None


def update_cache(out: Tensor, cache: Tensor, new: Tensor, rows: Tensor) -> Op:
    batch, tokens, _ = new.shape
    return Op(Opcode.UPDATE_CACHE, batch * tokens, (out, new, rows, tokens, *cache.shape[1:]), new.nbytes)


def embedding(out: Tensor, ids: Tensor, table: Tensor) -> Op:
    return Op(Opcode.EMBEDDING, ids.numel(), (out, ids, table, kind_of(table), *matrix_size(table)), out.nbytes)


def sinusoids(
    out: Tensor, positions: Tensor, *, frequencies: tuple[float, ...], axes: tuple[int, ...], scale: float = 1.0
) -> Op | None:
    if positions.dtype != torch.int64 or positions.shape[-1] != 1:
        return None
    arguments = (out, positions, torch.tensor(frequencies, dtype=torch.float32), len(frequencies), float_bits(scale))
    return Op(Opcode.SINUSOIDS, positions.numel(), arguments, out.nbytes)


def take(out: Tensor, x: Tensor, *, axis: int, start: int, end: int | None) -> Op | None:
    runs = x.shape[: axis % x.ndim].numel()
    skipped = range(x.shape[axis])[start:end].start * x.shape[axis % x.ndim + 1 :].numel()
    arguments = (out, x, skipped, x.numel() // runs, out.numel() // runs)
    return Op(Opcode.COPY, runs, arguments, out.nbytes) if x.dtype == torch.float32 else None


ENCODERS: dict[str, Callable[..., Op | None]] = {
    "linear": linear,
    "gated_linear": lambda out, x, gate, up: product(out, x, gate, None, up, None),
    "biased_linear_add": lambda out, x, weight, bias, residual: product(out, x, weight, bias, None, residual),
    "linear_add": lambda out, x, weight, residual: product(out, x, weight, None, None, residual),
    "cached_attention": cached_attention,
    "rms_norm": rms_norm,
    "rope": rope,
    "update_cache": update_cache,
    "embedding": embedding,
    "sinusoids": sinusoids,
    "take": take,
}


def encode(step: Step, tensors: Mapping[str, Tensor]) -> Op | None:
    """None where no compiled kernel suits the step."""
    if step.machine not in ENCODERS:
        return None
    return ENCODERS[step.machine](tensors[step.write], *(tensors[name] for name in step.reads), **step.options)
