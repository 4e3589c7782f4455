"""Fitting a chat's tools, calls and results to what its template can write."""

import json
import re
from collections.abc import Iterator, Sequence
from hashlib import sha256
from typing import NamedTuple

from jiuzhang_cli.checkpoints.tokenizers.chat import TRIAL_TOOL, ChatTemplate
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.families.registry import CALL_FORMATS, resolve
from jiuzhang_cli.text.messages import Message
from jiuzhang_cli.text.request import TextRequest
from jiuzhang_cli.text.tools.definitions import Tool
from jiuzhang_cli.text.tools.formats import ID_PATTERN, PLAIN, CallFormat

Content = str | list[dict[str, str]]

PLAIN_INSTRUCTION = 'Answer with one call, as JSON of the form {"name": ..., "arguments": {...}}. You can call:'


class Fitted(NamedTuple):
    messages: list[Message]
    tools: Sequence[Tool] | None  # for the template to describe
    marks: list[str]  # of calls and results, which only the template may write


def format_of(template: ChatTemplate) -> CallFormat | None:
    """Find the known format in which the template writes a call, if it also describes tools."""
    rendered = template.for_tools.trial_chat
    if TRIAL_TOOL["description"] not in rendered:
        return None
    known: Iterator[CallFormat] = map(resolve, CALL_FORMATS)
    return next((form for form in known if form.is_written_in(rendered, str(TRIAL_TOOL["name"]))), None)


def call_format(template: ChatTemplate, request: TextRequest) -> CallFormat:
    """Find the format of the calls in answer to a request that has tools."""
    form = format_of(template)
    if form is None and not request.must_call:
        raise UsageError(
            f"{template.name} has no known way of calling `tools`. "
            "Give another with `chat_template`, or force a call with `tool_choice=required`."
        )
    return form or PLAIN


def fitted(template: ChatTemplate, request: TextRequest, messages: Sequence[Message]) -> Fitted:
    """Adapt the request's tools, and the calls and results among its `messages`, to the template."""
    is_plain = bool(request.callable_tools) and call_format(template, request) == PLAIN
    tools = request.tools if request.callable_tools and not is_plain else None
    form = format_of(template)
    if tools and form:
        tools = tuple(map(form.fit_tool, tools))
    chat = list(messages)
    if any("tool_calls" in message for message in chat):
        chat = _history(chat, form, (template.for_tools if tools else template).text)
    if is_plain:
        chat = _with_tools_described(chat, request.callable_tools)
    return Fitted(chat, tools, form.marks if form else [])


def _history(chat: list[Message], form: CallFormat | None, template_text: str) -> list[Message]:
    if "tool_calls" not in template_text:
        return _as_plain_text(chat)
    if form and form.has_short_ids:
        chat = _with_short_ids(chat)
    if form and not form.has_text_beside_calls:
        chat = [message | {"content": ""} if "tool_calls" in message else message for message in chat]
    if form and form.system_mark not in template_text:
        chat = _with_system_in_question(chat)
    return form.fit_history(chat) if form else chat


def _with_tools_described(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    """Add the tools to the user's last turn, for a template that cannot describe them. Any template has that role."""
    lines = [PLAIN_INSTRUCTION, *(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)]
    chat = list(messages)
    last = _last_question(chat)
    if last is None:
        raise UsageError("`tools` cannot take effect: the chat has no user's turn to describe them in.")
    chat[last] = chat[last] | {"content": _joined(chat[last]["content"], "\n\n", "\n".join(lines))}
    return chat


def _last_question(chat: Sequence[Message]) -> int | None:
    return max((index for index, message in enumerate(chat) if message["role"] == "user"), default=None)


def _joined(*contents: Content) -> Content:
    """Join messages' contents. If any has a picture, the whole is a list of parts."""
    texts = [content for content in contents if isinstance(content, str)]
    if len(texts) == len(contents):
        return "".join(texts)
    lists = ([{"type": "text", "text": content}] if isinstance(content, str) else content for content in contents)
    return [part for parts in lists for part in parts]


def _as_plain_text(chat: Sequence[Message]) -> list[Message]:
    """Write calls as the assistant's JSON, and results as the user's words. Results in a row share one turn."""
    plain: list[Message] = []
    follows_result = False
    for message in chat:
        if "tool_calls" in message:
            calls = [json.dumps(call["function"], ensure_ascii=False) for call in message["tool_calls"]]
            message = {"role": "assistant", "content": "\n".join(filter(None, [message["content"], *calls]))}
        is_result = message["role"] == "tool"
        if is_result:
            message = {"role": "user", "content": _joined("The result of the call:\n", message["content"])}
        if follows_result and message["role"] == "user":
            message = message | {"content": _joined(plain.pop()["content"], "\n\n", message["content"])}
        plain.append(message)
        follows_result = is_result
    return plain


def _with_short_ids(chat: Sequence[Message]) -> list[Message]:
    """Give each call an id of nine letters and digits. A result that has none answers the oldest open call."""

    def short(given: str) -> str:
        return given if re.fullmatch(ID_PATTERN, given) else sha256(given.encode()).hexdigest()[:9]

    shortened = []
    unanswered: list[str] = []
    for place, message in enumerate(chat):
        if "tool_calls" in message:
            calls = enumerate(message["tool_calls"])
            with_ids = [call | {"id": short(str(call.get("id") or (place, index)))} for index, call in calls]
            unanswered = [call["id"] for call in with_ids]
            message = message | {"tool_calls": with_ids}
        elif message["role"] == "tool":
            own_id = short(message.get("tool_call_id") or next(iter(unanswered), ""))
            unanswered = [each for each in unanswered if each != own_id]
            message = message | {"tool_call_id": own_id}
        shortened.append(message)
    return shortened


def _with_system_in_question(chat: list[Message]) -> list[Message]:
    """Put the system text before the last question, for templates that would forget it after a call."""
    last = _last_question(chat)
    if chat[0]["role"] != "system" or last is None:
        return chat
    question = chat[last] | {"content": _joined(chat[0]["content"], "\n\n", chat[last]["content"])}
    return [*chat[1:last], question, *chat[last + 1 :]]
