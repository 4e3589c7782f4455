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
from jiuzhang_cli.engine.scheduler import Scheduler
from jiuzhang_cli.engine.weights import Weights, as_stored
from jiuzhang_cli.errors import Note, Shortfall, UsageError
from jiuzhang_cli.runtime.budget import PartPlans, Placement, choose_placement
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


class WeightLoader:
    """Decides how a request's weights are held in memory, and opens them."""

    def __init__(
        self,
        options: Options,
        device: Device,
        backend: BandingBackend,
        scheduler: Scheduler,
        arithmetic: dict[str, str],
        note: Note,
        processes: int,
    ) -> None:
        self.options = options
        self.device = device
        self.backend = backend
        self.scheduler = scheduler
        self.arithmetic = arithmetic
        self.note = note
        self.on_cpu = device.is_host
        self.store = WeightStore()
        self.forms = WeightForms(options, device, note)
        self.starting_bytes = device.used_bytes()
        self.started_with_torch = "torch" in sys.modules
        sharers = processes if self.on_cpu else 1  # each process has a GPU to itself
        self.available_bytes = self.starting_bytes + device.free_bytes() // sharers
        # What was in use just before the first weights were opened. A trace measures its rise from here.
        self.resting_bytes = 0
        # A dry run does not raise this, so that its trace can show the cause.
        self.shortfall: Shortfall | None = None

    @property
    def budget(self) -> int:
        allowed = self.options.max_memory or NO_LIMIT
        if self.scheduler.dry and not self.device.limits_dry_runs:  # it may be sizing for another machine
            return allowed
        return min(allowed, self.available_bytes)

    def fit(self, source: Source, parts: Sequence[Part]) -> Placement | None:
        """The fastest way to hold these parts, going by their configs, or None if no way fits."""
        room = self.budget - self._overhead(source, parts)
        placement = choose_placement(self._estimated(source, parts, unchanged), self.backend.backend, room)
        return placement if placement.nbytes <= room else None

    def check(self, source: Source, parts: Sequence[Part], advice: str) -> None:
        """Refuses parts that cannot fit, going by their configs, so that nothing is downloaded in vain."""
        self._placed(source, parts, self._estimated(source, parts, unchanged), advice)

    def load(self, source: Source, parts: Sequence[Part], advice: str, adapt: Adapter = unchanged) -> list[Weights]:
        """Each part's weights, with the scheduler set to hold them in the fastest way that fits.

        Memory is checked on the configs' word before any download, and again on what the files really hold.
        `advice` ends the refusal if they do not fit. A dry run downloads nothing.
        """
        is_local = all(is_at_hand(part.source or source, part.stem) for part in parts)
        is_invented = self.options.random_weights or (self.scheduler.dry and not is_local)
        if not (is_local or is_invented):
            self._placed(source, parts, self._estimated(source, parts, adapt), advice)
        self.resting_bytes = self.resting_bytes or self.device.used_bytes()
        stored = self.store.invented(source, parts) if is_invented else self.store.opened(source, parts)
        self._arrange(parts, self._placed(source, parts, self._sized(source, parts, stored, adapt), advice))
        return [self.forms.packed(adapt(weights), part) for weights, part in zip(stored, parts, strict=True)]

    def _overhead(self, source: Source, parts: Sequence[Part]) -> int:
        """What the process needs beside the plans' own memory."""
        overhead = self.starting_bytes + self.device.reserve_bytes
        if self.options.quant != "none":
            overhead += PACKING_BYTES
        if self.on_cpu and not self.started_with_torch and self._needs_torch(source, parts):
            overhead += TORCH_BYTES
        return overhead

    def _needs_torch(self, source: Source, parts: Sequence[Part]) -> bool:
        options = self.options
        if options.backend == "reference" or options.is_16_bit or options.random_weights:
            return True
        return any(part.domain != "text" or is_pickled(part.source or source, part.stem) for part in parts)

    def _placed(self, source: Source, parts: Sequence[Part], sized: Sequence[PartPlans], advice: str) -> Placement:
        """The fastest way to hold the parts. If none fits it raises, except that a dry run keeps the `shortfall`."""
        overhead = self._overhead(source, parts)
        placement = choose_placement(sized, self.backend.backend, self.budget - overhead)
        self.shortfall = None
        if placement.nbytes + overhead > self.budget:
            self.shortfall = self._shortfall(placement.nbytes + overhead, sized, advice)
            if not self.scheduler.dry:
                raise self.shortfall
        return placement

    def _shortfall(self, needed: int, sized: Sequence[PartPlans], advice: str) -> Shortfall:
        if self.budget == self.options.max_memory:
            limit = "`max_memory` allows"
        else:
            limit = "there is only" if self.on_cpu else "the GPU has only"
        if not all(part.can_release for part in sized):
            advice += " Weights in .safetensors files could be streamed, and these pickled ones cannot."
        if self.options.quant != "none" and self.on_cpu:
            advice += " Streaming needs less without `quant`."
        budget = format_bytes(self.budget)
        return Shortfall(f"This run needs at least {format_bytes(needed)} of memory, and {limit} {budget}. {advice}")

    def _arrange(self, parts: Sequence[Part], placement: Placement) -> None:
        """Sets the scheduler and the backend to follow the placement, with a note if that is a slower way."""
        weight_cache = self.scheduler.weight_cache
        way = placement.residency.way
        if way in SLOWER_WAYS and way != weight_cache.residency.way and not self.shortfall:
            self.note(f"To stay within {format_bytes(self.budget)} of memory, {SLOWER_WAYS[way]}.")
        weight_cache.arrange(placement.residency, [plan for part in parts for plan in part.plans])
        self.backend.largest_ponds = placement.largest_ponds

    def _estimated(self, source: Source, parts: Sequence[Part], adapt: Adapter) -> list[PartPlans]:
        """The parts as the budget sees them, going by their configs and with no weight file opened."""
        return self._sized(source, parts, WeightStore().invented(source, parts), adapt)

    def _sized(
        self, source: Source, parts: Sequence[Part], stored: Sequence[Weights], adapt: Adapter
    ) -> list[PartPlans]:
        """The parts as the budget sees them, with each weight in the form that it will have in memory."""
        if self.options.quant != "none" and not any(map(self.forms.quant_specs, parts, stored)):
            raise UsageError(f"`quant` cannot take effect: {source.name} has no plain matrix of a size that it packs.")
        return [self._sized_part(source, part, weights, adapt) for part, weights in zip(parts, stored, strict=True)]

    def _sized_part(self, source: Source, part: Part, stored: Weights, adapt: Adapter) -> PartPlans:
        self.arithmetic[part.domain] = self.forms.arithmetic(part, stored)
        adapted = adapt(stored)
        packed = self.forms.packed_specs(part, adapted)
        plans = [as_stored(plan, adapted).with_specs(packed) for plan in part.plans]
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
