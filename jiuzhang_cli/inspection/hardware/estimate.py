"""Each stage's time on some hardware, as figures and as text.

A step takes as long as the slowest of its arithmetic, its memory traffic and its launch.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, partial
from math import inf, prod
from pathlib import Path
from typing import Any, NamedTuple

from jiuzhang_cli.engine.device import Device
from jiuzhang_cli.engine.machine import MACHINES
from jiuzhang_cli.engine.scheduler import Event
from jiuzhang_cli.errors import Note, UsageError
from jiuzhang_cli.inspection.hardware.cards import CARDS, HERE, PlannedGpu, card_name, read_card
from jiuzhang_cli.inspection.hardware.rates import Rates, WorkKind, card_rates, measured_rates, work_kind
from jiuzhang_cli.inspection.tables import table, wrapped
from jiuzhang_cli.inspection.tracing.log_format import Record
from jiuzhang_cli.machines.packing import matrix_size
from jiuzhang_cli.runtime.options import Options
from jiuzhang_cli.units import format_bytes

# A GPU writes a quantised matrix out in 16 bits, and reads it back.
UNPACKING_BYTES = 4  # for each of its values


class Work(NamedTuple):
    """What decides one step's time."""

    kind: WorkKind
    arithmetic: str
    flops: int
    bytes: int
    streamed_bytes: int

    def seconds(self, rates: Rates) -> dict[str, float]:
        """Estimate the step's time, by cause.

        An upload comes before its step, so it adds to the slowest other cause.
        """
        overlapping = {
            "arithmetic": self.flops / rates.flops.get(self.kind, inf),
            "memory": self.bytes / rates.bytes,
            "launches": rates.launch_seconds,
        }
        slowest = max(overlapping, key=overlapping.__getitem__)
        return {slowest: overlapping[slowest], "transfers": self.streamed_bytes / (rates.link_bytes or inf)}


@dataclass(frozen=True)
class Estimate:
    hardware: str
    budget_bytes: int
    fits: bool
    stages: dict[str, dict[str, float]]  # each one's seconds, by cause
    load_seconds: float | None  # to upload the weights that stay. None where the link's speed is not known.

    @property
    def causes(self) -> dict[str, float]:
        """Sum the whole run's seconds, by cause."""
        names = dict.fromkeys(cause for stage in self.stages.values() for cause in stage)
        return {cause: sum(stage.get(cause, 0) for stage in self.stages.values()) for cause in names}

    def as_json(self) -> dict[str, Any]:
        facts = {"hardware": self.hardware, "budget_bytes": self.budget_bytes, "fits": self.fits}
        return facts | time_json(self.causes) | {"estimated_load_seconds": self.load_seconds}


def bound(causes: dict[str, float]) -> str:
    return max(causes, key=causes.__getitem__)


def time_json(causes: dict[str, float]) -> dict[str, Any]:
    return {"estimated_seconds": sum(causes.values()), "bound_by": bound(causes), "seconds_by_cause": causes}


class Estimator:
    """A trace's listener. `hardware` is a card's name, `here` or a file."""

    def __init__(self, hardware: str) -> None:
        listed = card_name(hardware)
        self.name = listed or hardware
        self.file = None if listed else Path(hardware)
        self.card = read_card(self.file) if self.file else CARDS.get(self.name)  # None for this machine
        self.work: dict[str, Counter[Work]] = defaultdict(Counter)  # by stage
        self.kept_weights: dict[tuple[str, str], int] = {}  # the size of each that is not streamed

    def device(self, options: Options, note: Note) -> Device | None:
        """Give the card to plan for, or None on this machine, where the model chooses its device."""
        if self.card is None:
            return None
        if options.threads or options.device != Options().device:
            raise UsageError(f"`device` and `threads` cannot take effect: `hardware` plans for {self.name}.")
        return PlannedGpu(self.name, self.card)

    def __call__(self, record: Record, event: Event) -> None:
        stage = event.stage
        plan = stage.plan
        kind = work_kind(event)
        weights = {name: plan.specs[name] for name in event.step.reads if plan.pond[name].role == "weight"}
        streamed = {name for name in weights if name in stage.stream.ponds}
        self.kept_weights |= {(plan.domain, name): weights[name].nbytes for name in weights.keys() - streamed}
        moved = record["bytes"]
        share_read = 1.0
        if MACHINES[event.step.machine].selection:  # only the chosen experts are read
            share_read = min(moved / sum(spec.nbytes for spec in weights.values()), 1)
        if kind == "product" and not stage.stream.weight_cache.device.is_host:
            packed_values = sum(prod(matrix_size(spec)) for spec in weights.values() if spec.is_packed)
            moved += int(share_read * UNPACKING_BYTES * packed_values)
        streamed_bytes = int(share_read * sum(weights[name].nbytes for name in streamed))
        self.work[stage.name][Work(kind, plan.arithmetic, record["flops"], moved, streamed_bytes)] += 1

    def estimate(self, options: Options, budget_bytes: int, fits: bool) -> Estimate:
        """Turn the counted work into times. For `here`, this is when the machine is measured."""
        rates_in = cache(partial(card_rates, self.card) if self.card else partial(measured_rates, options))
        stages: dict[str, dict[str, float]] = {}
        for name, counts in self.work.items():
            causes = stages[name] = dict.fromkeys(("arithmetic", "memory", "launches", "transfers"), 0.0)
            for work, count in counts.items():
                for cause, seconds in work.seconds(rates_in(work.arithmetic)).items():
                    causes[cause] += count * seconds
        link_bytes = card_rates(self.card, "float32").link_bytes if self.card else None
        load_seconds = sum(self.kept_weights.values()) / link_bytes if link_bytes else None
        return Estimate(self.name, budget_bytes, fits, stages, load_seconds)


WAYS = {
    "resident": "with every weight resident",
    "staged": "with one stage's weights at a time",
    "streamed": "with weights streamed at every step",
}


def estimate_text(estimate: Estimate, runs: Mapping[str, int], residency: str, peak_bytes: int) -> str:
    """Lay out an estimate, with a row for each stage. `runs` counts each stage's iterations."""
    rows = [["stage", "bound by", "runs", "each", "estimate"]]
    for name, causes in estimate.stages.items():
        seconds = sum(causes.values())
        rows.append([name, _bound_text(causes), str(runs[name]), _duration(seconds / runs[name]), _duration(seconds)])
    rows.append(["all", _bound_text(estimate.causes), "", "", _duration(sum(estimate.causes.values()))])

    place = "this machine" if estimate.hardware == HERE else estimate.hardware
    verdict = f"it fits {WAYS[residency]}" if estimate.fits else "it does not fit"
    memory = f"The peak is {format_bytes(peak_bytes)}, in a budget of {format_bytes(estimate.budget_bytes)}."
    opening = wrapped(f"On {place} {verdict}.") + wrapped(memory)
    return "\n".join([opening, table(rows, left=2), wrapped(_caveat(estimate, residency))])


def _caveat(estimate: Estimate, residency: str) -> str:
    basis = "rates measured just now" if estimate.hardware == HERE else "the card's published peaks"
    text = f"This is an estimate, from each step's FLOPs and bytes and {basis}."
    if estimate.load_seconds is None:
        return text + " Reading weights from the disk is not counted."
    how_often = "once" if residency == "resident" else "for each request"
    return text + f" Uploading the weights adds {_duration(estimate.load_seconds)} {how_often}, and any disk's time."


def _bound_text(causes: dict[str, float]) -> str:
    cause = bound(causes)
    return f"{cause} ({causes[cause] / sum(causes.values()):.0%})"


def _duration(seconds: float) -> str:
    if seconds >= 100:
        return f"{seconds:,.0f} s"
    return f"{seconds:.3g} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"
