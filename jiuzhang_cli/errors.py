"""Failures that a user can mend. Each carries its exit code, and its message is all that is shown.

A message names an option by its keyword in backticks, as in `top_k` or `size=512x512`. The Python API leaves that as
it is, and other clients spell it their own way.
"""

import re
from collections.abc import Callable

NAMED_OPTION = re.compile(r"`(?P<name>[a-z_]+)(?:=(?P<value>[^`\s]+))?`")
THREAD_ADVICE = "Lower `threads`, or raise the limit on address space or processes (ulimit -v, ulimit -u)."

# Takes a remark that is not a failure, such as the size of a download.
Note = Callable[[str], None]


def ignore_note(message: str) -> None:
    """Drop a note, as the library prints nothing by itself."""


class JzError(Exception):
    exit_code = 4

    @property
    def field(self) -> str | None:
        """Give the keyword of the first option that the message names."""
        match = NAMED_OPTION.search(str(self))
        return match["name"] if match else None


class UsageError(JzError):
    """A bad option or input."""

    exit_code = 2


class PastContext(UsageError):
    """The prompt is longer than the model's context."""


class ModelError(JzError):
    """The model is missing, damaged, unsupported or of the wrong kind."""

    exit_code = 3


class RunError(JzError):
    """The run itself failed: memory, a non-finite value or a write."""

    exit_code = 4


def not_finite(stage: str) -> RunError:
    return RunError(
        f"The {stage} stage produced NaN or infinity. Damaged weights, a 16-bit `dtype` or too large an `edit` can do "
        "that. Run the same command under `jz trace --stats` to find the first such step."
    )


class CutShort(RunError):
    """An answer that must be whole ran out of room."""


class Shortfall(RunError):
    """No way of running the request fits the memory there is."""


class ReaderGone(Exception):
    """The reader of an output has closed its pipe. Typer would turn a BrokenPipeError into exit 1."""
