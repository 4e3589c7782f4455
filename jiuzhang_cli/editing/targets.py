"""Finding the ponds that an edit names in a plan, and fitting its values to each."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from jiuzhang_cli.declared import suggestion
from jiuzhang_cli.editing.language import ENDLESS, EVERY, Edit, Place
from jiuzhang_cli.editing.values import Values
from jiuzhang_cli.engine.changes import names_in, ponds_of
from jiuzhang_cli.engine.machine import MACHINES
from jiuzhang_cli.engine.plan import Plan, Shape

# Makes one array of a dump's runs of a pond, by stage and by run. It gives None if this plan has no part in them.
JoinRuns = Callable[[Edit, Mapping[str, Mapping[int, np.ndarray]]], np.ndarray | None]


class Target(NamedTuple):
    """One edit of one pond."""

    edit: Edit
    name: str  # that the glob matched
    pond: str
    shape: Shape  # the pond's largest
    first_token: int  # of the pond, among those of its landmark
    groups: int  # that its channels split into: its heads if any are selected, and otherwise 1
    # [iterations, branches, tokens, selected channels], where an axis of 1 serves for all. A function has none.
    table: np.ndarray | None = None
    stored_name: str = ""  # of the pond whose values the edit's file gives it, if the file names ponds

    @property
    def chosen_groups(self) -> slice:
        heads = self.edit.place.head.indexes()
        return slice(heads.start, min(heads.stop, self.groups))

    @property
    def channels(self) -> slice:
        width = self.shape[-1] // self.groups
        return slice(self.chosen_groups.start * width, self.chosen_groups.stop * width)

    @property
    def is_dump(self) -> bool:
        return self.edit.values is not None and self.edit.values.kind == "dump"

    @property
    def is_by_token(self) -> bool:
        """Say whether the table has a row for each token. A dump's does, even if it saw only one."""
        return self.table is not None and (self.table.shape[2] > 1 or self.is_dump)

    @property
    def is_constant(self) -> bool:
        return self.table is not None and prod(self.table.shape[:3]) == 1 and not self.is_dump


def matched_names(plan: Plan, place: Place) -> list[str]:
    """List the names in the plan that fit a place. A pond that fits under two is listed once, as its landmark."""
    names = []
    covered: set[str] = set()
    for name in filter(place.matches, names_in(plan)):
        if name not in covered:
            names.append(name)
            covered.update(ponds_of(plan, name))
    return names


def no_match(place: Place, plans: Sequence[Plan]) -> str:
    """Say that a place names nothing in these plans, and what there is."""
    stages = list(dict.fromkeys(plan.stage for plan in plans))
    if place.stage not in (None, *stages):
        return f"there is no stage {place.stage}. This run has {', '.join(stages)}."
    plans = [plan for plan in plans if place.stage in (None, plan.stage)]
    if any(place.matches(pond.name) for plan in plans for pond in plan.ponds):
        return "that is a weight, an input or a cache. Name a pond that a step computes, such as layers.0.residual."
    main = max(plans, key=lambda plan: plan.traits.in_loop and not plan.traits.assists and bool(plan.landmarks))
    layers = sum(name.endswith(".residual") for name in main.landmark)
    first, _, rest = place.glob.partition(".")
    number = rest.partition(".")[0]
    if layers and first == "layers" and number.isdecimal() and int(number) >= layers:
        return f"it matches no pond, as the layers are 0 to {layers - 1}."
    hint = suggestion(place.glob, [name for plan in plans for name in names_in(plan)], closeness=0.7)
    return f"it matches no pond.{hint or ' `jz trace --dry-run -v` lists them.'}"


def targets_of(plan: Plan, edit: Edit, names: Sequence[str], join_runs: JoinRuns) -> Iterator[Target]:
    """Fit an edit to each of the names that it matched. The plan must have been `written_out` for them."""
    head_widths = {} if edit.place.head == EVERY else _head_widths(plan)
    for name in names:
        stored_name = _stored_name(plan, edit, name, is_alone=len(names) == 1)
        stored = _stored_for(plan, edit, name, stored_name, join_runs) if edit.values else None
        if edit.values and stored is None:
            continue
        first_token = 0
        for pond in ponds_of(plan, name):
            shape = plan.specs[pond].shape
            target = Target(edit, name, pond, shape, first_token, _groups(edit, name, shape, head_widths.get(pond)))
            yield target if stored is None else target._replace(table=_table(target, stored), stored_name=stored_name)
            first_token += tokens_in(shape)


def tokens_in(shape: Shape) -> int:
    """Count the tokens in each row of a pond. A picture's pixels are tokens, a line at a time."""
    return prod(shape[1:-1])


def _head_widths(plan: Plan) -> dict[str, int]:
    """Give the width of a head in each pond that has heads: from the products that feed an attention to its output."""
    widths = {mark.ponds[0]: mark.head_width for mark in plan.landmarks if mark.head_width}
    for step in reversed(plan.steps):
        if step.write in widths and MACHINES[step.machine].kind != "product" and step.machine != "sinusoids":
            widths |= {name: widths[step.write] for name in step.reads if name not in widths}
    return widths


def _groups(edit: Edit, name: str, shape: Shape, head_width: int | None) -> int:
    if edit.place.head == EVERY:
        return 1
    if not head_width or shape[-1] % head_width:
        raise edit.refusal(f"{name} has no heads. Each head's output is in layers.N.heads.")
    heads = shape[-1] // head_width
    wanted = edit.place.head.indexes()
    if not wanted or wanted.start >= heads or heads < wanted.stop < ENDLESS:
        raise edit.refusal(f"the heads of {name} are 0 to {heads - 1}.")
    return heads


def _stored_name(plan: Plan, edit: Edit, name: str, is_alone: bool) -> str:
    """Find what the edit's file calls the pond that serves this name, if it is a file of named ponds."""
    if not edit.values or edit.values.kind not in ("dump", "named"):
        return ""
    spellings = [name, *ponds_of(plan, name)[:1], *(mark.name for mark in plan.landmarks if mark.ponds == (name,))]
    held = edit.values.pond_names
    # A file of one pond may go into any other, as when one layer is given another's values.
    found = next((each for each in spellings if each in held), held[0] if is_alone and len(held) == 1 else None)
    if found is None:
        raise edit.refusal(f"the file has no {name}. It has {', '.join(held[:3])}{', ...' * (len(held) > 3)}.")
    return found


def _stored_for(plan: Plan, edit: Edit, name: str, stored_name: str, join_runs: JoinRuns) -> np.ndarray | None:
    """Pick the edit's array for this name, or give None if it leaves this one alone."""
    values = edit.values
    assert values
    if values.kind == "one":
        return values.arrays[""]
    if values.kind == "layers":
        return _direction_for(plan, edit, values, name)
    if values.kind == "dump":
        return join_runs(edit, values.runs(stored_name))
    return values.arrays.get(f"{plan.stage}/{stored_name}", values.arrays.get(stored_name))


def _direction_for(plan: Plan, edit: Edit, values: Values, name: str) -> np.ndarray | None:
    if name not in plan.landmark:
        raise edit.refusal(f"a control vector goes by layer, as in layers.*.residual, and {name} has none.")
    last = max(map(int, values.arrays))
    if f"layers.{last - 1}.residual" not in plan.landmark:  # llama.cpp ignores one direction past the last layer
        raise edit.refusal(f"the control vector reaches layer {last}, so it is for a model with more layers.")
    return values.arrays.get(name.split(".")[1])


def _table(target: Target, stored: np.ndarray) -> np.ndarray:
    """Give an array all four axes, and just the selected channels."""
    edit = target.edit
    if not np.isfinite(stored).all():
        raise edit.refusal("its values must be finite numbers.")
    array = stored
    width = target.shape[-1]
    selected = len(range(width)[target.channels])
    grid = target.shape[1:-1]
    if len(grid) > 1 and array.shape[-1 - len(grid) : -1] == grid:
        array = array.reshape(*array.shape[: -1 - len(grid)], -1, array.shape[-1])
    if array.size == 1:
        array = np.full(selected, array.item(), np.float32)
    elif array.shape[-1] == width:
        array = array[..., target.channels]
    elif array.shape[-1] == width // target.groups:
        array = np.tile(array, selected // array.shape[-1])
    if array.shape[-1] != selected or array.ndim > 4:
        of_heads = f", and the chosen heads have {selected}" if selected != width else ""
        raise edit.refusal(f"its values are {list(stored.shape)}, but {target.name} has {width} channels{of_heads}.")
    return array.reshape((1,) * (4 - array.ndim) + array.shape)
