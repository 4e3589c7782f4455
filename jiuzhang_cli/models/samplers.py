"""A sampler's update is a plan like any other."""

from jiuzhang_cli import machines as machines  # registers them
from jiuzhang_cli.engine.builder import Builder, call
from jiuzhang_cli.engine.plan import Plan, Shape


def euler_plan(domain: str, shape: Shape, branches: int) -> Plan:
    """Move latents of this shape from `sigmas[0]` to `sigmas[1]`. With two branches, guidance mixes them first."""
    plan = Builder("sampler", domain)
    velocity = plan.input("velocity", branches, *shape)
    if branches == 2:
        velocity = call("guide", velocity, plan.input("guidance", 1), at=plan.root.guided)
    return plan.finish(next_latents=call("euler", plan.input("latents", 1, *shape), velocity, plan.input("sigmas", 2)))
