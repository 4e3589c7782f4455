"""Reading masks and per-token arrays from .npy, .npz, .pt, .safetensors or JSON. Nothing in a file is ever run."""

import json
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from jiuzhang_cli.attention.layout import Layout
from jiuzhang_cli.attention.rule import TEXT
from jiuzhang_cli.engine.buffers import Buffer, tensor_values
from jiuzhang_cli.engine.plan import Spec
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.units import format_bytes

MOST_FILE_BYTES = 5 << 30
NUMPY_TYPES = {"BOOL": "bool"} | {
    f"{letter}{bits}": f"{name}{bits}"
    for letter, name in (("I", "int"), ("U", "uint"), ("F", "float"))
    for bits in (8, 16, 32, 64)
}


def read_array(path: Path, name: str) -> np.ndarray:
    """Read a file's array or, if it has several, the one called `name`. An unknown suffix is taken for JSON."""
    read = READERS.get(path.suffix.lower(), _read_json)
    try:
        _check_size(path.stat().st_size)
        array = read(path, name)
        _check_size(array.nbytes)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror or error}.") from error
    except Exception as error:  # a damaged archive or header can raise nearly anything
        raise UsageError(f"Cannot read {path}: {str(error).rstrip('.') or 'it is damaged'}.") from error
    is_numeric = array.dtype.kind in "biuf"
    if not (is_numeric and array.ndim and array.size):
        raise UsageError(f"{path} should hold an array of numbers or booleans.")
    return array


def _check_size(nbytes: int) -> None:
    if nbytes > MOST_FILE_BYTES:
        raise ValueError(f"it holds more than {format_bytes(MOST_FILE_BYTES)}")


def _chosen(stored: Any, name: str) -> Any:
    """Give what was stored or, if that is several things by name, the one that is meant."""
    if not isinstance(stored, Mapping):
        return stored
    if len(stored) == 1:
        return next(iter(stored.values()))
    if name not in stored:
        raise ValueError(f"it should hold one array, or one called {name}")
    return stored[name]


def _read_npy(path: Path, name: str) -> np.ndarray:
    array: np.ndarray = np.lib.format.open_memmap(path, "r")
    return array


def _read_npz(path: Path, name: str) -> np.ndarray:
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        assert archive.zip
        _check_size(sum(member.file_size for member in archive.zip.infolist()))
        return np.asarray(_chosen(archive, name))


def _read_pickled(path: Path, name: str) -> np.ndarray:
    import torch

    try:
        with warnings.catch_warnings(action="ignore"):
            stored = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # Torch's own message is long, and advises loading the file unsafely
        raise ValueError("it is damaged, or holds more than tensors. Save a plain tensor with torch.save") from error
    tensor = _chosen(stored, name)
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
        raise ValueError("it should hold a dense tensor")
    _check_size(tensor.nbytes)
    return tensor_values(tensor)


def _read_safetensors(path: Path, name: str) -> np.ndarray:
    """Read one tensor. The library's own NumPy reader cannot give bfloat16, which many masks are saved in."""
    tensor = _chosen(dict(safetensors.deserialize(path.read_bytes())), name)
    if tensor["dtype"] == "BF16":
        return Buffer(Spec(tuple(tensor["shape"]), "bfloat16"), np.frombuffer(tensor["data"], np.uint8)).numpy()
    if tensor["dtype"] not in NUMPY_TYPES:
        raise ValueError(f"its type {tensor['dtype']} is not supported")
    return np.frombuffer(tensor["data"], NUMPY_TYPES[tensor["dtype"]]).reshape(tensor["shape"])


def _read_json(path: Path, name: str) -> np.ndarray:
    try:
        stored = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"it is not JSON, and its name does not end in one of {', '.join(READERS)}") from error
    return np.array(_chosen(stored, name))


READERS: dict[str, Callable[[Path, str], np.ndarray]] = {
    ".npy": _read_npy,
    ".npz": _read_npz,
    ".pt": _read_pickled,
    ".pth": _read_pickled,
    ".bin": _read_pickled,
    ".safetensors": _read_safetensors,
}

IMAGE_ID_LIMIT = 1 << 31


def read_layout(ids_file: Path, valid_file: Path | None) -> Layout:
    ids = _per_token(ids_file, "image_ids")
    if ids.dtype == bool or not ((ids >= TEXT) & (ids < IMAGE_ID_LIMIT) & (ids == ids.round())).all():
        raise UsageError(f"{ids_file} should hold whole numbers: -1 for text, and 0, 1, ... for the images.")
    valid = _per_token(valid_file, "key_valid") if valid_file else np.ones(len(ids), dtype=bool)
    if not np.isin(valid, (0, 1)).all():
        raise UsageError(f"{valid_file} should hold true or 1 for a real token, and false or 0 for padding.")
    if len(valid) != len(ids):
        raise UsageError(f"{ids_file} has {len(ids)} tokens, and {valid_file} has {len(valid)}.")
    return Layout.from_tokens(ids, valid)


def _per_token(path: Path, name: str) -> np.ndarray:
    """Read one value for each token. A batch is taken only if all its sequences are the same."""
    array = read_array(path, name)
    sequences = array.reshape(-1, array.shape[-1])
    if (sequences[1:] != sequences[0]).any():
        raise UsageError(f"{path} is {list(array.shape)}, with rows that differ. Save one sequence.")
    return np.asarray(sequences[0])
