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
from pathlib import Path

import torch

from tests.helpers import checkpoints, sd_checkpoints
from tests.helpers.full_size import full_size
from tests.helpers.processes import ROOT

REHEARSAL = {
    "llama-8b": checkpoints.llama,
    "sd15": sd_checkpoints.stable_diffusion,
    "qwen-image": checkpoints.qwen_image,
}
REHEARSES = sys.argv[1:] == ["--rehearse"]
# For each model: the benchmark, its peer, the figure compared, and the ratio wanted.
TARGETS = {
    "llama-8b": (["text", "--context", "16"], "transformers", "decode", 2),
    "sd15": (["image", "--size", "512x512", "--steps", "30"], "diffusers", "picture", 2),
    "qwen-image": (["image", "--size", "1024x1024", "--steps", "8"], "diffusers", "prefix and denoise", 1.3),
}


def verdicts(kind, folder):
    arguments, peer, figure, wanted = TARGETS[kind]
    model = REHEARSAL[kind](folder) if REHEARSES else full_size(kind, folder)
    smaller = ["--size", "64x64", "--steps", "2"] if REHEARSES and arguments[0] == "image" else []
    command = [sys.executable, "-m", "jiuzhang_cli", "bench", *arguments, *smaller, "-m", model, "--against", peer]
    command += ["--device", "cpu" if REHEARSES else "cuda", "--dtype", "bfloat16"]
    command += ["--runs", "1" if REHEARSES else "2", "--json"]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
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


if __name__ == "__main__":
    if not (REHEARSES or torch.cuda.is_available()):
        sys.exit("Torch finds no CUDA GPU. --rehearse runs without one.")
    os.environ["PYTHONPATH"] = str(ROOT)  # so that jz need not be installed
    start = time.monotonic()
    parity_tests = [ROOT / "tests/backends/test_gpu.py", "-k", "stand_in" if REHEARSES else "real_gpu"]
    passed = [subprocess.call([sys.executable, "-m", "pytest", "-q", *parity_tests]) == 0]
    for kind in TARGETS:
        with tempfile.TemporaryDirectory() as scratch:
            for words, is_met in verdicts(kind, Path(scratch)):
                print(f"{'met   ' if is_met else 'MISSED'} {kind}: {words}", flush=True)
                passed.append(is_met or REHEARSES)
    print(f"It took {time.monotonic() - start:.0f} s.")
    sys.exit(0 if all(passed) else 1)
