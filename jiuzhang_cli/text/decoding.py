"""Feeding tokens to a decoder's plans, and keeping count of what their caches hold."""

import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise

import numpy as np

from jiuzhang_cli.engine.scheduler import Scheduler, Stage
from jiuzhang_cli.multimodal.prompts import Splice, SpliceInputs
from jiuzhang_cli.text.lookahead import DRAFT_ROWS


class Decoding:
    """Sequences that decode together, each in its own cache slot. Logits are good until the next run.

    The stages share their caches. The first one decodes, and a prompt goes to the smallest that takes it whole.
    `draft_stage` gives one that checks drafts, and `score_stage` one with logits for all its tokens. Most answers need
    neither, so they are loaded on first use.
    `spliced_stages` take a picture's tokens, and are known by how many.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        stages: Sequence[Stage],
        draft_stage: Callable[[], Stage] | None = None,
        spliced_stages: Mapping[int, Stage] | None = None,
        score_stage: Callable[[], Stage] | None = None,
    ) -> None:
        self.scheduler = scheduler
        self.stages = stages
        self.draft_stage = draft_stage
        self.score_stage = score_stage
        self.spliced_stages = spliced_stages or {}
        self.stage = stages[0]
        self.caches = self.stage.caches
        self.slot_count = self.stage.plan.pond["rows"].shape[0]
        self.lengths = np.zeros(self.slot_count, np.int64)  # the tokens in each slot
        self.shifts = np.zeros(self.slot_count, np.int64)  # from a token's index to its position, after any pictures
        self._position_axes = self.stage.plan.pond["positions"].shape[2:]  # such as (3,) for time, row and column
        scheduler.prepare(self.stage, **self._inputs([[0]] * self.slot_count, range(self.slot_count)))

    @property
    def checks_drafts(self) -> bool:
        return self.draft_stage is not None and self.caches.can_rewind

    def stage_for(self, prompt_length: int) -> Stage:
        """A prompt that is too long for every stage goes through the largest in chunks."""
        return next((stage for stage in self.stages if _most_tokens(stage) >= prompt_length), self.stages[-1])

    def empty(self, slot: int) -> None:
        self.caches.empty(slot)
        self.lengths[slot] = 0
        self.shifts[slot] = 0

    def rewind(self, slot: int, length: int) -> None:
        """The slot's next tokens will overwrite any after its first `length`."""
        self.lengths[slot] = length

    def fork(self, source: int, target: int, length: int) -> None:
        """The target slot holds the source's first `length` tokens, for a prefill to go on from."""
        self.caches.share(source, target, length)
        self.lengths[target] = length

    def prefill(
        self,
        ids: Sequence[int],
        slot: int = 0,
        known: int = 0,
        splices: Sequence[Splice] = (),
        encoded: Sequence[SpliceInputs] = (),
        until: int | None = None,
    ) -> np.ndarray:
        """The logits after the last token. The slot already holds the first `known` tokens, and loses any more.

        `known` does not end inside a splice. `encoded` has each splice's inputs, unless the slot holds them all.
        With `until`, which lies past the splices, it stops after so many tokens, on the kernels of the whole prompt.
        """
        if not (known or self.caches.can_rewind):
            self.caches.empty(slot)
        self.lengths[slot] = known
        self.shifts[slot] = 0
        for index, splice in enumerate(splices):
            if splice.start >= known:
                self._read_text(ids, splice.start, slot)
                stage = self.spliced_stages[splice.end - splice.start]
                inputs = {**encoded[index], "positions": splice.positions[None]}
                self._run(stage, "picture_prefill", [ids[splice.start : splice.end]], [slot], inputs)
            self.shifts[slot] = splice.next_position - splice.end
        logits = self._read_text(ids, until or len(ids), slot)
        assert logits is not None
        return np.asarray(logits[0, -1])

    def logits_at(self, ids: Sequence[int], positions: Sequence[int], slot: int = 0) -> Iterator[np.ndarray]:
        """Fills the slot anew, and gives the logits after the token at each of these rising positions."""
        assert self.score_stage
        stage = self.score_stage()
        self.empty(slot)
        start = 0
        wanted = deque(positions)
        while wanted:
            end = min(start + _most_tokens(stage), positions[-1] + 1)
            logits = self._run(stage, "prefill", [ids[start:end]], [slot])[0]
            while wanted and wanted[0] < end:
                yield logits[wanted.popleft() - end]
            start = end

    def advance(self, tokens: int | Sequence[int], slots: Sequence[int] | None = None) -> np.ndarray:
        """One more token in each of these slots, or in all of them, and a row of logits for each."""
        slots = range(self.slot_count) if slots is None else slots
        each = [tokens] * len(slots) if isinstance(tokens, int) else tokens
        return self._run(self.stage, "decode", [[token] for token in each], slots)[:, -1]

    def look_ahead(self, tokens: Sequence[int], slot: int) -> np.ndarray:
        """Several more tokens in one slot, and the logits after each.

        Each token is a row of its own, one position past the row before. So it runs on decoding's kernels, and its
        logits have the very bits that `advance` would give. `rewind` takes back those that were wrong.
        """
        assert self.draft_stage
        return self._run(self.draft_stage(), "lookahead", [[token] for token in tokens], [slot] * len(tokens))[:, -1]

    def logits_after(self, tokens: Sequence[int], slot: int) -> Iterator[np.ndarray]:
        """Appends a few tokens on decoding's kernels, and gives the logits after each."""
        if not self.checks_drafts:
            yield from (self.advance(token, [slot])[0] for token in tokens)
            return
        for start in range(0, len(tokens), DRAFT_ROWS):
            yield from self.look_ahead(tokens[start : start + DRAFT_ROWS], slot)

    @contextmanager
    def trying(self, slot: int, most_tokens: int = sys.maxsize) -> Iterator[None]:
        """The tokens that the block appends to the slot are taken back."""
        length = self.lengths[slot]
        try:
            with self.caches.trying(slot, most_tokens):
                yield
        finally:
            self.lengths[slot] = length

    def _read_text(self, ids: Sequence[int], until: int, slot: int) -> np.ndarray | None:
        """Appends what the slot lacks of the first `until` ids, and gives the last run's logits."""
        stage = self.stage_for(len(ids))
        logits = None
        for start, end in pairwise(_cuts(int(self.lengths[slot]), until, _most_tokens(stage))):
            logits = self._run(stage, "prefill", [ids[start:end]], [slot])
        return logits

    def _run(
        self,
        stage: Stage,
        name: str,
        ids: Sequence[Sequence[int]],
        slots: Sequence[int],
        spliced: SpliceInputs | None = None,
    ) -> np.ndarray:
        stage.name = name
        inputs = self._inputs(ids, slots)
        logits = self.scheduler.run(stage, **{**inputs, **(spliced or {})})["logits"].numpy()
        for slot, length in inputs["rows"].tolist():
            self.lengths[slot] = length
        return logits

    def _inputs(self, ids: Sequence[Sequence[int]], slots: Sequence[int]) -> dict[str, np.ndarray]:
        """The plan's inputs for appending each list of ids to its slot, in order."""
        tokens = np.array(ids, np.int64)
        count = tokens.shape[1]
        earlier_rows = np.array([slots[:row].count(slot) for row, slot in enumerate(slots)])
        lengths = self.lengths[slots] + count * earlier_rows
        positions = (lengths + self.shifts[slots])[:, None] + np.arange(count)
        if self._position_axes:  # text has the same position on each
            positions = positions[..., None].repeat(self._position_axes[0], axis=-1)
        rows = np.empty((len(slots), 2), np.int64)
        rows[:, 0] = slots
        rows[:, 1] = lengths + count
        return {"ids": tokens, "positions": positions, "rows": rows}


def _most_tokens(stage: Stage) -> int:
    return stage.plan.pond["ids"].shape[1]


def _cuts(start: int, end: int, chunk: int) -> list[int]:
    """Where to cut tokens into chunks. The last is never a lone token, which would run on decoding's kernels."""
    cuts = [*range(start, end, chunk), end]
    if len(cuts) > 2 and end - cuts[-2] == 1 and chunk > 2:
        cuts[-2] -= 1
    return cuts
