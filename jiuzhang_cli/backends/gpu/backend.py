"""Lowers a plan for a GPU, and binds its kernels."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from jiuzhang_cli.backends.gpu.passes import merge_projections, set_arithmetic, stack_experts
from jiuzhang_cli.backends.passes.rewrites import drop_unread, fuse, hoist, rewritten, share_rows, widen_vectors
from jiuzhang_cli.backends.reference.backend import plain_spare_bytes
from jiuzhang_cli.engine.buffers import Buffer
from jiuzhang_cli.engine.machine import MACHINES
from jiuzhang_cli.engine.plan import Plan, Spec, Step
from jiuzhang_cli.engine.scheduler import Bind, Launch
from jiuzhang_cli.machines.attention import SLAB_SCORES, head_width_of


class GpuBackend:
    """Runs steps as Torch calls. `arithmetic` has, by domain, the type that products and attention work in."""

    def __init__(self, arithmetic: Mapping[str, str], fuses_attention: bool = True) -> None:
        self.arithmetic = arithmetic
        self.fuses_attention = fuses_attention

    def lower(self, plan: Plan) -> Plan:
        return rewritten(
            plan,
            share_rows,
            partial(fuse, only=("gated_linear",)),
            # Projections merge before any is dropped, so that plans which share weights share the merged ones.
            merge_projections,
            stack_experts,
            drop_unread,
            widen_vectors,
            partial(set_arithmetic, dtype=self.arithmetic[plan.domain]),
            hoist,
        )

    def spare_bytes(self, plan: Plan) -> int:
        steps = plan.distinct_steps
        return max(plain_spare_bytes(plan, step, widens=False) + self._score_bytes(plan, step) for step in steps)

    def _score_bytes(self, plan: Plan, step: Step) -> int:
        """Count a slab's scores, their softmax and a mask, where Torch may have no fused kernel for attention."""
        machine = MACHINES[step.machine]
        if machine.kind != "attention":
            return 0
        reads = [plan.pond[name] for name in step.reads]
        cache = next((pond for pond in reads if pond.role == "cache"), None)
        head_width = head_width_of(plan, step)
        key_width = cache.shape[1] * head_width if cache else reads[1].shape[-1]
        is_grouped = key_width != reads[0].shape[-1]
        if self.fuses_attention and not is_grouped and head_width % 8 == 0:
            return 0
        scores = machine.cost([pond.spec for pond in reads], step.options).flops // (4 * head_width)
        return 3 * 4 * min(scores, SLAB_SCORES)

    def binder(self, plan: Plan, specs: Mapping[str, Spec], rows: Mapping[str, np.ndarray]) -> Bind:
        from jiuzhang_cli.backends.gpu.kernels import launch  # it imports Torch, which a dry run does not need

        def bind(steps: Sequence[Step], buffers: Mapping[str, Buffer], stepwise: bool) -> list[Launch]:
            return [launch(step, buffers, rows, plan.arithmetic) for step in steps]

        return bind
