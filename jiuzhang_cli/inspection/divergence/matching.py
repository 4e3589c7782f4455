"""Lining up a log with a recording, and comparing each pond that has a counterpart."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from jiuzhang_cli.inspection.divergence.counterparts import PondKey, counterparts
from jiuzhang_cli.inspection.divergence.names import NameMap, Reprefixing, best_reprefixing
from jiuzhang_cli.inspection.tracing.diff import Finding, compare_pond
from jiuzhang_cli.inspection.tracing.log_reading import LoggedStep, TraceLog, Values, View
from jiuzhang_cli.inspection.tracing.options import DiffOptions

# How many calls before and after the last one taken are tried.
REACH = 4

Reason = Literal["between_modules", "mapped_out", "part_not_recorded", "no_such_name", "no_such_call"]


class Calls:
    """One module's recorded calls, among which a pond's values are found.

    The two sides seldom call alike. One may run the guidance branches together and the other in turn, or compute once
    what the other computes at every step. So a pond takes the nearest values of the next few calls, and none
    serves twice.
    """

    def __init__(self, steps: Iterable[LoggedStep] = ()) -> None:
        self.steps = list(steps)
        self.taken: dict[int, list[View]] = defaultdict(list)  # by the call's index
        self.last = 0

    def take(self, ours: Values) -> tuple[LoggedStep, View] | None:
        """Find the nearest values of the same count, and their call. Give None if those within reach have none left."""
        fitting = [(index, view) for index, view in self._free_views() if view.values.level == ours.level]
        if not fitting:
            return None
        self.last, view = min(fitting, key=lambda found: ours.distance(found[1].values))
        self.taken[self.last].append(view)
        return self.steps[self.last], view

    def used_steps(self) -> list[LoggedStep]:
        return [self.steps[index] for index in self.taken]

    def _free_views(self) -> Iterator[tuple[int, View]]:
        for index in range(max(self.last - REACH, 0), min(self.last + REACH + 1, len(self.steps))):
            taken = self.taken.get(index, ())
            for view in self.steps[index].views:
                if not any(_overlap(view, other) for other in taken):
                    yield index, view


def _overlap(first: View, second: View) -> bool:
    if first.row is not None and second.row is not None and first.row != second.row:
        return False
    if first.tokens is None or second.tokens is None:
        return True
    return first.tokens.start < second.tokens.stop and second.tokens.start < first.tokens.stop


class LeftOut(NamedTuple):
    step: LoggedStep
    reason: Reason


class Matching:
    """A log's ponds, paired with a recording's tensors and compared.

    Making one does the work. Each of the log's ponds ends in `findings` or in `left_out`.
    """

    def __init__(self, log: TraceLog, recording: TraceLog, name_map: NameMap, options: DiffOptions) -> None:
        self.options = options
        self.findings: list[Finding] = []
        self.left_out: list[LeftOut] = []
        self.sources: dict[PondKey, PondKey] = {}  # what the recording calls each pond that was compared
        self.calls: dict[str, dict[str, Calls]] = defaultdict(lambda: defaultdict(Calls))  # by stage and name
        for step in recording.steps:
            self.calls[step.stage][step.pond].steps.append(step)

        self.counterparts = counterparts(log)
        self.names: dict[PondKey, list[str]] = {}
        self.mapped_out: set[PondKey] = set()  # unless another of its names is found
        for pond, found in self.counterparts.items():
            renamed = [name_map.renamed(name) for name in found.names]
            is_unwanted = name_map.renamed(pond[1]) is None
            self.names[pond] = [] if is_unwanted else list(filter(None, renamed))
            if is_unwanted or None in renamed:
                self.mapped_out.add(pond)
        self.parts = self._paired_parts(log)

        # A row that guidance shares is logged again when it is copied out.
        self.steps = {step.key: step for step in reversed(log.steps)}
        self.next_steps = {(*step.key[:2], step.reads[0]): step for step in log.steps if _adjusts_its_input(step)}
        for step in log.steps:
            if self.steps[step.key] is step:
                self._match(step)

    def used_calls(self) -> list[LoggedStep]:
        return [step for names in self.calls.values() for calls in names.values() for step in calls.used_steps()]

    def _paired_parts(self, log: TraceLog) -> dict[str, tuple[str, Reprefixing]]:
        """Pair each of the log's domains with the recorded stage of that name, or else the one most like it."""
        names: dict[str, set[str]] = defaultdict(set)
        for domain, pond in dict.fromkeys((step.domain, (step.stage, step.pond)) for step in log.steps):
            names[domain].update(self.names[pond])
        parts: dict[str, tuple[str, Reprefixing]] = {}
        for stage in sorted(self.calls, key=lambda stage: stage not in names):
            domains = [stage] if stage in names else [domain for domain in names if domain not in parts]
            fits = {domain: best_reprefixing(names[domain], self.calls[stage]) for domain in domains}
            if fits:
                domain = max(fits, key=lambda domain: fits[domain][1])
                parts[domain] = (stage, fits[domain][0])
        return parts

    def _match(self, step: LoggedStep) -> None:
        outcome = self._outcome(step)
        if isinstance(outcome, Finding):
            self.findings.append(outcome)
        elif outcome == "mapped_out" or self.counterparts[step.stage, step.pond].is_expected:
            self.left_out.append(LeftOut(step, outcome))
        else:
            self.left_out.append(LeftOut(step, "between_modules"))

    def _outcome(self, step: LoggedStep) -> Finding | Reason:
        pond = (step.stage, step.pond)
        if step.domain not in self.parts:
            return "part_not_recorded"
        stage, reprefixed = self.parts[step.domain]
        recorded = self.calls[stage]
        spellings = [spelling for name in self.names[pond] for spelling in (reprefixed(name), name)]
        name = next((spelling for spelling in spellings if spelling in recorded), None)
        if name is None:
            return "mapped_out" if pond in self.mapped_out else "no_such_name"
        theirs = [taken[1].values for row in step.rows if (taken := recorded[name].take(row))]
        if len(theirs) < len(step.rows):
            return "no_such_call"
        finding = self._worst_row(step, theirs)
        # A module may do in one call what takes two steps, as an embedding that also scales does.
        next_step = self.next_steps.get(step.key)
        if finding.fault and next_step and next_step.values.shape == step.values.shape:
            finding = min(finding, self._worst_row(next_step, theirs), key=lambda found: found.error)
        self.sources[step.stage, finding.at.pond] = (stage, name)
        return finding

    def _worst_row(self, step: LoggedStep, theirs: list[Values]) -> Finding:
        findings = [
            compare_pond(step._replace(values=ours), other._replace(shape=ours.shape), self.options)
            for ours, other in zip(step.rows, theirs, strict=True)
        ]
        return max(findings, key=lambda finding: (bool(finding.fault), finding.error))._replace(at=step)


def _adjusts_its_input(step: LoggedStep) -> bool:
    """Say whether a step scales or shifts a layer's output by constants, and so is named after that layer."""
    return step.machine == "affine" and step.pond == f"{step.reads[0]}.affine"
