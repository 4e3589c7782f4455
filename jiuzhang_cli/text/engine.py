"""The one text loop. Requests join and leave between steps, and a lone request is a batch of one."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from time import perf_counter
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jiuzhang_cli.errors import JzError, Shortfall
from jiuzhang_cli.text.answer import Answer
from jiuzhang_cli.text.beginning import begin_answer
from jiuzhang_cli.text.capacity import SMALLEST_CAPACITY
from jiuzhang_cli.text.model import TextModel
from jiuzhang_cli.text.request import TextRequest
from jiuzhang_cli.text.result import TextResult
from jiuzhang_cli.text.slots import Slots, exact_capacity, roomy_capacity

if TYPE_CHECKING:
    from jiuzhang_cli.text.prompt_cache import PromptCache

# Past this many answers at once, a step is bound by arithmetic, and more of them only take memory.
MOST_SLOTS = 16


@dataclass(eq=False)
class Ticket:
    """A request that the engine has taken. It ends with a `result` or an `error`, unless it is cancelled."""

    answer: Answer
    result: TextResult | None = None
    error: JzError | None = None
    shared_tokens: int = 0
    timings: dict[str, float] = field(default_factory=dict)
    decoding_since: float = 0.0
    is_cancelled: bool = False

    @property
    def is_finished(self) -> bool:
        return self.result is not None or self.error is not None


class Delta(NamedTuple):
    """What one step added to one request."""

    ticket: Ticket
    text: str  # what became certain, which may be nothing


class TextEngine:
    """Decodes up to `most_slots` requests together, and keeps its plans and cached prompts for later ones.

    With `exact_sizes`, plans have no room to spare, which suits a single request, as does a `prompt_cache`.
    Otherwise caches start with room for `fewest_positions` tokens. One thread may use an engine at a time.

    With `keeps_answers`, a prompt that repeats an earlier answer does not read it again. Decoding's kernels round
    differently from a prompt's, so results then depend a little on earlier requests. That suits only a conversation.
    """

    def __init__(
        self,
        model: TextModel,
        name: str,
        most_slots: int = 1,
        exact_sizes: bool = False,
        fewest_positions: int = 0,
        prompt_cache: "PromptCache | None" = None,
        keeps_answers: bool = False,
    ) -> None:
        self.model = model
        self.name = name
        self.most_slots = most_slots
        self.exact_sizes = exact_sizes
        self.fewest_positions = fewest_positions
        self.prompt_cache = prompt_cache
        self.keeps_answers = keeps_answers
        self.slots: Slots | None = None
        self.waiting: deque[Ticket] = deque()
        self.running: dict[int, Ticket] = {}  # by slot

    @property
    def is_idle(self) -> bool:
        return not (self.waiting or self.running)

    def submit(self, request: TextRequest, scores_prompt: bool = False) -> Ticket:
        """Raises if the model cannot take the request. With `scores_prompt`, its `logprobs` cover the prompt too."""
        answer = begin_answer(self.model, request)
        answer.scores_prompt = scores_prompt
        return self.enqueue(answer)

    def enqueue(self, answer: Answer) -> Ticket:
        """For an answer from `begin_answer`."""
        ticket = Ticket(answer)
        self.waiting.append(ticket)
        return ticket

    def cancel(self, ticket: Ticket) -> None:
        """The next step drops it. This only sets a mark, so any thread may call it at any time."""
        ticket.is_cancelled = True

    def step(self) -> list[Delta]:
        """Reads the next waiting prompt if there is room for it, and otherwise extends every running answer.

        A fault of one request ends that request alone. A fault of the model or the machine is raised.
        """
        self._drop_cancelled()
        for slot, ticket in self.running.items():
            if ticket.answer.waits_to_choose:
                return [self._choose(slot)]
        if self.waiting and self._has_room(self.waiting[0].answer):
            delta = self._start(self.waiting[0])
            self.waiting.popleft()
            return [delta]
        return self._decode() if self.running else []

    def pieces(self, ticket: Ticket) -> Iterator[str]:
        """For a caller that has the engine to itself. It steps until the answer ends, and gives each token's text."""
        pieces = ticket.answer.pieces
        while not ticket.is_finished:
            written = len(pieces)
            self.step()
            yield from pieces[written:]

    def release(self) -> None:
        """Drops the plans and caches of an idle engine, so that their memory can serve something else."""
        self._drop_cancelled()
        if self.is_idle:
            self.slots = None

    def _drop_cancelled(self) -> None:
        self.waiting = deque(ticket for ticket in self.waiting if not ticket.is_cancelled)
        self.running = {slot: ticket for slot, ticket in self.running.items() if not ticket.is_cancelled}

    def _has_room(self, answer: Answer) -> bool:
        """Plans of another size can be loaded only once the running answers have finished."""
        if not (self.slots and self.running):
            return True
        return len(self.running) < self.slots.capacity.slots and self.slots.can_take(answer, self.most_slots)

    def _start(self, ticket: Ticket) -> Delta:
        start = perf_counter()
        try:
            slots = self._slots_for(ticket.answer)
        except Shortfall as error:
            if not self.model.fit(SMALLEST_CAPACITY):  # then no request can run
                raise
            ticket.error = error
            return Delta(ticket, "")
        loaded = perf_counter()
        answer = ticket.answer
        if answer.scores_prompt:
            return self._score(ticket, slots)
        if self.prompt_cache:
            slot, ticket.shared_tokens, logits = slots.prefill_through(self.prompt_cache, answer.prompt_ids)
        else:
            slot, ticket.shared_tokens, logits = slots.prefill(answer.prompt_ids, self.running, answer.pictures)
        ticket.decoding_since = perf_counter()
        ticket.timings = {"load": loaded - start, "prefill": ticket.decoding_since - loaded}
        self.running[slot] = ticket
        return self._extend(slot, logits)

    def _score(self, ticket: Ticket, slots: Slots) -> Delta:
        """Reads a prompt with logits for each of its tokens, so no cached prefix can stand in for any."""
        answer = ticket.answer
        slot = slots.take_slot(self.running)
        rows = slots.decoding.logits_at(answer.prompt_ids, range(len(answer.prompt_ids)), slot)
        ticket.decoding_since = perf_counter()
        self.running[slot] = ticket
        return self._attempt(slot, lambda: answer.extend(answer.score_prompt(rows)))

    def _choose(self, slot: int) -> Delta:
        assert self.slots
        decoding = self.slots.decoding
        answer = self.running[slot].answer
        choices = answer.choices
        assert choices
        decoding.rewind(slot, answer.length)  # any guesses past that are dropped
        return self._attempt(slot, lambda: answer.choose(choices.weigh(decoding, slot)))

    def _slots_for(self, answer: Answer) -> Slots:
        if not (self.slots and self.slots.can_take(answer, self.most_slots)):
            self.slots = None  # the old caches must go before the new ones are made
            if self.exact_sizes:
                capacity = exact_capacity(answer)
            else:
                capacity = roomy_capacity(self.model, answer, self.most_slots, self.fewest_positions)
            capacity = capacity._replace(keeps_every_token=self.prompt_cache is not None)
            self.slots = Slots(self.model, capacity, answer.pictures)
        return self.slots

    def _decode(self) -> list[Delta]:
        assert self.slots
        busy = list(self.running)
        for slot, ticket in self.running.items():  # a step that was interrupted may have fed the last token already
            self.slots.decoding.rewind(slot, ticket.answer.length - 1)
        answers = [ticket.answer for ticket in self.running.values()]
        # Several answers already share each pass over the weights, so only a lone one looks ahead.
        if len(busy) == 1 and self.slots.decoding.checks_drafts and (draft := answers[0].draft()):
            return [self._check_draft(busy[0], draft)]
        logits = self.slots.decoding.advance([answer.token_ids[-1] for answer in answers], busy)
        return [self._extend(slot, row) for slot, row in zip(busy, logits, strict=True)]

    def _check_draft(self, slot: int, draft: list[int]) -> Delta:
        """Extends the answer for as long as it agrees with the draft. The next step overwrites what was wrong."""
        assert self.slots
        ticket = self.running[slot]
        token_ids = ticket.answer.token_ids
        logits = self.slots.decoding.look_ahead([token_ids[-1], *draft], slot)
        text = self._extend(slot, logits[0]).text
        for guess, logits_after_guess in zip(draft, logits[1:], strict=True):
            if ticket.is_finished or ticket.answer.waits_to_choose or token_ids[-1] != guess:
                break
            text += self._extend(slot, logits_after_guess).text
        return Delta(ticket, text)

    def _extend(self, slot: int, logits: np.ndarray) -> Delta:
        return self._attempt(slot, lambda: self.running[slot].answer.extend(logits))

    def _attempt(self, slot: int, add_text: Callable[[], str]) -> Delta:
        """Adds to the slot's answer, and ends its request if that finishes or fails it."""
        assert self.slots
        ticket = self.running[slot]
        text = ""
        try:
            text = add_text()
        except JzError as error:
            ticket.error = error
            self.slots.forget(slot)
        if ticket.answer.finish_reason and not ticket.error:
            ticket.result = self._result(ticket)
            if self.keeps_answers:
                self.slots.keep_answer(slot, ticket.answer.token_ids)
        if ticket.is_finished:
            del self.running[slot]
        return Delta(ticket, text)

    def _result(self, ticket: Ticket) -> TextResult:
        answer = ticket.answer
        assert answer.finish_reason
        return TextResult(
            model=self.name,
            prompt_ids=answer.prompt_ids,
            text=answer.text,
            token_ids=answer.token_ids,
            finish_reason=answer.finish_reason,
            reasoning=answer.reasoning,
            answer=answer.without_reasoning if answer.thinking else None,
            choices=answer.choices.as_json() if answer.choices else None,
            logprobs=answer.logprobs or None,
            token_logprobs=answer.token_logprobs or None,
            seed=answer.sampler.seed,
            timings=ticket.timings | {"decode": perf_counter() - ticket.decoding_since},
            shared_tokens=ticket.shared_tokens,
            random_weights=self.model.session.options.random_weights,
        )
