"""The layers that architectures are written with. Each declares its weights under the scope `w` that it is given."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jiuzhang_cli import machines as machines  # importing them registers them
from jiuzhang_cli.engine.builder import Builder, Scope, Value, call
from jiuzhang_cli.engine.plan import Traits

LONGEST_TIMESTEP_PERIOD = 10000

# The traits of the usual kinds of plan.
DECODER = Traits(in_loop=True, by_token=True, has_language_weights=True)
DENOISER_PREFIX = Traits(denoises=True)
DENOISER_STEP = Traits(in_loop=True, denoises=True)
SAMPLER = Traits(in_loop=True)
VAE = Traits(needs_precision=True)

Activation = Callable[[Value], Value]


class Table(NamedTuple):
    """An input that lists each sequence's pages, as `engine/states.py` describes, and the caches that it serves."""

    rows: Value
    pages: int  # in each cache
    page_tokens: int
    window: int | None = None  # if the caches drop the pages that have left one


class Cache(NamedTuple):
    """One layer's KV cache."""

    keys: Value
    values: Value
    rows: Value


def linear(w: Scope, x: Value, outputs: int, bias: bool = False) -> Value:
    weights = [w.weight(outputs, x.width)]
    if bias:
        weights.append(w.bias(outputs))
    return call("linear", x, *weights, at=w)


def embedding(w: Scope, ids: Value, count: int, width: int) -> Value:
    return call("embedding", ids, w.weight(count, width), at=w)


def conv(w: Scope, x: Value, outputs: int, size: int = 3, stride: int = 1, padding: tuple[int, int] = (1, 1)) -> Value:
    """Apply a square convolution. Pictures have their channels last, so a 1x1 convolution is a linear layer."""
    weight = w.weight(outputs, x.width, size, size)
    bias = w.bias(outputs)
    if size == 1:
        return call("linear", x, weight, bias, at=w)
    return call("conv2d", x, weight, bias, at=w, stride=stride, padding=padding)


def upsample(x: Value, size: tuple[int, ...] = ()) -> Value:
    """Enlarge a picture to this height and width, or else to twice its size."""
    height, width = size or (2 * x.shape[1], 2 * x.shape[2])
    return call("upsample", x, height=height, width=width)


def timestep_frequencies(count: int) -> tuple[float, ...]:
    """Compute diffusers' float32 frequencies.

    The exponential is taken in float64 and rounded, so it is the same on every CPU.
    """
    exponents = -math.log(LONGEST_TIMESTEP_PERIOD) * np.arange(count, dtype=np.float32) / count
    return tuple(np.exp(exponents, dtype=np.float64).astype(np.float32).tolist())


def timestep_embedding(w: Scope, timestep: Value, width: int) -> Value:
    return sinusoids(w, timestep, timestep_frequencies(width // 2))


def sinusoids(
    w: Scope, positions: Value, frequencies: tuple[float, ...], axes: tuple[int, ...] = (), scale: float = 1.0
) -> Value:
    """Compute cosines and sines. Where a position has several axes, `axes` says which one turns each frequency."""
    axes = axes or (0,) * len(frequencies)
    return call("sinusoids", positions, at=w, frequencies=frequencies, axes=axes, scale=scale)


def rms_norm(w: Scope, x: Value, eps: float, width: int | None = None, offset: float = 0.0) -> Value:
    """Apply RMSNorm to all the channels, or to each run of `width` by itself, as for attention's heads.

    Some models store each weight less an `offset` of one.
    """
    offsets = {"offset": offset} if offset else {}
    return call("rms_norm", x, w.weight(width or x.width), at=w, eps=eps, **offsets)


def layer_norm(w: Scope, x: Value, eps: float) -> Value:
    return call("layer_norm", x, w.weight(x.width), w.bias(x.width), at=w, eps=eps)


def silu(x: Value) -> Value:
    return call("silu", x)


def gelu(x: Value) -> Value:
    return call("gelu", x, approximate="none")


def tanh_gelu(x: Value) -> Value:
    return call("gelu", x, approximate="tanh")


def times(x: Value, factor: float) -> Value:
    return call("affine", x, scale=(factor,), shift=(0.0,))


def one_plus(x: Value) -> Value:
    return call("affine", x, scale=(1.0,), shift=(1.0,))


def split(x: Value, parts: int) -> list[Value]:
    """Split the channels into equal parts."""
    width = x.width // parts
    return [call("take", x, axis=-1, start=start, end=start + width) for start in range(0, x.width, width)]


def for_each_branch(x: Value, branches: int) -> Value:
    """Repeat the one row of `x` for each guidance branch."""
    return call("concat", *[x] * branches, axis=0) if branches > 1 else x


def plain_mlp(
    first: Scope, second: Scope, x: Value, inner: int, outputs: int, activation: Activation, bias: bool = True
) -> Value:
    return linear(second, activation(linear(first, x, inner, bias)), outputs, bias)


def gated_mlp(
    gate: Scope, up: Scope, down: Scope, x: Value, inner: int, activation: Activation = silu, bias: bool = False
) -> Value:
    gated = activation(linear(gate, x, inner, bias)) * linear(up, x, inner, bias)
    return linear(down, gated, x.width, bias)


def slot_table(plan: Builder, rows: int, slots: int, positions: int) -> Table:
    """Declare the table of caches in which each sequence has a single page, its slot."""
    return Table(plan.input("rows", rows, 3, dtype="int64"), slots, positions)


def kv_cache(w: Scope, table: Table, heads: int, head_width: int) -> Cache:
    shape = (table.pages, heads, table.page_tokens, head_width)
    keys = table.rows.builder.state(w.key_cache, "appended", *shape, window=table.window)
    values = table.rows.builder.state(w.value_cache, "appended", *shape, window=table.window)
    return Cache(keys, values, table.rows)


def appended(cache: Cache, k: Value, v: Value) -> Cache:
    """Write these keys and values at the end of each row, and return the cache as it then is."""
    keys = call("update_cache", cache.keys, k, cache.rows)
    values = call("update_cache", cache.values, v, cache.rows)
    return Cache(keys, values, cache.rows)
