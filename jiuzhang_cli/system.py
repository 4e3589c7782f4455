"""This machine and this process."""

import platform
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.metadata import version
from math import ceil
from pathlib import Path
from typing import Any

import psutil

from jiuzhang_cli import __version__

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# The limit, the use, and the prefix of the statistics that count a whole subtree: in version 2, and in version 1.
MEMORY_FILES = (("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))


def control_groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and those above it, any of which may set a limit."""
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(group.lstrip("/"))
            yield from (CGROUPS / controllers / folder for folder in (own, *own.parents))


def available_bytes() -> int:
    """What the machine and every container around this process can still give. Cached files make way."""
    amounts = [psutil.virtual_memory().available]
    for folder in control_groups("memory"):
        for limit, use, prefix in MEMORY_FILES:
            with suppress(OSError, ValueError):  # no such file, or the word max
                statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                cached = sum(int(statistics.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive"))
                amounts.append(int((folder / limit).read_text()) - int((folder / use).read_text()) + cached)
    return int(max(min(amounts), 0))


def core_quotas() -> Iterator[int]:
    for folder in control_groups("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                quota, period = map(int, " ".join((folder / file).read_text() for file in files).split())
                yield from [ceil(quota / period)] if quota > 0 else []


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
