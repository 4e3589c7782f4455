"""Putting off the building of a whole tokenizer, which for a large vocabulary takes as long as a short answer does.

Merges can only ever make tokens that are runs of a text's own symbols. So a tokenizer that has just those tokens, and
their merges in the same order, gives the same ids as the whole one. It is built in a few milliseconds.
"""

from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from itertools import groupby
from operator import itemgetter
from typing import Any

from jiuzhang_cli.checkpoints.tokenizers.token_lists import TokenList

BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
# Past any of these, the whole tokenizer pays for itself.
MOST_SMALL_BUILDS = 20
MOST_RUNS = 100_000
LONGEST_TEXT = 20_000


class LazyBackend:
    """Stands in for a `tokenizers.Tokenizer`. What one prompt and its answer do not need goes to the whole one.

    `build` makes a tokenizer for some of the vocabulary. `symbols` are all the tokens that a text can be cut into
    before any merge.
    """

    def __init__(self, build: Callable[[dict[str, int]], Any], tokens: TokenList, symbols: Collection[str]) -> None:
        self._build = build
        self._tokens = tokens
        self._symbol_ids = tokens.ids_of(symbols)
        self._small_builds = 0
        self._bare = build(self._symbol_ids)
        self._special = {token.content for token in self.get_added_tokens_decoder().values() if token.special}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._whole, name)

    def encode(self, text: str, add_special_tokens: bool) -> Any:
        return self._for_text(text).encode(text, add_special_tokens=add_special_tokens)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool) -> Any:
        """Decode ids. As in the library, an added token is spelled as the normaliser left it, and skipped by that."""
        known = [index for index in ids if index < self._tokens.size()]
        spellings = [self._bare.id_to_token(index) or self._tokens.spelling(index) for index in known]
        skipped = self._special if skip_special_tokens else ()
        return self._bare.decoder.decode([spelling for spelling in spellings if spelling not in skipped])

    def token_to_id(self, token: str) -> int | None:
        return self._tokens.ids_of([token]).get(token)

    @property
    def decoder(self) -> Any:
        return self._bare.decoder

    def get_vocab(self) -> dict[str, int]:
        return self._tokens.all_ids()

    def get_vocab_size(self) -> int:
        return self._tokens.size()

    def get_added_tokens_decoder(self) -> dict[int, Any]:
        added: dict[int, Any] = self._bare.get_added_tokens_decoder()
        return added

    @cached_property
    def _whole(self) -> Any:
        return self._build(self._tokens.all_ids())

    def _for_text(self, text: str) -> Any:
        self._small_builds += 1
        if self._small_builds > MOST_SMALL_BUILDS or len(text) > LONGEST_TEXT:
            return self._whole
        words = _words(self._bare.encode(text, add_special_tokens=False))
        longest = self._tokens.longest()
        if sum(len(word) * min(len(word), longest) for word in words) > MOST_RUNS:
            return self._whole
        runs = {
            word[start:end]
            for word in words
            for start in range(len(word))
            for end in range(start + 2, min(start + longest, len(word)) + 1)
        }
        return self._build(self._symbol_ids | self._tokens.ids_of(runs))


def _words(encoding: Any) -> set[str]:
    """Collect the stretches that no merge reaches beyond, as the vocabulary would spell them."""
    by_word = groupby(zip(encoding.word_ids, encoding.tokens, strict=True), key=itemgetter(0))
    return {"".join(token for _, token in tokens) for _, tokens in by_word}
