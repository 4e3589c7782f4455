"""Which modules a command imports."""

import subprocess
import sys

from tests.helpers.processes import PIPES

HEAVY = {"torch", "numba", "transformers", "diffusers", "huggingface_hub", "matplotlib", "rich", "pydantic"}


def modules_after(*arguments, cwd=None):
    script = "import sys; from jiuzhang_cli.cli.main import run; assert run(sys.argv[1:]) == 0; print(*sys.modules)"
    command = [sys.executable, "-c", script, *map(str, arguments)]
    finished = subprocess.run(command, cwd=cwd, text=True, stdin=subprocess.DEVNULL, **PIPES)
    assert finished.returncode == 0, finished.stderr
    return set(finished.stdout.splitlines()[-1].split())
