"""What this machine can do at best, and the least time that this leaves for a piece of work."""

from collections import Counter
from collections.abc import Callable

import torch

from jiuzhang_cli.backends.cpu.encoding import linear
from jiuzhang_cli.backends.cpu.workspace import Workspace
from jiuzhang_cli.engine.memory import allocate
from jiuzhang_cli.engine.scheduler import Event
from jiuzhang_cli.inspection.benchmarks.workload import milliseconds
from jiuzhang_cli.inspection.tracing.recorder import cost_of

# Well past the last cache of any processor.
STREAMED_BYTES = 1 << 29
SIDE = 2048


def best_rate(amount: float, work: Callable[[], object]) -> float:
    return 1000 * amount / min(milliseconds(work) for _ in range(5))


def machine_limits(threads: int) -> dict[str, float]:
    """Bandwidth is the better of Torch's sum and our own stream, which prefetches."""
    matrix = allocate(STREAMED_BYTES).view(torch.float32).fill_(1).view(-1, 1024)
    stream = linear(torch.empty(1, len(matrix)), torch.ones(1, 1024), matrix)
    assert stream
    reads = (matrix.sum, lambda: Workspace(threads).run(stream))
    left, out = torch.ones(SIDE, SIDE), torch.empty(SIDE, SIDE)
    return {
        "bytes_per_second": max(best_rate(STREAMED_BYTES, read) for read in reads),
        "flops_per_second": best_rate(2 * SIDE**3, lambda: torch.mm(left, left, out=out)),
    }


class Work:
    """An observer that adds up a dry run's costs by stage."""

    def __init__(self) -> None:
        self.flops, self.bytes = Counter[str](), Counter[str]()

    def __call__(self, event: Event) -> None:
        cost = cost_of(event)
        self.flops[event.stage.name] += cost.flops
        self.bytes[event.stage.name] += cost.bytes

    def of(self, stage: str, repeats: int = 1) -> list[float]:
        return [self.flops[stage] / repeats, self.bytes[stage] / repeats]
