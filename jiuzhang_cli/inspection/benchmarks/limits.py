"""What this machine can do at best."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from jiuzhang_cli.backends.cpu.backend import CpuBackend
from jiuzhang_cli.backends.cpu.kernels.kernel import Kernel, Operands
from jiuzhang_cli.backends.cpu.kernels.products import NarrowProduct, WideProduct
from jiuzhang_cli.engine.buffers import Buffer
from jiuzhang_cli.engine.device import Device
from jiuzhang_cli.engine.plan import Plan, Pond, Spec, Step
from jiuzhang_cli.engine.scheduler import Launch
from jiuzhang_cli.inspection.benchmarks.workload import Workload, milliseconds
from jiuzhang_cli.runtime.devices import find_device

# Well past the last cache of any processor.
STREAMED_BYTES = 1 << 29
STREAMED_WIDTH = 1024
SIDE = 2048
TRIES = 5


def our_product(kernel: type[Kernel], threads: int, out: Tensor, x: Tensor, weight: Tensor) -> Launch:
    """Make a call that computes `x @ weight.T` on that kernel of the CPU backend."""
    buffers = {"x": Buffer.of(x), "weight": Buffer.of(weight), "out": Buffer.of(out)}
    step = Step("compute", "linear", ("x", "weight"), "out")
    plan = Plan("limits", "text", tuple(Pond(name, "scratch", held.spec) for name, held in buffers.items()), (step,))
    reads = (plan.specs["x"], plan.specs["weight"])
    operands = Operands(plan, step, plan.specs["out"], reads, threads)
    backend = CpuBackend(threads, note=lambda message: None)
    (launch,) = backend.launches({step: kernel(operands)}, [step], buffers, stepwise=True)
    return launch


def finished(launch: Launch, device: Device) -> None:
    launch()
    device.synchronize()


def best_rate(amount: float, launches: Sequence[Launch], device: Device) -> float:
    """Measure the `amount` done in a second by the fastest of these ways to do it."""
    return 1000 * amount / min(milliseconds(finished, launch, device) for launch in launches for _ in range(TRIES))


def machine_limits(threads: int, device: Device, dtype: torch.dtype) -> dict[str, float]:
    """Measure bandwidth and matrix rate. On a CPU, each is the better of Torch's routine and our own kernel."""
    growth = 1 if device.is_host else 4  # a GPU needs more work to hide the cost of starting it
    matrix = device.allocate(Spec((growth * STREAMED_BYTES // (4 * STREAMED_WIDTH), STREAMED_WIDTH))).torch().fill_(1)
    reads: list[Launch] = [matrix.sum]
    if device.is_host:
        row = torch.ones(1, STREAMED_WIDTH)
        reads.append(our_product(NarrowProduct, threads, torch.empty(1, len(matrix)), row, matrix))

    side = growth * SIDE
    square, out = torch.ones(2, side, side, dtype=dtype, device=device.name)
    products: list[Launch] = [partial(torch.mm, square, square, out=out)]
    if device.is_host and dtype == torch.float32:
        products.append(our_product(WideProduct, threads, out, square, square))
    return {
        "bytes_per_second": best_rate(matrix.nbytes, reads, device),
        "flops_per_second": best_rate(2 * side**3, products, device),
    }


def limits_for(workload: Workload) -> dict[str, float]:
    """Measure the limits of a workload's device, with its threads and in its arithmetic."""
    device = find_device(workload.options.device, workload.threads)
    device.use_threads()
    return machine_limits(workload.threads, device, getattr(torch, workload.arithmetic))
