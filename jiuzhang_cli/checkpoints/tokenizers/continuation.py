"""A chat that ends with the assistant's own words, which the model is to continue.

A template closes every turn, and may trim or rewrite its text. So the chat is rendered with a label after those words,
and the prompt is whatever comes before the label. transformers' `continue_final_message` gives the same prompt.
"""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

Message = Mapping[str, Any]
Render = Callable[[Mapping[str, Any]], str]
Part = Literal["nothing", "reasoning", "answer"]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# The marks of reasoning that a message can spell. Other models' are control tokens, which only a template writes.
OPENING = "<think>"
CLOSING = "</think>"
EMPTY_REASONING_AT_END = re.compile(rf"{OPENING}\s*({CLOSING}\s*)?\Z")


def begun_part(messages: Sequence[Message], variables: Mapping[str, Any]) -> Part | None:
    """Find what the assistant has begun in the last message. Give None if a new turn is to follow that message.

    A tool call ends a turn. A caller who sets `add_generation_prompt` gets just what the template writes.
    """
    last = messages[-1] if messages else {}
    if last.get("role") != "assistant" or last.get("tool_calls") or "add_generation_prompt" in variables:
        return None
    if content := last.get("content", "").strip():
        return "reasoning" if content.startswith(OPENING) and CLOSING not in content else "answer"
    return "reasoning" if any(last.get(key, "").strip() for key in REASONING_KEYS) else "nothing"


def open_turn_renderer(render: Render, template_text: str, last: Message, part: Part) -> Render:
    """Wrap a template's `render`, so that its text ends with that of the last message. It is empty if it cannot."""
    content = last.get("content", "").lstrip()
    keys = ["content"] if content else [key for key in REASONING_KEYS if key in last]
    label = str(int.from_bytes(os.urandom(16)))  # digits, which no change of case or escaping touches

    def as_new_turn(context: Mapping[str, Any]) -> str:
        return render({**context, "messages": context["messages"][:-1]})

    def with_own_reasoning(context: Mapping[str, Any]) -> str:
        """Keep the text from the template, which would strip its reasoning or put an empty one before it."""
        own: str = context["messages"][-1]["content"]
        return EMPTY_REASONING_AT_END.sub("", as_new_turn(context)) + own.lstrip()

    def up_to_label(context: Mapping[str, Any]) -> str:
        *earlier, message = context["messages"]
        labelled = {**message, **{key: f"{message[key]}{label} " for key in keys}}
        text = render({**context, "messages": [*earlier, labelled], "add_generation_prompt": False})
        before, _, after = text.rpartition(label)
        template_trims = not after.startswith(" ")
        return before.rstrip() if template_trims else before

    if part == "nothing":
        return as_new_turn
    knows_marks = OPENING in template_text or CLOSING in template_text
    return with_own_reasoning if knows_marks and content.startswith(OPENING) else up_to_label
