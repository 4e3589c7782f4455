"""Every word that the model knows, and what it means. A name of several words counts as one word, joined by `_`."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from phrasings import choices, colour_words, edit_words, grammar_words, number_words, repeat_words
from subjects import LANGUAGES, Subject, subject_numbers, subjects
from tokenizers import Regex, normalizers

HAN = re.compile(r"[\u4e00-\u9fff]")
# Commas are kept, as they separate subjects. Other punctuation and all spacing become one `_`.
SPELLING = [
    normalizers.NFKC(),
    normalizers.Lowercase(),
    normalizers.Replace(Regex("[,;、]"), " , "),
    normalizers.Replace(Regex(r"[^\p{L}\p{N}\p{So}\x{1F300}-\x{1FAFF},]+"), "_"),
]
# CLDR's Vietnamese names often open with a classifier or a general word that a prompt may leave out.
VIETNAMESE_OPENERS = re.compile("^(con|cái|quả|ngôi|mặt|bánh|đàn|kèn|cây|hoa)_")
SUBJECT_ROLES = ("name", "part", "hint", "orange")


@dataclass(frozen=True)
class Word:
    """Words with one meaning share most of their embedding, so what is learned for one holds for all.

    A "name" is always drawn. So is a "part", unless it touches a name: a lion face is a lion. A "hint" is drawn only if
    the prompt has no name. "orange" is a role of its own, being both a fruit and a colour. The other roles are
    "colour", "number", "grammar" and "edit", which is grammar that means something only with references. A "label"
    ends in a number: "hình 2" is the second reference, but "hình 2 con mèo" is a picture of two cats.
    """

    meaning: str  # an emoji, a colour, a count, or for grammar the word itself
    role: str
    language: str


def spelled(phrase: str) -> str:
    """Spell the phrase as the tokenizer does."""
    return normalizers.Sequence(SPELLING).normalize_str(phrase).strip("_")


def plural(word: str) -> str:
    if re.search(r"(s|x|ch|sh|to)$", word):
        return word + "es"
    return word[:-1] + "ies" if re.search(r"[^aeiou]y$", word) else word + "s"


def function_words() -> Iterator[tuple[str, Word]]:
    yield "orange", Word("🍊", "orange", "en")
    for language in LANGUAGES:
        for colour, words in colour_words(language).items():
            yield from ((word, Word(colour, "colour", language)) for word in words)
        for count, words in number_words(language).items():
            yield from ((word, Word(count, "number", language)) for word in words)
        yield from ((word, Word(word, "grammar", language)) for word in grammar_words(language))


def editing_words() -> Iterator[tuple[str, Word]]:
    for language in LANGUAGES:
        for count, words in repeat_words(language).items():
            yield from ((word, Word(count, "number", language)) for word in words)
        counts = {word: count for count, words in number_words(language).items() for word in words}
        for word in edit_words(language):
            count = counts.get(word.rpartition("_")[2])
            yield word, Word(count, "label", language) if count else Word(word, "edit", language)


def synonyms() -> Iterator[tuple[str, Word]]:
    for line in Path(__file__).with_name("synonyms.txt").read_text(encoding="utf-8").splitlines():
        if line.startswith("#"):
            continue
        others, _, vietnamese = line[2:].partition(" | ")
        for phrase in others.split(", "):
            yield spelled(phrase), Word(line[0], "name", "zh" if HAN.search(phrase) else "en")
        for phrase in vietnamese.split(", "):
            yield spelled(phrase), Word(line[0], "name", "vi")


def names(language: str) -> Iterator[tuple[str, Word]]:
    for subject in subjects():
        yield spelled(subject.names[language]), Word(subject.emoji, "name", language)


def is_head(keyword: str, name: str, language: str) -> bool:
    """Tell whether the keyword says what kind of thing the name is, as "boat" does for "motor boat"."""
    if language == "vi":
        return name.startswith(keyword + "_") or keyword == VIETNAMESE_OPENERS.sub("", name)
    if language == "zh":
        return name.endswith(keyword)
    if keyword.endswith(("ing", "ed")) or "_with_" in name:
        return False
    return name.endswith("_" + keyword) or name == keyword + "_face" or "_" in keyword


def keywords_of(subject: Subject, language: str) -> set[str]:
    name = spelled(subject.names[language])
    found = {spelled(keyword) for keyword in subject.keywords[language]}
    if language == "en":
        found |= {word for word in name.split("_") if len(word) > 2}
    if language == "vi":
        found.add(VIETNAMESE_OPENERS.sub("", name))
    return found


def keywords(language: str) -> Iterator[tuple[str, Word]]:
    """Yield CLDR's keywords, best claim first, but for those that would swallow a colour, a number or grammar."""
    reserved = {word for word, _ in function_words()}
    chinese_reserved = tuple(word for word in reserved if len(word) > 1 and HAN.search(word))
    offers = []
    for subject in subjects():
        name = spelled(subject.names[language])
        for keyword in keywords_of(subject, language):
            pieces = keyword.split("_")
            if {pieces[0], pieces[-1]} & reserved or keyword.startswith(chinese_reserved):
                continue
            offers.append(
                (not is_head(keyword, name, language), keyword not in name, len(name), subject.emoji, keyword)
            )
    for is_hint, _, _, emoji, keyword in sorted(offers):
        yield keyword, Word(emoji, "hint" if is_hint else "name", language)


@cache
def lexicon() -> dict[str, Word]:
    """Give each word one meaning, the first offered. A blend of two subjects would be no clean sticker."""
    offers = [*function_words(), *names("en"), *names("zh"), *names("vi"), *synonyms()]
    offers += [(subject.emoji, Word(subject.emoji, "name", "en")) for subject in subjects()]
    for language in LANGUAGES:
        offers += keywords(language)
    known: dict[str, Word] = {}
    for text, word in offers:
        if text:
            known.setdefault(text, word)
    for language in LANGUAGES:
        for role in ("part", "hint"):
            for text in choices(language, role + "s"):
                if text in known and known[text].role in SUBJECT_ROLES:
                    known[text] = Word(known[text].meaning, role, language)
    for text, word in list(known.items()):
        if word.language == "en" and word.role in SUBJECT_ROLES and re.search("[a-z]{3}$", text):
            is_plural = text.endswith("s") and not text.endswith(("ss", "us"))
            role = "name" if word.role == "orange" else word.role
            known.setdefault(text[:-1] if is_plural else plural(text), Word(word.meaning, role, "en"))
    for text, word in editing_words():
        if text not in known or known[text].role == "hint":
            known[text] = word
    return known


@cache
def words_for(language: str, role: str) -> dict[int, list[str]]:
    """Group the words of one language and role by the subject that they stand for."""
    found = defaultdict(list)
    for text, word in lexicon().items():
        if word.language == language and word.role == role:
            found[subject_numbers()[word.meaning]].append(text)
    return dict(found)
