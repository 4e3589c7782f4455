"""Plan-to-plan rewrites that suit any device."""

from jiuzhang_cli.engine.plan import Plan


def drop_unread(plan: Plan) -> Plan:
    """Remove the steps that no output or cache depends on."""
    needed = {pond.name for pond in plan.ponds if pond.role in ("output", "cache")}
    kept = []
    for step in reversed(plan.steps):
        if step.write in needed:
            kept.append(step)
            needed.update(step.reads)
    return plan.with_steps(reversed(kept))


def widen_vectors(plan: Plan) -> Plan:
    """Hold norm weights and biases in float32, so that only matrices have a choice of type."""
    vectors = (pond for pond in plan.having("weight") if pond.capacity == pond.shape[0])
    return plan.with_dtypes({pond.name: "float32" for pond in vectors})
