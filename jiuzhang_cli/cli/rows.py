"""One line of a batch, read into options by the command's own definitions of them."""

import json
import re
from collections.abc import Collection
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from typer import Context, TyperException

from jiuzhang_cli.cli.prompts import checked_text
from jiuzhang_cli.errors import UsageError

# Options whose file a row may hold inline.
INLINE = ("messages", "schema")


def row_format(path: Path) -> str | None:
    """By the file's name. None for a pipe, which may hold either."""
    *inner, last = [suffix.lower() for suffix in path.suffixes] or [""]
    if last in (".json", ".csv", ".tsv") or (last == ".txt" and inner[-1:] == [".jsonl"]):
        raise UsageError(
            f"A batch is a prompt per line, or JSON Lines. If {path} is either, say which with --batch-format."
        )
    return "jsonl" if last in (".jsonl", ".ndjson") else "text" if path.is_file() else None


def row_object(text: str, format: str | None) -> dict[str, Any]:
    checked_text(text, "It")
    if format is None and re.match(r'\s*\{\s*"', text):
        raise UsageError("It could be a prompt or a JSON row. Say which with --batch-format text or jsonl.")
    if format != "jsonl":
        return {"prompt": text}
    try:
        values = json.loads(text)
        json.dumps(isinstance(values, dict) and values.get("id"), allow_nan=False)  # it is copied to the result
    except (ValueError, RecursionError) as error:
        raise UsageError(f"It is not valid JSON: {getattr(error, 'msg', error)}.") from error
    if not isinstance(values, dict):
        raise UsageError('It should be a JSON object, such as {"prompt": "Hello"}.')
    checked_text(json.dumps(values, ensure_ascii=False), "It")
    return {key.lstrip("-").replace("-", "_"): value for key, value in values.items() if value is not None}


def row_options(context: Context, values: dict[str, Any], allowed: Collection[str]) -> dict[str, Any]:
    """In the form that the command line gives them, after the same checks."""
    parameters, options = {parameter.name: parameter for parameter in context.command.params}, {}
    for key, value in values.items():
        name = "max_tokens" if key == "n" and "max_tokens" in allowed else key
        if name not in allowed:
            hint = "".join(f" Did you mean {near}?" for near in get_close_matches(name, allowed, 1))
            raise UsageError(f"{key!r} is not an option that a row can have.{hint}")
        try:
            is_inline = name in INLINE and not isinstance(value, str)
            typed = None if is_inline else _as_typed(name, value, parameters[name])
            options[name] = value if is_inline else parameters[name].process_value(context, typed)
        except TyperException as error:
            raise UsageError(f"Invalid value for {key}: {error.message}") from error
    return options


def _as_typed(name: str, value: Any, parameter: Any) -> str | list[str]:
    if name == "ids" and isinstance(value, list):
        return json.dumps(value)
    if name == "template_arg" and isinstance(value, dict):
        return [f"{key}={json.dumps(item)}" for key, item in value.items()]
    if name in INLINE and value == "-":  # a row never reads stdin
        return str(Path(value).absolute())
    words = []
    for item in value if parameter.multiple and isinstance(value, list) else [value]:
        if isinstance(item, list | dict) or (isinstance(item, bool) and not getattr(parameter, "is_flag", False)):
            raise UsageError(f"{name} cannot be {json.dumps(item)[:40]}.")
        words.append(str(int(item) if isinstance(item, float) and item.is_integer() else item))
    return words if parameter.multiple else words[0]
