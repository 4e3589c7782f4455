"""What this machine can do at best, and the least time that this leaves for a piece of work."""

from collections import Counter
from collections.abc import Callable

import torch

from jiuzhang_cli.backends.cpu.encoding import linear
from jiuzhang_cli.backends.cpu.heavy_encoding import HeavyEncoder
from jiuzhang_cli.backends.cpu.workspace import Workspace
from jiuzhang_cli.engine.device import Device
from jiuzhang_cli.engine.memory import allocate
from jiuzhang_cli.engine.scheduler import Event
from jiuzhang_cli.inspection.benchmarks.workload import milliseconds
from jiuzhang_cli.inspection.tracing.recorder import cost_of

# Well past the last cache of any processor.
STREAMED_BYTES = 1 << 29
SIDE = 2048


def finished(work: Callable[[], object], device: Device) -> None:
    work()
    device.synchronize()


def machine_limits(threads: int, device: Device, dtype: torch.dtype) -> dict[str, float]:
    """On a CPU, each is the better of Torch's routine and our own kernel."""

    def best_rate(amount: float, work: Callable[[], object]) -> float:
        return 1000 * amount / min(milliseconds(finished, work, device) for _ in range(5))

    space = Workspace(threads)
    growth = 1 if device.name == "cpu" else 4  # a card needs more work to hide the cost of starting it
    matrix = allocate(growth * STREAMED_BYTES, device.name).view(torch.float32).fill_(1).view(-1, 1024)
    reads: list[Callable[[], object]] = [matrix.sum]
    if matrix.is_cpu and (stream := linear(torch.empty(1, len(matrix)), torch.ones(1, 1024), matrix)):
        reads.append(lambda: space.run(stream))
    left, out = torch.ones(2, growth * SIDE, growth * SIDE, dtype=dtype, device=device.name)
    products: list[Callable[[], object]] = [lambda: torch.mm(left, left, out=out)]
    if left.is_cpu and dtype == torch.float32:
        ops = HeavyEncoder(space, threads).linear(out, left, left)
        products.append(lambda: space.run(*ops))
    return {
        "bytes_per_second": max(best_rate(matrix.nbytes, read) for read in reads),
        "flops_per_second": max(best_rate(2 * len(left) ** 3, product) for product in products),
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
