"""Splitting an answer that is a series of messages, each on a channel: reasoning, words for the user, or a call.

A message is a header, a mark and a body. The header names the channel, and for a call also who receives it. Headers
are read by their tokens, so text that only spells a mark stays text.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jiuzhang_cli.checkpoints.tokenizers.chat import ChatTemplate
from jiuzhang_cli.checkpoints.tokenizers.tokenizer import Tokenizer
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.families.registry import CHANNEL_FORMATS, resolve
from jiuzhang_cli.text.request import TextRequest
from jiuzhang_cli.text.thinking import KNOWN_MARKS, Marks, Parts, Thinking

# A reader is shown these around the reasoning, in place of the headers.
SHOWN_MARKS = KNOWN_MARKS[0]
BETWEEN_MESSAGES = "\n\n"
LONGEST_HEADER = 200


class ChannelFormat(NamedTuple):
    """A message is: `start`, `role`, `channel`, the channel's name, `body`, the text, and `end` if another follows."""

    start: str
    role: str
    channel: str
    body: str
    end: str
    recipient: str  # which opens a call, before or after the channel
    namespace: str  # the start of every tool's name as a recipient
    reasoning: str  # these three are channels' names
    calls: str
    answers: tuple[str, ...]  # the usual one first
    efforts: Mapping[str, str]  # the nearest that the model knows, for each `reasoning_effort` that it does not


def channel_format(template: ChatTemplate) -> ChannelFormat | None:
    return next((resolve(name) for sign, name in CHANNEL_FORMATS.items() if sign in template.text), None)


class Channels(Thinking):
    """Splits one answer. Its phase is undecided while a header is being written.

    Headers are the model's own, unless the request rules out some kind of message. Then they are bound to those left.
    """

    def __init__(self, form: ChannelFormat, tokenizer: Tokenizer, request: TextRequest, prompt: Sequence[int]) -> None:
        super().__init__(Marks(f"{form.channel}{form.reasoning}{form.body}", form.end), None, "")
        spellings = (form.start, form.channel, form.body, form.end)
        if lacking := [mark for mark in spellings if mark not in tokenizer.added_tokens]:
            raise UsageError(f"The chat template writes {lacking[0]}, which is no token of this model.")
        self.form = form
        self._tokenizer = tokenizer
        self._mark_of = {tokenizer.added_tokens[mark]: mark for mark in spellings}
        self._lead = f"{form.end}{form.start}{form.role}"  # what every header starts with, counting the end before it
        self._may_call = bool(request.callable_tools)
        self._must_call = request.must_call
        self._may_reason = True
        self._is_bound = request.schema is not None or bool(request.choice) or request.must_call
        self._is_bound |= bool(request.tools) and not self._may_call
        self._header: list[int] = []
        self._said: set[str] = set()  # the phases that have had text
        self._owed = ""  # before the next text of this message
        self._resume(prompt)

    @property
    def is_reasoning(self) -> bool:
        return self.phase != "answer"

    def without_reasoning(self, tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
        self._is_bound = True
        self._may_reason = False
        if self.phase == "reasoning":
            self.phase = "undecided"
        if self.phase == "answer" or self._may_call:
            return [], []
        self.phase = "answer"
        return self._bound_headers()[0][len(self._header) :], []

    def next_tokens(self) -> list[int] | None:
        if self.phase != "undecided":
            return None
        if not self._is_bound:
            return [self._encoded(rest)[0] for rest in self._rests_of_recipient()] or None
        written = len(self._header)
        headers = [header for header in self._bound_headers() if header[:written] == self._header]
        return [header[written] for header in headers] or None

    def add(self, text: str, is_last: bool, token: int | None = None) -> Parts:
        mark = "" if token is None else self._mark_of.get(token, "")
        if self.phase == "undecided":
            return Parts() if token is None else self._extend_header(token, text)
        parts = self._in_body(text.removesuffix(mark))
        if mark in ("", self.form.body):
            return parts
        if self.phase == "reasoning":
            parts = parts._replace(marked=f"{parts.marked}\n{SHOWN_MARKS.closing}{BETWEEN_MESSAGES}")
            self._may_reason = False  # where headers are bound, or a model that may not answer could go on for ever
        self.phase = "undecided"
        lead = f"{self._lead}{self.form.channel}"  # a model may leave out the start of it
        self._header = self._encoded(lead[: lead.index(mark) + len(mark)])
        return parts

    def _resume(self, prompt: Sequence[int]) -> None:
        """Go on from the prompt's last message, if that is the assistant's and is still open."""
        marks = [self._mark_of.get(token) for token in prompt]
        start = max((index for index, mark in enumerate(marks) if mark == self.form.start), default=0)
        is_in_body = self.form.body in marks[start:]
        end = marks.index(self.form.body, start) if is_in_body else len(prompt)
        header = [*self._encoded(self.form.end), *prompt[start:end]]
        spelled = self._tokenizer.decode(header, skip_special_tokens=False)
        if marks[-1:] == [self.form.end] or not spelled.startswith(self._lead):
            self._header = self._encoded(self.form.end)
        elif not is_in_body:
            self._header = header
        elif self._is_for_reasoning(spelled):
            self.phase = "reasoning"
        elif not self._must_call:
            self.phase = "answer"

    def _extend_header(self, token: int, text: str) -> Parts:
        form = self.form
        self._header.append(token)
        self._held += "" if token in self._mark_of else text
        spelled = self._tokenizer.decode(self._header, skip_special_tokens=False)
        if self._mark_of.get(token) == form.body:
            return self._begin_body(self._is_for_reasoning(spelled))
        recipient = self._recipient()
        if recipient is not None and not (self._rests_of_recipient() or recipient.startswith(f"={form.role}")):
            self.opened = form.recipient, recipient
            return Parts()
        starts = (self._lead + form.channel, f"{self._lead}{form.recipient}=")
        is_header = any(start.startswith(spelled) or spelled.startswith(start) for start in starts)
        if is_header and len(spelled) <= LONGEST_HEADER:
            return Parts()
        words = self._held.removeprefix(form.role)  # the model wrote no header, and what it wrote must not be lost
        self._begin_body(is_reasoning=False)
        return self._in_body(words)

    def _recipient(self) -> str | None:
        """Return what the header has after its last opening of a call, if it has one and the model may call."""
        if not self._may_call:
            return None
        spelled = self._tokenizer.decode(self._header, skip_special_tokens=False)
        _, opening, rest = spelled.rpartition(self.form.recipient)
        return rest if opening and rest[:1] in ("", "=") else None

    def _rests_of_recipient(self) -> list[str]:
        """List the ways to finish a recipient that is half written. A model may address itself, which is no call."""
        written = self._recipient()
        if written is None or self._is_bound:
            return []
        names = (f"={self.form.namespace}", f"={self.form.role}")
        return [name.removeprefix(written) for name in names if name.startswith(written) and name != written]

    def _is_for_reasoning(self, header: str) -> bool:
        """Say whether a message is not meant for the user, as reasoning and words to a tool that was not offered are.

        A model sometimes writes a stray channel and recipient before the real channel, so the last channel counts.
        """
        form = self.form
        channel = header.rpartition(form.channel)[2]
        is_addressed = f"{form.recipient}=" in header and not channel.startswith(form.answers)
        return channel.startswith(form.reasoning) or is_addressed

    def _begin_body(self, is_reasoning: bool) -> Parts:
        self.phase = "reasoning" if is_reasoning else "answer"
        self._header = []
        self._held = ""
        self._owed = BETWEEN_MESSAGES if self.phase in self._said else ""
        return Parts(marked=f"{SHOWN_MARKS.opening}\n" if is_reasoning else "")

    def _in_body(self, text: str) -> Parts:
        if not text:
            return Parts()
        self._said.add(self.phase)
        spaced = self._owed + text
        self._owed = ""
        return Parts(spaced, text) if self.phase == "reasoning" else Parts(answer=spaced)

    def _bound_headers(self) -> list[list[int]]:
        """List the tokens of each header that is left, that of the usual answer first. A call's ends at its opening."""
        form = self.form
        names = [*(() if self._must_call else form.answers), *[form.reasoning] * self._may_reason]
        endings = [f"{form.channel}{name}{form.body}" for name in names]
        if self._may_call:
            endings += [form.recipient, f"{form.channel}{form.calls}{form.recipient}"]
        return [self._encoded(self._lead) + self._encoded(ending) for ending in endings]

    def _encoded(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)
