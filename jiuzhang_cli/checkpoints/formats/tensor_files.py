"""Opening a file of tensors without reading them. A new format is one more reader, chosen here by its suffix."""

from collections.abc import Callable
from pathlib import Path

from jiuzhang_cli.checkpoints.changes import WatchedFile, reading
from jiuzhang_cli.checkpoints.formats.pickle_file import read_pickle
from jiuzhang_cli.checkpoints.formats.safetensors_file import read_safetensors
from jiuzhang_cli.checkpoints.formats.stored import TensorFile
from jiuzhang_cli.checkpoints.gguf.reading import LFS_POINTER_START, read_gguf
from jiuzhang_cli.errors import ModelError

Reader = Callable[[WatchedFile], TensorFile]

PICKLE_SUFFIXES = (".bin", ".ckpt", ".pt", ".pth")
# A file with any other suffix is taken for safetensors.
READERS: dict[str, Reader] = {".gguf": read_gguf, **dict.fromkeys(PICKLE_SUFFIXES, read_pickle)}


def open_tensors(file: Path | WatchedFile, read: Reader | None = None) -> TensorFile:
    if isinstance(file, Path):
        file = WatchedFile(file)
    if file.read(0, len(LFS_POINTER_START)) == LFS_POINTER_START:
        raise ModelError(f"{file.path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    read = read or READERS.get(file.path.suffix.lower(), read_safetensors)
    with reading(file.path):
        return read(file)
