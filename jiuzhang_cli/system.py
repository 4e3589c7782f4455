"""This machine and this process."""

import platform
import re
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil

from jiuzhang_cli import __version__


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def peak_resident_bytes() -> int:
    """Where the system keeps no high-water mark for this process alone, its present size stands in."""
    status = Path("/proc/self/status")
    return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024 if status.exists() else resident_bytes()


def processor() -> str:
    details = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.+)", details.read_text()) if details.exists() else None
    return match[1] if match else platform.processor() or platform.machine()


def machine_conditions(packages: Sequence[str]) -> dict[str, Any]:
    versions = {"jz": __version__, "python": platform.python_version()}
    versions |= {package: version(package) for package in ("torch", "numba", *packages)}
    return {"processor": processor(), "system": f"{platform.system()} {platform.machine()}", "versions": versions}
