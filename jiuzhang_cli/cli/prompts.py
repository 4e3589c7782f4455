"""Reading prompts, messages and token ids as people type and save them."""

import io
import json
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jiuzhang_cli.errors import UsageError

# Far past any context, so that a wrong file is refused before it is tokenised.
MOST_CHARACTERS = 4_000_000


def checked_text(text: str, what: str) -> str:
    if re.search("[\0\ud800-\udfff]", text):
        raise UsageError(
            f"{what} is not UTF-8 text, but perhaps Windows-1252, GBK or UTF-16. Save or type it as UTF-8."
        )
    if len(text) > MOST_CHARACTERS:
        raise UsageError(f"{what} is longer than {MOST_CHARACTERS:,} characters.")
    return text


def read_text(path: Path) -> str:
    """`-` is stdin. A byte-order mark and Windows line ends change nothing."""
    is_stdin = str(path) == "-"
    if is_stdin and (sys.stdin is None or sys.stdin.isatty()):
        raise UsageError("Give a PROMPT, or pipe one in.")
    try:
        with io.TextIOWrapper(
            sys.stdin.buffer if is_stdin else path.open("rb"), "utf-8-sig", "surrogateescape"
        ) as file:
            return checked_text(file.read(MOST_CHARACTERS + 1), "Standard input" if is_stdin else str(path))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error


def read_prompt(argument: str | None) -> str:
    """The line ends that editors and `echo` leave at the end of stdin are not part of the prompt."""
    return read_text(Path("-")).rstrip("\n") if argument in (None, "-") else checked_text(argument or "", "The prompt")


def parse_ids(text: str) -> list[int]:
    parts = [part for part in re.split(r"[,\s]+", text.strip().strip("[]")) if part]
    if not parts or not all(re.fullmatch("[0-9]{1,18}", part) for part in parts):
        raise UsageError("--ids takes token ids separated by commas, such as 1,2,3.")
    return [int(part) for part in parts]


def parse_template_arguments(pairs: Iterable[str]) -> dict[str, Any]:
    """A value is JSON where it can be, so that `false` is false, and otherwise text."""
    variables = {}
    for pair in pairs:
        key, equals, value = checked_text(pair, "--template-arg").partition("=")
        if not equals or not key.isidentifier() or key == "messages":
            raise UsageError(f"--template-arg takes KEY=VALUE, not {pair!r}.")
        try:
            variables[key] = json.loads(value.lower() if value in ("True", "False") else value)
        except ValueError:
            variables[key] = value
    return variables


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}.") from error


def checked_schema(schema: Any, origin: str) -> dict[str, Any]:
    if isinstance(schema, dict):
        return schema
    raise UsageError(f'{origin} should hold a JSON Schema, such as {{"type": "object"}}.')


def checked_messages(data: Any, origin: str) -> list[dict[str, Any]]:
    """OpenAI's form: a list of messages, bare or under `messages`, whose content is text or a list of text parts."""
    messages = data.get("messages") if isinstance(data, dict) else data
    if not isinstance(messages, list) or not messages:
        raise UsageError(f'{origin} should hold a list like [{{"role": "user", "content": "Hello"}}].')
    return [_message(message, f"Message {number} of {origin}") for number, message in enumerate(messages, 1)]


def _message(message: Any, what: str) -> dict[str, Any]:
    match message:
        case {"role": str(), "content": str(text)}:
            pass
        case {"role": str(), "content": list(parts)} if all(
            isinstance(p, dict) and isinstance(p.get("text"), str) for p in parts
        ):
            text = "".join(part["text"] for part in parts)
        case {"role": "assistant", "tool_calls": list()}:
            text = ""
        case _:
            raise UsageError(f'{what} needs a "role" and text as its "content".')
    checked_text(json.dumps(message, ensure_ascii=False), what)
    return {**message, "content": text}
