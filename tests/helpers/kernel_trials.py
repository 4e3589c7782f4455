"""Running one step on a tuned kernel, beside its machine's plain compute."""

import ctypes
import mmap

import numpy as np
import torch

from jiuzhang_cli.backends.cpu.backend import CpuBackend, choose
from jiuzhang_cli.backends.cpu.kernels.kernel import Operands
from jiuzhang_cli.engine.buffers import Buffer
from jiuzhang_cli.engine.machine import MACHINES
from jiuzhang_cli.engine.plan import TURNED, Plan, Pond, Step, Traits
from jiuzhang_cli.models import layers
from jiuzhang_cli.models.encoder import ENCODER
from tests.helpers.cases import Case

TRAITS = {"text": layers.DECODER, "denoise": layers.DENOISER_STEP, "encode": ENCODER}
BACKENDS = {threads: CpuBackend(threads, print) for threads in (1, 2, 3)}


def fenced(values, shift=0):
    """Make a copy that ends where an unreadable page begins, so that a kernel which overruns it crashes."""
    source = Buffer.of(values)
    pages = -(-(source.nbytes + shift) // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, pages + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + pages), mmap.PAGESIZE, 0) == 0
    copy = memory[pages - source.nbytes - shift : pages - shift]
    copy[:] = source.owner
    return Buffer(source.spec, copy)


def turned(cache):
    """Lay out keys as the CPU's attention reads them."""
    stored = Buffer.of(cache.mT)
    return stored.view(stored.spec._replace(shape=tuple(cache.shape), format=TURNED))


def in_whole_steps(x):
    """Like values, which integer products round without loss.

    Each 16 reach just as far as their 32, and no pair of neighbours adds up to more.
    """
    spans = x.unflatten(-1, (-1, 32))
    steps = spans.nan_to_num(0, 0, 0).abs().amax(-1, keepdim=True) / 127
    integers = (spans / steps / 2).trunc()
    integers[..., 14::16] = 0
    integers[..., 15::16] = 127
    return (integers * steps).flatten(-2)


class Trial:
    """One step on fenced buffers, with its machine's result."""

    def __init__(self, machine, case, stage="text"):
        self.stage = stage
        self.is_packed = any(Buffer.of(read).spec.is_packed for read in case.reads)
        if self.is_packed and machine != "embedding":
            case = Case([in_whole_steps(case.reads[0]), *case.reads[1:]], case.attributes)
        if machine == "cached_attention":
            case = Case([case.reads[0], turned(case.reads[1]), *case.reads[2:]], case.attributes)
        self.reads = [fenced(read) for read in case.reads]
        copies = [fenced(read).operand() for read in case.reads]
        self.expected = MACHINES[machine].compute(*copies, **case.attributes)
        in_place = MACHINES[machine].action == "update_cache"
        self.out = self.reads[0] if in_place else fenced(torch.full(self.expected.shape, torch.nan))
        names = tuple(map(str, range(len(self.reads))))
        self.step = Step(MACHINES[machine].action, machine, names, "out", tuple(case.attributes.items()))

    def operands(self, threads):
        specs = [read.spec for read in self.reads]
        ponds = [Pond(name, "input", spec) for name, spec in zip(self.step.reads, specs, strict=True)]
        plan = Plan(
            self.stage,
            "text",
            (*ponds, Pond("out", "output", self.out.spec)),
            (self.step,),
            TRAITS.get(self.stage, Traits()),
        )
        return Operands(plan, self.step, self.out.spec, tuple(specs), threads)

    def run(self, *candidates, threads=2):
        """Give the result, or None if the one candidate declines. What it finds in its scratch must not matter."""
        kernel = choose(candidates, self.operands(threads))
        if len(candidates) == 1 and type(kernel) is not candidates[0]:
            return None
        backend = BACKENDS[threads]
        backend.own_team.memory[: threads << 20] = 255
        workspace = backend.workspace.at_least(kernel.spare_bytes().workspace + 64).owner
        workspace[: kernel.spare_bytes().workspace + 64] = 255
        buffers = dict(zip(self.step.reads, self.reads, strict=True), out=self.out)
        (launch,) = backend.launches({self.step: kernel}, [self.step], buffers, stepwise=True)
        launch()
        assert (workspace[kernel.spare_bytes().workspace :][:64] == 255).all(), "it used more than its budget"
        return self.out.torch()

    @property
    def tolerance(self):
        """Quantised experts round what their first products give."""
        if self.is_packed and self.step.machine == "mixture_of_experts":
            return 2e-2
        return 2e-5 if "conv" in self.step.machine else 3e-6


def assert_agrees(actual, expected, tolerance=3e-6):
    scale = expected.nan_to_num().abs().max().item()
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=tolerance * max(scale, 1), equal_nan=True)
