"""Encoding a text in which only some of the spellings of control tokens are meant as control tokens.

Encoding the parts between the control tokens one by one would give wrong ids, since a tokenizer treats the start of a
text, and the spaces beside a token, in ways of its own. So the text is encoded whole, by a copy of the tokenizer that
knows each control token only by a stand-in: a random spelling, which no user's text holds.
"""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import tokenizers

NO_CHARACTER = "\U0010ffff"  # Unicode will never assign it, so no vocabulary has it


class ControlSpan(NamedTuple):
    """The characters of a text that spell a control token."""

    token_id: int
    start: int
    end: int


class ControlFinder:
    """Finds the control tokens in an encoding. `spellings` holds them by id."""

    def __init__(self, backend: Any, spellings: Mapping[int, str]) -> None:
        self.spellings = spellings
        self._backend = backend

    @cached_property
    def _unknown_ids(self) -> set[int]:
        with suppress(Exception):  # which a vocabulary with no unknown token may raise
            return {token.id for token in self._backend.model.tokenize(NO_CHARACTER)}
        return set()

    def is_control(self, token_id: int, matched: str) -> bool:
        """Say whether a token is a control token. The unknown token is not, where it stands for other characters."""
        if token_id not in self.spellings:
            return False
        return self.spellings[token_id] in matched or token_id not in self._unknown_ids

    def spans(self, text: str, encoding: Any) -> list[ControlSpan]:
        """Find the control tokens in a text. Each span leaves out any spaces that its token swallowed."""
        spans = []
        for token_id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            matched = text[start:end]
            if self.is_control(token_id, matched):
                spelled = self.spellings[token_id] if self.spellings[token_id] in matched else matched.strip()
                first = start + matched.index(spelled)
                spans.append(ControlSpan(token_id, first, first + len(spelled)))
        return spans


class StandInEncoder:
    def __init__(self, backend: Any, finder: ControlFinder) -> None:
        self._finder = finder
        secret = os.urandom(12).hex()
        self._stand_ins = {index: f"<{secret}{index}>" for index in finder.spellings}
        added = backend.get_added_tokens_decoder()
        for index, stand_in in self._stand_ins.items():
            added[index].content = stand_in  # its flags, such as `lstrip`, stay

        self._copy = tokenizers.Tokenizer(backend.model)  # which shares the vocabulary
        self._copy.normalizer = backend.normalizer
        self._copy.pre_tokenizer = backend.pre_tokenizer
        self._copy.add_tokens(list(added.values()))
        self._original_ids = {self._copy.token_to_id(token.content): index for index, token in added.items()}

    def encode(self, text: str, controls: Sequence[ControlSpan]) -> list[int]:
        """Encode a text whose only control tokens are `controls`."""
        text = self._with_stand_ins(text, controls)
        encoding = self._copy.encode(text)
        ids = []
        for index, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if index in self._original_ids:
                ids.append(self._original_ids[index])
            elif self._finder.is_control(index, text[start:end]):
                ids += self._letter_by_letter(self._finder.spellings[index])
            else:
                ids.append(index)
        return ids

    def _with_stand_ins(self, text: str, controls: Sequence[ControlSpan]) -> str:
        parts = []
        position = 0
        for span in controls:
            parts += [text[position : span.start], self._stand_ins[span.token_id]]
            position = span.end
        return "".join(parts) + text[position:]

    def _letter_by_letter(self, spelling: str) -> list[int]:
        """Encode each letter by itself, for a vocabulary that also holds a control token as an ordinary word."""
        return [token.id for letter in spelling for token in self._copy.model.tokenize(letter)]
