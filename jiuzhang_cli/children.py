"""Starting another Python that runs this very package."""

import os
import site
import sys
from pathlib import Path

# Without -P a child imports from the current folder, which may be a checkpoint's.
PYTHON = (sys.executable, "-P")


def child_environment() -> dict[str, str]:
    """Copy this process's environment, pointing the child at the package if that is not installed."""
    environment = dict(os.environ)
    folder = str(Path(__file__).parents[1])
    if folder not in (*site.getsitepackages(), site.getusersitepackages()):
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, environment.get("PYTHONPATH")]))
    return environment
