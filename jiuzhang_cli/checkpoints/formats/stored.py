"""A tensor that is still in its file, whatever the file's format, and the changes that can be made as it is read."""

import mmap
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from jiuzhang_cli.checkpoints.changes import WatchedFile
from jiuzhang_cli.engine.buffers import WHOLE, Buffer, Piece
from jiuzhang_cli.engine.plan import DTYPE_BYTES, Shape, Spec
from jiuzhang_cli.errors import ModelError

# So many rows of a matrix stay in the processor's cache while they are transposed.
TRANSPOSED_ROWS = 32

# Makes a buffer of the given spec from another buffer.
Conversion = Callable[[Buffer, Spec], Buffer]


class Cast(NamedTuple):
    """How a kind of float that no machine works in becomes one that they do."""

    stored_width: int  # in bytes
    dtype: str  # of the result
    decode: Callable[[np.ndarray], np.ndarray]  # from the stored bytes


def cast(buffer: Buffer, spec: Spec) -> Buffer:
    values = CASTS[buffer.dtype].decode(buffer.owner)
    return Buffer(spec, values.view(np.uint8))


def _from_float64(stored: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return stored.view(np.float64).astype(np.float32)


def _from_e5m2(stored: np.ndarray) -> np.ndarray:
    """Widen this 8-bit float, which is the high byte of a float16."""
    bits = stored.astype(np.uint16)
    bits <<= 8
    return bits.view(np.float16)


def _from_e4m3(stored: np.ndarray) -> np.ndarray:
    values: np.ndarray = _e4m3_values()[stored]
    return values


@cache
def _e4m3_values() -> np.ndarray:
    """List the value of each byte, which is a sign, four bits of exponent biased by 7, and three bits of fraction."""
    exponent, fraction = np.divmod(np.arange(128), 8)
    subnormal = fraction / 8 * 2.0**-6
    normal = (1 + fraction / 8) * 2.0 ** (exponent - 7)
    positive = np.where(exponent == 0, subnormal, normal)
    positive[-1] = np.nan  # the format has no infinity
    return np.concatenate([positive, -positive]).astype(np.float16)


# float16 holds every 8-bit float exactly.
CASTS = {
    "float64": Cast(8, "float32", _from_float64),
    "float8_e4m3fn": Cast(1, "float16", _from_e4m3),
    "float8_e5m2": Cast(1, "float16", _from_e5m2),
}


@dataclass(frozen=True)
class StoredTensor:
    """A tensor that has not been read yet.

    Its spec is known without reading it. `load` gives the bytes as stored, memory-mapped if the format allows.
    """

    spec: Spec
    load: Callable[[], Buffer]
    conversions: tuple[tuple[Conversion, Spec], ...] = ()
    cast_from_bytes: int = 0  # the stored size of a tensor that is cast as it is read
    # Loads a piece by itself, where the format can and every conversion keeps the rows apart.
    load_piece: Callable[[Piece], Buffer] | None = None
    refusal: str = ""  # why it cannot be used, which matters only if a plan reads it

    def buffer(self) -> Buffer:
        buffer = self.load()
        for convert, spec in self.conversions:
            buffer = convert(buffer, spec)
        return buffer

    def read_ahead(self) -> Buffer:
        """Bring the stored bytes into memory, by touching every page. They stay for as long as the result is held."""
        buffer = self.load()
        buffer.owner[:: mmap.PAGESIZE].sum()
        return buffer

    def piece(self, piece: Piece) -> "StoredTensor":
        """Select one piece. With `load_piece`, it is read and released without the rest of the tensor."""
        if piece == WHOLE:
            return self
        if self.load_piece is None:
            return self.split(piece.total)[piece.number]
        conversions = tuple((convert, piece.spec(spec)) for convert, spec in self.conversions)
        return StoredTensor(piece.spec(self.spec), partial(self.load_piece, piece), conversions)

    def pieces(self, count: int) -> list["StoredTensor"]:
        return [self.piece(Piece(number, count)) for number in range(count)]

    def in_working_type(self) -> "StoredTensor":
        """Cast to a type that the machines work in, if the values are stored in another kind of float."""
        if self.spec.dtype not in CASTS:
            return self
        rule = CASTS[self.spec.dtype]
        converted = self._converted(cast, Spec(self.spec.shape, rule.dtype))
        return replace(converted, cast_from_bytes=self.spec.level * rule.stored_width)

    def decoded(self, decode: Conversion, spec: Spec, stored_bytes: int) -> "StoredTensor":
        """Describe the tensor that `decode` makes from the whole of this one."""
        return replace(self, load_piece=None, cast_from_bytes=stored_bytes)._converted(decode, spec)

    def transposed(self) -> "StoredTensor":
        return replace(self, load_piece=None)._converted(_transpose, Spec(self.spec.shape[::-1], self.spec.dtype))

    def each_transposed(self) -> "StoredTensor":
        """Transpose each of a stack of matrices, which can still be read one at a time."""
        count, rows, columns = self.spec.shape
        converted = self._converted(_transpose_each, Spec((count, columns, rows), self.spec.dtype))
        return replace(converted, cast_from_bytes=self.spec.nbytes)

    def reshaped(self, shape: Shape) -> "StoredTensor":
        return self._converted(Buffer.view, Spec(shape, self.spec.dtype))

    def split(self, count: int) -> list["StoredTensor"]:
        """Split into equal pieces along the first axis, whose length must be a multiple of `count`."""
        length, *other_axes = self.spec.shape
        spec = self.spec._replace(shape=(length // count, *other_axes))
        whole = replace(self, load_piece=None)
        return [whole._converted(partial(_piece, index), spec) for index in range(count)]

    def with_rows(self, order: np.ndarray) -> "StoredTensor":
        """Reorder the first axis, so that row `n` of the copy is this tensor's row `order[n]`."""
        spec = self.spec._replace(shape=(len(order), *self.spec.shape[1:]))
        return self._converted(partial(_chosen_rows, order), spec)

    def rows_between(self, start: int, end: int) -> "StoredTensor":
        """Select rows along the first axis, without copying."""
        spec = self.spec._replace(shape=(end - start, *self.spec.shape[1:]))
        offset = start * self.spec.nbytes // self.spec.shape[0]
        return replace(self, load_piece=None)._converted(lambda buffer, _: buffer.view(spec, offset), spec)

    def with_values(self, change: Callable[[np.ndarray], np.ndarray]) -> "StoredTensor":
        """Apply `change` to a copy of the values."""
        if self.spec.dtype != "float32":
            raise ModelError(f"A vector is stored as {self.spec.dtype}, where llama.cpp's converter writes F32.")
        return self._converted(lambda buffer, _: Buffer.of(change(buffer.numpy())), self.spec)

    def _converted(self, convert: Conversion, spec: Spec) -> "StoredTensor":
        return replace(self, spec=spec, conversions=(*self.conversions, (convert, spec)))


Tensors = dict[str, StoredTensor]


class TensorFile(NamedTuple):
    """What a format's reader gives."""

    tensors: Tensors
    metadata: dict[str, str]
    file: WatchedFile


def _transpose(buffer: Buffer, spec: Spec) -> Buffer:
    # NumPy has no bfloat16, so the values are moved as integers of their width.
    stored = buffer.owner.view(f"u{DTYPE_BYTES[spec.dtype]}").reshape(buffer.shape)
    result = np.empty(spec.shape, stored.dtype)
    for start in range(0, len(stored), TRANSPOSED_ROWS):
        rows = slice(start, start + TRANSPOSED_ROWS)
        result[..., rows] = stored[rows].T
    return Buffer(spec, result.reshape(-1).view(np.uint8))


def _transpose_each(buffer: Buffer, spec: Spec) -> Buffer:
    count, rows, columns = spec.shape
    stored = Spec((columns, rows), spec.dtype)
    turned = Spec((rows, columns), spec.dtype)
    matrices = [_transpose(_piece(index, buffer, stored), turned).owner for index in range(count)]
    return Buffer(spec, np.concatenate(matrices))


def _chosen_rows(order: np.ndarray, buffer: Buffer, spec: Spec) -> Buffer:
    rows = buffer.owner.reshape(buffer.shape[0], -1)
    return Buffer(spec, rows.take(order, axis=0).reshape(-1))


def _piece(index: int, buffer: Buffer, spec: Spec) -> Buffer:
    return buffer.view(spec, index * spec.nbytes)
