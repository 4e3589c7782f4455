"""Passes that suit any device, such as fusing steps. Each takes a plan and gives an equivalent one."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

from jiuzhang_cli.engine.machine import MACHINES
from jiuzhang_cli.engine.plan import Plan, Pond, Step
from jiuzhang_cli.engine.verifier import verify
from jiuzhang_cli.machines.fused import FUSIONS, USUAL_FUSIONS


def rewritten(plan: Plan, *passes: Callable[[Plan], Plan]) -> Plan:
    """Apply each pass in turn. Every change is verified before the next pass sees it."""
    for rewrite in passes:
        plan = verify(rewrite(plan))
    return plan


def drop_unread(plan: Plan) -> Plan:
    """Remove the steps that no output or cache depends on."""
    needed = {pond.name for pond in plan.ponds if pond.role in ("output", "cache")}
    kept = []
    for step in reversed(plan.steps):
        if step.write in needed:
            kept.append(step)
            needed.update(step.reads)
    if len(needed) == len(plan.ponds):
        return plan
    return plan.with_steps(reversed(kept))


def widen_vectors(plan: Plan) -> Plan:
    """Hold norm weights and biases in float32, so that only matrices have a choice of type."""
    vectors = [pond for pond in plan.having("weight") if pond.capacity == pond.spec.shape[0]]
    return plan.with_dtypes({pond.name: "float32" for pond in vectors})


def hoist(plan: Plan) -> Plan:
    """Move what depends only on steady inputs, such as cross-attention's keys and values, into the prologue."""
    steady = {pond.name for pond in plan.ponds if pond.steady}
    if not steady:
        return plan
    weights = {pond.name for pond in plan.having("weight")}
    prologue = []
    rest = []
    for step in plan.steps:
        activations = set(step.reads) - weights
        if activations and activations <= steady:
            steady.add(step.write)
            prologue.append(step)
        else:
            rest.append(step)
    return replace(plan, steps=(*prologue, *rest), prologue=len(prologue))


def share_rows(plan: Plan) -> Plan:
    """Compute on one row alone until the guidance branches, which start as copies of it, differ."""
    if not any(step.action == "concat" and _repeats_a_row(plan, step) for step in plan.steps):
        return plan
    ponds = dict(plan.pond)
    steps = []
    one_row_of: dict[str, str] = {}  # for a pond whose rows are all equal, the pond that holds one of them
    expanded: set[str] = set()  # those of them that a step has needed in full
    for step in plan.steps:
        if _repeats_a_row(plan, step):
            one_row_of[step.write] = step.reads[0]
        elif _keeps_rows_equal(plan, step, one_row_of):
            shared = _one_row(plan.pond[step.write])
            ponds[shared.name] = shared
            one_row_of[step.write] = shared.name
            steps.append(step.renamed(one_row_of))
        else:
            for name in step.reads:
                if name in one_row_of and name not in expanded:
                    copies = (one_row_of[name],) * ponds[name].shape[0]
                    steps.append(Step("concat", "concat", copies, name, (("axis", 0),)))
                    expanded.add(name)
            steps.append(step)
    return plan.with_steps(steps, ponds.values())


def _repeats_a_row(plan: Plan, step: Step) -> bool:
    out = plan.pond[step.write]
    if step.action != "concat" or step.options["axis"] != 0 or out.role != "scratch":
        return False
    return step.reads == step.reads[:1] * out.shape[0]


def _keeps_rows_equal(plan: Plan, step: Step, one_row_of: Mapping[str, str]) -> bool:
    if not MACHINES[step.machine].rowwise or plan.pond[step.write].role != "scratch":
        return False
    others = [plan.pond[name] for name in step.reads if name not in one_row_of]
    return len(others) < len(step.reads) and all(pond.role == "weight" or pond.shape[0] == 1 for pond in others)


def _one_row(pond: Pond) -> Pond:
    rows, *rest = pond.shape
    return pond._replace(name=f"{pond.name}.shared", spec=pond.spec._replace(shape=(1, *rest)), copies=rows)


def fuse(plan: Plan, only: Collection[str] = USUAL_FUSIONS) -> Plan:
    """Replace trees of steps with the fused machines named in `only`. Where two would fit, the earlier wins."""
    by_root = defaultdict(list)
    for name in only:
        by_root[FUSIONS[name][0]].append(name)
    absorbable = _absorbable(plan)
    steps = {step.write: step for step in plan.steps}
    for root in reversed(plan.steps):
        if root.machine not in by_root or root.write not in steps:
            continue
        for name in by_root[root.machine]:
            reads: dict[int, str] = {}
            covered: list[Step] = []
            if _matches(FUSIONS[name], root, absorbable, reads, covered) and _has_one_format(plan, name, reads):
                for absorbed in covered[:-1]:
                    del steps[absorbed.write]
                steps[root.write] = _fused_step(name, reads, covered)
                break
    return plan.with_steps(steps.values())


def _has_one_format(plan: Plan, machine: str, reads: Mapping[int, str]) -> bool:
    """Say whether a gated product's matrices are stored alike, as its kernels need. A GGUF file may mix their types."""
    return machine != "gated_linear" or plan.specs[reads[1]].format == plan.specs[reads[2]].format


def _absorbable(plan: Plan) -> dict[str, Step]:
    """Find the steps whose ponds may vanish, because they are scratch and have a single reader."""
    readers = Counter(chain.from_iterable([step.reads for step in plan.steps]))
    ponds = plan.pond
    return {step.write: step for step in plan.steps if readers[step.write] == 1 and ponds[step.write].role == "scratch"}


def _matches(
    tree: tuple[Any, ...], step: Step, absorbable: Mapping[str, Step], reads: dict[int, str], covered: list[Step]
) -> bool:
    """Say whether `step` is the root of `tree`, and gather the tree's `reads` by index and the steps `covered`."""
    if step.machine != tree[0] or len(step.reads) != len(tree) - 1:
        return False
    for index, pond in enumerate(step.reads, 1):
        branch = tree[index]
        if isinstance(branch, int):
            if reads.setdefault(branch, pond) != pond:
                return False
        elif pond not in absorbable or not _matches(branch, absorbable[pond], absorbable, reads, covered):
            return False
    covered.append(step)
    return True


def _fused_step(machine: str, reads: Mapping[int, str], covered: list[Step]) -> Step:
    ponds = tuple([reads[index] for index in range(len(reads))])
    attributes = tuple([item for step in covered for item in step.attributes])
    replaces = tuple([step.write for step in covered])
    return Step("compute", machine, ponds, covered[-1].write, attributes, replaces)
