"""Checks a plan against the laws before anything is allocated."""

from jiuzhang_cli.engine.levels import survey
from jiuzhang_cli.engine.machine import MACHINES
from jiuzhang_cli.engine.plan import Plan, PlanError, Step


def verify(plan: Plan) -> Plan:
    if len(plan.pond) != len(plan.ponds):
        raise PlanError(f"Two ponds of the {plan.stage} plan share a name.")
    for pond in plan.having("weight"):
        if pond.domain != plan.domain:
            raise PlanError(f"Weight {pond.name} belongs to domain {pond.domain}, not to {plan.domain}.")
    written: set[str] = set()
    for step in plan.steps:
        _check_logistics(plan, step)
        _check_isolation(plan, step)
        if step.write in written:
            raise PlanError(f"{step} writes pond {step.write} a second time.")
        written.add(step.write)
    settled = {pond.name for pond in plan.ponds if pond.steady or pond.role == "weight"}
    for step in plan.steps[: plan.prologue]:
        if not settled.issuperset(step.reads):
            raise PlanError(f"{step} is in the prologue, but reads a pond that changes from run to run.")
        settled.add(step.write)
    for pond in plan.having("output"):
        if pond.name not in written:
            raise PlanError(f"No step fills the output pond {pond.name}.")
    survey(plan, {pond.name: pond.spec for pond in plan.having("input")})
    return plan


def _check_logistics(plan: Plan, step: Step) -> None:
    if step.machine not in MACHINES:
        raise PlanError(f"{step} names no registered machine.")
    if step.action != MACHINES[step.machine].action:
        raise PlanError(f"{step} is marked {step.action}, but its machine's action is another.")
    if not _is_plain(step.attributes):
        raise PlanError(f"{step} has an attribute that is not plain data.")
    for name in (*step.reads, step.write):
        if name not in plan.pond:
            raise PlanError(f"{step} names the undeclared pond {name}.")


def _check_isolation(plan: Plan, step: Step) -> None:
    role = plan.pond[step.write].role
    if role not in (("cache",) if step.action == "update_cache" else ("scratch", "output")):
        raise PlanError(f"{step} may not write the {role} pond {step.write}.")
    if role == "cache" and step.reads[0] != step.write:
        raise PlanError(f"{step} must append to the cache that it reads, {step.reads[0]}.")
    if any(plan.pond[name].role == "cache" for name in step.reads) and plan.pond[step.reads[-1]].role != "input":
        raise PlanError(f"{step} touches a cache, so its last read must be an input of slots and lengths.")


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, bool | int | float | str)
