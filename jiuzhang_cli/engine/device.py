"""Where ponds live. All that differs between the CPU and a GPU, apart from kernels, is asked of a `Device`."""

from jiuzhang_cli import system
from jiuzhang_cli.engine.buffers import Buffer
from jiuzhang_cli.engine.memory import aligned_zeros, sparse_zeros
from jiuzhang_cli.engine.plan import Spec
from jiuzhang_cli.isolation import configure_torch

GPU_RESERVE_BYTES = 1 << 30  # the libraries' workspaces, and gaps in Torch's allocator


class Device:
    """The CPU, whose memory is this process's resident memory. The GPUs in `backends/gpu` are its subclasses."""

    name = "cpu"
    description = "cpu"
    is_host = True
    # Beside the ponds: the tokenizer, the compiled kernels and their workspace, as measured on text and pictures.
    reserve_bytes = 250_000_000
    # Whether Torch can attend here without building all the scores, as long as the heads are not grouped.
    fuses_attention = True
    # Whether ponds may lie at offsets in one allocation. If not, each lies at the start of a block.
    shares_arena = True
    # Whether a dry run must fit this device's free memory too. Usually it may be sizing for another machine.
    limits_dry_runs = False

    def __init__(self, threads: int | None = None) -> None:
        self.threads = threads or system.usable_cores()

    def use_threads(self) -> None:
        """Give Torch, if it has been imported, this device's count of threads and its full precision."""
        configure_torch(self.name, self.threads)

    def allocate(self, spec: Spec) -> Buffer:
        """Take new memory, filled with zeros."""
        return Buffer(spec, aligned_zeros(spec.nbytes))

    def allocate_sparse(self, spec: Spec) -> Buffer:
        """Take zeros for a pond that may stay mostly empty. On the host, only what is written takes memory."""
        return Buffer(spec, sparse_zeros(spec.nbytes)) if self.is_host else self.allocate(spec)

    def synchronize(self) -> None:
        """Wait for the work that has been launched."""

    def release(self) -> None:
        """Give back the memory that Torch's allocator kept from dropped tensors."""

    def supports(self, dtype: str) -> bool:
        return True

    def used_bytes(self) -> int:
        return system.resident_bytes()

    def peak_bytes(self) -> int:
        return system.peak_resident_bytes()

    def free_bytes(self) -> int:
        return system.available_bytes()
