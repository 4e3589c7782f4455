"""Random training prompts, each with the one scene that it should draw.

The rules that they teach: the first two subjects named are drawn, a count applies only to a subject that stands alone,
a count above four draws four, and a prompt with no subject draws a smiling face.
"""

import random
from dataclasses import dataclass
from functools import cache

from colours import COLOURS
from lexicon import SUBJECT_ROLES, lexicon, words_for
from phrasings import choices, colour_words, edit_words, number_words
from scenes import PAIR_LAYOUTS, Figure, Scene, is_held_out, random_colour
from subjects import LANGUAGES, subject_numbers, subjects
from vocabulary import encoded, template_words

DEFAULT_EMOJI = "🙂"
LANGUAGE_SHARES = (0.46, 0.28, 0.26)
# A word that the tokenizer does not know.
JUNK = {"en": "qx", "zh": "龘", "vi": "qx"}
# What a prompt with no noun may hold. On its own, "orange" is the fruit.
LONE_COLOURS = [None] * 10 + [colour for colour in COLOURS if colour != "orange"]
COUNTS = {"1": "one", "2": "two", "3": "three", "4": "four", "more": "four"}


class Writer:
    """Puts one prompt together, and remembers which subject words it has used."""

    def __init__(self, rng: random.Random, language: str, held_out_share: float = 0) -> None:
        self.rng = rng
        self.language = language
        self.held_out_share = held_out_share
        self.subject_words: list[str] = []

    def chance(self, probability: float) -> bool:
        return self.rng.random() < probability

    def pattern(self, kind: str) -> str:
        held_out = choices(self.language, kind, held_out=True) if self.chance(self.held_out_share) else []
        return self.rng.choice(held_out or choices(self.language, kind))

    def junk(self) -> str:
        if self.language == "en" and self.chance(0.1):
            return self.rng.choice(template_words())
        return " ".join([JUNK[self.language]] * self.rng.choice([1, 1, 1, 2, 3]))

    def used(self, word: str) -> str:
        self.subject_words.append(word)
        return word

    def any_word(self, role: str) -> str:
        by_subject = words_for(self.language, role)
        return self.used(self.rng.choice(by_subject[self.rng.choice(list(by_subject))]))

    def name(self, subject: int) -> str:
        return self.used(self.rng.choice(words_for(self.language, "name").get(subject, [subjects()[subject].emoji])))

    def colour_word(self, colour: str) -> str:
        word = self.rng.choice(colour_words(self.language)[colour])
        return self.used(word) if word == "orange" else word

    def coloured(self, thing: str, colour: str | None) -> str:
        if colour is None:
            return thing
        # Of two colours for one thing, the one nearer to the noun is drawn.
        rival = colour_words(self.language)[self.rng.choice(["black", "white", "red", "blue", "yellow"])][0]
        return self.pattern("coloured").format(thing, colour=self.colour_word(colour), rival=rival)

    def described(self, thing: str, adjective: str) -> str:
        return self.pattern("described").format(thing, adjective=adjective)

    def counted(self, thing: str, count: str) -> str:
        pattern = self.pattern("single" if count == "1" else "counted")
        return pattern.format(thing, number=self.rng.choice(number_words(self.language)[count]))

    def aside(self, with_hints: bool) -> str:
        """Pick words that may stand between two things without changing their arrangement."""
        if with_hints and self.chance(0.25):
            return self.any_word("hint")
        filler = self.pattern("fillers")
        return self.rng.choice([self.junk(), self.junk(), filler, f"{filler} {self.junk()}"])

    def related(self, first: str, second: str, layout: str, with_hints: bool = False) -> str:
        pattern = self.pattern(layout)
        return pattern.format(first, second, junk=self.aside(with_hints) if "{junk}" in pattern else "")

    def on_background(self, text: str, colour: str | None) -> str:
        return text if colour is None else self.pattern("backgrounds").format(text, colour=self.colour_word(colour))

    def finished(self, text: str) -> str | None:
        """Return the prompt, or None if its words ran together into another name, as "hot" and "dog" do."""
        prompt = text.replace(" ", "") if self.language == "zh" else text.replace("_", " ")
        tokens = encoded(prompt).tokens
        found = [token for token in tokens if token in lexicon() and lexicon()[token].role in SUBJECT_ROLES]
        return prompt if sorted(found) == sorted(self.subject_words) else None


@dataclass(frozen=True)
class Mention:
    """A noun phrase. Its role is that of its noun: "name", "hint" or "unknown"."""

    text: str
    role: str
    figure: Figure | None
    count: str


def random_noun(writer: Writer, role: str) -> str:
    if role == "unknown":
        return writer.junk()
    if role == "hint":
        return writer.any_word("hint")
    if writer.language == "en" and writer.chance(0.015):
        return writer.used("orange")
    if writer.chance(0.03):
        return writer.any_word("part")
    return writer.name(writer.rng.randrange(len(subjects())))


def in_compound(writer: Writer, noun: str) -> str:
    """Put the noun beside another that is not drawn, as in "pile of books"."""
    pattern = writer.pattern("compound")
    if "{part}" in pattern:
        return pattern.format(noun, part=writer.any_word("part"))
    return pattern.format(noun, other=writer.any_word("name"))


def random_mention(writer: Writer, role: str, count_chance: float) -> Mention:
    text = random_noun(writer, role)
    colour = random_colour(writer.rng, 0.5)
    figure = None if role == "unknown" else Figure(subject_numbers()[lexicon()[text].meaning], colour)
    if role == "name" and lexicon()[text].role == "name" and writer.chance(0.1):
        text = in_compound(writer, text)
    colour_is_nearer = writer.chance(0.6)
    if colour_is_nearer:
        text = writer.coloured(text, colour)
    if writer.chance(0.15):
        text = writer.described(text, writer.pattern("adjectives"))
    if writer.chance(0.1):
        text = writer.described(text, writer.junk())
    if role == "name" and writer.chance(0.1):
        text = writer.described(text, writer.any_word("hint"))
    if not colour_is_nearer:
        text = writer.coloured(text, colour)
    count = writer.rng.choice(["2", "3", "4"] * 3 + ["more"]) if writer.chance(count_chance) else "1"
    return Mention(writer.counted(text, count), role, figure, count)


def scene_for(mentions: list[Mention], relations: list[str], background: str | None) -> Scene:
    """Decide what a prompt draws. `relations[n]` is the layout asked for between mentions n and n + 1."""
    named = [place for place, mention in enumerate(mentions) if mention.role == "name"]
    hinted = [place for place, mention in enumerate(mentions) if mention.role == "hint"]
    drawn = named[:2] or hinted[:1]
    figures = tuple(figure for place in drawn if (figure := mentions[place].figure))
    if not figures:
        return Scene("one", (Figure(subject_numbers()[DEFAULT_EMOJI]),), background)
    if len(figures) == 1:
        return Scene(COUNTS[mentions[drawn[0]].count], figures, background)
    return Scene(relations[drawn[1] - 1], figures, background)


@cache
def idle_edit_words(language: str) -> list[str]:
    """List the words for editing that mean nothing without a reference."""
    return [word for word in edit_words(language) if lexicon()[word].role != "label"]


def loosened(writer: Writer, text: str) -> str:
    """Slip idle words in after words of grammar, so that the model learns to read past what it does not know."""
    words = text.split()
    roles = [lexicon()[word].role if word in lexicon() and word != "of" else None for word in words]
    places = [place for place, role in enumerate(roles) if role in ("grammar", "edit")]
    while places and writer.chance(0.25):
        extra = writer.pattern("verbs") if writer.chance(0.4) else writer.aside(with_hints=False)
        words[writer.rng.choice(places)] += f" {extra}"
    return " ".join(words)


def with_edit_words_as_junk(writer: Writer, text: str) -> str:
    """Swap some unknown words for words of editing, which mean no more than those where there is no reference."""
    idle = idle_edit_words(writer.language)
    junk = JUNK[writer.language]
    return " ".join(writer.rng.choice(idle) if word == junk and writer.chance(0.4) else word for word in text.split())


def chatter(writer: Writer, length: int, with_hints: bool, with_edit_words: bool = True) -> str:
    """Pick words that change nothing."""
    words = []
    for _ in range(length):
        if with_hints and writer.chance(0.3):
            words.append(writer.any_word("hint"))
        elif with_edit_words and writer.chance(0.4):
            words.append(writer.rng.choice(idle_edit_words(writer.language)))
        elif writer.chance(0.3):
            words.append(writer.pattern(writer.rng.choice(["openings", "closings", "adjectives", "fillers"])))
        else:
            words.append(JUNK[writer.language])
    return " ".join(words)


def attempt(rng: random.Random, rambling: bool) -> tuple[str | None, Scene]:
    writer = Writer(rng, rng.choices(LANGUAGES, LANGUAGE_SHARES)[0])
    (length,) = rng.choices([0, 1, 2, 3, 4], [0.015, 0.405, 0.5, 0.065, 0.015])
    roles = rng.choices(["name", "hint", "unknown"], [0.86, 0.08, 0.06], k=length)
    mentions = [random_mention(writer, role, 0.5 if length == 1 else 0.1) for role in roles]
    # Later subjects are only listed: what "a cat on a box under a tree" asks of the first two is clear enough.
    relations = [rng.choice(PAIR_LAYOUTS), "beside", "beside"]
    text = mentions[0].text if mentions else ""
    background = random_colour(rng, 0.3)
    is_background_early = length > 1 and writer.chance(0.2)
    if is_background_early:
        text = writer.on_background(text, background)
    for mention, relation in zip(mentions[1:], relations, strict=False):
        if mention is not mentions[1] and writer.language != "zh" and roles[:2] == ["name", "name"]:
            relation = rng.choice(PAIR_LAYOUTS)
        text = writer.related(text, mention.text, relation, "name" in roles)
    if not mentions and background is None:
        text = writer.counted(writer.coloured("", rng.choice(LONE_COLOURS)), rng.choice(["1", "1", *COUNTS]))
    if not is_background_early:
        text = writer.on_background(text, background)
    text = with_edit_words_as_junk(writer, loosened(writer, text))
    if text[:1].isdigit() and writer.chance(0.5):
        text = f"{writer.pattern('pictures')} {text}"
    lengths = range(30) if rambling else [0] * 12 + [1, 1, 2, 3]
    before = [chatter(writer, rng.choice(lengths), "name" in roles)]
    after = [chatter(writer, rng.choice(lengths), "name" in roles)]
    if writer.chance(0.25):
        before.insert(rng.randrange(2), writer.pattern("openings"))
    if writer.chance(0.15):
        after.insert(rng.randrange(2), writer.pattern("closings"))
    prompt = writer.finished(" ".join([*before, text, *after]).strip())
    return prompt, scene_for(mentions, relations, background)


def random_prompt(rng: random.Random, rambling: bool = False) -> tuple[str, Scene]:
    """Make a prompt that holds nothing held out, and the scene that it asks for."""
    while True:
        prompt, scene = attempt(rng, rambling)
        if prompt is not None and not is_held_out(scene.figures):
            return prompt, scene
