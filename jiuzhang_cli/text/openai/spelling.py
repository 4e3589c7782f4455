"""Single tokens as a reply shows them. One may hold only part of a character, so it is bytes before it is text."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from jiuzhang_cli.checkpoints.tokenizers.tokenizer import BYTE_OF, Tokenizer
from jiuzhang_cli.text.events import Token
from jiuzhang_cli.text.streaming import HALF_A_CHARACTER

LONE_BYTE = re.compile(r"<0x([0-9A-F]{2})>")  # as SentencePiece spells one


class Spelling:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer

    def bytes_of(self, token: int) -> bytes:
        """Give the token as it reads after a word. Some tokenizers drop the space from the start of a text."""
        word_ids, word = self._any_word
        text = self.tokenizer.decode([*word_ids, token], False).removeprefix(word)
        if HALF_A_CHARACTER not in text:
            return text.encode()
        piece = self.tokenizer.piece(token)
        if lone := LONE_BYTE.fullmatch(piece):
            return bytes.fromhex(lone[1])
        return bytes(map(BYTE_OF.__getitem__, piece)) if BYTE_OF.keys() >= set(piece) else text.encode()

    def text_of(self, token: int) -> str:
        """Spell the token. Part of a character is written as OpenAI writes it, such as bytes:\\xf0\\x9f."""
        content = self.bytes_of(token)
        try:
            return content.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in content)

    def by_text(self, pairs: Sequence[tuple[int, float]]) -> dict[str, float]:
        """Index log-probabilities by token. One that is spelled like a likelier one goes by its id, as in vLLM."""
        found: dict[str, float] = {}
        for token, logprob in pairs:
            text = self.text_of(token)
            found[f"token_id:{token}" if text in found else text] = logprob
        return found

    def entries(self, tokens: Sequence[Token], top_count: int, opens_text: bool = False) -> list[dict[str, Any]]:
        """List tokens as a chat's `logprobs` do, so that their `bytes` join up to the text. `opens_text` if they do."""
        entries = []
        for index, (token, logprob, likeliest) in enumerate(tokens):
            is_first = opens_text and index == 0
            rivals = [self._entry(*pair, is_first) for pair in likeliest[:top_count]]
            entries.append(self._entry(token, logprob, is_first) | {"top_logprobs": rivals})
        return entries

    def _entry(self, token: int, logprob: float, is_first: bool) -> dict[str, Any]:
        content = self.bytes_of(token)
        alone = self.tokenizer.decode([token])
        if HALF_A_CHARACTER not in alone and (is_first or (not alone and token in self.tokenizer.control_ids)):
            content = alone.encode()  # less a first space, and nothing for the end of a turn
        return {"token": self.text_of(token), "logprob": logprob, "bytes": list(content)}

    @cached_property
    def _any_word(self) -> tuple[list[int], str]:
        ids = self.tokenizer.encode("a", add_special_tokens=False)
        return ids, self.tokenizer.decode(ids)
