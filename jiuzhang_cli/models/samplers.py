"""A sampler's update is a plan like any other."""

from jiuzhang_cli import machines as machines  # registers them
from jiuzhang_cli.engine.builder import Builder, Value, call
from jiuzhang_cli.engine.plan import Plan, Shape


def guided(plan: Builder, name: str, shape: Shape, branches: int) -> Value:
    """An input with a row per branch. With two, guidance mixes them."""
    rows = plan.input(name, branches, *shape)
    return call("guide", rows, plan.input("guidance", 1), at=plan.root.guided) if branches == 2 else rows


def euler_plan(domain: str, shape: Shape, branches: int) -> Plan:
    """Move latents of this shape along a flow, from `sigmas[0]` to `sigmas[1]`."""
    plan = Builder("sampler", domain)
    velocity = guided(plan, "velocity", shape, branches)
    return plan.finish(next_latents=call("euler", plan.input("latents", 1, *shape), velocity, plan.input("sigmas", 2)))


def linear_step_plan(domain: str, shape: Shape, branches: int) -> Plan:
    """Any diffusion sampler's step: they differ only in their weights."""
    plan = Builder("sampler", domain)
    latents, earlier, noise = (plan.input(name, 1, *shape) for name in ("latents", "earlier_estimate", "noise"))
    estimate = call(
        "weighted_sum", plan.input("estimate_weights", 2), latents, guided(plan, "prediction", shape, branches)
    )
    moved = call("weighted_sum", plan.input("update_weights", 4), latents, estimate, earlier, noise)
    return plan.finish(estimate=estimate, next_latents=moved)
