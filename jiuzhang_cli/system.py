"""This machine and this process: cores, memory, versions, and how to start another Python on this package.

On Linux the figures come straight from the kernel's files, because importing psutil would slow every command.
"""

import os
import re
import resource
import site
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from math import ceil
from pathlib import Path
from typing import Any

from jiuzhang_cli import __version__

IS_LINUX = sys.platform == "linux"
CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
OWN_STATUS = Path("/proc/self/status")
MEMORY_INFO = Path("/proc/meminfo")
CPUS = Path("/sys/devices/system/cpu")
# For control groups of version 2 and of version 1: the limit, the use, and the prefix of a subtree's statistics.
MEMORY_FILES = (("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))
# For the same two versions: the files that hold a quota of processor time, and then its period.
QUOTA_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))
# The limits that ulimit -v and ulimit -d set, and the figure that each bounds. Pages count even if they are never used.
PROCESS_LIMITS = {resource.RLIMIT_AS: "VmSize", resource.RLIMIT_DATA: "VmData"}


def usable_cores() -> int:
    """Count the physical cores that this process may use, within any limit. That is the default for threads."""
    return min([_physical_cores(), *core_quotas(), *_requested_threads()])


def _physical_cores() -> int:
    """Count the cores. Two threads on one core share its memory bandwidth and vector units, so they are one."""
    if sys.platform == "linux":
        cpus = os.sched_getaffinity(0)
        try:
            return len({(CPUS / f"cpu{cpu}/topology/thread_siblings_list").read_bytes() for cpu in cpus})
        except OSError:  # a sandbox may hide the topology
            return len(cpus)
    import psutil

    return _performance_cores() or psutil.cpu_count(logical=False) or 1


def _performance_cores() -> int:
    """Count a Mac's cores that are not efficiency cores, which would hold the others back. Elsewhere give 0."""
    if sys.platform != "darwin":
        return 0
    import ctypes

    count = ctypes.c_int(0)
    size = ctypes.c_size_t(ctypes.sizeof(count))
    name = b"hw.perflevel0.physicalcpu"
    ctypes.CDLL(None).sysctlbyname(name, ctypes.byref(count), ctypes.byref(size), None, ctypes.c_size_t(0))
    return count.value


def _requested_threads() -> Iterator[int]:
    """Yield the count that the environment asks of numerical libraries. As in Torch, MKL's wins over OpenMP's."""
    for variable in ("MKL_NUM_THREADS", "OMP_NUM_THREADS"):
        outermost = os.environ.get(variable, "").partition(",")[0].strip()
        if outermost.isdecimal() and int(outermost) > 0:
            yield int(outermost)
            return


def core_quotas() -> Iterator[int]:
    """Yield the cores' worth of time that each container around this process allows."""
    for folder in _control_groups("cpu"):
        for files in QUOTA_FILES:
            with suppress(OSError, ValueError):  # no such file, or the word max
                numbers = " ".join((folder / file).read_text() for file in files)
                quota, period = map(int, numbers.split())
                if quota > 0:
                    yield ceil(quota / period)


def _control_groups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's group and those above it, any of which may set a limit."""
    if not OWN_CGROUPS.exists():
        return
    for line in OWN_CGROUPS.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(group.lstrip("/"))
            for folder in (own, *own.parents):
                yield CGROUPS / controllers / folder


def available_bytes() -> int:
    """Return what the machine, every container and this process's own limits can still give. Cached files make way."""
    available = _kernel_figure(MEMORY_INFO, "MemAvailable")
    if available is None:
        import psutil

        available = psutil.virtual_memory().available
    return max(min([available, *_container_room(), *_process_room()]), 0)


def _process_room() -> Iterator[int]:
    for kind, figure in PROCESS_LIMITS.items():
        limit, _ = resource.getrlimit(kind)
        if limit != resource.RLIM_INFINITY and (used := _kernel_figure(OWN_STATUS, figure)):
            yield limit - used


def _container_room() -> Iterator[int]:
    for folder in _control_groups("memory"):
        for limit_file, use_file, prefix in MEMORY_FILES:
            with suppress(OSError, ValueError):  # no such file, or the word max
                limit = int((folder / limit_file).read_text())
                used = int((folder / use_file).read_text())
                statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                cached = sum(int(statistics.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive"))
                yield limit - used + cached


def resident_bytes() -> int:
    if resident := _kernel_figure(OWN_STATUS, "VmRSS"):
        return resident
    import psutil

    return psutil.Process().memory_info().rss


def peak_resident_bytes() -> int:
    """Return this process's largest size so far. Where the system keeps no such mark, its present size stands in."""
    return _kernel_figure(OWN_STATUS, "VmHWM") or resident_bytes()


def _kernel_figure(file: Path, name: str) -> int | None:
    """Read the bytes on a line such as `VmRSS:  1234 kB`, if there is one. A sandbox such as gVisor leaves some out."""
    if not IS_LINUX:
        return None
    words = file.read_bytes().partition(f"\n{name}:".encode())[2].split(maxsplit=1)
    return int(words[0]) * 1024 if words else None


def cache_folder() -> Path:
    """Give the folder for things that can be made again, such as compiled kernels."""
    if chosen := os.environ.get("JZ_CACHE"):
        return Path(chosen)
    from platformdirs import user_cache_path

    return user_cache_path("jiuzhang")


def processor() -> str:
    details = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.+)", details.read_text()) if details.exists() else None
    if match:
        return match[1]
    import platform

    return platform.processor() or platform.machine()


def machine_conditions(packages: Sequence[str]) -> dict[str, Any]:
    """Describe this machine and the packages' versions, for a measurement to record."""
    import platform
    from importlib.metadata import version

    versions = {"jz": __version__, "python": platform.python_version()}
    versions |= {package: version(package) for package in ("torch", "numba", *packages)}
    return {"processor": processor(), "system": f"{platform.system()} {platform.machine()}", "versions": versions}


# Without -P a child imports from the current folder, which may be a checkpoint's.
PYTHON = (sys.executable, "-P")


def child_environment() -> dict[str, str]:
    """Copy this process's environment, pointing the child at the package if that is not installed."""
    environment = dict(os.environ)
    folder = str(Path(__file__).parents[1])
    if folder not in (*site.getsitepackages(), site.getusersitepackages()):
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, environment.get("PYTHONPATH")]))
    return environment
