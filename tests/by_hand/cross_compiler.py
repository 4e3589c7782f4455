"""The kernels' compiler process, run on this machine for an emulated ARM one. Emulated, it takes ten times as long."""

import platform
import sys

from llvmlite import binding

from jiuzhang_cli.backends.cpu import compiler_process

if __name__ == "__main__":
    platform.machine = lambda: "aarch64"
    binding.get_process_triple = lambda: "aarch64-unknown-linux-gnu"
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()

    from jiuzhang_cli.backends.cpu.compiled import instruction_sets

    # ARM's code cannot be tried here, so every set passes. `check_arm` has the emulated processor try its own.
    instruction_sets.trial_results = lambda _: 0
    compiler_process.main(*sys.argv[1:])
