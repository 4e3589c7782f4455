"""A plan with its edits as steps, and the inputs that tell those steps what to do in each run."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby
from math import prod
from typing import NamedTuple

import numpy as np

from jiuzhang_cli.editing.language import EVERY, Edit, Place
from jiuzhang_cli.editing.targets import Target
from jiuzhang_cli.editing.values import as_floats
from jiuzhang_cli.engine.buffers import Array, Buffer, spec_of
from jiuzhang_cli.engine.changes import Addition, add_after, keep
from jiuzhang_cli.engine.plan import Plan, Pond, Spec
from jiuzhang_cli.engine.scheduler import Scheduler, Stage
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.machines.elementwise import Operation


class Stretch(NamedTuple):
    """Neighbouring tokens of one sequence, as they lie in a pond during one run."""

    first_row: int  # in the pond, all of whose axes but the last count as rows
    positions: range
    prompt_tokens: int
    origin: int = 0  # the position at which an array of the whole pond starts
    iteration: int | None = None  # of a picture. In text it follows from the position.
    branch: int = 0

    def selected(self, place: Place) -> range:
        """Give the positions that a place selects in this sequence, whether or not they are in this stretch."""
        positions = place.token.indexes(self.prompt_tokens)
        iterations = place.iteration.indexes()
        if self.iteration is not None:
            return positions if self.iteration in iterations else range(0)
        if not iterations:
            return range(0)
        # Iteration 0 reads the prompt, and each later one the token that the one before it chose.
        first = self.prompt_tokens + iterations.start - 1 if iterations.start else 0
        return overlap(positions, range(first, self.prompt_tokens + iterations.stop - 1))

    def rows(self, positions: range) -> slice:
        return _shifted(positions, self.first_row - self.positions.start)


class Part(NamedTuple):
    """The tokens of one stretch that an edit changes."""

    stretch: Stretch
    positions: range


class _Feeding(NamedTuple):
    """A target whose step needs new inputs for each run, and the names of those."""

    target: Target
    chosen: str
    values: str | None  # unless they are constant


class EditedPlan:
    """A plan with a step added for each target, and with the named ponds kept.

    Each input costs a run some time, so steps share them where they can. `layouts` tells apart ponds of one shape whose
    rows stand for different tokens.
    """

    def __init__(
        self, plan: Plan, targets: Sequence[Target], kept: Sequence[str], layouts: Mapping[str, object] | None = None
    ) -> None:
        self.targets = targets
        self.kept = kept
        self._constants = _constant_tables(targets)
        self._failure: UsageError | None = None
        self._feedings: dict[object, _Feeding] = {}
        rows_used = Counter[str]()
        additions: dict[str, list[Addition]] = {}
        for index, target in enumerate(targets):
            *rows, width = target.shape
            place = target.edit.place
            if target.is_constant:
                name = _constants_name(target)
                values, row = table_input(name, spec_of(self._constants[name])), rows_used[name]
                rows_used[name] += 1
                layout = (*rows, target.first_token, (layouts or {}).get(target.pond))
                sort: object = (place.head, place.token, place.iteration, target.groups, layout)
            else:
                values = table_input(f"edit.{index}.values", Spec((prod(rows), width)), is_late=target.table is None)
                row, sort = None, index
            own = _Feeding(target, f"edit.{index}.chosen", None if target.is_constant else values.name)
            chosen = table_input(
                self._feedings.setdefault(sort, own).chosen, Spec((prod(rows), target.groups), "int64")
            )
            additions.setdefault(target.pond, []).append(edit_step(target.edit.operation, values, chosen, row))
        self.plan = keep(add_after(plan, additions), kept)

    def run(
        self,
        scheduler: Scheduler,
        stage: Stage,
        inputs: Mapping[str, Array],
        stretches_of: Callable[[Target], Sequence[Stretch]],
    ) -> Mapping[str, Buffer]:
        """Run the stage of this plan. If an edit's function fails, the run goes on, and `raise_failure` tells."""
        if stage.late_inputs:
            raise UsageError("An `edit`'s function cannot use the model that is calling it.")
        given: dict[str, Array] = {**inputs, **self._constants}
        for target, chosen_name, values_name in self._feedings.values():
            stretches = stretches_of(target)
            parts = parts_of(target, stretches)
            rows = stretches[-1].rows(stretches[-1].positions).stop
            chosen = given[chosen_name] = np.zeros((rows, target.groups), np.int64)
            for stretch, positions in parts:
                chosen[stretch.rows(positions), target.chosen_groups] = 1
            if values_name:
                given[values_name] = _values(target, parts, rows)
            if values_name and target.table is None:
                stage.late_inputs[values_name] = partial(self._call, target, parts)
        try:
            return scheduler.run(stage, **given)
        finally:
            stage.late_inputs.clear()

    def raise_failure(self) -> None:
        if failure := self._failure:
            self._failure = None
            raise failure

    def _call(self, target: Target, parts: Sequence[Part], pond: Buffer, values: Buffer) -> None:
        """Give the edit's function a copy of what it selects, and put what that returns into the step's values.

        Guidance branches go to it together, unless they have different counts of selected tokens.
        """
        rows = pond.numpy().reshape(-1, pond.shape[-1]).astype(np.float32)
        for _, alike in groupby(parts, key=lambda part: len(part.positions)):
            indexes = np.array([np.arange(len(rows))[stretch.rows(positions)] for stretch, positions in alike])
            if indexes.size == len(rows) and target.edit.place.token == EVERY:
                indexes = indexes.reshape(pond.shape[:-1])
            try:
                rows[indexes, target.channels] = _returned(target.edit, rows[indexes, target.channels])
            except UsageError as error:
                self._failure = self._failure or error
        values.write(rows)


def edit_step(operation: Operation, values: Pond, chosen: Pond, row: int | None = None) -> Addition:
    return Addition("edit", (values, chosen), (("operation", operation), ("row", row)))


def table_input(name: str, largest: Spec, is_late: bool = False) -> Pond:
    """Declare an input of which a run may have fewer rows."""
    return Pond(name, "input", largest, axes=(name, None), is_late=is_late)


def parts_of(target: Target, stretches: Sequence[Stretch]) -> list[Part]:
    """Find what an edit changes in these stretches. An array with a row for each token leaves any later ones alone."""
    parts = []
    for stretch in stretches:
        positions = overlap(stretch.selected(target.edit.place), stretch.positions)
        if target.is_by_token:
            positions = overlap(positions, covered(target, stretch))
        if positions:
            parts.append(Part(stretch, positions))
    return parts


def has_just_the_selected(target: Target, stretch: Stretch) -> bool:
    """Say whether an array has a row for each selected token. Otherwise it has one for each of the pond's."""
    assert target.table is not None
    selected = stretch.selected(target.edit.place)
    return not target.is_dump and target.table.shape[2] == selected.stop - selected.start


def covered(target: Target, stretch: Stretch) -> range:
    """Give the positions that the rows of an array stand for."""
    assert target.table is not None
    first = stretch.selected(target.edit.place).start if has_just_the_selected(target, stretch) else stretch.origin
    return range(first, first + target.table.shape[2])


def overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


def _shifted(positions: range, by: int) -> slice:
    return slice(positions.start + by, positions.stop + by)


def _constants_name(target: Target) -> str:
    return f"edit.constants_{target.shape[-1]}"


def _constant_tables(targets: Sequence[Target]) -> dict[str, np.ndarray]:
    """Gather the values that are the same for every token, in order, into one input for each width."""
    rows: dict[str, list[np.ndarray]] = {}
    for target in targets:
        if target.is_constant and target.table is not None:
            row = np.zeros(target.shape[-1], np.float32)
            row[target.channels] = target.table.ravel()
            rows.setdefault(_constants_name(target), []).append(row)
    return {name: np.stack(own) for name, own in rows.items()}


def _values(target: Target, parts: Sequence[Part], rows: int) -> np.ndarray:
    """Lay an edit's values out as the pond's rows are. A function's come later."""
    values = np.zeros((rows, target.shape[-1]), np.float32)
    if target.table is not None:
        iterations, branches, *_ = target.table.shape
        for stretch, positions in parts:
            table = target.table[min(stretch.iteration or 0, iterations - 1), min(stretch.branch, branches - 1)]
            own = table[_shifted(positions, -covered(target, stretch).start)] if target.is_by_token else table
            values[stretch.rows(positions), target.channels] = own
    return values


def _returned(edit: Edit, selected: np.ndarray) -> np.ndarray:
    """Call an edit's function. One that returns nothing has changed the array in place."""
    assert edit.function
    try:
        returned = edit.function(selected)
    except Exception as error:
        raise edit.refusal(f"it raised {type(error).__name__}: {error}") from error
    result = selected if returned is None else as_floats(returned)
    if result is not None:
        with suppress(ValueError):
            return np.broadcast_to(result, selected.shape)
    found = type(returned).__name__ if result is None else list(result.shape)
    raise edit.refusal(f"it was given an array of {list(selected.shape)}, and returned {found}.")
