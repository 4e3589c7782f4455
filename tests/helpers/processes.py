"""Running the installed command, and reading what it wrote."""

import json
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

JZ = str(Path(sys.executable).with_name("jz"))
ROOT = Path(__file__).parents[2]
SAMPLES = ROOT / "samples"
STORED = ROOT / "tests/stored"
INPUTS = ROOT / "tests/inputs"
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
# A child's peak starts at its parent's size, so a small process stands between.
MEASURE = """
import resource, subprocess, sys
code = subprocess.call(sys.argv[1:])
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(peak if sys.platform == "darwin" else 1024 * peak, file=sys.stderr)
sys.exit(code)
"""


class Measured(NamedTuple):
    stdout: str
    stderr: str
    seconds: float
    peak_bytes: int


def measured(*arguments, stdin=subprocess.DEVNULL, code=0):
    start = time.perf_counter()
    finished = subprocess.run(
        [sys.executable, "-c", MEASURE, JZ, *map(str, arguments)], text=True, stdin=stdin, **PIPES
    )
    assert finished.returncode == code, finished.stderr
    return Measured(finished.stdout, finished.stderr, time.perf_counter() - start, int(finished.stderr.split()[-1]))


def pixels(file):
    return np.array(Image.open(file)).astype(int)


def results(lines):
    """Put a batch's results in the order of its rows, each of which must be there once."""
    found = sorted(map(json.loads, lines.splitlines()), key=lambda result: result["index"])
    assert [result["index"] for result in found] == list(range(len(found)))
    return found
