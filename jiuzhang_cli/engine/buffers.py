"""A buffer is the memory of one pond: an address, a spec, and the object that keeps the memory alive.

The plan core passes buffers and not tensors, because importing Torch takes longer than a short answer does.
A machine that needs only some of a weight, such as one expert of a stack, takes a `Piece` of its buffer.
"""

from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from jiuzhang_cli.engine.plan import TURNED, Shape, Spec

if TYPE_CHECKING:
    from torch import Tensor

# What a run takes as an input.
Array: TypeAlias = "Buffer | np.ndarray | Tensor"


@cache
def _dtype_name(dtype: object) -> str:
    """Name a NumPy or Torch type. The answer is cached, as NumPy takes microseconds and every run asks."""
    return str(dtype).removeprefix("torch.")


def spec_of(values: Array) -> Spec:
    if isinstance(values, Buffer):
        return values.spec
    return Spec(tuple(values.shape), _dtype_name(values.dtype))


def tensor_values(tensor: "Tensor") -> np.ndarray:
    """Give a tensor's values as an array. NumPy has no bfloat16, so that becomes float32."""
    import torch

    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


class Buffer:
    """Contiguous values. The `owner` is their bytes, as a flat NumPy array on the host or a flat tensor on a GPU.

    A buffer with no owner has a shape and no memory, which is all that a dry run needs.
    """

    __slots__ = ("address", "owner", "spec")

    def __init__(self, spec: Spec, owner: Any = None, address: int | None = None) -> None:
        """Wrap the `owner`'s bytes. A caller that knows their `address` spares the look-up."""
        self.spec = spec
        self.owner = owner
        if address is not None:
            self.address = address
        elif owner is None:
            self.address = 0
        elif isinstance(owner, np.ndarray):
            self.address = owner.__array_interface__["data"][0]
        else:
            self.address = owner.data_ptr()

    @classmethod
    def of(cls, values: Array) -> "Buffer":
        """Make a buffer over the same memory, or over a copy if the values are not contiguous."""
        if isinstance(values, Buffer):
            return values
        if isinstance(values, np.ndarray):
            return cls(spec_of(values), np.ascontiguousarray(values).reshape(-1).view(np.uint8))
        import torch

        # A contiguous tensor of one element may still have any stride, which a view as bytes refuses.
        flat = values.contiguous().as_strided((values.numel(),), (1,))
        as_bytes = flat.view(torch.uint8)
        return cls(spec_of(values), as_bytes.numpy() if as_bytes.is_cpu else as_bytes)

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def dtype(self) -> str:
        return self.spec.dtype

    @property
    def level(self) -> int:
        return self.spec.level

    @property
    def nbytes(self) -> int:
        return self.spec.nbytes

    @property
    def on_host(self) -> bool:
        return isinstance(self.owner, np.ndarray)

    def view(self, spec: Spec, offset: int = 0) -> "Buffer":
        """View the same memory from `offset` bytes on, as `spec`."""
        if self.owner is None:
            return Buffer(spec)
        return Buffer(spec, self.owner[offset : offset + spec.nbytes], self.address + offset)

    def numpy(self) -> np.ndarray:
        """Give the values on the host: as a view where they already are, and otherwise as a copy.

        A buffer without memory reads as zeros. NumPy has no bfloat16, so that gives a copy in float32.
        """
        if self.dtype == "bfloat16":
            upper_halves = self.view(Spec(self.shape, "int16")).numpy()
            bits: np.ndarray = np.left_shift(upper_halves, 16, dtype=np.int32)
            return bits.view(np.float32)
        if isinstance(self.owner, np.ndarray):
            return np.asarray(self._shaped(self.owner.view(self.dtype)))
        if self.owner is None or self.owner.is_meta:
            return np.zeros(self.shape, self.dtype)
        return self.torch().cpu().numpy()

    def torch(self) -> "Tensor":
        """Make a tensor over the same memory. A buffer without memory gives one on Torch's meta device."""
        import torch

        dtype = getattr(torch, self.dtype)
        if self.owner is None:
            return torch.empty(self.shape, dtype=dtype, device="meta")
        if not self.nbytes:
            return torch.empty(self.shape, dtype=dtype)
        flat = torch.frombuffer(self._marked_writable(), dtype=dtype) if self.on_host else self.owner.view(dtype)
        tensor: Tensor = self._shaped(flat)
        return tensor

    def operand(self) -> "Tensor | Buffer":
        """Give what a machine's plain compute takes: a tensor, or this buffer itself for a packed weight."""
        return self if self.spec.is_packed else self.torch()

    def write(self, values: Array) -> None:
        """Copy in values of the same shape, converting them to this buffer's type."""
        if self.owner is None:
            return
        if self.on_host and isinstance(values, np.ndarray) and self.dtype != "bfloat16":
            self.numpy()[...] = values
            return
        source = Buffer.of(values)
        if self.on_host and source.on_host and source.dtype == self.dtype:
            self.owner[:] = source.owner
        elif self.on_host and source.on_host and self.dtype == "float32":
            self.numpy()[...] = source.numpy()
        else:
            target = self.torch()
            # CUDA has taken its own copy by the time that this returns, and does not wait for earlier steps.
            target.copy_(source.torch().to(target.dtype), non_blocking=target.is_cuda)

    def _shaped(self, flat: Any) -> Any:
        """View a flat array or tensor with the spec's axes."""
        if self.spec.format != TURNED:
            return flat.reshape(self.shape)
        *others, rows, columns = self.shape
        return flat.reshape(*others, columns, rows).swapaxes(-1, -2)

    def _marked_writable(self) -> np.ndarray:
        """Give the bytes with their read-only flag cleared, as Torch warns of mapped weights otherwise.

        The verifier lets no step write to those.
        """
        if self.owner.flags.writeable:
            return np.asarray(self.owner)
        interface = self.owner.__array_interface__ | {"data": (self.address, False)}
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=self.owner))


class Piece(NamedTuple):
    """One of `total` equal pieces along a tensor's first axis."""

    number: int
    total: int

    def spec(self, whole: Spec) -> Spec:
        if self.total == 1:
            return whole
        return whole._replace(shape=(whole.shape[0] // self.total, *whole.shape[1:]))

    def of(self, whole: Buffer) -> Buffer:
        if self.total == 1:
            return whole
        spec = self.spec(whole.spec)
        return whole.view(spec, self.number * spec.nbytes)


WHOLE = Piece(0, 1)


class OnDemand(Buffer):
    """A streamed weight that has no memory. The step that reads it fetches the pieces that it turns out to need.

    `read_ahead` starts to read a piece from the disk, and gives a call that waits for it. The piece stays in memory
    for as long as that call is held.
    """

    __slots__ = ("fetch", "read_ahead")

    def __init__(
        self, spec: Spec, fetch: Callable[[Piece], Buffer], read_ahead: Callable[[Piece], Callable[[], object]]
    ) -> None:
        super().__init__(spec)
        self.fetch = fetch
        self.read_ahead = read_ahead

    def operand(self) -> Buffer:
        return self
