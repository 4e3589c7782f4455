"""Normalisations on the compiled routines."""

from collections.abc import Sequence

import numpy as np

from jiuzhang_cli.backends.cpu.cache import Routine
from jiuzhang_cli.backends.cpu.compiled import arguments
from jiuzhang_cli.backends.cpu.compiled.sizes import PIXEL_BLOCK, ceil_divide
from jiuzhang_cli.backends.cpu.kernels.kernel import Float32Kernel, Operands, Regions, Work
from jiuzhang_cli.backends.cpu.program import Op
from jiuzhang_cli.engine.buffers import Buffer
from jiuzhang_cli.engine.plan import Spec


class RmsNorm(Float32Kernel):
    machines = ("rms_norm",)

    def bind(self, out: Buffer, reads: Sequence[Buffer], workspace: Buffer) -> Work:
        x, weight = reads
        norm = arguments.Norm(
            out=out.address, x=x.address, weight=weight.address, bias=0, width=weight.level, **self.options
        )
        return [Op(Routine("norms.rms_norm"), norm, self.level // norm.width, 4 * self.level)]


class BareRmsNorm(Float32Kernel):
    machines = ("bare_rms_norm",)

    def bind(self, out: Buffer, reads: Sequence[Buffer], workspace: Buffer) -> Work:
        ones = np.ones(self.options["width"], np.float32)
        norm = arguments.Norm(out=out.address, x=reads[0].address, weight=ones.ctypes.data, bias=0, **self.options)
        return [Op(Routine("norms.rms_norm"), norm, self.level // norm.width, 4 * self.level, table=ones)]


class LayerNorm(Float32Kernel):
    machines = ("layer_norm",)

    def bind(self, out: Buffer, reads: Sequence[Buffer], workspace: Buffer) -> Work:
        x, *weight_and_bias = reads
        weight, bias = [read.address for read in weight_and_bias] or (0, 0)
        norm = arguments.Norm(
            out=out.address, x=x.address, weight=weight, bias=bias, width=x.shape[-1], eps=self.options["eps"]
        )
        return [Op(Routine("norms.layer_norm"), norm, self.level // norm.width, 4 * self.level)]


class GroupNorm(Float32Kernel):
    machines = ("group_norm", "group_norm_silu")

    def __init__(self, operands: Operands) -> None:
        super().__init__(operands)
        self.pictures, height, width, self.channels = operands.out.shape
        self.pixels = height * width
        self.blocks = self.pictures * ceil_divide(self.pixels, PIXEL_BLOCK)
        self.moments = Spec((self.blocks, 3, self.channels))
        self.regions = Regions(moments=self.moments, scales=Spec((self.pictures, 2, self.channels)))

    def bind(self, out: Buffer, reads: Sequence[Buffer], workspace: Buffer) -> Work:
        x, weight, bias = reads
        norm = arguments.GroupNorm(
            out=out.address,
            x=x.address,
            weight=weight.address,
            bias=bias.address,
            pixels=self.pixels,
            channels=self.channels,
            groups=self.options["groups"],
            eps=self.options["eps"],
            applies_silu=self.machine == "group_norm_silu",
            **self.regions.addresses(workspace),
        )
        return [
            Op(Routine("norms.group_moments"), norm, self.blocks, x.nbytes),
            Op(Routine("norms.group_scales"), norm, self.pictures * norm.groups, 4 * self.moments.nbytes),
            Op(Routine("norms.group_apply"), norm, self.pictures * self.pixels, x.nbytes),
        ]
