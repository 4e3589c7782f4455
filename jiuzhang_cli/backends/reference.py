"""The readable truth: every step as written, on its machine's plain Torch compute."""

from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np

from jiuzhang_cli.engine.machine import MACHINES
from jiuzhang_cli.engine.plan import Plan, Spec, Step
from jiuzhang_cli.engine.scheduler import Bind, Launch
from jiuzhang_cli.machines.packing import matrix_size
from jiuzhang_cli.machines.products import SLAB_BYTES


def plain_launch(step: Step, tensors: Mapping[str, Any]) -> Launch:
    compute, options = MACHINES[step.machine].compute, step.options
    reads, out = [tensors[name] for name in step.reads], tensors[step.write]
    if step.action == "update_cache":
        return lambda: compute(*reads, **options)
    return lambda: out.copy_(compute(*reads, **options))


def with_host_rows(step: Step, tensors: Mapping[str, Any], rows: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """The step's ponds. Plain compute slices a cache by numbers, which must not have to come from a card."""
    return {name: rows[name] if name in rows else tensors[name] for name in (*step.reads, step.write)}


def plain_spare_bytes(plan: Plan, step: Step, widens: bool = True) -> int:
    """Plain compute makes its output, up to two more tensors as large as any it reads, and a widened weight."""
    if step.action == "update_cache":
        return 0
    ponds, out = [plan.pond[name] for name in step.reads], 4 * plan.pond[step.write].capacity
    if step.machine == "embedding":
        return out * (48 if ponds[1].dtype == "uint8" else 2)
    narrow = [
        pond.spec
        for pond in ponds
        if pond.dtype == "uint8" or (widens and pond.role == "weight" and pond.dtype != "float32")
    ]
    widened = max(((16 if spec.dtype == "uint8" else 4) * prod(matrix_size(spec)) for spec in narrow), default=0)
    read = [
        4 * pond.capacity // (pond.shape[0] if pond.role == "cache" else 1) for pond in ponds if pond.role != "weight"
    ]
    if step.machine == "conv2d":  # it works a slab at a time
        return out + min(2 * (read[0] + out), 3 * SLAB_BYTES) + widened + 4 * ponds[1].capacity
    return out + 2 * max([out, *read]) + widened + (sum(read) if "attention" in step.machine else 0)


class Reference:
    def lower(self, plan: Plan) -> Plan:
        return plan

    def spare_bytes(self, plan: Plan) -> int:
        return max(plain_spare_bytes(plan, step) for step in plan.steps)

    def binder(self, plan: Plan, specs: Mapping[str, Spec], rows: Mapping[str, np.ndarray]) -> Bind:
        return lambda steps, tensors, _: [plain_launch(step, with_host_rows(step, tensors, rows)) for step in steps]
