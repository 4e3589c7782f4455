"""Turning text into token ids and back."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import tokenizers
from tokenizers import decoders, normalizers

from jiuzhang_cli.checkpoints.tokenizers.stand_ins import ControlFinder, StandInEncoder
from jiuzhang_cli.errors import ModelError, PastContext, UsageError

# Tokenising takes hundreds of bytes a character, so a long text is first counted in windows of this many characters.
WINDOW = 1 << 15
# The windows' count is not exact. A text is refused on it only when it passes the limit by this factor, and by
# this many tokens for each cut.
FAR_PAST = 1.25
TOKENS_PER_CUT = 64
# For the same reason, a text that is wanted whole is tokenised in pieces of about this many characters.
PIECE = 1 << 15
# Tokens are taken to depend on no more than this many characters on either side.
MARGIN = 512
CUTS_TRIED = 32
# Where a word ends.
CUT = re.compile(r"(?<=\w)(?=\W)")
# Fewer texts than this do not repay waking other threads.
FEWEST_IN_PARALLEL = 16
# A byte-level vocabulary writes each visible Latin-1 byte as itself, and numbers the others from 256 on.
VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
HIDDEN = sorted({*range(256)} - {*VISIBLE})
BYTE_OF = {chr(byte): byte for byte in VISIBLE} | {chr(256 + index): byte for index, byte in enumerate(HIDDEN)}


class Plain(NamedTuple):
    """Text from a user, in which a control token's spelling is ordinary text."""

    text: str


class Token(NamedTuple):
    """One token of a text."""

    spelling: str  # as the vocabulary has it
    start: int  # in the text's characters
    end: int


class Frame(NamedTuple):
    """What a tokenizer puts around one text, or a pair of them."""

    marks: list[list[int]]  # the ids before each text, and then those after the last
    has_types: bool  # whether the second text, and what follows it, is of type 1


class Tokenizer:
    """A checkpoint's tokenizer, which `loader.load_tokenizer` makes. Threads may share it.

    A control token is one that gives a prompt its structure, such as the end of a turn. They are the special tokens,
    and the `other_controls` that the checkpoint declares.
    """

    def __init__(
        self, backend: Any, special_tokens: dict[str, str], other_controls: Collection[str], origin: str
    ) -> None:
        self._backend = backend
        self._origin = origin
        added = backend.get_added_tokens_decoder()
        controls = {
            index: token.content for index, token in added.items() if token.special or token.content in other_controls
        }
        self._control_finder = ControlFinder(backend, controls)
        self.special_tokens = special_tokens  # the spellings of `bos_token` and the like
        self.added_tokens: dict[str, int] = {token.content: index for index, token in added.items()}
        self.control_ids: frozenset[int] = frozenset(controls)
        self.control_spellings: list[str] = list(controls.values())
        self.size: int = backend.get_vocab_size()

    def with_controls(self, spellings: Collection[str]) -> "Tokenizer":
        """Return a tokenizer in which these spellings are control tokens too, where they are added tokens."""
        further = {spelling for spelling in spellings if spelling in self.added_tokens} - set(self.control_spellings)
        if not further:
            return self
        return Tokenizer(self._backend, self.special_tokens, further.union(self.control_spellings), self._origin)

    def encode(self, text: str, add_special_tokens: bool = True, most_tokens: int | None = None) -> list[int]:
        """Encode a text in which control tokens are read. `add_special_tokens` adds any BOS and EOS.

        A text far past `most_tokens` is refused without tokenising all of it. Near the limit, the caller checks.
        """
        self.refuse_if_far_past(text, most_tokens)
        return list(self._encoding(text, add_special_tokens).ids)

    def encode_each(self, texts: list[str], in_parallel: bool) -> list[list[int]]:
        """Give each text's ids, with nothing added. The library's own threads may share many texts."""
        if not in_parallel or len(texts) < FEWEST_IN_PARALLEL:
            return [self._encoding(text).ids for text in texts]
        with self._encoding_faults():
            return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def frame(self, texts: int) -> Frame:
        """Find what goes around one text or a pair, by trying a word."""
        encoding = self._encoding("a", True) if texts == 1 else self._backend.encode_batch([("a", "a")])[0]
        marks: list[list[int]] = [[] for _ in range(texts + 1)]
        texts_begun = 0
        for index, text in zip(encoding.ids, encoding.sequence_ids, strict=True):
            if text is None:
                marks[texts_begun].append(index)
            else:
                texts_begun = text + 1
        return Frame(marks, any(encoding.type_ids))

    def lower_casing(self) -> "Tokenizer":
        """Give a tokenizer like this one, which first puts each text into lower case."""
        if getattr(self._backend.normalizer, "lowercase", False):
            return self
        backend = tokenizers.Tokenizer.from_str(self.to_json())
        later_rules = [backend.normalizer] if backend.normalizer else []
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *later_rules])
        return Tokenizer(backend, self.special_tokens, self.control_spellings, self._origin)

    def encode_pieces(self, pieces: Sequence[str | Plain], most_tokens: int | None = None) -> list[int]:
        """Encode the joined pieces, with no BOS or EOS added. No `Plain` piece is any part of a control token."""
        texts = [piece.text if isinstance(piece, Plain) else piece for piece in pieces]
        text = "".join(texts)
        self.refuse_if_far_past(text, most_tokens)
        is_plain = bytearray()
        for piece, piece_text in zip(pieces, texts, strict=True):
            is_plain += bytes([isinstance(piece, Plain)]) * len(piece_text)

        encoding = self._encoding(text)
        found = self._control_finder.spans(text, encoding)
        wanted = [span for span in found if not any(is_plain[span.start : span.end])]
        if len(wanted) == len(found):
            return list(encoding.ids)
        return self._stand_in_encoder.encode(text, wanted)

    def refuse_if_far_past(self, text: str, most_tokens: int | None) -> None:
        """Raise UsageError as soon as the count is clearly over the limit, so time and memory follow the limit."""
        if most_tokens is None or len(text) <= WINDOW:
            return
        counted = 0
        for start in range(0, len(text), WINDOW):
            counted += max(len(self._encoding(text[start : start + WINDOW])) - TOKENS_PER_CUT, 0)
            if counted > FAR_PAST * most_tokens:
                raise PastContext(
                    f"The prompt is more than {most_tokens} tokens, and the model takes no more than that. Shorten it."
                )

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=skip_special_tokens))

    def token_id(self, token: str) -> int | None:
        index: int | None = self._backend.token_to_id(token)
        return index

    def piece(self, token: int) -> str:
        """Give the token as the vocabulary spells it, which shows the bytes of one that is part of a character."""
        return str(self._backend.id_to_token(token) or "")

    def tokens(self, text: str) -> list[Token]:
        """List the text's tokens, with no BOS or EOS added."""
        encoding = self._encoding(text)
        spellings = map(self._backend.id_to_token, encoding.ids)
        return [Token(spelling, *span) for spelling, span in zip(spellings, encoding.offsets, strict=True)]

    def vocabulary(self) -> dict[str, int]:
        """Give every token's id, by its spelling. The caller must not change it."""
        ids: dict[str, int] = self._backend.get_vocab()
        return ids

    @property
    def is_byte_level(self) -> bool:
        """Say whether each character of a token's spelling stands for one byte."""
        return isinstance(self._backend.decoder, decoders.ByteLevel)

    def to_json(self) -> str:
        """Write the whole tokenizer in the format of tokenizer.json."""
        return str(self._backend.to_str())

    @cached_property
    def _stand_in_encoder(self) -> StandInEncoder:
        return StandInEncoder(self._backend, self._control_finder)

    def _encoding(self, text: str, add_special_tokens: bool = False) -> Any:
        with self._encoding_faults():
            return self._backend.encode(text, add_special_tokens=add_special_tokens)

    @contextmanager
    def _encoding_faults(self) -> Iterator[None]:
        try:
            yield
        except (TypeError, UnicodeError) as error:  # a lone surrogate
            raise UsageError("The prompt is not valid Unicode text.") from error
        except Exception as error:  # the library raises nothing narrower
            raise ModelError(f"The tokenizer of {self._origin} cannot encode this text: {error}.") from error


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


def word_counter(controls: Sequence[str], origin: str) -> Tokenizer:
    """Make a tokenizer for sizing a run of a model whose vocabulary is not at hand.

    Each word, run of punctuation and control token is one token. The ids mean nothing.
    """
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"word": 0}, unk_token="word"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.add_special_tokens(list(controls))
    return Tokenizer(backend, {}, (), origin)
