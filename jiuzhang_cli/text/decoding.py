"""A decoder's one plan, loaded with its pool of pages. A run feeds it tokens from any number of sequences at once."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jiuzhang_cli.checkpoints.weight_files import TEXT, is_at_hand
from jiuzhang_cli.engine.buffers import Buffer
from jiuzhang_cli.engine.caches import Caches
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.engine.scheduler import Stage
from jiuzhang_cli.engine.streaming import touch_ahead
from jiuzhang_cli.engine.weights import Weights
from jiuzhang_cli.errors import ModelError
from jiuzhang_cli.models.text import IS_LONG, WANTED_PREFIX, Sizes, longest_short_text
from jiuzhang_cli.multimodal.prompts import PicturePlans, Pictures, SpliceInputs
from jiuzhang_cli.runtime.loading import unchanged
from jiuzhang_cli.runtime.session import Session
from jiuzhang_cli.text.model import MEMORY_ADVICE, TextModel
from jiuzhang_cli.text.pages import Growth, PagedSequence, PagePool

if TYPE_CHECKING:
    from jiuzhang_cli.text.editing import SequenceEdits, TextEditor

# So many variants of side plans stay loaded.
MOST_VARIANTS = 32


class Feed(NamedTuple):
    """One sequence's part of a run."""

    sequence: PagedSequence
    ids: Sequence[int]
    wanted: int = 1  # logits are given for this many of the last ids
    guesses: int = 0  # this many of the last ids may be taken back
    shift: int = 0  # from a token's index to its position, after any pictures
    edits: "SequenceEdits | None" = None  # whose editor the decoding must be using

    @property
    def growth(self) -> Growth:
        return Growth(self.sequence, len(self.ids), self.guesses)


class SidePlans:
    """Small plans that run on a decoder's caches. Each is loaded when it is first needed."""

    def __init__(self, session: Session, weights: Weights, caches: Caches, plans: Sequence[Plan]) -> None:
        self.session = session
        self.weights = weights
        self.caches = caches
        self.named = {plan.stage: plan for plan in plans}
        self._stages: dict[str, Stage] = {}
        self._variants: dict[Hashable, Stage] = {}  # the most recently used comes last

    def stage(self, name: str) -> Stage:
        if name not in self._stages:
            self._stages[name] = self.session.load(self.named[name], self.weights, self.caches)
        return self._stages[name]

    def cache_fillers(self) -> list[Stage]:
        """Load the plan that fills a head's own cache, if there is one."""
        return [self.stage(name) for name in self.named if name == "draft_prefill"]

    def run(self, name: str, /, **inputs: np.ndarray) -> dict[str, np.ndarray]:
        """Give a plan's outputs, which its next run overwrites."""
        return self._run(self.stage(name), inputs)

    def run_variant(self, key: Hashable, make: Callable[[], Plan], **inputs: np.ndarray) -> dict[str, np.ndarray]:
        """Run a plan that is made on demand, and that needs no more memory than one of the named ones."""
        stage = self._variants.pop(key, None) or self.session.load(make(), self.weights, self.caches)
        self._variants[key] = stage
        if len(self._variants) > MOST_VARIANTS:
            del self._variants[next(iter(self._variants))]
        return self._run(stage, inputs)

    def _run(self, stage: Stage, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {name: output.numpy() for name, output in self.session.scheduler.run(stage, **inputs).items()}


class Decoding:
    """A decoder's plan and its pool of pages, loaded when first needed.

    `advice` says what to do if they do not fit.
    """

    def __init__(self, model: TextModel, sizes: Sizes, advice: str = MEMORY_ADVICE) -> None:
        self.model = model
        self.sizes = sizes
        self.advice = advice
        self.scheduler = model.session.scheduler
        self.caches = Caches(is_sparse=True)
        self.editor: TextEditor | None = None
        self._pictures: PicturePlans | None = None  # the last to be encoded, which the budget counts too
        self._planned = sizes  # which also say whether it has a head
        self._outputs: Mapping[str, Buffer] = {}  # of the last run

    @property
    def is_loaded(self) -> bool:
        return "pool" in vars(self)

    @property
    def has_head(self) -> bool:
        return self._planned.has_head

    def plan_for_head(self) -> None:
        """Have the plan serve the model's head, if it has one. Unless that was named, it must fit in spare memory."""
        if self.has_head or "_loaded" in vars(self) or self.is_loaded or not self.model.has_head:
            return
        sizes = self.sizes._replace(has_head=True)
        if self.model.draft or self._stays_resident(sizes):
            self._planned = sizes

    def _stays_resident(self, sizes: Sizes) -> bool:
        """Size the very plans that would be loaded, where their files are here, so that those are built only once."""
        if not is_at_hand(self.model.source, TEXT):
            return self.model.stays_resident(sizes)
        placement = self.model.session.weights.fit(self.model.source, self.model.parts(sizes, None, self.advice))
        return placement is not None and placement.residency.way == "resident"

    @cached_property
    def pool(self) -> PagePool:
        """Make the pool. A head's own cache has the same pages as the decoder's."""
        return PagePool(self.stage, *self.side_plans.cache_fillers())

    @property
    def stage(self) -> Stage:
        return self._loaded[0]

    @property
    def side_plans(self) -> SidePlans:
        """Give the plans for a head that read the decoder's weights."""
        return self._loaded[1]

    @cached_property
    def _loaded(self) -> tuple[Stage, SidePlans]:
        stage, side_plans = self._load_main()
        self._planned = self.sizes._replace(has_head=bool(side_plans.named))
        # A trace takes what memory rises by while kernels are linked for their code, so nothing may run beside that.
        if self.model.session.device.threads > 1 and self.scheduler.observer is None:
            touch_ahead(stage.plan, stage.storage)
        return stage, side_plans

    def is_using(self, editor: "TextEditor | None") -> bool:
        return (editor and editor.identity) == (self.editor and self.editor.identity)

    def use_editor(self, editor: "TextEditor | None") -> None:
        """Have later runs take these edits, or none. The plan is then loaded anew, and the pool stays."""
        if not self.is_using(editor):
            vars(self).pop("_loaded", None)
            self._outputs = {}
            self.editor = editor

    def is_long(self, tokens: int) -> bool:
        """Say whether a text of so many tokens takes the model's frequencies for long texts."""
        return tokens > longest_short_text(self.model.architecture)

    def open(self, tokens: int) -> PagedSequence:
        """Open an empty sequence, in which to read a text of so many tokens."""
        return self.pool.open(self.is_long(tokens))

    def run(self, feeds: Sequence[Feed], name: str) -> np.ndarray:
        """Give a row of logits for each wanted token, which the next run overwrites. A trace shows the `name`.

        The pool must have room for the feeds, and must then be told how many of each one's tokens to accept.
        """
        return self.run_stage(self.stage, name, feeds, {})

    def hidden_states(self, feeds: Sequence[Feed]) -> list[np.ndarray]:
        """Give each feed's states in the run that has just ended: of all its tokens, or else of the wanted ones."""
        hidden = self._outputs["hidden"].numpy()[0]
        counts = [len(feed.ids) for feed in feeds]
        if len(hidden) != sum(counts):
            counts = [feed.wanted for feed in feeds]
        return [hidden[end - count : end] for count, end in zip(counts, accumulate(counts), strict=True)]

    def furthest_end(self, start: int, first_wanted: int, beside: int = 0) -> int:
        """Give how far one run can read from `start`, when it also decodes so many tokens of other sequences."""
        return min(start + self.sizes.tokens, max(start, first_wanted) + self.sizes.logit_tokens) - beside

    def read(
        self,
        sequence: PagedSequence,
        ids: Sequence[int],
        wanted: int = 1,
        name: str = "prefill",
        edits: "SequenceEdits | None" = None,
    ) -> Iterator[np.ndarray]:
        """Append ids to a lone sequence, a chunk at a time, and yield the logits after each of the last `wanted`."""
        first_wanted = len(ids) - wanted
        start = 0
        while start < len(ids):
            end = min(self.furthest_end(start, first_wanted), len(ids))
            count = max(end - max(start, first_wanted), 0)
            logits = self.run([Feed(sequence, ids[start:end], wanted=count or 1, edits=edits)], name)
            if edits:
                edits.editor.raise_failure()
            self.pool.advance(sequence, ids[start:end])
            yield from logits[:count]
            start = end

    def encode(self, pictures: Pictures) -> Sequence[SpliceInputs]:
        """Run the pictures' encoders. Where both do not fit, the decoder's weights make way until it next runs."""
        from jiuzhang_cli.multimodal.runner import Runner

        *encoders, decoder = self.model.parts(self._planned, pictures.plans, self.advice)
        parts = [decoder, *encoders] if self.is_loaded else [*encoders, decoder]  # caches count from their part on
        placement = self.model.session.weights.fit(self.model.source, parts)
        if placement and placement.residency.way != "resident":
            vars(self).pop("_loaded", None)
        runner = Runner(self.model.source, self.model.session)
        runner.arrange(parts, unchanged, self.advice, may_keep=False)
        self._pictures = pictures.plans
        return pictures.encode(runner)

    def run_splice(
        self, feed: Feed, pictures: PicturePlans, positions: np.ndarray, encoded: SpliceInputs
    ) -> np.ndarray:
        """Feed a picture's tokens, which run whole, on a plan of just their count."""
        stage, _ = self._load(pictures, spliced_tokens=len(feed.ids))
        return self.run_stage(stage, "picture_prefill", [feed], {**encoded, "positions": positions[None]})

    def _load_main(self) -> tuple[Stage, SidePlans]:
        """Load the main plan. A head that nobody named is left out if its tensors turn out to be unsound."""
        if not self.has_head or self.model.draft:
            return self._load(self._pictures)
        self.model.parts(self._planned, self._pictures, self.advice)  # a download that fails is no fault of the head
        try:
            return self._load(self._pictures)
        except ModelError as error:
            self._planned = self.sizes
            loaded = self._load(self._pictures)
            self.model.session.note(f"Going on without the model's head for drafts. {error}")
            return loaded

    def _load(self, pictures: PicturePlans | None, spliced_tokens: int = 0) -> tuple[Stage, SidePlans]:
        """Load the main plan, or the one for a picture of so many tokens."""
        session = self.model.session
        parts = self.model.parts(self._planned, pictures, self.advice)
        if self.editor:
            parts[-1] = replace(parts[-1], plans=[self.editor.edited(plan) for plan in parts[-1].plans])
        weights = session.weights.load(self.model.source, parts, self.advice)[-1]
        main, *others = parts[-1].plans
        by_tokens = {plan.pond["ids"].shape[1]: plan for plan in others if plan.stage == main.stage}
        stage = session.load(by_tokens[spliced_tokens] if spliced_tokens else main, weights, self.caches)
        return stage, SidePlans(session, weights, self.caches, [plan for plan in others if plan.stage != main.stage])

    def run_stage(self, stage: Stage, name: str, feeds: Sequence[Feed], given: SpliceInputs) -> np.ndarray:
        """Run any variant of the plan on these caches, as `run` does. `given` has the inputs that it adds."""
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
        if IS_LONG in stage.plan.pond:
            inputs[IS_LONG] = np.array([[feed.sequence.is_long for feed in feeds for _ in feed.ids]], np.int64)
        for table, shelf in self.pool.shelves.items():
            rows = inputs[table] = np.array([shelf.row(feed.growth) for feed in feeds])
            if WANTED_PREFIX + table in stage.plan.pond:
                rows = inputs[WANTED_PREFIX + table] = rows.copy()
                rows[:, -2] = rows[:, -1] - [feed.wanted for feed in feeds]
        stage.name = name
        edited = [feed.edits.fed(feed.sequence.length, len(feed.ids), feed.wanted) for feed in feeds if feed.edits]
        if self.editor and edited:
            self._outputs = self.editor.run(self.scheduler, stage, {**inputs, **given}, edited)
        else:
            self._outputs = self.scheduler.run(stage, **{**inputs, **given})
        return np.asarray(self._outputs["logits"].numpy()[0])
