"""Passes for a device whose memory holds its own copy of the weights, in any order and type that suits it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from jiuzhang_cli.engine.machine import MACHINES, selections
from jiuzhang_cli.engine.plan import FLOATS, Plan, Pond, Spec, Step
from jiuzhang_cli.machines.packing import matrix_size


def _join_weights(ponds: dict[str, Pond], names: Sequence[str]) -> str:
    """Add to `ponds` the weight that is these ones end to end, and return its name."""
    first = ponds[names[0]]
    name = f"{first.name}+{len(names) - 1}"
    shape = (sum(ponds[part].shape[0] for part in names), *first.shape[1:])
    ponds[name] = first._replace(name=name, spec=first.spec._replace(shape=shape), parts=tuple(names))
    return name


def _merged_product(ponds: dict[str, Pond], name: str, x: str, weights: Iterable[Sequence[str]]) -> Step:
    """Make a single step for several products of `x`. `weights` has the matrices to join, and then any biases."""
    joined = [_join_weights(ponds, names) for names in weights]
    outputs, _ = matrix_size(ponds[joined[0]].spec)
    ponds[name] = Pond(name, "scratch", Spec((*ponds[x].shape[:-1], outputs)), copies=ponds[x].copies)
    return Step("compute", "linear", (x, *joined), name)


def _routing_ponds(plan: Plan) -> set[str]:
    """Find the experts' scores and scales. They stay in float32, as rounding a near tie would pick another."""
    return {name for step, selection in selections(plan) for name in step.reads[1 : selection.first_read]}


def _siblings(plan: Plan) -> dict[str, list[Step]]:
    """Group the linear steps of a sublayer that apply like weights to the same input, by each one's pond.

    A router has none, as it works in a type of its own.
    """
    groups = defaultdict(list)
    scores = _routing_ponds(plan)
    for step in plan.steps:
        is_projection = step.machine == "linear" and step.write not in scores
        if is_projection and all(plan.pond[name].role == "weight" for name in step.reads[1:]):
            weight = plan.pond[step.reads[1]]
            sublayer = weight.name.rsplit(".", 2)[0]
            layout = weight.spec._replace(shape=weight.shape[1:])
            groups[step.reads[0], len(step.reads), sublayer, layout].append(step)
    return {step.write: group for group in groups.values() for step in group}


def merge_projections(plan: Plan) -> Plan:
    """Join a sublayer's q, k and v, or its gate and up, into one product. Each of q, k and v stays, as a slice."""
    ponds = dict(plan.pond)
    steps = []
    siblings = _siblings(plan)
    for step in plan.steps:
        group = siblings.get(step.write, [])
        if step.machine == "gated_linear":
            merged = f"{step.write}.merged"
            steps.append(_merged_product(ponds, merged, step.reads[0], [step.reads[1:]]))
            steps.append(Step("compute", "swiglu", (merged,), step.write, replaces=step.replaces))
        elif len(group) > 1:
            merged = f"{group[0].write}.merged"
            if step is group[0]:
                matrices_then_biases = zip(*(member.reads[1:] for member in group), strict=True)
                steps.append(_merged_product(ponds, merged, step.reads[0], matrices_then_biases))
            start = sum(ponds[member.write].shape[-1] for member in group[: group.index(step)])
            end = start + ponds[step.write].shape[-1]
            steps.append(Step("copy", "take", (merged,), step.write, (("axis", -1), ("start", start), ("end", end))))
        else:
            steps.append(step)
    return plan.with_steps(steps, ponds.values())


def stack_experts(plan: Plan) -> Plan:
    """Join the experts' matrices into stacks, in which the device itself can pick one."""
    ponds = dict(plan.pond)
    stacked = {}
    for step, selection in selections(plan):
        matrices = step.reads[selection.first_read :]
        if selection.stacked < selection.alternatives:
            each = len(matrices) // selection.alternatives
            stacks = [_join_weights(ponds, matrices[first::each]) for first in range(each)]
            stacked[step] = step._replace(reads=(*step.reads[: selection.first_read], *stacks))
    return plan.with_steps([stacked.get(step, step) for step in plan.steps], ponds.values())


def set_arithmetic(plan: Plan, dtype: str) -> Plan:
    """Make products and attention work in `dtype`, and all else in float32, the residual stream included.

    A pond is narrowed only where that loses nothing more: its values were just rounded, or are about to be.
    """
    scores = _routing_ponds(plan)
    # A recurrent state stays in float32, as errors in it would add up.
    caches = {pond.name for pond in plan.having("cache") if pond.state_kind != "recurrent"}
    rounded: set[str] = set()
    read_narrow: set[str] = set()
    read_wide: set[str] = set()
    for step in plan.steps:
        is_heavy = MACHINES[step.machine].kind in ("product", "attention")
        narrows = (is_heavy or step.write in caches) and step.write not in scores
        if narrows or (step.action == "copy" and step.reads[0] in rounded):
            rounded.add(step.write)
        for name in step.reads:
            readers = read_narrow if narrows and name not in scores else read_wide
            readers.add(name)

    def is_narrow(pond: Pond) -> bool:
        if pond.role == "scratch":
            return pond.name in rounded or pond.name not in read_wide
        return pond.name in caches or (pond.role == "weight" and pond.name in read_narrow)

    floats = {pond.name for pond in plan.ponds if pond.dtype in FLOATS}
    routers = {step.reads[1] for step in plan.steps if step.write in scores}
    dtypes = {name: dtype for name in floats if is_narrow(plan.pond[name])}
    dtypes |= dict.fromkeys(routers & floats, "float32")
    return replace(plan.with_dtypes(dtypes), arithmetic=dtype)
