"""Attention under the one rule. Tokens are [rows, ..., heads x head width]; keys may have fewer heads than queries."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import TYPE_CHECKING, TypeVar

from jiuzhang_cli.attention.rule import Visibility, filled, visibility
from jiuzhang_cli.engine.machine import machine, require
from jiuzhang_cli.engine.plan import Plan, Shape, Spec, Step
from jiuzhang_cli.engine.states import first_seen, rows_of
from jiuzhang_cli.machines.caches import by_row, check_cache, history, most_positions

if TYPE_CHECKING:
    from torch import Tensor

# None lets every query see every key. Otherwise the image and padding segments; the tokens between them are text.
Segments = Sequence[Sequence[int]] | None

# Causal queries that follow earlier keys need a mask, which is kept this many rows high.
MASK_ROWS = 256
# Where Torch has no fused kernel it builds all the scores, so queries go in slabs that have at most this many.
SLAB_SCORES = 1 << 28
# A head is widened by so many channels to hold its sink. Torch's fused kernels take widths in eights.
SINK_CHANNELS = 8

Read = TypeVar("Read")


def split_heads(x: Tensor, head_width: int) -> Tensor:
    """Reshape tokens to [rows, heads, tokens, head width]."""
    return x.reshape(len(x), -1, x.shape[-1] // head_width, head_width).transpose(1, 2)


def join_heads(x: Tensor, shape: Shape) -> Tensor:
    return x.transpose(1, 2).reshape(shape)


def attend(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, window: int | None = None, sinks: Tensor | None = None
) -> Tensor:
    """Mix the values. All are [rows, heads, tokens, head width], but for causal attention's `sinks`, one a head.

    If `causal`, the queries are the last of the keys.
    """
    import torch

    queries = q.shape[2]
    if window:
        in_reach = window + queries - 1
        k = k[:, :, -in_reach:]
        v = v[:, :, -in_reach:]
    is_masked = causal and (queries > 1 or sinks is not None)
    mixed = _attend_causally(q, k, v, window or k.shape[2], sinks) if is_masked else _attend_to_all(q, k, v)
    # Torch's fused kernel can take a row of NaN scores for a masked one and give zeros, hiding a damaged model.
    nan_if_damaged = 0 * (q.sum(dtype=torch.float32) + k.sum(dtype=torch.float32))
    return mixed + nan_if_damaged


def _queries_per_slab(q: Tensor, k: Tensor) -> int:
    scores_per_query = q.shape[0] * q.shape[1] * k.shape[2]
    return max(SLAB_SCORES // scores_per_query, MASK_ROWS)


def _attend_to_all(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    import torch
    import torch.nn.functional as F

    slabs = q.split(_queries_per_slab(q, k), dim=2)
    parts = [F.scaled_dot_product_attention(slab, k, v, enable_gqa=True) for slab in slabs]
    return torch.cat(parts, dim=2) if len(parts) > 1 else parts[0]


def attend_with_mask(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, sinks: Tensor | None = None) -> Tensor:
    """Mix the values that the mask allows. `sinks` broadcast to [rows, heads, queries].

    A sink is one more logit in the softmax, with no value. Torch's kernels have none, so it becomes a key that every
    query sees. That key is 1 in a new channel, in which a query holds its sink.
    """
    import torch.nn.functional as F

    if sinks is None:
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
    width = q.shape[-1]
    scale = width**-0.5
    q = F.pad(q, (0, SINK_CHANNELS))
    k, v = (F.pad(x, (0, SINK_CHANNELS, 1, 0)) for x in (k, v))
    q[..., width] = sinks / scale
    k[:, :, 0, width].fill_(1)
    mask = F.pad(mask, (1, 0), value=True)
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)[..., :width]


def _attend_causally(q: Tensor, k: Tensor, v: Tensor, window: int, sinks: Tensor | None) -> Tensor:
    import torch
    import torch.nn.functional as F

    queries = q.shape[2]
    earlier = k.shape[2] - queries
    if sinks is not None:
        sinks = sinks[:, None]
    elif earlier == 0 and queries <= min(window, _queries_per_slab(q, k)):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    parts = []
    for start in range(0, queries, MASK_ROWS):
        end = min(start + MASK_ROWS, queries)
        keys = k[:, :, : earlier + end]
        values = v[:, :, : earlier + end]
        diagonal = earlier + start
        mask = torch.ones(end - start, earlier + end, dtype=torch.bool, device=q.device)
        mask = mask.tril(diagonal).triu(diagonal - window + 1)
        parts.append(attend_with_mask(q[:, :, start:end], keys, values, mask, sinks))
    return torch.cat(parts, dim=2)


def _visible(seen: Visibility, x: Tensor) -> Tensor:
    """Join the keys or values that a segment's queries see, end to end."""
    import torch

    spans = [*seen.spans, (seen.start, seen.end)] if seen.causal else seen.spans
    first = spans[0][0]
    last = spans[-1][1]
    has_gaps = sum(end - start for start, end in spans) < last - first
    if not has_gaps:
        return x[:, :, first:last]
    return torch.cat([x[:, :, start:end] for start, end in spans], dim=2)


def check_heads(q: Spec, key_width: int, head_width: int) -> None:
    require(key_width % head_width == 0 and q.shape[-1] % key_width == 0, "the query heads do not group over the keys")


def head_width_of(plan: Plan, step: Step) -> int:
    """Return the head width of any attention step. One that reads a cache has it from the cache's shape."""
    caches = [plan.pond[name] for name in step.reads if plan.pond[name].role == "cache"]
    width: int = caches[0].shape[3] if caches else step.options["head_width"]
    return width


def _token_count(x: Spec) -> int:
    return prod(x.shape[1:-1])


def attention_rule(q: Spec, k: Spec, v: Spec, *, head_width: int, segments: Segments) -> Spec:
    require(k.shape == v.shape and k.shape[0] == q.shape[0], "the keys, values and queries do not match")
    check_heads(q, k.shape[-1], head_width)
    if segments is not None:
        require(q.shape[:-1] == k.shape[:-1], "a layout needs as many queries as keys")
        require(all(end <= _token_count(q) for _, end, *_ in segments), "the layout is longer than the input")
    return Spec(q.shape)


def attention_flops(out: Spec, q: Spec, k: Spec, v: Spec, *, head_width: int, segments: Segments) -> int:
    if segments is None:
        cells = _token_count(q) * _token_count(k)
    else:
        cells = sum(seen.cells for seen in visibility(filled(segments, _token_count(q))))
    return 4 * cells * q.shape[0] * q.shape[-1]


@machine(attention_rule, attention_flops, kind="attention", rowwise=True)
def attention(q: Tensor, k: Tensor, v: Tensor, *, head_width: int, segments: Segments) -> Tensor:
    """Attend by one product per segment, over just the keys that it sees. A query that sees none gives zeros."""
    import torch

    shape = q.shape
    q, k, v = (split_heads(x, head_width) for x in (q, k, v))
    if segments is None:
        return join_heads(attend(q, k, v, causal=False), shape)
    out = torch.zeros_like(q)
    for seen in visibility(filled(segments, q.shape[2])):
        if seen.cells:
            queries = slice(seen.start, seen.end)
            out[:, :, queries] = attend(q[:, :, queries], _visible(seen, k), _visible(seen, v), seen.causal)
    return join_heads(out, shape)


def packed_attention_rule(q: Spec, k: Spec, v: Spec, positions: Spec, *, head_width: int, causal: bool) -> Spec:
    require(len(q.shape) == 3 and q.shape[0] == 1, "it takes [1, tokens, channels]")
    require(positions.dtype == "int64" and positions.shape == (*q.shape[:2], 1), "each token needs a position")
    return attention_rule(q, k, v, head_width=head_width, segments=())


def packed_attention_flops(out: Spec, q: Spec, *_: Spec, head_width: int, causal: bool) -> int:
    """Count the most that it can take, which is when the tokens are all one text."""
    return attention_flops(out, q, q, q, head_width=head_width, segments=() if causal else None)


@machine(packed_attention_rule, packed_attention_flops, kind="attention")
def packed_attention(q: Tensor, k: Tensor, v: Tensor, positions: Tensor, *, head_width: int, causal: bool) -> Tensor:
    """Attend within each of some texts that lie end to end. A text starts wherever the position is 0.

    By the one rule, each text is a sequence of its own: one block that sees all of itself, or else `causal` text.
    """
    import torch

    starts = [] if positions.is_meta else (positions.flatten()[1:] == 0).nonzero().flatten().add(1).tolist()
    texts = zip(*(split_heads(x, head_width).tensor_split(starts, dim=2) for x in (q, k, v)), strict=True)
    return join_heads(
        torch.cat([attend(queries, keys, values, causal) for queries, keys, values in texts], dim=2), q.shape
    )


def sinks_and_rows(last_reads: Sequence[Read]) -> tuple[Read | None, Read]:
    """Name what `cached_attention` reads after its caches. The table of pages is last, as in any step on a cache."""
    require(len(last_reads) in (1, 2), "it takes a table of pages, and perhaps sinks before that")
    return last_reads[0] if len(last_reads) == 2 else None, last_reads[-1]


def cached_attention_rule(q: Spec, keys: Spec, values: Spec, *last: Spec, window: int | None = None) -> Spec:
    sinks, rows = sinks_and_rows(last)
    check_cache(keys, q, rows)
    require(window is None or window > 0, "a window holds at least the query itself")
    require(keys.shape == values.shape, "the key and value caches differ")
    _, heads, _, head_width = keys.shape
    check_heads(q, heads * head_width, head_width)
    require(sinks is None or sinks.shape == (q.shape[-1] // head_width,), "each query head needs one sink")
    return Spec(q.shape)


def cached_attention_flops(out: Spec, q: Spec, keys: Spec, values: Spec, *last: Spec, window: int | None = None) -> int:
    positions = most_positions(keys, last[-1])
    seen_on_average = positions - min(q.shape[1], positions) // 2
    return 4 * q.level * min(seen_on_average, window or seen_on_average)


def _attend_to_cache(
    q: Tensor, keys: Tensor, values: Tensor, last: Sequence[Tensor], causal: bool, window: int | None = None
) -> Tensor:
    """Let each row attend to its cached keys. `last` holds any sinks, and then the table of rows."""
    import torch

    sinks, rows = sinks_and_rows(last)
    sinks = None if sinks is None else sinks.to(q.dtype)
    parts = []
    for row, (queries,) in by_row(rows, q):
        first = first_seen(row.start, window)
        seen_keys, seen_values = (history(cache, row, first).to(q.dtype).contiguous() for cache in (keys, values))
        parts.append(attend(split_heads(queries[None], keys.shape[3]), seen_keys, seen_values, causal, window, sinks))
    return join_heads(torch.cat(parts, dim=2), q.shape)


@machine(cached_attention_rule, cached_attention_flops, kind="attention")
def cached_attention(q: Tensor, keys: Tensor, values: Tensor, *last: Tensor, window: int | None = None) -> Tensor:
    """Attend causally for the newest tokens of each row, whose own keys are already in the cache.

    The `last` read is the table of pages. Before it may come a sink for each query head.
    """
    return _attend_to_cache(q, keys, values, last, causal=True, window=window)


def cached_image_attention_rule(q: Spec, keys: Spec, values: Spec, rows: Spec) -> Spec:
    return cached_attention_rule(q, keys, values, rows)


def cached_image_attention_flops(out: Spec, q: Spec, keys: Spec, values: Spec, rows: Spec) -> int:
    return 4 * q.level * most_positions(keys, rows)


@machine(cached_image_attention_rule, cached_image_attention_flops, kind="attention")
def cached_image_attention(q: Tensor, keys: Tensor, values: Tensor, rows: Tensor) -> Tensor:
    """Attend as `cached_attention` does, but the newest tokens are one image, and so all see each other."""
    return _attend_to_cache(q, keys, values, [rows], causal=False)


def prefixed_attention_rule(q: Spec, k: Spec, v: Spec, keys: Spec, values: Spec, rows: Spec, *, text: int = 0) -> Spec:
    cached_attention_rule(q, keys, values, rows)
    require(rows.shape == (q.shape[0], 3), "each row needs one page")
    require(0 <= text < q.shape[1], "the text leaves no room for an image")
    _, heads, _, head_width = keys.shape
    require(k.shape == v.shape == (*q.shape[:2], heads * head_width), "the keys do not fit the cache")
    return Spec(q.shape)


def prefixed_attention_flops(out: Spec, q: Spec, k: Spec, v: Spec, keys: Spec, *_: Spec, text: int = 0) -> int:
    return 4 * q.level * (keys.shape[2] + k.shape[1])


@machine(prefixed_attention_rule, prefixed_attention_flops, kind="attention")
def prefixed_attention(
    q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, rows: Tensor, *, text: int = 0
) -> Tensor:
    """Attend for one image, which sees all of a cached prefix and all of itself, and is not cached.

    So its rows have no tokens: each starts and ends where its prefix ends.
    The first `text` tokens come before the image. They are causal, and are not cached either.
    """
    import torch

    parts = []
    for index, row in enumerate(rows_of(rows)):
        queries, own_keys, own_values = (split_heads(x[index, None], keys.shape[3]) for x in (q, k, v))
        all_keys = torch.cat([history(keys, row), own_keys], dim=2)
        all_values = torch.cat([history(values, row), own_values], dim=2)
        mixed = attend(queries, all_keys, all_values, causal=False)
        if text:
            seen = slice(row.end + text)
            mixed[:, :, :text] = attend(queries[:, :, :text], all_keys[:, :, seen], all_values[:, :, seen], causal=True)
        parts.append(mixed)
    return join_heads(torch.cat(parts), q.shape)
