"""A request as Stable Diffusion will run it: where its denoising starts, and its UNet as the shared loop calls it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from jiuzhang_cli.engine.buffers import Array, Buffer
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.families.stable_diffusion.prompts import PromptWork
from jiuzhang_cli.images.canvas import Canvas
from jiuzhang_cli.images.denoising import Sampler, Start
from jiuzhang_cli.images.family import Job
from jiuzhang_cli.multimodal.noise import Noise
from jiuzhang_cli.multimodal.runner import Runner


class UnetCanvas(Canvas):
    default_strength = 0.8


class InpaintingCanvas(UnetCanvas):
    """The canvas of a UNet that was trained to inpaint. With no mask, it is told to redraw everything.

    Such a UNet is shown the mask and what lies outside it, so the sampler puts nothing back.
    """

    unet_inputs: Mapping[str, Array]  # those of the picture that was last begun

    def begin(self, runner: Runner, sampler: Sampler, noise: Noise, draw_noise: Callable[[], np.ndarray]) -> Start:
        if self.strength == 1:
            latents = draw_noise() * sampler.first_noise_scale
        else:
            on_original, on_noise = sampler.mixture(0)
            latents = on_original * self._encoded(runner, self._pixels, noise) + on_noise * draw_noise()
        outside = self._encoded(runner, self._pixels * ~self._redrawn[None, :, :, None], noise)
        self.unet_inputs = {"mask": self._redrawn_cells(), "masked_latents": outside}
        return Start(latents)


@dataclass(frozen=True, eq=False, kw_only=True)
class StableDiffusionJob(Job):
    prompts: Sequence[PromptWork]  # one for each text encoder
    unet_plan: Plan
    decode_plan: Plan


class UnetDenoiser:
    def __init__(self, runner: Runner, job: StableDiffusionJob, conditions: Mapping[str, Array]) -> None:
        self.runner = runner
        self.job = job
        self.conditions = conditions

    def predict(self, latents: Array, timestep: float) -> Buffer:
        job = self.job
        inputs = {"latents": latents, "time": np.full((1, 1, 1, 1), timestep, np.float32), **self.conditions}
        masking = job.canvas.unet_inputs if isinstance(job.canvas, InpaintingCanvas) else {}
        return self.runner.run(job.unet_plan, **inputs, **masking)["prediction"]
