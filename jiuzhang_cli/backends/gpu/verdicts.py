"""Whether a GPU can be trusted. The self-check's verdict is kept for each device, driver and version."""

import json
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

import torch

from jiuzhang_cli import __version__
from jiuzhang_cli.backends.gpu import self_check
from jiuzhang_cli.backends.gpu.devices import Gpu
from jiuzhang_cli.engine.plan import Spec
from jiuzhang_cli.errors import RunError
from jiuzhang_cli.files import write_whole
from jiuzhang_cli.system import cache_folder


def fault_of(gpu: Gpu) -> str | None:
    """Say what the GPU gets wrong, or return None. Torch's own errors may not last, so they are raised."""
    gpu.allocate(Spec((1,)))  # a virtual machine may report a GPU on which it cannot allocate
    subject = {"device": gpu.description, "driver": gpu.driver(), "torch": torch.__version__, "jz": __version__}
    file = cache_folder() / "devices" / f"{sha256(json.dumps(subject).encode()).hexdigest()[:16]}.json"
    verdict = _read(file)
    if verdict is None:
        verdict = subject | {"fault": self_check.disagreement(gpu)}
        gpu.release()
        with suppress(OSError, RunError):  # with a read-only cache, every run checks for itself
            file.parent.mkdir(parents=True, exist_ok=True)
            write_whole(file, json.dumps(verdict).encode())
    fault = verdict["fault"]
    return None if fault is None else f"{fault} (delete {file} to check again)"


def _read(file: Path) -> dict[str, str | None] | None:
    """Read a kept verdict, or return None if its file is missing or damaged."""
    try:
        return {"fault": json.loads(file.read_bytes())["fault"]}
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return None
