"""Whether two logs hold all that a comparison needs: each must be whole, and both must cover the same work."""

from collections.abc import Iterator
from typing import NamedTuple

from jiuzhang_cli.inspection.tracing.log_reading import LoggedStep, TraceLog

# Backends fuse and cut steps differently, but at least this share of the shorter log must be in the other.
LEAST_SHARE_COMPARED = 0.5
# A log with no mark at its end is judged by these: the ponds that a whole run ends on, and the one stage whose
# later iterations skip their first steps, because those give the same values each time.
LAST_PONDS = ("logits", "image")
STAGE_WITH_PROLOGUE = "denoise"


class Gap(NamedTuple):
    near: LoggedStep
    detail: str


def find_gaps(first: TraceLog, second: TraceLog, compared: int) -> list[Gap]:
    """List what is missing from either log. At least one of them must have a step.

    `compared` is the count of ponds that both logs have.
    """
    gaps = []
    for log, other in ((first, second), (second, first)):
        gap = damage(log, other) or _missing_work(log, other)
        if gap:
            gaps.append(gap)
    shorter = min(first, second, key=lambda log: len(log.steps))
    if compared < LEAST_SHARE_COMPARED * len(shorter.steps):
        detail = f"Only {compared:,} of the {len(shorter.steps):,} ponds of {shorter.path} are in the other log."
        longer = second if shorter is first else first
        gaps.append(Gap(_steps_only_in(shorter, longer)[0], detail))
    return gaps


def damage(log: TraceLog, other: TraceLog) -> Gap | None:
    """Find the first sign that the log is not whole."""
    return _cut(log, other) or next(_skipped_steps(log), None) or _miscounted(log)


def _cut(log: TraceLog, other: TraceLog) -> Gap | None:
    if not log.steps:
        return Gap(other.steps[0], f"{log.path} is cut short before its first step.")
    last = log.steps[-1]
    if log.broken_line:
        return Gap(last, f"{log.path} is cut short in line {log.broken_line}.")
    has_finished = bool(log.ending) if log.marks_end else last.is_output and last.pond in LAST_PONDS
    return None if has_finished else Gap(last, f"{log.path} is cut short after {last.where}.")


def _skipped_steps(log: TraceLog) -> Iterator[Gap]:
    """Yield a gap wherever the numbers of iterations and steps, which count from 0, show a missing line."""
    last_iterations: dict[str, int] = {}  # by stage
    previous = None
    for step in log.steps:
        if previous and (previous.stage, previous.iteration) == (step.stage, step.iteration):
            is_in_order = step.step == previous.step + 1
        else:
            is_next_iteration = step.iteration == last_iterations.get(step.stage, -1) + 1
            is_in_order = is_next_iteration and (step.step == 0 or _may_follow_a_prologue(log, step))
        if not is_in_order:
            yield Gap(step, f"{log.path} lacks steps, or has them out of order, before {step.where}.")
        last_iterations[step.stage] = step.iteration
        previous = step


def _may_follow_a_prologue(log: TraceLog, step: LoggedStep) -> bool:
    """Tell whether an iteration may start at this step, as the earlier ones run only once.

    Where the log has an ending, its count of steps shows any real gap.
    """
    if step.iteration == 0:
        return False
    if log.ending:
        return True
    return step.stage == STAGE_WITH_PROLOGUE and log.conditions.get("backend") != "reference"


def _miscounted(log: TraceLog) -> Gap | None:
    if log.ending and log.ending.steps != len(log.steps):
        return Gap(log.steps[-1], f"{log.path} holds {len(log.steps):,} steps, and its run took {log.ending.steps:,}.")
    return None


def _missing_work(log: TraceLog, other: TraceLog) -> Gap | None:
    """Find an iteration or an output that only the other log has.

    Every backend runs the same iterations and writes the same outputs, whatever it does in between.
    """
    iterations = {(step.stage, step.iteration) for step in log.steps}
    for step in _steps_only_in(other, log):
        name = f"{step.stage} iteration {step.iteration}"
        if (step.stage, step.iteration) not in iterations:
            return Gap(step, f"{log.path} has no {name}, and {other.path} has.")
        if step.is_output:
            return Gap(step, f"{log.path} lacks the output {step.pond} of {name}.")
    return None


def _steps_only_in(log: TraceLog, other: TraceLog) -> list[LoggedStep]:
    """List the steps that could not be compared: those that the other log lacks, and any that repeat a pond."""
    unmatched = {step.key for step in other.steps}
    steps = []
    for step in log.steps:
        if step.key in unmatched:
            unmatched.remove(step.key)
        else:
            steps.append(step)
    return steps
