"""The small steps between the products, on the compiled routines."""

from collections.abc import Sequence
from functools import partial
from math import prod

import numpy as np

from jiuzhang_cli.backends.cpu.cache import Routine
from jiuzhang_cli.backends.cpu.compiled import arguments
from jiuzhang_cli.backends.cpu.compiled.sizes import ELEMENT_BLOCK, ceil_divide
from jiuzhang_cli.backends.cpu.kernels.kernel import (
    Float32Kernel,
    Kernel,
    Work,
    are_float32,
    format_of,
    has_format,
)
from jiuzhang_cli.backends.cpu.program import Op
from jiuzhang_cli.engine.buffers import Buffer
from jiuzhang_cli.engine.plan import Spec
from jiuzhang_cli.machines.blocks import SCALED_BLOCKS
from jiuzhang_cli.machines.packing import matrix_size

# By the machine, and the way that it approximates, if any.
OPERATIONS = {
    ("add", None): arguments.ADD,
    ("multiply", None): arguments.MULTIPLY,
    ("silu", None): arguments.SILU,
    ("gelu", "none"): arguments.GELU,
    ("gelu", "tanh"): arguments.TANH_GELU,
}


def lookup(out: Buffer, ids: Buffer, table: Buffer) -> Work:
    vocabulary, width = matrix_size(table.spec)
    embedding = arguments.Embedding(
        format=format_of(table.spec),
        out=out.address,
        ids=ids.address,
        table=table.address,
        vocabulary=vocabulary,
        width=width,
    )
    return [Op(Routine("rowwise.embedding", embedding.format), embedding, ids.level, out.nbytes)]


class Embedding(Kernel):
    machines = ("embedding",)

    def accepts(self) -> bool:
        table = self.operands.reads[1]
        return has_format(table) and table.format not in SCALED_BLOCKS

    def bind(self, out: Buffer, reads: Sequence[Buffer], workspace: Buffer) -> Work:
        return lookup(out, *reads)


class Sinusoids(Kernel):
    machines = ("sinusoids",)

    def accepts(self) -> bool:
        positions = self.operands.reads[0]
        return positions.dtype == "int64" and positions.shape[-1] == 1

    def bind(self, out: Buffer, reads: Sequence[Buffer], workspace: Buffer) -> Work:
        positions, *is_long = reads
        frequencies = np.array(self.options["frequencies"], np.float32)
        sinusoids = arguments.Sinusoids(
            out=out.address,
            positions=positions.address,
            is_long=is_long[0].address if is_long else 0,
            frequencies=frequencies.ctypes.data,
            frequency_count=len(self.options["axes"]),
            scale=self.options.get("scale", 1.0),
            growth=self.options.get("growth", 0.0),
            period=self.options.get("period", 1),
        )
        return [Op(Routine("rowwise.sinusoids"), sinusoids, positions.level, out.nbytes, table=frequencies)]


class Rope(Float32Kernel):
    machines = ("rope",)

    def accepts(self) -> bool:
        return self.options["pairing"] == "halves" and super().accepts()

    def bind(self, out: Buffer, reads: Sequence[Buffer], workspace: Buffer) -> Work:
        x, table = reads
        rope = arguments.Rope(
            out=out.address,
            x=x.address,
            table=table.address,
            width=x.shape[-1],
            head_width=self.options.get("head_width") or table.shape[-1],
            turned_width=table.shape[-1],
        )
        return [Op(Routine("rowwise.rope"), rope, self.level // rope.width, 4 * self.level)]


class SigmoidGate(Float32Kernel):
    machines = ("sigmoid_gate",)

    def accepts(self) -> bool:
        """Accept a gate for each value, or one for each token."""
        x, gates = self.operands.reads
        return gates.shape in (x.shape, (*x.shape[:-1], 1)) and super().accepts()

    def bind(self, out: Buffer, reads: Sequence[Buffer], workspace: Buffer) -> Work:
        x, gates = reads
        gate = arguments.Gate(
            out=out.address, x=x.address, gates=gates.address, width=x.shape[-1], gate_width=gates.shape[-1]
        )
        return [Op(Routine("rowwise.sigmoid_gate"), gate, self.level // gate.width, 4 * self.level)]


class Swiglu(Float32Kernel):
    machines = ("swiglu",)

    def bind(self, out: Buffer, reads: Sequence[Buffer], workspace: Buffer) -> Work:
        swiglu = arguments.Swiglu(out=out.address, x=reads[0].address, width=out.shape[-1])
        return [Op(Routine("rowwise.swiglu"), swiglu, self.level // swiglu.width, 8 * self.level)]


class TakeTokens(Kernel):
    """Looks the tokens up as if they were a table of embeddings."""

    machines = ("take_tokens",)

    def accepts(self) -> bool:
        return are_float32(self.operands.reads[0])

    def bind(self, out: Buffer, reads: Sequence[Buffer], workspace: Buffer) -> Work:
        x, indexes = reads
        return lookup(out, indexes, x.view(Spec(x.shape[1:])))


class Take(Float32Kernel):
    """Copies a run of floats for each index of the axes before the one that is cut."""

    machines = ("take", "take_per_group")

    def bind(self, out: Buffer, reads: Sequence[Buffer], workspace: Buffer) -> Work:
        (x,) = reads
        axis = self.options.get("axis", -1) % len(x.shape)
        runs = prod(x.shape[:axis]) * self.options.get("groups", 1)
        start = range(x.shape[axis])[self.options["start"] :].start
        skipped = start * prod(x.shape[axis + 1 :])
        copy = arguments.Copy(
            out=out.address, x=x.address + 4 * skipped, stride=x.level // runs, run_floats=self.level // runs
        )
        return [Op(Routine("rowwise.copy"), copy, runs, 4 * self.level)]


class Elementwise(Float32Kernel):
    machines = tuple(machine for machine, _ in OPERATIONS)

    def accepts(self) -> bool:
        """Accept only reads of the output's shape, since the routine broadcasts nothing."""
        return all(read == self.operands.out for read in self.operands.reads)

    def bind(self, out: Buffer, reads: Sequence[Buffer], workspace: Buffer) -> Work:
        elementwise = arguments.Elementwise(
            operation=OPERATIONS[self.machine, self.options.get("approximate")],
            out=out.address,
            x=reads[0].address,
            y=reads[-1].address,
            floats=self.level,
        )
        return [Op(Routine("rowwise.elementwise"), elementwise, ceil_divide(self.level, ELEMENT_BLOCK), 4 * self.level)]


class Concat(Float32Kernel):
    """Joins a text model's ponds with NumPy, so that Torch need not be imported."""

    machines = ("concat",)

    def accepts(self) -> bool:
        return self.operands.plan.traits.by_token and super().accepts()

    def bind(self, out: Buffer, reads: Sequence[Buffer], workspace: Buffer) -> Work:
        return [partial(np.concatenate, [read.numpy() for read in reads], self.options["axis"], out.numpy())]


class Scaling(Float32Kernel):
    """Treats every element with one number, which is an attribute or else a pond of one value."""

    machines = ("affine", "multiply", "soft_cap")

    def accepts(self) -> bool:
        if self.machine == "affine" and (len(self.options["scale"]) > 1 or any(self.options["shift"])):
            return False
        return all(read.level == 1 for read in self.operands.reads[1:]) and super().accepts()

    def bind(self, out: Buffer, reads: Sequence[Buffer], workspace: Buffer) -> Work:
        x, *factor = reads
        is_cap = self.machine == "soft_cap"
        constant = np.array(self.options.get("cap" if is_cap else "scale", ()), np.float32)
        number = factor[0].address if factor else constant.ctypes.data
        scaling = arguments.Scaling(out=out.address, x=x.address, number=number, floats=self.level)
        routine = Routine("rowwise.soft_cap" if is_cap else "rowwise.scale")
        return [Op(routine, scaling, ceil_divide(self.level, ELEMENT_BLOCK), 4 * self.level, table=constant)]


EDITS = {"=": arguments.EDIT_SET, "+=": arguments.EDIT_ADD, "*=": arguments.EDIT_MULTIPLY}


class Edit(Kernel):
    """The step that an edit adds."""

    machines = ("edit",)

    def accepts(self) -> bool:
        return are_float32(*self.operands.reads[:2])

    def bind(self, out: Buffer, reads: Sequence[Buffer], workspace: Buffer) -> Work:
        x, values, chosen = reads
        width = values.shape[1]
        row = self.options["row"]
        groups = chosen.shape[1]
        edit = arguments.Edit(
            operation=EDITS[self.options["operation"]],
            out=out.address,
            x=x.address,
            values=values.address + 4 * width * (row or 0),
            chosen=chosen.address,
            values_stride=width if row is None else 0,
            groups=groups,
            group_width=width // groups,
        )
        return [Op(Routine("rowwise.edit"), edit, self.level // edit.group_width, 4 * self.level)]
