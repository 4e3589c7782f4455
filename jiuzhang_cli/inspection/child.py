"""Calling functions in a process of their own, so that a peer's library never shares memory or threads with jz.

Each request and each reply is one pickle, on the child's stdin and stdout.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import cache
from pkgutil import resolve_name
from typing import Any, BinaryIO, Literal

from jiuzhang_cli.errors import JzError, ModelError, Note, RunError, UsageError, ignore_note
from jiuzhang_cli.system import PYTHON, child_environment

COMMAND = (*PYTHON, "-c", f"from {__name__} import serve; serve()")
LONGEST_CAUSE = 300  # in characters

Reply = Literal["note", "result", "error"]

_kept: Any = None  # in a child, the object that `Child.keep` made


class Child:
    """Another process, which `stack` ends. `label` names it in messages, and `needs` tells of its memory."""

    def __init__(
        self,
        label: str,
        stack: ExitStack,
        note: Note = ignore_note,
        environment: Mapping[str, str] | None = None,
        needs: str = "",
    ) -> None:
        self.label = label
        self.note = note
        self._needs = needs
        self._stderr = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        pipe = subprocess.PIPE
        variables = {**child_environment(), **(environment or {})}
        process = subprocess.Popen(COMMAND, stdin=pipe, stdout=pipe, stderr=self._stderr, env=variables)
        self._process = process
        stack.callback(self._end)

    def call(self, function: str, *arguments: Any) -> Any:
        """Call a function there, and return its result. It is named as `module:function`, within this package."""
        return self._request(_call, function, *arguments)

    def keep(self, kind: str, *arguments: Any) -> None:
        """Make an object there, which stays for `ask`. Its class is named as a function is."""
        self._request(_keep, kind, *arguments)

    def ask(self, name: str) -> Any:
        """Return an attribute of the kept object, or the result of calling it if it is a method."""
        return self._request(_ask, name)

    def finish(self) -> None:
        """Let the process end by itself, and wait until it has."""
        self._process.communicate()

    def _end(self) -> None:
        # Closing the pipe sends again any request that a dead child never took.
        with suppress(BrokenPipeError), self._process:
            self._process.kill()

    def _request(self, action: Callable[..., Any], *arguments: Any) -> Any:
        assert self._process.stdin
        with suppress(BrokenPipeError):  # then the reply is missing too
            self._process.stdin.write(pickle.dumps((self.label, action, arguments)))
            self._process.stdin.flush()
        while True:
            kind, value = self._reply()
            if kind == "result":
                return value
            if kind == "error":
                raise value
            self.note(value)

    def _reply(self) -> tuple[Reply, Any]:
        assert self._process.stdout
        try:
            reply: tuple[Reply, Any] = pickle.load(self._process.stdout)
        except (EOFError, pickle.UnpicklingError):
            exit_code = self._process.wait()
            self._stderr.seek(0)
            raise failure(self.label, exit_code, self._stderr.read(), self._needs) from None
        return reply


def failure(label: str, exit_code: int, stderr: bytes, needs: str = "") -> RunError:
    """Make the error for a process that ended before its work was done."""
    if exit_code == -9:
        return RunError(f"{label} was killed, perhaps for lack of memory. {needs}".strip())
    if exit_code < 0:  # whatever it printed last is not the cause
        return RunError(f"{label} crashed: {signal.strsignal(-exit_code)}.")
    last_line = stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return RunError(f"{label} failed: {last_line[:LONGEST_CAUSE] or f'it ended with status {exit_code}'}")


def serve() -> None:
    """Answer requests, in a child, until its stdin is closed."""
    _replies()
    with suppress(EOFError):
        while True:
            label, action, arguments = pickle.load(sys.stdin.buffer)
            _send(*outcome(label, action, arguments))


def outcome(label: str, action: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Reply, Any]:
    """Run a request, and return its result or its error. A library's error is reworded, as jz may not import it."""
    try:
        return "result", action(*arguments)
    except JzError as error:
        # A subclass may take other arguments than its message, and so come out of a pickle garbled.
        kind = next((kind for kind in (UsageError, ModelError) if isinstance(error, kind)), RunError)
        return "error", kind(str(error))
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        return "error", RunError(f"{label} failed with {type(error).__name__}: {first_line[:LONGEST_CAUSE]}")


def send_note(message: str) -> None:
    """Pass a note from a child to its `Child`. Give this function to any call that takes a `Note`."""
    _send("note", message)


def _send(kind: Reply, value: Any) -> None:
    _replies().write(pickle.dumps((kind, value)))
    _replies().flush()


@cache
def _replies() -> BinaryIO:
    """Take stdout for the replies, and send to stderr whatever the libraries print."""
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    return replies


def _call(function: str, *arguments: Any) -> Any:
    return resolve_name(f"{__package__}.{function}")(*arguments)


def _keep(kind: str, *arguments: Any) -> None:
    global _kept
    _kept = _call(kind, *arguments)


def _ask(name: str) -> Any:
    attribute = getattr(_kept, name)
    return attribute() if callable(attribute) else attribute
