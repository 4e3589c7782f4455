"""Chooses a kernel for each step of a lowered plan."""

from collections.abc import Callable, Mapping
from itertools import groupby

from torch import Tensor

from jiuzhang_cli.backends.cpu.encoding import Op, encode
from jiuzhang_cli.backends.cpu.program import Program
from jiuzhang_cli.backends.cpu.torch_kernels import Workspace, torch_launch
from jiuzhang_cli.backends.fusion import fuse
from jiuzhang_cli.backends.passes import drop_unread, widen_vectors
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.engine.scheduler import Launch
from jiuzhang_cli.engine.verifier import verify

PASSES = (drop_unread, fuse, widen_vectors)


class Tuned:
    def __init__(self, threads: int, note: Callable[[str], None]) -> None:
        self.threads, self.note, self.workspace = threads, note, Workspace()

    def lower(self, plan: Plan) -> Plan:
        for rewrite in PASSES:
            plan = verify(rewrite(plan))
        return plan

    def bind(self, plan: Plan, tensors: Mapping[str, Tensor], stepwise: bool) -> list[Launch]:
        # Only a plan that runs once per token earns back the time that loading the compiled kernels takes.
        decodes = any(step.machine == "cached_attention" for step in plan.steps)
        kernels = [
            (decodes and encode(step, tensors)) or torch_launch(step, tensors, self.workspace) for step in plan.steps
        ]
        launches: list[Launch] = []
        for _, group in groupby(kernels, key=lambda kernel: isinstance(kernel, Op) and not stepwise or id(kernel)):
            run = list(group)
            ops = [kernel for kernel in run if isinstance(kernel, Op)]
            launches += [Program(ops, self.threads, self.note)] if ops else [k for k in run if not isinstance(k, Op)]
        return launches
