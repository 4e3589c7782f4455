"""Comparing two trace logs: their ponds, lined up by stage, iteration and name, and then their results. No Torch."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import sqrt
from typing import Any, NamedTuple

from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.inspection.tables import WIDTH, shortened, table, wrapped
from jiuzhang_cli.inspection.tracing.gaps import find_gaps
from jiuzhang_cli.inspection.tracing.log_reading import Ending, LoggedStep, TraceLog, Values
from jiuzhang_cli.inspection.tracing.options import DiffOptions

GROWTH_ROWS = 12
# The relative error that stands for a difference with no size, such as another shape or another token.
TOTAL_ERROR = 1.0
# An error sets in where it is this many times all the earlier ones, and as many times what float32's rounding gives.
ONSET_JUMP = 10
ROUNDING_ERROR = 1e-6


class Finding(NamedTuple):
    """What comparing the logs showed at one step."""

    at: LoggedStep
    error: float
    fault: str = ""  # empty if they agree there

    def as_json(self) -> dict[str, Any]:
        at = self.at
        return {"stage": at.stage, "iteration": at.iteration, "step": at.step, "pond": at.pond, "error": self.error}


@dataclass(frozen=True)
class Comparison:
    ponds: list[Finding]  # one for each pond that both logs have
    first_difference: Finding | None
    is_complete: bool  # whether both logs are whole and cover the same work
    results_agree: bool | None  # None if a log has no results
    notes: list[str]

    @property
    def compared(self) -> int:
        return len(self.ponds)

    @property
    def differing(self) -> int:
        return sum(bool(finding.fault) for finding in self.ponds)

    @property
    def largest_error(self) -> float:
        return max((finding.error for finding in self.ponds), default=0.0)

    @property
    def onset(self) -> Finding | None:
        """Find where the error jumps most on its way to the first difference, if that is at an earlier pond.

        A small fault can stay within the tolerance in its own layer, and pass it only in a later one.
        """
        onset = None
        largest_jump: float = ONSET_JUMP
        earlier_error = ROUNDING_ERROR
        for finding in self.ponds:
            if finding.error > largest_jump * earlier_error:
                onset = finding
                largest_jump = finding.error / earlier_error
            if finding.fault:
                return onset if finding is self.first_difference and onset is not finding else None
            earlier_error = max(earlier_error, finding.error)
        return None

    @property
    def growth(self) -> list[Finding]:
        """Pick evenly spaced ponds, from the first that differs to the last that was compared."""
        if not self.differing:
            return []
        start = next(index for index, finding in enumerate(self.ponds) if finding.fault)
        span = len(self.ponds) - 1 - start
        indexes = {start + span * row // (GROWTH_ROWS - 1) for row in range(GROWTH_ROWS)}
        return [self.ponds[index] for index in sorted(indexes)]

    def as_json(self) -> dict[str, Any]:
        first = self.first_difference
        return {
            "compared": self.compared,
            "differing": self.differing,
            "largest_error": self.largest_error,
            "first_difference": first and first.as_json() | {"machine": first.at.machine, "detail": first.fault},
            "onset": self.onset and self.onset.as_json(),
            "complete": self.is_complete,
            "results_agree": self.results_agree,
            "growth": [finding.as_json() for finding in self.growth],
            "notes": self.notes,
        }

    def as_text(self) -> str:
        first = self.first_difference
        if first is None:
            text = f"The traces agree on {self.compared:,} ponds, to a relative error of {self.largest_error:.2g}."
            return wrapped(text + (" So do their results." if self.results_agree else ""))
        text = self.difference_text(first)
        if not self.growth:
            return text
        runs = [f"{row.at.stage} {row.at.iteration}" for row in self.growth]
        room = WIDTH - max(map(len, runs)) - len("    0.0e+00")
        rows = [
            [run, shortened(row.at.pond, room), f"{row.error:.1e}"] for run, row in zip(runs, self.growth, strict=True)
        ]
        return text + "\n" + table([["run", "pond", "error"], *rows], left=2)

    def difference_text(self, first: Finding) -> str:
        at = first.at
        lines = [
            f"First difference: {at.pond}",
            f"It is written by {at.machine}, in {at.where}.",
            first.fault,
            f"{self.differing:,} of {self.compared:,} ponds differ.",
        ]
        if onset := self.onset:
            lines.append(f"The error sets in earlier, within the tolerance: {onset.error:.2g} at {onset.at.pond}.")
        return "".join(map(wrapped, lines))


def compare_logs(first: TraceLog, second: TraceLog, options: DiffOptions) -> Comparison:
    """Compare two logs' ponds and results.

    Scratch ponds that only one log has are passed over, as a backend may fuse, hoist or drop steps.
    """
    ponds = list(_compare_ponds(first, second, options))
    only_one_is_empty = bool(first.steps) != bool(second.steps)
    if not ponds and (options.partial or not only_one_is_empty):
        raise UsageError(f"{first.path} and {second.path} have no step in common. Are they traces of the same model?")

    result_faults = list(_compare_results(first, second, options))
    faults = [*(finding for finding in ponds if finding.fault), *_non_finite(first, second), *result_faults]
    gaps = [Finding(gap.near, TOTAL_ERROR, gap.detail) for gap in find_gaps(first, second, len(ponds))]
    first_difference = _earliest(faults if options.partial else faults + gaps, first)

    notes = [finding.fault for finding in gaps + result_faults if finding is not first_difference]
    if gaps:
        notes.append(partial_note(options.partial))
    for log in (first, second):
        if not (log.marks_end or log.ending):
            notes.append(f"{log.path} is from an earlier jz, which logged no results. Record it again to compare them.")
    if first_difference:
        notes += [*_seed_notes(first, second), *token_notes(first, second)]
    results_agree = not result_faults if first.ending and second.ending else None
    return Comparison(ponds, first_difference, not gaps, results_agree, notes)


def _seed_notes(first: TraceLog, second: TraceLog) -> Iterator[str]:
    """Say so if the runs used different seeds. A greedy run has a seed too, which it never uses.

    The oldest logs do not say whether their run used its seed.
    """
    uses = [log.conditions.get("uses_seed") for log in (first, second)]
    if True in uses and False not in uses and first.conditions.get("seed") != second.conditions.get("seed"):
        yield "The runs had different seeds."


def token_notes(first: TraceLog, second: TraceLog) -> Iterator[str]:
    for log, other in ((first, second), (second, first)):
        if other.tells_tokens_apart and not log.tells_tokens_apart:
            yield f"{log.path} has no statistics by token, so a large token can hide an earlier difference."


def partial_note(is_partial: bool) -> str:
    if is_partial:
        return "The logs were compared as far as they both go."
    return "To compare the logs only as far as they both go, add --partial."


def _earliest(findings: list[Finding], log: TraceLog) -> Finding | None:
    """Pick the finding that comes first among this log's steps. One that it has no step for comes last."""
    positions = {step.key: position for position, step in enumerate(log.steps)}
    return min(findings, key=lambda finding: positions.get(finding.at.key, len(log.steps)), default=None)


def _compare_ponds(first: TraceLog, second: TraceLog, options: DiffOptions) -> Iterator[Finding]:
    """Compare each pond, except a cache that holds another stretch of tokens. What was put into both is compared."""
    unmatched = {step.key: step for step in second.steps}
    for step in first.steps:
        other = unmatched.pop(step.key, None)
        if other and step.dropped == other.dropped:
            yield compare_pond(step, other.values, options)


def compare_pond(step: LoggedStep, theirs: Values, options: DiffOptions) -> Finding:
    ours = step.values
    if ours.shape != theirs.shape:
        fault = f"Its shape is {list(ours.shape)} in one and {list(theirs.shape)} in the other."
        return Finding(step, TOTAL_ERROR, fault)
    if ours.non_finite or theirs.non_finite:
        fault = f"It has {ours.non_finite} non-finite values in one and {theirs.non_finite} in the other."
        return Finding(step, TOTAL_ERROR, fault)
    size = max(ours.rms, theirs.rms)
    distance = ours.distance(theirs)
    error = distance / size if size else 0.0
    differs = distance > options.allowed_error(size)
    if tokens := ours.token_errors(theirs):
        allowed = options.allowed_error(tokens.scale) / tokens.scale
        if tokens.outlier > max(allowed, error):
            fault = f"One of its tokens, or a few, differ by about {tokens.outlier:.2g} of their RMS."
            return Finding(step, tokens.outlier, fault)
        differs = differs or tokens.overall > allowed
        error = max(error, tokens.overall)
    if differs:
        return Finding(step, error, f"Its values differ by about {error:.2g} of their RMS.")
    # One wrong logit hardly moves the RMS of a whole vocabulary's, and the largest decides the answer.
    peak = max(abs(ours.low), abs(ours.high), abs(theirs.low), abs(theirs.high))
    shift = abs(ours.high - theirs.high)
    if step.is_output and shift > options.allowed_error(peak):
        fault = f"Its largest value is {ours.high:.6g} in one and {theirs.high:.6g} in the other."
        return Finding(step, shift / peak, fault)
    return Finding(step, error)


def _non_finite(*logs: TraceLog) -> Iterator[Finding]:
    """Yield a finding for each pond with a NaN or an infinity, even one that the other log lacks."""
    for log in logs:
        for step in log.steps:
            if step.values.non_finite:
                yield Finding(step, TOTAL_ERROR, f"It has {step.values.non_finite} non-finite values in {log.path}.")


def _compare_results(first: TraceLog, second: TraceLog, options: DiffOptions) -> Iterator[Finding]:
    """Yield a finding for the first token or picture that differs, at the step that made it."""
    if not (first.ending and second.ending):
        return
    count = _result_count(first.ending)
    last_pond = first.steps[-1].pond
    makers = [step for step in first.steps if step.pond == last_pond][-count:]
    faults = [*_token_faults(first.ending, second.ending), *_picture_faults(first.ending, second.ending, options)]
    if not options.partial and count != _result_count(second.ending):
        noun = "tokens" if first.ending.token_ids else "pictures"
        last_shared = min(count, _result_count(second.ending)) - 1
        faults.append((last_shared, f"One run made {count} {noun}, and the other {_result_count(second.ending)}."))
    if faults:
        index, fault = faults[0]
        yield Finding(makers[min(index, len(makers) - 1)], TOTAL_ERROR, fault)


def _result_count(ending: Ending) -> int:
    return len(ending.token_ids) + len(ending.pictures)


def _token_faults(first: Ending, second: Ending) -> Iterator[tuple[int, str]]:
    for index, (ours, theirs) in enumerate(zip(first.token_ids, second.token_ids, strict=False)):
        if ours != theirs:
            yield index, f"Generated token {index} is {ours} in one and {theirs} in the other."


def _picture_faults(first: Ending, second: Ending, options: DiffOptions) -> Iterator[tuple[int, str]]:
    for index, (ours, theirs) in enumerate(zip(first.pictures, second.pictures, strict=False)):
        if ours.values.shape != theirs.values.shape:
            shapes = f"{list(ours.values.shape)} in one and {list(theirs.values.shape)} in the other"
            yield index, f"Picture {index} is {shapes}."
            continue
        # An error of e levels tips a share e of the pixels over to the next level, and that has an RMS of sqrt(e).
        allowed = options.allowed_error(max(ours.values.rms, theirs.values.rms))
        distance = ours.values.distance(theirs.values)
        must_be_equal = options.rtol == options.atol == 0
        if distance > allowed + sqrt(allowed) or (must_be_equal and ours.digest != theirs.digest):
            yield index, f"The pixels of picture {index} differ by about {distance:.2g}/255."
