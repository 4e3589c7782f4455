"""Runs contenders in turn, each in its own process, so that drift in the machine falls on all alike."""

import json
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from time import sleep
from typing import Any

from jiuzhang_cli.errors import Note, ignore_note
from jiuzhang_cli.inspection.benchmarks import lineups
from jiuzhang_cli.inspection.benchmarks.agreement import picture_differences
from jiuzhang_cli.inspection.benchmarks.baseline import Baseline
from jiuzhang_cli.inspection.benchmarks.results import FORMAT, OURS, WHOLE_COMMAND, Figures, Result, summarise
from jiuzhang_cli.inspection.benchmarks.workload import DEFAULT_RUNS, BenchOptions, Workload, milliseconds
from jiuzhang_cli.inspection.child import Child, failure, send_note
from jiuzhang_cli.system import PYTHON, child_environment, machine_conditions
from jiuzhang_cli.text_input import read_json

# Where a warm-up alone takes longer than this, start-up is lost in the noise, and whole commands are not timed.
LONG_MILLISECONDS = 8000
# Timed beside a whole command, as the part of it that no change to jz can shorten.
BARE_IMPORTS = {"text": "import numpy", "embed": "import numpy", "image": "import torch"}
# Long enough for the last contender's threads to stop spinning.
SETTLE_SECONDS = 0.1

# By figure, then by engine, then by run.
Samples = dict[str, dict[str, list[list[float]]]]
# What runs each whole command, by engine.
Commands = dict[str, Callable[[], None]]


class Worker:
    """A contender that is ready in a process of its own, which `stack` ends."""

    def __init__(self, entry: lineups.Entry, workload: Workload, stack: ExitStack, note: Note) -> None:
        self.label = entry.label
        self._note = note
        self._note_count = 0
        self._child = _started(entry, workload, stack, self._pass_on)
        self.workload: Workload = self._child.ask("workload")
        self.conditions: dict[str, Any] = self._child.ask("conditions")
        self.work: dict[str, Sequence[float]] = self._child.ask("work")  # FLOPs and bytes, by figure

    def warm_up(self) -> float:
        """Time a warm-up, in milliseconds. Repeat one that brings a note, as compiling kernels does."""
        notes_before = self._note_count
        taken = milliseconds(self._ask_when_settled, "warm_up")
        if self._note_count > notes_before:
            taken = milliseconds(self._ask_when_settled, "warm_up")
        self.conditions = self._child.ask("conditions")
        return taken

    def measure(self) -> Figures:
        figures: Figures = self._ask_when_settled("measure") | self._child.ask("memory_figures")
        return figures

    def _ask_when_settled(self, method: str) -> Any:
        sleep(SETTLE_SECONDS)
        return self._child.ask(method)

    def _pass_on(self, message: str) -> None:
        self._note(message)
        self._note_count += 1


class Benchmark:
    def __init__(self, workload: Workload, options: BenchOptions, note: Note) -> None:
        lineups.check_peers(options.peers, workload)
        self.workload = workload
        self.options = options
        self.note = note
        self.runs = 1 if workload.kind == "quality" else options.runs or DEFAULT_RUNS
        self.batch_sizes: dict[str, int] = {}  # of the peers that choose theirs while warming up
        self.baseline = Baseline.read(read_json(options.baseline), str(options.baseline)) if options.baseline else None

    def report(self, on_round: Callable[[], None]) -> dict[str, Any]:
        """Run the benchmark, and return its report. Call `on_round` after the warm-up, and after each of the runs."""
        with ExitStack() as stack:
            scratch = stack.enter_context(tempfile.TemporaryDirectory())
            entry = lineups.OUR_ENTRIES[self.workload.kind]
            ours = Worker(entry, replace(self.workload, scratch=scratch), stack, self.note)
            self.workload = ours.workload
            lineups.check_settled(self.options.peers, self.workload)
            conditions = self._conditions(ours)
            if self.baseline:
                self.baseline.check_conditions(conditions)
            limits = self._limits() if ours.work else {}
            samples = self._samples(ours, stack, on_round)
            differences = picture_differences(self.workload)

        results = _results(samples, ours.work, limits)
        report = {"format": FORMAT, "conditions": conditions, "results": [asdict(result) for result in results]}
        if limits:
            report["limits"] = limits
        if self.batch_sizes:
            report["batch_sizes"] = self.batch_sizes
        if differences:
            report["largest_pixel_difference"] = differences
        if self.baseline:
            changes = self.baseline.changes(results, self.options.allowed_percent)
            report["baseline"] = [change._asdict() for change in changes]
        return report

    def _conditions(self, ours: Worker) -> dict[str, Any]:
        """Gather the conditions as a saved report has them, so that they can be compared with one's."""
        packages = [package for peer in self.options.peers for package in lineups.PEERS[peer].packages.values()]
        conditions = machine_conditions(packages) | self.workload.conditions() | ours.conditions | {"runs": self.runs}
        return dict(json.loads(json.dumps(conditions)))

    def _limits(self) -> dict[str, float]:
        """Measure the machine's limits in a process of their own, so that the buffers count against no one's memory."""
        with ExitStack() as stack:
            limits: dict[str, float] = Child("The benchmark of this machine", stack).call(
                "benchmarks.limits:limits_for", self.workload
            )
        return limits

    def _samples(self, ours: Worker, stack: ExitStack, on_round: Callable[[], None]) -> Samples:
        entries = lineups.other_entries(self.workload, self.options.peers)
        others = [Worker(entry, self.workload, stack, self.note) for entry in entries]
        commands = self._whole_commands(entries) if self._times_commands(ours.warm_up()) else {}
        for worker in others:
            worker.warm_up()
        self.batch_sizes = {
            worker.label: worker.conditions["batch"] for worker in others if "batch" in worker.conditions
        }
        for command in commands.values():
            command()
        on_round()

        samples: Samples = defaultdict(lambda: defaultdict(list))
        for _ in range(self.runs):
            for worker in (ours, *others):
                for name, values in worker.measure().items():
                    samples[name][worker.label].append(values)
            for label, command in commands.items():
                samples[WHOLE_COMMAND][label].append([milliseconds(command)])
            if self.baseline:
                self.baseline.check_figures(samples.keys(), self.options.partial)
            on_round()
        return samples

    def _times_commands(self, warm_up_milliseconds: float) -> bool:
        """Decide whether to time whole commands. A GPU that holds every contender's model has no room for one."""
        workload = self.workload
        if workload.kind not in BARE_IMPORTS or workload.context or workload.options.device != "cpu":
            return False
        if self.baseline:  # or else a slowdown could itself take this figure out of the comparison
            return WHOLE_COMMAND in self.baseline.runs
        return warm_up_milliseconds < LONG_MILLISECONDS

    def _whole_commands(self, entries: list[lineups.Entry]) -> Commands:
        commands: Commands = {OURS: partial(_run_python, OURS, "-m", "jiuzhang_cli", *self.workload.command_line())}
        for entry in entries:
            if entry.has_command:
                commands[entry.label] = partial(_run_peers_command, entry, self.workload)
        bare_import = BARE_IMPORTS[self.workload.kind]
        commands[bare_import] = partial(_run_python, bare_import, "-c", bare_import)
        return commands


def _started(entry: lineups.Entry, workload: Workload, stack: ExitStack, note: Note) -> Child:
    child = Child(f"The benchmark of {entry.label}", stack, note)
    child.keep(f"benchmarks.contenders.{entry.contender}", workload, send_note)
    return child


def _run_peers_command(entry: lineups.Entry, workload: Workload) -> None:
    """Run a peer from its start to its exit, as a user's script would."""
    with ExitStack() as stack:
        child = _started(entry, workload, stack, ignore_note)
        child.ask("whole_command")
        child.finish()


def _run_python(label: str, *arguments: str) -> None:
    ended = subprocess.run(
        [*PYTHON, *arguments], stdin=subprocess.DEVNULL, capture_output=True, env=child_environment()
    )
    if ended.returncode:
        raise failure(f"The benchmark of {label}", ended.returncode, ended.stderr)


def _results(samples: Samples, work: dict[str, Sequence[float]], limits: dict[str, float]) -> list[Result]:
    results: list[Result] = []
    for name, engines in samples.items():
        limit = _least_milliseconds(work[name], limits) if name in work else None
        by_engine = {OURS: summarise(name, OURS, engines[OURS], limit=limit)}
        for engine, runs in engines.items():
            if engine != OURS:
                by_engine[engine] = summarise(name, engine, runs, by_engine[lineups.compared_with(engine)])
        results += by_engine.values()
    return results


def _least_milliseconds(work: Sequence[float], limits: dict[str, float]) -> float:
    flops, moved_bytes = work
    return 1000 * max(flops / limits["flops_per_second"], moved_bytes / limits["bytes_per_second"])
