"""A request as Stable Diffusion will run it, and its UNet as the shared loop calls it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from jiuzhang_cli.engine.buffers import Array, Buffer
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.families.stable_diffusion.canvas import Canvas
from jiuzhang_cli.families.stable_diffusion.prompts import PromptWork
from jiuzhang_cli.images.family import Job
from jiuzhang_cli.images.schedules.diffusion_samplers import DiffusionSampler
from jiuzhang_cli.multimodal.runner import Runner


@dataclass(frozen=True, eq=False, kw_only=True)
class StableDiffusionJob(Job):
    sampler: DiffusionSampler
    prompts: Sequence[PromptWork]  # one for each text encoder
    canvas: Canvas | None
    unet_plan: Plan
    decode_plan: Plan


class UnetDenoiser:
    def __init__(self, runner: Runner, job: StableDiffusionJob, conditions: Mapping[str, Array]) -> None:
        self.runner = runner
        self.job = job
        self.conditions = conditions

    def predict(self, latents: Array, timestep: float) -> Buffer:
        time = np.full((1, 1, 1, 1), timestep, np.float32)
        masking = self.job.canvas.unet_inputs if self.job.canvas else {}
        outputs = self.runner.run(self.job.unet_plan, latents=latents, time=time, **self.conditions, **masking)
        return outputs["prediction"]
