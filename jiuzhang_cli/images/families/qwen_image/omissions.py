"""Which of a prompt's words a small model leaves out of its picture. This words the warnings, and decides no pixel.

It applies the rules that the model was trained to follow: the first two subjects are drawn, each in one colour, and a
count applies only to a subject that stands alone. The checkpoint lists the tokens of each kind.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from itertools import groupby

from jiuzhang_cli.checkpoints.tokenizers.tokenizer import Token
from jiuzhang_cli.models.config import Config

MOST_SUBJECTS = 2
MOST_QUOTED_CHARACTERS = 40


class Kind(StrEnum):
    """A token can be of several kinds, as "orange" is, or of none, as "please" is."""

    UNKNOWN = auto()
    SUBJECT = auto()
    PART = auto()  # a subject that gives way to one that it touches: a lion face is a lion
    HEAD_FIRST = auto()  # a subject in a language whose compounds start with their main noun
    HINT = auto()  # drawn only if the prompt has no subject: "happy"
    COLOUR = auto()
    BACKGROUND = auto()
    COUNT = auto()  # two to four
    LARGE_COUNT = auto()
    IGNORED = auto()  # a modifier that the model reads and cannot draw: "wooden"
    NEGATION = auto()  # has no effect, which matters only before a subject: "no hat", not "no background"
    JOINER = auto()  # may stand inside a compound: "bowl of soup"
    LINK = auto()  # ends a phrase: "and", "under"
    COLOUR_LINK = auto()  # a link after which a colour needs no noun: "a cat in red"


@dataclass(frozen=True, order=True)
class Word:
    place: int  # among the prompt's tokens
    start: int  # in the prompt's characters
    end: int
    kinds: frozenset[Kind]

    def is_a(self, *kinds: Kind) -> bool:
        return not self.kinds.isdisjoint(kinds)


Phrase = list[Word]  # a link, and the words up to the next


class KnownWords:
    """The `words` of a jiuzhang.json: for each kind, its tokens with spaces between."""

    def __init__(self, config: Config) -> None:
        self._tokens = {kind: set(config.get(kind, str, "").split()) for kind in Kind}

    def warnings(self, prompt: str, tokens: Sequence[Token]) -> list[str]:
        phrases = _phrases(self._word(place, token) for place, token in enumerate(tokens))
        words = [word for phrase in phrases for word in phrase]
        subjects = [_head(compound) for compound in _compounds(words)]
        drawn = subjects[:MOST_SUBJECTS] or _of_kind(words, Kind.HINT)[:1]
        surplus = subjects[MOST_SUBJECTS:]
        colours = [colour for phrase in phrases for colour in _drawn_colours(phrase, drawn)]
        drawn_counts = _drawn_counts(phrases, drawn)
        counts = [word for word in _of_kind(words, Kind.COUNT, Kind.LARGE_COUNT) if word not in drawn_counts]
        meaningful = _of_kind(words, Kind.SUBJECT, Kind.HINT, Kind.COLOUR, Kind.IGNORED)
        meaningful += [negation for phrase in phrases for negation in _defied_negations(phrase, drawn)]
        others = set(meaningful).difference(drawn, surplus, colours)

        omissions = {
            "The model does not know {}.": _of_kind(words, Kind.UNKNOWN),
            "The model draws at most two subjects, so it left out {}.": surplus,
            "The model counts only a subject that it draws alone, so it left out {}.": counts,
            "The model counts only up to four, so it drew four for {}.": _of_kind(drawn_counts, Kind.LARGE_COUNT),
            "The model could not draw {} in this picture.": sorted(others),
        }
        warnings = [message.format(_quoted(prompt, left_out)) for message, left_out in omissions.items() if left_out]
        if not drawn:
            warnings.insert(0, "The model knew none of the prompt's words as a subject, so it drew its default.")
        return warnings

    def _word(self, place: int, token: Token) -> Word:
        kinds = frozenset(kind for kind, spellings in self._tokens.items() if token.spelling in spellings)
        return Word(place, token.start, token.end, kinds)


def _of_kind(words: Iterable[Word], *kinds: Kind) -> list[Word]:
    return [word for word in words if word.is_a(*kinds)]


def _phrases(words: Iterable[Word]) -> list[Phrase]:
    phrases: list[Phrase] = []
    for word in words:
        if not phrases or word.is_a(Kind.LINK):
            phrases.append([])
        phrases[-1].append(word)
    return [[_in_one_sense(word, phrase) for word in phrase] for phrase in phrases]


def _in_one_sense(word: Word, phrase: Phrase) -> Word:
    """A word that is both a colour and a subject is a colour if its phrase has something else to paint."""
    if not {Kind.COLOUR, Kind.SUBJECT} <= word.kinds:
        return word
    nouns = [other for other in _of_kind(phrase, Kind.SUBJECT, Kind.BACKGROUND) if not other.is_a(Kind.COLOUR)]
    is_colour = nouns or _is_bare_colour(phrase) or phrase[-1].is_a(Kind.UNKNOWN, Kind.HINT)
    return Word(word.place, word.start, word.end, frozenset([Kind.COLOUR if is_colour else Kind.SUBJECT]))


def _is_bare_colour(phrase: Phrase) -> bool:
    """Whether the phrase is like "in red", which paints what came before it."""
    link, *rest = phrase
    return link.is_a(Kind.COLOUR_LINK) and len(rest) == 1 and rest[0].is_a(Kind.COLOUR)


def _compounds(words: Sequence[Word]) -> list[list[Word]]:
    """Each run of subjects that touch, as in "chocolate cake". It stands for one subject."""
    unjoined = [word for word in words if not word.is_a(Kind.JOINER)]
    return [list(run) for is_subject, run in groupby(unjoined, lambda word: word.is_a(Kind.SUBJECT)) if is_subject]


def _head(compound: Sequence[Word]) -> Word:
    candidates = [word for word in compound if not word.is_a(Kind.PART)] or compound
    return candidates[0] if _of_kind(compound, Kind.HEAD_FIRST) else candidates[-1]


def _drawn_colours(phrase: Phrase, drawn: Collection[Word]) -> list[Word]:
    """For each background and drawn subject in the phrase, the nearest colour that is still free."""
    free = _of_kind(phrase, Kind.COLOUR)
    if drawn and _is_bare_colour(phrase):
        return free
    taken = []
    for noun in [*_of_kind(phrase, Kind.BACKGROUND), *(word for word in phrase if word in drawn)]:
        if free:
            _, nearest = min((abs(colour.place - noun.place), colour) for colour in free)
            free.remove(nearest)
            taken.append(nearest)
    return taken


def _defied_negations(phrase: Phrase, drawn: Collection[Word]) -> list[Word]:
    """Those that come before a subject which is drawn all the same."""
    last_drawn = max((word.place for word in phrase if word in drawn), default=0)
    return [word for word in _of_kind(phrase, Kind.NEGATION) if word.place < last_drawn]


def _drawn_counts(phrases: Sequence[Phrase], drawn: Sequence[Word]) -> list[Word]:
    """The last count before a lone subject in its phrase, if there is one."""
    if len(drawn) != 1:
        return []
    (subject,) = drawn
    phrase = next(phrase for phrase in phrases if subject in phrase)
    return _of_kind(phrase[: phrase.index(subject)], Kind.COUNT, Kind.LARGE_COUNT)[-1:]


def _quoted(prompt: str, words: Sequence[Word]) -> str:
    """The words as the prompt spells them. Neighbours are quoted together, as Chinese has a token a character."""
    quotes = []
    for _, numbered in groupby(enumerate(words), lambda pair: pair[1].place - pair[0]):
        run = [word for _, word in numbered]
        text = prompt[run[0].start : run[-1].end]
        quotes.append(repr(text if len(text) <= MOST_QUOTED_CHARACTERS else text[:MOST_QUOTED_CHARACTERS] + "..."))
    return ", ".join(dict.fromkeys(quotes))
