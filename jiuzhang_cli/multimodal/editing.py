"""Edits to the plans that draw one picture, and the ponds that are kept from them."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np

from jiuzhang_cli.checkpoints.parts import Part
from jiuzhang_cli.editing.edited_plan import EditedPlan, Stretch, has_just_the_selected, overlap, parts_of
from jiuzhang_cli.editing.language import EVERY, Edit, Place
from jiuzhang_cli.editing.targets import Target, matched_names, no_match, targets_of, tokens_in
from jiuzhang_cli.engine.buffers import Array, Buffer, spec_of
from jiuzhang_cli.engine.changes import ponds_of, written_out
from jiuzhang_cli.engine.levels import survey
from jiuzhang_cli.engine.plan import Plan, Spec
from jiuzhang_cli.engine.scheduler import Scheduler, Stage
from jiuzhang_cli.engine.states import rows_of
from jiuzhang_cli.engine.verifier import cache_steps
from jiuzhang_cli.errors import UsageError


class Loop(NamedTuple):
    """The denoising loop of one picture."""

    last_plan: Plan  # of each iteration
    iterations: int
    branches: int


class PictureEditor:
    """A request's edits, fitted to a picture's plans.

    Making one refuses what cannot take effect. `parts` are then the job's, with each changed plan in its place.

    A plan outside the denoising loop runs once for each guidance branch, and counts as part of iteration 0.
    """

    def __init__(self, parts: Sequence[Part], edits: Sequence[Edit], keep: Sequence[Place], loop: Loop) -> None:
        self.edits = edits
        self.keep = keep
        self.last_plan, self.iterations, self.branches = loop
        self._originals = {id(plan): plan for part in parts for plan in part.plans}
        matches = [self._matches(edit.place) for edit in edits]
        kept = [self._matches(place) for place in keep]
        for edit, found in zip(edits, matches, strict=True):
            if not found:
                raise edit.refusal(no_match(edit.place, list(self._originals.values())))
        for place, found in zip(keep, kept, strict=True):
            if not found:
                raise UsageError(f"`keep` '{place.glob}': {no_match(place, list(self._originals.values()))}")
        self._edited: dict[int, EditedPlan] = {}  # by the id of the original
        for key, plan in self._originals.items():
            names = [found.get(key, []) for found in matches]
            kept_names = list(dict.fromkeys(name for found in kept for name in found.get(key, [])))
            self._originals[key] = plan = written_out(plan, [name for each in names for name in each])
            targets = [target for pair in zip(edits, names, strict=True) for target in self._targets(plan, *pair)]
            if targets or kept_names:
                self._edited[key] = EditedPlan(plan, targets, kept_names)
        self._refuse_idle({target.edit for edited in self._edited.values() for target in edited.targets})
        self.parts = [replace(part, plans=list(map(self.plan_for, part.plans))) for part in parts]
        self._iteration = 0
        self._rows_run = Counter[tuple[str, str]]()  # in this iteration, by stage and pond
        self._applied: set[Edit] = set()
        self._recorded: dict[str, dict[int, list[np.ndarray]]] = {}  # by name, and by iteration

    def plan_for(self, plan: Plan) -> Plan:
        return self._edited[id(plan)].plan if id(plan) in self._edited else plan

    def begin_picture(self) -> None:
        self._iteration = 0
        self._rows_run.clear()

    def end_picture(self) -> None:
        """Refuse an edit that met no token after all, which shows only now if a plan had room to spare."""
        self._refuse_idle(self._applied)

    def run(self, scheduler: Scheduler, plan: Plan, stage: Stage, inputs: Mapping[str, Array]) -> Mapping[str, Buffer]:
        """Run the stage that was loaded from `plan_for(plan)`."""
        is_edited = id(plan) in self._edited
        outputs = self._run_edited(scheduler, plan, stage, inputs) if is_edited else scheduler.run(stage, **inputs)
        if plan is self.last_plan:
            self._iteration += 1
            self._rows_run.clear()
        return outputs

    def _run_edited(
        self, scheduler: Scheduler, plan: Plan, stage: Stage, inputs: Mapping[str, Array]
    ) -> Mapping[str, Buffer]:
        edited = self._edited[id(plan)]
        plan = self._originals[id(plan)]
        specs = survey(plan, {name: spec_of(values) for name, values in inputs.items()})
        iteration = self._iteration if plan.traits.in_loop else 0
        stretches = {}
        for target in edited.targets:
            first_branch = self._rows_run[plan.stage, target.pond]
            found = _stretches(plan, target, specs, _sequences(plan, inputs), iteration, first_branch)
            if parts_of(target, found):
                _check_rows(plan, target, specs, found)
                self._applied.add(target.edit)
            stretches[target.pond, target.first_token] = found
        self._rows_run.update({(plan.stage, pond): len(found) for (pond, _), found in stretches.items()})
        outputs = edited.run(scheduler, stage, inputs, lambda target: stretches[target.pond, target.first_token])
        edited.raise_failure()
        for name in edited.kept:
            key = name if _is_denoising_step(plan) else f"{plan.stage}/{name}"
            runs = self._recorded.setdefault(key, {}).setdefault(iteration, [])
            runs.append(outputs[name].numpy().astype(np.float32))
        return outputs

    def ponds(self) -> dict[str, np.ndarray]:
        """Give each kept pond as [iterations, branches, tokens, channels], or with a height and width for tokens."""
        return {name: np.stack([_side_by_side(runs) for runs in by.values()]) for name, by in self._recorded.items()}

    def _matches(self, place: Place) -> dict[int, list[str]]:
        """Find a place's names in each plan. Without a stage it means the denoiser's ponds, if any of those match."""
        plans = {key: plan for key, plan in self._originals.items() if place.stage in (None, plan.stage)}
        found = {key: names for key, plan in plans.items() if (names := matched_names(plan, place))}
        return {key: names for key, names in found.items() if plans[key].traits.is_main_denoiser} or found

    def _targets(self, plan: Plan, edit: Edit, names: Sequence[str]) -> list[Target]:
        """Fit an edit to a plan. Leave out the targets of which it can select nothing, however long the prompt is."""
        targets = []
        iterations = overlap(edit.place.iteration.indexes(), range(self.iterations if plan.traits.in_loop else 1))
        for target in targets_of(plan, edit, names, partial(self._join_runs, plan)) if iterations else ():
            largest = _stretches(plan, target, plan.specs, _largest_sequences(plan), iterations.start, 0)
            if not any(overlap(each.selected(edit.place), each.positions) for each in _possible(plan, largest[0])):
                continue
            # Otherwise the count of selected tokens is known only in the run.
            can_count = edit.place.token.has_fixed_length
            is_whole_pond = can_count and target.is_by_token and not has_just_the_selected(target, largest[0])
            is_prefix = plan.traits.denoises and not plan.traits.in_loop
            if is_whole_pond and is_prefix and not (edit.place.stage or target.is_dump):
                continue  # such an array is the denoising step's
            self._check_table(plan, target, iterations)
            if can_count and _has_fixed_shapes(plan):
                _check_rows(plan, target, plan.specs, largest)
            targets.append(target)
        return targets

    def _check_table(self, plan: Plan, target: Target, selected: range) -> None:
        if target.table is None:
            return
        edit = target.edit
        iterations, branches, *_ = target.table.shape
        if plan.traits.in_loop and (iterations > 1 or target.is_dump) and iterations < selected.stop:
            raise edit.refusal(f"it has values for {iterations} iterations, and needs them for {selected.stop}.")
        if plan.traits.denoises and branches not in (1, self.branches):
            raise edit.refusal(f"it has values for {branches} guidance branches, and this run has {self.branches}.")

    def _join_runs(self, plan: Plan, edit: Edit, runs: Mapping[str, Mapping[int, np.ndarray]]) -> np.ndarray | None:
        """Arrange a dump's runs of this plan's stage by iteration and branch."""
        arrays = list(runs.get(plan.stage, {}).values())
        if not arrays:
            return None
        if len({(array.ndim, array.shape[-1:]) for array in arrays}) > 1 or arrays[0].ndim < 2:
            raise edit.refusal("the dump's runs have different shapes.")
        takes_turns = plan.traits.denoises and len(arrays[0]) == 1 and not plan.having("cache")
        each = (self.branches if takes_turns else 1) if plan.traits.in_loop else len(arrays)
        by_iteration = [_side_by_side(arrays[first : first + each]) for first in range(0, len(arrays), each)]
        if len({array.shape for array in by_iteration}) > 1:
            raise edit.refusal("the dump is of a run with other guidance branches.")
        stacked = np.stack(by_iteration)
        return stacked.reshape(*stacked.shape[:2], -1, stacked.shape[-1])

    def _refuse_idle(self, applied: set[Edit]) -> None:
        for edit in self.edits:
            if edit in applied:
                continue
            if edit.place.iteration.start >= self.iterations or not edit.place.iteration.indexes():
                raise edit.refusal(f"it selects no iteration. This run has 0 to {self.iterations - 1}.")
            if edit.place.token == edit.place.iteration == EVERY:
                raise edit.refusal("the file has values for none of the ponds that it matches.")
            raise edit.refusal("those ponds hold no such token in such an iteration.")


def _is_denoising_step(plan: Plan) -> bool:
    return plan.traits.is_main_denoiser and plan.traits.in_loop


def _has_fixed_shapes(plan: Plan) -> bool:
    return not any(any(pond.axes) for pond in plan.having("input"))


def _possible(plan: Plan, largest: Stretch) -> Iterator[Stretch]:
    """Yield a stretch for each length of prompt that the plan has room for."""
    if plan.traits.in_loop and plan.having("cache"):
        for length in range(largest.prompt_tokens, 0, -1):
            yield largest._replace(positions=range(length, length + len(largest.positions)), prompt_tokens=length)
    elif plan.having("cache") or not _has_fixed_shapes(plan):
        for length in range(len(largest.positions), 0, -1):
            yield largest._replace(positions=range(length), prompt_tokens=length)
    else:
        yield largest


def _sequences(plan: Plan, inputs: Mapping[str, Array]) -> list[tuple[int, int]]:
    """Give each row's first position and the length of its cached prefix, in a run that has one."""
    tables = {step.reads[-1] for step in cache_steps(plan)}
    return [(row.start, row.end) for table in tables for row in rows_of(Buffer.of(inputs[table]).numpy())]


def _largest_sequences(plan: Plan) -> list[tuple[int, int]]:
    lengths = {pond.shape[2] for pond in plan.having("cache")}
    return [(length if plan.traits.in_loop else 0, length) for length in lengths]


def _stretches(
    plan: Plan,
    target: Target,
    specs: Mapping[str, Spec],
    sequences: Sequence[tuple[int, int]],
    iteration: int,
    first_branch: int,
) -> list[Stretch]:
    """Give a stretch for each row of a pond. A sequence with no prompt in it counts as being all prompt."""
    shape = specs[target.pond].shape
    tokens = tokens_in(shape)
    stretches = []
    for row in range(prod(shape[:-1]) // tokens):
        alone = (0, plan.prompt_tokens or _landmark_tokens(plan, target, specs))
        origin, prompt_tokens = sequences[min(row, len(sequences) - 1)] if sequences else alone
        first = origin + target.first_token
        positions = range(first, first + tokens)
        stretches.append(Stretch(row * tokens, positions, prompt_tokens, origin, iteration, first_branch + row))
    return stretches


def _landmark_tokens(plan: Plan, target: Target, specs: Mapping[str, Spec]) -> int:
    return sum(tokens_in(specs[pond].shape) for pond in ponds_of(plan, target.name))


def _check_rows(plan: Plan, target: Target, specs: Mapping[str, Spec], stretches: Sequence[Stretch]) -> None:
    """Refuse an array that has neither a row for each selected token nor one for each of the pond's."""
    if target.table is None or not target.is_by_token or has_just_the_selected(target, stretches[0]):
        return
    _, branches, rows, _ = target.table.shape
    tokens = _landmark_tokens(plan, target, specs)
    may_be_padded = branches > 1 and len(stretches) == 1  # to the longest branch
    if rows < tokens or (rows > tokens and not may_be_padded):
        advice = "" if plan.traits.in_loop else f" Start it with denoise/ to leave the {plan.stage} alone."
        advice = advice if plan.traits.denoises and not target.edit.place.stage else ""
        raise target.edit.refusal(f"its values have {rows} rows, and {plan.stage}/{target.name} {tokens}.{advice}")


def _side_by_side(runs: Sequence[np.ndarray]) -> np.ndarray:
    """Join the runs of one iteration as its branches. A branch with fewer tokens ends in zeros."""
    largest = np.max([run.shape for run in runs], axis=0)
    gaps = [[(0, 0), *((0, int(gap)) for gap in (largest - run.shape)[1:])] for run in runs]
    return np.concatenate([np.pad(run, gap) for run, gap in zip(runs, gaps, strict=True)])
