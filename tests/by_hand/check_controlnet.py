"""Time denoising steps of a full-size SD 1.5 with a ControlNet against diffusers, in turns, on random weights.

python -m tests.by_hand.check_controlnet FOLDER [SIDE [TURNS]]

The first run writes 5.7 GB into FOLDER. Both sides work in float32, with guidance. Their latents are compared too.
"""

import sys
from contextlib import suppress
from pathlib import Path
from statistics import median
from time import perf_counter

import diffusers
import numpy as np
import torch

import jiuzhang_cli
from jiuzhang_cli.families.stable_diffusion.oracle import StableDiffusionOracle
from tests.helpers.full_size import controlnet, full_size
from tests.helpers.pictures import picture

STEPS = 20
STEPS_RUN = 3  # of which the first is not timed, since it includes the prompt and the hint


class Stopwatch:
    """Notes when each step ends, and stops the drawing after a few."""

    def __init__(self):
        self.ends = []

    def step_ended(self, latents):
        self.ends.append(perf_counter())
        self.latents = np.array(latents)
        if len(self.ends) == STEPS_RUN:
            raise InterruptedError


def main(folder, side=256, turns=2):
    if not (folder / "control").exists():
        full_size("sd15", folder / "base")
        controlnet(folder / "control")
    hint = picture(side, side, "RGB")
    model = jiuzhang_cli.load(folder / "base", device="cpu")
    network = diffusers.ControlNetModel.from_pretrained(folder / "control")
    pipeline = diffusers.AutoPipelineForText2Image.from_pipe(
        StableDiffusionOracle().load(folder / "base"), controlnet=network
    )
    pipeline.set_progress_bar_config(disable=True)

    def ours(watch):
        keywords = {"control": folder / "control", "control_image": hint, "steps": STEPS, "seed": 1}
        model.draw("a lighthouse", on_step=lambda step: watch.step_ended(step.latents), **keywords)

    def theirs(watch):
        def on_step(pipeline, index, timestep, tensors):
            watch.step_ended(tensors["latents"][0].permute(1, 2, 0).numpy())
            return tensors

        generator = torch.manual_seed(1)
        pipeline("a lighthouse", hint, num_inference_steps=STEPS, generator=generator, callback_on_step_end=on_step)

    seconds = {ours: [], theirs: []}
    latents = {}
    for _ in range(turns):
        for draw in seconds:
            watch = Stopwatch()
            with suppress(InterruptedError):
                draw(watch)
            seconds[draw] += np.diff(watch.ends).tolist()
            latents[draw] = watch.latents
    for name, draw in (("jz", ours), ("diffusers", theirs)):
        print(f"{name}: seconds a step:", *(f"{each:.2f}" for each in seconds[draw]))
    print(f"jz is {median(seconds[theirs]) / median(seconds[ours]):.2f}x diffusers at {side}x{side}")
    error = np.abs(latents[ours] - latents[theirs]).max() / np.abs(latents[theirs]).max()
    print(f"After {STEPS_RUN} steps, the latents differ by {error:.1e} of their largest value")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
