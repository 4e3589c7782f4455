"""An aarch64 Python with this project's dependencies, which QEMU runs on a Debian host of another kind.

All of it lies in one folder. The system needs only the package qemu-user-static: no binfmt_misc, and no second
architecture in dpkg.
"""

import compileall
import os
import re
import shlex
import subprocess
import sys
import tomllib
from importlib.metadata import distributions
from pathlib import Path
from typing import NamedTuple

from tests.helpers.processes import ROOT

QEMU = "qemu-aarch64-static"
PYTHON = f"python{sys.version_info.major}.{sys.version_info.minor}"
DEBIAN_PACKAGES = [PYTHON, "libstdc++6", "libgomp1"]
# PyPI's later wheels for aarch64 cannot be imported without gigabytes of CUDA libraries.
TORCH = "torch==2.10.0"
TORCH_NEEDS = ["fsspec", "networkx", "sympy", "typing_extensions"]
TESTS_NEED = ["gguf", "hypothesis", "pytest"]
PLATFORMS = ["manylinux2014_aarch64", *(f"manylinux_2_{minor}_aarch64" for minor in range(17, 37))]
# Shell code that hands `python -P -m ...compiler_process ARGUMENTS` to this machine's own Python.
CROSS_COMPILING = f"""case "$3" in *.compiler_process)
    shift 3
    exec {shlex.quote(sys.executable)} -m tests.by_hand.cross_compiler "$@"
esac"""


class Processor(NamedTuple):
    """As Linux describes it in /proc/cpuinfo, from which LLVM learns what to compile for."""

    part: str
    features: str


PROCESSORS = {
    "neoverse-n1": Processor("0xd0c", "fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp asimdrdm lrcpc asimddp"),
    "cortex-a72": Processor("0xd08", "fp asimd aes pmull sha1 sha2 crc32"),
}


def unpack_debian_python(folder):
    """apt keeps its lists and its downloads in the folder, and takes nothing to be installed."""
    state = folder / "apt"
    (state / "lists" / "partial").mkdir(parents=True, exist_ok=True)
    (state / "archives" / "partial").mkdir(parents=True, exist_ok=True)
    (state / "status").touch()
    settings = {
        "APT::Architecture": "arm64",
        "APT::Architectures": "arm64",
        "Dir::State::Lists": state / "lists",
        "Dir::State::status": state / "status",
        "Dir::Cache": state,
    }
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
    subprocess.run([*apt, "update"], check=True)
    subprocess.run([*apt, "install", "--download-only", "--no-install-recommends", *DEBIAN_PACKAGES], check=True)
    for package in (state / "archives").glob("*.deb"):
        subprocess.run(["dpkg", "--extract", package, folder / "root"], check=True)


def install_wheels(folder):
    """At the versions that this Python has, but for Torch."""
    versions = folder / "versions.txt"
    versions.write_text("".join(f"{each.name}=={each.version}\n" for each in distributions()))
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    wanted = [line for line in dependencies if not line.startswith("torch")] + TORCH_NEEDS + TESTS_NEED
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--only-binary=:all:"]
    pip += [f"--platform={platform}" for platform in PLATFORMS]
    pip += ["--target", folder / "root/usr/lib/python3/dist-packages"]
    subprocess.run([*pip, "--constraint", versions, *wanted], check=True)
    subprocess.run([*pip, "--no-deps", TORCH], check=True)


class Emulator:
    """Fetches what the folder lacks. Kernels that were compiled under it stay in the folder, for the next run."""

    def __init__(self, folder: Path, processor: str, page_bytes: int, emulates_compiler: bool):
        root = folder / "root"
        if not (root / "usr/lib/python3/dist-packages/torch").exists():
            unpack_debian_python(folder)
            install_wheels(folder)
            # Bytecode is the same on every processor, and this one makes it many times faster.
            compileall.compile_dir(root / "usr/lib", rx=re.compile("/(tests?|testing/_internal)/"), quiet=2)

        # QEMU looks for each file under `root` first. Before version 8.1 it would show the host's /proc/cpuinfo.
        part, features = PROCESSORS[processor]
        lines = ["processor\t: 0", f"Features\t: {features}", "CPU implementer\t: 0x41", "CPU architecture: 8"]
        lines += ["CPU variant\t: 0x0", f"CPU part\t: {part}", "CPU revision\t: 0"]
        (root / "proc").mkdir(exist_ok=True)
        (root / "proc/cpuinfo").write_text("\n".join(lines) + "\n\n")

        # Python takes this script for its executable, so the processes that it starts come through here too.
        self.python = root / "usr/bin/emulated-python"
        options = ["-L", root, "-cpu", processor, "-p", page_bytes, "-0", self.python]
        command = shlex.join(map(str, [QEMU, *options, root / "usr/bin" / PYTHON]))
        script = ["#!/bin/sh", *([] if emulates_compiler else [CROSS_COMPILING]), f'exec {command} "$@"']
        self.python.write_text("\n".join(script) + "\n")
        self.python.chmod(0o755)
        self.environment = os.environ | {"PYTHONPATH": str(ROOT), "JZ_CACHE": str(folder / "cache")}

    def run(self, *arguments, **options):
        return subprocess.run([self.python, *map(str, arguments)], env=self.environment, cwd=ROOT, **options)
