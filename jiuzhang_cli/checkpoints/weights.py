"""The weights of one domain: those in a checkpoint, checked strictly against the plans, or random ones."""

import math
import zlib
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

import numpy as np

from jiuzhang_cli.checkpoints.formats.stored import CASTS, StoredTensor, Tensors
from jiuzhang_cli.engine.buffers import WHOLE, Buffer, Piece
from jiuzhang_cli.engine.plan import FLOAT8, FLOATS, Plan, Spec
from jiuzhang_cli.engine.weights import Weights
from jiuzhang_cli.errors import ModelError
from jiuzhang_cli.machines.packing import matrix_size

MOST_LISTED = 3


def manifest(plans: Iterable[Plan]) -> dict[str, Spec]:
    """List every weight that the plans read, with its spec."""
    return {pond.name: pond.spec for plan in plans for pond in plan.having("weight")}


def listed(names: Sequence[str]) -> str:
    """Join the first few names, for a message."""
    shown = "; ".join(names[:MOST_LISTED])
    if len(names) <= MOST_LISTED:
        return shown
    return f"{shown}; and {len(names) - MOST_LISTED} more"


def refuse_unusable(tensors: Iterable[StoredTensor]) -> None:
    for tensor in tensors:
        if tensor.refusal:
            raise ModelError(tensor.refusal)


class StoredWeights:
    """Weights that are read from files. `origin` names those in messages."""

    def __init__(self, domain: str, origin: str, tensors: Tensors) -> None:
        self.domain = domain
        self.origin = origin
        self.tensors = tensors

    def spec(self, name: str) -> Spec:
        spec = self.tensors[name].spec
        if spec.dtype not in (*FLOATS, FLOAT8) and not spec.is_packed:
            supported = ", ".join([*FLOATS, *CASTS])
            raise ModelError(f"{self.origin}: {name} is {spec.dtype}. Supported: {supported}.")
        return spec

    def buffer(self, name: str, piece: Piece = WHOLE) -> Buffer:
        return self.tensors[name].piece(piece).buffer()

    def read_ahead(self, name: str, piece: Piece = WHOLE) -> Buffer:
        return self.tensors[name].piece(piece).read_ahead()

    def check(self, wanted: dict[str, Spec], unread: Sequence[str]) -> None:
        """Refuse unless the files hold the wanted tensors, and no others but those that match a pattern in `unread`."""
        refuse_unusable(self.tensors[name] for name in wanted if name in self.tensors)
        self._refuse("missing", [name for name in wanted if name not in self.tensors])

        extra = [name for name in self.tensors if name not in wanted]
        self._refuse("unknown", [name for name in extra if not any(fnmatchcase(name, pattern) for pattern in unread)])

        misshapen = []
        for name, spec in wanted.items():
            stored = self.spec(name)
            shape = matrix_size(stored) if stored.is_packed else stored.shape
            if shape != spec.shape:
                misshapen.append(f"{name} is {list(shape)}, not {list(spec.shape)}")
        self._refuse("misshapen", misshapen)

    def _refuse(self, problem: str, names: list[str]) -> None:
        if names:
            raise ModelError(
                f"{self.origin}: the weights do not match the config. These are {problem}: {listed(names)}."
            )


def cast_sources(weights: Weights) -> dict[str, Spec]:
    """Give the stored bytes of each weight that is cast as it is read. A budget must allow for those too."""
    if not isinstance(weights, StoredWeights):
        return {}
    sizes = {name: tensor.cast_from_bytes for name, tensor in weights.tensors.items()}
    return {name: Spec((nbytes,), "uint8") for name, nbytes in sizes.items() if nbytes}


def _random_mxfp4(name: str, spec: Spec, piece: Piece) -> Buffer:
    """Draw blocks of random codes, whose mean size is about 3, each after a scale that is a power of two."""
    blocks = np.random.default_rng(zlib.crc32(name.encode())).integers(0, 256, spec.shape, np.uint8)
    blocks[..., 0] = 127 - round(math.log2(3 * math.sqrt(matrix_size(spec)[1])))
    return Buffer(piece.spec(spec), blocks.reshape(piece.total, -1)[piece.number].copy())


class RandomWeights:
    """Weights that depend only on their names, scaled so that activations stay near one."""

    def __init__(self, domain: str, specs: dict[str, Spec]) -> None:
        self.domain = domain
        self.specs = specs

    def spec(self, name: str) -> Spec:
        return self.specs[name]

    def buffer(self, name: str, piece: Piece = WHOLE) -> Buffer:
        spec = self.specs[name]
        if spec.format == "MXFP4":
            return _random_mxfp4(name, spec, piece)
        import torch

        fan_in = spec.level // spec.shape[0]
        is_vector = fan_in == 1
        centre = 1.0 if is_vector and not name.endswith("bias") else 0.0
        spread = 0.1 if is_vector else (3 / fan_in) ** 0.5
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        dtype = getattr(torch, spec.dtype)
        values = torch.empty(spec.shape, dtype=torch.float16 if spec.dtype == FLOAT8 else dtype)
        values = values.uniform_(centre - spread, centre + spread, generator=generator).to(dtype)
        return Buffer.of(values if piece == WHOLE else values.chunk(piece.total)[piece.number].clone())

    def read_ahead(self, name: str, piece: Piece = WHOLE) -> None:
        """Do nothing, as there is no file to read."""
