"""The CPU kernels on emulated ARM processors: their tests, and real answers beside this machine's own.

python -m tests.by_hand.check_arm FOLDER [OPTIONS]

It needs Debian and its package qemu-user-static. FOLDER takes 1.5 GB, for an aarch64 Python and its packages.
The kernels are compiled for ARM by this machine, unless --emulate-compiler is given.
Emulation says nothing of speed, and it keeps this machine's order of memory accesses, which is stricter than ARM's.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.by_hand.emulator import PROCESSORS, Emulator
from tests.helpers.processes import pixels

PAGE_BYTES = 16384  # as on a Mac
KERNEL_TESTS = [
    "tests/backends/test_kernels.py",
    "tests/backends/test_quantised_kernels.py",
    "tests/machines/test_blocks.py",
]
JZ = ["-m", "jiuzhang_cli"]
ANSWER = [*JZ, "gen-text", "--raw", "The capital of France is", "-n", "8", "--temperature", "0", "--logprobs", "1"]
ANSWER += ["--threads", "2", "--device", "cpu", "--no-stdin", "--quiet", "--json"]
PICTURE = [*JZ, "gen-image", "a red apple", "--steps", "2", "--seed", "1", "--device", "cpu", "--quiet"]
# Of a token's log-probability. Vectors of another width add in another order, and then some inputs of an integer
# product round the other way.
EXACT_TOLERANCE = 1e-4
QUANTISED_TOLERANCE = 0.15
# The kernels fall back to portable code without a word, so right answers do not show which instructions ran.
USES_SDOT = """
from jiuzhang_cli.backends.cpu.processor import target_processor
import os
os.environ["NUMBA_CPU_NAME"], os.environ["NUMBA_CPU_FEATURES"] = target_processor()
from llvmlite import binding
binding.initialize_native_target()
binding.initialize_native_asmprinter()
from jiuzhang_cli.backends.cpu.compiled import instruction_sets
print(instruction_sets.best_set().dot is instruction_sets.arm_dot)
"""


def tests(arm, options):
    """conftest.py is left out, as it imports transformers and diffusers."""
    finished = arm.run("-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider", "-k", options.k, *KERNEL_TESTS)
    yield "the kernel tests", finished.returncode == 0


def instructions(arm, processor):
    uses_sdot = arm.run("-c", USES_SDOT, stdout=subprocess.PIPE, check=True).stdout == b"True\n"
    has_sdot = "asimddp" in PROCESSORS[processor].features
    yield f"integer products use {'sdot' if uses_sdot else 'portable code'}", uses_sdot == has_sdot


def answers(arm, options):
    models = [(["-m", "smollm2"], EXACT_TOLERANCE), (["-m", "smollm2", "--quant", "q8"], QUANTISED_TOLERANCE)]
    models += [(["-m", str(file.resolve())], QUANTISED_TOLERANCE) for file in options.gguf]
    for model, tolerance in models:
        here = json.loads(subprocess.check_output([sys.executable, *ANSWER, *model]))
        there = json.loads(arm.run(*ANSWER, *model, stdout=subprocess.PIPE, check=True).stdout)
        if there["token_ids"] != here["token_ids"]:
            yield f"{' '.join(model)} gives {there['text']!r}, and here {here['text']!r}", False
            continue
        gap = np.abs(np.subtract(there["token_logprobs"], here["token_logprobs"])).max()
        yield (
            f"{' '.join(model)} gives {there['text']!r} as here, with log-probabilities within {gap:.1g}",
            gap <= tolerance,
        )


def picture(arm, _):
    with tempfile.TemporaryDirectory() as scratch:
        here, there = Path(scratch, "here.png"), Path(scratch, "there.png")
        subprocess.run([sys.executable, *PICTURE, "-o", here], stdout=subprocess.DEVNULL, check=True)
        arm.run(*PICTURE, "-o", there, stdout=subprocess.DEVNULL, check=True)
        gap = np.abs(pixels(here) - pixels(there)).max()
    yield f"a sticker's pixels are within {gap} of those here", gap <= 1


CHECKS = {"tests": tests, "answers": answers, "picture": picture}


def verdicts(processor, options):
    arm = Emulator(options.folder.resolve(), processor, PAGE_BYTES, options.emulate_compiler)
    yield from instructions(arm, processor)
    # Torch's wheel cannot even be imported without ARMv8.1's atomics. Answers need no Torch.
    runs_torch = "atomics" in PROCESSORS[processor].features.split()
    for name in options.only or (CHECKS if runs_torch else ["answers"]):
        yield from CHECKS[name](arm, options)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--gguf", type=Path, action="append", default=[], help="another model to answer with")
    parser.add_argument("--processor", choices=PROCESSORS, action="append")
    parser.add_argument("--only", choices=CHECKS, action="append")
    parser.add_argument("-k", default="", help="chooses among the kernel tests, as in pytest")
    parser.add_argument("--emulate-compiler", action="store_true", help="compile on ARM too, which is slow")
    options = parser.parse_args()
    passed = []
    for processor in options.processor or PROCESSORS:
        for words, is_right in verdicts(processor, options):
            print(f"{'right' if is_right else 'WRONG'} {processor}: {words}", flush=True)
            passed.append(is_right)
    sys.exit(0 if all(passed) else 1)
