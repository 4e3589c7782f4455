"""The tensors of a GGUF file, memory-mapped. A quantised one stays in its own blocks."""

import zlib
from math import prod

from jiuzhang_cli.checkpoints.changes import WatchedFile
from jiuzhang_cli.checkpoints.formats.gguf_header import Entry, Header, read_header
from jiuzhang_cli.checkpoints.formats.safetensors_file import MappedFile
from jiuzhang_cli.checkpoints.formats.stored import StoredTensor, TensorFile
from jiuzhang_cli.engine.buffers import Buffer
from jiuzhang_cli.engine.plan import Shape, Spec
from jiuzhang_cli.errors import ModelError
from jiuzhang_cli.machines.packing import matrix_size, widened
from jiuzhang_cli.models.config import Config

# ComfyUI's converter refolds a tensor whose rows are too short for a block. This and its name are the key of its shape.
TRUE_SHAPE = "comfy.gguf.orig_shape."


def read_gguf(file: WatchedFile, header: Header | None = None) -> TensorFile:
    """A caller that has read the `header` already passes it, as a vocabulary makes that slow."""
    if header is None:
        header = read_header(file.read, file.size, str(file.path))
    elif file.size != header.file_bytes or zlib.crc32(file.read(0, header.nbytes)) != header.checksum:
        raise ModelError(f"{file.path} has changed since its header was read. Run again.")
    mapped = MappedFile(file)
    settings = Config(header.metadata, str(file.path))
    tensors = {name: _tensor(mapped, name, entry, settings) for name, entry in header.entries.items()}
    metadata = {key: value for key, value in header.metadata.items() if isinstance(value, str)}
    return TensorFile(tensors, metadata, file)


def unpacked(tensor: StoredTensor, shape: Shape) -> StoredTensor:
    """A quantised tensor's values in float32, for a shape that its blocks cannot have."""
    return tensor.decoded(_unpack, Spec(shape), tensor.spec.nbytes)


def _unpack(stored: Buffer, spec: Spec) -> Buffer:
    return Buffer.of(widened(stored).reshape(spec.shape))


def _tensor(mapped: MappedFile, name: str, entry: Entry, settings: Config) -> StoredTensor:
    spec = entry.spec
    shape = settings.items(TRUE_SHAPE + name, int, ())
    if not shape:
        return mapped.tensor(spec, entry.start, entry.end)
    if min(shape) < 1 or prod(shape) != prod(matrix_size(spec) if spec.is_packed else spec.shape):
        raise settings.fault(f"{TRUE_SHAPE}{name} does not fit that tensor")
    if spec.is_packed:
        return unpacked(mapped.tensor(spec, entry.start, entry.end), shape)
    return mapped.tensor(spec._replace(shape=shape), entry.start, entry.end)
