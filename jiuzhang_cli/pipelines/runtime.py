"""How and where plans run: the options that every pipeline shares."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property
from math import ceil
from pathlib import Path
from time import perf_counter

import psutil
import torch
from torch import Tensor

from jiuzhang_cli.backends.cpu.tuned import Tuned
from jiuzhang_cli.backends.cpu.workspace import Workspace
from jiuzhang_cli.backends.reference import Reference
from jiuzhang_cli.checkpoints.quantised import QuantisedWeights, quantised
from jiuzhang_cli.checkpoints.source import Source
from jiuzhang_cli.checkpoints.weights import RandomWeights, StoredWeights, is_at_hand, manifest, read_parts
from jiuzhang_cli.engine.memory import footprint
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.engine.scheduler import Event, Scheduler, Stage
from jiuzhang_cli.errors import RunError, UsageError
from jiuzhang_cli.system import resident_bytes
from jiuzhang_cli.units import format_bytes

VARIANT_TYPES = {"fp16": "float16", "bf16": "bfloat16"}
# Beside the ponds: the tokenizer, the compiled kernels and their workspace, as measured on SmolLM2 and SD 1.5.
KERNEL_BYTES = 200_000_000
CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


@cache
def usable_cores() -> int:
    """Torch counts the cores in this process's affinity mask, but not a container's quota."""
    quota, period = CPU_QUOTA.read_text().split() if CPU_QUOTA.exists() else ("max", "1")
    return torch.get_num_threads() if quota == "max" else min(torch.get_num_threads(), ceil(int(quota) / int(period)))


@dataclass(frozen=True)
class Part:
    """One set of weight files, and every plan that reads them."""

    stem: str
    plans: Sequence[Plan]
    unread: Sequence[str]
    rename: Callable[[str], str] = str  # from a name in the files to the plans' name

    def with_optional(self, plans: Sequence[Plan], tensors: Sequence[str]) -> "Part":
        """For `tensors` that only some requests need: they count as unread unless there are `plans` for them."""
        return replace(self, plans=[*self.plans, *plans], unread=[*self.unread, *(() if plans else tensors)])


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
    before_weights: Callable[[], None] = lambda: None

    def __post_init__(self) -> None:
        cores = usable_cores()  # asked first, as setting the threads changes what Torch reports
        self.threads = self.threads or cores
        torch.set_num_threads(self.threads)
        self.resting_bytes = resident_bytes()
        self.packed: dict[str, QuantisedWeights] = {}
        self.shortfall: RunError | None = None
        self.opened: dict[tuple[str, str], StoredWeights] = {}
        self.invented: dict[tuple[str, str], RandomWeights] = {}

    @cached_property
    def scheduler(self) -> Scheduler:
        return Scheduler(
            Tuned(self.threads, self.note) if self.backend == "tuned" else Reference(), self.observer, self.dry
        )

    def check_memory(self, source: Source, parts: Sequence[Part], advice: str) -> None:
        """Mapped weights can be paged out, so only --max-memory, which caps resident memory, counts them.

        A dry run goes on, so that its trace can show where the memory goes, and leaves the verdict in `shortfall`.
        """
        if self.dry and not self.max_memory:
            return
        budget, plans = (
            self.max_memory or psutil.virtual_memory().available,
            [as_variant(p, source) for part in parts for p in part.plans],
        )
        if (
            self._needed(plans) <= budget
            or (needed := self._needed(map(self.scheduler.backend.lower, plans))) <= budget
        ):
            return
        limit = "--max-memory allows" if self.max_memory else "this machine has"
        self.shortfall = RunError(
            f"This run needs {format_bytes(needed)} of memory, and {limit} {format_bytes(budget)}. {advice}"
        )
        if not self.dry:
            raise self.shortfall

    def _needed(self, plans: Iterable[Plan]) -> int:
        need = footprint(plans)
        if self.max_memory:
            return need.total_bytes + self.resting_bytes + KERNEL_BYTES
        return need.total_bytes - (0 if self.random_weights or self.quant != "none" else need.weight_bytes)

    def weights(self, source: Source, parts: Sequence[Part]) -> list[StoredWeights | RandomWeights]:
        """Downloads what is missing, then checks every part's files against its plans before any is read.

        A dry run downloads nothing. It takes the weights' types from their files if those are here, or else the config.
        """
        self.before_weights()
        if self.random_weights or (self.dry and not all(is_at_hand(source, part.stem) for part in parts)):
            return [self._invented(source, part) for part in parts]
        unopened = [part for part in parts if (source.name, part.stem) not in self.opened]
        for part, tensors in zip(unopened, read_parts(source, [part.stem for part in unopened]), strict=True):
            origin = "/".join([source.name, *part.stem.split("/")[:-1]])
            renamed = {part.rename(name): load for name, load in tensors.items()}
            self.opened[source.name, part.stem] = StoredWeights(part.plans[0].domain, origin, renamed)
        for part in parts:
            self.opened[source.name, part.stem].check(manifest(part.plans), part.unread)
        return [self.opened[source.name, part.stem] for part in parts]

    def loaded(self, source: Source, part: Part, advice: str) -> Stage:
        """A part with a single plan: checked, quantised if that was asked for, and ready to run."""
        (plan,) = part.plans
        if self.quant != "none":
            plan = quantised(plan, self.quant)
            if plan == part.plans[0]:
                raise UsageError(f"--quant cannot take effect: no matrix of {source.name} has a size that it packs.")
        self.check_memory(source, [replace(part, plans=[plan])], advice)
        (weights,) = self.weights(source, [part])
        if self.quant == "none":
            return self.scheduler.load(plan, weights)
        packed = QuantisedWeights(weights, plan, Workspace(self.threads, self.note).quantised)
        return self.scheduler.load(plan, self.packed.setdefault(source.name, packed))

    def _invented(self, source: Source, part: Part) -> RandomWeights:
        weights = self.invented.setdefault((source.name, part.stem), RandomWeights(part.plans[0].domain, {}))
        weights.wanted |= manifest(as_variant(plan, source) for plan in part.plans)
        return weights


def as_variant(plan: Plan, source: Source) -> Plan:
    """A config gives the type of the default files, not of a variant's."""
    dtype = VARIANT_TYPES.get(source.variant or "")
    return (
        plan.with_dtypes({pond.name: dtype for pond in plan.having("weight") if pond.dtype != "uint8"})
        if dtype
        else plan
    )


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
