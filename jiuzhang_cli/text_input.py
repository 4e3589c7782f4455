"""Reading text and JSON as people type and save them."""

import io
import json
import os
import re
import sys
from pathlib import Path
from typing import Any, BinaryIO

from jiuzhang_cli.errors import UsageError

# Far past any context, so that a wrong file is refused before it is tokenised.
MOST_CHARACTERS = 4_000_000
# Deeper JSON would overflow the stack of whatever walks it next.
DEEPEST_JSON = 100
BYTE_ORDER_MARK = "\ufeff"
STDIN = Path("-")
NO_STDIN = "There is nothing to read on stdin. Pipe the text in, or give it as an argument."


def checked_text(text: str, what: str) -> str:
    """Refuse text that is too long or was not UTF-8. Bad bytes arrive as lone surrogates, and UTF-16 with NULs."""
    if re.search("[\0\ud800-\udfff]", text):
        raise UsageError(
            f"{what} is not UTF-8 text, but perhaps Windows-1252, GBK or UTF-16. Save or type it as UTF-8."
        )
    if len(text) > MOST_CHARACTERS:
        raise UsageError(f"{what} is longer than {MOST_CHARACTERS:,} characters.")
    return text


def piped_stdin(if_absent: str) -> BinaryIO:
    """Give stdin's bytes. On a terminal, where reading would be a silent wait, raise with `if_absent`."""
    if sys.stdin is not None and sys.stdin.closed:
        raise UsageError("Only one input can come from stdin. Put the other in a file.")
    if sys.stdin is None or sys.stdin.isatty():
        raise UsageError(if_absent)
    return sys.stdin.buffer


def read_text(path: Path, if_no_stdin: str = NO_STDIN) -> str:
    """Read a UTF-8 file, or stdin for `-`. A byte-order mark and Windows line ends change nothing."""
    try:
        source = piped_stdin(if_no_stdin) if path == STDIN else path.open("rb")
        with io.TextIOWrapper(source, "utf-8-sig", "surrogateescape") as file:
            text = file.read(MOST_CHARACTERS + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    return checked_text(text, "Standard input" if path == STDIN else str(path))


def parse_json(text: str, what: str) -> Any:
    try:
        value = json.loads(text)
    except RecursionError as error:
        raise _too_deep(what) from error
    except ValueError as error:
        raise UsageError(f"{what} is not valid JSON: {error}.") from error
    return checked_json(value, what)


def read_json(path: Path) -> Any:
    return parse_json(read_text(path), str(path))


def checked_json(value: Any, what: str) -> Any:
    """Refuse a value that is not plain JSON data, is nested too deeply, or holds broken text."""
    level = [value]
    for _ in range(DEEPEST_JSON):
        level = [child for parent in level for child in _children(parent)]
        if not level:
            break
    else:
        raise _too_deep(what)
    try:
        checked_text(json.dumps(value, ensure_ascii=False), what)
    except TypeError as error:
        raise UsageError(f"{what} must be plain JSON data: {error}.") from error
    return value


def _children(value: Any) -> Any:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list | tuple) else ()


def _too_deep(what: str) -> UsageError:
    return UsageError(f"{what} is JSON nested more than {DEEPEST_JSON} deep.")


def is_inline_json(value: Any) -> bool:
    """Tell whether an option's value is an object typed in place, and not the name of a file."""
    return isinstance(value, str) and value.lstrip().startswith("{") and not os.path.exists(value)  # noqa: PTH110


def json_or_file(value: Any, keyword: str) -> tuple[Any, str]:
    """Read an option that takes JSON itself or the name of a file of it. Give the JSON, and what to call it."""
    if isinstance(value, str | Path):
        return read_json(Path(value)), str(value)
    return checked_json(value, f"`{keyword}`"), f"`{keyword}`"
