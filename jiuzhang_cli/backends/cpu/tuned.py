"""Chooses a kernel for each step of a lowered plan."""

from collections.abc import Callable, Mapping

from torch import Tensor

from jiuzhang_cli.backends.cpu.encoding import Op, encode
from jiuzhang_cli.backends.cpu.heavy_encoding import HeavyEncoder
from jiuzhang_cli.backends.cpu.program import Program
from jiuzhang_cli.backends.cpu.torch_kernels import torch_launch
from jiuzhang_cli.backends.cpu.workspace import Workspace
from jiuzhang_cli.backends.fusion import fuse
from jiuzhang_cli.backends.passes import drop_unread, hoist, share_rows, widen_vectors
from jiuzhang_cli.engine.machine import MACHINES
from jiuzhang_cli.engine.plan import Plan, Step
from jiuzhang_cli.engine.scheduler import Launch, spec_of
from jiuzhang_cli.engine.verifier import verify

PASSES = (drop_unread, share_rows, fuse, widen_vectors, hoist)
# Loading the compiled kernels takes most of a second. A plan earns that back if it decodes, or is this heavy.
HEAVY_FLOPS = 2e10


def flops(step: Step, tensors: Mapping[str, Tensor]) -> int:
    reads = (spec_of(tensors[name]) for name in step.reads)
    return MACHINES[step.machine].flops(spec_of(tensors[step.write]), *reads, **step.options)


class Tuned:
    def __init__(self, threads: int, note: Callable[[str], None]) -> None:
        self.threads, self.note, self.workspace = threads, note, Workspace(threads, note)

    def lower(self, plan: Plan) -> Plan:
        for rewrite in PASSES:
            rewritten = rewrite(plan)
            plan = plan if rewritten == plan else verify(rewritten)
        return plan

    def bind(self, plan: Plan, tensors: Mapping[str, Tensor], stepwise: bool) -> list[Launch]:
        """Unless `stepwise`, each unbroken run of compiled steps becomes one program."""
        decodes = any(step.machine == "cached_attention" for step in plan.steps)
        compiles = decodes or sum(flops(step, tensors) for step in plan.steps) >= HEAVY_FLOPS
        heavy, kernels = HeavyEncoder(self.workspace, self.threads), list[list[Op] | Launch]()
        for step in plan.steps:
            op = encode(step, tensors) if compiles else None
            ops = [op] if op else heavy.encode(step, tensors) if compiles else []
            if ops and not stepwise and kernels and isinstance(kernels[-1], list):
                kernels[-1] += ops
            else:
                kernels.append(ops or torch_launch(step, tensors, self.workspace))
        return [Program(k, self.threads, self.note) if isinstance(k, list) else k for k in kernels]
