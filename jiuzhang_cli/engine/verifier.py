"""Checks a plan against the laws before anything is allocated."""

from jiuzhang_cli.engine.levels import largest_inputs, survey
from jiuzhang_cli.engine.machine import MACHINES
from jiuzhang_cli.engine.plan import Plan, PlanError, Step

_PLAIN_TYPES = (bool, int, float, str, type(None))


def verify(plan: Plan) -> Plan:
    """Check that a plan keeps the laws, and give it back. A plan cannot change, so it is checked only once."""
    if not plan.verified_specs:
        _check_ponds(plan)
        _check_machines(plan)
        _check_names(plan)
        _check_writes(plan)
        _check_cache_steps(plan)
        _check_prologue(plan)
        plan.verified_specs.update(survey(plan, largest_inputs(plan)))
    return plan


def _check_ponds(plan: Plan) -> None:
    if len(plan.pond) != len(plan.ponds):
        raise PlanError(f"Two ponds of the {plan.stage} plan share a name.")
    for pond in plan.having("weight"):
        if pond.domain != plan.domain:
            raise PlanError(f"Weight {pond.name} belongs to domain {pond.domain}, not to {plan.domain}.")


def _check_machines(plan: Plan) -> None:
    for step in plan.steps:
        machine = MACHINES.get(step.machine)
        if machine is None:
            raise PlanError(f"{step} names no registered machine.")
        if step.action != machine.action:
            raise PlanError(f"{step} is marked {step.action}, but its machine's action is another.")
        for _, value in step.attributes:
            if not _is_plain(value):
                raise PlanError(f"{step} has an attribute that is not plain data.")


def _is_plain(value: object) -> bool:
    return isinstance(value, _PLAIN_TYPES) or (isinstance(value, tuple) and all(map(_is_plain, value)))


def _check_names(plan: Plan) -> None:
    declared = set(plan.pond)
    for step in plan.steps:
        if step.write not in declared or not declared.issuperset(step.reads):
            name = next(name for name in (*step.reads, step.write) if name not in declared)
            raise PlanError(f"{step} names the undeclared pond {name}.")


def _check_writes(plan: Plan) -> None:
    """Check that each pond is written at most once, by a step that may, and that every output is written."""
    ponds = plan.pond
    written: set[str] = set()
    for step in plan.steps:
        role = ponds[step.write].role
        writable = ("cache",) if step.action == "update_cache" else ("scratch", "output")
        if role not in writable:
            raise PlanError(f"{step} may not write the {role} pond {step.write}.")
        if step.write in written:
            raise PlanError(f"{step} writes pond {step.write} a second time.")
        written.add(step.write)
    for pond in plan.having("output"):
        if pond.name not in written:
            raise PlanError(f"No step fills the output pond {pond.name}.")


def cache_steps(plan: Plan) -> list[Step]:
    """List the steps that read or update a cache."""
    caches = {pond.name for pond in plan.having("cache")}
    return [step for step in plan.steps if step.write in caches or not caches.isdisjoint(step.reads)]


def _check_cache_steps(plan: Plan) -> None:
    for step in cache_steps(plan):
        if step.action == "update_cache" and step.reads[0] != step.write:
            raise PlanError(f"{step} must append to the cache that it reads, {step.reads[0]}.")
        if plan.pond[step.reads[-1]].role != "input":
            raise PlanError(f"{step} touches a cache, so its last read must be an input that lists its pages.")
        for pond in map(plan.pond.__getitem__, step.reads):
            if pond.window and step.write != pond.name and not 0 < (step.options.get("window") or 0) <= pond.window:
                raise PlanError(f"{step} must read {pond.name} through a window of {pond.window} or less.")


def _check_prologue(plan: Plan) -> None:
    if not plan.prologue:
        return
    unchanging = {pond.name for pond in plan.ponds if pond.steady or pond.role == "weight"}
    for step in plan.steps[: plan.prologue]:
        if not unchanging.issuperset(step.reads):
            raise PlanError(f"{step} is in the prologue, but reads a pond that changes from run to run.")
        unchanging.add(step.write)
