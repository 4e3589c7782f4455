"""Runs contenders in turn, each in its own process, so that drift in the machine falls on all alike."""

import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from time import perf_counter, sleep
from typing import Any

from jiuzhang_cli.errors import ModelError, RunError, UsageError
from jiuzhang_cli.inspection.results import FORMAT, OURS, Result, machine_conditions, summarise
from jiuzhang_cli.inspection.workload import Workload

UNITS = {"prefill": "ms/token", "decode": "ms/token", "peak memory": "MB"}
# Long enough for the last contender's threads to stop spinning.
SETTLE_SECONDS = 0.1
# Where a warm-up alone takes longer than this, start-up is lost in the noise, and whole commands are not timed.
LONG_SECONDS = 8


@dataclass(frozen=True)
class Peer:
    kind: str
    packages: dict[str, str]  # module: what pip calls it
    contenders: dict[str, str]  # label: module under `contenders`, and any variant after a colon
    has_command: bool = True


PEERS = {
    "transformers": Peer("text", {"transformers": "transformers"}, {"transformers": "transformers_text"}),
    "llama.cpp": Peer(
        "text",
        {"llama_cpp": "llama-cpp-python", "gguf": "gguf"},
        {"llama.cpp F16": "llamacpp_text", "llama.cpp F16, flash attention": "llamacpp_text:flash"},
        has_command=False,
    ),
    "diffusers": Peer(
        "image", {"diffusers": "diffusers", "transformers": "transformers"}, {"diffusers": "diffusers_image"}
    ),
}


def checked_peers(names: Sequence[str], workload: Workload) -> list[Peer]:
    for name in names:
        if name not in PEERS or PEERS[name].kind != workload.kind:
            known = ", ".join(known for known, peer in PEERS.items() if peer.kind == workload.kind)
            raise UsageError(f"--against {name} is not a peer for {workload.kind}. Choose from: {known}.")
        if not all(map(find_spec, PEERS[name].packages)):
            raise UsageError(f"{name} is not installed. Run: pip install {' '.join(PEERS[name].packages.values())}")
        if workload.random_weights or workload.variant or Path(workload.model).is_file():
            raise UsageError("--against needs a model folder's default weights, so that every engine reads the same.")
    return [PEERS[name] for name in dict.fromkeys(names)]


def worker_command(contender: str, workload: Workload, *more: str) -> list[str]:
    return [sys.executable, "-m", "jiuzhang_cli.inspection.worker", contender, json.dumps(asdict(workload)), *more]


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


def benchmark(
    workload: Workload, against: Sequence[str], runs: int, on_run: Callable[[], None], note: Callable[[str], None]
) -> dict[str, Any]:
    """`runs` timed rounds after one warm-up; `on_run` is called after each of them."""
    peers = checked_peers(against, workload)
    figures: dict[str, dict[str, list[list[float]]]] = defaultdict(lambda: defaultdict(list))
    with ExitStack() as stack:
        workload = replace(workload, scratch=stack.enter_context(tempfile.TemporaryDirectory()))
        ours = Worker(OURS, worker_command(f"jz_{workload.kind}", workload), stack, note)
        workload = replace(workload, folder=ours.conditions.pop("folder"), **ours.conditions.pop("resolved"))
        workers, commands = [ours], {OURS: [sys.executable, "-m", "jiuzhang_cli", *workload.command_line()]}
        if workload.images:
            label = f"{OURS} --no-prefix-cache"
            workers.append(Worker(label, worker_command("jz_image:uncached", workload), stack, note))
        for peer in peers:
            for label, contender in peer.contenders.items():
                workers.append(Worker(label, worker_command(contender, workload), stack, note))
                commands |= {label: worker_command(contender, workload, "--once")} if peer.has_command else {}
        commands["import torch, numba"] = [sys.executable, "-c", "import torch, numba"]
        start = perf_counter()
        ours.measure(warm_up=True)
        commands = commands if perf_counter() - start < LONG_SECONDS else {}
        for worker in workers[1:]:
            worker.measure(warm_up=True)
        for label, command in commands.items():
            wall_time(label, command)
        on_run()
        for _ in range(runs):
            measured = [(name, worker.label, s) for worker in workers for name, s in worker.measure().items()]
            measured += [("whole command", label, wall_time(label, command)) for label, command in commands.items()]
            for name, label, samples in measured:
                figures[name][label].append(samples)
            on_run()
        agreement = workload.picture_differences()

    results: list[Result] = []
    for name, engines in figures.items():
        own = summarise(name, OURS, UNITS.get(name, "ms"), engines.pop(OURS), None)
        results += [own, *(summarise(name, label, own.unit, samples, own) for label, samples in engines.items())]
    conditions = machine_conditions([package for peer in peers for package in peer.packages.values()])
    conditions |= workload.conditions() | ours.conditions | {"runs": runs}
    report = {"format": FORMAT, "conditions": conditions, "results": [asdict(result) for result in results]}
    return report | ({"largest_pixel_difference": agreement} if agreement else {})
