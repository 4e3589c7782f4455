"""Benchmark results and the conditions that they were taken in."""

import platform
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np
import psutil

from jiuzhang_cli import __version__

FORMAT = 1
OURS = "jz"


@dataclass(frozen=True)
class Result:
    """Every unit is one in which less is better. A peer's `ratio` is its typical figure over ours."""

    name: str
    engine: str
    unit: str
    p50: float
    p95: float
    p99: float
    samples: int
    typical: float  # the median over runs of each run's mean
    ratio: float | None


def summarise(name: str, engine: str, unit: str, runs: Sequence[Sequence[float]], ours: Result | None) -> Result:
    samples = [sample for run in runs for sample in run]
    p50, p95, p99 = np.percentile(samples, [50, 95, 99]).tolist()
    typical = median(map(fmean, runs))
    return Result(name, engine, unit, p50, p95, p99, len(samples), typical, typical / ours.typical if ours else None)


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
