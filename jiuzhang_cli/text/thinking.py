"""Telling a thinking model's reasoning from its answer, as the text is written."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from jiuzhang_cli.checkpoints.tokenizers.tokenizer import Tokenizer

# The whitespace that a model may write before an answer that a schema or a choice constrains.
MOST_BLANK_TOKENS = 2


class Marks(NamedTuple):
    """What a model writes around its reasoning."""

    opening: str
    closing: str


KNOWN_MARKS = (
    Marks("<think>", "</think>"),
    Marks("<|channel>thought", "<channel|>"),
    Marks("[THINK]", "[/THINK]"),
)


def marks_in(template: str) -> Marks | None:
    """Find the marks of a thinking model, whose template handles earlier reasoning or opens new reasoning itself."""
    return next((marks for marks in KNOWN_MARKS if marks.opening in template or marks.closing in template), None)


def possible_start(text: str, marks: Sequence[str]) -> int:
    """Find where the text's end begins to spell one of the marks, or else give the text's length."""
    starts = (at for at in range(len(text)) if any(mark.startswith(text[at:]) for mark in marks))
    return next(starts, len(text))


class Parts(NamedTuple):
    """Some text whose part has become known."""

    reasoning: str = ""
    marked: str = ""  # the reasoning as it was written, with its marks and the whitespace beside them
    answer: str = ""


class Thinking:
    """Splits one answer. Neither the marks nor the whitespace beside them belong to either part.

    `opening_token` is the added token that the opening mark starts with, if it starts with one.
    If it `continues` reasoning that the prompt has begun, its first whitespace is part of that.
    """

    def __init__(self, marks: Marks, opening_token: int | None, end_of_prompt: str, continues: bool = False) -> None:
        self.marks = marks
        self.opening_token = opening_token
        self.phase: Literal["undecided", "reasoning", "after reasoning", "answer"] = "undecided"
        if end_of_prompt.rstrip().endswith(marks.opening):
            self.phase = "reasoning"
        elif end_of_prompt.rstrip().endswith(marks.closing):  # the template has switched thinking off
            self.phase = "answer"
        self.opened: tuple[str, str] | None = None  # if it meets a call: the opening, and any text after that
        self._held = ""  # text whose part is not yet known
        self._has_reasoned = continues
        self._blank_tokens = 0

    @property
    def is_reasoning(self) -> bool:
        """Say whether it is reasoning, or has written part of the opening mark."""
        return self.phase == "reasoning" or (self.phase == "undecided" and bool(self._held.strip()))

    def without_reasoning(self, tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
        """Prevent reasoning, if the template has not. Give the tokens to end the prompt with, and those to ban."""
        if self.phase == "reasoning":
            self.start_answer()
            return tokenizer.encode(self.marks.closing, add_special_tokens=False), []
        if self.phase == "undecided" and self.opening_token is not None:
            self.start_answer()
            return [], [self.opening_token]
        return [], []

    def next_tokens(self) -> list[int] | None:
        """List the only tokens that may come next, if the model's way of marking its parts leaves it few."""
        return None

    def may_put_off_answer(self, token: int, text: str) -> bool:
        """Say whether this token may precede a constrained answer, as it opens reasoning or is the space after it."""
        if self.phase == "undecided":
            return token == self.opening_token
        return self.phase == "after reasoning" and text.isspace() and self._blank_tokens < MOST_BLANK_TOKENS

    def add(self, text: str, is_last: bool, token: int | None = None) -> Parts:
        """Sort the text that has come with a token."""
        self._held += text
        unsorted = self._held
        if self.phase == "after reasoning":
            self._blank_tokens += 1
        if self.phase == "undecided":
            self._decide(is_last)
        reasoning = self._take_reasoning(is_last) if self.phase == "reasoning" else ""
        if self.phase == "after reasoning" and self._held.strip():
            self._held = self._held.lstrip()
            self.phase = "answer"
        marked = unsorted.removesuffix(self._held)
        if self.phase != "answer":
            return Parts(reasoning, unsorted if is_last else marked)
        answer = self._held
        self._held = ""
        return Parts(reasoning, marked, answer)

    def start_answer(self) -> None:
        """Take all that follows as the answer, whatever it looks like."""
        if self.phase != "answer":
            self.phase = "answer"
            self._held = ""

    def _decide(self, is_last: bool) -> None:
        start = self._held.lstrip()
        if start.startswith(self.marks.opening):
            self.phase = "reasoning"
            self._held = start.removeprefix(self.marks.opening)
        elif is_last or not self.marks.opening.startswith(start):
            self.phase = "answer"

    def _take_reasoning(self, is_last: bool) -> str:
        held = self._held if self._has_reasoned else self._held.lstrip()
        before, closing, after = held.partition(self.marks.closing)
        if closing:
            self.phase = "after reasoning"
            self._held = after
            return before.rstrip()
        end = len(held) if is_last else possible_start(held, [self.marks.closing])
        reasoning = held[:end].rstrip()
        self._held = held[len(reasoning) :]
        self._has_reasoned |= bool(reasoning)
        return reasoning
