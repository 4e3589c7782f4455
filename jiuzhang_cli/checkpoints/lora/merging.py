"""A picture model's LoRAs, checked against its plans and merged into its weights in float32 as those are loaded."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from jiuzhang_cli.checkpoints.changes import WatchedFile
from jiuzhang_cli.checkpoints.formats.stored import StoredTensor, TensorFile
from jiuzhang_cli.checkpoints.formats.tensor_files import open_tensors
from jiuzhang_cli.checkpoints.lora.keys import KeyReader, Role, flat_name
from jiuzhang_cli.checkpoints.lora.option import Lora
from jiuzhang_cli.checkpoints.lora.settings import LoraSettings
from jiuzhang_cli.checkpoints.weights import StoredWeights, listed
from jiuzhang_cli.engine.buffers import WHOLE, Buffer, Piece
from jiuzhang_cli.engine.plan import DTYPE_BYTES, FLOATS, Plan, Pond, Spec
from jiuzhang_cli.engine.weights import Weights
from jiuzhang_cli.errors import ModelError
from jiuzhang_cli.machines.packing import matrix_size, widened

if TYPE_CHECKING:
    from torch import Tensor


class LowRank(NamedTuple):
    """What one LoRA adds to one weight: `up` times `down`, scaled."""

    down: StoredTensor
    up: StoredTensor
    alpha: StoredTensor | None  # kohya's files store it with each layer
    strength: float
    file: WatchedFile

    def scale(self) -> float:
        if self.alpha is None:
            return self.strength
        rank = self.down.spec.shape[0]
        return self.strength * (float(self.alpha.buffer().torch().item()) / rank)

    def add_to(self, weight: "Tensor") -> None:
        up = self.up.buffer().torch().flatten(1).float()
        down = self.down.buffer().torch().flatten(1).float()
        weight.view(len(weight), -1).addmm_(up, down, alpha=self.scale())


class Difference(NamedTuple):
    """An update that is stored whole. A LoRA that was extracted from a tuned model has one for each norm."""

    values: StoredTensor
    strength: float
    file: WatchedFile

    def add_to(self, weight: "Tensor") -> None:
        weight.add_(self.values.buffer().torch(), alpha=self.strength)


Update = LowRank | Difference


class Loras:
    """A request's LoRA files, each with its strength.

    They are checked at once, so that a wrong one is refused before any download.
    """

    def __init__(self, files: Sequence[Lora], plans: Sequence[Plan], read_keys: KeyReader) -> None:
        self.files = list(files)
        self._read_keys = read_keys
        self._updates: dict[str | None, dict[str, list[Update]]] = defaultdict(lambda: defaultdict(list))
        self._merged: dict[Weights, Weights] = {}
        for path, strength in files:
            self._add(open_tensors(path), strength, plans)

    def merged(self, weights: Weights) -> Weights:
        """Wrap weights with their updates. Stored ones get the same wrapper each time, so they are merged only once."""
        if weights.domain not in self._updates:
            return weights
        merged = MergedWeights(weights, self._updates[weights.domain])
        return self._merged.setdefault(weights, merged) if isinstance(weights, StoredWeights) else merged

    def _add(self, lora: TensorFile, strength: float, plans: Sequence[Plan]) -> None:
        path = lora.file.path
        by_weight = _tensors_by_weight(lora, plans, self._read_keys)
        domains = {pond.domain for pond in by_weight}
        settings = {domain: LoraSettings(path, lora.metadata, str(domain)) for domain in domains}
        for pond, tensors in by_weight.items():
            updates = self._updates[pond.domain][pond.name]
            if difference := tensors.pop("diff", None):
                _check_difference(path, pond, difference.spec)
                updates.append(Difference(difference, strength, lora.file))
            if not tensors:
                continue
            rank = checked_rank(path, pond, tensors)
            if "alpha" in tensors and settings[pond.domain].config.values:
                raise ModelError(f"{path} gives alpha twice for {pond.name}: as a tensor, and in its settings.")
            scale = settings[pond.domain].scale(pond.name.removesuffix(".weight"), rank)
            updates.append(LowRank(tensors["down"], tensors["up"], tensors.get("alpha"), strength * scale, lora.file))


class LoraCache:
    """The last request's LoRAs, kept so that the next need not merge them again."""

    def __init__(self, read_keys: KeyReader) -> None:
        self._read_keys = read_keys
        self._loras = Loras([], [], self._read_keys)
        self._versions: dict[Path, tuple[int, ...]] = {}

    def adapter(self, files: Sequence[Lora], plans: Sequence[Plan]) -> Callable[[Weights], Weights]:
        """Return the function that merges these files into the weights of these plans.

        A file that has changed since the last request is refused once, and read anew after that. So no request gets
        the old weights, and no batch mixes old and new unnoticed.
        """
        versions = {path: _version(path) for path, _ in files}
        changed = [path for path, version in versions.items() if self._versions.get(path, version) != version]
        if changed:
            self._loras = Loras([], [], self._read_keys)
            self._versions = {}
            raise ModelError(f"{changed[0]} has changed since its weights were merged. Run again to use the new ones.")
        if self._loras.files != list(files):
            self._loras = Loras(files, plans, self._read_keys)
            self._versions = versions
        return self._loras.merged


def _version(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _tensors_by_weight(
    lora: TensorFile, plans: Sequence[Plan], read_keys: KeyReader
) -> dict[Pond, dict[Role, StoredTensor]]:
    """Group the file's tensors by the weight that they update."""
    path = lora.file.path
    weights = {pond for plan in plans for pond in plan.having("weight")}
    by_layer = {(pond.domain, flat_name(pond.name.removesuffix(".weight"))): pond for pond in weights}
    by_weight: dict[Pond, dict[Role, StoredTensor]] = defaultdict(dict)
    unmatched = []
    for name, tensor in lora.tensors.items():
        parts = read_keys(name, tensor)
        if not parts or any((key.domain, key.layer) not in by_layer for key in parts):
            unmatched.append(name)
            continue
        for key, part in parts.items():
            pond = by_layer[key.domain, key.layer]
            if key.role in by_weight[pond]:
                raise ModelError(f"{path} updates {pond.name} twice, the second time as {name}.")
            by_weight[pond][key.role] = part.in_working_type()
    if unmatched:
        raise ModelError(f"{path} is not a LoRA for this model. These keys match nothing: {listed(unmatched)}.")
    if not by_weight:
        raise ModelError(f"{path} is not a LoRA: it holds no tensors.")
    return by_weight


def _check_difference(path: Path, pond: Pond, stored: Spec) -> None:
    if stored.dtype not in FLOATS or stored.shape != pond.spec.shape:
        raise ModelError(f"{path} was made for another model: its diff does not fit {pond.name} {list(pond.shape)}.")


def checked_rank(path: Path, pond: Pond, tensors: dict[Role, StoredTensor]) -> int:
    """Give the rank of an update, once its tensors are seen to fit the weight."""
    specs = {role: tensor.spec for role, tensor in tensors.items()}
    has_matrices = all(role in specs and len(specs[role].shape) > 1 for role in ("down", "up"))
    if not has_matrices or ("alpha" in specs and specs["alpha"].level != 1):
        raise ModelError(f"{path} has an incomplete or misshapen update for {pond.name}.")
    for role, spec in specs.items():
        if spec.dtype not in (DTYPE_BYTES if role == "alpha" else FLOATS):
            raise ModelError(f"{path}: the update for {pond.name} is {spec.dtype}, which is not supported.")

    up = matrix_shape(specs["up"])
    down = matrix_shape(specs["down"])
    rank = down[0]
    if rank == 0 or up[1] != rank or (up[0], down[1]) != matrix_shape(pond.spec):
        raise ModelError(
            f"{path} was made for another model: {list(up)} x {list(down)} does not fit {pond.name} {list(pond.shape)}."
        )
    return rank


def matrix_shape(spec: Spec) -> tuple[int, int]:
    """Return a weight's shape as a matrix. A convolution has one row for each output channel."""
    return spec.shape[0], prod(spec.shape[1:])


class MergedWeights:
    """Other weights, with updates added to some of them."""

    def __init__(self, base: Weights, updates: dict[str, list[Update]]) -> None:
        self.base = base
        self.domain = base.domain
        self.updates = updates

    def spec(self, name: str) -> Spec:
        spec = self.base.spec(name)
        if name not in self.updates:
            return spec
        return Spec(matrix_size(spec) if spec.is_packed else spec.shape, "float32")

    def buffer(self, name: str, piece: Piece = WHOLE) -> Buffer:
        if name not in self.updates:
            return self.base.buffer(name, piece)
        import torch

        base = self.base.buffer(name)
        merged = widened(base) if base.spec.is_packed else base.torch().to(torch.float32, copy=True)
        for update in self.updates[name]:
            update.file.check_unchanged()  # reading a file that has been cut short would kill the process
            update.add_to(merged)
            update.file.check_unchanged()
        return piece.of(Buffer.of(merged))

    def read_ahead(self, name: str, piece: Piece = WHOLE) -> object:
        return self.base.read_ahead(name, piece)
