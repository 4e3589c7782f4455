"""Telling which characters of a rendered chat came from the user, so that they never become control tokens.

A template may trim, cut and join what it is given, so looking for control tokens in each message would miss those that
form later. Instead the chat is rendered a second time, with the user's delimiters masked: the characters that control
tokens start and end with, such as < and >. Wherever the two renderings differ, the character is the user's.
"""

import re
import unicodedata
from collections.abc import Collection, Mapping
from typing import Any

from jiuzhang_cli.checkpoints.tokenizers.tokenizer import Plain

MASK = "~"
TAG = re.compile(r"<[^<>\s]+>")


class Masker:
    def __init__(self, control_spellings: Collection[str], template_text: str) -> None:
        spellings = [_folded(spelling).strip("▁ \t\r\n") for spelling in control_spellings]
        self._delimiters = {end for spelling in spellings if spelling for end in (spelling[0], spelling[-1])}
        # A template can also put delimiters of its own around a name.
        self._names = {spelling.strip("<>[]|") for spelling in spellings}
        # Tags such as </think> are left alone, because the template looks for them in messages.
        tags = set(TAG.findall(template_text))
        self._kept_tags = [tag for tag in tags if not any(_folded(tag) in spelling for spelling in spellings)]

    def masked_inputs(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Mask a template's inputs, but for the roles.

        Those come from a fixed list, and may be part of control tokens.
        """
        masked = {name: self._masked(value) for name, value in inputs.items()}
        for masked_message, message in zip(masked["messages"], inputs["messages"], strict=True):
            masked_message["role"] = message["role"]
        return masked

    def _masked(self, value: Any) -> Any:
        """Copy JSON data, so that every string keeps its length and can be no part of a control token."""
        if isinstance(value, str):
            name = value.strip()
            return value.replace(name, MASK * len(name)) if name in self._names else self._without_delimiters(value)
        if isinstance(value, Mapping):
            return {self._without_delimiters(key): self._masked(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._masked(item) for item in value]
        return value

    def _without_delimiters(self, text: Any) -> Any:
        if not isinstance(text, str):
            return text
        masks = {ord(letter): MASK for letter in set(text) if not self._delimiters.isdisjoint(_folded(letter))}
        if not masks or not self._kept_tags:
            return text.translate(masks)
        parts = re.split(f"({'|'.join(map(re.escape, self._kept_tags))})", text)
        parts[::2] = [part.translate(masks) for part in parts[::2]]  # the odd parts are the tags
        return "".join(parts)


def _folded(text: str) -> str:
    """Fold a text as a tokenizer's normaliser might: the wide ＜ becomes <."""
    return unicodedata.normalize("NFKC", text).lower()


def split_pieces(text: str, masked: str) -> list[str | Plain] | None:
    """Split the text so that the masked characters are `Plain` pieces. Return None if it differs in other ways too."""
    if len(text) != len(masked):
        return None
    pieces: list[str | Plain] = []
    position = 0
    for between in masked.split(MASK):
        if not text.startswith(between, position):
            return None
        position += len(between)
        hidden = text[position : position + 1]
        pieces += [between, hidden if hidden == MASK else Plain(hidden)]
        position += 1
    return pieces
