"""Times each job in turns with its rival, and ranks the gaps. docs/performance.md has the figures.

usage: python -m tests.by_hand.survey FOLDER PROGRAM MODEL.gguf [WORD...]

FOLDER keeps the inputs, 5 GB of them, for the next run. PROGRAM is llama.cpp as a native program, which takes a GGUF
file, a prompt's file and a count of tokens. MODEL.gguf is jz's default text model in F16. WORDs choose the jobs whose
names have them. It needs llama-cpp-python too.
"""

import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from tests.by_hand.survey.jobs import all_jobs
from tests.helpers.processes import ROOT

# A job gets further turns while it has taken less than this.
ENOUGH_SECONDS = 4
MOST_TURNS = 5


def seconds(command):
    start = time.perf_counter()
    finished = subprocess.run(["bash", "-c", command], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert finished.returncode == 0, (command, finished.stderr[-2000:])
    return time.perf_counter() - start


def measure(job):
    """Give the median seconds of jz and of its rival, and the median of the turns' ratios."""
    seconds(job.warm_up or job.ours)  # which compiles kernels, and brings the files into the system's cache
    turns = []
    while len(turns) < MOST_TURNS and sum(map(sum, turns)) < ENOUGH_SECONDS:
        turns.append((seconds(job.ours), seconds(job.theirs)))
    ours, theirs = map(median, zip(*turns, strict=True))
    return ours, theirs, median(other / own for own, other in turns)


def main(folder, program, gguf, *words):
    jobs = all_jobs(Path(program).resolve(), Path(gguf).resolve())
    Path(folder).mkdir(exist_ok=True)
    os.chdir(folder)
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    if not Path("ready").exists():
        from tests.by_hand.survey.inputs import write_inputs

        write_inputs()
        Path("ready").touch()
    os.environ["RIVALS"] = str(ROOT / "tests/by_hand/survey/rivals.py")
    rows = []
    for job in jobs:
        if not words or any(word in job.name for word in words):
            ours, theirs, speed = measure(job)
            gap = job.aim / speed
            rows.append((gap, f"| {job.name} | {job.rival} | {ours:.2f} | {theirs:.2f} | {speed:.2f}x | {gap:.2f} |"))
            print(rows[-1][1], file=sys.stderr, flush=True)
    print("| Job | Rival | jz, s | Rival, s | jz's speed | Gap |\n|---|---|---|---|---|---|")
    print("\n".join(row for _, row in sorted(rows, reverse=True)))


main(*sys.argv[1:])
