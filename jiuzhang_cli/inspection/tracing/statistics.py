"""What a trace with `stats` records of a pond's values."""

from base64 import b64encode
from functools import cache
from math import sqrt
from typing import Any

import numpy as np

from jiuzhang_cli.inspection.tracing.log_format import MOST_ROWS, PROJECTIONS, TOKEN_GROUPS, Record

# These define log format 1: a change would make old logs incomparable with new ones.
ROW_LENGTH = 1021
WITHIN_ROWS_SEED = 1
ACROSS_ROWS_SEED = 2
# Outside these, the squares of values would overflow or vanish in float32, so the values are scaled first.
SMALLEST_UNSCALED = 1e-12
LARGEST_UNSCALED = 1e12
WITHIN_TOKENS_SEED = 3
NARROWEST_TOKEN = 16  # fewer values, such as a pixel's colours, can all be near zero by chance
SMALLEST_TOKEN_SCALE = 1e-3  # a token that is smaller, or zero, is judged against this


def statistics(array: np.ndarray) -> dict[str, Any]:
    return statistics_of_each(array[None])[0]


def statistics_of_each(arrays: np.ndarray) -> list[dict[str, Any]]:
    """Give the statistics of each array along the first axis. Small arrays cost far less together than one by one.

    NaN and infinity are counted, and stand as zeros in the other figures, which keeps the log valid JSON.
    """
    values = np.ascontiguousarray(arrays, np.float32).reshape(len(arrays), -1)
    length = values.shape[1]
    lows, highs = values.min(axis=1), values.max(axis=1)
    peaks = np.maximum(-lows, highs).astype(np.float64)
    if not np.isfinite(peaks).all():
        is_finite = np.isfinite(values)
        counts = (length - np.count_nonzero(is_finite, axis=1)).tolist()
        zeroed = statistics_of_each(np.where(is_finite, values, 0).reshape(arrays.shape))
        return [fields | {"non_finite": count} for fields, count in zip(zeroed, counts, strict=True)]

    is_unscaled = (peaks > SMALLEST_UNSCALED) & (peaks < LARGEST_UNSCALED)
    scales = np.where(is_unscaled, 1, np.maximum(peaks, 1e-30))
    if not is_unscaled.all():
        values = np.divide(values, scales[:, None], dtype=np.float32)
    squares, totals = _sums(values)
    means = scales * totals[:, 0] / length
    rms_values = scales * np.sqrt(squares / length)
    projections = scales[:, None] * totals[:, 1:] / sqrt(length)
    columns = (column.tolist() for column in (lows, highs, means, rms_values, projections))
    described = [
        {"min": low, "max": high, "mean": mean, "rms": rms, "non_finite": 0, "projection": projection}
        for low, high, mean, rms, projection in zip(*columns, strict=True)
    ]
    width = arrays.shape[-1]
    if NARROWEST_TOKEN <= width < length:
        by_token = _token_statistics(values.reshape(len(values), -1, width))
        for index in np.flatnonzero(is_unscaled):
            described[index]["by_token"] = by_token[index]
    return described


def token_scales(tokens: np.ndarray) -> np.ndarray:
    """Give the RMS along the last axis, kept away from zero."""
    squares = np.vecdot(tokens, tokens).astype(np.float64)
    return np.asarray(np.sqrt(squares / tokens.shape[-1] + SMALLEST_TOKEN_SCALE**2))


def _token_statistics(tokens: np.ndarray) -> list[dict[str, Any]]:
    """Project each token's direction and the logarithm of its scale, and sum those by group, with random signs.

    Two ponds' groups then differ by about the norm of their tokens' relative errors. The plain projections miss those
    wherever one token is far larger than the rest, as a language model's first is.
    """
    ponds, count, width = tokens.shape
    scales = token_scales(tokens)[..., None]
    within = _directions(WITHIN_TOKENS_SEED, width + 1, "float32")[:, 1:]
    signs = np.sign(_directions(ACROSS_ROWS_SEED, 1 << count.bit_length(), "float64")[:count, 1:])
    each = tokens @ within[:width] / (scales * sqrt(width)) + np.log(scales) * within[width]
    dealt = np.zeros((ponds, count + -count % TOKEN_GROUPS, PROJECTIONS))
    dealt[:, :count] = each * signs
    groups = dealt.reshape(ponds, -1, TOKEN_GROUPS, PROJECTIONS).sum(axis=1)[:, :count].astype("<f4")
    # This scale is the one that turns an even absolute error into a relative one.
    overall_scales = np.mean(scales**-2, axis=(1, 2)) ** -0.5
    return [
        {"width": width, "scale": scale, "groups": b64encode(packed.tobytes()).decode()}
        for scale, packed in zip(overall_scales.tolist(), groups, strict=True)
    ]


def with_statistics(record: Record, values: np.ndarray, stats: Record) -> Record:
    """Copy a step's record, with the `stats` of the values that it wrote, and those of each of their rows."""
    (written,) = record["writes"]
    rows = {} if written["role"] == "cache" else row_statistics(values)
    return record | {"writes": [{**written, "stats": stats, **rows}]}


def row_statistics(array: np.ndarray) -> dict[str, Any]:
    """Give the field `rows`, if there are a few. Other code may hold them in another order, or compute them in turn."""
    has_few_rows = array.ndim > 1 and 1 < len(array) <= MOST_ROWS
    return {"rows": statistics_of_each(array)} if has_few_rows else {}


def _sums(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give each pond's sum of squares, and then its plain sum beside its dot products with fixed random directions.

    Unlike a mean or an RMS, those change when values swap places or signs: two ponds' differ by about the norm of the
    ponds' difference. The values are cut into rows, and a direction is the product of one within a row and one across
    the rows, so it is never stored. Rows are summed in float32, and their sums in float64.
    """
    whole_rows = values.shape[1] // ROW_LENGTH
    within = _directions(WITHIN_ROWS_SEED, ROW_LENGTH, "float32")
    next_power_of_two = 1 << whole_rows.bit_length()  # so that few lengths are cached
    across = _directions(ACROSS_ROWS_SEED, next_power_of_two, "float64")
    # Each pond has a product of its own, so that its figures do not depend on which others are measured with it.
    rows = values[:, : whole_rows * ROW_LENGTH].reshape(len(values), whole_rows, ROW_LENGTH)
    last_row = values[:, None, whole_rows * ROW_LENGTH :]
    squares = np.vecdot(rows, rows).sum(axis=1, dtype=np.float64) + np.vecdot(last_row, last_row)[:, 0]
    totals = (rows @ within * across[:whole_rows]).sum(axis=1)
    totals += (last_row @ within[: last_row.shape[-1]])[:, 0] * across[whole_rows]
    return squares, totals


@cache
def _directions(seed: int, length: int, dtype: str) -> np.ndarray:
    """Draw fixed random directions, as columns after one of ones, which gives the plain sum.

    A longer direction starts with the shorter one. NumPy promises that this legacy generator never changes.
    """
    drawn = np.random.RandomState(seed).standard_normal((length, PROJECTIONS))
    return np.column_stack([np.ones(length), drawn]).astype(dtype)
