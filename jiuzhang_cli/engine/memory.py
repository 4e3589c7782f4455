"""The memory planner: lays ponds out in one arena, so that only ponds never live together overlap."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from jiuzhang_cli.engine.plan import Plan, Role

ALIGNMENT = 64  # a cache line, and the widest vector


@dataclass(frozen=True)
class Arena:
    offsets: dict[str, int]
    nbytes: int


def lifetimes(plan: Plan) -> dict[str, tuple[int, int]]:
    """The first and last step during which each arena pond holds water.

    Inputs and outputs last throughout, so one run's output can be the next run's input. What the prologue leaves
    for later steps lasts to the end, for the next run.
    """
    spans = {pond.name: (0, len(plan.steps)) for pond in plan.ponds if pond.role in ("input", "output")}
    for index, step in enumerate(plan.steps):
        for name in (*step.reads, step.write):
            if plan.pond[name].role == "scratch":
                born = spans.get(name, (index,))[0]
                spans[name] = (born, len(plan.steps) if born < plan.prologue <= index else index)
    return spans


def lay_out(plan: Plan) -> Arena:
    """Each pond, as it is born, takes the lowest gap that holds it."""
    offsets, top = {}, 0
    live: list[tuple[int, int, int]] = []  # start, end, last step
    for name, (first, last) in lifetimes(plan).items():
        size = -(-plan.pond[name].spec.nbytes // ALIGNMENT) * ALIGNMENT
        live = sorted(block for block in live if block[2] >= first)
        offset = 0
        for start, end, _ in live:
            if start - offset >= size:
                break
            offset = end
        live.append((offset, offset + size, last))
        offsets[name], top = offset, max(top, offset + size)
    return Arena(offsets, top)


def allocate(nbytes: int, device: str = "cpu") -> Tensor:
    """Aligned zeros. NumPy asks the system for huge pages, which spares a large arena many faults and TLB misses."""
    if device != "cpu":
        return torch.zeros(nbytes, dtype=torch.uint8, device=device)
    memory = np.zeros(nbytes + ALIGNMENT, dtype=np.uint8)
    return torch.from_numpy(memory[-memory.ctypes.data % ALIGNMENT :][:nbytes])


def shared_bytes(plans: Iterable[Plan], role: Role) -> int:
    """Of the weights or the caches, which the plans of one request share by name."""
    return sum({(plan.domain, pond.name): pond.spec.nbytes for plan in plans for pond in plan.having(role)}.values())
