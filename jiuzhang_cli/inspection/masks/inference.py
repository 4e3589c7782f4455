"""The layout that best explains a mask. Every choice goes by a majority of cells, so a few wrong ones stand out."""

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
    """A mask that is exact but for being inverted or transposed gets the layout that it would then have."""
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
    layout = _block_causal_layout(mask)
    fits = [_measured(layout, mask)] if layout else []
    if not fits or fits[0].wrong_cells:
        fits.append(_measured(Layout.causal(len(mask), _window(mask)), mask))
    return min(fits, key=_penalty)


def _penalty(fit: Fit) -> int:
    """An exact fit wins however many segments it has."""
    return fit.wrong_cells + SEGMENT_COST * len(fit.layout.segments) if fit.wrong_cells else 0


def _measured(layout: Layout, mask: np.ndarray) -> Fit:
    return Fit(layout, count_differences(layout, mask))


def _window(mask: np.ndarray) -> int | None:
    """How far back the diagonals are mostly open, or None if that is all the way."""
    length = len(mask)
    votes = [2 * np.count_nonzero(mask.diagonal(-lag)) - (length - lag) for lag in range(length)]
    window = int(np.cumsum(votes).argmax()) + 1
    return window if window < length else None


def _block_causal_layout(mask: np.ndarray) -> Layout | None:
    """None if it would take too many segments. The last image is the target if only padding follows it."""
    valid = _valid_keys(mask)
    ids = _image_ids(_row_ends(mask, valid))
    if np.count_nonzero((ids[1:] != ids[:-1]) | (valid[1:] != valid[:-1])) >= MOST_SEGMENTS:
        return None
    layout = Layout.from_tokens(ids, valid)
    ends_with_image = valid.any() and ids[valid][-1] != TEXT
    return layout if ends_with_image else Layout(layout.segments, layout.pictures, target_id=None)


def _valid_keys(mask: np.ndarray) -> np.ndarray:
    """Padding is hidden from most later tokens, and from itself unless its whole row was opened to avoid a NaN."""
    length = len(mask)
    later_readers = np.zeros(length, int)
    for start, end in bands(length):
        later_readers[:start] += mask[start:end, :start].sum(axis=0, dtype=np.uint16)
        later_readers[start:end] += np.tril(mask[start:end, start:end]).sum(axis=0)
    is_mostly_seen = 2 * later_readers > np.arange(length, 0, -1)
    return np.asarray(is_mostly_seen | (mask.diagonal() & ~mask.all(axis=1)))


def _row_ends(mask: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """For each query, the end of the keys that it sees. That is just past itself, unless it looks ahead."""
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
    """An image starts at a query that looks ahead, if most of the queries up to there stop at one place."""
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
