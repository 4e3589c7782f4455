"""Torch's pickle format. Only tensors and plain data are rebuilt, so nothing in a file is ever run."""

import re
import threading
from functools import partial
from typing import Any

from jiuzhang_cli.checkpoints.changes import WatchedFile
from jiuzhang_cli.checkpoints.formats.stored import StoredTensor, TensorFile
from jiuzhang_cli.engine.buffers import Buffer
from jiuzhang_cli.engine.plan import Spec
from jiuzhang_cli.errors import ModelError

# What training leaves beside the weights: a callback, and NumPy values such as the best loss so far.
IGNORED_CLASSES = (
    "pytorch_lightning.callbacks.model_checkpoint.ModelCheckpoint",
    "numpy.core.multiarray.scalar",
    "numpy._core.multiarray.scalar",
    "numpy.core.multiarray._reconstruct",
    "numpy._core.multiarray._reconstruct",
    "numpy.ndarray",
    "numpy.dtype",
)
# Each tool that saves a checkpoint again may put it under another "state_dict" key.
MOST_WRAPPERS = 4
# Torch keeps one list of allowed classes for the whole process.
_allowed_classes_lock = threading.Lock()


class Ignored:
    """A stand-in for each of the ignored classes, so that none of them is imported or called."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def read_pickle(file: WatchedFile) -> TensorFile:
    import torch

    stored = _unpickle(file)
    for _ in range(MOST_WRAPPERS):
        if isinstance(stored, dict):
            stored = stored.get("state_dict", stored)
    if not isinstance(stored, dict):
        raise ModelError(f"{file.path} does not hold named weights.")
    tensors = {}
    for name, value in stored.items():
        if isinstance(value, torch.Tensor) and value.layout == torch.strided and value.is_cpu:
            spec = Spec(tuple(value.shape), str(value.dtype).removeprefix("torch."))
            tensors[str(name)] = StoredTensor(spec, partial(Buffer.of, value.detach()))
    return TensorFile(tensors, {}, file)


def _unpickle(file: WatchedFile) -> Any:
    import pickle
    import zipfile

    import torch

    path = file.path
    is_zip = zipfile.is_zipfile(file.descriptor_path())
    stand_ins: list[Any] = [(Ignored, name) for name in IGNORED_CLASSES]
    try:
        with _allowed_classes_lock, torch.serialization.safe_globals(stand_ins):
            return torch.load(file.descriptor_path(), map_location="cpu", weights_only=True, mmap=is_zip)
    except pickle.UnpicklingError as error:
        if named := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise ModelError(
                f"{path} holds code as well as weights ({named[1]}), which is never run. Use a .safetensors copy."
            ) from error
        raise ModelError(f"{path} is damaged, or holds code as well as weights. Use a .safetensors copy.") from error
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise ModelError(f"{path} is damaged or cut short. Fetch it again.") from error
