"""Sharing texts out among the runs of a plan, each of which reads some of them end to end."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np

from jiuzhang_cli.embeddings.reading import Tokens
from jiuzhang_cli.models.encoder import Pack


def shared_out(lengths: Sequence[int], room: int) -> Iterator[list[int]]:
    """Group the texts' indexes, with up to `room` tokens in a group. A longer text is a group by itself.

    Each group takes the longest text that still fits. So most come out exactly full, and reuse one binding of the plan.
    """
    waiting = sorted(range(len(lengths)), key=lengths.__getitem__)
    while waiting:
        group = [waiting.pop()]
        left = room - lengths[group[0]]
        while fitting := bisect_right(waiting, left, key=lengths.__getitem__):
            group.append(waiting.pop(fitting - 1))
            left -= lengths[group[-1]]
        yield sorted(group)


def packed(texts: Sequence[Tokens]) -> Pack:
    lengths = np.array([len(text.ids) for text in texts])
    ids = np.fromiter(chain.from_iterable(text.ids for text in texts), np.int64)
    positions = np.arange(len(ids)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    types = positions >= np.repeat([text.first_type for text in texts], lengths)
    return Pack(ids[None], positions[None], types.astype(np.int64)[None])
