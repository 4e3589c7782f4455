"""Plant ten small faults in a copy of SmolLM2-135M, one at a time, and see which layer each check blames.

usage: check_planted_faults.py [FOLDER]

The checks are `trace diff` with a log of the sound weights, `trace diff` with a recording of transformers on them, and
`--against transformers --isolate`. It exits 1 unless all three name every fault's own layer.
"""

import io
import json
import re
import shutil
import sys
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

from jiuzhang_cli import record
from jiuzhang_cli.checkpoints.sources.source import ALIASES
from jiuzhang_cli.cli.main import run
from jiuzhang_cli.inspection.divergence import against
from jiuzhang_cli.inspection.divergence.replays import Files
from tests.helpers.traces import ReferenceHere

IDS = [504, 414, 46682, 18669, 314, 281, 260, 2240, 282]
FAULTS = [
    (0, "self_attn.q_proj", "one row zeroed", lambda w: w[5].zero_()),
    (2, "mlp.up_proj", "scaled by 1.01", lambda w: w.mul_(1.01)),
    (5, "input_layernorm", "one value doubled", lambda w: w[100].mul_(2)),
    (9, "self_attn.v_proj", "two rows swapped", lambda w: w[3:5].copy_(w[3:5].flip(0))),
    (12, "mlp.down_proj", "scaled by 1.01", lambda w: w.mul_(1.01)),
    (16, "self_attn.o_proj", "one column negated", lambda w: w[:, 7].neg_()),
    (20, "mlp.down_proj", "8 columns zeroed", lambda w: w[:, :8].zero_()),
    (23, "mlp.gate_proj", "one row zeroed", lambda w: w[11].zero_()),
    (26, "self_attn.o_proj", "scaled by 1.01", lambda w: w.mul_(1.01)),
    (29, "mlp.down_proj", "8 columns zeroed", lambda w: w[:, :8].zero_()),
]


def trace(*arguments):
    with io.TextIOWrapper(io.BytesIO()) as stdout, redirect_stdout(stdout):
        assert run(["trace", *map(str, arguments)]) in (0, 1)
        return json.loads(stdout.buffer.getvalue())


def request(model):
    return ["gen-text", "-m", model, "--ids", ",".join(map(str, IDS)), "-n", 1, "--no-stdin"]


def layer_in(name):
    numbered = re.search(r"layers\.(\d+)", name)
    return numbered[1] if numbered else name


def blamed(comparison):
    """Give the layer of the first difference, or that of an earlier onset with a star."""
    if comparison["onset"]:
        return layer_in(comparison["onset"]["pond"]) + "*"
    return layer_in(comparison["first_difference"]["pond"]) if comparison["first_difference"] else "none"


def main(sound, scratch):
    faulty = shutil.copytree(sound, scratch / "faulty", ignore=shutil.ignore_patterns("*.safetensors", "onnx", "runs"))
    logs = {name: scratch / f"{name}.jsonl" for name in ("sound", "recording", "faulty")}
    trace("--json", "--stats", "--log", logs["sound"], *request(sound), "--backend", "reference")
    reference = transformers.AutoModelForCausalLM.from_pretrained(sound, dtype=torch.float32)
    with torch.inference_mode(), record(reference, logs["recording"]):
        reference(torch.tensor([IDS]))

    weights = load_file(sound / "model.safetensors")
    missed = 0
    print(f"{'layer':<6}{'weight':<18}{'fault':<20}{'log':>5}{'recording':>11}{'isolate':>9}{'own error':>11}")
    for layer, module, words, plant in FAULTS:
        name = f"model.layers.{layer}.{module}.weight"
        changed = weights[name].clone()
        plant(changed)
        (faulty / "model.safetensors").unlink(missing_ok=True)
        save_file(weights | {name: changed}, faulty / "model.safetensors")
        with (
            patch.object(against, "Child", ReferenceHere),
            patch.object(against.Against, "_files", lambda self: Files(sound, None)),
        ):
            options = ["--json", "--log", logs["faulty"], "--against", "transformers", "--isolate"]
            worst = trace(*options, *request(faulty))["isolated"][0]
        found = [blamed(trace("diff", "--json", logs["faulty"], logs[other])) for other in ("sound", "recording")]
        found.append(layer_in(worst["layer"]))
        missed += any(each.rstrip("*") != str(layer) for each in found)
        print(f"{layer:<6}{module:<18}{words:<20}{found[0]:>5}{found[1]:>11}{found[2]:>9}{worst['own_error']:>11.1e}")
    print(f"{len(FAULTS) - missed} of {len(FAULTS)} were traced to their own layer. A star marks an onset.")
    return bool(missed)


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    folder = (
        sys.argv[1] if sys.argv[1:] else snapshot_download(ALIASES["smollm2"], allow_patterns=["*.json", "model.*"])
    )
    with TemporaryDirectory() as temporary:
        sys.exit(main(Path(folder), Path(temporary)))
