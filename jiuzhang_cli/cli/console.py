"""Results go to stdout and everything else to stderr. Users' and models' text is never read as markup."""

import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TextIO

from jiuzhang_cli.cli.flags import spelled
from jiuzhang_cli.errors import ReaderGone, RunError
from jiuzhang_cli.files import json_line

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _harmless(text: str, stream: TextIO) -> str:
    """Drop control characters on the way to a terminal, which would obey them."""
    return CONTROL_CHARACTERS.sub("", text) if stream.isatty() else text


def _folded(text: str, stream: TextIO) -> str:
    """Break long lines between words, where a terminal would break them anywhere. A log keeps them whole."""
    width = os.get_terminal_size(stream.fileno()).columns if stream.isatty() else 0
    if not width:
        return text
    from textwrap import fill

    return "\n".join(fill(line, width, break_long_words=False, break_on_hyphens=False) for line in text.split("\n"))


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
    """Write pieces of our own text, each with its colour, which shows only on a terminal."""
    if not sys.stdout.isatty():
        write("".join(text for text, _ in pieces))
        return
    from rich.console import Console as Terminal
    from rich.text import Text

    Terminal().print(Text.assemble(*pieces), end="", soft_wrap=True)


def as_json(result: dict[str, Any]) -> str:
    return json_line(result) + "\n"


def tell(message: str) -> None:
    """Print a message on stderr, even for a quiet command. If that fails, the run goes on and keeps its exit code."""
    with suppress(OSError):
        print(_folded(_harmless(spelled(message), sys.stderr), sys.stderr), file=sys.stderr, flush=True)


class Console:
    def __init__(self, quiet: bool) -> None:
        self.quiet = quiet
        self.shows_progress = not quiet and sys.stderr.isatty()
        if not self.shows_progress:
            os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

    def note(self, message: str) -> None:
        if not self.quiet:
            tell(message)

    @contextmanager
    def progress(self, label: str, total: int, wanted: bool = True) -> Iterator[Callable[..., None]]:
        """Show a bar with the time left, and give a call that advances it and writes any result that it is given."""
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
