"""Which words of a prompt the model leaves out of its picture, going by the rules that it was trained to follow.

Without references, the first two subjects are drawn, each in one colour, and a count applies only to a subject that
stands alone. With references, every one is drawn, a lone reference may be repeated or joined by one named subject, and
two stand side by side unless the prompt says otherwise.
"""

from collections.abc import Collection, Sequence

from PIL import Image

from jiuzhang_cli.families.sticker.words import Kind, Phrase, Word, is_bare_colour, named_subjects, of_kind, worded

MOST_SUBJECTS = 2
UNKNOWN = "The model does not know {}."
SURPLUS = "The model draws at most two subjects, so it left out {}."
NOT_ALONE = "The model counts only a subject that it draws alone, so it left out {}."
TOO_MANY = "The model counts only up to four, so it drew four for {}."
UNDRAWN = "The model could not draw {} in this picture."
COPIED = "The model found no instruction that it knows, so it copied the reference."
PAIRED = "The model found no instruction that it knows, so it put the references side by side."
UNRECOGNISED = "The model cannot tell which reference is {}. Say 'the first' or 'the second'."
UNCHANGED = "The model cannot turn a reference into {}."
AS_COLOUR = "The model reads {} as a colour, and not as a thing to add."
OPAQUE = "A reference has no transparency, so a colour paints its backdrop too, and no background shows through it."


def drawing_warnings(prompt: str, phrases: Sequence[Phrase]) -> list[str]:
    words = [word for phrase in phrases for word in phrase]
    subjects = named_subjects(words)
    drawn = subjects[:MOST_SUBJECTS] or of_kind(words, Kind.HINT)[:1]
    surplus = subjects[MOST_SUBJECTS:]
    colours = [colour for phrase in phrases for colour in _drawn_colours(phrase, drawn)]
    drawn_counts = _drawn_counts(phrases, drawn)
    counts = [word for word in of_kind(words, Kind.COUNT, Kind.LARGE_COUNT) if word not in drawn_counts]
    meaningful = of_kind(words, Kind.SUBJECT, Kind.HINT, Kind.COLOUR, Kind.IGNORED)
    meaningful += [negation for phrase in phrases for negation in _defied_negations(phrase, drawn)]
    others = set(meaningful).difference(drawn, surplus, colours)

    omissions = {
        UNKNOWN: of_kind(words, Kind.UNKNOWN, Kind.EDIT),
        SURPLUS: surplus,
        NOT_ALONE: counts,
        TOO_MANY: of_kind(drawn_counts, Kind.LARGE_COUNT),
        UNDRAWN: sorted(others),
    }
    warnings = worded(prompt, omissions)
    if not drawn:
        warnings.insert(0, "The model knew none of the prompt's words as a subject, so it drew its default.")
    return warnings


def _drawn_colours(phrase: Phrase, drawn: Collection[Word]) -> list[Word]:
    """Give each background and drawn subject in the phrase the nearest colour that is still free."""
    free = of_kind(phrase, Kind.COLOUR)
    if drawn and is_bare_colour(phrase):
        return free
    taken = []
    for noun in [*of_kind(phrase, Kind.BACKGROUND), *(word for word in phrase if word in drawn)]:
        if free:
            _, nearest = min((abs(colour.place - noun.place), colour) for colour in free)
            free.remove(nearest)
            taken.append(nearest)
    return taken


def _defied_negations(phrase: Phrase, drawn: Collection[Word]) -> list[Word]:
    """Find the negations that come before a subject which is drawn all the same."""
    last_drawn = max((word.place for word in phrase if word in drawn), default=0)
    return [word for word in of_kind(phrase, Kind.NEGATION) if word.place < last_drawn]


def _drawn_counts(phrases: Sequence[Phrase], drawn: Sequence[Word]) -> list[Word]:
    """Find the last count before a lone subject in its phrase, if there is one."""
    if len(drawn) != 1:
        return []
    (subject,) = drawn
    phrase = next(phrase for phrase in phrases if subject in phrase)
    return of_kind(phrase[: phrase.index(subject)], Kind.COUNT, Kind.LARGE_COUNT)[-1:]


def editing_warnings(prompt: str, phrases: Sequence[Phrase], references: Sequence[Image.Image]) -> list[str]:
    """Say which words an edit leaves out, and what it shows if the prompt has no known instruction."""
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
        UNRECOGNISED: [subject for subject in subjects if subject not in added] if len(references) == 2 else [],
        UNCHANGED: [subject for subject in subjects if _follows_a_change(subject, words)],
        AS_COLOUR: of_kind(words, Kind.DOUBTFUL),
        SURPLUS: added[room:],
        NOT_ALONE: [] if is_alone else counts,
        TOO_MANY: of_kind(counts, Kind.LARGE_COUNT) if is_alone else [],
        UNDRAWN: sorted([*idle, *defied, *colours[paintable:]]),
    }
    warnings = worded(prompt, omissions)
    links = [word for word in of_kind(words, Kind.LINK) if prompt[word.start].isalpha()]  # not commas
    if len(references) == 2 and not (colours or links or of_kind(words, Kind.ARRANGEMENT)):
        warnings.insert(0, PAIRED)
    if is_alone and not (colours or counts or of_kind(words, Kind.COPY) or (subjects and links)):
        warnings.insert(0, COPIED)
    if colours and any(map(_is_opaque, references)):
        warnings.append(OPAQUE)
    return warnings


def _names_a_reference(subject: Word, words: Sequence[Word]) -> bool:
    """Tell whether the subject is a name for a reference, as in "make the cat blue", and not a thing to add."""
    before = [word for word in words[: subject.place] if not word.is_a(Kind.CLASSIFIER, Kind.SUBJECT)]
    after = [word for word in words[subject.place :] if not word.is_a(Kind.SUBJECT)]
    if of_kind(before[-1:], Kind.POINTER):
        is_given = of_kind(before[-3:-2], Kind.GIVING) and of_kind(before[-2:-1], Kind.REFERENCE)
        return not (is_given or of_kind(before[-2:-1], Kind.ADDING))
    return bool(of_kind(after[:1], Kind.LATE_POINTER)) and not of_kind(before[-1:], Kind.ADDING)


def _follows_a_change(subject: Word, words: Sequence[Word]) -> bool:
    """Tell whether a word such as "into" leads to the subject, with no new instruction between them."""
    before = of_kind(words[: subject.place], Kind.CHANGE, Kind.LINK, Kind.ADDING, Kind.GIVING)
    return bool(of_kind(before[-1:], Kind.CHANGE))


def _is_opaque(picture: Image.Image) -> bool:
    return picture.convert("RGBA").getchannel("A").getextrema() == (255, 255)
