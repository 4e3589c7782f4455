"""Ending the process without taking its objects apart, which would be a tenth of a short command's time."""

import atexit
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

# None unless the process is about to end, as it is not when a test runs a command.
_kept: list[object] | None = None


def keep_until_exit(holder: object) -> None:
    """Hold something large, which would otherwise be freed piece by piece as its command returns."""
    if _kept is not None:
        _kept.append(holder)


def _replace_closed_streams() -> None:
    """Stand in for a missing stdin, stdout or stderr, with one that is empty, unwritable or silent."""
    sys.stdin = sys.stdin or os.fdopen(os.open(os.devnull, os.O_RDONLY))
    sys.stdout = sys.stdout or os.fdopen(os.open(os.devnull, os.O_RDONLY), "w")
    sys.stderr = sys.stderr or os.fdopen(os.open(os.devnull, os.O_WRONLY), "w")


def run_and_leave(command: Callable[[], int]) -> NoReturn:
    """Run the command, and end the process without freeing its objects.

    Threads are still joined and exit handlers still run, since the one that ends the process is registered first.
    """
    global _kept
    _kept = []
    code = None
    _replace_closed_streams()

    @atexit.register
    def leave() -> None:
        if code is not None:
            for stream in (sys.stdout, sys.stderr):
                with suppress(OSError, ValueError):  # a failed write has been reported already
                    stream.flush()
            os._exit(code)

    code = command()
    sys.exit(code)
