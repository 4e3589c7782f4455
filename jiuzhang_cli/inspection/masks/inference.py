"""The layout that best explains a mask. Every choice goes by a majority of cells, so a few wrong ones stand out."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from jiuzhang_cli.attention.layout import MOST_SEGMENTS, Layout
from jiuzhang_cli.attention.rule import TEXT
from jiuzhang_cli.inspection.masks.compare import flipped
from jiuzhang_cli.inspection.masks.dense import bands, count_differences

# Where no layout is exact, a segment must explain more cells than this to be worth having.
SEGMENT_COST = 2


class Fit(NamedTuple):
    layout: Layout
    wrong_cells: int


def best_fit(mask: np.ndarray, window: int | None) -> Fit:
    """Find the layout that best explains a mask.

    A mask that is exact but for being inverted or transposed gets the layout that it would then have.
    """
    fit = _fit(mask, window)
    if not fit.wrong_cells:
        return fit
    for _, undone in flipped(mask):
        other = _fit(undone, window)
        if not other.wrong_cells:
            return _measured(other.layout, mask)
    return fit


def _fit(mask: np.ndarray, window: int | None) -> Fit:
    if window:
        return _measured(Layout.causal(len(mask), window), mask)
    layout = _block_causal_layout(mask, [0])
    fits = [_measured(layout, mask)] if layout else []
    if not fits or fits[0].wrong_cells:
        fits.append(_measured(Layout.causal(len(mask), _window(mask)), mask))
    if all(fit.wrong_cells for fit in fits):
        starts = _document_starts(mask)
        if 1 < len(starts) <= MOST_SEGMENTS and (layout := _block_causal_layout(mask, starts)):
            fits.append(_measured(layout, mask))
    return min(fits, key=_penalty)


def _penalty(fit: Fit) -> int:
    """Score a fit by its wrong cells and its segments. An exact fit wins however many segments it has."""
    return fit.wrong_cells + SEGMENT_COST * len(fit.layout.segments) if fit.wrong_cells else 0


def _measured(layout: Layout, mask: np.ndarray) -> Fit:
    return Fit(layout, count_differences(layout, mask))


def _window(mask: np.ndarray) -> int | None:
    """Measure how far back the diagonals are mostly open, or give None if that is all the way."""
    length = len(mask)
    votes = [2 * np.count_nonzero(mask.diagonal(-lag)) - (length - lag) for lag in range(length)]
    window = int(np.cumsum(votes).argmax()) + 1
    return window if window < length else None


def _document_starts(mask: np.ndarray) -> list[int]:
    """Find the tokens that see themselves, and little of the document before."""
    sees_itself = mask.diagonal()
    starts = [0]
    for token in (np.flatnonzero(sees_itself[1:] & ~mask.diagonal(-1)) + 1).tolist():
        earlier = slice(starts[-1], token)
        if 2 * np.count_nonzero(mask[token, earlier]) < np.count_nonzero(sees_itself[earlier]):
            starts.append(token)
    return starts


def _block_causal_layout(mask: np.ndarray, starts: list[int]) -> Layout | None:
    """Find the layout of documents that start at these tokens, or give None if it would take too many segments.

    The last image of a lone document is the target, if only padding follows it.
    """
    valid = np.empty(len(mask), bool)
    ends = np.empty(len(mask), int)
    for start, end in pairwise([*starts, len(mask)]):
        document = mask[start:end, start:end]
        valid[start:end] = _valid_keys(document)
        ends[start:end] = start + _row_ends(document, valid[start:end])
    ids = _image_ids(ends)
    changes = np.flatnonzero((ids[1:] != ids[:-1]) | (valid[1:] != valid[:-1])) + 1
    if len(np.union1d(changes, starts)) > MOST_SEGMENTS:
        return None
    layout = Layout.from_tokens(ids, valid)
    has_target = len(starts) == 1 and valid.any() and ids[valid][-1] != TEXT
    return layout if has_target else Layout(layout.segments, layout.pictures, target_id=None).packed(starts)


def _valid_keys(mask: np.ndarray) -> np.ndarray:
    """Tell for each key whether it is a real token, and not padding.

    Padding is hidden from most later tokens, and from itself unless its whole row was opened to avoid a NaN.
    """
    length = len(mask)
    later_readers = np.zeros(length, int)
    for start, end in bands(length):
        later_readers[:start] += mask[start:end, :start].sum(axis=0, dtype=np.uint16)
        later_readers[start:end] += np.tril(mask[start:end, start:end]).sum(axis=0)
    is_mostly_seen = 2 * later_readers > np.arange(length, 0, -1)
    return np.asarray(is_mostly_seen | (mask.diagonal() & ~mask.all(axis=1)))


def _row_ends(mask: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """Find for each query the end of the keys that it sees. That is just past itself, unless it looks ahead."""
    ends = np.arange(1, len(mask) + 1)
    valid_keys = np.flatnonzero(valid)
    for query, valid_so_far in enumerate(np.cumsum(valid).tolist()):
        ahead = slice(query + 1, None)
        seen = mask[query, ahead] & valid[ahead]
        seen_count = np.count_nonzero(seen)
        if not seen_count:
            continue
        last_if_unbroken = valid_keys[valid_so_far + seen_count - 1]
        if not seen[last_if_unbroken - query :].any():  # the usual case, which needs no vote
            ends[query] = last_if_unbroken + 1
            continue
        votes = np.cumsum(np.where(seen, 1, -1) * valid[ahead])
        if votes.max() > 0:
            ends[query] += votes.argmax() + 1
    return ends


def _image_ids(ends: np.ndarray) -> np.ndarray:
    """Give each token its image's id.

    An image starts at a query that looks ahead, if most of the queries up to there stop at one place.
    """
    ids = np.full(len(ends), TEXT)
    images = 0
    start = 0
    while start < len(ends):
        end = int(np.bincount(ends[start : ends[start]] - start).argmax()) + start
        if end > start + 1 and 2 * np.count_nonzero(ends[start:end] == end) > end - start:
            ids[start:end] = images
            images += 1
            start = end
        else:
            start += 1
    return ids
