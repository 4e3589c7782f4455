"""LoRAs for a text model, as steps of its plans: `layer(x) + up(down(x))`.

They are not merged into the weights, as a picture model's are. So the model's own matrices stay mapped and in their
stored type, and a small update is not lost in their rounding.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from glob import escape

from jiuzhang_cli.checkpoints.formats.stored import StoredTensor, Tensors
from jiuzhang_cli.checkpoints.lora.merging import checked_rank, matrix_shape
from jiuzhang_cli.checkpoints.lora.option import Lora
from jiuzhang_cli.checkpoints.lora.text import TextLora, bare_name, experts_refusal, read_text_lora, scaled
from jiuzhang_cli.checkpoints.parts import Part
from jiuzhang_cli.checkpoints.store import WeightStore
from jiuzhang_cli.checkpoints.weights import listed, manifest
from jiuzhang_cli.engine.plan import FLOATS, Plan, Pond, Spec, Step
from jiuzhang_cli.errors import ModelError, UsageError
from jiuzhang_cli.models.config import Config
from jiuzhang_cli.models.storage import HEAD
from jiuzhang_cli.models.text import Sizes, TextArchitecture

# It ends the name of a tensor that takes the place of one of the model's.
SAVED = "_saved"


class TextLoras:
    """All of a text model's LoRAs.

    Making one opens the files and checks them against the model, so a wrong one is refused before a download.
    """

    def __init__(
        self, files: Sequence[Lora], config: Config, architecture: TextArchitecture, store: WeightStore
    ) -> None:
        plan = architecture.plan(Sizes(1, 1))
        tables = {HEAD, *_looked_up(plan)}
        self._adapters = [
            Adapter(read_text_lora(path, config), weight, number, tables) for number, (path, weight) in enumerate(files)
        ]
        self._refuse_clashes()
        unread = architecture.for_tensors(()).storage.unread
        for adapter in self._adapters:
            adapter.applied(plan, {})
            # A tower's layers have no part in an answer to text, so they are checked only when a picture comes.
            unmatched = adapter.unmatched([plan])
            adapter.refuse([name for name in unmatched if not _matches(f"model.{name}", unread)])
        for adapter in self._adapters:
            store.watch(adapter.lora.file)

    def applied(self, parts: Sequence[Part]) -> list[Part]:
        """Give the parts with every LoRA's steps and tensors added. The last is the decoder."""
        for tower in parts[:-1]:
            networks = {_network(bare_name(name)) for name in manifest(tower.plans)}
            for adapter in self._adapters:
                adapter.refuse([name for name in adapter.unmatched(tower.plans) if _network(name) in networks])
        return [self._applied(part) for part in parts]

    def checksum(self) -> bytes:
        """Sum all that the LoRAs add to a result: their files as they were opened, and their scales."""
        from xxhash import xxh3_128

        checksum = xxh3_128()
        for adapter in self._adapters:
            checksum.update(repr((adapter.weight, adapter.lora.scales)).encode())
            for chunk in adapter.lora.file.chunks():
                checksum.update(chunk)
        return checksum.digest()

    def _applied(self, part: Part) -> Part:
        plans = part.plans
        added: Tensors = {}
        for adapter in self._adapters:
            plans = [adapter.applied(plan, added) for plan in plans]
        replaced = map(escape, {*manifest(part.plans), *added} - manifest(plans).keys())
        return replace(part, plans=plans, unread=[*part.unread, *replaced], added=added, unadapted=part.plans)

    def _refuse_clashes(self) -> None:
        replaced: set[str] = set()
        for adapter in self._adapters:
            names = adapter.lora.replacements
            if names and adapter.weight != 1:
                raise UsageError(f"{adapter.path} replaces {next(iter(names))} whole, so `lora` takes no weight.")
            if clashes := sorted(replaced & names.keys()):
                raise UsageError(f"Two LoRAs replace {clashes[0]} whole. Drop one.")
            replaced |= names.keys()


class Adapter:
    """One LoRA, as a pass over plans. Its `number` keeps its ponds' names apart from those of the others.

    `tables` are the model's embeddings and its head, which are the only matrices that it may replace.
    """

    def __init__(self, lora: TextLora, weight: float, number: int, tables: Collection[str]) -> None:
        self.tables = tables
        self.lora = lora
        self.path = lora.file.path
        self.weight = weight
        self.prefix = f"lora_{number + 1}" if number else "lora"

    def unmatched(self, plans: Sequence[Plan]) -> list[str]:
        """List the weights that it changes and that these plans do not read, or not in a way that it can change."""
        read: set[str] = set()
        multiplied: set[str] = set()
        for plan in plans:
            for step, names in _weights_by_step(plan):
                read.update(names.values())
                if step.machine in ("linear", "embedding"):
                    multiplied.add(names.get(1, ""))
        whole = [name for name in self.lora.replacements | self.lora.copies if name not in read]
        return [f"{layer}.weight" for layer in self.lora.pairs if f"{layer}.weight" not in multiplied] + whole

    def refuse(self, unmatched: Sequence[str]) -> None:
        for name in unmatched:
            if ".experts." in name:
                raise experts_refusal(self.path, name)
        if unmatched:
            raise ModelError(f"{self.path} is not a LoRA for this model. These match nothing: {listed(unmatched)}.")

    def applied(self, plan: Plan, tensors: Tensors) -> Plan:
        """Give the plan with this LoRA, and put the weights that it now reads in `tensors`."""
        ponds = dict(plan.pond)

        def weight(name: str, tensor: StoredTensor) -> str:
            tensors[name] = tensor
            ponds[name] = Pond(name, "weight", tensor.spec, plan.domain)
            return name

        def scratch(name: str, spec: Spec) -> str:
            ponds[name] = Pond(name, "scratch", spec)
            return name

        steps = []
        for step, names in _weights_by_step(plan):
            reads = list(step.reads)
            for index, name in names.items():
                if whole := self._whole(name, plan.pond[reads[index]]):
                    reads[index] = weight(f"{name}.{self.prefix}{SAVED}", whole)
            step = step._replace(reads=tuple(reads))
            layer = names.get(1, "").removesuffix(".weight")
            if layer not in self.lora.pairs or step.machine not in ("linear", "embedding"):
                steps.append(step)
                continue

            down, up = self._matrices(layer, ponds[reads[1]], step)
            out = plan.specs[step.write]
            stem = f"{step.write}.{self.prefix}"
            base = scratch(f"{stem}_base", out)
            narrow = scratch(f"{stem}_A", Spec((*out.shape[:-1], up.spec.shape[1])))
            update = scratch(f"{stem}_B", out)
            # The sum takes the layer's own pond, so traces and edits find the adapted value under the usual name.
            steps += [
                step._replace(write=base),
                Step(step.action, step.machine, (reads[0], weight(f"{layer}.{self.prefix}_A.weight", down)), narrow),
                Step("compute", "linear", (narrow, weight(f"{layer}.{self.prefix}_B.weight", up)), update),
                Step("compute", "add", (base, update), step.write),
            ]
        return plan.with_steps(steps, ponds.values())

    def _matrices(self, layer: str, pond: Pond, step: Step) -> tuple[StoredTensor, StoredTensor]:
        """Check a layer's update. Give its `down` as the step's machine takes it, and its `up` with the scale."""
        pair = self.lora.pairs[layer]
        is_lookup = step.machine == "embedding"
        checked_rank(self.path, pond._replace(spec=Spec(pond.shape[::-1])) if is_lookup else pond, pair)
        if any(len(tensor.spec.shape) > 2 for tensor in pair.values()):  # a convolution that is planned as a product
            pair = {role: tensor.reshaped(matrix_shape(tensor.spec)) for role, tensor in pair.items()}
        down = pair["down"].transposed() if is_lookup else pair["down"]
        return down, scaled(pair["up"], self.weight * self.lora.scales[layer])

    def _whole(self, name: str, pond: Pond) -> StoredTensor | None:
        """Find the tensor that takes a weight's place. A copy of a table that is tied to the head serves as both."""
        copies = {} if pond.name.endswith(SAVED) else self.lora.copies  # a copy never undoes an earlier LoRA
        tensor = self.lora.replacements.get(name) or copies.get(name) or copies.get(bare_name(pond.name))
        if tensor is None:
            return None
        is_table = name in self.tables
        if not is_table and len(pond.shape) > 1:
            raise ModelError(f"{self.path} replaces the matrix {name} whole, which is not supported. Merge it instead.")
        if tensor.spec.shape != pond.shape or tensor.spec.dtype not in FLOATS:
            sizes = f"{name} is {list(tensor.spec.shape)}, not {list(pond.shape)}"
            adds_tokens = is_table and tensor.spec.shape[1:] == pond.shape[1:] and tensor.spec.dtype in FLOATS
            cause = "changes the vocabulary, so it must be merged" if adds_tokens else "was made for another model"
            raise ModelError(f"{self.path} {cause}: {sizes}.")
        return tensor


def _weights_by_step(plan: Plan) -> Iterator[tuple[Step, dict[int, str]]]:
    """Yield each step with its weights' bare names, by their place among its reads.

    A head goes by its own name even where it is tied to the embedding, since PEFT adapts the two apart.
    """
    tables = _looked_up(plan)
    for step in plan.steps:
        weights = {index: name for index, name in enumerate(step.reads) if plan.pond[name].role == "weight"}
        names = {index: bare_name(_original(name)) for index, name in weights.items()}
        if step.machine != "embedding" and names.get(1) in tables:
            names[1] = HEAD
        yield step, names


def _looked_up(plan: Plan) -> set[str]:
    return {bare_name(_original(step.reads[1])) for step in plan.steps if step.machine == "embedding"}


def _original(name: str) -> str:
    """Give the name of the weight that an earlier LoRA's tensor stands in for."""
    return name.rpartition(".")[0] if name.endswith(SAVED) else name


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _network(name: str) -> str:
    return name.partition(".")[0]
