"""Comparing a log with a recording: the first difference, and whether enough was compared to call it agreement."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.inspection.divergence.layers import Layer, by_layer, layer_table
from jiuzhang_cli.inspection.divergence.matching import LeftOut, Matching, Reason
from jiuzhang_cli.inspection.divergence.names import NameMap
from jiuzhang_cli.inspection.tables import wrapped
from jiuzhang_cli.inspection.tracing.diff import (
    TOTAL_ERROR,
    Comparison,
    Finding,
    compare_logs,
    partial_note,
    token_notes,
)
from jiuzhang_cli.inspection.tracing.gaps import LEAST_SHARE_COMPARED, damage
from jiuzhang_cli.inspection.tracing.log_reading import LoggedStep, TraceLog, read_log
from jiuzhang_cli.inspection.tracing.options import DiffOptions

REASONS: dict[Reason, str] = {
    "between_modules": "that no module takes or gives",
    "mapped_out": "that the map leaves out",
    "part_not_recorded": "in a part that was not recorded",
    "no_such_name": "under a name that the recording lacks",
    "no_such_call": "with no recorded call of their size",
}


@dataclass(frozen=True)
class RecordingComparison(Comparison):
    left_out: list[LeftOut]
    other: str  # what to call the recording

    @property
    def layers(self) -> list[Layer]:
        return by_layer(self.ponds)

    def as_json(self) -> dict[str, Any]:
        counts = Counter(entry.reason for entry in self.left_out)
        left_out = {reason: counts[reason] for reason in REASONS}
        return super().as_json() | {"left_out": left_out, "layers": [layer.as_json() for layer in self.layers]}

    def as_text(self) -> str:
        return layer_table(self.layers) + "".join(map(wrapped, self._coverage())) + "\n" + self.verdict()

    def _coverage(self) -> Iterator[str]:
        yield f"Compared {self.compared:,} of {self.compared + len(self.left_out):,} ponds."
        for reason, words in REASONS.items():
            if steps := [entry.step for entry in self.left_out if entry.reason == reason]:
                yield f"Left out {len(steps):,} {words}, such as {steps[0].pond}."

    def verdict(self) -> str:
        first = self.first_difference
        if first is None:
            return wrapped(f"It agrees with {self.other}, to a relative error of {self.largest_error:.2g}.")
        return self.difference_text(first)


def compare_files(first_path: Path, second_path: Path, options: DiffOptions) -> Comparison:
    """Compare two files, each of which is a trace log or a recording."""
    name_map = NameMap.read(options.map)
    first = read_log(first_path)
    second = read_log(second_path)
    if second.is_recording:
        return compare_with_recording(first, second, name_map, options)
    if first.is_recording:
        return compare_with_recording(second, first, name_map, options)
    if options.map:
        raise UsageError("`map` cannot take effect: neither log is a recording, so both have the same names.")
    return compare_logs(first, second, options)


def compare_with_recording(
    log: TraceLog, recording: TraceLog, name_map: NameMap, options: DiffOptions, every_part: bool = False
) -> RecordingComparison:
    """Compare a log with a recording. Unless `every_part` is set, that may be of one part, such as a UNet."""
    if not log.steps:
        raise UsageError(f"{log.path} is cut short before its first step.")
    matching = Matching(log, recording, name_map, options)
    name_map.refuse_unused(log.path)
    harmless = {"between_modules", "mapped_out"}
    if not every_part:
        harmless.add("part_not_recorded")
    missed = [entry.step for entry in matching.left_out if entry.reason not in harmless]
    compared = [finding.at for finding in matching.findings]

    damaged = [damage(log, recording), damage(recording, log)]
    gaps = [Finding(gap.near, TOTAL_ERROR, gap.detail) for gap in damaged if gap]
    gaps += _unmatched_run(missed, compared, recording)
    if log.is_recording:
        gaps += _unmatched_run(recording.steps, matching.used_calls(), log)
    faults = [finding for finding in matching.findings if finding.fault]
    non_finite = [
        Finding(step, TOTAL_ERROR, f"It has {step.values.non_finite} non-finite values in {log.path}.")
        for step in log.steps
        if step.values.non_finite
    ]
    failures = [
        *_too_little(missed, compared, log, recording),
        *faults,
        *non_finite,
        *([] if options.partial else gaps),
    ]
    first_difference = failures[0] if failures else None

    notes = [gap.fault for gap in gaps if gap is not first_difference]
    if gaps and not every_part:
        notes.append(partial_note(options.partial))
    if first_difference:
        notes += token_notes(log, recording)
    return RecordingComparison(
        ponds=matching.findings,
        first_difference=first_difference,
        is_complete=not gaps,
        results_agree=None,
        notes=notes,
        left_out=matching.left_out,
        other=str(recording.path),
    )


def _run(step: LoggedStep) -> tuple[str, int]:
    return step.stage, step.iteration


def _unmatched_run(steps: list[LoggedStep], compared: list[LoggedStep], other: TraceLog) -> list[Finding]:
    """Report the first iteration among `steps` of which nothing was compared."""
    runs = set(map(_run, compared))
    for step in steps:
        if _run(step) not in runs:
            fault = f"{other.path} has nothing for {step.stage} iteration {step.iteration}."
            return [Finding(step, TOTAL_ERROR, fault)]
    return []


def _too_little(missed: list[LoggedStep], compared: list[LoggedStep], log: TraceLog, other: TraceLog) -> list[Finding]:
    """Report a stage of which too few ponds were compared, on the iterations that both sides have."""
    advice = "Are the model and the request the same? For other names, give a map."
    if not compared:
        return [Finding(log.steps[0], TOTAL_ERROR, f"No pond has a counterpart in {other.path}. {advice}")]
    runs = set(map(_run, compared))
    for stage, found in Counter(step.stage for step in compared).items():
        lacking = [step for step in missed if step.stage == stage and _run(step) in runs]
        expected = found + len(lacking)
        if found < LEAST_SHARE_COMPARED * expected:
            shortfall = f"{other.path} has {found:,} of the {expected:,} ponds of {stage} to compare"
            return [Finding(lacking[0], TOTAL_ERROR, f"Too little is in common: {shortfall}. {advice}")]
    return []
