"""Which words of a prompt without references the model leaves out of its picture.

It applies the rules that the model was trained to follow: the first two subjects are drawn, each in one colour, and a
count applies only to a subject that stands alone.
"""

from collections.abc import Collection, Sequence

from jiuzhang_cli.families.sticker.words import Kind, Phrase, Word, is_bare_colour, named_subjects, of_kind, worded

MOST_SUBJECTS = 2
UNKNOWN = "The model does not know {}."
SURPLUS = "The model draws at most two subjects, so it left out {}."
NOT_ALONE = "The model counts only a subject that it draws alone, so it left out {}."
TOO_MANY = "The model counts only up to four, so it drew four for {}."
UNDRAWN = "The model could not draw {} in this picture."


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
