"""What the engine says of a request as it goes, and the finished answer. Every client is a view of these."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from jiuzhang_cli.errors import JzError

FinishReason = Literal["eos", "stop", "length", "context", "tool_calls"]


@dataclass(frozen=True)
class TextResult:
    """A finished answer, with the fields of `jz gen-text --json`."""

    model: str
    prompt_ids: list[int]
    text: str
    token_ids: list[int]  # a final EOS included
    finish_reason: FinishReason
    stop_string: str | None  # the one that ended the answer
    reasoning: str | None  # a thinking model's, unless it is hidden
    answer: str | None  # what a thinking model wrote after its reasoning
    tool_calls: list[dict[str, Any]] | None  # each with `id`, `name` and `arguments`; None unless it had tools
    choices: list[dict[str, Any]] | None  # each with `text` and `probability`
    logprobs: list[list[tuple[int, float]]] | None  # for each token, the likeliest that could have come there
    token_logprobs: list[float] | None
    seed: int
    timings: dict[str, float]  # in seconds
    shared_tokens: int  # of the prompt, which were already in the cache
    drafted: int  # tokens that were guessed and checked
    accepted: int  # those of them that were right
    random_weights: bool
    edits: list[str] | None = None
    ponds: dict[str, Any] | None = field(default=None, compare=False, repr=False)  # arrays, from `Model.trace`

    def as_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None and name != "ponds"}


class Token(NamedTuple):
    """A token has been chosen. Any text that it makes certain follows."""

    id: int
    logprob: float = 0.0  # these two only if the request asks for `logprobs`
    likeliest: list[tuple[int, float]] = []


class Started(NamedTuple):
    """The prompt has been read."""

    prompt_ids: list[int]
    scores: list[Token]  # for each of those but the first, if the prompt is scored


class Text(NamedTuple):
    """More of the answer proper."""

    text: str


class Reasoning(NamedTuple):
    """More of what a thinking model writes before its answer."""

    text: str
    marked: str  # the same with its marks and spacing, unless the answer is to be shown alone


class CallBegun(NamedTuple):
    """The model has named a tool. Its arguments follow, and no other call begins until this one is whole."""

    id: str
    name: str


class CallArguments(NamedTuple):
    """More of the begun call's arguments, as JSON text, however the model spells them."""

    text: str


class ToolCall(NamedTuple):
    """The begun call is whole, and fits its tool's schema."""

    id: str
    name: str
    arguments: dict[str, Any]


class Finished(NamedTuple):
    result: TextResult


class Failed(NamedTuple):
    error: JzError


Event = Started | Token | Text | Reasoning | CallBegun | CallArguments | ToolCall | Finished | Failed


def shown_text(events: Iterable[Event]) -> str:
    """Join what a reader sees of these events: the answer, after any reasoning in its marks."""
    texts = (event for event in events if isinstance(event, Text | Reasoning))
    return "".join(event.text if isinstance(event, Text) else event.marked for event in texts)


def printed_text(events: Iterable[Event]) -> Iterator[str]:
    """Give, for each event, what a command prints: the text that is shown, and each call as a line of JSON."""
    is_mid_line = False
    for event in events:
        text = shown_text([event])
        if isinstance(event, ToolCall):
            call = json.dumps({"name": event.name, "arguments": event.arguments}, ensure_ascii=False)
            text = f"\n{call}\n" if is_mid_line else f"{call}\n"
        is_mid_line = not text.endswith("\n") if text else is_mid_line
        yield text


def joined(events: Iterable[Event], kind: type[Text | Reasoning | CallArguments]) -> str:
    return "".join(event.text for event in events if isinstance(event, kind))
