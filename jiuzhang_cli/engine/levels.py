"""Water levels: every pond's shape in one run, from the inputs' shapes alone."""

from collections.abc import Mapping

from jiuzhang_cli.engine.machine import MACHINES
from jiuzhang_cli.engine.plan import FLOATS, Plan, PlanError, Spec, Step


def apply_rule(step: Step, reads: list[Spec]) -> Spec:
    try:
        return MACHINES[step.machine].rule(*reads, **step.options)
    except PlanError as problem:
        ponds = ", ".join(f"{name} {list(spec.shape)}" for name, spec in zip(step.reads, reads, strict=True))
        raise PlanError(f"{step}: {problem}. It reads {ponds}.") from None


def survey(plan: Plan, inputs: Mapping[str, Spec]) -> dict[str, Spec]:
    """Raises, naming the step and the pond, if a run on these inputs would read a dry pond or overflow one."""
    _check_inputs(plan, inputs)
    specs = {pond.name: pond.spec for pond in plan.ponds if pond.role in ("weight", "cache")} | dict(inputs)
    for step in plan.steps:
        for name in step.reads:
            if name not in specs or specs[name].level == 0:
                raise PlanError(f"{step} reads the dry pond {name}.")
            if specs[name].level > plan.pond[name].capacity:
                raise PlanError(_overflow(step, name, specs[name].level, plan.pond[name].capacity))
        spec, pond = apply_rule(step, [specs[name] for name in step.reads]), plan.pond[step.write]
        if spec.dtype != pond.dtype and not (spec.dtype in FLOATS and pond.dtype in FLOATS):
            raise PlanError(f"{step} writes {spec.dtype} to the {pond.dtype} pond {pond.name}.")
        if spec.level > pond.capacity:
            raise PlanError(_overflow(step, pond.name, spec.level, pond.capacity))
        specs[step.write] = Spec(spec.shape, pond.dtype)  # a backend may hold floats in 16 bits
    return specs


def _overflow(step: Step, pond: str, level: int, capacity: int) -> str:
    return f"{step} needs pond {pond} at level {level}, past its capacity of {capacity}."


def _check_inputs(plan: Plan, inputs: Mapping[str, Spec]) -> None:
    sizes: dict[str, int] = {}
    for name, spec in inputs.items():
        pond = plan.pond.get(name)
        if pond is None or pond.role != "input":
            raise PlanError(f"The {plan.stage} plan has no input pond {name}.")
        fits = spec.dtype == pond.dtype and len(spec.shape) == len(pond.shape)
        for size, full, axis in zip(spec.shape, pond.shape, pond.axes, strict=False):
            fits &= size == (sizes.setdefault(axis, size) if axis else full)
        if not fits:
            port = ", ".join(str(axis or full) for full, axis in zip(pond.shape, pond.axes, strict=True))
            raise PlanError(f"Input pond {name} takes {pond.dtype} [{port}], not {spec.dtype} {list(spec.shape)}.")
