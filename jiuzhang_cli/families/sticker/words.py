"""A prompt's words, each with the kinds that the checkpoint lists it under, and how a warning quotes them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from itertools import groupby

from jiuzhang_cli.checkpoints.tokenizers.tokenizer import Token
from jiuzhang_cli.models.config import Config

MOST_QUOTED_CHARACTERS = 40


class Kind(StrEnum):
    """What a word means to the model. A token can be of several kinds, as "orange" is, or of none, as "please" is."""

    UNKNOWN = auto()
    SUBJECT = auto()
    PART = auto()  # a subject that gives way to one that it touches: a lion face is a lion
    HEAD_FIRST = auto()  # a subject in a language whose compounds start with their main noun
    HINT = auto()  # drawn only if the prompt has no subject: "happy"
    COLOUR = auto()
    DOUBTFUL = auto()  # a colour that may have been meant as a subject: "add an orange"
    BACKGROUND = auto()
    COUNT = auto()  # two to four
    LARGE_COUNT = auto()
    IGNORED = auto()  # a modifier that the model reads and cannot draw: "wooden"
    NEGATION = auto()  # has no effect, which matters only before a subject: "no hat", not "no background"
    JOINER = auto()  # may stand inside a compound: "bowl of soup"
    LINK = auto()  # ends a phrase: "and", "under"
    COLOUR_LINK = auto()  # a link after which a colour needs no noun: "a cat in red"
    EDIT = auto()  # means something only with references: "recolour"
    REFERENCE = auto()  # helps to speak of a reference, or of its place: "photo"
    POINTER = auto()  # makes the subject just after it a name for a reference: "the cat"
    CLASSIFIER = auto()  # may stand between the two
    LATE_POINTER = auto()  # does the same for the subject just before it: "con mèo này"
    ADDING = auto()  # undoes a pointer that follows it: "add the cat"
    GIVING = auto()  # does the same from one word further back: "give it the hat"
    CHANGE = auto()  # may lead to a colour or a count, but to no subject: "into"
    COPY = auto()  # asks for a lone reference as it is, or twice: "keep", "duplicate"
    ARRANGEMENT = auto()  # says how two references stand: "stack"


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

    def phrases(self, tokens: Sequence[Token], has_references: bool) -> list[Phrase]:
        phrases: list[Phrase] = []
        for place, token in enumerate(tokens):
            kinds = frozenset(kind for kind, spellings in self._tokens.items() if token.spelling in spellings)
            if not phrases or Kind.LINK in kinds:
                phrases.append([])
            phrases[-1].append(Word(place, token.start, token.end, kinds))
        return [[_in_one_sense(word, phrase, has_references) for word in phrase] for phrase in phrases]


def of_kind(words: Iterable[Word], *kinds: Kind) -> list[Word]:
    return [word for word in words if word.is_a(*kinds)]


def _in_one_sense(word: Word, phrase: Phrase, has_references: bool) -> Word:
    """Take a word that is both a colour and a subject as a colour if there is something else to paint."""
    if not {Kind.COLOUR, Kind.SUBJECT} <= word.kinds:
        return word
    nouns = [other for other in of_kind(phrase, Kind.SUBJECT, Kind.BACKGROUND) if not other.is_a(Kind.COLOUR)]
    adds_one_thing = of_kind(phrase, Kind.ADDING, Kind.GIVING) and not of_kind(phrase, Kind.COUNT)
    if has_references and adds_one_thing and not nouns:
        return Word(word.place, word.start, word.end, frozenset([Kind.COLOUR, Kind.DOUBTFUL]))
    is_colour = has_references or nouns or is_bare_colour(phrase) or phrase[-1].is_a(Kind.UNKNOWN, Kind.HINT)
    return Word(word.place, word.start, word.end, frozenset([Kind.COLOUR if is_colour else Kind.SUBJECT]))


def is_bare_colour(phrase: Phrase) -> bool:
    """Tell whether the phrase is like "in red", which paints what came before it."""
    link, *rest = phrase
    return link.is_a(Kind.COLOUR_LINK) and len(rest) == 1 and rest[0].is_a(Kind.COLOUR)


def named_subjects(words: Sequence[Word]) -> list[Word]:
    """Find the subjects. Those that touch, as in "chocolate cake", stand for one."""
    unjoined = [word for word in words if not word.is_a(Kind.JOINER)]
    runs = groupby(unjoined, lambda word: word.is_a(Kind.SUBJECT))
    return [_head(list(run)) for is_subject, run in runs if is_subject]


def _head(compound: Sequence[Word]) -> Word:
    candidates = [word for word in compound if not word.is_a(Kind.PART)] or compound
    return candidates[0] if of_kind(compound, Kind.HEAD_FIRST) else candidates[-1]


def worded(prompt: str, omissions: Mapping[str, Sequence[Word]]) -> list[str]:
    """Put its words into each message, and drop the messages that have none."""
    return [message.format(_quoted(prompt, left_out)) for message, left_out in omissions.items() if left_out]


def _quoted(prompt: str, words: Sequence[Word]) -> str:
    """Quote the words as the prompt spells them. Neighbours are quoted together, as Chinese has a token a character."""
    quotes = []
    for _, numbered in groupby(enumerate(words), lambda pair: pair[1].place - pair[0]):
        run = [word for _, word in numbered]
        text = prompt[run[0].start : run[-1].end]
        quotes.append(repr(text if len(text) <= MOST_QUOTED_CHARACTERS else text[:MOST_QUOTED_CHARACTERS] + "..."))
    return ", ".join(dict.fromkeys(quotes))
