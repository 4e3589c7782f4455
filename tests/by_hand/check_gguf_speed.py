"""Times prefill and decoding of a large GGUF file beside llama.cpp, in turns.

python -m tests.by_hand.check_gguf_speed FILE.gguf

`jz bench` loads the weights for each of its many figures. Here each engine loads them once.
"""

import sys
import time
from operator import truediv
from statistics import median
from unittest import mock

import llama_cpp

from jiuzhang_cli.inspection.benchmarks.contenders.jz_text import SinglePrompt
from jiuzhang_cli.inspection.benchmarks.contenders.llamacpp_text import FlashLlamaCpp, LlamaCpp
from jiuzhang_cli.inspection.benchmarks.workload import PREFILL_TOKENS, Workload, milliseconds
from jiuzhang_cli.runtime.options import Options

DECODED_TOKENS = 16


def warmed_up(file):
    ours = SinglePrompt(Workload(kind="text", model=file, options=Options(), decode_tokens=DECODED_TOKENS), print)
    plain = LlamaCpp(ours.workload, print)
    with mock.patch.object(llama_cpp, "llama_model_load_from_file", return_value=plain.engine.model):
        flash = FlashLlamaCpp(ours.workload, print)
    engines = {"jz": ours, "llama.cpp": plain, "llama.cpp, flash": flash}
    for engine in engines.values():
        engine.warm_up()
    return engines


def prefill(engine):
    return milliseconds(engine.feed, engine.workload.token_ids(PREFILL_TOKENS)) / PREFILL_TOKENS


def decode(engine):
    return median(milliseconds(engine.feed, [token]) for token in engine.workload.token_ids(DECODED_TOKENS))


def compare(engines, measure, rounds):
    """Print the median of each round's ratio to whichever of llama.cpp's ways is faster, and each engine's speed."""
    speeds = {name: [] for name in engines}
    for _ in range(rounds):
        for name, engine in engines.items():
            time.sleep(0.03)  # until the last engine's threads have stopped spinning
            engine.rewind(0)
            speeds[name].append(1000 / measure(engine))
    ours, *theirs = speeds.values()
    ratios = sorted(map(truediv, ours, max(theirs, key=median)))
    each = ", ".join(f"{name} {median(own):.0f}" for name, own in speeds.items())
    print(f"{measure.__name__}: {median(ratios):.2f}x, from {ratios[0]:.2f} to {ratios[-1]:.2f}. Tokens/s: {each}")


if __name__ == "__main__":
    engines = warmed_up(sys.argv[1])
    compare(engines, prefill, rounds=2)
    compare(engines, decode, rounds=15)
