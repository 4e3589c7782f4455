"""Opening each part's weight files once."""

from collections.abc import Collection, Sequence

from jiuzhang_cli.checkpoints.changes import WatchedFile
from jiuzhang_cli.checkpoints.formats.stored import StoredTensor, TensorFile, Tensors
from jiuzhang_cli.checkpoints.parts import Part
from jiuzhang_cli.checkpoints.sources.source import Source
from jiuzhang_cli.checkpoints.weight_files import check_no_adapter, weight_files
from jiuzhang_cli.checkpoints.weights import RandomWeights, StoredWeights, listed, manifest
from jiuzhang_cli.engine.machine import selectable
from jiuzhang_cli.engine.plan import Plan, Spec
from jiuzhang_cli.engine.weights import Weights
from jiuzhang_cli.errors import ModelError

VARIANT_DTYPES = {"fp16": "float16", "bf16": "bfloat16"}

# A model, and the stem of one of its parts.
Key = tuple[Source, str]
# The same, and a domain. Several domains may lie in one set of files.
DomainKey = tuple[Source, str, str]


class WeightStore:
    """A model's opened weight files.

    Later requests get the same `Weights` objects, by which the weight cache knows what it already holds.
    """

    def __init__(self) -> None:
        self._files: dict[Key, list[TensorFile]] = {}
        self._watched: list[WatchedFile] = []
        self._stored: dict[DomainKey, StoredWeights] = {}
        self._random: dict[DomainKey, RandomWeights] = {}

    def fetch(self, source: Source, stems: Sequence[str]) -> None:
        """Download and open these parts' files. They are fetched together, so that one note states the whole size."""
        wanted = {}
        for stem in stems:
            if (source, stem) in self._files:
                continue
            if embedded := source.embedded_part(stem):
                self._files[source, stem] = [embedded]
            else:
                check_no_adapter(source, stem)
                wanted[stem] = weight_files(source, stem)
        source.fetch([file for files in wanted.values() for file in files])
        for stem, files in wanted.items():
            self._files[source, stem] = [source.open(file) for file in files]

    def stored_names(self, source: Source, stem: str) -> Collection[str]:
        """List a part's tensors, as its files spell them."""
        self.fetch(source, [stem])
        return self._tensors(source, stem).keys()

    def opened(self, source: Source, parts: Sequence[Part]) -> list[Weights]:
        """Open each part's real weights. All are checked against their plans before any is read."""
        # A replacement is checked first, so that a wrong one is refused before any download.
        for part in parts:
            if part.source:
                self.fetch(part.source, [part.stem])
                self._checked(part.source, part)
        self.fetch(source, [part.stem for part in parts if not part.source])
        return [self._checked(part.source or source, part) for part in parts]

    def invented(self, source: Source, parts: Sequence[Part]) -> list[Weights]:
        """Make random weights for each part. A config states the default files' type, so a variant overrides it."""
        variant_dtype = VARIANT_DTYPES.get(source.variant or "")
        stated = source.stated_specs()
        for part in parts:
            weights = self._random.setdefault((source, part.stem, part.domain), RandomWeights(part.domain, {}))
            for name, spec in manifest(part.plans).items():
                usual = Spec(spec.shape, variant_dtype) if variant_dtype else stated.get(name, spec)
                weights.specs[name] = part.stated_spec(name, usual)
                if part.is_transposed(name):  # which is a plain tensor, and is stated as it is stored
                    weights.specs[name] = weights.specs[name]._replace(shape=spec.shape)
        return [self._random[source, part.stem, part.domain] for part in parts]

    def check_unchanged(self) -> None:
        """Raise ModelError if an opened file has been written to, since results would then match no model."""
        for files in list(self._files.values()):
            for opened in files:
                opened.file.check_unchanged()
        for file in self._watched:
            file.check_unchanged()

    def watch(self, file: WatchedFile) -> None:
        """Have `check_unchanged` cover a file that holds some of a part's `added` weights."""
        self._watched.append(file)

    def _checked(self, source: Source, part: Part) -> StoredWeights:
        key = (source, part.stem, part.domain)
        if key not in self._stored:
            self._stored[key] = self._as_planned(source, part)
        for plan in part.plans:  # a later request may bring a plan with experts of its own, as a head has
            self._stored[key].tensors |= _tall_stacks(self._stored[key].tensors, plan)
        self._stored[key].check(manifest(part.plans), part.unread)
        return self._stored[key]

    def _tensors(self, source: Source, stem: str) -> Tensors:
        tensors: Tensors = {}
        for shard in self._files[source, stem]:
            if repeated := [name for name in shard.tensors if name in tensors]:
                raise ModelError(f"{source.name}: these tensors are in two shards: {listed(repeated)}.")
            tensors |= shard.tensors
        return tensors

    def _as_planned(self, source: Source, part: Part) -> StoredWeights:
        """Give the part's tensors, named and laid out as its plans read them."""
        folder = part.stem.rpartition("/")[0]
        origin = f"{source.name}/{folder}" if folder and not part.source else source.name
        planned = manifest(part.plans)
        tensors: Tensors = {}
        for stored_name, stored in self._tensors(source, part.stem).items():
            name = part.rename(stored_name)
            if name in tensors:
                raise ModelError(f"{origin}: {name} is stored twice, the second time as {stored_name}.")
            tensor = _as_planned_in(stored, planned.get(name))
            if len(tensor.spec.shape) >= 2 and part.is_transposed(name):
                tensor = tensor.transposed()
            tensors[name] = tensor
        tensors = (part.arrange(tensors) if part.arrange else tensors) | part.added
        return StoredWeights(part.domain, origin, tensors)


def _as_planned_in(stored: StoredTensor, planned: Spec | None) -> StoredTensor:
    """Give a tensor in a type that its plan can read. A lone number may be stored with any count of axes."""
    tensor = stored if planned and planned.dtype == stored.spec.dtype else stored.in_working_type()
    is_lone_number = planned and planned.shape == (1,) and tensor.spec.level == 1 and not tensor.spec.is_packed
    return tensor.reshaped((1,)) if is_lone_number else tensor


def _tall_stacks(tensors: Tensors, plan: Plan) -> Tensors:
    """Reshape each stack of experts into the one tall matrix that a plan reads.

    Some published files have each expert as [in, out]. Only shapes show that, and a square one cannot.
    """
    stored = {name: tensors[name] for name in selectable(plan) if name in tensors}
    stacks = {name: stack for name, stack in stored.items() if len(stack.spec.shape) == 3 and not stack.spec.is_packed}
    are_transposed = any(stack.spec.shape[2] != plan.specs[name].shape[1] for name, stack in stacks.items())
    tall = {}
    for name, stack in stacks.items():
        upright = stack.each_transposed() if are_transposed else stack
        experts, rows, columns = upright.spec.shape
        tall[name] = upright.reshaped((experts * rows, columns))
    return tall
