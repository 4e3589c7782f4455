"""Kernels for large shapes, on Torch's float32 routines. They write straight into their ponds."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from jiuzhang_cli.backends.reference import plain_launch
from jiuzhang_cli.engine.plan import Step
from jiuzhang_cli.engine.scheduler import Launch

# Torch's 16-bit products are many times slower than float32 on most CPUs, so weights are widened this many at a time.
BLOCK_ELEMENTS = 1 << 21


class Workspace:
    """Buffers that a kernel needs only while it runs, shared by all kernels."""

    def __init__(self) -> None:
        self.buffers: dict[str, Tensor] = {}

    def matrix(self, use: str, rows: int, columns: int) -> Tensor:
        if use not in self.buffers or len(self.buffers[use]) < rows * columns:
            self.buffers[use] = torch.empty(rows * columns)
        return self.buffers[use][: rows * columns].view(rows, columns)

    def widened(self, block: Tensor) -> Tensor:
        is_ready = block.dtype == torch.float32 and block.data_ptr() % 4 == 0
        return block if is_ready else self.matrix("weight", *block.shape).copy_(block)


def blocks(weight: Tensor) -> Iterator[slice]:
    """Even runs of a weight's rows."""
    count = -(-weight.numel() // BLOCK_ELEMENTS)
    size = -(-len(weight) // (16 * count)) * 16
    return (slice(start, start + size) for start in range(0, len(weight), size))


def linear(space: Workspace, out: Tensor, x: Tensor, weight: Tensor, addend: Tensor | None = None) -> None:
    """`addend` is a bias or a residual: anything that broadcasts to the output."""
    rows, columns = x.flatten(0, -2), out.flatten(0, -2)
    if addend is not None:
        out.copy_(addend)
    for block in blocks(weight):
        columns[:, block].addmm_(rows, space.widened(weight.flatten(1)[block]).T, beta=int(addend is not None))


def gated_linear(space: Workspace, out: Tensor, x: Tensor, gate: Tensor, up: Tensor) -> None:
    rows, columns = x.flatten(0, -2), out.flatten(0, -2)
    for block in blocks(gate):
        gates = columns[:, block].addmm_(rows, space.widened(gate.flatten(1)[block]).T, beta=0)
        ups = torch.mm(rows, space.widened(up.flatten(1)[block]).T, out=space.matrix("up", *gates.shape))
        F.silu(gates, inplace=True).mul_(ups)


def rms_norm(out: Tensor, x: Tensor, weight: Tensor, *, eps: float) -> Tensor:
    groups = x.view(-1, weight.numel())
    scales = torch.linalg.vector_norm(groups, dim=1, keepdim=True).square_().div_(weight.numel()).add_(eps).rsqrt_()
    return torch.mul(groups, scales, out=out.view_as(groups)).mul_(weight.flatten())


def norm_silu(out: Tensor, x: Tensor, weight: Tensor, *, eps: float) -> None:
    F.silu(rms_norm(out, x, weight, eps=eps), inplace=True)


WITH_WORKSPACE: dict[str, Callable[..., object]] = {
    "linear": linear,
    "gated_linear": gated_linear,
    "linear_add": linear,
}
IN_PLACE: dict[str, Callable[..., object]] = {
    "rms_norm": rms_norm,
    "norm_silu": norm_silu,
    "add": lambda out, a, b: torch.add(a.float(), b, out=out),
    "multiply": lambda out, a, b: torch.mul(a.float(), b, out=out),
    "gated_add": lambda out, x, gate, y: torch.addcmul(x.float(), gate, y, out=out),
}


def torch_launch(step: Step, tensors: Mapping[str, Tensor], space: Workspace) -> Launch:
    out, reads = tensors[step.write], [tensors[name] for name in step.reads]
    if step.machine in WITH_WORKSPACE and out.shape == (*reads[0].shape[:-1], len(reads[1])) and out.ndim > 1:
        return partial(WITH_WORKSPACE[step.machine], space, out, *reads)
    if step.machine in IN_PLACE:
        return partial(IN_PLACE[step.machine], out, *reads, **step.options)
    return plain_launch(step, tensors)
