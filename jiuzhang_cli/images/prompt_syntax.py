"""The syntax of the AUTOMATIC1111 web UI, in which `(lilies:1.4)` gives a phrase more weight."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from jiuzhang_cli.errors import UsageError

BRACKET_FACTOR = 1.1
LARGEST_WEIGHT = 100
AS_WORDS = "To have it read as words, pass `prompt_syntax=plain`."

NUMBER = r"[+-]?(?:\d+(?:\.\d*)?|\.\d+)"
WEIGHT = re.compile(rf"(?<!\\):\s*{NUMBER}\s*\)")
SCHEDULE = re.compile(rf"(?<!\\)\[[^\[\]]*:\s*{NUMBER}\s*\]")
ALTERNATION = re.compile(r"(?<!\\)\[[^\[\]|]*\|[^\[\]]*\]")
NETWORK = re.compile(r"<(?:lora|lyco|hypernet):[^<>]*>", re.IGNORECASE)
# As in "(ratio 16:9)" and "[10:30]", which are not meant as syntax.
RATIO_OR_TIME = re.compile(r"(?<![\w.])\d+:\d+(?=[)\]])")
PIECE = re.compile(
    r"\\(?P<escaped>[()\[\]\\]?)|(?P<bracket>[()\[\]])|:\s*(?P<weight>[+-]?[.\d]+)\s*\)|[^\\()\[\]:]+|:",
)


class Phrase(NamedTuple):
    text: str
    weight: float


@dataclass
class Group:
    """What one pair of round brackets encloses. Its factor is known only once it closes."""

    outer: "Group | None"
    factor: float = BRACKET_FACTOR


def is_weighted(text: str, syntax: str | None) -> bool:
    """Say whether the text is to be read by `sections`. Refuse syntax that no model here can follow."""
    if syntax == "plain":
        return False
    searched = text if syntax == "a1111" else RATIO_OR_TIME.sub("", text)
    if found := NETWORK.search(text):
        raise UsageError(f"A prompt cannot load {_shown(found)}. Remove it, and pass `lora=FILE:WEIGHT`. {AS_WORDS}")
    if found := SCHEDULE.search(searched) or ALTERNATION.search(searched):
        raise UsageError(f"{_shown(found)} schedules the prompt, which is not supported. Keep one side. {AS_WORDS}")
    has_weight = "(" in searched and WEIGHT.search(searched, searched.index("(")) is not None
    return syntax == "a1111" or has_weight


def has_syntax(text: str) -> bool:
    """Say whether the text needs `prompt_syntax=plain` to be read as it stands."""
    try:
        return is_weighted(text, "auto")
    except UsageError:
        return True


def sections(text: str) -> list[list[Phrase]]:
    """Parse the text into weighted phrases, in one list for each stretch between the `BREAK`s."""
    if re.search(r"\bAND\b", text):
        raise UsageError(f"AND combines separate prompts, which is not supported. Write 'and'. {AS_WORDS}")
    found: list[list[Phrase]] = [[]]
    for phrase in _phrases(text):
        first, *later = re.split(r"\bBREAK\b", phrase.text)
        found[-1].append(Phrase(first, phrase.weight))
        found += [[Phrase(words, phrase.weight)] for words in later]
    return found


def _phrases(text: str) -> Iterator[Phrase]:
    """Join neighbouring pieces of equal weight into phrases, so that they are tokenised together."""
    for weight, pieces in groupby(_pieces(text), key=lambda piece: piece.weight):
        if not abs(weight) <= LARGEST_WEIGHT:
            raise UsageError(
                f"A phrase in the prompt has a weight of {weight:g}. The most is {LARGEST_WEIGHT}. {AS_WORDS}"
            )
        yield Phrase("".join(piece.text for piece in pieces), weight)


def _pieces(text: str) -> list[Phrase]:
    """Cut the text at its brackets, and weigh each piece.

    A bracket that closes nothing is text. One that is never closed holds to the end.
    """
    group = Group(None, 1.0)
    groups = [group]
    square_depth = 0
    placed = []
    for piece in PIECE.finditer(text):
        bracket = piece["bracket"]
        if bracket == "(":
            group = Group(group)
            groups.append(group)
        elif group.outer and (bracket == ")" or piece["weight"]):
            group.factor = _number(piece["weight"]) if piece["weight"] else BRACKET_FACTOR
            group = group.outer
        elif bracket == "[":
            square_depth += 1
        elif bracket == "]" and square_depth:
            square_depth -= 1
        else:
            placed.append((piece[0] if piece["escaped"] is None else piece["escaped"], group, square_depth))
    for group in groups:  # each comes after the one around it
        group.factor *= group.outer.factor if group.outer else 1
    return [Phrase(words, group.factor * BRACKET_FACTOR**-depth) for words, group, depth in placed]


def _number(text: str) -> float:
    if not re.fullmatch(NUMBER, text):
        raise UsageError(f"The prompt has the weight {text[:20]}, which is not a number. {AS_WORDS}")
    return float(text)


def _shown(found: re.Match[str]) -> str:
    return repr(found[0][:40])
