"""A request as Stable Diffusion will run it: where its denoising starts, and its UNet as the shared loop calls it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from jiuzhang_cli.checkpoints.parts import Part
from jiuzhang_cli.engine.buffers import Array, Buffer
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.families.stable_diffusion.prompts import PromptWork
from jiuzhang_cli.images.canvas import Canvas
from jiuzhang_cli.images.denoising import Sampler, Start
from jiuzhang_cli.images.family import Job
from jiuzhang_cli.multimodal.noise import Noise
from jiuzhang_cli.multimodal.pixels import fractions
from jiuzhang_cli.multimodal.runner import Runner, check_finite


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
            draw = noise.draw()
            latents = self._encoded(runner, self._pixels, draw_noise(), sampler.mixture(0), draw=draw)["latents"]
        draw = noise.draw()
        pixels = self._pixels * ~self._redrawn[None, :, :, None]
        outside = self._encoded(runner, pixels, draw, (1, 0), draw=draw)["clean"]
        self.unet_inputs = {"mask": self._redrawn_cells(), "masked_latents": outside}
        return Start(latents)


class Control(NamedTuple):
    """A request's ControlNet, and what it is given."""

    part: Part  # with the plan of each step, and then that of the hint
    picture: Image.Image  # at the size that is drawn
    takes_bgr: bool
    weights: Sequence[float]  # one for each guidance branch

    def steady_inputs(self, runner: Runner) -> dict[str, Array]:
        """Shrink the picture into the hint, which then serves every step and every seed."""
        pixels = fractions(self.picture)[None]
        with runner.phase("control_hint"):
            hint = runner.results(self.part.plans[1], image=pixels[..., ::-1].copy() if self.takes_bgr else pixels)
        check_finite(hint["hint"], "ControlNet")
        return {**hint, "weight": np.array(self.weights, np.float32).reshape(-1, 1, 1, 1)}


@dataclass(frozen=True, eq=False, kw_only=True)
class StableDiffusionJob(Job):
    prompts: Sequence[PromptWork]  # one for each text encoder
    control: Control | None
    unet_plan: Plan
    decode_plan: Plan


class UnetDenoiser:
    def __init__(self, runner: Runner, job: StableDiffusionJob, conditions: Mapping[str, Array]) -> None:
        self.runner = runner
        self.job = job
        self.conditions = conditions
        self.control_inputs = job.control.steady_inputs(runner) if job.control else {}

    def predict(self, latents: Array, timestep: float) -> Buffer:
        job = self.job
        time = np.full((1, 1, 1, 1), timestep, np.float32)
        inputs: dict[str, Array] = {"latents": latents, "time": time, **self.conditions}
        if job.control:
            plan = job.control.part.plans[0]
            outputs = self.runner.run(plan, **inputs, **self.control_inputs)
            inputs |= {pond.name: outputs[pond.name] for pond in plan.having("output")}
        masking = job.canvas.unet_inputs if isinstance(job.canvas, InpaintingCanvas) else {}
        return self.runner.run(job.unet_plan, **inputs, **masking)["prediction"]
