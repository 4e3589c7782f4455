"""The readable truth: every step as written, on its machine's plain Torch compute."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jiuzhang_cli.engine.buffers import Buffer
from jiuzhang_cli.engine.machine import MACHINES
from jiuzhang_cli.engine.plan import Plan, Pond, Spec, Step
from jiuzhang_cli.engine.scheduler import Bind, Launch
from jiuzhang_cli.machines.products import widening_bytes


class ReferenceBackend:
    def lower(self, plan: Plan) -> Plan:
        return plan

    def spare_bytes(self, plan: Plan) -> int:
        return max(plain_spare_bytes(plan, step) for step in plan.distinct_steps)

    def binder(self, plan: Plan, specs: Mapping[str, Spec], rows: Mapping[str, np.ndarray]) -> Bind:
        def bind(steps: Sequence[Step], buffers: Mapping[str, Buffer], stepwise: bool) -> list[Launch]:
            return [plain_launch(step, buffers, rows) for step in steps]

        return bind


def plain_operands(step: Step, buffers: Mapping[str, Buffer], rows: Mapping[str, np.ndarray]) -> list[Any]:
    """Gather what a step's plain compute reads. A cache's rows are the host's copy, so as not to stall a GPU."""
    return [rows[name] if name in rows else buffers[name].operand() for name in step.reads]


def plain_launch(step: Step, buffers: Mapping[str, Buffer], rows: Mapping[str, np.ndarray] | None = None) -> Launch:
    compute = MACHINES[step.machine].compute
    reads = plain_operands(step, buffers, rows or {})
    options = step.options
    if step.action == "update_cache":  # it works in place
        return lambda: compute(*reads, **options)
    out = buffers[step.write].torch()
    return lambda: out.copy_(compute(*reads, **options))


def plain_spare_bytes(plan: Plan, step: Step, widens: bool = True) -> int:
    """Count the temporaries of a step's plain compute. Unless it `widens`, plain weights are used as they are.

    In general that is its output, two more tensors as large as any that it touches, and a weight in float32.
    """
    if step.action == "update_cache":
        return 0
    machine = MACHINES[step.machine]
    out = plan.pond[step.write]
    reads = [plan.pond[name] for name in step.reads]
    if machine.temporaries:
        return machine.temporaries(out.spec, *(pond.spec for pond in reads), **step.options)
    activations = [_working_bytes(pond, reads[-1]) for pond in reads if pond.role != "weight"]
    weights = [pond.spec for pond in reads if pond.role == "weight" and (widens or pond.spec.is_packed)]
    largest = max([4 * out.capacity, *activations])
    widened = max(map(widening_bytes, weights), default=0)
    heads_apart = sum(activations) if machine.kind == "attention" else 0
    return 4 * out.capacity + 2 * largest + widened + heads_apart


def _working_bytes(pond: Pond, table: Pond) -> int:
    """Give a pond's size in float32. A cache is worked on one row of its `table` at a time."""
    if pond.role != "cache":
        return 4 * pond.capacity
    pages = min(pond.shape[0], table.shape[1] - 2)
    return 4 * pond.capacity // pond.shape[0] * pages
