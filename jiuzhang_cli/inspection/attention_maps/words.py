"""A prompt's tokens, grouped back into the words that a reader would pick out."""

import string
import unicodedata
from typing import NamedTuple

from jiuzhang_cli.images.family import PromptKeys

CLIP_WORD_END = "</w>"
UNFINISHED_CHARACTER = "\ufffd"


class Word(NamedTuple):
    text: str
    keys: list[int]


def words_of(prompt: PromptKeys) -> list[Word]:
    """Group a prompt's tokens into words. Spaces, punctuation and control tokens are no words.

    In a script without spaces, each token is one.
    """

    def spelled(keys: list[int]) -> str:
        return prompt.tokenizer.decode([prompt.ids[key] for key in keys]).replace(CLIP_WORD_END, " ")

    groups: list[list[int]] = []
    for key in prompt.ids:
        if not spelled([key]):
            continue
        if groups and _is_one_word(spelled(groups[-1]), spelled([*groups[-1], key])):
            groups[-1].append(key)
        else:
            groups.append([key])
    words = [Word(spelled(keys).strip(), keys) for keys in groups]
    return [word for word in words if word.text.strip(string.punctuation + string.whitespace)]


def _is_one_word(before: str, after: str) -> bool:
    """Tell whether the token that turns `before` into `after` goes on with the same word."""
    if before.endswith(UNFINISHED_CHARACTER):
        return True
    joint = after[len(before) - 1 : len(before) + 1]
    return len(joint) == 2 and all(_is_spaced_letter(character) for character in joint)


def _is_spaced_letter(character: str) -> bool:
    """Tell whether this is a letter of a script that puts spaces between words.

    An unfinished character counts, as it is most often the start of an accented letter.
    """
    is_letter = character.isalnum() or character in ("'", UNFINISHED_CHARACTER)
    return is_letter and unicodedata.east_asian_width(character) != "W"
