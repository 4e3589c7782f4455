"""Levels: every pond's shape in one run, worked out from the inputs' shapes alone."""

from collections.abc import Mapping
from functools import lru_cache

from jiuzhang_cli.engine.machine import MACHINES
from jiuzhang_cli.engine.plan import FLOATS, Attributes, Plan, PlanError, Pond, Spec, Step


@lru_cache(maxsize=4096)
def _rule(machine: str, reads: tuple[Spec, ...], attributes: Attributes) -> Spec:
    """Apply a machine's level rule. Rules are pure, and a model's layers repeat, so the answers are cached."""
    return MACHINES[machine].rule(*reads, **dict(attributes))


def apply_rule(step: Step, reads: tuple[Spec, ...]) -> Spec:
    """Work out the spec that a step writes from the specs that it reads."""
    try:
        return _rule(step.machine, reads, step.attributes)
    except PlanError as problem:
        ponds = ", ".join(f"{name} {list(spec.shape)}" for name, spec in zip(step.reads, reads, strict=True))
        raise PlanError(f"{step}: {problem}. It reads {ponds}.") from None


def survey(plan: Plan, inputs: Mapping[str, Spec]) -> Mapping[str, Spec]:
    """Work out every pond's spec in a run on these inputs.

    Raise, naming the step and the pond, if the run would read a dry pond or pass a capacity.
    """
    _check_inputs(plan, inputs)
    if plan.verified_specs and inputs == largest_inputs(plan):
        return plan.verified_specs
    # An empty or overfull pond is left out, so that the first step to read it can be named.
    specs = {p.name: p.spec for p in plan.ponds if p.role in ("weight", "cache") and 0 not in p.spec.shape}
    specs |= {name: spec for name, spec in inputs.items() if 0 < spec.level <= plan.pond[name].capacity}
    spec_of = specs.__getitem__
    largest = plan.specs
    for step in plan.steps:
        try:
            reads = tuple(map(spec_of, step.reads))
        except KeyError as missing:
            raise _unreadable(step, plan.pond[missing.args[0]], inputs) from None
        spec = apply_rule(step, reads)
        specs[step.write] = spec if spec == largest[step.write] else _as_held(step, spec, plan.pond[step.write])
    return specs


def largest_inputs(plan: Plan) -> dict[str, Spec]:
    return {pond.name: pond.spec for pond in plan.having("input")}


def _as_held(step: Step, spec: Spec, pond: Pond) -> Spec:
    """Check that a spec fits its pond, and give it the pond's type, since a backend may hold floats in 16 bits."""
    if spec.level > pond.capacity:
        raise _overflow(step, pond, spec)
    if spec.dtype == pond.dtype:
        return spec
    if spec.dtype not in FLOATS or pond.dtype not in FLOATS:
        raise PlanError(f"{step} writes {spec.dtype} to the {pond.dtype} pond {pond.name}.")
    return Spec(spec.shape, pond.dtype)


def _unreadable(step: Step, pond: Pond, inputs: Mapping[str, Spec]) -> PlanError:
    """Make the error for reading a pond that has no level: it is dry, or is an input past its capacity."""
    if pond.name in inputs and inputs[pond.name].level:
        return _overflow(step, pond, inputs[pond.name])
    return PlanError(f"{step} reads the dry pond {pond.name}.")


def _overflow(step: Step, pond: Pond, spec: Spec) -> PlanError:
    return PlanError(f"{step} needs pond {pond.name} at level {spec.level}, past its capacity of {pond.capacity}.")


def _check_inputs(plan: Plan, inputs: Mapping[str, Spec]) -> None:
    """Check that each input has its pond's type and fixed sizes, and that all agree on each named dimension."""
    named_sizes: dict[str, int] = {}
    for name, spec in inputs.items():
        pond = plan.pond.get(name)
        if pond is None or pond.role != "input":
            raise PlanError(f"The {plan.stage} plan has no input pond {name}.")
        fits = spec.dtype == pond.dtype and len(spec.shape) == len(pond.shape)
        for size, largest, axis in zip(spec.shape, pond.shape, pond.axes, strict=False):
            wanted = named_sizes.setdefault(axis, size) if axis else largest
            fits = fits and size == wanted
        if not fits:
            port = ", ".join(str(axis or largest) for largest, axis in zip(pond.shape, pond.axes, strict=True))
            raise PlanError(f"Input pond {name} takes {pond.dtype} [{port}], not {spec.dtype} {list(spec.shape)}.")
