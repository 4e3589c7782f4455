"""The arithmetic of a denoising step."""

from torch import Tensor

from jiuzhang_cli.engine.machine import machine, per_element, require
from jiuzhang_cli.engine.plan import Spec


def guide_rule(predictions: Spec, scale: Spec) -> Spec:
    require(predictions.shape[0] == 2 and scale.level == 1, "it takes two branches and one scale")
    return Spec((1, *predictions.shape[1:]))


@machine(guide_rule, per_element(3))
def guide(predictions: Tensor, scale: Tensor) -> Tensor:
    """Classifier-free guidance. Row 0 follows the prompt and row 1 the negative prompt."""
    wanted, unwanted = predictions.chunk(2)
    return unwanted + scale.view(()) * (wanted - unwanted)


def euler_rule(latents: Spec, velocity: Spec, sigmas: Spec) -> Spec:
    require(latents.shape == velocity.shape and sigmas.shape == (2,), "it takes a like velocity and two noise levels")
    return Spec(latents.shape)


@machine(euler_rule, per_element(2))
def euler(latents: Tensor, velocity: Tensor, sigmas: Tensor) -> Tensor:
    return latents + (sigmas[1] - sigmas[0]) * velocity
