"""A plan's steps, gathered by the layer that they belong to, so that a table or a picture can show a stack once."""

import re
from itertools import groupby
from typing import NamedTuple

from jiuzhang_cli.engine.machine import MACHINES
from jiuzhang_cli.engine.plan import Plan, Shape, Step

NUMBERED_LAYER = re.compile(r"(?P<stack>.*?)\.\d+(?=\.|$)")
# What passes add to a name, where the builder adds a machine's.
PASS_ENDINGS = ("shared", "slab", "source", "kept", "unedited")
HOISTED = "(hoisted)"


class Place(NamedTuple):
    """Where a step stands in its model."""

    layer: str  # such as `model.layers.7`, or outside any the module, such as `conv_in`
    stack: str  # such as `model.layers.*`, if the layer is one of several like ones in a row
    pond: str  # the name of what it writes, with a star for the number of such a layer
    group: str  # its sublayer if its layer is in a stack, and otherwise its layer


def module_of(plan: Plan, pond: str) -> str:
    """Drop the endings that only say which machine wrote a pond: `mlp.down_proj.add` is of `mlp.down_proj`."""
    parts = pond.split(".")
    while len(parts) > 1 and _is_ending(parts[-1]) and ".".join([*parts, "weight"]) not in plan.pond:
        parts.pop()
    return ".".join(parts)


def _is_ending(part: str) -> bool:
    """Tell whether this part of a pond's name was added by a machine or a pass, and so names no module.

    An attention's pond is named after its module, so a part called `attention` is a module too.
    """
    word = re.sub(r"_\d+$", "", part)
    return word in PASS_ENDINGS or (word in MACHINES and MACHINES[word].kind != "attention")


def _layer_of(plan: Plan, pond: str) -> str:
    numbered = NUMBERED_LAYER.match(pond)
    return numbered[0] if numbered else module_of(plan, pond)


def places(plan: Plan) -> list[Place]:
    """Give each step's place.

    Layers form a stack if they follow one another and start from the same shape, so a UNet's blocks stay apart.
    """
    steps = plan.steps[plan.prologue :]
    # Some steps' names say nothing of where they stand, so they go with a neighbour.
    leaders = [step.write for step in steps]
    for index, step in enumerate(steps[1:], 1):
        if step.write in plan.landmark:
            leaders[index] = leaders[index - 1]
    for index in reversed(range(len(steps) - 1)):
        if _only_joins(steps[index]):
            leaders[index] = leaders[index + 1]
    stacks = _stacks(plan, [(_layer_of(plan, leader), step) for leader, step in zip(leaders, steps, strict=True)])

    found = [Place(HOISTED, "", step.write, HOISTED) for step in plan.steps[: plan.prologue]]
    for leader, step in zip(leaders, steps, strict=True):
        layer = _layer_of(plan, leader)
        if stack := stacks.get(layer):
            sublayer = ".".join(_starred(leader).split(".")[: stack.count(".") + 2])
            found.append(Place(layer, stack, _starred(step.write), sublayer))
        else:
            found.append(Place(layer, "", step.write, layer))
    return found


def _starred(pond: str) -> str:
    return NUMBERED_LAYER.sub(r"\g<stack>.*", pond, count=1)


def _only_joins(step: Step) -> bool:
    """Tell a step that prepares the next one's input. It is named after an earlier layer, and has another shape."""
    is_unnamed = re.search(r"\.concat(_\d+)?$", step.write)
    return step.action == "concat" and bool(is_unnamed or len(set(step.reads)) == 1)


def _stacks(plan: Plan, steps: list[tuple[str, Step]]) -> dict[str, str]:
    """Give the stack of each layer that is in one."""
    first_shapes: dict[str, Shape] = {}
    has_sublayers = set()
    for layer, step in steps:
        first_shapes.setdefault(layer, plan.specs[step.write].shape[2:])  # whatever the rows and tokens
        if module_of(plan, step.write) != layer:
            has_sublayers.add(layer)
    numbered = [layer for layer in first_shapes if layer in has_sublayers and NUMBERED_LAYER.fullmatch(layer)]
    stacks: dict[str, str] = {}
    for stack, members in groupby(numbered, key=lambda layer: layer.rpartition(".")[0]):
        layers = list(members)
        shapes = {first_shapes[layer] for layer in layers}
        if len(shapes) == 1 and (len(layers) > 1 or len(numbered) == 1):
            stacks |= dict.fromkeys(layers, f"{stack}.*")
    return stacks


def in_running_order(names: list[str], found: list[Place]) -> list[str]:
    """List once each of the names that the steps are given. What only later layers have goes where it runs in those."""
    order: list[str] = []
    for index, name in enumerate(names):
        if name not in order:
            is_within_a_layer = index and found[index].stack and found[index].layer == found[index - 1].layer
            order.insert(order.index(names[index - 1]) + 1 if is_within_a_layer else len(order), name)
    return order


class Group(NamedTuple):
    name: str
    stack: str
    steps: list[int]  # their indexes in the plan
    shown: int  # the step whose pond stands for the group


def groups(plan: Plan) -> list[Group]:
    """Gather the steps by `Place.group`, in running order."""
    found = places(plan)
    members: dict[str, list[int]] = {name: [] for name in in_running_order([place.group for place in found], found)}
    for index, place in enumerate(found):
        members[place.group].append(index)
    return [Group(name, found[steps[0]].stack, steps, _shown(plan, found, steps)) for name, steps in members.items()]


def _shown(plan: Plan, found: list[Place], indexes: list[int]) -> int:
    """Pick a lone module's own output, or else the last pond of the group's first layer that is no cache."""
    layer = found[indexes[0]].layer
    own = [index for index in indexes if found[index].layer == layer and not _only_joins(plan.steps[index])] or indexes
    if all(module_of(plan, plan.steps[index].write) == layer for index in own):
        return next((index for index in own if plan.steps[index].write == layer), own[0])
    return max(own, key=lambda index: (plan.steps[index].action != "update_cache", index))
