"""The threads that run programs. `compiled/walker.py` is what they do."""

import ctypes
import os
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cache, partial
from queue import SimpleQueue
from typing import Any, ClassVar

import numpy as np

from jiuzhang_cli.backends.cpu.cache import Routine
from jiuzhang_cli.backends.cpu.compiled import sizes
from jiuzhang_cli.engine.memory import aligned_zeros
from jiuzhang_cli.errors import THREAD_ADVICE, RunError

LEAD = Routine("walker.lead")
ASSIST = Routine("walker.assist")
JOIN = Routine("walker.join")

# A worker that finds its core shared stays away for some seconds: twice as long each time, unless it had a spell alone.
SHORTEST_BACKOFF = 0.001
LONGEST_BACKOFF = 0.25
UNDISTURBED_SECONDS = 0.02


class Team(ABC):
    """Runs one program at a time. It owns its threads' scratch memory."""

    routines: ClassVar[tuple[Routine, ...]]  # which must be loaded before it runs

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.lock = threading.Lock()
        scratch_bytes = threads * sizes.SCRATCH_BYTES
        self.memory = aligned_zeros(scratch_bytes + 8 * sizes.TEAM_WORDS)
        self.words = self.memory[scratch_bytes:].view(np.int64)
        self.words[sizes.SCRATCH] = self.memory.ctypes.data
        self.address = self.words.ctypes.data

    def run(self, program: int, chunks: int, addresses: Mapping[Routine, int]) -> None:
        """Run the program at that address to its end. The GIL is released meanwhile."""
        with self.lock:
            self.words[sizes.PROGRAM] = program
            self.words[sizes.CHUNKS] = chunks
            self.words[sizes.DONE] = 0
            self.words[sizes.RUNS] += 1
            self._work(chunks, addresses)

    @abstractmethod
    def _work(self, chunks: int, addresses: Mapping[Routine, int]) -> None: ...


@cache
def c_function(address: int, parameters: int) -> Callable[..., int]:
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * parameters)(address)


class OwnTeam(Team):
    """The calling thread and some workers, which stay in machine code for as long as programs keep coming.

    The caller never waits for a worker to arrive. So a worker may be asleep, backing off, or lost in a fork.
    """

    routines = (LEAD, ASSIST)

    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self.queues: list[SimpleQueue[bool]] = []  # one for each worker: True wakes it, and False ends it
        self.process = 0  # the one that the workers are in
        weakref.finalize(self, stop_workers, self.queues)

    def _work(self, chunks: int, addresses: Mapping[Routine, int]) -> None:
        if chunks > 1:
            if self.process != os.getpid():
                self._start_workers(c_function(addresses[ASSIST], 2))
            for queue in self.queues:
                if queue.empty():
                    queue.put(True)
        c_function(addresses[LEAD], 1)(self.address)

    def _start_workers(self, assist: Callable[..., int]) -> None:
        self.queues[:] = [SimpleQueue() for _ in range(1, self.threads)]
        for thread, queue in enumerate(self.queues, start=1):
            arguments = (partial(assist, self.address, thread), queue, self.memory)
            try:
                threading.Thread(target=run_worker, args=arguments, name=f"jz-kernels-{thread}", daemon=True).start()
            except RuntimeError as error:
                stop_workers(self.queues)
                raise RunError(f"Only {thread} of {self.threads} threads could start. {THREAD_ADVICE}") from error
        self.process = os.getpid()


def run_worker(assist: Callable[[], int], queue: "SimpleQueue[bool]", memory: np.ndarray) -> None:
    """Assist each run until the team ends. The worker keeps the team's `memory` alive, but not the team."""
    backoff = SHORTEST_BACKOFF
    while queue.get():
        started = time.thread_time()
        while assist():
            was_undisturbed = time.thread_time() - started > UNDISTURBED_SECONDS
            backoff = SHORTEST_BACKOFF if was_undisturbed else min(2 * backoff, LONGEST_BACKOFF)
            time.sleep(backoff)
            started = time.thread_time()
        backoff = SHORTEST_BACKOFF


def stop_workers(queues: "list[SimpleQueue[bool]]") -> None:
    for queue in queues:
        queue.put(False)


class TorchTeam(Team):
    """Torch's own OpenMP threads. Between Torch's steps they spin, and would starve threads of ours."""

    routines = (JOIN,)

    def _work(self, chunks: int, addresses: Mapping[Routine, int]) -> None:
        self.words[sizes.UNDRAWN] = chunks
        self.words[sizes.JOINED] = 0
        openmp_parallel()(addresses[JOIN], self.address, self.threads if chunks > 1 else 1, 0)


@cache
def openmp_parallel() -> Any:
    """Find the function that starts a parallel region in Torch's OpenMP library, or None if it has none."""
    import torch

    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if parallel:
        parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        parallel.restype = None
    return parallel
