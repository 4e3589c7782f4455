"""The words of phrasings.toml and edits.toml: those around a subject or a reference, and which are held out."""

import re
import tomllib
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

HELD_OUT_MARK = "*"


@cache
def read(name: str) -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name(name).read_text(encoding="utf-8"))


@cache
def phrasings() -> dict[str, Any]:
    return {language: kinds | read("edits.toml")[language] for language, kinds in read("phrasings.toml").items()}


def split(text: str) -> list[str]:
    return [" ".join(choice.split()) for choice in text.split("|")]


@cache
def choices(language: str, kind: str, held_out: bool = False) -> list[str]:
    """List the trained choices of one kind, or the held-out ones."""
    every = split(phrasings()[language][kind])
    return [choice.removeprefix(HELD_OUT_MARK) for choice in every if choice.startswith(HELD_OUT_MARK) == held_out]


@cache
def colour_words(language: str) -> dict[str, list[str]]:
    return {colour: split(words) for colour, words in phrasings()[language]["colours"].items()}


@cache
def number_words(language: str, measure_kind: str = "measures") -> dict[str, list[str]]:
    """List the words for "1" to "4", and for "more"."""
    measures = split(phrasings()[language].get(measure_kind, ""))
    numbers = phrasings()[language]["numbers"]
    return {count: [word + measure for word in split(numbers[count]) for measure in measures] for count in numbers}


def repeat_words(language: str) -> dict[str, list[str]]:
    """List the number words that say how often a reference is drawn."""
    return number_words(language, "repeat_measures")


def fixed_words(language: str, kinds: Iterable[str]) -> list[str]:
    text = " ".join(choice for kind in kinds for choice in choices(language, kind))
    return sorted(set(re.sub(r"\{\w+\}", " ", text).split()))


@cache
def edit_words(language: str) -> list[str]:
    """List the fixed words that only prompts with references are trained on."""
    kinds = [kind for kind in read("edits.toml")[language] if not kind.endswith(("_measures", "_words"))]
    return [word for word in fixed_words(language, kinds) if word not in grammar_words(language)]


@cache
def grammar_words(language: str) -> list[str]:
    """List every fixed word of the trained choices."""
    kinds = ("openings", "closings", "adjectives", "fillers", "single", "counted", "coloured", "compound")
    kinds += ("beside", "above", "below", "backgrounds")
    return fixed_words(language, kinds)
