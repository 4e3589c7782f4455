"""Reading weights ahead of the steps that need them.

Weights that do not fit in memory are streamed: a window of steps at a time, with the next one read ahead. A step that
needs only some of its weights, as a mixture of experts does, fetches those itself, one at a time.
Mapped weights that do fit are touched on an idle core, while Python is still readying the kernels.
"""

import mmap
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from jiuzhang_cli.engine.buffers import WHOLE, Buffer, OnDemand, Piece
from jiuzhang_cli.engine.machine import MACHINES, every_byte, selectable, selections
from jiuzhang_cli.engine.plan import Plan, Pond, Step
from jiuzhang_cli.engine.weights import WeightCache, Weights, stored_pieces

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor

# A window of steps closes once it needs this much of the streamed weights.
WINDOW_BYTES = 16 << 20


def streaming_bytes(plan: Plan, sizes: Mapping[str, int], on_host: bool) -> int:
    """Count the most bytes that streaming such weights holds at once: a window, and on the host the next too."""
    on_demand = selectable(plan)
    by_step = sorted(sum(sizes.get(name, 0) for name in step.reads if name not in on_demand) for step in plan.steps)
    windows = 2 if on_host else 1
    in_windows = min(sum(by_step[-windows:]) + windows * WINDOW_BYTES, sum(by_step))
    # An alternative is let go only once the next has been fetched.
    return in_windows + (windows + 1) * _largest_alternative(plan, sizes)


def _largest_alternative(plan: Plan, sizes: Mapping[str, int]) -> int:
    largest = 0
    for step, selection in selections(plan):
        matrices = [sizes.get(name, 0) // selection.stacked for name in step.reads[selection.first_read :]]
        each = len(matrices) * selection.stacked // selection.alternatives
        largest = max(largest, *(sum(matrices[first : first + each]) for first in range(0, len(matrices), each)))
    return largest


class Stream:
    """Gives each window of a plan its weights, while a thread reads the next window's from the disk."""

    def __init__(self, weight_cache: WeightCache, weights: Weights, plan: Plan) -> None:
        self.weight_cache = weight_cache
        self.weights = weights
        self.ponds = {name: plan.pond[name] for name in weight_cache.streamed(plan.domain) if name in plan.pond}
        self.selectable = selectable(plan) & self.ponds.keys() if self.ponds else set()
        self.windowed = self.ponds.keys() - self.selectable
        self._ahead: Future[list[object]] | None = None

    @cached_property
    def _reader(self) -> "ThreadPoolExecutor":
        from concurrent.futures import ThreadPoolExecutor

        return ThreadPoolExecutor(1)

    def on_demand(self) -> dict[str, Buffer]:
        """Make stand-ins for the streamed weights that steps fetch for themselves."""
        ponds = [self.ponds[name] for name in self.selectable]
        return {p.name: OnDemand(p.spec, partial(self.fetch, p), partial(self._read_ahead, p)) for p in ponds}

    def windows(self, steps: Sequence[Step]) -> Iterator[list[Step]]:
        window = []
        nbytes = 0
        for step in steps:
            window.append(step)
            nbytes += sum(pond.spec.nbytes for pond in self.read_by([step]))
            if nbytes >= WINDOW_BYTES:
                yield window
                window = []
                nbytes = 0
        if window:
            yield window

    def read_by(self, steps: Sequence[Step]) -> list[Pond]:
        """List the streamed weights that must be fetched for these steps, each once."""
        names = dict.fromkeys(name for step in steps for name in step.reads)
        return [self.ponds[name] for name in names if name in self.windowed]

    def fetch(self, pond: Pond, piece: Piece = WHOLE) -> Buffer:
        return self.weight_cache.fetch(pond, self.weights, piece)

    def advance(self, now: Sequence[Pond], following: Sequence[Pond]) -> dict[str, Buffer]:
        """Fetch the weights that are wanted `now`, and start reading those `following`."""
        if self._ahead:
            self._ahead.result()  # the future holds what it read, until it is replaced below
        buffers = {pond.name: self.fetch(pond) for pond in now}
        self._ahead = self._reader.submit(self._read, following)
        return buffers

    def _read_ahead(self, pond: Pond, piece: Piece) -> Callable[[], object]:
        return self._reader.submit(self._read, [pond], piece).result

    def _read(self, ponds: Sequence[Pond], piece: Piece = WHOLE) -> list[object]:
        return [self.weights.read_ahead(*stored) for pond in ponds for stored in stored_pieces(pond, piece)]


# A fault maps the pages around it too.
STRIDE = 16 << 10
# Starting the thread and waiting for the GIL cost more than a shorter stretch gains.
SHORTEST_STRETCH = 4 << 20


def touch_ahead(plan: Plan, storage: Mapping[str, Buffer]) -> None:
    """Start a thread that brings mapped weights into memory.

    Otherwise the first run takes a page fault every few rows, which doubles the time of a short prompt.
    It touches only those that every run reads whole, so that no memory is taken that would otherwise stay free.
    """
    names = {name for step in plan.steps if MACHINES[step.machine].traffic is every_byte for name in step.reads}
    mapped = [storage[name] for name in names if storage[name].on_host and not storage[name].owner.flags.writeable]
    stretches = [stretch for stretch in _stretches(mapped) if len(stretch) * STRIDE >= SHORTEST_STRETCH]

    def touch(owners: list[Buffer]) -> None:
        """Read the stretches, while holding the `owners` that keep them mapped. NumPy releases the GIL meanwhile."""
        for stretch in stretches:
            stretch.max()

    if stretches:
        threading.Thread(target=touch, args=(mapped,), name="jz-paging", daemon=True).start()


def _stretches(buffers: list[Buffer]) -> Iterator[np.ndarray]:
    """Yield a byte of every `STRIDE` in each run of neighbouring buffers. A gap under a page is sure to be mapped."""
    runs: list[list[Buffer]] = []
    for buffer in sorted(buffers, key=lambda buffer: buffer.address):
        if not runs or buffer.address - _end(runs[-1][-1]) >= mmap.PAGESIZE:
            runs.append([])
        runs[-1].append(buffer)
    for run in runs:
        count = (_end(run[-1]) - run[0].address) // STRIDE
        yield np.lib.stride_tricks.as_strided(run[0].owner, (count,), (STRIDE,))


def _end(buffer: Buffer) -> int:
    return buffer.address + buffer.nbytes
