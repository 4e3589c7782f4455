"""Drafting with a head, which guesses from the main model's hidden state: the checkpoint's own, or an assistant.

A head has no pool. It works on the pages of the answer's own sequence, so it is shared, given up and read again with
them.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import pairwise
from time import perf_counter

import numpy as np

from jiuzhang_cli.checkpoints.parts import Part
from jiuzhang_cli.checkpoints.weight_files import TEXT, is_at_hand
from jiuzhang_cli.checkpoints.weights import StoredWeights
from jiuzhang_cli.engine.states import PAGE_TOKENS
from jiuzhang_cli.engine.weights import Weights
from jiuzhang_cli.errors import ModelError
from jiuzhang_cli.models.heads import ORDERING, Spans, with_spans
from jiuzhang_cli.models.text import WANTED_PREFIX
from jiuzhang_cli.text.answer import Answer, Foresight
from jiuzhang_cli.text.decoding import Decoding, SidePlans
from jiuzhang_cli.text.drafting import ADVICE, Record, likely_remaining
from jiuzhang_cli.text.lookahead import Costs, Guess, Timings
from jiuzhang_cli.text.model import AssistantModel
from jiuzhang_cli.text.pages import PagedSequence

# Until it has been timed, a guess is taken to cost this share of a one-row pass.
USUAL_COST = 0.1
# A head scores the first few slices of the vocabulary, and each other that holds this share of the recent text.
# If that makes too many, it leaves out those that hold least.
SLICE_IDS = 8192
FIRST_SLICES = 4
MOST_SLICES = 12
LEAST_SHARE = 0.005
RECENT_TOKENS = 512
# The logit of a token that was not scored.
UNSCORED = -1e9
# Until a head has been right in an answer, its trials may take this share of the answer's time.
TRIALS_SHARE = 0.015
# In one-row passes: a guess with its check, and loading the weights beside a quantised model, whose passes are quick.
TRIAL_COST = 0.3
LOADING_COST = 1.5

Outputs = Mapping[str, np.ndarray]


def spans_for(ids: list[int], vocabulary: int) -> Spans:
    """Choose the parts of the vocabulary that a text is likely to go on in.

    Common tokens mostly come first, but a language or a vocabulary's punctuation may lie anywhere.
    """
    recent = np.array(ids[-RECENT_TOKENS:])
    shares = np.bincount(recent // SLICE_IDS, minlength=FIRST_SLICES) / len(recent)
    shares[:FIRST_SLICES] = 1
    is_chosen = shares >= LEAST_SHARE
    is_chosen[np.argsort(-shares, kind="stable")[MOST_SLICES:]] = False
    edges = np.flatnonzero(np.diff(is_chosen, prepend=False, append=False)) * SLICE_IDS
    return tuple((start, end) for start, end in np.minimum(edges, vocabulary).reshape(-1, 2).tolist())


def can_afford_head(main: Decoding, answer: Answer) -> bool:
    """Say whether the answer may grow long enough for a head's first trial."""
    return _first_trial_cost(main) <= TRIALS_SHARE * answer.most_tokens


def _first_trial_cost(main: Decoding) -> float:
    """Charge a lone answer for loading the head. A shared pool's engine pays that only once, for all its answers."""
    if main.sizes.pages:
        return TRIAL_COST
    stated = main.model.source.stated_specs().values()
    is_quantised = main.model.session.options.quant != "none" or any(spec.is_packed for spec in stated)
    return TRIAL_COST + (LOADING_COST if is_quantised else 0)


class Head(ABC):
    """A head's plans, which all of an engine's answers share."""

    def __init__(self, main: Decoding, costs: Costs) -> None:
        self.main = main
        self.costs = costs
        self.vocabulary = main.model.architecture.vocabulary
        self._timings = Timings()
        self.trial_cost = _first_trial_cost(main)

    @property
    @abstractmethod
    def plans(self) -> SidePlans:
        """Give the plans that read the head's weights."""

    @abstractmethod
    def drafter_for(self, answer: Answer, sequence: PagedSequence) -> "HeadDrafter": ...

    @property
    def cost(self) -> float:
        return self.costs.of_guess(self._timings, USUAL_COST)

    def note_guess(self, seconds: float) -> None:
        self.trial_cost = TRIAL_COST
        self._timings.note(self.costs.passes, seconds)

    def logits(self, outputs: Outputs, ids: list[int]) -> np.ndarray:
        """Score a guess's outputs for the tokens that are likely after these `ids`, and stop at the last of those."""
        spans = spans_for(ids, self.vocabulary)
        make = partial(with_spans, self.plans.named["draft_logits"], spans)
        scores = self.plans.run_variant(spans, make, normed=outputs["normed"])["logits"].ravel()
        logits = np.full(spans[-1][1], UNSCORED, np.float32)
        for start, end in spans:
            logits[start:end], scores = np.split(scores, [end - start])
        return logits

    def tables(self, plan: str, sequence: PagedSequence, start: int, end: int) -> dict[str, np.ndarray] | None:
        """Give the tables of pages for a run on these positions, or None if the sequence does not hold them all."""
        tables = {}
        for pond in self.plans.named[plan].having("input"):
            name = pond.name.removeprefix(WANTED_PREFIX)
            if name in self.main.pool.shelves:
                row = self.main.pool.held_row(name, sequence, start if name == pond.name else end - 1, end)
                if row is None:
                    return None
                tables[pond.name] = row[None]
        return tables


class Probation:
    """Rations the guesses of a head that has not yet been right in this answer. A sound one is soon right."""

    def __init__(self, head: Head, answer: Answer) -> None:
        self.head = head
        self.answer = answer
        self.is_over = False
        self._guess: tuple[int, int] | None = None  # the index and token of a trial that has not been scored
        self._spent = 0.0  # in one-row passes

    def allows(self) -> bool:
        """Score the last trial, and say whether the answer is likely to be long enough to afford another."""
        if self._guess and not self.is_over:
            index, token = self._guess
            self.is_over = self.answer.ids[index : index + 1] == [token]
        self._guess = None
        length = len(self.answer.token_ids) + likely_remaining(self.answer)
        return self.is_over or self._spent + self.head.trial_cost <= TRIALS_SHARE * length

    def note_trial(self, token: int) -> None:
        """Note a guess at the answer's next token."""
        self._guess = len(self.answer.ids), token
        self._spent += self.head.trial_cost


class HeadDrafter(ABC):
    """Follows one answer for as long as that has one sequence. The engine shows it each run of the main model."""

    def __init__(self, head: Head, answer: Answer, sequence: PagedSequence) -> None:
        self.head = head
        self.answer = answer
        self.ids = answer.ids
        self.sequence = sequence
        self.record = Record()
        self.probation = Probation(head, answer)
        self.has_failed = False

    @abstractmethod
    def follow(self, hidden: np.ndarray) -> None:
        """Take the main model's states of the sequence's last tokens, which the next run will overwrite."""

    @abstractmethod
    def flush(self) -> None:
        """Finish any reading that it has put off, since the sequence is about to jump ahead or end."""

    @abstractmethod
    def first_guess(self) -> Outputs | None: ...

    @abstractmethod
    def next_guess(self, state: np.ndarray, guesses: list[int]) -> Outputs | None:
        """Go on from the `state` that gave the last of the guesses."""

    @property
    def cost(self) -> float:
        return self.head.cost

    def chance(self) -> float:
        chance = self.record.chance(self.ids)
        return chance if self.probation.allows() and not self.has_failed else 0.0

    def propose(self) -> Iterator[Guess]:
        start = perf_counter()
        foresight = Foresight(self.answer)
        guesses: list[int] = []
        outputs = self.first_guess()
        while outputs:
            logits = self.head.logits(outputs, self.ids)
            self.has_failed = not np.isfinite(logits).all()
            choice = None if self.has_failed else foresight.choose(logits)
            if choice is None:
                return
            token, confidence = choice
            if not guesses:
                self.probation.note_trial(token)
            self.head.note_guess(perf_counter() - start)
            guess = self.record.guess(len(self.ids) + len(guesses), token, confidence)
            yield guess if self.probation.is_over else Guess(token, confidence)  # with no benefit of the doubt
            start = perf_counter()
            guesses.append(token)
            outputs = self.next_guess(outputs["state"].copy(), guesses)

    def close(self) -> None:
        """Do nothing, since it holds no page of its own."""
        return


class MtpHead(Head):
    """A multi-token prediction head, which is part of the main model's checkpoint and has a cache of its own."""

    @property
    def plans(self) -> SidePlans:
        return self.main.side_plans

    def drafter_for(self, answer: Answer, sequence: PagedSequence) -> HeadDrafter:
        return MtpDrafter(self, answer, sequence)


class MtpDrafter(HeadDrafter):
    """Guesses with a checkpoint's own head.

    The head's cache has an entry for each token, made from its state and the id that came next. Entries are written a
    page's worth at a time, or when a guess needs them. A shared page has them already. Its last may have been made with
    another next id, which can cost only guesses.
    """

    def __init__(self, head: Head, answer: Answer, sequence: PagedSequence) -> None:
        super().__init__(head, answer, sequence)
        self._unread: list[np.ndarray] = []  # the states of the sequence's last tokens
        self._last: list[np.ndarray] = []  # that of the very last, once there is one

    def follow(self, hidden: np.ndarray) -> None:
        self._unread.append(hidden.copy())
        self._last = [hidden[-1:].copy()]
        if sum(map(len, self._unread)) >= PAGE_TOKENS:
            self.flush()

    def flush(self) -> None:
        self._read_all("draft_prefill", self._unread)

    def first_guess(self) -> Outputs | None:
        return self._read_all("draft", self._unread or self._last)

    def next_guess(self, state: np.ndarray, guesses: list[int]) -> Outputs | None:
        """Write the guess's entry where the true one will go. At the end of the sequence's last page it stops."""
        return self._read("draft", state[0], guesses[-1:], self.sequence.length + len(guesses) - 1)

    def _read_all(self, plan: str, pieces: list[np.ndarray]) -> Outputs | None:
        """Run a plan on the states of the sequence's last tokens, and give what it made of the very last."""
        if not pieces:
            return None
        states = np.concatenate(pieces)
        self._unread = []
        length = self.sequence.length
        first = length - len(states)
        next_ids = [*self.ids[first + 1 : length + 1], 0]  # a weighed choice ends with no next id
        most = self.head.plans.named[plan].pond["ids"].shape[1]
        # Runs end where pages do. Otherwise an interrupt between two would leave a full page's level too low.
        for start, end in pairwise([first, *range(first - first % PAGE_TOKENS + most, length, most), length]):
            chunk = slice(start - first, end - first)
            outputs = self._read(plan, states[chunk], next_ids[chunk], start)
        return outputs

    def _read(self, plan: str, states: np.ndarray, next_ids: list[int], start: int) -> Outputs | None:
        end = start + len(states)
        tables = self.head.tables(plan, self.sequence, start, end)
        if tables is None:
            return None
        inputs = {"ids": np.array([next_ids]), "positions": np.arange(start + 1, end + 1)[None, :, None]}
        state = self.head.plans.run(plan, states=states[None], **inputs, **tables)["state"].copy()
        return {"state": state, "normed": state}


class AssistantHead(Head):
    """A checkpoint of its own, which reads the main model's caches. Making one claims its share of the budget."""

    def __init__(self, main: Decoding, costs: Costs, model: AssistantModel) -> None:
        super().__init__(main, costs)
        source, session, assistant = model
        store = session.weights.store
        has_files = not (session.options.random_weights or (session.dry and not is_at_hand(source, TEXT)))
        if has_files:
            assistant = assistant.for_tensors(store.stored_names(source, TEXT))
        plans = assistant.plans(main.model.architecture, main.sizes._replace(has_head=True))
        parts = [Part(TEXT, plans, assistant.storage.unread)]
        self._plans = SidePlans(session, session.weights.load(source, parts, ADVICE)[0], main.caches, plans)
        self.centroids = assistant.centroids
        if self.centroids:
            self.ordering = self._ordering(store.opened(source, parts)[0]) if has_files else np.arange(self.vocabulary)

    def _ordering(self, weights: Weights) -> np.ndarray:
        assert isinstance(weights, StoredWeights)
        stored = weights.tensors.get(ORDERING)
        if stored and stored.spec.shape == (self.vocabulary,) and stored.spec.dtype in ("int64", "int32"):
            ordering = stored.buffer().numpy().astype(np.int64)
            if 0 <= ordering.min() <= ordering.max() < self.vocabulary:
                return ordering
        raise ModelError(f"{weights.origin}: {ORDERING} must list all {self.vocabulary:,} token ids, as integers.")

    @property
    def plans(self) -> SidePlans:
        return self._plans

    def drafter_for(self, answer: Answer, sequence: PagedSequence) -> HeadDrafter:
        return AssistantDrafter(self, answer, sequence)

    def logits(self, outputs: Outputs, ids: list[int]) -> np.ndarray:
        """Score the tokens of the centroids that score best, if it has centroids."""
        if not self.centroids:
            return super().logits(outputs, ids)
        best = np.argpartition(outputs["clusters"].ravel(), -self.centroids.chosen)[-self.centroids.chosen :]
        candidates = self.ordering.reshape(self.centroids.total, -1)[best].ravel()
        logits = np.full(self.vocabulary, UNSCORED, np.float32)
        logits[candidates] = self.plans.run("draft_logits", normed=outputs["normed"], ids=candidates)["logits"].ravel()
        return logits


class AssistantDrafter(HeadDrafter):
    """Guesses with an assistant, from the state that led to the answer's newest token and at that token's position."""

    _state: np.ndarray | None = None

    def follow(self, hidden: np.ndarray) -> None:
        self._state = hidden[None, -1:].copy()

    def flush(self) -> None:
        """Do nothing, since it puts nothing off."""

    def first_guess(self) -> Outputs | None:
        return None if self._state is None else self.next_guess(self._state, self.ids[-1:])

    def next_guess(self, state: np.ndarray, guesses: list[int]) -> Outputs | None:
        """Guess, except at the one position in each page at which its window reaches a page that has been dropped."""
        length = self.sequence.length
        tables = self.head.tables("draft", self.sequence, length - 1, length)
        if tables is None:
            return None
        embedded = self.head.main.side_plans.run("draft_embedding", ids=np.array([guesses[-1:]]))
        return self.head.plans.run("draft", states=state, positions=np.array([[[length]]]), **embedded, **tables)


def open_head(main: Decoding, costs: Costs) -> Head:
    """Open the head of a model that has one. The main model's weights need not be loaded yet."""
    if isinstance(draft := main.model.draft, AssistantModel):
        return AssistantHead(main, costs, draft)
    return MtpHead(main, costs)
