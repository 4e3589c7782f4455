"""The safetensors format: a JSON header, then the tensors' bytes, which need not be aligned."""

import json
import mmap
import weakref
from functools import partial

import numpy as np
from safetensors import SafetensorError, safe_open

from jiuzhang_cli.checkpoints.changes import WatchedFile
from jiuzhang_cli.checkpoints.formats.stored import StoredTensor, TensorFile
from jiuzhang_cli.engine.buffers import Buffer, Piece
from jiuzhang_cli.engine.plan import Spec
from jiuzhang_cli.errors import ModelError

# The file starts with its header's length, in this many bytes.
LENGTH_BYTES = 8
DTYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "I64": "int64",
    "I32": "int32",
    "I16": "int16",
    "I8": "int8",
    "U8": "uint8",
    "BOOL": "bool",
}


class MappedFile:
    """A read-only mapping, whose pages leave resident memory when the last buffer over them is dropped."""

    def __init__(self, file: WatchedFile) -> None:
        self.file = file
        self.memory = mmap.mmap(file.descriptor, 0, access=mmap.ACCESS_READ)
        self._in_use = weakref.WeakValueDictionary[tuple[int, int], np.ndarray]()

    def tensor(self, spec: Spec, start: int, end: int) -> StoredTensor:
        def load_piece(piece: Piece) -> Buffer:
            nbytes = (end - start) // piece.total
            first = start + piece.number * nbytes
            return self.buffer(piece.spec(spec), first, first + nbytes)

        return StoredTensor(spec, partial(self.buffer, spec, start, end), load_piece=load_piece)

    def buffer(self, spec: Spec, start: int, end: int) -> Buffer:
        if start == end:
            return Buffer(spec, np.empty(0, np.uint8))
        owner = self._in_use.get((start, end))
        if owner is None:
            owner = np.frombuffer(self.memory, np.uint8, end - start, start)
            self._in_use[start, end] = owner
            weakref.finalize(owner, self._release, start, end).atexit = False
        return Buffer(spec, owner)

    def _release(self, start: int, end: int) -> None:
        page_start = start - start % mmap.PAGESIZE
        self.memory.madvise(mmap.MADV_DONTNEED, page_start, end - page_start)


def read_safetensors(file: WatchedFile) -> TensorFile:
    """Map a file's tensors. The library only checks it, as its own tensors are copies or need Torch."""
    try:
        safe_open(file.descriptor_path(), framework="numpy")
    except SafetensorError as error:
        raise ModelError(
            f"{file.path} is damaged or cut short ({error}). Fetch it again: `jz pull --force` does for a hub model."
        ) from error
    mapped = MappedFile(file)
    header_end = LENGTH_BYTES + int.from_bytes(mapped.memory[:LENGTH_BYTES], "little")
    header = json.loads(mapped.memory[LENGTH_BYTES:header_end])
    metadata = header.pop("__metadata__", None) or {}
    tensors = {}
    for name, entry in header.items():
        # An unknown type keeps the file's name for it, and is refused only if the tensor is needed.
        spec = Spec(tuple(entry["shape"]), DTYPES.get(entry["dtype"], entry["dtype"]))
        start, end = entry["data_offsets"]
        tensors[name] = mapped.tensor(spec, header_end + start, header_end + end)
    return TensorFile(tensors, metadata, file)
