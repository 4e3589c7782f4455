"""Fusing steps: wherever some form the tree of a fused machine, one step of that machine takes their place."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from itertools import chain
from typing import Any

from jiuzhang_cli.engine.plan import Plan, Step
from jiuzhang_cli.machines.fused import FUSIONS, USUAL_FUSIONS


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
