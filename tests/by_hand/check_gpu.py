"""The GPU's parity tests and benchmarks, with no network. It needs 35 GB of disk and a GPU of 80 GB.

python -m tests.by_hand.check_gpu [--rehearse]

--rehearse takes the same steps on the CPU with small checkpoints. Its figures say nothing about a GPU.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
import traceback
from functools import partial
from pathlib import Path
from statistics import median
from unittest import mock

import torch

from jiuzhang_cli.checkpoints.weights import RandomWeights
from jiuzhang_cli.engine.buffers import WHOLE, Buffer
from jiuzhang_cli.inspection.benchmarks.contenders.jz_image import Picture
from jiuzhang_cli.inspection.benchmarks.limits import machine_limits
from jiuzhang_cli.inspection.benchmarks.workload import Workload
from jiuzhang_cli.runtime.options import Options
from tests.helpers import checkpoints, hunyuan_checkpoints, sd_checkpoints
from tests.helpers.full_size import drawn, full_size
from tests.helpers.processes import ROOT

REHEARSAL = {
    "llama-8b": checkpoints.llama,
    "sd15": sd_checkpoints.stable_diffusion,
    "qwen-image": checkpoints.qwen_image,
}
REHEARSES = sys.argv[1:] == ["--rehearse"]
DEVICE = "cpu" if REHEARSES else "cuda"
# For each model: the benchmark, its peer, the figure compared, and the ratio wanted.
TARGETS = {
    "llama-8b": (["text", "--context", "16"], "transformers", "decode", 2),
    "sd15": (["image", "--size", "512x512", "--steps", "30"], "diffusers", "picture", 2),
    "qwen-image": (["image", "--size", "1024x1024", "--steps", "8"], "diffusers", "prefix and denoise", 1.4),
}
HUNYUAN_LAYER_BYTES = 5 * 10**9


def jz(*arguments):
    command = [sys.executable, "-m", "jiuzhang_cli", *arguments, "--device", DEVICE, "--dtype", "bfloat16"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def beside_peer(kind, folder):
    arguments, peer, figure, wanted = TARGETS[kind]
    model = REHEARSAL[kind](folder) if REHEARSES else full_size(kind, folder)
    smaller = ["--size", "64x64", "--steps", "2"] if REHEARSES and arguments[0] == "image" else []
    runs = "1" if REHEARSES else "2"
    report = jz("bench", *arguments, *smaller, "-m", model, "--against", peer, "--runs", runs, "--json")
    found = {(result["name"], result["engine"]): result for result in report["results"]}
    ratio, share = found[figure, peer]["ratio"], found[figure, "jz"]["share_of_limit"]
    yield (
        f"{figure} on {report['conditions']['device']}: {ratio:.2f}x {peer}, for a target of {wanted}x",
        ratio >= wanted,
    )
    if kind == "llama-8b":
        yield f"{share:.0%} of the memory bandwidth, for a target of 75%", share >= 0.75
    if kind == "qwen-image":
        ours, theirs = (found["peak memory", engine]["typical"] for engine in ("jz", peer))
        yield f"peak memory {ours:.0f} MB, and {theirs:.0f} MB for {peer}", ours < theirs


def hunyuan_that_fits(folder, config, budget):
    """Write the small files of a model with as many layers as stay on the card together, and give that count."""
    hunyuan_checkpoints.write_small_files(folder, more_tokens=["img_size_1024"])
    checkpoints.edit_json(folder / "generation_config.json", bot_task="image")
    side = config["image_base_size"]
    request = ["gen-image", "a red apple", "-m", folder, "--size", f"{side}x{side}", "--max-memory", f"{budget}B"]
    for layers in range(min(budget // HUNYUAN_LAYER_BYTES, config["num_hidden_layers"]), 0, -1):
        checkpoints.edit_json(folder / "config.json", **config | {"num_hidden_layers": layers})
        if jz("trace", "--dry-run", "--json", *request)["residency"] == "resident":
            return layers
    raise MemoryError("Not one layer fits.")


def drawn_quickly(weights, name, piece=WHOLE):
    spec = weights.spec(name)
    return piece.of(Buffer.of(drawn(name, torch.Size(spec.shape), getattr(torch, spec.dtype))))


def hunyuan(folder):
    """Time HunyuanImage, which has no peer. The card draws its weights, as a CPU or a disk would take minutes."""
    config = hunyuan_checkpoints.CONFIG if REHEARSES else hunyuan_checkpoints.FULL_SIZE
    free_bytes = 80 << 30 if REHEARSES else torch.cuda.mem_get_info()[0]
    layers = hunyuan_that_fits(folder, config, budget=free_bytes * 9 // 10)
    options = Options(device=DEVICE, dtype="bfloat16", random_weights=True)
    size = (config["image_base_size"],) * 2
    workload = Workload(kind="image", model=str(folder), options=options, size=size, steps=4, scratch=str(folder))
    with mock.patch.object(RandomWeights, "buffer", drawn_quickly):
        picture = Picture(workload, print)
        rate = machine_limits(picture.workload.threads, picture.device, torch.bfloat16)["flops_per_second"]
        picture.warm_up()
        step_seconds = median(picture.measure()["step"]) / 1000
    share = picture.work["step"].flops / step_seconds / rate
    yield f"a step of {layers} layers at {share:.0%} of the matrix rate, for a target of 60%", share >= 0.6


def has_passed(kind, verdicts):
    """Time on a card is short, so one model's error does not stop the others."""
    passed = []
    with tempfile.TemporaryDirectory() as scratch:
        try:
            for words, is_met in verdicts(Path(scratch)):
                print(f"{'met   ' if is_met else 'MISSED'} {kind}: {words}", flush=True)
                passed.append(is_met or REHEARSES)
        except Exception:
            print(f"FAILED {kind}: {traceback.format_exc()}", flush=True)
            return False
    return all(passed)


if __name__ == "__main__":
    if not (REHEARSES or torch.cuda.is_available()):
        sys.exit("Torch finds no CUDA GPU. --rehearse runs without one.")
    os.environ["PYTHONPATH"] = str(ROOT)  # so that jz need not be installed
    start = time.monotonic()
    parity_tests = [ROOT / "tests/backends/test_gpu.py", "-k", "stand_in" if REHEARSES else "real_gpu"]
    passed = [subprocess.call([sys.executable, "-m", "pytest", "-q", *parity_tests]) == 0]
    passed += [has_passed(kind, partial(beside_peer, kind)) for kind in TARGETS]
    passed.append(has_passed("hunyuan-image", hunyuan))
    print(f"It took {time.monotonic() - start:.0f} s.")
    sys.exit(0 if all(passed) else 1)
