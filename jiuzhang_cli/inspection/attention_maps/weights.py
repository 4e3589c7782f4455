"""The attention weights of a step that has just run. Its kernel never keeps them, so they are computed again here."""

from collections.abc import Callable, Iterator
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from jiuzhang_cli.attention.layout import Layout
from jiuzhang_cli.attention.rule import Segment, filled
from jiuzhang_cli.engine.scheduler import Event
from jiuzhang_cli.engine.states import first_seen, rows_of
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.machines.attention import Segments, sinks_and_rows, split_heads
from jiuzhang_cli.machines.caches import history

# Queries are taken in slabs that have about this many scores, so memory does not follow the square of the length.
SLAB_SCORES = 1 << 22


class Slab(NamedTuple):
    start: int  # the position of its first query
    weights: Tensor  # [heads, queries, keys]


class Attention(NamedTuple):
    """One row of one step. Both tensors are [heads, tokens, head width], and the keys may have fewer heads."""

    queries: Tensor
    keys: Tensor
    mask: Layout | None  # None if every query sees every key
    is_cross: bool = False  # whether the keys are another sequence. If not, the queries are the last of them.
    sinks: Tensor | None = None  # one more logit for each head, whose weight goes to no key

    @property
    def heads(self) -> int:
        return len(self.queries)

    @property
    def query_count(self) -> int:
        return self.queries.shape[1]

    @property
    def key_count(self) -> int:
        return self.keys.shape[1]

    @property
    def first_query(self) -> int:
        return 0 if self.is_cross else self.key_count - self.query_count

    def slabs(self) -> Iterator[Slab]:
        """Yield the weights in float32. A closed cell is exactly zero, and so is all of a row that has no key."""
        key_heads, _, head_width = self.keys.shape
        keys = self.keys.float().mT * head_width**-0.5
        start = self.first_query
        for queries in self.queries.split(max(SLAB_SCORES // (self.heads * self.key_count), 1), dim=1):
            count = queries.shape[1]
            scores = (queries.float().reshape(key_heads, -1, head_width) @ keys).view(self.heads, count, -1)
            if self.mask is None:
                weights = self._softmax(scores)
            else:
                closed = torch.from_numpy(~self.mask.rows(start, start + count)).to(scores.device)
                weights = self._softmax(scores.masked_fill_(closed, -inf)).masked_fill_(closed, 0)
            yield Slab(start, weights)
            start += count

    def _softmax(self, scores: Tensor) -> Tensor:
        if self.sinks is None:
            return scores.softmax(-1)
        sinks = self.sinks.float()[:, None, None].expand(*scores.shape[:2], 1)
        return torch.cat([scores, sinks], dim=-1).softmax(-1)[..., :-1]


def _first_row(x: Tensor, head_width: int) -> Tensor:
    return split_heads(x[:1], head_width)[0]


def _history(cache: Tensor, rows: Tensor, window: int | None = None) -> Tensor:
    """Give a key for each position of the first row. Those that lie outside every query's window are zeros."""
    row = rows_of(rows.cpu())[0]
    first = first_seen(row.start, window)
    return torch.nn.functional.pad(history(cache, row, first)[0], (0, 0, first, 0))


def _uncached(q: Tensor, k: Tensor, v: Tensor, *, head_width: int, segments: Segments) -> Attention:
    queries = _first_row(q, head_width)
    mask = None if segments is None else Layout.of(filled(segments, queries.shape[1]), target_id=None)
    return Attention(queries, _first_row(k, head_width), mask, is_cross=q.shape[:-1] != k.shape[:-1])


def _cached(q: Tensor, keys: Tensor, values: Tensor, *last: Tensor, window: int | None = None) -> Attention:
    sinks, rows = sinks_and_rows(last)
    seen = _history(keys, rows, window)
    return Attention(_first_row(q, keys.shape[3]), seen, Layout.causal(seen.shape[1], window), sinks=sinks)


def _cached_image(q: Tensor, keys: Tensor, values: Tensor, rows: Tensor) -> Attention:
    return Attention(_first_row(q, keys.shape[3]), _history(keys, rows), mask=None)


def _prefixed(
    q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, rows: Tensor, *, text: int = 0
) -> Attention:
    head_width = keys.shape[3]
    all_keys = torch.cat([_history(keys, rows), _first_row(k, head_width)], dim=1)
    length = all_keys.shape[1]
    image = Segment(length - q.shape[1] + text, length, image_id=0)
    mask = Layout.of(filled([image], length), target_id=0) if text else None
    return Attention(_first_row(q, head_width), all_keys, mask)


# By machine. Each takes what the machine's compute does.
READERS: dict[str, Callable[..., Attention]] = {
    "attention": _uncached,
    "cached_attention": _cached,
    "cached_image_attention": _cached_image,
    "prefixed_attention": _prefixed,
}


def attention_of(event: Event) -> Attention:
    """Return the attention of the step's first row, which under guidance is the prompt's branch."""
    step = event.step
    if step.machine not in READERS:
        raise UsageError(f"`attention` cannot show the weights of {step}. Pick other layers with `ponds`.")
    return READERS[step.machine](*(event.buffers[name].torch() for name in step.reads), **step.options)
