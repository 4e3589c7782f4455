"""Calling functions in a process of their own, so that a reference library never shares one with jz."""

import os
import pickle
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pkgutil import resolve_name
from typing import Any

from jiuzhang_cli.children import PYTHON, child_environment
from jiuzhang_cli.errors import JzError, RunError

COMMAND = (*PYTHON, "-m", f"{__package__}.process")
# jz has fetched the files. A library that cannot reach the hub cannot fetch code from it either.
ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}


class Process:
    """`stack` ends it."""

    def __init__(self, library: str, stack: ExitStack) -> None:
        self.library = library
        self.stderr = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        pipe = subprocess.PIPE
        environment = child_environment() | ENVIRONMENT
        child = subprocess.Popen(COMMAND, stdin=pipe, stdout=pipe, stderr=self.stderr, env=environment)
        self.child = stack.enter_context(child)
        stack.callback(child.kill)

    def call(self, function: str, *arguments: Any) -> None:
        """`function` is a module of this package, a colon, and a name in it."""
        assert self.child.stdin and self.child.stdout
        with suppress(BrokenPipeError):  # then the reply is missing too
            self.child.stdin.write(pickle.dumps((function, arguments)))
            self.child.stdin.flush()
        try:
            error = pickle.load(self.child.stdout)
        except EOFError:
            raise self._failure() from None
        if error:
            raise error

    def _failure(self) -> RunError:
        if self.child.wait() < 0:
            return RunError(f"{self.library} was killed. It needs memory for the whole model in float32.")
        self.stderr.seek(0)
        return RunError(f"{self.library} failed: {self.stderr.read().decode(errors='replace').strip()[-300:]}")


def outcome(function: str, arguments: tuple[Any, ...]) -> JzError | None:
    """Runs the function, and gives what went wrong."""
    try:
        resolve_name(f"{__package__}.{function}")(*arguments)
    except JzError as error:
        return error
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        return RunError(f"The reference failed with {type(error).__name__}: {first_line[:300]}")
    return None


def serve() -> None:
    # The libraries print as they please, so the replies take stdout for themselves.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    with suppress(EOFError):
        while True:
            pickle.dump(outcome(*pickle.load(sys.stdin.buffer)), replies)
            replies.flush()


if __name__ == "__main__":
    serve()
