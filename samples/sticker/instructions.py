"""Random prompts that come with references, each with the one scene that it should draw.

The rules that they teach: every reference is drawn, a lone reference may be joined by one named subject, and two
references stand side by side unless the prompt says otherwise.
"""

import random

from captions import COUNTS, LANGUAGE_SHARES, Writer, chatter, loosened
from phrasings import repeat_words
from scenes import FIRST_REFERENCE, PAIR_LAYOUTS, SECOND_REFERENCE, Figure, Scene, is_held_out, random_colour
from subjects import LANGUAGES, subjects

Clauses = list[str]


def mention(writer: Writer, kind: str = "it", named_chance: float = 0.0) -> str:
    """Refer to a reference, perhaps by what it shows: "the cat"."""
    if writer.chance(named_chance):
        return writer.pattern("named").format(name=writer.name(writer.rng.randrange(len(subjects()))))
    return writer.pattern(kind)


def clause(writer: Writer, kind: str, about: str = "it", named_chance: float = 0.0, **words: str) -> str:
    pattern = writer.pattern(kind)
    it = mention(writer, about, named_chance) if "{it}" in pattern else ""
    return pattern.format(it=it, junk=writer.junk(), **words)


def recolouring(writer: Writer, colour: str, about: str = "it", named_chance: float = 0.0) -> str:
    return clause(writer, "recolour", about, named_chance, colour=writer.colour_word(colour))


def lone_clauses(writer: Writer, colour: str | None, count: str) -> Clauses:
    clauses = []
    if count != "1":
        number = writer.rng.choice(repeat_words(writer.language)[count])
        if colour and writer.chance(0.3):
            return [clause(writer, "repeat_coloured", number=number, colour=writer.colour_word(colour))]
        kind = "double" if count == "2" and writer.chance(0.3) else "repeat"
        clauses.append(clause(writer, kind, named_chance=0.12, number=number))
    if colour and writer.chance(0.2):
        clauses.append(clause(writer, "recolour_alone", colour=writer.colour_word(colour)))
    elif colour:
        clauses.append(recolouring(writer, colour, named_chance=0.2))
    writer.rng.shuffle(clauses)
    return clauses


def arranged(writer: Writer, first: str, second: str, layout: str) -> str:
    """Describe an arrangement, or ask for it."""
    if writer.chance(0.55):
        return writer.pattern("arrange").format(writer.related(first, second, layout))
    if layout == "beside":
        return writer.pattern(writer.rng.choice(["left_of", "left_of", "right_of"])).format(first, second)
    return writer.pattern("on_top").format(*((first, second) if layout == "above" else (second, first)))


def subject_clauses(writer: Writer, layout: str, figures: tuple[Figure, ...]) -> Clauses:
    """Put a named subject with the reference."""
    reference, subject = sorted(figures, key=lambda figure: figure.subject)
    thing = writer.coloured(writer.name(subject.subject), subject.colour)
    if writer.chance(0.1):
        thing = writer.described(thing, writer.rng.choice([writer.pattern("adjectives"), writer.junk()]))
    thing = writer.counted(thing, writer.rng.choice(["1"] * 20 + ["2", "3"]))
    is_first = figures[0] == reference
    if writer.chance(0.35) and (is_first or layout != "beside"):
        is_on_top = is_first == (layout == "above")
        kind = "add_beside" if layout == "beside" else "add_below" if is_on_top else "add_above"
        pattern = writer.pattern(kind)
        it = mention(writer, named_chance=0.25) if "{0}" in pattern and "{1}" in pattern else ""
        clauses = [pattern.format(*((thing, it) if kind == "add_above" else (it, thing)))]
    else:
        # Only English is sure to tell "the cat", which is the reference, from "a hat".
        it = mention(writer, named_chance=0.25 if writer.language == "en" and thing.startswith("a ") else 0)
        clauses = [arranged(writer, *((it, thing) if is_first else (thing, it)), layout)]
    if reference.colour:
        clauses.insert(writer.rng.randrange(2), recolouring(writer, reference.colour))
    return clauses


def pair_clauses(writer: Writer, layout: str, figures: tuple[Figure, ...]) -> Clauses:
    """Arrange two references."""
    in_order = figures[0].reference == 0
    kinds = ["first", "second"] if in_order else ["second", "first"]
    unpainted = [(kind, figure.colour) for kind, figure in zip(kinds, figures, strict=True) if figure.colour]
    if layout != "below" and (in_order or layout == "beside") and writer.chance(0.4 if in_order else 0.15):
        kind = "stacked" if layout == "above" else "together" if in_order else "swapped"
        is_implied = kind == "together" and writer.chance(0.3)
        clauses = [] if is_implied else [clause(writer, kind, "both")]
    elif in_order and not unpainted and writer.chance(0.25):
        clauses = [arranged(writer, mention(writer, named_chance=1), mention(writer, named_chance=1), layout)]
    else:
        phrases = [mention(writer, kind) for kind in kinds]
        if writer.chance(0.35):
            phrases = [writer.coloured(phrase, figure.colour) for phrase, figure in zip(phrases, figures, strict=True)]
            unpainted = []
        clauses = [arranged(writer, *phrases, layout)]
    if len(unpainted) == 2 and figures[0].colour == figures[1].colour:
        unpainted = [("both", figures[0].colour)]
    clauses += [recolouring(writer, colour, kind) for kind, colour in unpainted]
    writer.rng.shuffle(clauses)
    return clauses


def instruction(writer: Writer, scene: Scene) -> str:
    """Write a prompt for a scene with references. It may be empty for a plain copy, or for two side by side."""
    if scene.layout not in PAIR_LAYOUTS:
        counts = [count for count, layout in COUNTS.items() if layout == scene.layout]
        clauses = lone_clauses(writer, scene.figures[0].colour, counts[-1] if writer.chance(0.2) else counts[0])
    elif all(figure.reference is not None for figure in scene.figures):
        clauses = pair_clauses(writer, scene.layout, scene.figures)
    else:
        clauses = subject_clauses(writer, scene.layout, scene.figures)
    if scene.background and (not clauses or writer.chance(0.6)):
        about = "both" if scene.references == 2 else "it"
        backdrop = clause(
            writer, "backdrop", about, 0 if clauses else 0.15, colour=writer.colour_word(scene.background)
        )
        clauses.insert(len(clauses) if writer.chance(0.8) else 0, backdrop)
    elif scene.background:
        clauses[-1] = writer.on_background(clauses[-1], scene.background)
    if not clauses and scene.references == 1 and writer.chance(0.4):
        clauses = [clause(writer, "copy", named_chance=0.15)]
    return f" {writer.pattern('then')} ".join(clauses)


def random_scene(rng: random.Random, references: int) -> Scene:
    background = random_colour(rng, 0.25)
    first = Figure(FIRST_REFERENCE, random_colour(rng, 0.3))
    if references == 2:
        second = Figure(SECOND_REFERENCE, first.colour if rng.random() < 0.15 else random_colour(rng, 0.3))
        figures = (first, second) if rng.random() < 0.6 else (second, first)
        return Scene(rng.choice(["beside", *PAIR_LAYOUTS]), figures, background)
    if rng.random() < 0.5:
        subject = Figure(rng.randrange(len(subjects())), random_colour(rng, 0.35))
        return Scene(rng.choice(PAIR_LAYOUTS), tuple(rng.sample([first, subject], 2)), background)
    layout = rng.choice(["one", "one", "one", "one", "two", "three", "four"])
    return Scene(layout, (Figure(FIRST_REFERENCE, random_colour(rng, 0.5)),), background)


def random_instruction(rng: random.Random, references: int) -> tuple[str, Scene]:
    """Make a prompt that holds nothing held out, and the scene that it asks for."""
    while True:
        writer = Writer(rng, rng.choices(LANGUAGES, LANGUAGE_SHARES)[0])
        scene = random_scene(rng, references)
        parts = [loosened(writer, instruction(writer, scene))]
        if writer.chance(0.04 if parts[0] else 0.8):
            idle = clause(writer, "nothing", "both" if references == 2 else "it")
            parts.insert(rng.randrange(2), f", {idle} ," if parts[0] else idle)
        if writer.chance(0.15):
            parts.insert(
                rng.randrange(2), chatter(writer, rng.choice([1, 1, 2, 3, 8]), with_hints=True, with_edit_words=False)
            )
        if writer.chance(0.25):
            parts.insert(0, writer.pattern(rng.choice(["requests", "requests", "openings"])))
        if writer.chance(0.15):
            parts.append(writer.pattern("thanks"))
        prompt = writer.finished(" ".join(parts).strip())
        # A prompt that neither names nor arranges anything is soon learned, so half of those are passed over.
        if not writer.subject_words and scene.layout not in PAIR_LAYOUTS and writer.chance(0.5):
            continue
        if prompt is not None and not is_held_out(scene.figures):
            return prompt, scene.settled()
