"""Compare a LoRA on a real model with PEFT, and time it.

    python -m tests.by_hand.check_lora MODEL_FOLDER [--gguf FILE]... [--llama-cpp SOURCE]
    python -m tests.by_hand.check_lora MODEL_FOLDER [--gguf FILE]... --time

The adapter is random, of rank 16 on every linear layer. With llama.cpp's source, its converter also makes a GGUF one.
"""

import argparse
import statistics
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import peft
import torch
import transformers

import jiuzhang_cli
from tests.helpers.engines import logits_after_each
from tests.helpers.text_parity import oracle

TEXT = (
    "Ponds freeze from the top because water is densest at four degrees. Colder water floats, and so does ice, "
    "which then shields the water below from the air. Fish spend the winter near the bottom, where they hardly move."
)
TOLERANCE = 1e-3


@torch.no_grad()
def make_adapter(folder, target):
    torch.manual_seed(0)
    model = peft.get_peft_model(oracle(folder), peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.normal_(0, 0.02)
    model.save_pretrained(target)


def log_probabilities(model, ids, **options):
    return torch.from_numpy(logits_after_each(jiuzhang_cli.load(model, **options).text, ids)).log_softmax(-1)


@torch.no_grad()
def compare(model, ids, adapters):
    """Give whether each adapter is within the tolerance of PEFT, at every position and for every token.

    PEFT gets a quantised model's weights unpacked. The default backend also rounds the inputs of those, so there the
    reference backend is judged, and the default one's divergence is shown with the adapter and without.
    """
    file = {"gguf_file": model.name} if model.is_file() else {}
    base = transformers.AutoModelForCausalLM.from_pretrained(model.parent if file else model, dtype="float32", **file)
    plain = base(torch.tensor([ids])).logits[0].log_softmax(-1)
    expected = peft.PeftModel.from_pretrained(base, adapters[0])(torch.tensor([ids])).logits[0].log_softmax(-1)
    print(f"{model.name}: the adapter moves a log-probability by {(expected - plain).abs().mean():.2f} on average")
    is_quantised = any(spec.is_packed for spec in jiuzhang_cli.load(model).source.stated_specs().values())
    backend = "reference" if is_quantised else "tuned"
    errors = [(log_probabilities(model, ids, lora=lora, backend=backend) - expected).abs().max() for lora in adapters]
    for adapter, error in zip(adapters, errors, strict=True):
        print(f"  {adapter.name}, {backend} backend: the largest error is {error:.1e}")
    for lora, theirs in ((adapters[0], expected), ((), plain)) if is_quantised else ():
        divergence = (theirs.exp() * (theirs - log_probabilities(model, ids, lora=lora))).sum(-1).mean()
        print(f"  tuned backend, {'with' if lora else 'without'} it: the KL divergence is {divergence:.4f}")
    return max(errors) < TOLERANCE


def time_decoding(model, adapter):
    pair = [jiuzhang_cli.load(model, lora=lora) for lora in ((), adapter)]
    request = {"raw": True, "max_tokens": 64, "ignore_eos": True, "no_lookahead": True}
    rounds = np.array([[each.generate(TEXT, **request).timings["decode"] for each in pair] for _ in range(6)])[1:]
    ratio = statistics.median(rounds[:, 1] / rounds[:, 0])
    print(f"{model.name}: {63 / np.median(rounds[:, 0]):.0f} tokens/s alone, and {ratio:.2f} times as long with it")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--gguf", type=Path, action="append", default=[])
    parser.add_argument("--llama-cpp", type=Path)
    parser.add_argument("--time", action="store_true")
    arguments = parser.parse_args()
    with TemporaryDirectory() as scratch:
        adapters = [Path(scratch, "peft")]
        make_adapter(arguments.folder, adapters[0])
        if arguments.time:
            for model in [arguments.folder, *arguments.gguf]:
                time_decoding(model, adapters[0])
            return 0
        if arguments.llama_cpp:
            adapters.append(Path(scratch, "lora.gguf"))
            converter = [sys.executable, arguments.llama_cpp / "convert_lora_to_gguf.py", "--base", arguments.folder]
            subprocess.run([*converter, "--outfile", adapters[1], adapters[0]], check=True, stderr=subprocess.DEVNULL)
        ids = jiuzhang_cli.load(arguments.folder).tokenize(TEXT)
        verdicts = [compare(model, ids, adapters) for model in [arguments.folder, *arguments.gguf]]
        return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
