"""Noticing what a chat template leaves out.

Templates drop what they were not written for: a role, a second system message, tools. Looking for a message's own text
in the prompt would not show that, since a template may rightly trim the text or strip its reasoning, and the same
words may occur elsewhere. So a copy of the chat is rendered, in which everything ends with a label of its own.
"""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

LABEL_DIGITS = 9


class Labelled:
    """A copy of a chat in which everything ends with a label. `inputs` holds it, for the template."""

    def __init__(self, messages: Sequence[Mapping[str, Any]], tools: Sequence[Mapping[str, Any]] | None) -> None:
        self._prefix = str(int.from_bytes(os.urandom(8)))  # digits, which no change of case or escaping touches
        self._descriptions: dict[str, str] = {}  # by label
        self.inputs: dict[str, Any] = {}
        if tools is not None:
            self.inputs["tools"] = [
                self._function(tool, "`tools`, which therefore cannot take effect") for tool in tools
            ]
        self.inputs["messages"] = [self._message(message, number) for number, message in enumerate(messages, 1)]

    def first_missing_from(self, rendered: str) -> str | None:
        """Describe the first thing whose label is not in the rendered text."""
        found = set(re.findall(rf"{self._prefix}\d{{{LABEL_DIGITS}}}", rendered))
        return next((description for label, description in self._descriptions.items() if label not in found), None)

    def _message(self, message: Mapping[str, Any], number: int) -> dict[str, Any]:
        name = f"message {number} (role {message['role']})"
        labelled = dict(message)
        if isinstance(content := message.get("content", ""), list):  # pictures, and then text
            label = self._new_label(f"the content of {name}")
            labelled["content"] = [*content[:-1], content[-1] | {"text": content[-1]["text"] + label}]
        elif content.strip() and not message.get("tool_calls"):  # many templates have no place for a remark there
            labelled["content"] += self._new_label(f"the content of {name}")
        if message.get("tool_calls"):
            calls = message["tool_calls"]
            labelled["tool_calls"] = [self._function(call, f"a tool call of {name}") for call in calls]
        return labelled

    def _function(self, entry: Any, description: str) -> Any:
        """Label a tool or a call of one. Its name is at the top, under `function`, or in both places."""
        if not isinstance(entry, Mapping):
            return entry
        label = self._new_label(description)
        labelled = {**entry, "name": f"{entry['name']}{label}"} if "name" in entry else dict(entry)
        if isinstance(function := entry.get("function"), Mapping):
            labelled["function"] = {**function, "name": f"{function.get('name', '')}{label}"}
        else:
            labelled.setdefault("name", label)
        return labelled

    def _new_label(self, description: str) -> str:
        label = f"{self._prefix}{len(self._descriptions):0{LABEL_DIGITS}}"
        self._descriptions[label] = description
        return label
