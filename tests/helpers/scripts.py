"""Running a few lines of Python in a process of their own."""

import subprocess
import sys


def run_python(script, *arguments):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=90)
