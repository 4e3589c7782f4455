"""The logit lens: what the final norm and the head make of each layer's residual."""

from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np

from jiuzhang_cli.declared import Declared, option
from jiuzhang_cli.editing import edit_option
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.models.text import Sizes
from jiuzhang_cli.text.model import TextModel
from jiuzhang_cli.text.probing import Probe, one_token, pieces_of, prompt_ids, watching
from jiuzhang_cli.text.sampling import with_likeliest

if TYPE_CHECKING:
    from jiuzhang_cli.editing.language import Edit
    from jiuzhang_cli.text.editing import SequenceEdits

MOST_PAIRS = 5_000_000  # in one result
# The head reads this many residuals at once, whichever layers they come from.
CHUNK_TOKENS = 128


@dataclass(frozen=True, kw_only=True)
class LensOptions(Declared):
    raw: bool = option("Take the prompt as it is, with no chat template.", default=False)
    top: int = option("How many of the likeliest tokens to give.", "K", default=3, least=1)
    follow: str | None = option("Also give this token's chance and rank at each layer.", "TEXT")
    edit: "tuple[Edit, ...]" = edit_option()


@dataclass(frozen=True, kw_only=True)
class LensResult:
    """What each layer would answer, with the fields of `jz lens --json`."""

    model: str
    tokens: list[int]  # of the whole prompt, at whose end the lists by position also end
    layers: list[list[list[tuple[int, float]]]]  # by layer and position: the likeliest ids, with log-probabilities
    follow: dict[str, Any] | None  # its `token_id`, and by layer and position its `logprobs` and its `ranks` from 1
    pieces: dict[int, str]  # the text of each token that is named above
    edits: list[str] | None
    timings: dict[str, float]
    random_weights: bool

    def as_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


class Lens:
    """The logit lens on one prompt. Making one checks the prompt and the options, with no weight loaded.

    With `most_positions`, the result's lists by position cover only so many of the prompt's last tokens.
    """

    def __init__(self, model: TextModel, prompt: str, options: LensOptions, most_positions: int | None = None) -> None:
        self.model = model
        self.top = options.top
        self.ids = prompt_ids(model, prompt, options.raw)
        self.followed = None
        if options.follow is not None:
            self.followed = one_token(model, "follow", options.follow, self.ids, options.raw)
        self.watching = watching(model, self.ids, ["residual"], options.edit)
        _refuse_edits_of_the_head(model, self.watching)
        self.positions = min(len(self.ids), most_positions or len(self.ids))
        self.rows = len(self.watching.kept) * self.positions
        if self.top > model.architecture.vocabulary:
            raise UsageError(f"`top={self.top}` is more than the vocabulary of {model.architecture.vocabulary}.")
        if self.top * self.rows > MOST_PAIRS:
            raise UsageError(
                f"`top={self.top}` would give over {MOST_PAIRS:,} tokens. Lower it, or shorten the prompt."
            )

    def run(self, name: str, on_row: Callable[[], None] = lambda: None) -> LensResult:
        start = perf_counter()
        chunk = min(CHUNK_TOKENS, max(self.rows, len(self.ids)))
        probe = Probe(self.model, Sizes(chunk, len(self.ids), logit_tokens=chunk))
        ponds, _ = probe.read(self.ids, self.watching)
        (last,) = probe.plan.landmark[self.watching.kept[-1]].ponds
        head = probe.load_from(probe.plan, last)
        residuals = np.concatenate([pond[-self.positions :] for pond in ponds.values()])
        likeliest = []
        logprobs = []
        ranks = []
        for first in range(0, self.rows, chunk):
            rows = residuals[None, first : first + chunk]
            outputs = probe.decoding.scheduler.run(head, **{last: rows, "wanted": np.arange(rows.shape[1])})
            for logits in outputs["logits"].numpy()[0]:
                logprob, pairs = with_likeliest(logits, self.followed or 0, self.top)
                likeliest.append(pairs)
                if self.followed is not None:
                    logprobs.append(logprob)
                    ranks.append(1 + int(np.count_nonzero(logits > logits[self.followed])))
                on_row()

        def by_layer(rows: list[Any]) -> list[Any]:
            return [rows[first : first + self.positions] for first in range(0, self.rows, self.positions)]

        follow = None
        named = [*self.ids, *(token for pairs in likeliest for token, _ in pairs)]
        if self.followed is not None:
            follow = {"token_id": self.followed, "logprobs": by_layer(logprobs), "ranks": by_layer(ranks)}
            named.append(self.followed)
        return LensResult(
            model=name,
            tokens=self.ids,
            layers=by_layer(likeliest),
            follow=follow,
            pieces=pieces_of(self.model, named),
            edits=self.watching.texts or None,
            timings={"lens": perf_counter() - start},
            random_weights=self.model.session.options.random_weights,
        )


def _refuse_edits_of_the_head(model: TextModel, watched: "SequenceEdits") -> None:
    """Refuse an edit of a pond after the last residual, since the lens reads each layer with the head as it is."""
    plan = model.architecture.plan(Sizes(tokens=1, positions=1))
    written = [step.write for step in plan.steps]
    (last,) = plan.landmark[watched.kept[-1]].ponds
    of_the_head = written[written.index(last) + 1 :]
    for target in watched.targets:
        if target.pond in of_the_head:
            raise target.edit.refusal(f"{target.name} comes after the last layer, so the lens would not show it.")
