"""Opening a file of tensors without reading them, and without running anything in it."""

import pickle
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from jiuzhang_cli.errors import ModelError

# Each call gives its tensor, memory-mapped where the format allows.
Tensors = dict[str, Callable[[], Tensor]]
PICKLED = (".bin", ".ckpt", ".pt", ".pth")


class TensorFile(NamedTuple):
    tensors: Tensors
    metadata: dict[str, str]


@dataclass(frozen=True)
class MappedTensor:
    path: Path
    file: Any
    name: str

    def __call__(self) -> Tensor:
        tensor: Tensor = self.file.get_tensor(self.name)
        return tensor

    def alone(self) -> Tensor:
        """From a mapping of its own, whose pages leave resident memory when the tensor is dropped."""
        return replace(self, file=safe_open(self.path, framework="pt"))()


def open_tensors(path: Path) -> TensorFile:
    try:
        with path.open("rb") as raw:
            if raw.read(23) == b"version https://git-lfs":
                raise ModelError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
        if path.suffix.lower() in PICKLED:
            return TensorFile(_unpickled(path), {})
        file = safe_open(path, framework="pt")
        return TensorFile({name: MappedTensor(path, file, name) for name in file.keys()}, file.metadata() or {})  # noqa: SIM118
    except SafetensorError as error:
        raise ModelError(f"{path} is damaged or cut short ({error}). Fetch it again.") from error
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror or error}.") from error


class Inert:
    """Stands in for the training callback that the original checkpoints carry, so that it is never imported."""


def _unpickled(path: Path) -> Tensors:
    try:
        with torch.serialization.safe_globals(
            [(Inert, "pytorch_lightning.callbacks.model_checkpoint.ModelCheckpoint")]
        ):
            stored = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise ModelError(f"{path} is damaged, or holds code as well as weights. Use a .safetensors copy.") from error
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise ModelError(f"{path} is damaged or cut short. Fetch it again.") from error
    stored = stored.get("state_dict", stored) if isinstance(stored, dict) else None
    if not isinstance(stored, dict):
        raise ModelError(f"{path} does not hold named weights.")
    return {str(name): value.detach for name, value in stored.items() if isinstance(value, Tensor)}
