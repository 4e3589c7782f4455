"""Appending to a KV cache, and reading a sequence back. `engine/states.py` describes the table of `rows`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from jiuzhang_cli.engine.machine import machine, require
from jiuzhang_cli.engine.plan import Spec
from jiuzhang_cli.engine.states import Row, key_pages, page_span, rows_of

if TYPE_CHECKING:
    from torch import Tensor


def check_rows(x: Spec, rows: Spec, fewest_pages: int = 1) -> None:
    require(len(x.shape) == 3, "it takes [rows, tokens, channels]")
    is_table = rows.dtype == "int64" and len(rows.shape) == 2 and rows.shape[1] >= fewest_pages + 2
    require(is_table, "each row needs its pages, a start and an end")


def check_cache(cache: Spec, x: Spec, rows: Spec) -> None:
    require(len(cache.shape) == 4, "a cache is [pages, heads, positions, head width]")
    check_rows(x, rows)


def most_positions(cache: Spec, rows: Spec) -> int:
    """Count the positions that one row can have in the cache."""
    return min(cache.shape[0], rows.shape[1] - 2) * cache.shape[2]


def by_row(rows: Tensor, *tensors: Tensor) -> list[tuple[Row, list[Tensor]]]:
    """Pair each row with its share of each tensor's tokens, as [tokens, channels]."""
    listed = rows_of(rows)
    shares = [x.flatten(0, 1).split([row.tokens for row in listed]) for x in tensors]
    return [(row, own) for row, *own in zip(listed, *shares, strict=True)]


def history(cache: Tensor, row: Row, first: int = 0) -> Tensor:
    """Join a row's positions from `first` to its end, as [1, heads, positions, head width]."""
    import torch

    size = cache.shape[2]
    span = page_span(first, row.end, size)
    pages = [cache[page] for page in key_pages(row, span)]
    joined = torch.cat(pages, dim=1) if len(pages) > 1 else pages[0]
    return joined[None, :, first - span.start * size : row.end - span.start * size]


def update_cache_rule(cache: Spec, new: Spec, rows: Spec) -> Spec:
    check_cache(cache, new, rows)
    _, heads, _, head_width = cache.shape
    require(new.shape[2] == heads * head_width, "the heads do not fit the cache")
    return cache


def update_cache_traffic(out: Spec, cache: Spec, new: Spec, rows: Spec) -> int:
    return 2 * new.nbytes


@machine(update_cache_rule, traffic=update_cache_traffic, action="update_cache", kind="move")
def update_cache(cache: Tensor, new: Tensor, rows: Tensor) -> Tensor:
    """Write each row's tokens, in place, at their positions in its pages."""
    _, heads, size, head_width = cache.shape
    for row, (tokens,) in by_row(rows, new):
        by_head = tokens.view(-1, heads, head_width).transpose(0, 1)
        span = page_span(row.start, row.end, size)
        for index, page in zip(span, key_pages(row, span), strict=True):
            start = max(row.start, index * size)
            end = min(row.end, (index + 1) * size)
            cache[page, :, start - index * size : end - index * size] = by_head[:, start - row.start : end - row.start]
    return cache
