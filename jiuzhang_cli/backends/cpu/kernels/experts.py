"""A mixture of experts on the compiled routines, which also choose the experts."""

from collections.abc import Iterator, Sequence

import numpy as np

from jiuzhang_cli.backends.cpu.cache import Routine
from jiuzhang_cli.backends.cpu.compiled.arguments import ExpertProducts, ExpertRows, Routing
from jiuzhang_cli.backends.cpu.compiled.sizes import (
    DEPTH_BLOCK,
    OUTPUT_BLOCK,
    PANEL,
    PANELS_AT_ONCE,
    ROW_BLOCK,
    RUN_ROW_MULTIPLE,
    RUN_WORDS,
    SCRATCH_BYTES,
    ceil_divide,
)
from jiuzhang_cli.backends.cpu.kernels.kernel import Kernel, Operands, Regions, Work, are_float32, format_of
from jiuzhang_cli.backends.cpu.kernels.products import OUTPUT_WORK, narrow_routine_reads
from jiuzhang_cli.backends.cpu.program import HEAVY, LARGEST_CHUNK, Op
from jiuzhang_cli.engine.buffers import Buffer, OnDemand
from jiuzhang_cli.engine.plan import Spec
from jiuzhang_cli.machines.experts import Mixture, in_turn
from jiuzhang_cli.machines.packing import matrix_size

# The routines keep two words for each expert in a thread's scratch.
MOST_EXPERTS = SCRATCH_BYTES // 16


class MixtureOfExperts(Kernel):
    """Groups the tokens by the experts that they chose, and takes each group through its expert."""

    machines = ("mixture_of_experts",)

    def __init__(self, operands: Operands) -> None:
        super().__init__(operands)
        x, scores, *weights = operands.reads
        self.mixture = Mixture(**self.options)
        self.selection = self.mixture.selection(scores, weights)
        self.matrices = self.mixture.expert_specs(scores, weights)
        self.width, self.inner = matrix_size(self.matrices[-1])
        self.tokens = x.level // self.width
        self.experts = scores.shape[-1]
        self.choices = self.tokens * self.mixture.top
        self.most_chosen = min(self.experts, self.choices)
        self.most_runs = self.most_chosen + self.choices // ROW_BLOCK
        self.input_stride = DEPTH_BLOCK * ceil_divide(max(self.width, self.inner), DEPTH_BLOCK)
        self.result_stride = max(self.width, 2 * self.inner)
        rows = self.choices + (RUN_ROW_MULTIPLE - 1) * self.most_runs
        self.regions = Regions(
            chosen=Spec((self.choices,), "int64"),
            shares=Spec((self.choices,)),
            places=Spec((self.choices,), "int64"),
            row_tokens=Spec((rows,), "int64"),
            runs=Spec((self.most_runs, RUN_WORDS), "int64"),
            inputs=Spec((rows, self.input_stride)),
            results=Spec((rows, self.result_stride)),
        )

    def accepts(self) -> bool:
        others = self.operands.reads[: self.selection.first_read]
        matrices = self.operands.reads[self.selection.first_read :]
        one_set = matrices[: self.mixture.set_size]
        share_inputs = self._is_wide(one_set[0]) == self._is_wide(one_set[-2])  # a wide product has its own layout
        are_alike = share_inputs and matrices == one_set * (self.experts // self.selection.stacked)
        are_readable = all(map(narrow_routine_reads, self.matrices))
        return are_alike and are_readable and are_float32(*others) and self.experts <= MOST_EXPERTS

    def bind(self, out: Buffer, reads: Sequence[Buffer], workspace: Buffer) -> Work:
        regions = self.regions.addresses(workspace)
        scales, biases, matrices = self.mixture.sorted(reads[2:])
        routing = Routing(
            out=out.address,
            scores=reads[1].address,
            scales=0 if scales is None else scales.address,
            chosen=regions["chosen"],
            shares=regions["shares"],
            places=regions["places"],
            row_tokens=regions["row_tokens"],
            runs=regions["runs"],
            results=regions["results"],
            result_stride=self.result_stride,
            tokens=self.tokens,
            width=self.width,
            experts=self.experts,
            top=self.mixture.top,
            renormalise=self.mixture.renormalise,
            most_runs=self.most_runs,
        )
        x = reads[0]
        if any(isinstance(matrix, OnDemand) for matrix in matrices):
            experts = self._one_at_a_time(x, matrices, biases, workspace)
        else:
            experts = self._expert_ops(x, regions, self._addresses(matrices), biases, regions["runs"], self.most_runs)
        return [
            Op(Routine("experts.choose"), routing, self.tokens, 16 * self.choices * self.experts),
            Op(Routine("experts.group"), routing, 1, 0),
            *experts,
            Op(Routine("experts.combine"), routing, self.tokens, 4 * self.choices * self.width),
        ]

    def _is_wide(self, matrix: Spec) -> bool:
        """Say whether wide products suit. Text and quantised matrices have one routine for any count of rows."""
        return self.operands.has_many_rows and not (matrix.is_packed or self.operands.plan.traits.by_token)

    def _addresses(self, matrices: Sequence[Buffer]) -> np.ndarray:
        """List the addresses of every expert's matrices, as [matrix of a set, expert]."""
        starts = np.array([matrix.address for matrix in matrices], np.int64).reshape(-1, self.mixture.set_size)
        offsets = np.arange(self.selection.stacked)[:, None] * [matrix.nbytes for matrix in self.matrices]
        return np.ascontiguousarray((starts + offsets).T)

    def _one_at_a_time(
        self, x: Buffer, matrices: Sequence[Buffer], biases: Sequence[Buffer], workspace: Buffer
    ) -> Work:
        """Run streamed experts in turn. Between their ops, the host fetches the next one and points the ops at it."""
        all_runs = self.regions.buffer(workspace, "runs").numpy()
        own_runs = np.zeros((ceil_divide(self.tokens, ROW_BLOCK), RUN_WORDS), np.int64)
        addresses = np.zeros((self.mixture.set_size, self.experts), np.int64)
        turns: Iterator[None] = iter(())

        def each_expert() -> Iterator[None]:
            chosen = np.unique(all_runs[all_runs[:, 0] >= 0, 0]).tolist()
            fetched = in_turn(chosen, matrices, self.mixture.set_size, self.selection.stacked)
            for expert, held in zip(chosen, fetched, strict=True):
                addresses[:, expert] = [matrix.address for matrix in held]
                runs = all_runs[all_runs[:, 0] == expert]
                own_runs[: len(runs)] = runs
                yield

        def start() -> None:
            nonlocal turns
            turns = each_expert()

        def advance() -> None:
            """Move to the next expert. Past the last chosen one, the runs stay empty and nothing is held."""
            own_runs[:] = 0
            next(turns, None)

        regions = self.regions.addresses(workspace)
        ops = self._expert_ops(x, regions, addresses, biases, own_runs.ctypes.data, len(own_runs))
        return [start, advance, *[*ops, advance] * self.most_chosen]

    def _expert_ops(
        self, x: Buffer, regions: dict[str, int], addresses: np.ndarray, biases: Sequence[Buffer], runs: int, count: int
    ) -> Work:
        """Take the tokens of `count` runs through their experts."""
        tokens = ExpertRows(
            inputs=regions["inputs"],
            source=x.address,
            runs=runs,
            row_tokens=regions["row_tokens"],
            input_stride=self.input_stride,
            result_stride=self.result_stride,
            width=self.width,
            is_wide=self._is_wide(self.matrices[0]),
            is_fused=self.mixture.fused is not None,
            is_up_first=self.mixture.fused == "up_gate",
            is_gelu=self.mixture.activation == "tanh_gelu",
            is_clamped=self.mixture.activation == "clamped",
            limit=float(self.mixture.limit),
            gain=float(self.mixture.gain),
        )
        gated = tokens._replace(source=regions["results"], width=self.inner, is_wide=self._is_wide(self.matrices[-1]))
        return [
            Op(Routine("experts.gather"), tokens, count, 4 * self.choices * self.width),
            *self._widening_products(addresses[:-1], biases[:-1], regions, runs, count),
            Op(Routine("experts.activate"), gated, count, 16 * self.choices * self.inner),
            self._products(self.matrices[-1], addresses[-1:], biases[-1:], regions, runs, count),
        ]

    def _widening_products(
        self, addresses: np.ndarray, biases: Sequence[Buffer], regions: dict[str, int], runs: int, count: int
    ) -> list[Op]:
        """Multiply by gate and up: in one op, unless they are stored in different types."""
        gate, up = self.matrices[0], self.matrices[-2]
        if gate == up:
            return [self._products(gate, addresses, biases, regions, runs, count)]
        return [
            self._products(gate, addresses[:1], biases[:1], regions, runs, count),
            self._products(up, addresses[1:], biases[1:], regions, runs, count, first_matrix=1),
        ]

    def _products(
        self,
        matrix: Spec,
        addresses: np.ndarray,
        biases: Sequence[Buffer],
        regions: dict[str, int],
        runs: int,
        count: int,
        first_matrix: int = 0,
    ) -> Op:
        """Multiply each run's inputs by its expert's matrix in each row of `addresses`, and add any bias."""
        outputs, width = matrix_size(matrix)
        is_wide = self._is_wide(matrix)
        panels = ceil_divide(outputs, PANEL)
        panel_block = ceil_divide(panels, ceil_divide(panels, PANELS_AT_ONCE))
        arguments = ExpertProducts(
            format=format_of(matrix),
            results=regions["results"],
            inputs=regions["inputs"],
            weights=addresses.ctypes.data,
            first_biases=biases[0].address if biases else 0,
            second_biases=biases[-1].address if biases else 0,
            runs=runs,
            input_stride=self.input_stride,
            result_stride=self.result_stride,
            experts=self.experts,
            matrices=len(addresses),
            first_matrix=first_matrix,
            items=ceil_divide(panels, panel_block) if is_wide else ceil_divide(outputs, OUTPUT_BLOCK),
            panel_block=panel_block,
            width=width,
            outputs=outputs,
        )
        routine = Routine("experts.multiply_wide" if is_wide else "experts.multiply_narrow", arguments.format)
        products = count * len(addresses)
        if is_wide:
            work = HEAVY
        elif self.operands.has_many_rows:  # each chunk rounds its rows anew, so they must not be small
            work = products * max(outputs * OUTPUT_WORK, LARGEST_CHUNK)
        else:
            work = (count + self.choices // 8) * len(addresses) * matrix.nbytes
        return Op(routine, arguments, products * arguments.items, work, table=addresses)
