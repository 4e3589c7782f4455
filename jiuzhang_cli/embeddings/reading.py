"""From a text, or a pair of them, to the ids that an encoder reads."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from jiuzhang_cli.checkpoints.tokenizers.tokenizer import PIECE, Frame, Tokenizer, ids_in_pieces
from jiuzhang_cli.errors import ModelError, UsageError


class Tokens(NamedTuple):
    """One text or pair, as the encoder reads it."""

    ids: list[int]
    first_type: int  # the count of ids whose type is 0. The others' is 1.
    was_cut: bool


class Reader:
    """Tokenises texts, and holds them to the model's `limit`. `threads` may share the work."""

    def __init__(self, tokenizer: Tokenizer, limit: int, model: str, threads: int) -> None:
        self.tokenizer = tokenizer
        self.limit = limit
        self.model = model
        self.threads = threads

    def bodies(self, texts: Sequence[str]) -> Iterator[list[int]]:
        """Give each text's own ids. Of one that is far past the limit, give only the start."""
        short = iter(self.tokenizer.encode_each([text for text in texts if len(text) <= PIECE], self.threads > 1))
        for text in texts:
            yield next(short) if len(text) <= PIECE else self._start_of(text)

    def single(self, body: list[int], truncate: bool, what: str) -> Tokens:
        """Put the tokenizer's marks around a text. `what` names the text in a refusal."""
        before, after = self._single_frame.marks
        room = self._room(self._single_frame, len(body), truncate, what)
        ids = [*before, *body[:room], *after]
        if not ids:
            raise UsageError(f"{what} has no tokens, so it has no vector.")
        return Tokens(ids, len(ids), len(body) > room)

    def pair(self, first: list[int], second: list[int], truncate: bool, what: str) -> Tokens:
        """Put the marks around two texts. As in transformers, it is the longer one that loses tokens."""
        frame = self._pair_frame
        before, between, after = frame.marks
        room = self._room(frame, len(first) + len(second), truncate, what)
        half = (room + 1) // 2 if len(first) > len(second) else room // 2
        kept = first[: max(half, room - len(second))]
        opening = [*before, *kept, *between]
        ids = [*opening, *second[: room - len(kept)], *after]
        return Tokens(ids, len(opening) if frame.has_types else len(ids), len(first) + len(second) > room)

    def prompt_tokens(self, prompt: str) -> int:
        """Count the ids up to the end of a prompt."""
        before, _ = self._single_frame.marks
        return len(before) + len(next(self.bodies([prompt]))) if prompt else 0

    @cached_property
    def _single_frame(self) -> Frame:
        return self.tokenizer.frame(texts=1)

    @cached_property
    def _pair_frame(self) -> Frame:
        return self.tokenizer.frame(texts=2)

    def _room(self, frame: Frame, wanted: int, truncate: bool, what: str) -> int:
        """Count the ids that fit between the marks, and refuse more unless they may be cut."""
        room = self.limit - sum(map(len, frame.marks))
        if room < 1:
            raise ModelError(f"{self.model} has a limit of {self.limit} tokens, which leaves no room for a text.")
        if wanted > room and not truncate:
            raise UsageError(
                f"{what} is longer than the {self.limit:,} tokens that {self.model} reads. "
                "Split it, or cut it with `truncate`."
            )
        return room

    def _start_of(self, text: str) -> list[int]:
        ids: list[int] = []
        for piece in ids_in_pieces(self.tokenizer, text):
            ids += piece
            if len(ids) > self.limit:
                break
        return ids
