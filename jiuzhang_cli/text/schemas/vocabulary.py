"""llguidance's index of a vocabulary, which a process builds once and every grammar then uses.

llguidance can read a whole tokenizer from JSON, but that means writing out and parsing all its merges again. For a
byte-level vocabulary it is handed each token's bytes instead, which gives the same index in under half the time.
"""

import codecs
from functools import lru_cache, partial

import llguidance

from jiuzhang_cli.checkpoints.tokenizers.tokenizer import BYTE_OF, Tokenizer

# Classes of tokens that llguidance can allow all at once, inside a string. They change only its speed. By default it
# has two more, which take longer to index than they save in hundreds of tokens.
SLICES = [r'[^"\\\x00-\x1F\x7F]{1,10}', r'[^"\\\x00-\x1F\x7F]+']
MOST_FORCED_TEXTS = 256


def indexed(tokenizer: Tokenizer, size: int, eos_ids: list[int]) -> llguidance.LLTokenizer:
    """Index a vocabulary, padded to `size` tokens. Raise ValueError if llguidance cannot work with it."""
    if tokenizer.is_byte_level and eos_ids:
        wrapper = llguidance.TokenizerWrapper(ByteVocabulary(tokenizer, size))
        return llguidance.LLTokenizer(wrapper, eos_token=eos_ids, slices=SLICES)
    return llguidance.LLTokenizer(tokenizer.to_json(), size, eos_ids or None, SLICES)


class ByteVocabulary:
    """A byte-level tokenizer, with the attributes that llguidance's `TokenizerWrapper` reads."""

    bos_token_id = None
    eos_token_id = 0  # the index is given the true ones

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        # A grammar forces the same few texts again and again, and a few never need the whole tokenizer to be built.
        self._encode = lru_cache(MOST_FORCED_TEXTS)(partial(tokenizer.encode, add_special_tokens=False))
        special = _special_tokens(tokenizer, size)
        self.special_token_ids = list(special)
        self.tokens = [b""] * size
        table = str.maketrans(BYTE_OF)
        for spelling, token in tokenizer.vocabulary().items():
            try:
                self.tokens[token] = codecs.charmap_encode(spelling, "strict", table)[0]
            except UnicodeEncodeError:  # an added token may be spelt as plain text
                self.tokens[token] = spelling.encode() if spelling in tokenizer.added_tokens else b""
        for token, spelling in special.items():
            self.tokens[token] = spelling.encode()

    def __call__(self, text: bytes) -> list[int]:
        """Tokenise text that a grammar forces."""
        return self._encode(text.decode())


def _special_tokens(tokenizer: Tokenizer, size: int) -> dict[int, str]:
    """Find the tokens that are never text to llguidance: control tokens, added ones such as <think>, and padding."""
    added = {
        token: spelling
        for spelling, token in tokenizer.added_tokens.items()
        if token in tokenizer.control_ids or spelling[0] + spelling[-1] == "<>"
    }
    return added | {token: f"<[{token}]>" for token in range(tokenizer.size, size)}
