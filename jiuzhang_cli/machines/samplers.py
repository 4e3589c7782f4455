"""The arithmetic of a denoising step."""

from __future__ import annotations

from typing import TYPE_CHECKING

from jiuzhang_cli.engine.machine import machine, per_element, require
from jiuzhang_cli.engine.plan import Spec
from jiuzhang_cli.machines.elementwise import halved

if TYPE_CHECKING:
    from torch import Tensor


def guide_rule(predictions: Spec, scale: Spec) -> Spec:
    require(predictions.shape[0] == 2 and scale.level == 1, "it takes two branches and one scale")
    return Spec((1, *predictions.shape[1:]))


@machine(guide_rule, per_element(3))
def guide(predictions: Tensor, scale: Tensor) -> Tensor:
    """Apply classifier-free guidance. Row 0 follows the prompt and row 1 the negative prompt."""
    wanted, unwanted = predictions.chunk(2)
    return unwanted + scale.view(()) * (wanted - unwanted)


def euler_rule(latents: Spec, velocity: Spec, sigmas: Spec) -> Spec:
    require(latents.shape == velocity.shape and sigmas.shape == (2,), "it takes a like velocity and two noise levels")
    return Spec(latents.shape)


@machine(euler_rule, per_element(2))
def euler(latents: Tensor, velocity: Tensor, sigmas: Tensor) -> Tensor:
    return latents + (sigmas[1] - sigmas[0]) * velocity


def weighted_sum_rule(weights: Spec, *terms: Spec) -> Spec:
    require(len({term.shape for term in terms}) == 1, "the terms differ in shape")
    require(weights.shape == (len(terms),), "each term needs a weight")
    return Spec(terms[0].shape)


def weighted_sum_flops(out: Spec, weights: Spec, *terms: Spec) -> int:
    return 2 * out.level * len(terms)


@machine(weighted_sum_rule, weighted_sum_flops)
def weighted_sum(weights: Tensor, *terms: Tensor) -> Tensor:
    import torch

    return (torch.stack(terms, dim=-1) * weights).sum(-1)


def gaussian_rule(moments: Spec, noise: Spec) -> Spec:
    require(halved(moments).shape == noise.shape, "each channel needs a mean, a log variance and noise")
    return noise


@machine(gaussian_rule, per_element(8))
def gaussian(moments: Tensor, noise: Tensor) -> Tensor:
    """Draw from the distribution whose means and log variances lie side by side in `moments`."""
    mean, log_variance = moments.chunk(2, dim=-1)
    deviation = (0.5 * log_variance.clamp(-30, 20)).exp()
    return mean + deviation * noise
