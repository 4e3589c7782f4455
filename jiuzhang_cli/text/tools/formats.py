"""How a family describes its calls. The grammar, the reader and the test of a template all derive from this."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

ID = "\0"  # stands for a call's id, where a model writes one
ID_PATTERN = "[A-Za-z0-9]{9}"
MARK = re.compile(r"(<[^<>\s]+>|\[[A-Z_]+\])")  # what a vocabulary may have a token of its own for

# The ways of spelling arguments, each with how it spells {"key": "value"}.
Spelling = Literal["json", "tags", "bare keys"]
TAG_OPENING = "<parameter="
TAG_CLOSING = "</parameter>"
PYTHON_WORDS = {"True": True, "False": False, "None": None}  # which templates write between those tags
QUOTE = '<|"|>'
TRIAL_ARGUMENTS: dict[Spelling, str] = {
    "json": '{"key": "value"}',
    "tags": f"{TAG_OPENING}key>value{TAG_CLOSING}",
    "bare keys": f"{{key:{QUOTE}value{QUOTE}}}",
}


class CallFormat(NamedTuple):
    """A call is: `opening`, `before_name`, the name, `before_arguments`, the arguments, and `closing`.

    A tuple lists the texts that may stand in one place.
    """

    opening: str
    before_name: tuple[str, ...]
    before_arguments: tuple[str, ...]
    spelling: Spelling
    closing: tuple[str, ...]
    next_opening: str | None  # of a further call, if the model can make several
    ending: str = ""  # after the last call
    may_skip_opening: bool = False  # in a call that starts the answer
    sign: str = ""  # what the family's templates hold, where a call alone does not tell them from others
    result_marks: tuple[str, ...] = ()  # those that are not control tokens in any case
    has_short_ids: bool = False  # whether its templates demand ids of the ID_PATTERN
    has_text_beside_calls: bool = True  # whether its templates have a place for that
    system_mark: str = ""  # templates that lack it forget the system text unless the question comes last
    # These change the messages, and each tool, where its templates would fail on them or leave some out.
    fit_history: Callable[[list[dict[str, Any]]], list[dict[str, Any]]] = list
    fit_tool: Callable[[dict[str, Any]], dict[str, Any]] = dict

    @property
    def marks(self) -> list[str]:
        texts = [self.opening, *self.before_arguments, *self.closing, *self.result_marks]
        return [mark for text in texts for mark in MARK.findall(text)]

    def is_written_in(self, rendered: str, name: str) -> bool:
        """Say whether a template has written the trial call in this format, whitespace aside."""
        opening = "" if self.may_skip_opening else self.opening
        arguments = TRIAL_ARGUMENTS[self.spelling]
        places = [[opening], self.before_name, [name], self.before_arguments, [arguments], self.closing]
        pattern = "".join(any_of(map(_without_spaces, texts)) for texts in places)
        return self.sign in rendered and bool(re.search(pattern, _without_spaces(rendered)))


# What a model with no known format is told, and made, to write when it must call a tool.
PLAIN = CallFormat(
    opening="",
    before_name=('{"name": "',),
    before_arguments=('", "arguments": ',),
    spelling="json",
    closing=("}",),
    next_opening=None,
    may_skip_opening=True,
)


def any_of(texts: Iterable[str]) -> str:
    """Write a regular expression that matches any of the texts."""
    patterns = (ID_PATTERN.join(map(re.escape, text.split(ID))) for text in texts)
    return f"(?:{'|'.join(patterns)})"


def bare_openings(form: CallFormat, names: Sequence[str]) -> list[str]:
    """List the starts of an answer that make it a call without a mark. Other JSON is only text."""
    if not form.may_skip_opening:
        return []
    return [f'{lead}{name}"' for lead in form.before_name for name in names]


def _without_spaces(text: str) -> str:
    return "".join(text.split())
