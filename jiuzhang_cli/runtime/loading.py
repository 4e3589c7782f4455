"""Opening a request's weights, once it is known that the request fits the memory budget."""

import sys
from collections.abc import Callable, Sequence

from jiuzhang_cli.backends.cpu.packer import PACKING_BYTES
from jiuzhang_cli.backends.passes.bands import BandingBackend
from jiuzhang_cli.checkpoints.parts import Part
from jiuzhang_cli.checkpoints.sources.source import Source
from jiuzhang_cli.checkpoints.store import WeightStore
from jiuzhang_cli.checkpoints.weight_files import is_at_hand, is_pickled
from jiuzhang_cli.checkpoints.weights import cast_sources, manifest
from jiuzhang_cli.engine.device import Device
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.engine.scheduler import Scheduler
from jiuzhang_cli.engine.weights import Weights, as_stored
from jiuzhang_cli.errors import Note, Shortfall, UsageError
from jiuzhang_cli.runtime.budget import Headroom, PartPlans, Placement, choose_placement, headroom_beside
from jiuzhang_cli.runtime.options import Options
from jiuzhang_cli.runtime.weight_forms import WeightForms
from jiuzhang_cli.units import format_bytes

SLOWER_WAYS = {"staged": "one stage is loaded at a time", "streamed": "weights are streamed, which is slower"}
# The resident memory that importing Torch takes, for a run that will import it after its budget is made.
TORCH_BYTES = 200_000_000
NO_LIMIT = 1 << 62

# Changes a part's weights as they are read, as a LoRA does.
Adapter = Callable[[Weights], Weights]


def unchanged(weights: Weights) -> Weights:
    return weights


class Budget:
    """The memory of one device that some models share. Each claims what its last request needed."""

    def __init__(self, options: Options, device: Device, dry: bool, processes: int) -> None:
        self.starting_bytes = device.used_bytes()
        self.started_with_torch = "torch" in sys.modules
        self.claims: list[int] = []  # by model
        self.equals: list[int] = []  # the models that are owed a share, which a draft model is not
        self.total = options.max_memory or NO_LIMIT
        self._device = device
        self._sharers = processes if device.is_host else 1  # each process has a GPU to itself
        if not dry or device.limits_dry_runs:  # otherwise it may be sizing for another machine
            self.limit_to_what_is_free()

    def limit_to_what_is_free(self) -> None:
        self.total = min(self.total, self.starting_bytes + self._device.free_bytes() // self._sharers)

    def join(self, is_owed_a_share: bool) -> int:
        """Give a number to one more model."""
        model = len(self.claims)
        self.claims.append(0)
        if is_owed_a_share:
            self.equals.append(model)
        return model

    def claimed_by_others(self, model: int) -> int:
        return sum(self.claims) - self.claims[model]

    def owed_to_others(self, model: int) -> int:
        """Count an equal share for each other model that has claimed nothing yet."""
        waiting = sum(not self.claims[other] for other in self.equals if other != model)
        return waiting * (self.total - self.starting_bytes) // len(self.equals)


class WeightLoader:
    """Decides how one model's weights are held in memory for a request, and opens them."""

    def __init__(
        self,
        options: Options,
        backend: BandingBackend,
        scheduler: Scheduler,
        arithmetic: dict[str, str],
        note: Note,
        budget: Budget,
        is_owed_a_share: bool = True,
    ) -> None:
        self.options = options
        self.device = scheduler.device
        self.backend = backend
        self.scheduler = scheduler
        self.arithmetic = arithmetic
        self.note = note
        self.budget = budget
        self.model = budget.join(is_owed_a_share)
        self.cache = scheduler.weight_caches[self.model]
        self.on_cpu = self.device.is_host
        self.store = WeightStore()
        self.forms = WeightForms(options, self.device, note)
        self.rewrite: Callable[[Plan], Plan] = lambda plan: plan  # what its session does to a plan before loading it
        # What was in use just before the first weights were opened. A trace measures its rise from here.
        self.resting_bytes = 0
        # A dry run does not raise this, so that its trace can show the cause.
        self.shortfall: Shortfall | None = None

    @property
    def is_draft(self) -> bool:
        """Say whether this is a draft model, whose room is the main model's and whose `quant` is not the user's."""
        return self.model not in self.budget.equals

    def room(self, source: Source, parts: Sequence[Part]) -> int:
        """Count the bytes that the budget leaves for these parts' plans and weights."""
        overhead = self.budget.starting_bytes + self.device.reserve_bytes + self.budget.claimed_by_others(self.model)
        if self.options.max_memory:
            overhead += self.budget.owed_to_others(self.model)
        if self.options.quant != "none":
            overhead += PACKING_BYTES
        if self.on_cpu and not self.budget.started_with_torch and self._needs_torch(source, parts):
            overhead += TORCH_BYTES
        return self.budget.total - overhead

    def fit(self, source: Source, parts: Sequence[Part]) -> Placement | None:
        """Find the fastest way to hold these parts, going by their configs, or give None if no way fits."""
        room = self.room(source, parts)
        placement = choose_placement(self._estimated(source, parts, unchanged), self.backend.backend, room)
        return placement if placement.nbytes <= room else None

    def headroom(self, source: Source, part: Part) -> Headroom:
        """Measure what the budget leaves beside a part, going by its config."""
        room = self.room(source, [part])
        return headroom_beside(self._estimated(source, [part], unchanged)[0], self.backend.backend, room)

    def check(self, source: Source, parts: Sequence[Part], advice: str) -> None:
        """Refuse parts that cannot fit, going by their configs, so that nothing is downloaded in vain."""
        self._placed(source, parts, self._estimated(source, parts, unchanged), advice)

    def load(self, source: Source, parts: Sequence[Part], advice: str, adapt: Adapter = unchanged) -> list[Weights]:
        """Open each part's weights, and set the scheduler to hold them in the fastest way that fits.

        Memory is checked on the configs' word before any download, and again on what the files really hold. `advice`
        ends the refusal if they do not fit. A dry run downloads nothing.
        """
        is_local = all(is_at_hand(part.source or source, part.stem) for part in parts)
        is_invented = self.options.random_weights or (self.scheduler.dry and not is_local)
        if not (is_local or is_invented):
            self._placed(source, parts, self._estimated(source, parts, adapt), advice)
        self.resting_bytes = self.resting_bytes or self.device.used_bytes()
        stored = self.store.invented(source, parts) if is_invented else self.store.opened(source, parts)
        self._arrange(parts, self._placed(source, parts, self._sized(source, parts, stored, adapt), advice))
        return [self.forms.packed(adapt(weights), part) for weights, part in zip(stored, parts, strict=True)]

    def _needs_torch(self, source: Source, parts: Sequence[Part]) -> bool:
        options = self.options
        if options.backend == "reference" or options.is_16_bit or options.random_weights:
            return True
        return any(not part.traits.by_token or is_pickled(part.source or source, part.stem) for part in parts)

    def _placed(self, source: Source, parts: Sequence[Part], sized: Sequence[PartPlans], advice: str) -> Placement:
        """Choose the fastest way to hold the parts. If none fits, raise, or in a dry run keep the `shortfall`."""
        room = self.room(source, parts)
        placement = choose_placement(sized, self.backend.backend, room, is_exact=self.is_draft)
        owed = 0 if self.options.max_memory else self.budget.owed_to_others(self.model)
        if owed and placement.residency.way == "streamed":  # which would fill all the room with weights
            placement = choose_placement(sized, self.backend.backend, room - owed)
        self.shortfall = None
        if placement.nbytes > room:
            self.shortfall = self._shortfall(self.budget.total - room + placement.nbytes, sized, advice)
            if not self.scheduler.dry:
                raise self.shortfall
        return placement

    def _shortfall(self, needed: int, sized: Sequence[PartPlans], advice: str) -> Shortfall:
        if self.budget.total == self.options.max_memory:
            limit = "`max_memory` allows"
        else:
            limit = "there is only" if self.on_cpu else "the GPU has only"
        if not all(part.can_release for part in sized):
            advice += " Weights in .safetensors files could be streamed, and these pickled ones cannot."
        if self.options.quant != "none" and self.on_cpu and not self.is_draft:
            advice += " Streaming needs less without `quant`."
        budget = format_bytes(self.budget.total)
        return Shortfall(f"This run needs at least {format_bytes(needed)} of memory, and {limit} {budget}. {advice}")

    def _arrange(self, parts: Sequence[Part], placement: Placement) -> None:
        """Set the scheduler and the backend to follow the placement, with a note if that is a slower way."""
        way = placement.residency.way
        if way in SLOWER_WAYS and way != self.cache.residency.way and not self.shortfall:
            self.note(f"To stay within {format_bytes(self.budget.total)} of memory, {SLOWER_WAYS[way]}.")
        self.budget.claims[self.model] = placement.nbytes
        self.cache.arrange(placement.residency, [plan for part in parts for plan in part.plans])
        self.backend.largest_ponds = placement.largest_ponds

    def _estimated(self, source: Source, parts: Sequence[Part], adapt: Adapter) -> list[PartPlans]:
        """Describe the parts for the budget, going by their configs and with no weight file opened."""
        return self._sized(source, parts, WeightStore().invented(source, parts), adapt)

    def _sized(
        self, source: Source, parts: Sequence[Part], stored: Sequence[Weights], adapt: Adapter
    ) -> list[PartPlans]:
        """Describe the parts for the budget, with each weight in the form that it will have in memory."""
        if self.options.quant != "none" and not any(map(self.forms.quant_specs, parts, stored)):
            raise UsageError(f"`quant` cannot take effect: {source.name} has no plain matrix of a size that it packs.")
        return [self._sized_part(source, part, weights, adapt) for part, weights in zip(parts, stored, strict=True)]

    def _sized_part(self, source: Source, part: Part, stored: Weights, adapt: Adapter) -> PartPlans:
        self.arithmetic[part.domain] = self.forms.arithmetic(part, stored)
        adapted = adapt(stored)
        packed = self.forms.packed_specs(part, adapted)
        plans = [as_stored(self.rewrite(plan), adapted).with_specs(packed) for plan in part.plans]
        if not self.on_cpu:  # a GPU's weights are made on the host, and can always be dropped
            return PartPlans(plans, {}, can_release=True, on_host=False, shares_arena=self.device.shares_arena)
        # A weight is made in memory, and not just mapped from its file, if anything about it changes on the way.
        all_are_made = self.options.random_weights or adapted is not stored or self.options.is_16_bit
        names = manifest(part.plans)
        made = [name for name in names if all_are_made or name in packed or part.is_transposed(name)]
        made_from = {name: adapted.spec(name) for name in made}
        made_from |= {name: spec for name, spec in cast_sources(stored).items() if name in names}
        can_release = self.options.random_weights or not is_pickled(part.source or source, part.stem)
        return PartPlans(plans, made_from, can_release, on_host=True)
