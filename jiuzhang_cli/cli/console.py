"""Results go to stdout and everything else to stderr. Users' and models' text is never read as markup."""

import json
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TextIO

from jiuzhang_cli.errors import RunError

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# What a terminal obeys, what some readers take for a line's end, and the bytes of a file name that is not UTF-8.
UNSAFE_IN_JSON = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")


class ReaderGone(Exception):
    """Stands in for BrokenPipeError, which Typer would turn into exit 1."""


def _harmless(text: str, stream: TextIO) -> str:
    return CONTROL_CHARACTERS.sub("", text) if stream.isatty() else text


def write(result: str | bytes) -> None:
    data = result if isinstance(result, bytes) else _harmless(result, sys.stdout).encode(errors="surrogateescape")
    try:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
    except BrokenPipeError as error:
        raise ReaderGone from error
    except OSError as error:
        raise RunError(f"Cannot write to stdout: {error.strerror}.") from error


def write_coloured(pieces: Sequence[tuple[str, str]]) -> None:
    """Each piece is our own text and its colour, which shows only on a terminal."""
    if not sys.stdout.isatty():
        write("".join(text for text, _ in pieces))
        return
    from rich.console import Console as Terminal
    from rich.text import Text

    Terminal().print(Text.assemble(*pieces), end="", soft_wrap=True)


def as_json(result: dict[str, Any]) -> str:
    return UNSAFE_IN_JSON.sub(lambda match: f"\\u{ord(match[0]):04x}", json.dumps(result, ensure_ascii=False)) + "\n"


def tell(message: str) -> None:
    print(_harmless(message, sys.stderr), file=sys.stderr, flush=True)


@dataclass(frozen=True)
class Console:
    quiet: bool

    def __post_init__(self) -> None:
        if not self.shows_progress:
            os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

    @property
    def shows_progress(self) -> bool:
        return not self.quiet and sys.stderr.isatty()

    def note(self, message: str) -> None:
        if not self.quiet:
            tell(message)

    @contextmanager
    def progress(self, label: str, total: int, wanted: bool = True) -> Iterator[Callable[..., None]]:
        """Gives a call that advances a bar with the time left, and writes any result that it is given."""
        if not (wanted and self.shows_progress):
            yield lambda result="": write(result)
            return
        from rich.console import Console as Terminal
        from rich.progress import MofNCompleteColumn, Progress

        with Progress(
            *Progress.get_default_columns(),
            MofNCompleteColumn(),
            console=Terminal(stderr=True),
            transient=True,
            redirect_stdout=False,
            refresh_per_second=4,
        ) as bar:
            task = bar.add_task(label, total=total)

            def advance(result: str = "") -> None:
                bar.advance(task)
                if result:
                    bar.stop()
                    write(result)
                    bar.start()

            yield advance
