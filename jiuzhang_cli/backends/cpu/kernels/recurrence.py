"""A Gated DeltaNet's steps on the compiled routines."""

from collections.abc import Sequence

from jiuzhang_cli.backends.cpu.cache import Routine
from jiuzhang_cli.backends.cpu.compiled import arguments
from jiuzhang_cli.backends.cpu.compiled.sizes import WIDEST_DELTA_KEY
from jiuzhang_cli.backends.cpu.kernels.kernel import Float32Kernel, Kernel, Work, are_float32, format_of
from jiuzhang_cli.backends.cpu.program import Op
from jiuzhang_cli.engine.buffers import Buffer
from jiuzhang_cli.machines.recurrence import DeltaHeads


class ShortConvolution(Kernel):
    machines = ("short_convolution", "keep_recent")

    def accepts(self) -> bool:
        return are_float32(*self.operands.reads[:2])

    def bind(self, out: Buffer, reads: Sequence[Buffer], workspace: Buffer) -> Work:
        recent, x, *taps, rows = reads
        channels = x.shape[2]
        convolution = arguments.ShortConvolution(
            format=format_of(taps[0].spec if taps else x.spec),
            out=out.address,
            x=x.address,
            taps=taps[0].address if taps else 0,
            recent=recent.address,
            rows=rows.address,
            columns=rows.shape[1],
            channels=channels,
            kept=recent.shape[1],
        )
        routine = Routine(f"recurrence.{self.machine}", convolution.format)
        return [Op(routine, convolution, x.level // channels if taps else rows.shape[0], 4 * x.nbytes)]


class LogDecay(Float32Kernel):
    machines = ("log_decay",)

    def bind(self, out: Buffer, reads: Sequence[Buffer], workspace: Buffer) -> Work:
        x, log_rates, bias = reads
        decay = arguments.LogDecay(
            out=out.address, x=x.address, log_rates=log_rates.address, bias=bias.address, heads=bias.level
        )
        return [Op(Routine("recurrence.log_decay"), decay, self.level // decay.heads, 16 * x.nbytes)]


class DeltaRule(Kernel):
    machines = ("delta_rule", "update_delta_state")

    def accepts(self) -> bool:
        return are_float32(*self.operands.reads[:-1]) and self.operands.reads[0].shape[2] <= WIDEST_DELTA_KEY

    def bind(self, out: Buffer, reads: Sequence[Buffer], workspace: Buffer) -> Work:
        state, qkv, log_decays, strengths_or_results, rows = reads
        is_update = self.machine == "update_delta_state"
        channels = qkv.shape[2]
        sizes = DeltaHeads.of(state.shape, channels)
        rule = arguments.DeltaRule(
            results=(strengths_or_results if is_update else out).address,
            state=state.address,
            qkv=qkv.address,
            log_decays=log_decays.address,
            strengths=0 if is_update else strengths_or_results.address,
            rows=rows.address,
            columns=rows.shape[1],
            channels=channels,
            is_tiled=self.options["tiled"],
            **sizes._asdict(),
        )
        work = qkv.level // channels * state.nbytes // state.shape[0]
        return [Op(Routine(f"recurrence.{self.machine}"), rule, rows.shape[0] * sizes.heads, work)]
