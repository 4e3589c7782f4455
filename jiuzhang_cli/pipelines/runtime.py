"""How and where plans run: the options that every pipeline shares."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from time import perf_counter

import torch
from torch import Tensor

from jiuzhang_cli.backends.cpu.tuned import Tuned
from jiuzhang_cli.backends.cpu.workspace import SLAB_BYTES, Workspace
from jiuzhang_cli.backends.reference import Reference
from jiuzhang_cli.backends.slabs import Slabbing
from jiuzhang_cli.checkpoints.parts import Library, Part
from jiuzhang_cli.checkpoints.quantised import QuantisedWeights, packed_specs
from jiuzhang_cli.checkpoints.source import Source
from jiuzhang_cli.checkpoints.weights import is_at_hand, is_pickled, manifest
from jiuzhang_cli.engine.plan import Spec
from jiuzhang_cli.engine.scheduler import Event, Scheduler, as_stored
from jiuzhang_cli.engine.weights import Weights
from jiuzhang_cli.errors import RunError, Shortfall, UsageError
from jiuzhang_cli.pipelines.budget import Fit, Load, fit
from jiuzhang_cli.system import available_bytes, core_quotas, resident_bytes
from jiuzhang_cli.units import format_bytes

# Beside the ponds: the tokenizer, the compiled kernels and their workspace, as measured on SmolLM2 and SD 1.5.
KERNEL_BYTES = 250_000_000
WAYS = {"staged": "one stage is loaded at a time", "streamed": "weights are streamed, which is slower"}


@cache
def usable_cores() -> int:
    """Torch counts the cores in this process's affinity mask, but not a container's quota."""
    return min([torch.get_num_threads(), *core_quotas()])


@dataclass
class Runtime:
    backend: str = "tuned"
    threads: int = 0  # 0 stands for every usable core
    max_memory: int | None = None
    random_weights: bool = False
    note: Callable[[str], None] = lambda message: None
    observer: Callable[[Event], None] | None = None
    dry: bool = False
    quant: str = "none"
    sharers: int = 1
    before_weights: Callable[[], None] = lambda: None

    def __post_init__(self) -> None:
        cores = usable_cores()  # asked first, as setting the threads changes what Torch reports
        self.threads = self.threads or cores
        torch.set_num_threads(self.threads)
        self.overhead = resident_bytes() + KERNEL_BYTES + (0 if self.quant == "none" else SLAB_BYTES)
        self.available = resident_bytes() + available_bytes() // self.sharers
        self.library, self.packer = Library(), Workspace(self.threads, self.note)
        self.packed: dict[str, QuantisedWeights] = {}
        self.shortfall: Shortfall | None = None

    @cached_property
    def kernels(self) -> Slabbing:
        return Slabbing(Tuned(self.threads, self.note) if self.backend == "tuned" else Reference())

    @cached_property
    def scheduler(self) -> Scheduler:
        return Scheduler(self.kernels, self.observer, self.dry)

    @property
    def budget(self) -> int:
        """A dry run may be sizing for another machine."""
        if self.dry:
            return self.max_memory or 1 << 62
        return min(self.max_memory or self.available, self.available)

    def weights(
        self, source: Source, parts: Sequence[Part], advice: str, adapt: Callable[[Weights], Weights] = lambda w: w
    ) -> list[Weights]:
        """Each part's weights, with the scheduler set to hold them in the fastest way that fits.

        Memory is checked on the configs' word before any download, and again on what the files really hold.
        A dry run downloads nothing, and leaves a refusal in `shortfall` so that its trace can show the cause.
        """
        loads = self.estimate(source, parts, adapt)
        chosen = self._checked(loads, advice)
        self.before_weights()
        invents = self.random_weights or (self.dry and not all(is_at_hand(source, part.stem) for part in parts))
        stored = self.library.invented(source, parts) if invents else self.library.opened(source, parts)
        if (found := self._loads(source, parts, stored, adapt)) != loads:
            chosen = self._checked(found, advice)
        shelf = self.scheduler.shelf
        if chosen.residency.way not in ("resident", shelf.residency.way) and not self.shortfall:
            self.note(f"To stay within {format_bytes(self.budget)} of memory, {WAYS[chosen.residency.way]}.")
        shelf.arrange(chosen.residency, (plan for part in parts for plan in part.plans))
        self.kernels.largest_ponds = chosen.largest_ponds
        return [self._packed(adapt(weights), part) for weights, part in zip(stored, parts, strict=True)]

    def estimate(
        self, source: Source, parts: Sequence[Part], adapt: Callable[[Weights], Weights] = lambda w: w
    ) -> list[Load]:
        if self.quant != "none" and not any(map(self._packed_specs, parts)):
            raise UsageError(f"--quant cannot take effect: no matrix of {source.name} has a size that it packs.")
        return self._loads(source, parts, Library().invented(source, parts), adapt)

    def fit(self, loads: Sequence[Load]) -> Fit | None:
        chosen = fit(loads, self.kernels.backend, self.budget - self.overhead)
        return chosen if chosen.nbytes + self.overhead <= self.budget else None

    def _checked(self, loads: Sequence[Load], advice: str) -> Fit:
        chosen = fit(loads, self.kernels.backend, self.budget - self.overhead)
        self.shortfall = None
        if (needed := chosen.nbytes + self.overhead) > self.budget:
            limit = "--max-memory allows" if self.budget == self.max_memory else "there is only"
            if not all(load.can_release for load in loads):
                advice += " Weights in .safetensors files could be streamed, and these pickled ones cannot."
            need, budget = format_bytes(needed), format_bytes(self.budget)
            self.shortfall = Shortfall(f"This run needs at least {need} of memory, and {limit} {budget}. {advice}")
            if not self.dry:
                raise self.shortfall
        return chosen

    def _loads(
        self, source: Source, parts: Sequence[Part], stored: Sequence[Weights], adapt: Callable[[Weights], Weights]
    ) -> list[Load]:
        loads = []
        for part, weights in zip(parts, stored, strict=True):
            adapted, packed = adapt(weights), self._packed_specs(part)
            is_made = self.random_weights or adapted is not weights
            made_from = {name: adapted.spec(name) for name in manifest(part.plans) if is_made or name in packed}
            plans = [as_stored(plan, adapted).with_specs(packed) for plan in part.plans]
            loads.append(Load(plans, made_from, self.random_weights or not is_pickled(source, part.stem)))
        return loads

    def _packed_specs(self, part: Part) -> Mapping[str, Spec]:
        return {} if self.quant == "none" or part.domain == "vae" else packed_specs(part.plans, self.quant)

    def _packed(self, weights: Weights, part: Part) -> Weights:
        if not (specs := self._packed_specs(part)):
            return weights
        if part.domain not in self.packed or self.packed[part.domain].base is not weights:
            self.packed[part.domain] = QuantisedWeights(weights, self.packer.quantised)
        self.packed[part.domain].specs |= specs
        return self.packed[part.domain]


def check_finite(values: Tensor, stage: str) -> None:
    if not values.is_meta and not values.isfinite().all():
        raise not_finite(stage)


def not_finite(stage: str) -> RunError:
    return RunError(f"The {stage} stage produced NaN or infinity. The weights may be damaged: fetch them again.")


class Timings(dict[str, float]):
    """Seconds by stage."""

    @contextmanager
    def of(self, stage: str) -> Iterator[None]:
        start = perf_counter()
        yield
        self[stage] = self.get(stage, 0.0) + perf_counter() - start
