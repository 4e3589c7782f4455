"""How well a model predicts a text, and how far its predictions are from another model's."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from math import exp, fsum
from statistics import fmean
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jiuzhang_cli.checkpoints.tokenizers.tokenizer import ids_in_pieces, opening_ids
from jiuzhang_cli.declared import Declared, option
from jiuzhang_cli.editing import edit_option
from jiuzhang_cli.errors import ModelError, UsageError
from jiuzhang_cli.models.text import Sizes
from jiuzhang_cli.text.decoding import Decoding
from jiuzhang_cli.text.model import TextModel
from jiuzhang_cli.text.sampling import divergence, token_logprob

if TYPE_CHECKING:
    from jiuzhang_cli.editing.language import Edit
    from jiuzhang_cli.text.editing import SequenceEdits

LARGEST_EXPONENT = 709  # that a float64 can hold
MEMORY_ADVICE = "Lower `window`, or try a smaller model."
# A run holds a row of logits for each of its tokens.
CHUNK_TOKENS = 256


@dataclass(frozen=True, kw_only=True)
class ScoreOptions(Declared):
    """How a text is read: how it is cut up if it is too long to read at once, and with which edits."""

    window: int | None = option("Tokens read at once. Default: the model's context.", "N", least=4)
    overlap: int | None = option("Tokens that a window shares with the last. Default: a quarter.", "N", least=1)
    edit: "tuple[Edit, ...]" = edit_option()


@dataclass(frozen=True, kw_only=True)
class ScoreResult:
    """How well a model predicted a text, with the fields of `jz score --json`."""

    model: str
    tokens: int  # those scored, which are all but the first
    perplexity: float
    kl: float | None  # the mean over the tokens, in nats, from the reference's distribution
    top1_agreement: float | None  # the share of tokens at which both models find the same one likeliest
    reference_perplexity: float | None
    window: int
    overlap: int
    windows: int
    token_ids: Sequence[int]  # the first included
    token_logprobs: Sequence[float]
    timings: dict[str, float]
    random_weights: bool
    edits: list[str] | None = None

    def as_json(self) -> dict[str, Any]:
        lists = {"token_ids": list(self.token_ids), "token_logprobs": list(self.token_logprobs)}
        return {name: value for name, value in vars(self).items() if value is not None} | lists


class Window(NamedTuple):
    start: int
    first_scored: int
    end: int


class Scoring:
    """The scoring of one text. Making one tokenises it and checks it against the models, with no weight loaded."""

    def __init__(self, model: TextModel, text: str, options: ScoreOptions, reference: TextModel | None = None) -> None:
        self.model = model
        self.reference = reference
        self.opening = opening_ids(model.tokenizer)
        self.ids = _text_ids(model, text)
        if len(self.ids) < 2:
            raise UsageError("The text has fewer than two tokens, so there is nothing to score.")
        if max(self.ids) >= model.architecture.vocabulary:
            raise ModelError(f"The text has token {max(self.ids)}, which is outside the model's vocabulary.")
        context = model.architecture.context
        if reference:
            self._check_comparable(reference, text)
            context = min(context, reference.architecture.context)
        self.window = options.window or context
        self.overlap = options.overlap or max(self.window // 4, 1)
        if self.window > context:
            raise UsageError(f"`window={self.window}` is more than the context of {context} tokens.")
        if self.overlap + len(self.opening) >= self.window:
            raise UsageError(f"`overlap={self.overlap}` leaves nothing to score in a window of {self.window} tokens.")
        self.edits = self._checked_edits(options.edit) if options.edit else None

    @property
    def tokens(self) -> int:
        return len(self.ids) - 1

    def run(self, name: str, on_token: Callable[[], None] = lambda: None) -> ScoreResult:
        start = perf_counter()
        own_logits = self._logits(self.model, self.edits)
        reference_logits = self._logits(self.reference) if self.reference else None
        logprobs = array("d")
        reference_logprobs = array("d")
        divergences = array("d")
        agreements = 0
        for token, logits in zip(self.ids[1:], own_logits, strict=True):
            logprobs.append(token_logprob(logits, token))
            if reference_logits:
                exact = next(reference_logits)
                reference_logprobs.append(token_logprob(exact, token))
                kl, agrees = divergence(exact, logits)
                divergences.append(kl)
                agreements += agrees
            on_token()
        return ScoreResult(
            model=name,
            tokens=self.tokens,
            perplexity=_perplexity(logprobs),
            kl=fmean(divergences) if self.reference else None,
            top1_agreement=agreements / self.tokens if self.reference else None,
            reference_perplexity=_perplexity(reference_logprobs) if self.reference else None,
            window=self.window,
            overlap=self.overlap,
            windows=sum(1 for _ in self._windows()),
            token_ids=self.ids,
            token_logprobs=logprobs,
            timings={"score": perf_counter() - start},
            random_weights=self.model.session.options.random_weights,
            edits=self.edits.texts if self.edits else None,
        )

    def _checked_edits(self, edits: "tuple[Edit, ...]") -> "SequenceEdits":
        """Take the whole text as the prompt. Its last token is only predicted, and never read."""
        from jiuzhang_cli.editing.language import EVERY
        from jiuzhang_cli.text.editing import SequenceEdits

        length = min(self.window, len(self.ids))
        checked = SequenceEdits(self.model.architecture, edits, prompt_tokens=length, positions=length - 1)
        for target in checked.targets:
            if len(self.ids) > self.window and (target.is_by_token or target.edit.place.token != EVERY):
                raise target.edit.refusal("tokens are counted in one sequence, and the text needs several windows.")
        return checked

    def _check_comparable(self, reference: TextModel, text: str) -> None:
        has_other_size = reference.architecture.vocabulary != self.model.architecture.vocabulary
        if has_other_size or _text_ids(reference, text) != self.ids:
            raise UsageError(f"`reference` {reference.source.name} has other tokens, so it cannot be compared.")

    def _windows(self) -> Iterator[Window]:
        """Cut the text into windows that score every token but the first once. Each is read after its own BOS."""
        window = Window(len(self.opening), 1, min(self.window, len(self.ids)))
        yield window
        while window.end < len(self.ids):
            start = window.end - self.overlap
            window = Window(start, window.end, min(start + self.window - len(self.opening), len(self.ids)))
            yield window

    def _logits(self, model: TextModel, edits: "SequenceEdits | None" = None) -> Iterator[np.ndarray]:
        """Yield the logits that predict each scored token. Each row is good until the next is taken."""
        positions = min(self.window, len(self.ids))
        chunk = min(positions, CHUNK_TOKENS)
        decoding = Decoding(model, Sizes(chunk, positions, logit_tokens=chunk), MEMORY_ADVICE)
        decoding.use_editor(edits.editor if edits else None)
        for window in self._windows():
            ids = [*self.opening, *self.ids[window.start : window.end]]
            scored = window.end - window.first_scored
            sequence = decoding.open(len(ids))
            yield from decoding.read(sequence, ids[:-1], wanted=scored, edits=edits)
            decoding.pool.close(sequence)


def _text_ids(model: TextModel, text: str) -> "array[int]":
    tokenizer = model.tokenizer
    return array("i", chain(opening_ids(tokenizer), chain.from_iterable(ids_in_pieces(tokenizer, text))))


def _perplexity(logprobs: Sequence[float]) -> float:
    return exp(min(-fsum(logprobs) / len(logprobs), LARGEST_EXPONENT))
