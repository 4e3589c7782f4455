"""The processor that routines are compiled for."""

import ctypes
import os
import sys
from functools import cache
from typing import NamedTuple

# Linux tells each process what an ARM processor can do, in the bits of this entry of its auxiliary vector.
AT_HWCAP = 16
HWCAP_DOT_PRODUCT = 1 << 20


class Processor(NamedTuple):
    """A processor's name and features in LLVM's words, such as `znver3` and `+avx2,-avx512f`."""

    name: str
    features: str


@cache
def target_processor() -> Processor:
    """Describe this machine's processor, unless Numba's own variables name another."""
    from llvmlite import binding

    chosen = os.environ.get("NUMBA_CPU_NAME")
    features = "" if chosen == "generic" else _host_features()
    return Processor(chosen or binding.get_host_cpu_name(), os.environ.get("NUMBA_CPU_FEATURES", features))


@cache
def has_spare_adders() -> bool:
    """Say whether floats are added by other units than those that multiply them, as on AMD's Zen.

    That is a matter of the processor itself, whichever instructions it is held to.
    """
    from llvmlite import binding

    return bool(binding.get_host_cpu_name().startswith("znver")) and "+avx2" in target_processor().features.split(",")


def _host_features() -> str:
    """List this machine's features. LLVM finds none on an ARM Mac, and on ARM Linux overlooks the dot product."""
    from llvmlite import binding

    features = binding.get_host_cpu_features()
    if binding.get_process_triple().startswith(("arm64", "aarch64")):
        features["dotprod"] = _has_arm_dot_product()
    return str(features.flatten())


def _has_arm_dot_product() -> bool:
    if sys.platform == "linux":
        return bool(ctypes.CDLL(None).getauxval(ctypes.c_ulong(AT_HWCAP)) & HWCAP_DOT_PRODUCT)
    return sys.platform == "darwin"  # every ARM Mac has it
