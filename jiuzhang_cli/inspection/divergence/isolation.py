"""Judging each layer by itself: the run is repeated, and what a layer hands on is replaced by the reference's values.

The plans are those of the first run, with the same fused steps and kernels, since those are what is being judged.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import sqrt
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from jiuzhang_cli.engine.scheduler import Event
from jiuzhang_cli.inspection.divergence.comparison import RecordingComparison
from jiuzhang_cli.inspection.divergence.counterparts import PondKey
from jiuzhang_cli.inspection.divergence.layers import label_layers, layer_name
from jiuzhang_cli.inspection.divergence.matching import Calls, Matching
from jiuzhang_cli.inspection.divergence.replays import values_file
from jiuzhang_cli.inspection.figures import LEGEND_AT_RIGHT, SERIES_COLOURS, VERMILION, literal_text, save_figure
from jiuzhang_cli.inspection.tables import shortened, table, wrapped
from jiuzhang_cli.inspection.tracing.diff import Finding
from jiuzhang_cli.inspection.tracing.log_format import Record, StepLine, holds_rows
from jiuzhang_cli.inspection.tracing.log_reading import LoggedStep, TraceLog, Values
from jiuzhang_cli.inspection.tracing.recorder import filled_array
from jiuzhang_cli.inspection.tracing.statistics import NARROWEST_TOKEN, statistics, token_scales, with_statistics

LONGEST_NAME = 33


class OwnError(NamedTuple):
    part: str
    layer: str
    error: float  # of what it hands on: the RMS of its tokens' relative errors, over all runs


class Isolation:
    """Listens to the repeated run, after the log has: each layer's output is logged, measured, and then replaced."""

    def __init__(self, log: TraceLog, matching: Matching, folder: Path) -> None:
        """Choose the tensors to feed in, from the first run's `log`. The reference must save `wanted` in the folder."""
        self.folder = folder
        self.sources = {pond: matching.sources[pond] for pond in _handed_on(log, matching)}
        self.wanted = frozenset(self.sources.values())
        self._calls = {(stage, name): Calls(matching.calls[stage][name].steps) for stage, name in self.wanted}
        self._squares: dict[tuple[str, str, str], list[float]] = defaultdict(list)  # by part, layer and pond
        self._tokens: dict[tuple[str, str, str], int] = defaultdict(int)
        self._replaced: set[tuple[str, int, str]] = set()

    def __call__(self, record: Record, event: Event) -> None:
        ours = filled_array(event, event.step.write)
        step = LoggedStep.read(msgspec.convert(with_statistics(record, ours, statistics(ours)), StepLine))
        source = self.sources.get((step.stage, step.pond))
        if source is None or step.key in self._replaced:  # a row that guidance shares comes again when it is copied out
            return
        rows = [self._nearest_values(source, row) for row in step.rows]
        found = [row.reshape(-1) for row in rows if row is not None]
        if len(found) < len(rows):
            return
        theirs = np.concatenate(found).reshape(ours.shape)
        errors = relative_errors(ours, theirs)
        key = (step.domain, layer_name(step.pond, step.machine), step.pond)
        self._squares[key].append(float(np.square(errors).sum()))
        self._tokens[key] += errors.size
        buffer = event.buffers[event.step.write]
        buffer.write(theirs[: buffer.shape[0]])
        self._replaced.add(step.key)

    def own_errors(self) -> list[OwnError]:
        """List the layers in running order. One that hands on several ponds is judged by the worst."""
        worst: dict[tuple[str, str], float] = defaultdict(float)
        for key, squares in self._squares.items():
            worst[key[:2]] = max(worst[key[:2]], sqrt(sum(squares) / self._tokens[key]))
        return [OwnError(part, layer, error) for (part, layer), error in worst.items()]

    def _nearest_values(self, source: PondKey, ours: Values) -> np.ndarray | None:
        """Match anew, as the first run's errors may have been large enough to take one call for another."""
        taken = self._calls[source].take(ours)
        if taken is None:
            return None
        call, view = taken
        values: np.ndarray = np.load(values_file(self.folder, call.stage, call.iteration, call.step, view.layout))
        if view.row is not None and (view.tokens is None or holds_rows(values.shape)):
            values = values[view.row]
        return values[view.tokens.start : view.tokens.stop] if view.tokens else values


def relative_errors(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """Give each token's error as a share of its own RMS. A tensor with narrow tokens counts as one."""
    width = theirs.shape[-1] if theirs.shape[-1] >= NARROWEST_TOKEN else theirs.size
    tokens = theirs.reshape(-1, width).astype(np.float64)
    return np.asarray(np.sqrt(np.square(ours.reshape(-1, width) - tokens).mean(axis=1)) / token_scales(tokens))


def _handed_on(log: TraceLog, matching: Matching) -> Iterator[PondKey]:
    """Give the ponds that leave their layer. For one that the reference lacks, give what its layer makes it from."""
    steps = {(step.stage, step.pond): step for step in reversed(log.steps)}
    layers = {pond: layer_name(step.pond, step.machine) for pond, step in steps.items()}
    leaving = {pond for pond, step in steps.items() if step.is_output}
    for pond, step in steps.items():
        reads = [(step.stage, name) for name in step.reads]
        leaving.update(read for read in reads if layers.get(read, layers[pond]) != layers[pond])
    seen = set()
    while leaving:
        pond = leaving.pop()
        seen.add(pond)
        if pond in matching.sources:
            yield pond
        else:
            reads = [(pond[0], name) for name in steps[pond].reads]
            leaving.update(read for read in reads if layers.get(read) == layers[pond] and read not in seen)


class Dictation:
    """A script that gives an answer's tokens again, whatever the logits say."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self.tokens = tokens
        self.most_tokens = len(tokens)
        self.taken = 0

    @property
    def is_complete(self) -> bool:
        return self.taken == self.most_tokens

    def dictated(self, logits: np.ndarray) -> int:
        return self.tokens[self.taken]

    def take(self, token: int) -> None:
        self.taken += 1


@dataclass(frozen=True)
class IsolatedComparison(RecordingComparison):
    """The comparison of the repeated run, in which no layer inherits an error."""

    own_errors: list[OwnError]

    @property
    def ranked(self) -> list[tuple[OwnError, Finding | None]]:
        """List the layers from the worst, each with its first pond that differs."""
        firsts = {
            (layer.part, layer.name): next((finding for finding in layer.findings if finding.fault), None)
            for layer in self.layers
        }
        return [(own, firsts.get(own[:2])) for own in sorted(self.own_errors, key=lambda own: -own.error)]

    def as_json(self) -> dict[str, Any]:
        ranked = [
            {"part": own.part, "layer": own.layer, "own_error": own.error, "first_difference": first and first.at.pond}
            for own, first in self.ranked
        ]
        return super().as_json() | {"isolated": ranked}

    def as_text(self) -> str:
        has_parts = len({own.part for own in self.own_errors}) > 1
        rows = [["layer", "first pond to differ", "own error"]]
        ranked = self.ranked
        for own, first in ranked:
            name = shortened(own.layer, LONGEST_NAME - has_parts * (len(own.part) + 2))
            pond = first.at.pond.removeprefix(f"{own.layer}.") if first else "-"
            rows.append(
                [f"{own.part}: {name}" if has_parts else name, shortened(pond, LONGEST_NAME), f"{own.error:.1e}"]
            )
        differing = sum(first is not None for _, first in ranked)
        if differing:
            verdict = wrapped(
                f"On the inputs that {self.other} has, {differing} of {len(ranked)} layers differ. "
                f"The largest own error is in {ranked[0][0].layer}."
            )
        else:
            verdict = self.verdict()
        return f"{table(rows, left=2)}\n{verdict}"


def save_own_error_plot(own_errors: list[OwnError], tolerance: float, title: str, path: Path) -> None:
    """Draw a bar for each layer, in running order."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 5), layout="constrained")
    axes = figure.subplots()
    parts = list(dict.fromkeys(own.part for own in own_errors))
    for index, part in enumerate(parts):
        bars = {place: own.error for place, own in enumerate(own_errors) if own.part == part}
        axes.bar(list(bars), list(bars.values()), color=SERIES_COLOURS[index % len(SERIES_COLOURS)], label=part)
    if tolerance < max(own.error for own in own_errors):
        axes.axhline(tolerance, color=VERMILION, linestyle="--", linewidth=1, label="tolerance")
    label_layers(axes, [own.layer for own in own_errors])
    axes.set(ylabel="own error, as a share of a token's RMS", xmargin=0.01)
    axes.set_title(title, fontsize=11, **literal_text())
    axes.legend(**LEGEND_AT_RIGHT)
    save_figure(figure, path, dpi=130)
