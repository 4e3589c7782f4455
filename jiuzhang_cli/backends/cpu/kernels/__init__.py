"""The compiled kernels: Python, turned into machine code for this CPU by Numba, once, and kept on disk."""

import os
from collections.abc import Callable
from hashlib import sha256
from pathlib import Path
from typing import Any

import numba
from filelock import FileLock
from platformdirs import user_cache_path

from jiuzhang_cli.backends.cpu.kernels.walker import walk
from jiuzhang_cli.errors import RunError
from jiuzhang_cli.machines import packing


def cache_folder() -> Path:
    """Numba would notice a change only in the walker's own file, so the folder is named after all the sources."""
    sources = [*sorted(Path(__file__).parent.parent.rglob("*.py")), Path(packing.__file__)]
    digest = sha256(b"".join(source.read_bytes() for source in sources) + os.fsencode(numba.__version__ + __file__))
    return Path(os.environ.get("JZ_CACHE") or user_cache_path("jiuzhang")) / "kernels" / digest.hexdigest()[:16]


def compiled_walker(note: Callable[[str], None]) -> Any:
    folder, usual = cache_folder(), numba.config.CACHE_DIR
    if not any(folder.rglob("*.nbc")):
        note("Compiling the CPU kernels. This takes 10 to 20 seconds, once.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        numba.config.CACHE_DIR = str(folder)
        with FileLock(folder / "lock"):
            return numba.cfunc("void(int64)", cache=True, error_model="numpy")(walk)
    except OSError as error:
        raise RunError(
            f"Cannot keep kernels in {folder}: {error.strerror}. Set JZ_CACHE to a writable folder."
        ) from error
    finally:
        numba.config.CACHE_DIR = usual
