"""Runs contenders in turn, each in its own process, so that drift in the machine falls on all alike."""

import json
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from time import perf_counter, sleep
from typing import Any

from jiuzhang_cli.errors import ModelError, RunError, UsageError
from jiuzhang_cli.inspection.benchmarks.lineups import PEERS, check_device, check_peers, others
from jiuzhang_cli.inspection.benchmarks.results import FORMAT, OURS, Baseline, Result, summarise
from jiuzhang_cli.inspection.benchmarks.workload import PYTHON, Workload
from jiuzhang_cli.system import machine_conditions

UNITS = {"prefill": "ms/token", "decode": "ms/token", "peak memory": "MB", "weights": "MB"}
UNITS |= {"KL divergence": "nats", "top-1 disagreement": "%"}
# Long enough for the last contender's threads to stop spinning.
SETTLE_SECONDS = 0.1
# Where a warm-up alone takes longer than this, start-up is lost in the noise, and whole commands are not timed.
LONG_SECONDS = 8


# Figures by name, then by engine, then by run.
Samples = dict[str, dict[str, list[list[float]]]]


def worker_command(contender: str, workload: Workload, *more: str) -> list[str]:
    module = "jiuzhang_cli.inspection.benchmarks.worker"
    return [*PYTHON, "-m", module, contender, json.dumps(asdict(workload)), *more]


class Worker:
    def __init__(self, label: str, command: list[str], stack: ExitStack, note: Callable[[str], None]) -> None:
        self.note = note
        self.label, self.errors = label, stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.errors}
        self.process = stack.enter_context(subprocess.Popen(command, bufsize=0, **pipes))
        stack.callback(self.process.kill)
        self.conditions = self._reply()

    def measure(self, warm_up: bool = False) -> dict[str, list[float]]:
        assert self.process.stdin
        sleep(SETTLE_SECONDS)
        self.process.stdin.write(b"warm up\n" if warm_up else b"\n")
        return self._reply()

    def _reply(self) -> dict[str, Any]:
        assert self.process.stdout
        if not (line := self.process.stdout.readline()):
            self.errors.seek(0)
            raise failure(self.label, self.errors.read())
        reply: dict[str, Any] = json.loads(line)
        if "note" in reply:
            self.note(reply["note"])
            return self._reply()
        if "error" in reply:
            raise {2: UsageError, 3: ModelError}.get(reply["exit_code"], RunError)(reply["error"])
        return reply


def failure(label: str, stderr: bytes) -> RunError:
    last_line = stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return RunError(f"The benchmark of {label} failed: {last_line or 'it was killed'}")


def wall_time(label: str, command: list[str]) -> list[float]:
    start = perf_counter()
    finished = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if finished.returncode:
        raise failure(label, finished.stderr)
    return [1000 * (perf_counter() - start)]


@dataclass
class Benchmark:
    workload: Workload
    peers: Sequence[str]
    runs: int
    baseline: Baseline | None
    allowed_percent: float
    note: Callable[[str], None]

    def report(self, on_round: Callable[[], None]) -> dict[str, Any]:
        check_peers(self.peers, self.workload)
        with ExitStack() as stack:
            self.workload = replace(self.workload, scratch=stack.enter_context(tempfile.TemporaryDirectory()))
            ours = Worker(OURS, worker_command(f"jz_{self.workload.kind}", self.workload), stack, self.note)
            self.workload = replace(
                self.workload, folder=ours.conditions.pop("folder"), **ours.conditions.pop("resolved")
            )
            check_device(self.peers, self.workload)
            work = ours.conditions.pop("work", {})
            conditions = machine_conditions(
                [package for peer in self.peers for package in PEERS[peer].packages.values()]
            )
            conditions = json.loads(
                json.dumps(conditions | self.workload.conditions() | ours.conditions | {"runs": self.runs})
            )
            if self.baseline:
                self.baseline.check_comparable(conditions)
            limits = self._limits() if work else {}
            results = _results(self._rounds(ours, stack, on_round), work, limits)
            extras: dict[str, Any] = {"limits": limits, "largest_pixel_difference": self.workload.picture_differences()}
        extras["baseline"] = self.baseline.changes(results, self.allowed_percent) if self.baseline else None
        report = {"format": FORMAT, "conditions": conditions, "results": [asdict(result) for result in results]}
        return report | {key: value for key, value in extras.items() if value}

    def _limits(self) -> dict[str, float]:
        with ExitStack() as stack:
            return Worker("this machine", worker_command("machine", self.workload), stack, self.note).conditions

    def _rounds(self, ours: Worker, stack: ExitStack, on_round: Callable[[], None]) -> Samples:
        workload, entries = self.workload, others(self.workload, self.peers)
        workers = [ours, *(Worker(e.label, worker_command(e.contender, workload), stack, self.note) for e in entries)]
        commands = {}
        if workload.kind != "quality":
            start = perf_counter()
            ours.measure(warm_up=True)
            # A card that holds every contender's model has no room for a command's.
            has_commands = workload.kind != "attention" and not workload.context and workload.device == "cpu"
            if has_commands and perf_counter() - start < LONG_SECONDS:
                commands[OURS] = [*PYTHON, "-m", "jiuzhang_cli", *workload.command_line()]
                commands |= {e.label: worker_command(e.contender, workload, "--once") for e in entries if e.has_command}
                commands["import torch, numba"] = [*PYTHON, "-c", "import torch, numba"]
            for worker in workers[1:]:
                worker.measure(warm_up=True)
            for label, command in commands.items():
                wall_time(label, command)
        on_round()
        samples: Samples = defaultdict(lambda: defaultdict(list))
        for _ in range(self.runs):
            measured = [(name, worker.label, s) for worker in workers for name, s in worker.measure().items()]
            measured += [("whole command", label, wall_time(label, command)) for label, command in commands.items()]
            for name, label, values in measured:
                samples[name][label].append(values)
            on_round()
        return samples


def _results(samples: Samples, work: dict[str, list[float]], limits: dict[str, float]) -> list[Result]:
    results: list[Result] = []
    for name, engines in samples.items():
        flops, moved = work.get(name, (0, 0))
        limit = 1000 * max(flops / limits["flops_per_second"], moved / limits["bytes_per_second"]) if moved else None
        own = summarise(name, OURS, UNITS.get(name, "ms"), engines.pop(OURS), None, limit)
        results += [own, *(summarise(name, label, own.unit, runs, own) for label, runs in engines.items())]
    return results
