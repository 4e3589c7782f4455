"""Attention under the one rule. Tokens are [rows, ..., heads x head width]; keys may have fewer heads than queries."""

from collections.abc import Sequence
from math import prod

import torch
import torch.nn.functional as F
from torch import Tensor

from jiuzhang_cli.attention.rule import Sight, filled, sights
from jiuzhang_cli.engine.machine import machine, require
from jiuzhang_cli.engine.plan import Spec
from jiuzhang_cli.machines.logistics import check_cache

# None lets every query see every key. Otherwise the image and padding segments; the tokens between them are text.
Segments = Sequence[Sequence[int]] | None

# Causal queries that follow earlier keys need a mask, which is kept this many rows high.
MASK_ROWS = 256
# Where Torch has no fused kernel it builds all the scores, so queries go in slabs that have at most this many.
SLAB_SCORES = 1 << 28


def split_heads(x: Tensor, head_width: int) -> Tensor:
    return x.reshape(len(x), -1, x.shape[-1] // head_width, head_width).transpose(1, 2)


def attend(q: Tensor, k: Tensor, v: Tensor, causal: bool, window: int | None = None) -> Tensor:
    """All are [rows, heads, tokens, head width]. If `causal`, the queries are the last of the keys."""
    if window:
        k, v = (x[:, :, -(window + q.shape[2] - 1) :] for x in (k, v))
    # Torch's fused kernel can take a row of NaN scores for a masked one and give zeros, hiding a damaged model.
    return _fused(q, k, v, causal, window or k.shape[2]) + 0 * (q.sum(dtype=torch.float32) + k.sum(dtype=torch.float32))


def _fused(q: Tensor, k: Tensor, v: Tensor, causal: bool, window: int) -> Tensor:
    queries, earlier = q.shape[2], k.shape[2] - q.shape[2]
    slab = max(SLAB_SCORES // (q.shape[:2].numel() * k.shape[2]), MASK_ROWS)
    if not causal or queries == 1:
        parts = [F.scaled_dot_product_attention(some, k, v, enable_gqa=True) for some in q.split(slab, dim=2)]
        return torch.cat(parts, dim=2) if len(parts) > 1 else parts[0]
    if earlier == 0 and queries <= min(window, slab):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    parts = []
    for start in range(0, queries, MASK_ROWS):
        end = min(start + MASK_ROWS, queries)
        mask = torch.ones(end - start, earlier + end, dtype=torch.bool, device=q.device)
        mask = mask.tril(earlier + start).triu(earlier + start - window + 1)
        keys, values = k[:, :, : earlier + end], v[:, :, : earlier + end]
        parts.append(F.scaled_dot_product_attention(q[:, :, start:end], keys, values, mask, enable_gqa=True))
    return torch.cat(parts, dim=2)


def seen_by(sight: Sight, x: Tensor) -> Tensor:
    spans = [*sight.spans, (sight.start, sight.end)] if sight.causal else sight.spans
    first, last = spans[0][0], spans[-1][1]
    if sum(end - start for start, end in spans) == last - first:
        return x[:, :, first:last]
    return torch.cat([x[:, :, start:end] for start, end in spans], dim=2)


def check_heads(q: Spec, key_width: int, head_width: int) -> None:
    require(key_width % head_width == 0 and q.shape[-1] % key_width == 0, "the query heads do not group over the keys")


def attention_rule(q: Spec, k: Spec, v: Spec, *, head_width: int, segments: Segments) -> Spec:
    require(k.shape == v.shape and k.shape[0] == q.shape[0], "the keys, values and queries do not match")
    check_heads(q, k.shape[-1], head_width)
    if segments is not None:
        require(q.shape[:-1] == k.shape[:-1], "a layout needs as many queries as keys")
        require(all(segment[1] <= prod(q.shape[1:-1]) for segment in segments), "the layout is longer than the input")
    return Spec(q.shape)


def attention_flops(out: Spec, q: Spec, k: Spec, v: Spec, *, head_width: int, segments: Segments) -> int:
    queries, keys = prod(q.shape[1:-1]), prod(k.shape[1:-1])
    cells = queries * keys if segments is None else sum(sight.cells for sight in sights(filled(segments, queries)))
    return 4 * cells * q.shape[0] * q.shape[-1]


@machine(attention_rule, attention_flops)
def attention(q: Tensor, k: Tensor, v: Tensor, *, head_width: int, segments: Segments) -> Tensor:
    """One product per segment, over just the keys that it sees. A query that sees none gives zeros."""
    shape = q.shape
    q, k, v = (split_heads(x, head_width) for x in (q, k, v))
    if segments is None:
        return attend(q, k, v, causal=False).transpose(1, 2).reshape(shape)
    out = torch.zeros_like(q)
    for sight in sights(filled(segments, q.shape[2])):
        if sight.cells:
            queries = slice(sight.start, sight.end)
            out[:, :, queries] = attend(q[:, :, queries], seen_by(sight, k), seen_by(sight, v), sight.causal)
    return out.transpose(1, 2).reshape(shape)


def cached_attention_rule(q: Spec, keys: Spec, values: Spec, rows: Spec, *, window: int | None = None) -> Spec:
    check_cache(keys, q, rows)
    require(window is None or window > 0, "a window holds at least the query itself")
    require(keys.shape == values.shape, "the key and value caches differ")
    check_heads(q, keys.shape[1] * keys.shape[3], keys.shape[3])
    return Spec(q.shape)


def cached_attention_flops(out: Spec, q: Spec, keys: Spec, *_: Spec, window: int | None = None) -> int:
    seen = keys.shape[2] - min(q.shape[1], keys.shape[2]) // 2  # by the average query
    return 4 * q.level * min(seen, window or seen)


@machine(cached_attention_rule, cached_attention_flops)
def cached_attention(q: Tensor, keys: Tensor, values: Tensor, rows: Tensor, *, window: int | None = None) -> Tensor:
    """Causal attention for the newest tokens of each row, whose own keys are already in the cache."""
    parts = [
        attend(queries[None], keys[None, slot, :, :length], values[None, slot, :, :length], True, window)
        for queries, (slot, length) in zip(split_heads(q, keys.shape[3]), rows.tolist(), strict=True)
    ]
    return torch.cat(parts).transpose(1, 2).reshape(q.shape)


def prefixed_attention_rule(q: Spec, k: Spec, v: Spec, keys: Spec, values: Spec, rows: Spec) -> Spec:
    cached_attention_rule(q, keys, values, rows)
    require(k.shape == v.shape == (*q.shape[:2], keys.shape[1] * keys.shape[3]), "the keys do not fit the cache")
    return Spec(q.shape)


@machine(prefixed_attention_rule, lambda out, q, k, v, keys, *_: 4 * q.level * (keys.shape[2] + k.shape[1]))
def prefixed_attention(q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, rows: Tensor) -> Tensor:
    """Attention for one image, which sees all of a cached prefix and all of itself, and is not cached."""
    parts = []
    for row, (slot, length) in enumerate(rows.tolist()):
        queries, own_keys, own_values = (split_heads(x[row, None], keys.shape[3]) for x in (q, k, v))
        all_keys = torch.cat([keys[None, slot, :, :length], own_keys], dim=2)
        all_values = torch.cat([values[None, slot, :, :length], own_values], dim=2)
        parts.append(attend(queries, all_keys, all_values, causal=False))
    return torch.cat(parts).transpose(1, 2).reshape(q.shape)
