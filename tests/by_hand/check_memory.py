"""The full-size memory checks, which are too large for CI. They need 35 GB of disk, and delete what they write.

python -m tests.by_hand.check_memory [FOLDER OF QWEN-IMAGE'S CONFIGS]
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from tests.helpers.full_size import full_size
from tests.helpers.processes import measured, pixels


def picture(model, file, *options):
    run = measured("gen-image", "a pond", "-m", model, "--seed", 1, "-o", file, "--json", *options)
    timings = {stage: round(seconds, 1) for stage, seconds in json.loads(run.stdout)["timings"].items()}
    print(
        model.name, *options, f"\n  {run.seconds:.1f} s, peak {run.peak_bytes / 2**30:.2f} GiB, {timings}", flush=True
    )
    return run, pixels(file)


def stable_diffusion(folder):
    model = full_size("sd15", folder / "sd15")
    picture(model, folder / "warm.png", "--steps", 1)
    free, expected = picture(model, folder / "free.png")
    capped, found = picture(model, folder / "capped.png", "--max-memory", "2GiB")
    difference, ratio = np.abs(found - expected).max(), capped.seconds / free.seconds
    print(f"  {ratio:.2f} of the time, and within {difference}/255")
    return capped.peak_bytes <= 2 << 30 and difference <= 2 and ratio <= 1.25


def batches(folder):
    """Check a batch's memory. This downloads SmolLM2."""
    runs = []
    for count in (200, 2000):
        rows = [f"Say something about {'the number ' * (1 + n % 20)}{n}." for n in range(count)]
        (folder / "prompts.txt").write_text("\n".join(rows))
        run = measured("gen-text", "--batch", folder / "prompts.txt", "-n", 16, "-o", folder / f"{count}.jsonl")
        print(
            f"{count} rows: {1000 * run.seconds / count:.0f} ms a row, peak {run.peak_bytes / 1e6:.0f} MB", flush=True
        )
        runs.append((run.seconds / count, run.peak_bytes))
    return all(many <= 1.05 * few for few, many in zip(*runs, strict=True))


def qwen_image(folder):
    if sys.argv[1:]:
        shutil.copytree(sys.argv[1], folder / "qwen-image")
    model = full_size("qwen-image", folder / "qwen-image")
    print(f"{sum(file.stat().st_size for file in model.rglob('*.safetensors')) / 1e9:.1f} GB of weights")
    Image.linear_gradient("L").save(reference := folder / "reference.png")
    options = ["--size", "256x256", "--steps", 2, "--image", reference, "--max-memory", "8GiB"]
    runs = [picture(model, folder / "out.png", *options, *more)[0] for more in (["--image-size", 256], [])]
    return all(run.peak_bytes <= 8 << 30 for run in runs)


if __name__ == "__main__":
    passed = []
    for check in (stable_diffusion, batches, qwen_image):
        with tempfile.TemporaryDirectory() as scratch:
            passed.append(check(Path(scratch)))
    sys.exit(0 if all(passed) else "A target was missed.")
