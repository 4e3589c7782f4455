"""Masks as whole S x S arrays: written for other programs, and read from them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

import numpy as np

from jiuzhang_cli.attention.layout import Layout
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.files import whole_file, write_whole
from jiuzhang_cli.units import format_bytes

MOST_DENSE_TOKENS = 32_768
ROWS_AT_A_TIME = 64
# In an additive mask, the softmax cannot tell a score this low from minus infinity.
CLOSED = -100


class Rows(Protocol):
    """A layout, or anything else that can give its mask some rows at a time."""

    @property
    def length(self) -> int: ...

    def rows(self, start: int, end: int) -> np.ndarray: ...


def check_dense(length: int, what: str) -> None:
    """Refuse a length that is too long for `what`, which needs every cell."""
    if length > MOST_DENSE_TOKENS:
        raise UsageError(
            f"{what} needs all {length:,} x {length:,} cells, which is {format_bytes(length**2)}. "
            f"The limit is {MOST_DENSE_TOKENS:,} tokens; the grid, JSON and plots have none."
        )


def bands(length: int) -> Iterator[tuple[int, int]]:
    """Yield the starts and ends of runs of rows.

    One run stays in the processor's cache, where a whole mask would not.
    """
    for start in range(0, length, ROWS_AT_A_TIME):
        yield start, min(start + ROWS_AT_A_TIME, length)


def count_differences(layout: Layout, mask: np.ndarray) -> int:
    count = 0
    for start, end in bands(len(mask)):
        differs = layout.rows(start, end)
        differs ^= mask[start:end]
        count += int(np.count_nonzero(differs))
    return count


def save_mask(source: Rows, path: Path) -> None:
    """Save a mask as booleans, in a .npy or a .safetensors file."""
    if path.suffix.lower() == ".safetensors":
        from safetensors.numpy import save

        write_whole(path, save({"mask": source.rows(0, source.length)}))
        return
    header = {"descr": "|b1", "fortran_order": False, "shape": (source.length, source.length)}
    with whole_file(path) as file:
        np.lib.format.write_array_header_1_0(file, header)
        for start, end in bands(source.length):
            file.write(np.ascontiguousarray(source.rows(start, end)).data)


def bit_lines(source: Rows) -> Iterator[bytes]:
    """Yield a line of 0 and 1 for each query, several lines at a time."""
    for start, end in bands(source.length):
        digits = source.rows(start, end).astype(np.uint8) + ord("0")
        yield b"".join(row.tobytes() + b"\n" for row in digits)


def allowed_cells(array: np.ndarray, length: int, origin: str) -> np.ndarray:
    """Turn a boolean, 0/1 or additive mask, with any leading axes, into True where a query sees a key."""
    if array.shape[-2:] != (length, length):
        raise UsageError(f"{origin} is {list(array.shape)}, and the layout's mask is {length} x {length}.")
    if array.dtype == bool:
        return np.asarray(array)
    is_zero = np.asarray(array == 0)
    if array.dtype.kind == "f" and is_zero.all():  # an additive mask that hides nothing
        return is_zero
    if (is_zero | (array == 1)).all():
        return ~is_zero
    if (is_zero | (array <= CLOSED)).all():
        return is_zero
    raise UsageError(f"{origin} is neither boolean, 0 and 1, nor additive (0 and {CLOSED} or less).")
