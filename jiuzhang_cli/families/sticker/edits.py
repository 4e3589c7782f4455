"""Which words of a prompt with references the model leaves out of its picture.

It applies the rules that the model was trained to follow: every reference is drawn, a lone reference may be repeated or
joined by one named subject, and two references stand side by side unless the prompt says otherwise.
"""

from collections.abc import Sequence

from PIL import Image

from jiuzhang_cli.families.sticker.omissions import MOST_SUBJECTS, NOT_ALONE, SURPLUS, TOO_MANY, UNDRAWN, UNKNOWN
from jiuzhang_cli.families.sticker.words import Kind, Phrase, Word, named_subjects, of_kind, worded

COPIED = "The model found no instruction that it knows, so it copied the reference."
PAIRED = "The model found no instruction that it knows, so it put the references side by side."
OPAQUE = "A reference has no transparency, so its backdrop takes any colour that it does, and hides any background."


def editing_warnings(prompt: str, phrases: Sequence[Phrase], references: Sequence[Image.Image]) -> list[str]:
    words = [word for phrase in phrases for word in phrase]
    subjects = named_subjects(words)
    added = [subject for subject in subjects if not _names_a_reference(subject, words)]
    room = MOST_SUBJECTS - len(references)
    is_alone = len(references) == 1 and not added
    counts = of_kind(words, Kind.COUNT, Kind.LARGE_COUNT)
    colours = of_kind(words, Kind.COLOUR)
    paintable = min(len(references) + len(subjects), MOST_SUBJECTS) + bool(of_kind(words, Kind.BACKGROUND))
    idle = [word for word in of_kind(words, Kind.HINT, Kind.IGNORED) if not word.is_a(Kind.REFERENCE)]
    last_added = max((subject.place for subject in added[:room]), default=0)
    defied = [word for word in of_kind(words, Kind.NEGATION) if word.place < last_added]

    omissions = {
        UNKNOWN: of_kind(words, Kind.UNKNOWN),
        SURPLUS: added[room:],
        NOT_ALONE: [] if is_alone else counts,
        TOO_MANY: of_kind(counts, Kind.LARGE_COUNT) if is_alone else [],
        UNDRAWN: sorted([*idle, *defied, *colours[paintable:]]),
    }
    warnings = worded(prompt, omissions)
    links = [word for word in of_kind(words, Kind.LINK) if prompt[word.start : word.end].isalpha()]
    if len(references) == 2 and not (colours or links or of_kind(words, Kind.ARRANGEMENT)):
        warnings.insert(0, PAIRED)
    if is_alone and not (colours or counts or of_kind(words, Kind.COPY) or (subjects and links)):
        warnings.insert(0, COPIED)
    if colours and any(map(_is_opaque, references)):
        warnings.append(OPAQUE)
    return warnings


def _names_a_reference(subject: Word, words: Sequence[Word]) -> bool:
    before = [word for word in words[: subject.place] if not word.is_a(Kind.CLASSIFIER, Kind.SUBJECT)]
    return bool(of_kind(before[-1:], Kind.POINTER))


def _is_opaque(picture: Image.Image) -> bool:
    return picture.convert("RGBA").getchannel("A").getextrema() == (255, 255)
