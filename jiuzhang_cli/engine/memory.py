"""The memory planner: lays a plan's ponds out so that only ponds that are never live together overlap."""

import mmap
import sys
from bisect import insort
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from jiuzhang_cli.engine.plan import Plan, Role, Spec

ALIGNMENT = 64  # a cache line, and the widest vector


class Arena(NamedTuple):
    """Where a plan's input, scratch and output ponds lie in one stretch of memory."""

    offsets: dict[str, int]
    nbytes: int


def lifetimes(plan: Plan) -> dict[str, tuple[int, int]]:
    """Find the first and last step during which each pond of the arena is live, in the order that they start.

    Inputs and outputs last throughout, so one run's output can be the next run's input. What the prologue leaves for
    later steps lasts to the end, for the next run.
    """
    end = len(plan.steps)
    spans = {pond.name: (0, end) for pond in plan.ponds if pond.role in ("input", "output")}
    last_reads = {name: index for index, step in enumerate(plan.steps) for name in step.reads}
    ponds = plan.pond
    for first, step in enumerate(plan.steps):
        if ponds[step.write].role == "scratch":
            last = last_reads.get(step.write, first)
            spans[step.write] = (first, end if first < plan.prologue <= last else last)
    return spans


def lay_out(plan: Plan) -> Arena:
    """Place the ponds in one arena. Each, as it becomes live, takes the lowest gap that holds it."""
    offsets = {}
    top = 0
    live: list[tuple[int, int, int]] = []  # start, end and last step, in order of start
    specs = plan.specs
    for name, (first, last) in lifetimes(plan).items():
        size = aligned(specs[name].nbytes)
        live = [block for block in live if block[2] >= first]
        offset = 0
        for start, end, _ in live:
            if start - offset >= size:
                break
            offset = end
        insort(live, (offset, offset + size, last))
        offsets[name] = offset
        if offset + size > top:
            top = offset + size
    return Arena(offsets, top)


class Block(NamedTuple):
    """An allocation that ponds of one type take turns in, each from its start."""

    spec: Spec
    ponds: list[str]


def lay_out_in_blocks(plan: Plan) -> list[Block]:
    """Place the ponds in separate blocks, for a device that cannot share an arena.

    Each pond, largest first, joins the first block that is free for it.
    """
    spans = lifetimes(plan)
    blocks: list[Block] = []
    busy: list[int] = []  # for each block, a bit for each step during which it is taken
    for name in sorted(spans, key=lambda name: plan.specs[name].nbytes, reverse=True):
        spec = plan.specs[name]
        first, last = spans[name]
        steps = (1 << (last + 1)) - (1 << first)  # the bits from `first` to `last`
        for index, block in enumerate(blocks):
            if block.spec.dtype == spec.dtype and not busy[index] & steps:
                block.ponds.append(name)
                busy[index] |= steps
                break
        else:
            blocks.append(Block(spec, [name]))
            busy.append(steps)
    return blocks


def arena_bytes(plan: Plan, shares_arena: bool) -> int:
    """Count the bytes that a plan's input, scratch and output ponds take on a device."""
    if shares_arena:
        return lay_out(plan).nbytes
    return sum(block.spec.nbytes for block in lay_out_in_blocks(plan))


def aligned(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT


def aligned_zeros(nbytes: int) -> np.ndarray:
    """Allocate bytes on the host. NumPy asks the system for huge pages, which spares a large arena many faults."""
    memory = np.zeros(nbytes + ALIGNMENT, dtype=np.uint8)
    start = -memory.__array_interface__["data"][0] % ALIGNMENT
    return memory[start : start + nbytes]


def sparse_zeros(nbytes: int) -> np.ndarray:
    """Allocate bytes on the host that take memory only as they are written, a small page at a time."""
    try:
        memory = mmap.mmap(-1, nbytes + ALIGNMENT, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError from error
    if sys.platform == "linux":
        with suppress(OSError):  # the kernel may have no huge pages to refuse
            memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, np.uint8, nbytes)


def shared_bytes(plans: Iterable[Plan], role: Role) -> int:
    """Count the bytes of the weights or of the caches, which the plans of one request share by name."""
    specs = {(plan.domain, pond.name): pond.spec for plan in plans for pond in plan.having(role)}
    return sum(spec.nbytes for spec in specs.values())
