"""Tokenising a long text a piece at a time, since doing it at once takes hundreds of bytes for each character."""

import re
from collections.abc import Iterator
from itertools import islice

from jiuzhang_cli.checkpoints.tokenizers.tokenizer import Tokenizer

PIECE = 1 << 15
# Tokens are taken to depend on no more than this many characters on either side.
MARGIN = 512
CUTS_TRIED = 32
# Where a word ends.
CUT = re.compile(r"(?<=\w)(?=\W)")


def ids_in_pieces(tokenizer: Tokenizer, text: str) -> Iterator[list[int]]:
    """Yield the text's ids a piece at a time, with no BOS or EOS added. Together they are those of the whole text."""
    start = 0
    while start < len(text):
        end = _clean_cut(tokenizer, text, start + PIECE)
        lead = max(start - MARGIN, 0)
        yield _ids(tokenizer, text[lead:end])[len(_ids(tokenizer, text[lead:start])) :]
        start = end


def opening_ids(tokenizer: Tokenizer) -> list[int]:
    """List the ids that the tokenizer puts before every text, such as a BOS."""
    wrapped = tokenizer.encode("a")
    return wrapped[: wrapped.index(_ids(tokenizer, "a")[0])]


def _clean_cut(tokenizer: Tokenizer, text: str, earliest: int) -> int:
    """Find a place where the tokens before do not change with the text after, or else return the text's end."""
    for start in range(earliest, len(text), PIECE):
        for match in islice(CUT.finditer(text, start, start + PIECE), CUTS_TRIED):
            cut = match.start()
            lead = max(cut - MARGIN, 0)
            before = _ids(tokenizer, text[lead:cut])
            if _ids(tokenizer, text[lead : cut + MARGIN])[: len(before)] == before:
                return cut
    return len(text)


def _ids(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False)
