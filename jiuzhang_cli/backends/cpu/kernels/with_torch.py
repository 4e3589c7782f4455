"""Kernels on Torch's float32 routines, for large shapes and for small picture models. They write straight into ponds.

Torch is imported when a step is bound, so that choosing these kernels and sizing them needs none.
"""

import platform
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from math import prod
from typing import TYPE_CHECKING

from jiuzhang_cli.backends.cpu.compiled.sizes import OUTPUT_BLOCK, ceil_divide
from jiuzhang_cli.backends.cpu.kernels import products
from jiuzhang_cli.backends.cpu.kernels.kernel import Float32Kernel, Kernel, Operands, Regions, Spare, Work, are_float32
from jiuzhang_cli.backends.reference.backend import plain_launch, plain_spare_bytes
from jiuzhang_cli.engine.buffers import Buffer
from jiuzhang_cli.engine.plan import Spec
from jiuzhang_cli.engine.scheduler import Launch
from jiuzhang_cli.machines.attention import split_heads
from jiuzhang_cli.machines.packing import matrix_size

if TYPE_CHECKING:
    from torch import Tensor

# Torch's 16-bit products are many times slower than float32 on most CPUs, so weights are widened this many at a time.
BLOCK_ELEMENTS = 1 << 21
# A gated product takes this many rows at a time, so that its two results stay in the cache until they meet.
GATED_ROWS = 1024
# Torch's builds for these processors all include oneDNN. A plan may have this much of its weights copied for it.
HAS_ONEDNN = platform.machine().lower() in ("x86_64", "amd64")
MOST_KEPT_BYTES = 32 << 20
# An image with more scores than this among its own tokens is better served by a kernel that never holds them all.
MOST_OWN_SCORES = 1 << 16


def block_size(count: int, row_elements: int, unit: int = OUTPUT_BLOCK) -> int:
    """Count how many of `count` rows to take at a time, for even blocks of about BLOCK_ELEMENTS."""
    blocks = ceil_divide(count * row_elements, BLOCK_ELEMENTS)
    return min(unit * ceil_divide(count, unit * blocks), count)


def blocks(count: int, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def widened_block(matrix: Spec, outputs: int) -> Spec:
    """Size the room for one block of a matrix in float32."""
    width = matrix_size(matrix)[1]
    return Spec((block_size(outputs, width), width))


def is_ready(weight: Buffer) -> bool:
    """Say whether Torch can multiply by a weight where it lies."""
    return weight.dtype == "float32" and weight.address % 4 == 0


def widen(weight: Buffer, rows: slice, room: Buffer) -> tuple[list[Launch], "Tensor"]:
    """Return the work that makes these rows of a weight float32 columns, and the tensor that then holds them."""
    stored = weight.torch().flatten(1)[rows]
    if is_ready(weight):
        return [], stored.T
    target = room.view(Spec(tuple(stored.shape))).torch()
    return [partial(target.copy_, stored)], target.T


def multiply(out: "Tensor", x: "Tensor", weight: Buffer, addends: Sequence["Tensor"], room: Buffer) -> list[Launch]:
    """Return the work for a product plus its `addends`: a bias, a residual or both, which broadcast to `out`."""
    import torch

    work: list[Launch] = []
    if len(addends) == 2:
        work.append(partial(torch.add, addends[1].expand_as(out), addends[0], out=out))
    elif addends:
        work.append(partial(out.copy_, addends[0]))
    outputs = out.shape[-1]
    for block in blocks(outputs, outputs if is_ready(weight) else room.shape[0]):
        widening, columns = widen(weight, block, room)
        target = out.view(-1, outputs)[:, block]
        work += [*widening, partial(target.addmm_, x.view(-1, x.shape[-1]), columns, beta=1 if addends else 0)]
    return work


class PlainProduct(products.ProductKernel):
    machines = ("linear", "linear_add", "biased_linear_add")
    uses_torch = True

    def __init__(self, operands: Operands) -> None:
        super().__init__(operands)
        self.regions = Regions(weight=widened_block(self.weight, self.outputs))

    def bind(self, out: Buffer, reads: Sequence[Buffer], workspace: Buffer) -> Work:
        x, weight, *addends = reads
        room = self.regions.buffer(workspace, "weight")
        return multiply(out.torch(), x.torch(), weight, [addend.torch() for addend in addends], room)


class GatedProduct(products.ProductKernel):
    machines = ("gated_linear", "geglu_linear")
    uses_torch = True

    def __init__(self, operands: Operands) -> None:
        super().__init__(operands)
        block = widened_block(self.weight, self.outputs)
        self.outputs_at_once = block.shape[0]
        result = Spec((min(self.rows, GATED_ROWS), self.outputs_at_once))
        self.regions = Regions(gate=block, up=block, gate_result=result, up_result=result)

    def bind(self, out: Buffer, reads: Sequence[Buffer], workspace: Buffer) -> Work:
        import torch

        x = reads[0].torch().view(self.rows, self.width)
        target = out.torch().view(self.rows, self.outputs)
        activate: Callable[..., object]
        if self.is_halved:
            half = self.weight._replace(shape=(self.weight.shape[0] // 2, *self.weight.shape[1:]))
            weights = {"up": reads[1].view(half), "gate": reads[1].view(half, half.nbytes)}
            biases = dict(zip(("up", "gate"), reads[2].torch().chunk(2), strict=True))
            activate = torch.ops.aten.gelu_
        else:
            weights = {"gate": reads[1], "up": reads[2]}
            biases = {}
            activate = partial(torch.nn.functional.silu, inplace=True)
        result_rooms = {side: self.regions.buffer(workspace, f"{side}_result") for side in weights}
        work: list[Launch] = []
        for block in blocks(self.outputs, self.outputs_at_once):
            columns = {}
            for side, weight in weights.items():
                widening, columns[side] = widen(weight, block, self.regions.buffer(workspace, side))
                work += widening
            for rows in blocks(self.rows, GATED_ROWS):
                spec = Spec(tuple(target[rows, block].shape))
                results = {side: room.view(spec).torch() for side, room in result_rooms.items()}
                for side, result in results.items():
                    product = partial(torch.addmm, biases[side][block]) if biases else torch.mm
                    work.append(partial(product, x[rows], columns[side], out=result))
                work.append(partial(activate, results["gate"]))
                work.append(partial(torch.mul, results["gate"], results["up"], out=target[rows, block]))
        return work


class RepeatedProduct(products.ProductKernel):
    """A small denoiser's product, whose matrix is used at every step and so is kept in oneDNN's layout.

    Torch's usual product lays its matrix out anew on every call, and on AMD's processors leaves AVX-512 unused.
    """

    machines = ("linear", "gated_linear")
    uses_torch = True

    @cached_property
    def kept_bytes(self) -> int:
        return 4 * sum(pond.capacity for pond in self.operands.plan.having("weight"))

    def accepts(self) -> bool:
        is_repeated = self.operands.is_denoising_step and self.operands.has_many_rows
        is_exact = are_float32(self.specs["x"], self.specs.get("bias"))
        return HAS_ONEDNN and is_repeated and is_exact and self.kept_bytes <= MOST_KEPT_BYTES and super().accepts()

    def spare_bytes(self) -> Spare:
        """Count the matrices that all such steps keep, since the budget takes only the largest step's figure."""
        return Spare(0, self.kept_bytes + 2 * self.operands.out.nbytes)

    def bind(self, out: Buffer, reads: Sequence[Buffer], workspace: Buffer) -> Work:
        import torch

        given = {name: read.torch() for name, read in zip(self.read_names, reads, strict=False)}
        x = given["x"].view(self.rows, self.width)
        target = out.torch().view(self.rows, self.outputs)

        def product(matrix: "Tensor", activation: str) -> Callable[[], "Tensor"]:
            laid_out = torch.ops.mkldnn._reorder_linear_weight(matrix.flatten(1).float(), self.rows)
            return partial(
                torch.ops.mkldnn._linear_pointwise.default, x, laid_out, given.get("bias"), activation, [], ""
            )

        if self.is_gated:
            gate = product(given["weight"], "swish")
            up = product(given["up"], "none")
            return [lambda: torch.mul(gate(), up(), out=target)]
        plain = product(given["weight"], "none")
        return [lambda: target.copy_(plain())]


class StridedConvolution(Kernel):
    """A product over gathered patches, which reads the weight where it lies. Torch's own copies it on every call."""

    machines = ("conv2d",)
    uses_torch = True

    def __init__(self, operands: Operands) -> None:
        super().__init__(operands)
        x, weight, _ = operands.reads
        _, self.height, width, outputs = operands.out.shape
        patch = prod(weight.shape[1:])
        self.rows_at_once = block_size(self.height, width * patch, unit=1)
        margin = sum(self.options["padding"])
        self.regions = Regions(
            padded=Spec((x.shape[1] + margin, x.shape[2] + margin, x.shape[3])),
            patches=Spec((self.rows_at_once * width, patch)),
            weight=widened_block(weight, outputs),
        )

    def accepts(self) -> bool:
        return bool(self.options["stride"] == 2)

    def bind(self, out: Buffer, reads: Sequence[Buffer], workspace: Buffer) -> Work:
        x, weight, bias = reads
        before = self.options["padding"][0]
        padded = self.regions.buffer(workspace, "padded").torch()
        inside = padded[before : before + x.shape[1], before : before + x.shape[2]]
        patches = padded.unfold(0, weight.shape[2], 2).unfold(1, weight.shape[3], 2)
        all_gathered = self.regions.buffer(workspace, "patches").torch()
        room = self.regions.buffer(workspace, "weight")
        work: list[Launch] = [padded.zero_]
        for picture, result in zip(x.torch(), out.torch(), strict=True):
            work.append(partial(inside.copy_, picture))
            for rows in blocks(self.height, self.rows_at_once):
                gathered = all_gathered[: result[rows].shape[:2].numel()]
                work.append(partial(gathered.view(patches[rows].shape).copy_, patches[rows]))
                work += multiply(result[rows], gathered, weight, [bias.torch()], room)
        return work


class RmsNorm(Float32Kernel):
    machines = ("rms_norm", "norm_silu")
    uses_torch = True

    def __init__(self, operands: Operands) -> None:
        super().__init__(operands)
        self.width = operands.reads[1].level
        self.regions = Regions(scales=Spec((self.level // self.width, 1)))

    def bind(self, out: Buffer, reads: Sequence[Buffer], workspace: Buffer) -> Work:
        import torch

        x, weight, normed = (buffer.torch().view(-1, self.width) for buffer in (*reads, out))
        scales = self.regions.buffer(workspace, "scales").torch()
        eps = torch.tensor(self.options["eps"], dtype=torch.float32)
        offset = self.options.get("offset")
        work: list[Launch] = [
            partial(torch.linalg.vector_norm, x, dim=1, keepdim=True, out=scales),
            partial(torch.addcmul, eps, scales, scales, value=1 / self.width, out=scales),
            scales.rsqrt_,
            partial(torch.mul, x, scales, out=normed),
            lambda: normed.mul_(weight + offset if offset else weight),
        ]
        return [*work, partial(torch.nn.functional.silu, normed, inplace=True)] if self.machine == "norm_silu" else work


class InPlace(Kernel):
    """Runs the machines for which Torch needs no temporary of any size."""

    machines = ("concat", "add", "multiply", "gated_add")
    uses_torch = True

    def bind(self, out: Buffer, reads: Sequence[Buffer], workspace: Buffer) -> Work:
        import torch

        target = out.torch()
        computes: dict[str, Callable[..., object]] = {
            "concat": lambda *parts, axis: torch.cat(parts, axis, out=target),
            "add": lambda a, b: torch.add(a.float(), b, out=target),
            "multiply": lambda a, b: torch.mul(a.float(), b, out=target),
            "gated_add": lambda x, gate, y: torch.addcmul(x.float(), gate, y, out=target),
        }
        return [partial(computes[self.machine], *(read.torch() for read in reads), **self.options)]


class NeighbourRope(Float32Kernel):
    """Applies RoPE to pairs of neighbouring channels, by multiplying them as complex numbers."""

    machines = ("rope",)
    uses_torch = True

    def __init__(self, operands: Operands) -> None:
        super().__init__(operands)
        *tokens, self.head_width = operands.reads[1].shape
        self.regions = Regions(turns=Spec((prod(tokens), 1, self.head_width // 2, 2)))

    def accepts(self) -> bool:
        turns_whole_heads = self.options.get("head_width", 0) in (0, self.head_width)
        return self.options["pairing"] == "neighbours" and turns_whole_heads and super().accepts()

    def bind(self, out: Buffer, reads: Sequence[Buffer], workspace: Buffer) -> Work:
        import torch

        x, table = reads
        turns = torch.view_as_complex(self.regions.buffer(workspace, "turns").torch())
        cos, sin = table.torch().view(len(turns), 1, -1).chunk(2, dim=-1)
        heads = (len(turns), -1, self.head_width // 2)
        pairs, turned = (buffer.torch().view(torch.complex64).view(heads) for buffer in (x, out))
        return [partial(torch.complex, cos, sin, out=turns), partial(torch.mul, pairs, turns, out=turned)]


class SmallPrefixedAttention(Kernel):
    """Two products around a softmax. For a small image that takes half the time of Torch's fused kernel."""

    machines = ("prefixed_attention",)
    uses_torch = True

    def __init__(self, operands: Operands) -> None:
        super().__init__(operands)
        self.tokens = operands.out.shape[1]
        _, self.heads, self.positions, self.head_width = operands.reads[3].shape

    def accepts(self) -> bool:
        q, k, v, keys, values, _ = self.operands.reads
        is_small = self.heads * self.tokens**2 <= MOST_OWN_SCORES
        return is_small and not self.options.get("text") and q.shape == k.shape and are_float32(q, k, v, keys, values)

    def spare_bytes(self) -> Spare:
        """Count one row's scores, weights, keys and values, and its result."""
        floats_for_each_key = 2 * self.heads * (self.tokens + self.head_width)
        return Spare(0, 4 * floats_for_each_key * (self.positions + self.tokens) + self.operands.out.nbytes)

    def bind(self, out: Buffer, reads: Sequence[Buffer], workspace: Buffer) -> Work:
        import torch

        *own, keys, values, rows = (read.torch() for read in reads)
        by_row = list(zip(*(split_heads(x, self.head_width) for x in (out.torch(), *own)), strict=True))

        def attend() -> None:
            for (mixed, q, k, v), (slot, _, length) in zip(by_row, rows.tolist(), strict=True):
                all_keys = torch.cat([keys[slot, :, :length], k], dim=1).mul_(self.head_width**-0.5)
                all_values = torch.cat([values[slot, :, :length], v], dim=1)
                mixed.copy_(torch.bmm(torch.bmm(q, all_keys.mT).softmax(-1), all_values))

        return [attend]


class Plain(Kernel):
    """The machine's own compute, which takes any step."""

    uses_torch = True

    def spare_bytes(self) -> Spare:
        return Spare(0, plain_spare_bytes(self.operands.plan, self.operands.step))

    def bind(self, out: Buffer, reads: Sequence[Buffer], workspace: Buffer) -> Work:
        """Bind the ponds by their places and not by one step's names, since many steps share this kernel."""
        buffers = {str(index): read for index, read in enumerate(reads)}
        step = self.operands.step._replace(reads=tuple(buffers), write="out")
        return [plain_launch(step, buffers | {"out": out})]
