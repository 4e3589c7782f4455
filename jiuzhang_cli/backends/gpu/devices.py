"""The GPUs that Torch can drive."""

import os
import platform
from abc import ABC, abstractmethod
from pathlib import Path

import torch

from jiuzhang_cli import system
from jiuzhang_cli.engine.buffers import Buffer
from jiuzhang_cli.engine.device import GPU_RESERVE_BYTES, Device
from jiuzhang_cli.engine.plan import Spec
from jiuzhang_cli.errors import RunError

# Where Linux states the version of NVIDIA's driver and of AMD's.
DRIVER_VERSION_FILES = (Path("/proc/driver/nvidia/version"), Path("/sys/module/amdgpu/version"))
# Under WSL and Windows no file states it, but an update replaces these.
DRIVER_LIBRARIES = (
    Path("/usr/lib/wsl/lib/libcuda.so.1"),
    Path(os.environ.get("SYSTEMROOT", "/"), "System32/nvcuda.dll"),
)


class Gpu(Device, ABC):
    reserve_bytes = GPU_RESERVE_BYTES
    is_host = False

    @abstractmethod
    def driver(self) -> str:
        """Return words that change whenever the hardware or its driver does."""

    def allocate(self, spec: Spec) -> Buffer:
        zeros = torch.zeros(spec.level, dtype=getattr(torch, spec.dtype), device=self.name)
        return Buffer(spec, zeros.view(torch.uint8))


class Cuda(Gpu):
    """A GPU that Torch drives as `cuda`.

    Every call names it by its index, since Torch's current one differs from thread to thread.
    """

    def __init__(self, index: int, threads: int | None = None) -> None:
        super().__init__(threads)
        self.index = index
        self.name = f"cuda:{index}"
        self.description = f"cuda ({torch.cuda.get_device_name(index)})"

    def driver(self) -> str:
        versions = [file.read_text() for file in DRIVER_VERSION_FILES if file.exists()]
        dates = [str(file.stat().st_mtime_ns) for file in DRIVER_LIBRARIES if file.exists()]
        return " ".join([platform.release(), *versions, *dates])

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.index)

    def release(self) -> None:
        torch.cuda.empty_cache()

    def supports(self, dtype: str) -> bool:
        if dtype != "bfloat16":
            return True
        with torch.cuda.device(self.index):
            return bool(torch.cuda.is_bf16_supported(including_emulation=False))

    def used_bytes(self) -> int:
        return torch.cuda.memory_allocated(self.index)

    def peak_bytes(self) -> int:
        return torch.cuda.max_memory_allocated(self.index)

    def free_bytes(self) -> int:
        free, _ = torch.cuda.mem_get_info(self.index)
        kept_by_torch = torch.cuda.memory_reserved(self.index) - self.used_bytes()
        return free + kept_by_torch


class Mps(Gpu):
    name = "mps"
    description = "mps"
    fuses_attention = False
    # Below macOS 15, a product that is written to a view with an offset goes to a temporary and is lost. From 15 on, a
    # view is refused if more than `most_elements` of its storage lie after its start. An arena would meet both.
    shares_arena = False
    most_elements = 2**31 - 1

    def driver(self) -> str:
        """Name the chip and the system, of which the driver is a part."""
        return f"{torch.backends.mps.get_name()} {platform.version()}"

    def allocate(self, spec: Spec) -> Buffer:
        if spec.level > self.most_elements:
            raise RunError(
                f"This run needs a tensor of {spec.level:,} values, and MPS takes at most {self.most_elements:,}. "
                "Ask for less, or use `device=cpu`."
            )
        return super().allocate(spec)

    def synchronize(self) -> None:
        torch.mps.synchronize()

    def release(self) -> None:
        torch.mps.empty_cache()

    def supports(self, dtype: str) -> bool:
        return dtype != "bfloat16" or torch.backends.mps.is_macos_or_newer(14, 0)

    def used_bytes(self) -> int:
        return torch.mps.current_allocated_memory()

    def peak_bytes(self) -> int:
        """Return what the driver holds now, since it keeps all that it has once given out."""
        return torch.mps.driver_allocated_memory()

    def free_bytes(self) -> int:
        return min(torch.mps.recommended_max_memory() - self.used_bytes(), system.available_bytes())
