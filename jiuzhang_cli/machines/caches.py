"""Appending to a KV cache. `rows` has a slot and a length for each row of tokens, as for every kind of state."""

from __future__ import annotations

from typing import TYPE_CHECKING

from jiuzhang_cli.engine.machine import machine, require
from jiuzhang_cli.engine.plan import Spec

if TYPE_CHECKING:
    from torch import Tensor


def check_rows(x: Spec, rows: Spec) -> None:
    require(len(x.shape) == 3, "it takes [rows, tokens, channels]")
    require(rows == Spec((x.shape[0], 2), "int64"), "each row needs a slot and a length")


def check_cache(cache: Spec, x: Spec, rows: Spec) -> None:
    require(len(cache.shape) == 4, "a cache is [slots, heads, positions, head width]")
    check_rows(x, rows)


def update_cache_rule(cache: Spec, new: Spec, rows: Spec) -> Spec:
    check_cache(cache, new, rows)
    _, heads, _, head_width = cache.shape
    require(new.shape[2] == heads * head_width, "the heads do not fit the cache")
    return cache


def update_cache_traffic(out: Spec, cache: Spec, new: Spec, rows: Spec) -> int:
    return 2 * new.nbytes


@machine(update_cache_rule, traffic=update_cache_traffic, action="update_cache", kind="move")
def update_cache(cache: Tensor, new: Tensor, rows: Tensor) -> Tensor:
    """Writes each row's tokens, in place, as the last ones of its slot's `length`. A ring wraps around."""
    _, heads, places, head_width = cache.shape
    for tokens, (slot, length) in zip(new, rows.tolist(), strict=True):
        by_head = tokens.view(-1, heads, head_width).transpose(0, 1)
        first = (length - len(tokens)) % places
        before_end = min(len(tokens), places - first)
        cache[slot, :, first : first + before_end] = by_head[:, :before_end]
        if before_end < len(tokens):
            cache[slot, :, : len(tokens) - before_end] = by_head[:, before_end:]
    return cache
