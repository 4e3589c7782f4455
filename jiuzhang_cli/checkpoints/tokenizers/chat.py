"""A model's chat template, which turns messages into a prompt."""

import os
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from posixpath import join
from typing import Any, NoReturn

from jiuzhang_cli.checkpoints.sources.source import Source
from jiuzhang_cli.checkpoints.tokenizers.continuation import REASONING_KEYS, Render, begun_part, open_turn_renderer
from jiuzhang_cli.checkpoints.tokenizers.masking import Masker, split_pieces
from jiuzhang_cli.checkpoints.tokenizers.tokenizer import Tokenizer
from jiuzhang_cli.errors import JzError, ModelError, UsageError
from jiuzhang_cli.families.registry import TOOL_TEMPLATES, resolve
from jiuzhang_cli.models.config import Config
from jiuzhang_cli.text_input import STDIN, parse_json, read_text

TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"
# Many checkpoints do not flag the marks of their turns as special, so those in the template are known by their form.
# Some have a bar at only one end.
TURN_MARK = re.compile(r"<[|｜][^<>]+>|<[^<>]+[|｜]>")
# A chat in which a tool is called, to see how a template writes that.
TRIAL_TOOL: dict[str, Any] = {
    "name": "trial_tool",
    "description": "Tries the template.",
    "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "Any."}}, "required": []},
}
TRIAL_CALL = {"id": "trial1234", "type": "function", "function": {"name": "trial_tool", "arguments": {"key": "value"}}}
TRIAL_MESSAGES = (
    {"role": "user", "content": "Try it."},
    {"role": "assistant", "content": "", "tool_calls": [TRIAL_CALL]},
    {"role": "tool", "tool_call_id": TRIAL_CALL["id"], "content": "Done."},
)


def load_chat_template(source: Source, folder: str = "") -> "ChatTemplate | None":
    """Load a model's chat template, if it has one.

    As in transformers, the template file wins over tokenizer_config.json. Old processors use chat_template.json.
    """
    if source.find(join(folder, "chat_template.jinja")):
        return ChatTemplate(source, source.text(join(folder, "chat_template.jinja")))
    for file in ("tokenizer_config.json", "chat_template.json"):
        texts = _named_templates(source.config(join(folder, file), optional=True))
        if "default" in texts:
            return ChatTemplate(source, texts["default"], texts.get("tool_use"))
    return None


def read_chat_template(path: Path) -> "ChatTemplate":
    """Read a user's own template: Jinja, or a JSON file that has it under `chat_template`."""
    if path == STDIN:
        raise UsageError("`chat_template` must name a file.")
    texts = {"default": read_text(path)}
    if path.suffix.lower() == ".json":
        stored = parse_json(texts["default"], str(path))
        texts = _named_templates(Config(stored if isinstance(stored, dict) else {}, str(path)))
    template = ChatTemplate(path, texts.get("default", ""), texts.get("tool_use"))
    if not template.uses("messages"):
        raise UsageError(f"{path} is no chat template: it does not use the variable messages.")
    return template


def _named_templates(config: Config) -> dict[str, str]:
    """Read `chat_template`, which holds one template, a list of named ones, or an object of them."""
    stored = config.values.get("chat_template")
    if isinstance(stored, list):
        entries = [Config(entry, config.origin) for entry in config.items("chat_template", dict)]
        return {entry.get("name", str): entry.get("template", str) for entry in entries}
    if isinstance(stored, dict):
        return {name: config.section("chat_template").get(name, str) for name in stored}
    return {} if stored is None else {"default": config.get("chat_template", str)}


class ChatTemplate:
    """Lays out a chat by a model's template, or by one from a user's file. Threads may share one."""

    def __init__(self, source: Source | Path, text: str, tool_text: str | None = None) -> None:
        from jiuzhang_cli.checkpoints.tokenizers.sandbox import Template  # Jinja is slow to import

        self._source = source
        self._text = text
        self._tool_text = tool_text
        self.is_users_own = isinstance(source, Path)
        # A file goes by its last part, since a server's clients read these refusals.
        self.name = f"The chat template {source.name}" if self.is_users_own else f"The chat template of {source.name}"
        self._template = Template(text, self.name, UsageError if self.is_users_own else ModelError)

    @property
    def text(self) -> str:
        return self._text

    def uses(self, variable: str) -> bool:
        return variable in self._template.variables

    @cached_property
    def for_tools(self) -> "ChatTemplate":
        """Find the template for requests with tools. A few models have a separate one, or get their family's."""
        if not isinstance(self._source, Path) and self._source.find(TOOL_TEMPLATE_FILE):
            return ChatTemplate(self._source, self._source.text(TOOL_TEMPLATE_FILE))
        text = self._tool_text
        if text is None and not (self.is_users_own or self.uses("tools")):
            text = next((resolve(name) for sign, name in TOOL_TEMPLATES.items() if sign in self._text), None)
        return self if text is None else ChatTemplate(self._source, text)

    @cached_property
    def trial_chat(self) -> str:
        """Render a call of the `TRIAL_TOOL`. The text is empty if the template cannot write one."""
        given = {"tools": [{"type": "function", "function": TRIAL_TOOL}], "messages": list(TRIAL_MESSAGES)}
        try:
            return self._template.render(self._own_context({"bos_token": "", "eos_token": ""}) | given)
        except JzError:
            return ""

    def encode(
        self,
        tokenizer: Tokenizer,
        messages: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any],
        tools: Sequence[Mapping[str, Any]] | None = None,
        most_tokens: int | None = None,
    ) -> list[int]:
        """Give the prompt's ids. If the last message is the assistant's, its turn stays open.

        Only the template writes control tokens, and an input that it leaves out is refused.
        """
        template = self.for_tools if tools else self
        messages = [_as_templates_expect(message) for message in messages]
        return template._encode(tokenizer, messages, variables, tools or None, most_tokens)

    def _encode(
        self,
        tokenizer: Tokenizer,
        messages: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any],
        tools: Sequence[Mapping[str, Any]] | None,
        most_tokens: int | None,
    ) -> list[int]:
        self._refuse_unused(variables, has_tools=tools is not None)
        tokenizer = tokenizer.with_controls(TURN_MARK.findall(self._text))
        own = self._own_context(tokenizer.special_tokens)
        given = {"tools": tools, **variables, "messages": messages}
        render: Render = self._template.render
        if part := begun_part(messages, variables):
            render = open_turn_renderer(render, self._text, messages[-1], part)
        text = render(own | given)
        if part and not text:
            raise UsageError(f"{self.name} leaves out the {part} in the last message, so it cannot be continued.")
        tokenizer.refuse_if_far_past(text, most_tokens)

        labelled = Labelled(messages, tools)
        labelled_text = render(own | given | labelled.inputs)
        if omission := labelled.first_missing_from(labelled_text):
            raise UsageError(f"{self.name} leaves out {omission}.")

        masker = Masker(tokenizer.control_spellings, self._text)
        masked_text = render(own | masker.masked_inputs(given))
        pieces = split_pieces(text, masked_text)
        if pieces is not None:
            return tokenizer.encode_pieces(pieces)

        # The template acted on something that was masked, as one that strips special reasoning tokens does.
        # That is safe if it wrote the control tokens that it writes when the user can supply none.
        ids = tokenizer.encode(text, add_special_tokens=False)
        masked_ids = tokenizer.encode(masked_text, add_special_tokens=False, most_tokens=most_tokens)
        if _control_tokens(tokenizer, ids) != _control_tokens(tokenizer, masked_ids):
            raise UsageError(f"{self.name} would turn text in the messages into control tokens. Take those out.")
        return ids

    def _refuse_unused(self, variables: Mapping[str, Any], has_tools: bool) -> None:
        for name in variables:
            if name == "messages" or (name == "tools" and has_tools):
                raise UsageError(f"`template_arg` {name} cannot take effect: the request has its own {name}.")
            if not self.uses(name) and name != "add_generation_prompt":  # which also closes an open turn
                raise UsageError(f"`template_arg` {name} cannot take effect: the chat template does not use it.")

    def _own_context(self, special_tokens: Mapping[str, str]) -> dict[str, Any]:
        """Make the variables that transformers gives every template."""
        now = datetime.now()  # the same in each rendering

        def refuse(reason: str) -> NoReturn:
            raise UsageError(f"{self.name} refuses these messages: {reason}")

        return {
            **special_tokens,
            "add_generation_prompt": True,
            "documents": None,
            "raise_exception": refuse,
            "strftime_now": lambda form: now.strftime(form),
        }


def _as_templates_expect(message: Mapping[str, Any]) -> dict[str, Any]:
    """Prepare a message as transformers does: without nulls, and with any reasoning under both of its usual keys."""
    present = {key: value for key, value in message.items() if value is not None}
    for key in REASONING_KEYS:
        if key in present:
            return {"thinking": present[key], **present, "reasoning_content": present[key]}
    return present


def _control_tokens(tokenizer: Tokenizer, ids: Sequence[int]) -> list[int]:
    return [index for index in ids if index in tokenizer.control_ids]


LABEL_DIGITS = 9


class Labelled:
    """A copy of a chat in which everything ends with a label, to show what a template leaves out.

    Templates drop what they were not written for: a role, a second system message, tools. Looking for a message's own
    text in the prompt would not show that, since a template may rightly trim the text or strip its reasoning, and the
    same words may occur elsewhere. `inputs` holds the copy, for the template.
    """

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
