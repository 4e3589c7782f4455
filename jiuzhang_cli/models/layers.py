"""The words that architectures are written in. Each declares its weights under the scope that it is given."""

import math
from typing import NamedTuple

import torch

from jiuzhang_cli import machines as machines  # registers them
from jiuzhang_cli.engine.builder import Scope, Value, call


class Cache(NamedTuple):
    keys: Value
    values: Value
    rows: Value


def linear(w: Scope, x: Value, outputs: int, bias: bool = False) -> Value:
    return call("linear", x, w.weight(outputs, x.width), *([w.bias(outputs)] if bias else []), at=w)


def embedding(w: Scope, ids: Value, count: int, width: int) -> Value:
    return call("embedding", ids, w.weight(count, width), at=w)


def conv(w: Scope, x: Value, outputs: int, size: int = 3, stride: int = 1, padding: tuple[int, int] = (1, 1)) -> Value:
    weights = w.weight(outputs, x.width, size, size), w.bias(outputs)
    if size == 1:
        return call("linear", x, *weights, at=w)
    return call("conv2d", x, *weights, at=w, stride=stride, padding=padding)


def upsample(x: Value, size: tuple[int, ...] = ()) -> Value:
    height, width = size or (2 * x.shape[1], 2 * x.shape[2])
    return call("upsample", x, height=height, width=width)


def timestep_embedding(w: Scope, timestep: Value, width: int) -> Value:
    frequencies = torch.exp(-math.log(10000) * torch.arange(width // 2).float() / (width // 2))
    return call("sinusoids", timestep, at=w, frequencies=tuple(frequencies.tolist()), axes=(0,) * (width // 2))


def rms_norm(w: Scope, x: Value, eps: float, width: int | None = None) -> Value:
    return call("rms_norm", x, w.weight(width or x.width), at=w, eps=eps)


def layer_norm(w: Scope, x: Value, eps: float) -> Value:
    return call("layer_norm", x, w.weight(x.width), w.bias(x.width), at=w, eps=eps)


def silu(x: Value) -> Value:
    return call("silu", x)


def one_plus(x: Value) -> Value:
    return call("affine", x, scale=(1.0,), shift=(1.0,))


def split(x: Value, parts: int) -> list[Value]:
    width = x.width // parts
    return [call("take", x, axis=-1, start=start, end=start + width) for start in range(0, x.width, width)]


def swiglu(gate: Scope, up: Scope, down: Scope, x: Value, inner: int, bias: bool = False) -> Value:
    return linear(down, silu(linear(gate, x, inner, bias)) * linear(up, x, inner, bias), x.width, bias)


def rope_frequencies(theta: float, width: int) -> tuple[float, ...]:
    """In float32, as the models were trained: a last-bit difference grows with the position."""
    return tuple((1.0 / theta ** (torch.arange(0, width, 2).float() / width)).tolist())


def kv_cache(w: Scope, rows: Value, heads: int, head_width: int) -> Cache:
    keys, values = (rows.builder.cache(w[name], heads, head_width) for name in ("key_cache", "value_cache"))
    return Cache(keys, values, rows)


def appended(cache: Cache, k: Value, v: Value) -> Cache:
    keys = call("update_cache", cache.keys, k, cache.rows)
    return Cache(keys, call("update_cache", cache.values, v, cache.rows), cache.rows)
