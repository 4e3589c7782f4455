"""The tokens of the template, looked up by name, and the text between them."""

import re
from collections.abc import Sequence
from math import ceil

from jiuzhang_cli.checkpoints.sources.source import Source
from jiuzhang_cli.checkpoints.tokenizers.tokenizer import Plain, Tokenizer
from jiuzhang_cli.errors import ModelError

REASONING_TAG = re.compile("(</?(?:think|recaption)>)")
# What `clean_up_tokenization_spaces` replaces, in transformers' order.
CLEAN_UPS = {" .": ".", " ?": "?", " !": "!", " ,": ",", " ' ": "'"}
CLEAN_UPS |= {f" {ending}": ending for ending in ("n't", "'m", "'s", "'ve", "'re")}
BYTES_PER_TOKEN = 4  # about, for English


class Vocabulary:
    """The model's tokens, by name and from text.

    With no tokenizer it serves for sizing: every id is 0, and a text's count of tokens is an estimate.
    """

    def __init__(self, source: Source, tokenizer: Tokenizer | None, size: int, context: int) -> None:
        self.source = source
        self.tokenizer = tokenizer
        self.size = size
        self.context = context

    def token(self, name: str) -> int:
        """Look up the id of `<name>`."""
        if self.tokenizer is None:
            return 0
        token = self.tokenizer.token_id(f"<{name}>")
        if token is None:
            raise ModelError(f"{self.source.name}: the tokenizer has no <{name}>, so it is not this model's.")
        return self._checked([token])[0]

    def plain(self, text: str) -> list[int]:
        """Tokenise a user's text, in which a control token's spelling is ordinary text."""
        return self._encoded([Plain(text)], text)

    def with_reasoning_tags(self, text: str) -> list[int]:
        """Tokenise text as `plain` does, but read the four tags that a system prompt teaches the model to write."""
        pieces = REASONING_TAG.split(text)
        return self._encoded([piece if REASONING_TAG.fullmatch(piece) else Plain(piece) for piece in pieces], text)

    def trusted(self, text: str) -> list[int]:
        """Tokenise the publisher's text or the model's own, in which every control token is read."""
        return self._encoded([text], text)

    def decoded(self, ids: Sequence[int]) -> str:
        """Decode reasoning as the publisher's code does, before it goes through the tokenizer again."""
        assert self.tokenizer
        text = self.tokenizer.decode(ids, skip_special_tokens=False)
        settings = self.source.config("tokenizer_config.json", optional=True)
        if settings.get("clean_up_tokenization_spaces", bool, False):
            for spaced, cleaned in CLEAN_UPS.items():
                text = text.replace(spaced, cleaned)
        return text

    def _encoded(self, pieces: Sequence[str | Plain], text: str) -> list[int]:
        """Tokenise the pieces. A dry run with no vocabulary estimates their count from the whole `text`."""
        if self.tokenizer is None:
            return [0] * ceil(len(text.encode()) / BYTES_PER_TOKEN)
        return self._checked(self.tokenizer.encode_pieces(pieces, self.context))

    def _checked(self, ids: list[int]) -> list[int]:
        if max(ids, default=0) >= self.size:
            raise ModelError(f"{self.source.name}: the tokenizer does not fit the model's vocabulary of {self.size}.")
        return ids
