"""Which keys each query sees, and where those keys are kept.

A block takes its rule as an argument, so that one definition of it can write text, encode a prompt or denoise.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from jiuzhang_cli.engine.builder import Scope, Value, call
from jiuzhang_cli.models.layers import Table, appended, kv_cache
from jiuzhang_cli.models.text import CacheRows


class AttentionRule(Protocol):
    def __call__(self, w: Scope, q: Value, k: Value, v: Value, head_width: int, window: int | None = None) -> Value:
        """Mix the values. `window` is how many tokens a query sees in this layer, itself included."""


class Cached(NamedTuple):
    """Causal attention over a KV cache, to which the new keys and values are first appended."""

    rows: CacheRows
    has_sinks: bool = False  # whether each head has one more logit in its softmax, which is a weight

    def __call__(self, w: Scope, q: Value, k: Value, v: Value, head_width: int, window: int | None = None) -> Value:
        cache = appended(kv_cache(w, self.rows.keys(window), k.width // head_width, head_width), k, v)
        sinks = [w.sinks(q.width // head_width)] if self.has_sinks else []
        return call("cached_attention", q, cache.keys, cache.values, *sinks, cache.rows, at=w, window=window)


class CachedImage(NamedTuple):
    """Like `Cached`, but the new tokens are one image, and so all see each other."""

    rows: CacheRows

    def __call__(self, w: Scope, q: Value, k: Value, v: Value, head_width: int, window: int | None = None) -> Value:
        _refuse_window(window)
        cache = appended(kv_cache(w, self.rows.keys(), k.width // head_width, head_width), k, v)
        return call("cached_image_attention", q, *cache, at=w)


class Prefixed(NamedTuple):
    """An image that sees a cached prefix and itself, and is not cached. Nor are the `text` tokens that lead it."""

    table: Table
    text: int = 0

    def __call__(self, w: Scope, q: Value, k: Value, v: Value, head_width: int, window: int | None = None) -> Value:
        _refuse_window(window)
        cache = kv_cache(w, self.table, k.width // head_width, head_width)
        return call("prefixed_attention", q, k, v, *cache, at=w, text=self.text)


class Segmented(NamedTuple):
    """Attention within one whole sequence, which is causal outside the image and padding `segments`.

    With a `table`, the keys and values are also cached, for a `Prefixed` image to read.
    """

    segments: Sequence[Sequence[int]] = ()
    table: Table | None = None

    def __call__(self, w: Scope, q: Value, k: Value, v: Value, head_width: int, window: int | None = None) -> Value:
        _refuse_window(window)
        if self.table:
            appended(kv_cache(w, self.table, k.width // head_width, head_width), k, v)
        return call("attention", q, k, v, at=w, head_width=head_width, segments=tuple(map(tuple, self.segments)))


def unmasked(w: Scope, q: Value, k: Value, v: Value, head_width: int, window: int | None = None) -> Value:
    """Let every query see every key. The keys may be those of another sequence."""
    _refuse_window(window)
    return call("attention", q, k, v, at=w, head_width=head_width, segments=None)


def _refuse_window(window: int | None) -> None:
    if window is not None:
        raise ValueError("Only causal attention over a cache can have a sliding window.")
