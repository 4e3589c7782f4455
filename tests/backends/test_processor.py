"""Which instructions the kernels are compiled for, on processors that are not here."""

import ctypes
import sys
from types import SimpleNamespace

import pytest
from llvmlite import binding

from jiuzhang_cli.backends.cpu.processor import target_processor

LINUX = ("linux", "aarch64-unknown-linux-gnu", {"neon": True})
MAC = ("darwin", "arm64-apple-darwin24.0.0", {})
# The capabilities that Linux reports under QEMU.
NEOVERSE_N1 = 0x119FFB
CORTEX_A72 = 0x8FB


@pytest.fixture
def found_on(monkeypatch):
    def find(platform, triple, features, name, capabilities=0):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "platform", platform)
            patch.setattr(binding, "get_process_triple", lambda: triple)
            patch.setattr(binding, "get_host_cpu_name", lambda: name)
            patch.setattr(binding, "get_host_cpu_features", lambda: binding.FeatureMap(features))
            patch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(getauxval=lambda _: capabilities))
            return target_processor.__wrapped__()

    monkeypatch.delenv("NUMBA_CPU_NAME", raising=False)
    monkeypatch.delenv("NUMBA_CPU_FEATURES", raising=False)
    return find


def test_arm_has_the_dot_product_that_llvm_does_not_report(found_on):
    assert found_on(*MAC, "apple-m1") == ("apple-m1", "+dotprod")
    assert found_on(*LINUX, "neoverse-n1", NEOVERSE_N1) == ("neoverse-n1", "+dotprod,+neon")
    assert found_on(*LINUX, "cortex-a72", CORTEX_A72) == ("cortex-a72", "-dotprod,+neon")


def test_a_processor_that_llvm_cannot_name_keeps_its_features(found_on, monkeypatch):
    assert found_on(*LINUX, "generic", NEOVERSE_N1) == ("generic", "+dotprod,+neon")
    assert found_on("linux", "x86_64-unknown-linux-gnu", {"avx2": True}, "generic") == ("generic", "+avx2")
    monkeypatch.setenv("NUMBA_CPU_NAME", "generic")
    assert found_on(*LINUX, "neoverse-n1", NEOVERSE_N1) == ("generic", "")
