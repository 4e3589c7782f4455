"""Times each job in turns with its rival, and ranks the gaps. docs/performance.md has the figures.

usage: python -m tests.by_hand.survey FOLDER PROGRAM MODEL.gguf [--check] [--warm] [WORD...]

FOLDER keeps the inputs, 7 GB of them, and each job's latest times. So the survey can run in parts, and every run ends
with the table of all the jobs that have been timed. PROGRAM is llama.cpp as a native program, which takes a GGUF file,
a prompt's file and a count of tokens. MODEL.gguf is jz's default text model in F16. It needs llama-cpp-python too.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from tests.by_hand.survey.jobs import PARTS, jobs_by_part
from tests.helpers.processes import ROOT

# A job gets further turns while it has taken less than this.
ENOUGH_SECONDS = 1.5
MOST_TURNS = 3
TIMES = Path("times.json")


def seconds(command):
    start = time.perf_counter()
    finished = subprocess.run(["bash", "-c", command], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert finished.returncode == 0, (command, finished.stderr[-2000:])
    return time.perf_counter() - start


def measure(job):
    """Give the median seconds of jz and of its rival, and the median of the turns' ratios."""
    turns = []
    while len(turns) < MOST_TURNS and sum(map(sum, turns)) < ENOUGH_SECONDS:
        turns.append((seconds(job.ours), seconds(job.theirs)))
    ours, theirs = map(median, zip(*turns, strict=True))
    return ours, theirs, median(other / own for own, other in turns)


def table_row(job, ours, theirs, speed):
    return f"| {job.name} | {job.rival} | {ours:.2f} | {theirs:.2f} | {speed:.2f}x | {job.aim / speed:.2f} |"


def print_table(jobs, times):
    """Print the jobs that have been timed, the largest gap first."""
    print("| Job | Rival | jz, s | Rival, s | jz's speed | Gap |\n|---|---|---|---|---|---|")
    for job in sorted((job for job in jobs if job.name in times), key=lambda job: times[job.name][2] / job.aim):
        print(table_row(job, *times[job.name]))


def enter(folder):
    """Work in the folder from now on, and write the inputs if it lacks them."""
    folder.mkdir(exist_ok=True)
    os.chdir(folder)
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    os.environ["RIVALS"] = str(ROOT / "tests/by_hand/survey/rivals.py")
    if not TIMES.exists():
        from tests.by_hand.survey.inputs import write_inputs

        write_inputs()
        TIMES.write_text("{}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("folder", "program", "gguf"):
        parser.add_argument(name, type=lambda path: Path(path).resolve())
    parser.add_argument("words", nargs="*", help=f"parts ({', '.join(PARTS)}), or words in jobs' names")
    parser.add_argument("--check", action="store_true", help="only warm up: compile kernels and read the files")
    parser.add_argument("--warm", action="store_true", help="skip the warm-up, since --check has just done it")
    arguments = parser.parse_intermixed_args()
    jobs = jobs_by_part(arguments.program, arguments.gguf)
    enter(arguments.folder)
    times = json.loads(TIMES.read_text())
    for part, job in jobs:
        if arguments.words and not any(word == part or word in job.name for word in arguments.words):
            continue
        if not arguments.warm:
            seconds(job.warm_up or job.ours)
        if not arguments.check:
            times[job.name] = measure(job)
            TIMES.write_text(json.dumps(times))
            print(table_row(job, *times[job.name]), file=sys.stderr, flush=True)
    print_table([job for _, job in jobs], times)


main()
