"""Choosing the device that a session runs on."""

import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from jiuzhang_cli import system
from jiuzhang_cli.checkpoints.quantised import packed_specs
from jiuzhang_cli.checkpoints.sources.source import Source
from jiuzhang_cli.checkpoints.weights import manifest
from jiuzhang_cli.engine.device import Device
from jiuzhang_cli.errors import ModelError, Note, RunError, UsageError, ignore_note
from jiuzhang_cli.families.registry import PIPELINES
from jiuzhang_cli.models.text import Sizes, text_architecture
from jiuzhang_cli.runtime.options import Options

if TYPE_CHECKING:
    from jiuzhang_cli.backends.gpu.devices import Gpu

# On Linux a GPU's driver is reached through one of these: NVIDIA's, AMD's, that of WSL, and those of Jetson boards.
DRIVER_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg", "/dev/nvgpu", "/dev/nvmap")


class GpuFault(Exception):
    """A GPU is there, but cannot be driven or gives wrong results."""


def may_have_gpu() -> bool:
    """Say whether there could be a GPU, without Torch, whose import takes longer than a short answer."""
    if sys.platform == "linux":
        return any(Path(file).exists() for file in DRIVER_FILES)
    if sys.platform == "win32":
        return Path(os.environ["SYSTEMROOT"], "System32", "nvcuda.dll").exists()
    return sys.platform == "darwin"


def with_device_for(source: Source, options: Options) -> Options:
    """Turn `device=auto` into the CPU for a model that is not known to gain from a GPU. This imports no Torch."""
    if options.device != "auto" or not may_have_gpu():
        return options
    try:
        return replace(options, device="cpu") if _is_better_on_cpu(source, options) else options
    except ModelError:  # the first request meets the same fault, and reports it
        return options


def _is_better_on_cpu(source: Source, options: Options) -> bool:
    """Keep text on the CPU's kernels on a Mac, and elsewhere if its weights are packed and fit in memory.

    A GPU unpacks every packed weight anew for each token, which the CPU's kernels never do.
    """
    if not source.is_text_model() or source.config("config.json").get("model_type", str, "") in PIPELINES:
        return False  # a text model that draws too spends most of its work on that
    if sys.platform == "darwin":
        return True
    if options.is_16_bit:  # which those kernels do not work in
        return False
    specs = source.stated_specs()
    if options.quant != "none":
        plans = [text_architecture(source.config("config.json")).plan(Sizes(tokens=1, positions=1))]
        already_packed = {name: spec for name, spec in specs.items() if spec.is_packed}
        specs = manifest(plans) | packed_specs(plans, options.quant) | already_packed
    nbytes = sum(spec.nbytes for spec in specs.values())
    return any(spec.is_packed for spec in specs.values()) and nbytes + Device.reserve_bytes <= system.available_bytes()


def find_device(wanted: str, threads: int | None = None, note: Note = ignore_note) -> Device:
    """Open the device that is `wanted`: auto, cpu, mps, cuda or cuda:N.

    With no count of `threads`, there is one for each usable core. A GPU is given only once it has passed the
    self-check. `auto` falls back to the CPU, and says why.
    """
    if wanted == "cpu" or (wanted == "auto" and not may_have_gpu()):
        return Device(threads)
    name = _gpu_that_torch_finds() if wanted == "auto" else wanted
    if name is None:
        return Device(threads)
    try:
        return _checked_gpu(name, threads)
    except GpuFault as fault:
        if wanted != "auto":
            raise RunError(f"{fault} Use `device=cpu`.") from fault
        note(f"{fault} Running on the CPU.")
        return Device(threads)


def _gpu_that_torch_finds() -> str | None:
    import torch

    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else None


def _checked_gpu(name: str, threads: int | None) -> Device:
    from jiuzhang_cli.backends.gpu.self_check import fault_of

    try:
        gpu = open_gpu(name, threads)
        fault = fault_of(gpu)
    except (RuntimeError, TypeError) as error:  # MPS raises TypeError for a type that it lacks
        first_line = str(error).strip().partition("\n")[0]
        raise GpuFault(f"The GPU {name} cannot be used: {first_line.rstrip('.')}.") from error
    if fault:
        raise GpuFault(f"The GPU {gpu.description} failed its self-check: {fault}.")
    return gpu


def open_gpu(name: str, threads: int | None) -> "Gpu":
    """Open the GPU of that name, with no self-check. One that is absent is a usage error."""
    import torch

    from jiuzhang_cli.backends.gpu.devices import Cuda, Mps

    kind, _, number = name.partition(":")
    if kind == "mps" and torch.backends.mps.is_available():
        return Mps(threads)
    if kind == "cuda" and torch.cuda.is_available():
        index = int(number or 0)
        last = torch.cuda.device_count() - 1
        if index > last:
            raise UsageError(f"`device={name}` is not here: the last GPU is cuda:{last}.")
        return Cuda(index, threads)
    is_built = torch.backends.cuda.is_built() if kind == "cuda" else torch.backends.mps.is_built()
    cause = "Torch finds no such device" if is_built else "this Torch was built without it"
    raise UsageError(f"`device={name}` is not available: {cause}. Use `device=cpu`.")
