"""A batch on Ray. Ray places the workers and reports their deaths; rows go out and results come back as messages."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple

from jiuzhang_cli import __version__
from jiuzhang_cli.batches.ray_session import connected
from jiuzhang_cli.batches.rows import Outcome, Outcomes, Row, RowKind, Worker, WorkerFactory, response_body
from jiuzhang_cli.checkpoints.sources.source import typed_path
from jiuzhang_cli.errors import JzError, Note, RunError, UsageError
from jiuzhang_cli.model import Model
from jiuzhang_cli.runtime.options import Options

# Decoding is bound by memory bandwidth, so more cores than this serve better as another worker.
MOST_CORES = 8
MOST_DEATHS = 3


@dataclass(frozen=True)
class WorkerSetup:
    """All that a worker needs to load its model."""

    new_worker: WorkerFactory
    model: str
    options: Options
    processes: int  # the workers on one node, which divide its memory
    most_rows: int  # in a task


class JzWorker:
    """The Ray actor. Its model loads with its first rows, so that a fault in loading comes back like any other."""

    def __init__(self) -> None:
        self.worker: Worker | None = None
        self.notes: list[str] = []

    def version(self) -> str:
        return __version__

    def run(self, setup: WorkerSetup, rows: Sequence[Row]) -> tuple[list[Outcome], list[str]]:
        self.notes.clear()
        if not self.worker:
            model = Model(setup.model, setup.options, self.notes.append, processes=setup.processes)
            self.worker = setup.new_worker(model, setup.most_rows)
        return list(self.worker.run(rows)), self.notes


class Task(NamedTuple):
    """The rows that go to a worker in one message. A new worker first gets none, to show that it has started."""

    rows: Sequence[Row]
    deaths: int = 0  # of workers that had it


def spread(
    address: str, kind: RowKind, model: str, options: Options, rows: Iterator[Row], total: int, note: Note
) -> Outcomes:
    """Run the `total` rows on the cluster at this address."""
    with connected(address) as ray:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        reserved, workers_by_node = worker_resources(nodes, options)
        count = min(sum(workers_by_node), total)
        note(f"Ray workers: {count}.")
        files: dict[str, Any] = {
            name: file.absolute() for name, file in vars(options).items() if isinstance(file, Path)
        }
        options = replace(
            options,
            **files,
            device="cuda" if "num_gpus" in reserved else "cpu",
            threads=reserved["num_cpus"],
            config=options.config and _from_anywhere(options.config),
        )
        processes = min(max(workers_by_node), count)
        most_rows = min(kind.rows_per_task, ceil(total / count))
        setup = WorkerSetup(kind.new_worker, _from_anywhere(model), options, processes, most_rows)
        pool = WorkerPool(ray, ray.remote(**reserved)(JzWorker), setup, note)
        for _ in range(count):
            pool.start_worker()
        for outcome in pool.run(rows):
            answer = response_body(outcome.result) or outcome.result
            if "model" in answer:  # a worker knows the model by its absolute path, and not by the user's name for it
                answer["model"] = model
            yield outcome


def worker_resources(nodes: Sequence[dict[str, float]], options: Options) -> tuple[dict[str, int], list[int]]:
    """Work out what one worker reserves, and how many such workers each node holds."""
    cores = [int(node.get("CPU", 0)) for node in nodes]
    gpus = [int(node.get("GPU", 0)) for node in nodes]
    devices = ("auto", "cpu", "cuda") if any(gpus) else ("auto", "cpu")
    if options.device not in devices:
        raise UsageError(
            f"`device={options.device}` is not available: a worker has the CPU, or one of the cluster's GPUs as cuda."
        )
    if options.device != "cpu" and any(gpus):
        return {"num_cpus": options.threads or 1, "num_gpus": 1}, gpus
    smallest_node = min((count for count in cores if count), default=MOST_CORES)
    threads = options.threads or min(smallest_node, MOST_CORES)
    counts = [count // threads for count in cores]
    if not any(counts):
        raise UsageError(f"No node of the cluster has {threads} cores for a worker. `threads` sets how many it takes.")
    return {"num_cpus": threads}, counts


class WorkerPool:
    """Keeps every worker busy, and replaces those that die."""

    def __init__(self, ray: Any, actor_class: Any, setup: WorkerSetup, note: Note) -> None:
        self.ray = ray
        self.actor_class = actor_class
        self.setup = setup
        self.note = note
        self.busy: dict[Any, tuple[Any, Task]] = {}  # each awaited reply, with its actor and its task
        self.idle: list[Any] = []
        self.waiting: deque[Task] = deque()

    def start_worker(self, deaths: int = 0) -> None:
        """Start one more worker. `deaths` counts those before it that died as they started."""
        actor = self.actor_class.remote()
        self.busy[actor.version.remote()] = (actor, Task((), deaths))

    def run(self, rows: Iterator[Row]) -> Iterator[Outcome]:
        while True:
            if not self.waiting and (fresh := list(islice(rows, self.setup.most_rows))):
                self.waiting.append(Task(fresh))
            if self.waiting and self.idle:
                actor = self.idle.pop()
                task = self.waiting.popleft()
                self.busy[actor.run.remote(self.setup, task.rows)] = (actor, task)
            elif self.waiting or any(task.rows for _, task in self.busy.values()):
                yield from self._next_reply()
            else:
                return

    def _next_reply(self) -> list[Outcome]:
        """Wait for any worker to reply or to die, and give the outcomes that this settles."""
        finished, _ = self.ray.wait(list(self.busy), num_returns=1)
        ready = finished[0]
        actor, task = self.busy.pop(ready)
        try:
            reply = self.ray.get(ready)
        except self.ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, JzError):
                raise error.cause from error
            raise RunError(f"A Ray worker failed: {error.cause!r}.") from error
        except self.ray.exceptions.RayError as error:
            failed = self.after_death(task, error)
            self.ray.kill(actor)
            died_while_starting = not task.rows
            self.start_worker(deaths=task.deaths + 1 if died_while_starting else 0)
            return failed
        self.idle.append(actor)
        if not task.rows:  # a new worker's first reply is its version
            if reply != __version__:
                raise RunError(
                    f"A Ray worker has jz {reply}, and this is {__version__}. Install the same on every node."
                )
            return []
        outcomes, notes = reply
        for message in notes:
            self.note(message)
        return list(outcomes)

    def after_death(self, task: Task, error: Exception) -> list[Outcome]:
        """Queue a dead worker's rows again, or give up on them.

        After a second death they go singly, so that one which kills its workers fails alone.
        """
        deaths = task.deaths + 1
        if deaths < MOST_DEATHS:
            self.note(f"A Ray worker died, and another takes its place. Rows to run again: {len(task.rows)}.")
            groups = [task.rows] if deaths == 1 else [[row] for row in task.rows]
            self.waiting.extend(Task(group, deaths) for group in groups if group)
            return []
        if task.rows:
            return [task.rows[0].failed(f"{deaths} Ray workers died while running this row.")]
        cause = str(error).strip().splitlines()[-1]
        raise RunError(f"Ray workers die as they start. Is jz installed on every node? {cause}") from error


def _from_anywhere(model: str) -> str:
    """Make a local model's path absolute, as a worker has another current folder."""
    path = typed_path(model)
    return str(path.absolute()) if path else model
