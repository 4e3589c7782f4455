"""A chat that goes on turn by turn. Its engine keeps the earlier turns cached, so each reads only what is new."""

from collections.abc import Callable
from dataclasses import replace

from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.text.beginning import begin_answer
from jiuzhang_cli.text.engine import TextEngine
from jiuzhang_cli.text.events import Event, Failed, Text, ToolCall, joined, printed_text
from jiuzhang_cli.text.messages import Message, read_messages
from jiuzhang_cli.text.model import TextModel
from jiuzhang_cli.text.request import TextRequest
from jiuzhang_cli.text.sizing import shared_sizes


class Conversation:
    def __init__(self, model: TextModel, name: str, request: TextRequest) -> None:
        self.engine = TextEngine(model, name, shared_sizes(model, answers=1))
        self.was_cut = False
        self.start_from(request)

    def start_from(self, request: TextRequest) -> None:
        """Start over from a request, which has the options of every turn and any messages so far.

        If it is refused, nothing changes.
        """
        trial = replace(request, prompt="Hello")
        self.thinks = begin_answer(self.engine.model, trial).thinking is not None  # bad options show here too
        self.messages = request.chat
        self.request = replace(request, system=None, messages=None)

    def ask(self, question: str, on_text: Callable[[str], None]) -> None:
        """Answer a question, and add both to the messages. An interrupted answer is kept as far as it got."""
        request = self._request_for(question)
        self.was_cut = False
        ticket = self.engine.submit(request)
        try:
            for text in printed_text(self.engine.events(ticket)):
                on_text(text)
        finally:
            ticket.cancel()
            if ticket.events and not isinstance(ticket.events[-1], Failed):
                self._remember([*request.chat, _message(ticket.events)])
        self.was_cut = ticket.result().finish_reason in ("length", "context")

    def undo(self) -> None:
        questions = [index for index, message in enumerate(self.messages) if message["role"] == "user"]
        self.messages = self.messages[: max(questions, default=len(self.messages))]

    def clear(self) -> None:
        self.messages = [message for message in self.messages[:1] if message["role"] == "system"]

    def _remember(self, messages: list[Message]) -> None:
        """Keep a turn, unless its answer is empty and the template would refuse every later question for that."""
        if not messages[-1]["content"]:
            try:
                self.engine.model.prompt_ids(replace(self.request, messages=tuple(messages), prompt="Hello"))
            except UsageError:
                return
        self.messages = messages

    def _request_for(self, question: str) -> TextRequest:
        return replace(self.request, messages=tuple(self.messages) or None, prompt=question)


def _message(events: list[Event]) -> Message:
    """Make the assistant's message. It has calls only if a loaded request brought tools."""
    calls = [event._asdict() for event in events if isinstance(event, ToolCall)]
    return read_messages([{"role": "assistant", "content": joined(events, Text), "tool_calls": calls}], "The answer")[0]
