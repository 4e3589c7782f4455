"""Times a step of klein's transformer at its real width, in turns with diffusers. It needs 5 GB of memory.

Give it a folder that klein_checkpoints.py wrote.
"""

import sys
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np
import torch

import jiuzhang_cli as jz
from jiuzhang_cli.inspection.benchmarks.contenders.diffusers_image import klein_pipeline

PROMPT = "a red apple"
SIDE = 512
ROUNDS = 2


def ours(folder, quant):
    model = jz.load(folder, quant=quant, device="cpu")

    def draw():
        result = model.draw(PROMPT, size=(SIDE, SIDE), steps=1, seed=0)
        return result.timings["denoise"], result.images[0]

    return draw


def theirs(folder):
    pipeline = klein_pipeline(folder)
    times = []
    pipeline.transformer.register_forward_pre_hook(lambda *_: times.append(perf_counter()))
    pipeline.transformer.register_forward_hook(lambda *_: times.append(perf_counter()))

    def draw():
        settings = {"width": SIDE, "height": SIDE, "num_inference_steps": 1, "guidance_scale": 1}
        picture = pipeline(prompt=PROMPT, generator=torch.Generator().manual_seed(0), **settings).images[0]
        return times[-1] - times[-2], picture

    return draw


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    contenders = {"diffusers": theirs(folder), "jz": ours(folder, "none"), "jz --quant q8": ours(folder, "q8")}
    pictures = {name: np.array(draw()[1], int) for name, draw in contenders.items()}  # which also warms them up
    seconds = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name, draw in contenders.items():
            seconds[name].append(draw()[0])
            print(f"{name}: {seconds[name][-1]:.2f} s", file=sys.stderr)
    for name, taken in seconds.items():
        ratio = median(seconds["diffusers"]) / median(taken)
        difference = np.abs(pictures[name] - pictures["diffusers"]).max()
        print(f"{name}: {median(taken):.2f} s, {ratio:.2f}x, within {difference}/255")
