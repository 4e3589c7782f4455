"""Masks and token metadata in other people's files: .npy, .safetensors or JSON."""

import io
import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from jiuzhang_cli.attention.layout import Layout
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.units import format_bytes

MOST_DENSE_TOKENS = 32_768
MOST_FILE_BYTES = 5 << 30
STORED_TYPES = {"BOOL": "?", "BF16": "<u2"} | {f"{k}{8 * n}": f"<{k.lower()}{n}" for k in "IUF" for n in (1, 2, 4, 8)}
# In an additive mask, the softmax cannot tell a score this low from minus infinity.
CLOSED = -100


def check_dense(layout: Layout, what: str) -> None:
    if layout.length > MOST_DENSE_TOKENS:
        raise UsageError(
            f"{what} needs all {layout.length:,} x {layout.length:,} cells, which is {format_bytes(layout.length**2)}. "
            f"The limit is {MOST_DENSE_TOKENS:,} tokens; the grid, --json and plots have none."
        )


def dense_file(layout: Layout, suffix: str) -> bytes:
    mask, buffer = layout.rows(0, layout.length), io.BytesIO()
    if suffix == ".safetensors":
        return safetensors.numpy.save({"mask": mask})
    np.save(buffer, mask)
    return buffer.getvalue()


def read_array(path: Path, name: str) -> np.ndarray:
    """From a file of several arrays, the one called `name`."""
    try:
        if path.stat().st_size > MOST_FILE_BYTES:
            raise ValueError(f"it is larger than {format_bytes(MOST_FILE_BYTES)}")
        match path.suffix.lower():
            case ".npy":
                array: np.ndarray = np.lib.format.open_memmap(path, "r")  # which never unpickles
            case ".safetensors":
                array = _from_stored(_chosen(dict(safetensors.deserialize(path.read_bytes())), name))
            case _:
                data = json.loads(path.read_bytes())
                array = np.array(_chosen(data, name) if isinstance(data, dict) else data)
    except (OSError, ValueError, RecursionError, safetensors.SafetensorError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UsageError(f"Cannot read {path} (as .npy, .safetensors or else JSON): {reason}.") from error
    if array.dtype.kind not in "biuf" or not array.ndim or not array.size:
        raise UsageError(f"{path} should hold an array of numbers or booleans.")
    return array


def _chosen(arrays: dict[str, Any], name: str) -> Any:
    if name not in arrays and len(arrays) != 1:
        raise ValueError(f"it should hold one array, or one called {name}")
    return arrays[name] if name in arrays else next(iter(arrays.values()))


def _from_stored(tensor: dict[str, Any]) -> np.ndarray:
    """The library's own NumPy reader cannot give bfloat16, which is what many masks are saved in."""
    if tensor["dtype"] not in STORED_TYPES:
        raise ValueError(f"its type {tensor['dtype']} is not supported")
    array = np.frombuffer(tensor["data"], STORED_TYPES[tensor["dtype"]]).reshape(tensor["shape"])
    return (array.astype(np.uint32) << 16).view(np.float32) if tensor["dtype"] == "BF16" else array


def per_token(path: Path, name: str) -> np.ndarray:
    array = read_array(path, name)
    rows = array.reshape(-1, array.shape[-1])
    if not np.array_equal(rows[1:], np.broadcast_to(rows[0], rows[1:].shape)):
        raise UsageError(f"{path} is {list(array.shape)}, with rows that differ. Save one sequence.")
    return np.asarray(rows[0])


def read_layout(ids_file: Path, valid_file: Path | None) -> Layout:
    ids = per_token(ids_file, "image_ids")
    if ids.dtype == bool or not ((ids >= -1) & (ids < 1 << 31) & (ids == ids.round())).all():
        raise UsageError(f"{ids_file} should hold whole numbers: -1 for text, and 0, 1, ... for the images.")
    valid = per_token(valid_file, "key_valid") if valid_file else np.ones(len(ids), dtype=bool)
    if not np.isin(valid, (0, 1)).all():
        raise UsageError(f"{valid_file} should hold true or 1 for a real token, and false or 0 for padding.")
    if len(valid) != len(ids):
        raise UsageError(f"{ids_file} has {len(ids)} tokens, and {valid_file} has {len(valid)}.")
    return Layout.from_tokens(ids, valid)


def read_masks(path: Path, length: int) -> np.ndarray:
    """True where a query sees a key, with any leading axes that the file has."""
    array = read_array(path, "mask")
    if array.shape[-2:] != (length, length):
        raise UsageError(f"{path} is {list(array.shape)}, and the layout's mask is {length} x {length}.")
    zeros = array == 0
    if array.dtype.kind == "f" and zeros.all():  # an additive mask that hides nothing
        return np.asarray(zeros)
    if (zeros | (array == 1)).all():
        return np.asarray(~zeros)
    if (zeros | (array <= CLOSED)).all():
        return np.asarray(zeros)
    raise UsageError(f"{path} is neither boolean, 0 and 1, nor additive (0 and {CLOSED} or less).")
