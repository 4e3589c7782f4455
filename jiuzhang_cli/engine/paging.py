"""Bringing mapped weights into memory on an idle core, while Python is still readying the kernels.

Otherwise the first run takes a page fault every few rows, which doubles the time of a short prompt.
"""

import mmap
import threading
from collections.abc import Iterator, Mapping

import numpy as np

from jiuzhang_cli.engine.buffers import Buffer
from jiuzhang_cli.engine.machine import MACHINES, every_byte
from jiuzhang_cli.engine.plan import Plan

# A fault maps the pages around it too.
STRIDE = 16 << 10
# Starting the thread and waiting for the GIL cost more than a shorter stretch gains.
SHORTEST_STRETCH = 4 << 20


def touch_ahead(plan: Plan, storage: Mapping[str, Buffer]) -> None:
    """Start a thread that brings mapped weights into memory.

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
