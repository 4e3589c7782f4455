"""A sampler's update is a plan like any other. `shape` is that of one picture's latents."""

from jiuzhang_cli import machines as machines  # registers them
from jiuzhang_cli.engine.builder import Builder, Value, call
from jiuzhang_cli.engine.plan import Plan, Shape
from jiuzhang_cli.models.layers import SAMPLER


def euler_plan(domain: str, shape: Shape, branches: int, is_masked: bool = False) -> Plan:
    """Build the plan that moves the latents along a flow, from `sigmas[0]` to `sigmas[1]`."""
    plan = Builder("sampler", domain, traits=SAMPLER)
    velocity = _guided_input(plan, "velocity", shape, branches)
    latents = plan.input("latents", 1, *shape)
    next_latents = call("euler", latents, velocity, plan.input("sigmas", 2))
    return plan.finish(next_latents=_within_mask(plan, next_latents) if is_masked else next_latents)


def linear_step_plan(domain: str, shape: Shape, branches: int, carries: bool = False, is_masked: bool = False) -> Plan:
    """Build the plan for any diffusion sampler's step, since they differ only in their weights.

    It estimates the clean latents, and mixes that with the latents, the estimate before and fresh noise. A sampler that
    `carries` also hands a second mix of them on to its next step.
    """
    plan = Builder("sampler", domain, traits=SAMPLER)
    latents = plan.input("latents", 1, *shape)
    earlier_estimate = plan.input("earlier_estimate", 1, *shape)
    noise = plan.input("noise", 1, *shape)
    estimate_weights = plan.input("estimate_weights", 2)
    prediction = _guided_input(plan, "prediction", shape, branches)
    estimate = call("weighted_sum", estimate_weights, latents, prediction)
    terms = [latents, estimate, earlier_estimate, noise]
    outputs = {"estimate": estimate}
    if carries:
        terms.append(plan.input("carried", 1, *shape))
        outputs["carry"] = call("weighted_sum", plan.input("carry_weights", len(terms)), *terms)
    next_latents = call("weighted_sum", plan.input("update_weights", len(terms)), *terms)
    return plan.finish(**outputs, next_latents=_within_mask(plan, next_latents) if is_masked else next_latents)


def _within_mask(plan: Builder, latents: Value) -> Value:
    """Put the original picture where the mask is 0, with as much noise as the latents have."""
    mask = plan.input("mask", *latents.shape)
    terms = [plan.input(name, *latents.shape) for name in ("original", "original_noise")]
    original = call("weighted_sum", plan.input("original_weights", 2), *terms)
    return latents * mask + original * call("affine", mask, scale=(-1.0,), shift=(1.0,))


def _guided_input(plan: Builder, name: str, shape: Shape, branches: int) -> Value:
    """Declare an input with a row for each branch. With two, guidance mixes them into one."""
    rows = plan.input(name, branches, *shape)
    if branches == 1:
        return rows
    return call("guide", rows, plan.input("guidance", 1), at=plan.root.guided)
