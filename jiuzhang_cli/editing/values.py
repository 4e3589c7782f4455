"""An edit's values: a number, an array, a trace's dump, or one of llama.cpp's control vectors."""

import re
from collections.abc import Mapping
from contextlib import suppress
from math import isfinite
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from xxhash import xxh3_128

from jiuzhang_cli.checkpoints.changes import WatchedFile
from jiuzhang_cli.checkpoints.formats.stored import TensorFile
from jiuzhang_cli.engine.buffers import tensor_values
from jiuzhang_cli.errors import JzError, UsageError
from jiuzhang_cli.files import expanded, is_file
from jiuzhang_cli.units import format_bytes

MOST_BYTES = 2 << 30
DUMP_KEY = re.compile(r"(?P<stage>\w+)/(?P<run>[0-9]{1,9})/(?P<pond>.+)")
DIRECTION = re.compile(r"direction\.(?P<layer>[1-9][0-9]{0,5})")

# `one` array for any pond, a `dump` of runs, an array for each pond that is `named`, or one for each of some `layers`.
Kind = Literal["one", "dump", "named", "layers"]


class Values(NamedTuple):
    kind: Kind
    arrays: Mapping[str, np.ndarray]  # in float32, with the weight applied
    label: str
    digest: str
    file: Path | None = None

    @property
    def pond_names(self) -> list[str]:
        """List the ponds of which a dump or a file of named arrays has values."""
        return list(dict.fromkeys(key.rpartition("/")[2] for key in self.arrays))

    def runs(self, pond: str) -> dict[str, dict[int, np.ndarray]]:
        """Give a dump's arrays of one pond, by stage and then by run, in the order that they ran."""
        found: dict[str, dict[int, np.ndarray]] = {}
        for key, array in self.arrays.items():
            stage, run, name = key.split("/", 2)
            if name == pond:
                found.setdefault(stage, {})[int(run)] = array
        return {stage: dict(sorted(runs.items())) for stage, runs in found.items()}


def given_values(value: Any) -> Values:
    """Take a number, an array or a tensor from Python."""
    array = as_floats(value)
    if array is None:
        raise UsageError(f"`edit` maps a place to a number, an array or a function, and not {type(value).__name__}.")
    label = str(array) if array.ndim == 0 else f"<array {'x'.join(map(str, array.shape))}>"
    return _values("one", {"": array}, label)


def as_floats(value: Any) -> np.ndarray | None:
    """Copy real numbers into float32, or give None for anything else."""
    with suppress(TypeError, ValueError), np.errstate(over="ignore"):
        array = tensor_values(value) if hasattr(value, "detach") else np.asarray(value)
        if array.dtype.kind in "biuf" and array.size:
            return array.astype(np.float32, order="C")
    return None


def read_values(text: str) -> Values:
    """Read a number, or FILE[:WEIGHT]."""
    if is_number(text):
        return given_values(float(text))._replace(label=text)
    path, weight = file_and_weight(text)
    try:
        if path.stat().st_size > MOST_BYTES:
            raise ValueError(f"it holds more than {format_bytes(MOST_BYTES)}")
        kind, stored = _read(path)
    except JzError as error:  # whose advice is for a model's files
        raise UsageError(f"`edit` cannot read {path}: it is damaged or cut short.") from error
    except OSError as error:
        raise UsageError(f"`edit` cannot read {path}: {error.strerror or error}.") from error
    except Exception as error:  # a damaged header can raise nearly anything
        raise UsageError(f"`edit` cannot read {path}: {str(error).rstrip('.') or 'it is damaged'}.") from error
    arrays = {}
    for key, each in stored.items():
        array = as_floats(each)
        if array is None:
            raise UsageError(f"`edit`: {path} should hold arrays of real numbers.")
        with np.errstate(all="ignore"):
            arrays[key] = np.multiply(array, np.float32(weight), out=array)
    return _values(kind, arrays, text, path)


def is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def is_control_vector(text: str) -> bool:
    """Say whether a whole edit is just such a file's name, and perhaps a weight."""
    named = re.fullmatch(r"(.*\.gguf)(:[^:]*)?", text.strip(), re.IGNORECASE | re.DOTALL)
    return named is not None and ("=" not in text or is_file(expanded(named[1])))


def _values(kind: Kind, arrays: Mapping[str, np.ndarray], label: str, file: Path | None = None) -> Values:
    digest = xxh3_128(kind.encode())
    for key, array in sorted(arrays.items()):
        digest.update(repr((key, array.shape)).encode())
        digest.update(array.reshape(-1).data)
    return Values(kind, arrays, label, digest.hexdigest(), file)


def file_and_weight(text: str) -> tuple[Path, float]:
    """Read FILE[:WEIGHT]. A name that exists is taken whole, so that a file may have a colon in it."""
    if is_file(expanded(text)):
        return expanded(text), 1.0
    name, colon, weight = text.rpartition(":")
    if not (colon and is_file(expanded(name))):
        raise UsageError(f"`edit`: the value {text[:200]!r} is neither a number nor a file.")
    if is_number(weight) and isfinite(float(weight)):
        return expanded(name), float(weight)
    raise UsageError(f"`edit`: the weight after the colon in {text[:200]!r} should be a number, such as 0.8.")


def _read(path: Path) -> tuple[Kind, dict[str, np.ndarray]]:
    """Tell a file's format by its first bytes, since dumps and vectors are saved under any name."""
    with path.open("rb") as file:
        start = file.read(9)
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        return "one", {"": np.lib.format.open_memmap(path, "r")}
    if start.startswith(b"GGUF"):
        return "layers", _read_control_vector(path)
    if start[8:] != b"{":
        raise ValueError("it is not a .npy array, a .safetensors dump or a .gguf control vector")
    from jiuzhang_cli.checkpoints.formats.safetensors_file import read_safetensors

    arrays = _arrays_in(read_safetensors(WatchedFile(path)))
    if all(map(DUMP_KEY.fullmatch, arrays)):
        return "dump", arrays
    return "named", arrays


def _read_control_vector(path: Path) -> dict[str, np.ndarray]:
    """Give each direction by its layer. As in llama.cpp, direction.N follows layer N, and layer 0 has none."""
    from jiuzhang_cli.checkpoints.gguf.reading import read_gguf

    stored = read_gguf(WatchedFile(path))
    if other := next((name for name in stored.tensors if not DIRECTION.fullmatch(name)), None):
        raise ValueError(f"a control vector holds only direction.1 and onwards, and this has {other[:60]}")
    return {name.removeprefix("direction."): array for name, array in _arrays_in(stored).items()}


def _arrays_in(stored: TensorFile) -> dict[str, np.ndarray]:
    if not stored.tensors:
        raise ValueError("it holds no array")
    if any(tensor.spec.is_packed for tensor in stored.tensors.values()):
        raise ValueError("its values are quantised")
    return {name: tensor.buffer().numpy() for name, tensor in stored.tensors.items()}
