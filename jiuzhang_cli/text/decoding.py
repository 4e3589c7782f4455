"""A decoder's one plan, loaded with its pool of pages. A run feeds it tokens from any number of sequences at once."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jiuzhang_cli.engine.caches import Caches
from jiuzhang_cli.engine.paging import touch_ahead
from jiuzhang_cli.engine.scheduler import Stage
from jiuzhang_cli.models.text import WANTED_PREFIX, Sizes
from jiuzhang_cli.multimodal.prompts import PicturePlans, Pictures, SpliceInputs
from jiuzhang_cli.runtime.loading import unchanged
from jiuzhang_cli.text.model import MEMORY_ADVICE, TextModel
from jiuzhang_cli.text.pages import Growth, PagedSequence, PagePool


class Feed(NamedTuple):
    """One sequence's part of a run."""

    sequence: PagedSequence
    ids: Sequence[int]
    wanted: int = 1  # logits are given for this many of the last ids
    guesses: int = 0  # this many of the last ids may be taken back
    shift: int = 0  # from a token's index to its position, after any pictures

    @property
    def growth(self) -> Growth:
        return Growth(self.sequence, len(self.ids), self.guesses)


class Decoding:
    """Loads the plan when it is first needed. `advice` says what to do if it does not fit."""

    def __init__(self, model: TextModel, sizes: Sizes, advice: str = MEMORY_ADVICE) -> None:
        self.model = model
        self.sizes = sizes
        self.advice = advice
        self.scheduler = model.session.scheduler
        self.caches = Caches(is_sparse=True)
        self._pictures: PicturePlans | None = None  # the last to be encoded, which the budget counts too

    @property
    def is_loaded(self) -> bool:
        return "pool" in vars(self)

    @cached_property
    def pool(self) -> PagePool:
        return PagePool(self.stage)

    @cached_property
    def stage(self) -> Stage:
        stage = self._load(self._pictures)
        # A trace takes what memory rises by while kernels are linked for their code, so nothing may run beside that.
        if self.model.session.device.threads > 1 and self.scheduler.observer is None:
            touch_ahead(stage.plan, stage.storage)
        return stage

    def run(self, feeds: Sequence[Feed], name: str) -> np.ndarray:
        """Give a row of logits for each wanted token, which the next run overwrites. A trace shows the `name`.

        The pool must have room for the feeds, and must then be told how many of each one's tokens to accept.
        """
        return self._run(self.stage, name, feeds, {})

    def read(
        self, sequence: PagedSequence, ids: Sequence[int], wanted: int = 1, name: str = "prefill"
    ) -> Iterator[np.ndarray]:
        """Append ids to a lone sequence, a chunk at a time, and yield the logits after each of the last `wanted`."""
        first_wanted = len(ids) - wanted
        start = 0
        while start < len(ids):
            end = min(start + self.sizes.tokens, max(start, first_wanted) + self.sizes.logit_tokens, len(ids))
            count = max(end - max(start, first_wanted), 0)
            logits = self.run([Feed(sequence, ids[start:end], wanted=count or 1)], name)
            self.pool.advance(sequence, ids[start:end])
            yield from logits[:count]
            start = end

    def encode(self, pictures: Pictures) -> Sequence[SpliceInputs]:
        """Run the pictures' encoders. Where both do not fit, the decoder's weights make way until it next runs."""
        from jiuzhang_cli.multimodal.runner import Runner

        *encoders, decoder = self.model.parts(self.sizes, pictures.plans, self.advice)
        parts = [decoder, *encoders] if self.is_loaded else [*encoders, decoder]  # caches count from their part on
        placement = self.model.session.weights.fit(self.model.source, parts)
        if placement and placement.residency.way != "resident":
            vars(self).pop("stage", None)
        runner = Runner(self.model.source, self.model.session)
        runner.arrange(parts, unchanged, self.advice, may_keep=False)
        self._pictures = pictures.plans
        return pictures.encode(runner)

    def run_splice(
        self, feed: Feed, pictures: PicturePlans, positions: np.ndarray, encoded: SpliceInputs
    ) -> np.ndarray:
        """Feed a picture's tokens, which run whole, on a plan of just their count."""
        stage = self._load(pictures, spliced_tokens=len(feed.ids))
        return self._run(stage, "picture_prefill", [feed], {**encoded, "positions": positions[None]})

    def _load(self, pictures: PicturePlans | None, spliced_tokens: int = 0) -> Stage:
        """Load the main plan, or the one for a picture of so many tokens."""
        parts = self.model.parts(self.sizes, pictures, self.advice)
        weights = self.model.session.weights.load(self.model.source, parts, self.advice)[-1]
        main, *spliced = parts[-1].plans
        by_tokens = {plan.pond["ids"].shape[1]: plan for plan in spliced}
        return self.model.session.load(by_tokens[spliced_tokens] if spliced_tokens else main, weights, self.caches)

    def _run(self, stage: Stage, name: str, feeds: Sequence[Feed], given: SpliceInputs) -> np.ndarray:
        ids: list[int] = []
        positions: list[int] = []
        wanted: list[int] = []
        for feed in feeds:
            first_position = feed.sequence.length + feed.shift
            ids += feed.ids
            positions += range(first_position, first_position + len(feed.ids))
            wanted += range(len(ids) - feed.wanted, len(ids))
        inputs = {"ids": np.array([ids]), "positions": np.array([positions]), "wanted": np.array(wanted)}
        for axes in stage.plan.pond["positions"].shape[2:]:  # such as time, row and column, which text has alike
            inputs["positions"] = inputs["positions"][..., None].repeat(axes, axis=-1)
        for table, shelf in self.pool.shelves.items():
            rows = inputs[table] = np.array([shelf.row(feed.growth) for feed in feeds])
            if WANTED_PREFIX + table in stage.plan.pond:
                rows = inputs[WANTED_PREFIX + table] = rows.copy()
                rows[:, -2] = rows[:, -1] - [feed.wanted for feed in feeds]
        stage.name = name
        return np.asarray(self.scheduler.run(stage, **{**inputs, **given})["logits"].numpy()[0])
