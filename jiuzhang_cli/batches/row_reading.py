"""From one line of a batch, and from its command line, to the options that they set."""

import json
import re
from pathlib import Path
from typing import Any

from jiuzhang_cli.declared import suggestion
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.images.request import LONE_PICTURES
from jiuzhang_cli.multimodal.given_pictures import decoded_picture
from jiuzhang_cli.text_input import checked_text, parse_json

# These go from a row to its result as they are.
COPIED_KEYS = ("id", "custom_id", "columns")
# Options that name a file. In a row, `-` is a file of that name, as a row never reads stdin.
JSON_FILES = ("messages", "schema", "tools")
FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".csv": "csv", ".tsv": "tsv"}


def format_by_name(path: Path) -> str | None:
    """Tell a batch's format from its file's name, or give None where the name does not say.

    Such a batch is prompts, and any line that looks like JSON is refused.
    """
    suffixes = [suffix.lower() for suffix in path.suffixes]
    last = path.suffix.lower()
    had_txt_added = last == ".txt" and any(suffix in FORMATS for suffix in suffixes[-2:])  # as Notepad does
    if last == ".json" or had_txt_added:
        raise UsageError(
            f"A batch is a prompt per line, JSON Lines or a table. If {path} is one, say which with `batch_format`."
        )
    return FORMATS.get(last)


def row_object(text: str, format: str | None) -> dict[str, Any]:
    checked_text(text, "It")
    if format is None and re.match(r'\s*\{\s*"', text):
        raise UsageError("It could be a prompt or a JSON row. Say which with --batch-format text or jsonl.")
    if format in (None, "text"):
        return {"prompt": text}
    values = parse_json(text, "It")
    if not isinstance(values, dict):
        raise UsageError('It should be a JSON object, such as {"prompt": "Hello"}.')
    check_copied(values)
    return {key: value for key, value in values.items() if value is not None}


def check_copied(values: dict[str, Any]) -> None:
    """Refuse NaN and infinity in what is copied to the result, which would then not be JSON."""
    try:
        json.dumps([values.get(key) for key in COPIED_KEYS], allow_nan=False)
    except ValueError as error:
        raise UsageError(f"Its id or its data is not valid JSON: {error}.") from error


def as_keyword(key: str) -> str:
    """Spell a JSON row's key as a keyword, since it may be spelled as its flag is."""
    return key.lstrip("-").replace("-", "_")


def row_options(values: dict[str, Any], allowed: list[str]) -> dict[str, Any]:
    """Give a row's options by their keywords, and refuse any that is not `allowed`."""
    options = {}
    for key, value in values.items():
        name = as_keyword(key)
        if name == "n":  # in OpenAI's rows, the number of answers
            if value != 1:
                raise UsageError("n asks for several answers, and a row has one. For a length, write max_tokens.")
            continue
        if name not in allowed:
            raise UsageError(f"{key!r} is not an option that a row can have.{suggestion(name, allowed)}")
        if name in options:
            raise UsageError(f"It sets {name} twice.")
        options[name] = Path(value).absolute() if name in JSON_FILES and value == "-" else value
    return options


def with_pictures_read(inherited: dict[str, Any], budget: int | None) -> dict[str, Any]:
    """Read the command line's pictures once, so that every row gets the same even if a file changes meanwhile."""
    read: dict[str, Any] = {
        name: decoded_picture(inherited[name], budget) for name in LONE_PICTURES if name in inherited
    }
    if "image" in inherited:
        read["image"] = tuple(decoded_picture(picture, budget) for picture in inherited["image"])
    return inherited | read
