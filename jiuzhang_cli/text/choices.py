"""Answering with the likeliest of some given texts."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from jiuzhang_cli.checkpoints.tokenizers.tokenizer import Plain, Tokenizer
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.text.sampling import log_normaliser, token_logprob

# The most that the longer choices can take of a shorter one's chance, which keeps a logarithm finite.
LARGEST_SHARE = 1 - 1e-12


@dataclass(eq=False)
class Choices:
    texts: Sequence[str]
    ids: Sequence[tuple[int, ...]]
    logprobs: list[float] = field(default_factory=list)  # of each choice's tokens that have been weighed
    unweighed: deque[tuple[int, int]] = field(default_factory=deque)  # the other tokens, each as a choice and a place

    @classmethod
    def tokenised(cls, texts: Sequence[str], tokenizer: Tokenizer, continued: str) -> "Choices":
        """Tokenise the texts, and refuse any that are empty or alike.

        `continued` is the end of the raw text that the choices go on from, and is empty in a chat.
        """
        by_ids: dict[tuple[int, ...], str] = {}
        for text in texts:
            ids = continuing_ids(text, tokenizer, continued)
            if not ids:
                raise UsageError(f"`choice` {text[:40]!r} has no tokens.")
            if ids in by_ids:
                raise UsageError(f"`choice` {text[:40]!r} is the same as {by_ids[ids][:40]!r}. Drop one.")
            by_ids[ids] = text
        return cls(texts, list(by_ids))

    @cached_property
    def longest(self) -> int:
        return max(map(len, self.ids))

    def weigh(self, logits: np.ndarray) -> None:
        """Take the logits for every choice's first token, and after that for each of the `unweighed` in turn."""
        if self.unweighed:
            index, place = self.unweighed.popleft()
            self.logprobs[index] += token_logprob(logits, self.ids[index][place])
            return
        normaliser = log_normaliser(logits)
        self.logprobs = [float(logits[ids[0]]) - normaliser for ids in self.ids]
        self.unweighed.extend((index, place) for index, ids in enumerate(self.ids) for place in range(1, len(ids)))

    def likeliest(self) -> int:
        return int(np.argmax(shares(self.ids, self.logprobs)))

    def as_json(self) -> list[dict[str, object]]:
        pairs = zip(self.texts, shares(self.ids, self.logprobs), strict=True)
        return [{"text": text, "probability": probability} for text, probability in pairs]


def shares(choices: Sequence[tuple[int, ...]], logprobs: Sequence[float]) -> list[float]:
    """Compute the choices' chances, scaled to add up to 1.

    A choice that starts a longer one would always beat it. So it keeps only the chance of not going on as that one.
    """
    index_of = {ids: index for index, ids in enumerate(choices)}
    taken = np.zeros(len(choices))
    for index, ids in enumerate(choices):
        starts = (index_of.get(ids[:length]) for length in reversed(range(len(ids))))
        shorter = next((start for start in starts if start is not None), None)
        if shorter is not None:
            taken[shorter] += np.exp(logprobs[index] - logprobs[shorter])
    own = np.array(logprobs) + np.log1p(-taken.clip(max=LARGEST_SHARE))
    weights = np.exp(own - own.max())
    return list(map(float, weights / weights.sum()))


def continuing_ids(text: str, tokenizer: Tokenizer, continued: str) -> tuple[int, ...]:
    """Tokenise a text as it would follow `continued`, since some tokenizers add a space before a lone text."""
    before = tokenizer.encode_pieces([continued])
    joined = tokenizer.encode_pieces([continued, Plain(text)])
    is_clean_cut = joined[: len(before)] == before
    return tuple(joined[len(before) :] if is_clean_cut else tokenizer.encode_pieces([Plain(text)]))
