"""The drafters that an engine has: the lookup in the text, and a smaller model with the same vocabulary."""

from collections.abc import Iterator
from time import perf_counter

import numpy as np

from jiuzhang_cli.engine.memory import shared_bytes
from jiuzhang_cli.engine.states import PAGE_TOKENS
from jiuzhang_cli.errors import JzError
from jiuzhang_cli.models.text import Sizes
from jiuzhang_cli.text.answer import Answer, Foresight
from jiuzhang_cli.text.decoding import Decoding, Feed
from jiuzhang_cli.text.lookahead import DRAFT_ROWS, Costs, Drafter, Guess, Lookup, Timings, blended
from jiuzhang_cli.text.model import TextModel
from jiuzhang_cli.text.pages import common_length

# A draft model reads a text this many tokens at a step, so that it holds up no other answer for long.
CHUNK_TOKENS = 128
ADVICE = "Use a smaller `draft`, or `draft=none`."

# Reading a token of a prompt takes about this share of the time of a guess.
READING_SHARE = 0.125
# Drafts are taken to save this share of the time of an answer's remaining tokens, of which there may be this many.
USUAL_SAVING = 0.3
FEWEST_REMAINING = 32
FIRST_HIT_RATE = 0.7
# The newest guess's share of the hit rate.
RECENT_WEIGHT = 0.08
# Until a drafter has been right once, a miss leaves this share of its hit rate. The first hit restores it.
UNPROVEN_SHARE = 0.7
# A fallen hit rate is lifted for another trial after this many tokens, and then after ever more.
FIRST_REST = 48


def likely_remaining(answer: Answer) -> int:
    """Guess how many more tokens an answer will have: as many as it has already, within its limit."""
    written = len(answer.token_ids)
    return min(max(written, FEWEST_REMAINING), answer.most_tokens - written)


def _is_worth_reading(unread: int, cost: float, remaining: int) -> bool:
    """Say whether a draft model's guesses, at this cost, would repay its reading so many tokens first."""
    return unread * READING_SHARE * cost <= USUAL_SAVING * remaining


class Lookahead:
    """What an engine's answers share for guessing ahead. Making one refuses a `draft` that cannot be used."""

    def __init__(self, main: Decoding) -> None:
        session = main.model.session
        self.costs = Costs(measures=session.scheduler.observer is None)
        self.is_named = session.options.draft not in ("auto", "none")
        self.main = main
        self._is_open = False
        self.model: DraftModel | None = None
        if self.is_named:  # an alias's draft may need the network, so it waits for an answer that looks ahead
            self._open()

    def _open(self) -> None:
        if not self._is_open and isinstance(model := self.main.model.draft, TextModel):
            self.model = DraftModel(model, self.main, self.costs, self.is_named)
        self._is_open = True

    def is_worth_loading(self, answer: Answer) -> bool:
        """Say whether a draft model that is still to be loaded could ever find the answer's prompt worth reading."""
        self._open()
        if not self.model or self.model.is_loaded:
            return False
        most_remaining = max(answer.most_tokens // 2, FEWEST_REMAINING)
        return _is_worth_reading(len(answer.prompt_ids), self.model.estimated_cost(), most_remaining)

    def load(self) -> None:
        self._open()
        if self.model and not self.model.is_loaded and not self.model.load():
            self.model = None

    def drafters_for(self, answer: Answer) -> list[Drafter]:
        drafters: list[Drafter] = [Lookup(answer.ids, len(answer.prompt_ids))]
        if self.model and self.model.is_loaded and not answer.pictures:
            drafters.append(ModelDrafter(self.model, answer))
        return drafters

    def forget_holders(self) -> None:
        if self.model and self.model.decoding.is_loaded:
            self.model.decoding.pool.forget_holders()


class DraftModel:
    """A draft model's plan and pool, which all of an engine's answers share."""

    def __init__(self, model: TextModel, main: Decoding, costs: Costs, is_named: bool) -> None:
        positions = min(main.sizes.positions, model.architecture.context)
        pages = min(main.sizes.pages or positions, main.sizes.rows * -(-positions // PAGE_TOKENS))
        rows = main.sizes.rows
        sizes = Sizes(CHUNK_TOKENS, positions, rows, pages=pages, windows=rows, states=rows * (1 + DRAFT_ROWS))
        self.decoding = Decoding(model, sizes, ADVICE)
        self.main = main
        self.costs = costs
        self.is_named = is_named
        self.has_failed = False
        self._timings = Timings()
        self._usual_cost = 0.0

    @property
    def is_loaded(self) -> bool:
        return self._usual_cost > 0

    def load(self) -> bool:
        """Load the weights, and say whether there are any. Unless it was named, it must fit in spare memory."""
        model = self.decoding.model
        try:
            placement = model.fit(self.decoding.sizes)
            if not (self.is_named or (placement and placement.residency.way == "resident")):
                return False
            own, main = (shared_bytes([each.stage.plan], "weight") for each in (self.decoding, self.main))
        except JzError as error:
            self.give_up(error)
            return False
        self._usual_cost = own / main
        return True

    def give_up(self, error: JzError) -> None:
        """Raise the error of a draft that was named. Any other makes no more guesses, and costs only a note."""
        if self.is_named:
            raise error
        self.has_failed = True
        self.decoding.model.session.note(f"Going on without a draft model. {error}")

    def estimated_cost(self) -> float:
        """Give a guess's cost before any weight is loaded, taking each of them to be one byte."""
        plan = self.decoding.model.architecture.plan(Sizes(1, 1))
        own = sum(pond.spec.level for pond in plan.having("weight"))
        return own / shared_bytes([self.main.stage.plan], "weight")

    @property
    def cost(self) -> float:
        return self.costs.of_guess(self._timings, self._usual_cost)

    def note_guess(self, seconds: float) -> None:
        self._timings.note(self.costs.passes, seconds)


class Record:
    """How often a drafter's guesses for one answer are right, and how far its own confidence can be trusted."""

    def __init__(self) -> None:
        self.hit_rate = FIRST_HIT_RATE
        self._claimed = FIRST_HIT_RATE  # what its confidence promised for the same guesses
        self._pending: list[tuple[int, int, float]] = []  # each guess's index, token and promise
        self._last_guess = 0  # the index at which it last guessed
        self._rest = FIRST_REST
        self._has_hit = False

    def guess(self, index: int, token: int, confidence: float) -> Guess:
        """Note a guess, and weigh the confidence in it. An unsure model is right more often than it expects."""
        promise = 0.2 + 0.8 * confidence
        self._pending.append((index, token, promise))
        self._last_guess = index
        return Guess(token, min(promise * self.hit_rate / self._claimed, 0.99))

    def chance(self, ids: list[int]) -> float:
        """Score the last guesses against the answer's ids, up to the first miss, and give the hit rate."""
        for index, token, promise in self._pending:
            if index >= len(ids):
                break
            self._score(ids[index] == token, promise)
            if ids[index] != token:
                break
        self._pending = []
        if self._last_guess and len(ids) > self._last_guess + self._rest:
            self._last_guess = len(ids)
            self._rest *= 4
            self.hit_rate = max(self.hit_rate, FIRST_HIT_RATE / 2)
        return self.hit_rate

    def _score(self, is_hit: bool, promise: float) -> None:
        if self._has_hit:
            self.hit_rate = blended(self.hit_rate, is_hit, RECENT_WEIGHT)
            self._claimed = blended(self._claimed, promise, RECENT_WEIGHT)
        else:
            self.hit_rate = FIRST_HIT_RATE if is_hit else UNPROVEN_SHARE * self.hit_rate
            self._has_hit = is_hit


class ModelDrafter:
    """Follows one answer with a sequence of its own in the draft model's pool."""

    def __init__(self, model: DraftModel, answer: Answer) -> None:
        self.model = model
        self.answer = answer
        self.decoding = model.decoding
        self.pool = model.decoding.pool
        self.sequence = self.decoding.open(len(answer.ids))
        self.record = Record()
        self._fed: list[int] = []  # the guesses at its sequence's end
        self._has_failed = False

    @property
    def cost(self) -> float:
        return self.model.cost

    def chance(self) -> float:
        ids = self.answer.ids
        self._take_back_wrong_guesses()
        if self.decoding.is_long(len(ids)) != self.sequence.is_long:
            self.pool.close(self.sequence)
            self.sequence = self.decoding.open(len(ids))
        is_worth_reading = _is_worth_reading(len(ids) - self.sequence.length, self.cost, likely_remaining(self.answer))
        chance = self.record.chance(ids)
        return chance if is_worth_reading and not (self._has_failed or self.model.has_failed) else 0.0

    def propose(self) -> Iterator[Guess]:
        ids = self.answer.ids
        if len(ids) - self.sequence.length > DRAFT_ROWS:
            self.pool.catch_up(self.sequence, ids[:-1])
        unread = ids[self.sequence.length : self.sequence.length + CHUNK_TOKENS]
        logits = self._run(Feed(self.sequence, unread))
        if logits is None:
            return
        self.pool.advance(self.sequence, unread)
        if self.sequence.length < len(ids):
            return
        foresight = Foresight(self.answer)
        while choice := foresight.choose(logits):
            token, confidence = choice
            yield self.record.guess(self.sequence.length, token, confidence)
            logits = self._run(Feed(self.sequence, [token], guesses=1))
            if logits is None:
                return
            self.sequence.extend([token])
            self._fed.append(token)

    def close(self) -> None:
        self._take_back_wrong_guesses()
        self.pool.close(self.sequence)

    def _take_back_wrong_guesses(self) -> None:
        """Cut the sequence to what the answer has, less its last token, whose logits the next guess needs."""
        certain = self.sequence.length - len(self._fed)
        right = common_length(self._fed, self.answer.ids[certain:-1])
        if self._fed:
            self.pool.settle(self.sequence, certain + right)
        self._fed = []

    def _run(self, feed: Feed) -> np.ndarray | None:
        """Give the logits after the feed, or None if the draft model cannot take it."""
        vocabulary = self.decoding.model.architecture.vocabulary
        has_room = feed.growth.end <= self.decoding.sizes.positions and self.pool.has_room([feed.growth])
        if max(feed.ids) >= vocabulary or not has_room:
            return None
        start = perf_counter()
        try:
            (logits,) = self.decoding.run([feed], "draft" if len(feed.ids) <= DRAFT_ROWS else "draft_prefill")
        except JzError as error:
            self.model.give_up(error)
            return None
        if len(feed.ids) == 1:
            self.model.note_guess(perf_counter() - start)
        self._has_failed = not np.isfinite(logits).all()
        return None if self._has_failed else logits[: self.model.main.model.architecture.vocabulary]
