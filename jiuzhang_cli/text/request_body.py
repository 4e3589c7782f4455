"""A saved request to a chat API, whose keys beside `messages` become the options of our own request."""

from collections.abc import Collection
from typing import Any

from jiuzhang_cli.checkpoints.tokenizers.continuation import begun_part
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.text.messages import read_messages, text_of

# Other APIs' names for our options.
OTHER_NAMES = {
    "max_completion_tokens": "max_tokens",
    "stop_sequences": "stop",
    "response_format": "schema",
    "chat_template_kwargs": "template_arg",
    "top_logprobs": "logprobs",
}
# These say where a request goes, and how its answer is delivered or billed.
HARMLESS = (
    *("model", "stream", "stream_options", "user", "metadata", "store", "service_tier"),
    *("safety_identifier", "prompt_cache_key", "id"),
)
# Features that are not implemented, each with the value at which it is off.
NEUTRAL: dict[str, Any] = {
    "n": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "logit_bias": {},
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "modalities": ["text"],
    "response_format": {"type": "text"},
}


def body_options(body: dict[str, Any], known: Collection[str], origin: str) -> dict[str, Any]:
    """Give the options that the body sets, by our keywords. Refuse a key that would change the answer otherwise."""
    options: dict[str, Any] = {}
    for key, value in (_with_turn_switches(body, origin) if "template_arg" in known else body).items():
        if value is None or key == "messages" or key in HARMLESS or _is_off(key, body):
            continue
        if key == "logprobs" and isinstance(value, bool):  # a switch, whose count is in top_logprobs
            value = (body.get("top_logprobs") or 1) if value else None
        if key == "top_logprobs":
            value = value or None
        name = OTHER_NAMES.get(key, key)
        if name not in known or name == "image":  # a request from elsewhere may not name a file here
            raise UsageError(f"{origin} sets `{key[:40]}`, which is not supported. Remove it.")
        if name in ("schema", "tools") and isinstance(value, str):
            raise UsageError(f"{origin} must hold {key!r} itself, and not the name of a file.")
        if name == "system":
            value = text_of(value, f"The system text of {origin}")
        if value is None:
            continue
        if name in options and options[name] != value:
            raise UsageError(f"{origin} gives `{name}` twice, differently. Remove {key!r}.")
        options[name] = value
    return options


def _is_off(key: str, body: dict[str, Any]) -> bool:
    value = body.get(key)
    if not body.get("tools") and (key, value) in (("tool_choice", "none"), ("parallel_tool_calls", False)):
        return True
    return key in NEUTRAL and value == NEUTRAL[key] and isinstance(value, bool) == isinstance(NEUTRAL[key], bool)


def _with_turn_switches(body: dict[str, Any], origin: str) -> dict[str, Any]:
    """Read vLLM's and llama.cpp's keys that say whether the last message is continued, or a new turn begun."""
    rest = dict(body)
    continues = rest.pop("continue_final_message", None)
    begins = rest.pop("add_generation_prompt", None)
    if not (isinstance(continues, bool | None) and isinstance(begins, bool | None)) or (continues and begins):
        raise UsageError(
            f"{origin} takes `continue_final_message` and `add_generation_prompt` as true or false, "
            "and not both as true."
        )
    if continues:
        if begun_part(read_messages(body.get("messages"), origin), {}) is None:
            raise UsageError(
                f"{origin} sets `continue_final_message`, and its last message is not the assistant's text."
            )
    elif continues is False or begins is not None:
        key = "template_arg" if "template_arg" in rest else "chat_template_kwargs"
        variables = rest.get(key) or {}
        if not isinstance(variables, dict):
            raise UsageError(f"{origin} must hold an object as its `{key}`.")
        rest[key] = {"add_generation_prompt": begins is not False, **variables}
    return rest
