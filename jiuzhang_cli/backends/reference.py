"""The readable truth: every step as written, on its machine's plain Torch compute."""

from collections.abc import Mapping

from torch import Tensor

from jiuzhang_cli.engine.machine import MACHINES
from jiuzhang_cli.engine.plan import Plan, Step
from jiuzhang_cli.engine.scheduler import Launch


def plain_launch(step: Step, tensors: Mapping[str, Tensor]) -> Launch:
    compute, options = MACHINES[step.machine].compute, step.options
    reads, out = [tensors[name] for name in step.reads], tensors[step.write]
    if step.action == "update_cache":
        return lambda: compute(*reads, **options)
    return lambda: out.copy_(compute(*reads, **options))


class Reference:
    def lower(self, plan: Plan) -> Plan:
        return plan

    def bind(self, plan: Plan, tensors: Mapping[str, Tensor], stepwise: bool) -> list[Launch]:
        return [plain_launch(step, tensors) for step in plan.steps]
