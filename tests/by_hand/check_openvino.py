"""Time a guided 512x512 step of Stable Diffusion 1.5 against OpenVINO, in turns, on random weights.

python -m tests.by_hand.check_openvino FOLDER [TURNS]

FOLDER is from `python -m tests.helpers.full_size sd15 FOLDER`. The first run converts its UNet into FOLDER/openvino.
So a later run takes under a minute, where `jz bench image --against openvino` converts anew and also times the VAE.
"""

import sys
from contextlib import suppress
from pathlib import Path
from statistics import median
from time import perf_counter

import diffusers
import torch

import jiuzhang_cli
from jiuzhang_cli.inspection.benchmarks.contenders.openvino_image import EXACT_FLOAT32, TensorsOnly, silent_openvino

openvino = silent_openvino()
# The latents of both guidance branches, the timestep, and the two prompts' states.
INPUTS = (torch.randn(2, 4, 64, 64), torch.tensor(500), torch.randn(2, 77, 768))


def convert(folder, file):
    unet = diffusers.UNet2DConditionModel.from_pretrained(folder / "unet").requires_grad_(False)
    module = TensorsOnly(unet, unet.forward, (INPUTS, {"return_dict": False}))
    shapes = [openvino.PartialShape(list(tensor.shape)) for tensor in INPUTS]
    small = (torch.randn(2, 4, 16, 16), *INPUTS[1:])  # which is quicker to trace, and gives the same graph
    model = openvino.convert_model(module, example_input=small, input=shapes)
    openvino.save_model(model, file, compress_to_fp16=False)


def main(folder, turns=3):
    file = folder / "openvino/unet.xml"
    if not file.exists():
        convert(folder, file)
    model = jiuzhang_cli.load(folder, device="cpu")
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": model.session.device.threads}
    unet = openvino.compile_model(file, "CPU", EXACT_FLOAT32 | settings)
    times = []  # at which each of jz's steps ended, and then OpenVINO's

    def run_theirs(step):
        times.append(perf_counter())
        unet([tensor.numpy() for tensor in INPUTS])
        times.append(perf_counter())
        if len(times) > 2 * turns:  # the first turn only warms up
            raise InterruptedError

    with suppress(InterruptedError):
        model.draw("a lighthouse", size="512x512", steps=20, seed=1, on_step=run_theirs)
    seconds = [end - start for start, end in zip(times[1:], times[2:], strict=False)]
    ours, theirs = seconds[::2], seconds[1::2]
    for name, side in (("jz", ours), ("OpenVINO", theirs)):
        print(f"{name}: seconds a step:", *(f"{each:.2f}" for each in side))
    print(f"jz is {median(other / own for own, other in zip(ours, theirs, strict=True)):.2f}x OpenVINO")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
