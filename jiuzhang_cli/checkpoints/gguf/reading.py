"""Reading a GGUF file: its header of typed metadata, and its tensors, which are memory-mapped and stay quantised.

The `gguf` package's reader takes seconds over a vocabulary, so this is our own. It trusts no count or length.
"""

import struct
import zlib
from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import numpy as np

from jiuzhang_cli.checkpoints.changes import WatchedFile
from jiuzhang_cli.checkpoints.formats.safetensors_file import MappedFile
from jiuzhang_cli.checkpoints.formats.stored import StoredTensor, TensorFile
from jiuzhang_cli.engine.buffers import Buffer
from jiuzhang_cli.engine.plan import Shape, Spec
from jiuzhang_cli.errors import ModelError
from jiuzhang_cli.machines.blocks import GGUF_BLOCKS
from jiuzhang_cli.machines.packing import matrix_size, stored_spec, widened
from jiuzhang_cli.models.config import Config

MAGIC = b"GGUF"
LFS_POINTER_START = b"version https://git-lfs"
VERSIONS = (2, 3)
USUAL_ALIGNMENT = 32
FIRST_READ_BYTES = 1 << 20
# Each limit is several times what the largest published model needs.
MOST_HEADER_BYTES = 1 << 26
MOST_ITEMS = 1 << 22  # in all the arrays together
MOST_ENTRIES = 1 << 16  # of metadata, of tensors, and of arrays inside arrays
MOST_AXES = 4
MOST_NESTING = 8  # of arrays in arrays

# By its number, each kind of metadata as `struct` and NumPy spell it.
NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
STRING = 8
ARRAY = 9
LENGTH_BYTES = 8  # before each string
RUN_BYTES = 1 << 17  # of strings that are split at once
STRINGS_BETWEEN_RUNS = 64  # are read singly, so that an array with no runs is not searched for each string

# ggml's types of tensor, by number. A dash is a number that is out of use.
TYPE_NAMES = (
    *("F32", "F16", "Q4_0", "Q4_1", "-", "-", "Q5_0", "Q5_1", "Q8_0", "Q8_1"),
    *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q8_K", "IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ1_S"),
    *("IQ4_NL", "IQ3_S", "IQ2_S", "IQ4_XS", "I8", "I16", "I32", "I64", "F64", "IQ1_M"),
    *("BF16", "Q4_0_4_4", "Q4_0_4_8", "Q4_0_8_8", "TQ1_0", "TQ2_0", "-", "-", "-", "MXFP4"),
    *("NVFP4", "Q1_0", "Q2_0", "F8_E4M3"),
)
PLAIN_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}

# Gives a file's bytes from a start, up to a count.
Read = Callable[[int, int], bytes]


class Entry(NamedTuple):
    """One tensor. A quantised stack of matrices has the spec of one matrix that holds all their rows."""

    spec: Spec
    start: int  # in the file

    @property
    def end(self) -> int:
        return self.start + self.spec.nbytes


class Header(NamedTuple):
    metadata: dict[str, Any]  # of Python's own types, as in JSON
    entries: dict[str, Entry]
    file_bytes: int
    nbytes: int
    checksum: int  # of those bytes


def read_header(read: Read, file_bytes: int, origin: str) -> Header:
    """Read the header from the start of a file, which may still be on the hub. `origin` names it in messages."""
    cursor = _Cursor(read, file_bytes, origin)
    _check_version(cursor)
    tensor_count = cursor.count(MOST_ENTRIES, "tensors")
    key_count = cursor.count(MOST_ENTRIES, "metadata keys")
    metadata = _named(cursor, key_count, lambda key: cursor.value(_decoding_errors(key)))
    entries = _named(cursor, tensor_count, lambda name: _entry(cursor, name))
    checksum = zlib.crc32(memoryview(cursor.data)[: cursor.position])
    alignment = metadata.get("general.alignment", USUAL_ALIGNMENT)
    return Header(metadata, _placed(cursor, entries, alignment), file_bytes, cursor.position, checksum)


def _decoding_errors(key: str) -> str:
    """Insist on UTF-8 only in a tokenizer's text. Elsewhere a stray byte, as in a model's name, changes no answer."""
    return "strict" if key.startswith("tokenizer.") else "replace"


class _Cursor:
    """A position in the file, which is read only as far as the position has come."""

    def __init__(self, read: Read, file_bytes: int, origin: str) -> None:
        self.read = read
        self.file_bytes = file_bytes
        self.origin = origin
        self.data = b""
        self.position = 0
        self.items_left = MOST_ITEMS
        self.inner_arrays_left = MOST_ENTRIES

    def damaged(self, problem: str) -> ModelError:
        return ModelError(
            f"{self.origin} is damaged or cut short: {problem}. Fetch it again: `jz pull --force` does for a hub model."
        )

    def take(self, count: int) -> bytes:
        start = self.position
        self.position += count
        self._read_to(self.position)
        return self.data[start : self.position]

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0]

    def count(self, most: int, what: str) -> int:
        count: int = self.number("Q")
        if count > most:
            raise self.damaged(f"it claims {count} {what}")
        return count

    def string(self, errors: str = "strict") -> str:
        return self._decoded(self.take(self.number("Q")), errors)

    def strings(self, count: int, errors: str) -> list[str]:
        """Read an array of strings. A vocabulary is most of a header, so nearly all of it is read in runs."""
        strings: list[str] = []
        while len(strings) < count:
            strings += [self.string(errors) for _ in range(min(count - len(strings), STRINGS_BETWEEN_RUNS))]
            if len(strings) < count:
                strings += self._run_of_strings(count - len(strings), errors)
        return strings

    def _run_of_strings(self, most: int, errors: str) -> list[str]:
        """Read strings for as long as each has 1 to 255 bytes and no zero byte, with no Python step for each.

        In such a run, the only bytes that a zero follows are the low bytes of the lengths.
        """
        window = np.frombuffer(self.data, np.uint8)[self.position : self.position + RUN_BYTES].copy()
        is_zero = window == 0
        starts = np.flatnonzero(~is_zero[:-LENGTH_BYTES] & is_zero[1 : 1 - LENGTH_BYTES])[: most + 1]
        if len(starts) < 2 or starts[0] != 0:
            return []
        lengths = np.ndarray(len(window) - LENGTH_BYTES, "<u8", window, strides=(1,))[starts[:-1]]
        is_in_run = (np.diff(starts) - LENGTH_BYTES == lengths) & ~is_zero[starts[:-1] + LENGTH_BYTES]
        count = int(np.argmin(np.append(is_in_run, False)))
        end = int(starts[count])
        self.position += end
        window[starts] = 0  # with the other zeros left out, these part the strings
        return self._decoded(window[:end][~is_zero[:end]].tobytes(), errors).split("\0")[1:]

    def _decoded(self, stored: bytes, errors: str) -> str:
        try:
            return stored.decode("utf-8", errors)
        except UnicodeError:
            raise self.damaged("a string in its header is not UTF-8") from None

    def value(self, errors: str) -> Any:
        kind = self.number("I")
        if kind == ARRAY:
            return self._array(errors)
        if kind == STRING:
            return self.string(errors)
        number = self.number(self._code(kind))
        # The shortest decimal that rounds to a float32 is the one that the original config had: 1e-05 stays 1e-05.
        return float(str(np.float32(number))) if NUMBERS[kind] == "f" else number

    def _array(self, errors: str, depth: int = 1) -> list[Any]:
        kind = self.number("I")
        count = self.count(self.items_left, "items in an array")
        self.items_left -= count
        if kind == STRING:
            return self.strings(count, errors)
        if kind == ARRAY:
            self.inner_arrays_left -= count
            if depth == MOST_NESTING or self.inner_arrays_left < 0:
                raise self.damaged("it has too many arrays inside arrays")
            return [self._array(errors, depth + 1) for _ in range(count)]
        dtype = np.dtype(f"<{self._code(kind)}")
        items: list[Any] = np.frombuffer(self.take(count * dtype.itemsize), dtype).tolist()
        return items

    def _code(self, kind: int) -> str:
        if kind not in NUMBERS:
            raise self.damaged(f"it has metadata of the unknown kind {kind}")
        return NUMBERS[kind]

    def _read_to(self, end: int) -> None:
        """Hold the file up to `end`. Each read doubles what is held."""
        held = len(self.data)
        if held < end <= min(self.file_bytes, MOST_HEADER_BYTES):
            wanted = min(max(end, 2 * held, FIRST_READ_BYTES), self.file_bytes)
            self.data += self.read(held, wanted - held)
        if len(self.data) < end:
            raise self.damaged("its header does not end")


def _check_version(cursor: _Cursor) -> None:
    if cursor.take(len(MAGIC)) != MAGIC:
        advice = "Run `git lfs pull`" if cursor.data.startswith(LFS_POINTER_START) else "Fetch it again"
        raise ModelError(f"{cursor.origin} is not a GGUF file: it starts with {cursor.data[:23]!r}. {advice}.")
    stored = cursor.take(4)
    if int.from_bytes(stored, "big") in VERSIONS:
        raise ModelError(f"{cursor.origin} is a big-endian GGUF file, which is not supported.")
    if (version := int.from_bytes(stored, "little")) not in VERSIONS:
        raise ModelError(f"{cursor.origin} is of GGUF version {version}. Only versions 2 and 3 are supported.")


def _named(cursor: _Cursor, count: int, read_one: Callable[[str], Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for _ in range(count):
        name = cursor.string()
        if not name.isprintable() or not 0 < len(name) <= 256:
            raise cursor.damaged(f"{name[:40]!r} is no name for a key or a tensor")
        if name in found:
            raise cursor.damaged(f"it holds {name} twice")
        found[name] = read_one(name)
    return found


def _entry(cursor: _Cursor, name: str) -> Entry:
    """Read one tensor's entry. Its start is still counted from the start of the tensors' data."""
    axes = cursor.number("I")
    if not 1 <= axes <= MOST_AXES:
        raise cursor.damaged(f"{name} claims {axes} axes")
    shape: Shape = struct.unpack(f"<{axes}Q", cursor.take(8 * axes))[::-1]  # ggml lists the innermost axis first
    if 0 in shape:
        raise cursor.damaged(f"{name} is empty")
    spec = _spec(cursor, name, shape, cursor.number("I"))
    return Entry(spec, cursor.number("Q"))


def _spec(cursor: _Cursor, name: str, shape: Shape, type_number: int) -> Spec:
    type_name = TYPE_NAMES[type_number] if type_number < len(TYPE_NAMES) else "-"
    if type_name in PLAIN_TYPES:
        return Spec(shape, PLAIN_TYPES[type_name])
    if type_name not in GGUF_BLOCKS:
        shown = f"number {type_number}" if type_name == "-" else type_name
        supported = ", ".join([*PLAIN_TYPES, *GGUF_BLOCKS])
        raise ModelError(f"{cursor.origin}: {name} is of type {shown}, which is not supported. Supported: {supported}.")
    if shape[-1] % GGUF_BLOCKS[type_name].columns:
        raise cursor.damaged(f"the rows of {name} are not whole {type_name} blocks")
    return stored_spec(prod(shape[:-1]), shape[-1], type_name)


def _placed(cursor: _Cursor, entries: dict[str, Entry], alignment: Any) -> dict[str, Entry]:
    """Give the entries their starts in the file. Each must have bytes of its own, so the file's size bounds them."""
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise cursor.damaged("general.alignment is not a power of two")
    data_start = cursor.position + -cursor.position % alignment
    placed = {name: Entry(entry.spec, data_start + entry.start) for name, entry in entries.items()}
    free_from = data_start
    for name, entry in sorted(placed.items(), key=lambda item: item[1].start):
        if entry.start < free_from or entry.start % alignment:
            raise cursor.damaged(f"{name} is out of place")
        if entry.end > cursor.file_bytes:
            raise cursor.damaged(f"it ends before {name} does")
        free_from = entry.end
    return placed


# ComfyUI's converter refolds a tensor whose rows are too short for a block. This and its name are the key of its shape.
TRUE_SHAPE = "comfy.gguf.orig_shape."


def read_gguf(file: WatchedFile, header: Header | None = None) -> TensorFile:
    """Map a file's tensors. Pass the `header` if it has been read already, as a vocabulary makes that slow."""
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
    """Unpack a quantised tensor to float32, for a shape that its blocks cannot have."""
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
