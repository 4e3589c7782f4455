"""Changing a run, as a pass over its plan before lowering: keep a pond, add steps after one, or start from one.

Each function takes a pond's own name or a landmark's. The result is a plan like any other, so the five laws hold.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import NamedTuple

from jiuzhang_cli.engine.levels import apply_rule
from jiuzhang_cli.engine.machine import MACHINES
from jiuzhang_cli.engine.plan import Attributes, Plan, Pond, Step, unused_name
from jiuzhang_cli.engine.verifier import verify

# A step that has others added after it writes a pond with this ending. The last of those others takes its name.
UNEDITED = ".unedited"
TOKEN_AXIS = 1


class Addition(NamedTuple):
    """A step that turns a pond's values into others of the same shape. It reads them, and then its `inputs`."""

    machine: str
    inputs: tuple[Pond, ...] = ()
    attributes: Attributes = ()


def names_in(plan: Plan) -> list[str]:
    """List all that can be kept or changed: the landmarks, and then each pond that a step writes, but for caches."""
    written = [step.write for step in plan.steps if step.action != "update_cache"]
    return list(dict.fromkeys([*plan.landmark, *written]))


def ponds_of(plan: Plan, name: str) -> tuple[str, ...]:
    """Give the ponds that hold what has this name. Several hold runs of its tokens, in order."""
    return plan.landmark[name].ponds if name in plan.landmark else (name,)


def keep(plan: Plan, names: Iterable[str]) -> Plan:
    """Make an output pond of each name, so that no backend fuses it away, drops it or reuses its memory.

    A landmark gets a step that copies it. Later steps read the copy, just as they would read an edit.
    """
    names = list(dict.fromkeys(names))
    if not names:
        return plan
    plan = written_out(plan, names)
    ponds = dict(plan.pond)
    places = {step.write: index for index, step in enumerate(plan.steps)}
    copies: dict[str, list[Step]] = {}  # by the pond that they follow
    for name in names:
        if name not in ponds:
            pieces = ponds_of(plan, name)
            copy = _copy(pieces, name)
            _declare(ponds, copy)
            copies.setdefault(max(pieces, key=places.__getitem__), []).append(copy)
        ponds[name] = ponds[name]._replace(role="output")
    steps = []
    moved: dict[str, str] = {}
    for step in plan.steps:
        steps.append(step.renamed(moved))
        for copy in copies.get(step.write, ()):
            steps.append(copy.renamed(moved))
            if len(copy.reads) == 1:
                moved[step.write] = copy.write
    landmarks = tuple(landmark.renamed(moved) for landmark in plan.landmarks)
    return verify(replace(plan, ponds=tuple(ponds.values()), steps=tuple(steps), landmarks=landmarks))


def add_after(plan: Plan, additions: Mapping[str, Sequence[Addition]]) -> Plan:
    """Run these steps, in order, after each of these ponds. The pond then holds the last one's result.

    Take a landmark's ponds from `ponds_of`, in a plan that has been `written_out` for it.
    """
    if not additions:
        return plan
    ponds = dict(plan.pond)
    steps = []
    for step in plan.steps:
        name = step.write
        for addition in additions.get(name, ()):
            earlier = unused_name(name + UNEDITED, ponds)
            ponds[earlier] = Pond(earlier, "scratch", ponds[name].spec)
            ponds.update((pond.name, pond) for pond in addition.inputs)
            steps.append(step._replace(write=earlier))
            reads = (earlier, *(pond.name for pond in addition.inputs))
            step = Step(MACHINES[addition.machine].action, addition.machine, reads, name, addition.attributes)
        steps.append(step)
    return verify(replace(plan, ponds=tuple(ponds.values()), steps=tuple(steps)))


def start_from(plan: Plan, pond: str, axes: tuple[str | None, ...]) -> Plan:
    """Make a pond an input with these named dimensions, and drop each step that the outputs then do not need."""
    needed = {output.name for output in plan.having("output")} - {pond}
    steps = []
    for step in reversed(plan.steps):
        if step.write in needed and step.write != pond:
            steps.append(step)
            needed.update(step.reads)
    ponds = {each.name: each for each in plan.ponds if each.role != "cache" or each.name in needed}
    ponds[pond] = ponds[pond]._replace(role="input", axes=axes)
    return verify(plan.with_steps(reversed(steps), ponds.values()))


def keeping(is_wanted: Callable[[str], bool]) -> Callable[[Plan], Plan]:
    """Make a pass that keeps whichever of a plan's names are wanted, for a session's `rewrite`."""
    return lambda plan: keep(plan, filter(is_wanted, names_in(plan)))


def written_out(plan: Plan, names: Iterable[str]) -> Plan:
    """Add the steps that write these landmarks' ponds, where the plan takes a shortcut past them."""
    ponds = dict(plan.pond)
    longhands: dict[str, Sequence[Step]] = {}  # by the pond whose step they replace
    for landmark in filter(None, map(plan.landmark.get, names)):
        if landmark.longhand and landmark.ponds[0] not in ponds:
            longhands[landmark.longhand[-1].write] = landmark.longhand
            for step in landmark.longhand[:-1]:
                _declare(ponds, step)
    if not longhands:
        return plan
    steps = [each for step in plan.steps for each in longhands.get(step.write, [step])]
    return verify(replace(plan, ponds=tuple(ponds.values()), steps=tuple(steps)))


def _copy(pieces: tuple[str, ...], name: str) -> Step:
    if len(pieces) > 1:
        return Step("concat", "concat", pieces, name, (("axis", TOKEN_AXIS),))
    return Step("copy", "take", pieces, name, (("axis", -1), ("start", 0), ("end", None)))


def _declare(ponds: dict[str, Pond], step: Step) -> None:
    written = apply_rule(step, tuple(ponds[name].spec for name in step.reads))
    ponds[step.write] = Pond(step.write, "scratch", written)


_RUN = r" *[0-9]{1,9}(?:-[0-9]{1,9})? *"
# A whole dotted part, such as [10-20] or [3,12]. Digits alone, as in [01], stay a set of characters.
NUMBERS = re.compile(rf"(?<=\.)\[(?![0-9]+\])({_RUN}(?:,{_RUN})*)\](?=\.|\Z)")


def fits_glob(name: str, glob: str) -> bool:
    """Match as a shell does, except that brackets may hold numbers. To a shell, [10-20] means just 0, 1 or 2."""
    listed = NUMBERS.search(glob)
    if not listed:
        return fnmatchcase(name, glob)
    if not fnmatchcase(name, NUMBERS.sub("*", glob)):  # so that a glob with many brackets is no slower
        return False
    runs = [[int(end) for end in run.split("-")] for run in listed[1].split(",")]
    numbers = {part for part in name.split(".") if part.isdecimal()}
    wanted = [number for number in numbers if any(run[0] <= int(number) <= run[-1] for run in runs)]
    return any(fits_glob(name, glob[: listed.start()] + number + glob[listed.end() :]) for number in wanted)
