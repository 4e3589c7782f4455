"""Conversations in OpenAI's form, cleaned for a chat template. Each key is honoured, harmless, or refused."""

from typing import Any

from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.text_input import json_or_file, parse_json

Message = dict[str, Any]

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
# The keys of a message that a template is given, and those that only describe an earlier answer.
MESSAGE_KEYS = ("role", "content", "name", "tool_calls", "tool_call_id", "reasoning_content", "reasoning", "thinking")
HARMLESS_MESSAGE_KEYS = ("id", "annotations", "cache_control", "parsed", "status", "type", "weight")
TEXT_PARTS = ("text", "input_text", "output_text")


def read_messages(messages: Any, origin: str) -> tuple[Message, ...]:
    if not isinstance(messages, list | tuple) or not messages:
        raise UsageError(f'{origin} should hold a list like [{{"role": "user", "content": "Hello"}}].')
    return tuple(_message(message, f"Message {number} of {origin}") for number, message in enumerate(messages, 1))


def read_tools(value: Any) -> tuple[dict[str, Any], ...]:
    tools, origin = json_or_file(value, "tools")
    if not isinstance(tools, list | tuple) or not all(isinstance(tool, dict) for tool in tools):
        raise UsageError(f'{origin} should hold a list like [{{"type": "function", "function": ...}}].')
    return tuple(tools)


def text_of(content: Any, what: str) -> str:
    """Content is text, or a list of text parts."""
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(map(_is_text_part, content)):
        return "\n".join(part["text"] for part in content)
    raise UsageError(f'{what} needs text as its "content".')


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str) and part.get("type", "text") in TEXT_PARTS


def _message(message: Any, what: str) -> Message:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise UsageError(f'{what} needs a "role" and text as its "content".')
    role = ROLES.get(message["role"].strip().lower())
    if role is None:
        raise UsageError(f"{what} has the role {message['role']!r}. The roles are {', '.join(ROLES)}.")
    given = {key: value for key, value in message.items() if value not in (None, [])}
    for key in given:
        if key not in MESSAGE_KEYS and key not in HARMLESS_MESSAGE_KEYS:
            raise UsageError(f"{what} has {key!r}, which is not supported. Remove it.")
    cleaned = {key: value for key, value in given.items() if key in MESSAGE_KEYS}
    for key in cleaned.keys() - {"content", "tool_calls"}:
        if not isinstance(cleaned[key], str):
            raise UsageError(f"{what} needs text as its {key!r}.")
    if "tool_calls" in cleaned:
        if role != "assistant" or not isinstance(cleaned["tool_calls"], list):
            raise UsageError(f'{what} has "tool_calls", which must be a list in an assistant\'s message.')
        cleaned["tool_calls"] = [_tool_call(call, what) for call in cleaned["tool_calls"]]
    if role in ("assistant", "tool"):  # which may have nothing to say
        cleaned.setdefault("content", "")
    return cleaned | {"role": role, "content": text_of(cleaned.get("content"), what)}


def _tool_call(call: Any, what: str) -> dict[str, Any]:
    """OpenAI holds a call's arguments as JSON text. Templates expect the object, and would encode the text again."""
    if not isinstance(call, dict):
        raise UsageError(f"{what} has a tool call that is not an object.")
    if "function" in call:
        return call | {"function": _tool_call(call["function"], what)}
    if isinstance(call.get("arguments"), str):
        return call | {"arguments": parse_json(call["arguments"] or "{}", f"{what} has arguments, and their text")}
    return call
