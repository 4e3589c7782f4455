"""What a kernel is, and the workspace in which the pieces of one step meet."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from jiuzhang_cli.backends.cpu.compiled.arguments import Format
from jiuzhang_cli.backends.cpu.compiled.sizes import NARROW_ROWS, converts_float16
from jiuzhang_cli.backends.cpu.processor import target_processor
from jiuzhang_cli.backends.cpu.program import Op
from jiuzhang_cli.engine.buffers import Buffer
from jiuzhang_cli.engine.memory import aligned, aligned_zeros
from jiuzhang_cli.engine.plan import Plan, Spec, Step
from jiuzhang_cli.engine.scheduler import Launch

# Memory costs nothing until it is touched, and a workspace that regrows strands the old one with the steps bound to it.
RESERVED_BYTES = 64 << 20


def new_bytes(count: int) -> Buffer:
    return Buffer(Spec((count,), "uint8"), aligned_zeros(count))


class Workspace:
    """The temporary memory of a step. Steps run in turn, so they all use the same."""

    def __init__(self) -> None:
        self.memory = new_bytes(0)

    def at_least(self, nbytes: int) -> Buffer:
        if len(self.memory.owner) < nbytes:
            self.memory = new_bytes(max(2 * nbytes, RESERVED_BYTES))
        return self.memory


class Regions:
    """Named regions of the workspace, end to end. A kernel's budget and its addresses both come from here."""

    def __init__(self, **specs: Spec) -> None:
        self.specs = specs
        self.offsets = {}
        self.nbytes = 0
        for name, spec in specs.items():
            self.offsets[name] = self.nbytes
            self.nbytes += aligned(spec.nbytes)

    def addresses(self, workspace: Buffer) -> dict[str, int]:
        return {name: workspace.address + offset for name, offset in self.offsets.items()}

    def buffer(self, workspace: Buffer, name: str) -> Buffer:
        return workspace.view(self.specs[name], self.offsets[name])


# What a bound step does, in order: ops for the compiled routines, and calls of Torch.
Work = Sequence[Op | Launch]


class Operands(NamedTuple):
    """All that a kernel may go by. It holds no memory, so a budget and a dry run can ask too."""

    plan: Plan
    step: Step
    out: Spec
    reads: tuple[Spec, ...]
    threads: int

    @property
    def is_denoising_step(self) -> bool:
        return self.plan.traits.denoises and self.plan.traits.in_loop

    @property
    def has_many_rows(self) -> bool:
        """Say whether the step is bound by arithmetic and not by memory, and so suits a wide kernel."""
        x = self.reads[0]
        return x.level > NARROW_ROWS * x.shape[-1]


class Spare(NamedTuple):
    """The bytes that a step needs beside its ponds."""

    workspace: int  # which the backend keeps
    temporary: int  # which are freed when the step ends


class Kernel(ABC):
    """One way to run steps that have these operands. It works out its sizes once, and may then bind many steps."""

    machines: ClassVar[tuple[str, ...]]  # that it may be offered
    uses_torch: ClassVar[bool] = False

    def __init__(self, operands: Operands) -> None:
        self.operands = operands
        self.machine = operands.step.machine
        self.options = operands.step.options
        self.level = operands.out.level
        self.regions = Regions()  # of the workspace

    def accepts(self) -> bool:
        return True

    def spare_bytes(self) -> Spare:
        return Spare(self.regions.nbytes, 0)

    @abstractmethod
    def bind(self, out: Buffer, reads: Sequence[Buffer], workspace: Buffer) -> Work: ...


class Float32Kernel(Kernel):
    """A kernel all of whose reads must be float32."""

    def accepts(self) -> bool:
        return are_float32(*self.operands.reads)


def format_of(matrix: Spec) -> Format:
    return Format[matrix.format if matrix.is_packed else matrix.dtype]


def has_format(matrix: Spec) -> bool:
    """Say whether the routines can read a matrix that is stored so."""
    return (matrix.format if matrix.is_packed else matrix.dtype) in Format.__members__


def are_float32(*specs: Spec | None) -> bool:
    """Say whether every spec that is present is float32."""
    return all(spec is None or spec.dtype == "float32" for spec in specs)


def is_cache_type(cache: Spec) -> bool:
    """Say whether the routines can keep keys and values in this type."""
    return cache.dtype == "float32" or (cache.dtype == "float16" and converts_float16(target_processor().features))
