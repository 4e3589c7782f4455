"""The one text loop. Requests join and leave between steps, and a lone request is a batch of one.

A step is one pass over the weights. It carries the next token of every running answer, and one chunk of one prompt.
On the CPU's kernels a token's bits do not depend on the others in its run, so a result depends only on its request.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count, zip_longest
from math import inf
from time import perf_counter
from typing import TYPE_CHECKING

import numpy as np

from jiuzhang_cli.errors import JzError, RunError, Shortfall
from jiuzhang_cli.models.text import REREAD, Sizes
from jiuzhang_cli.multimodal.prompts import Pictures, Prompt, SpliceInputs
from jiuzhang_cli.text.answer import Answer
from jiuzhang_cli.text.beginning import begin_answer
from jiuzhang_cli.text.decoding import Decoding, Feed
from jiuzhang_cli.text.drafting import Lookahead
from jiuzhang_cli.text.events import Event, Failed, Finished, TextResult
from jiuzhang_cli.text.lookahead import DRAFT_ROWS, Drafter, draft
from jiuzhang_cli.text.model import MEMORY_ADVICE, TextModel
from jiuzhang_cli.text.pages import Growth, PagedSequence
from jiuzhang_cli.text.request import TextRequest
from jiuzhang_cli.text.sampling import check_finite
from jiuzhang_cli.text.sizing import lone_sizes

if TYPE_CHECKING:
    from jiuzhang_cli.text.heads import Head, HeadDrafter

# A chunk that is cut to a time is a multiple of this many tokens, so that few shapes need binding.
CHUNK_GRAIN = 32
# It may always take as long as this many of the quickest passes. With slow weights, less would waste most of each pass.
FEWEST_PASSES = 4


@dataclass(eq=False)
class Ticket:
    """A request that the engine has taken. Its `events` only grow, so another thread may read them at any time."""

    answer: Answer
    begin_again: Callable[[], Answer] | None = None
    events: list[Event] = field(default_factory=list)
    is_cancelled: bool = False
    is_running: bool = False  # if not, it waits for room
    sequence: PagedSequence = field(default_factory=PagedSequence)
    reading: list[int] = field(default_factory=list)  # the very list of ids that its sequence follows
    turn: int = 0  # its place in the rotation of prompts
    encoded: Sequence[SpliceInputs] = ()  # its pictures, until they have been read
    is_changing: bool = False  # whether its answer is in the middle of taking a token
    drafters: list[Drafter] = field(default_factory=list)  # made when it first looks ahead
    head: "HeadDrafter | None" = None  # which follows its sequence from the start
    shared_tokens: int = 0
    drafted: int = 0
    accepted: int = 0
    times: dict[str, float] = field(default_factory=dict)  # when each stage began

    @property
    def is_finished(self) -> bool:
        return bool(self.events) and isinstance(self.events[-1], Finished | Failed)

    def cancel(self) -> None:
        """Mark the request for the next step to drop. Any thread may call this at any time."""
        self.is_cancelled = True

    def result(self) -> TextResult:
        """Give a finished request's result, or raise its error."""
        last = self.events[-1]
        if isinstance(last, Failed):
            raise last.error
        assert isinstance(last, Finished)
        return last.result


class Pace:
    """Cuts chunks to take about so many seconds, going by how long the last one took."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.quickest_pass = inf
        self.tokens = 2 * CHUNK_GRAIN

    def note(self, tokens: int, seconds: float) -> None:
        self.quickest_pass = min(self.quickest_pass, seconds)
        if tokens >= CHUNK_GRAIN:
            fitting = int(tokens * max(self.seconds, FEWEST_PASSES * self.quickest_pass) / seconds)
            self.tokens = max(min(fitting, 2 * self.tokens) // CHUNK_GRAIN, 1) * CHUNK_GRAIN


class TextEngine:
    """Writes up to `sizes.rows` answers together. One thread may use it at a time.

    An engine that will see no later prompt needs no `bookmarks`. With a `pace`, no prompt holds others up for long.
    Without one, a text that the pool cannot hold has all the memory to itself once the others have finished.
    """

    def __init__(
        self, model: TextModel, name: str, sizes: Sizes, bookmarks: bool = True, pace: Pace | None = None
    ) -> None:
        self.model = model
        self.name = name
        self.usual_sizes = sizes
        self.bookmarks = bookmarks
        self.pace = pace
        self._prepare(sizes)
        self.tickets: list[Ticket] = []  # the unfinished ones, oldest first
        self._turns = count()
        self._is_mid_step = False

    @property
    def sizes(self) -> Sizes:
        return self.decoding.sizes

    @property
    def running(self) -> list[Ticket]:
        return [ticket for ticket in self.tickets if ticket.is_running]

    @property
    def is_crowded(self) -> bool:
        """Say whether a request waits for its turn, so that another would only wait behind it."""
        return bool(self.tickets) and not self.tickets[-1].is_running

    def submit(self, request: TextRequest, scores_prompt: bool = False, tokenised: Prompt | None = None) -> Ticket:
        """Take a request, or raise if the model cannot. With `scores_prompt`, its `logprobs` cover the prompt too."""
        answer = begin_answer(self.model, request, scores_prompt, tokenised=tokenised)
        return self.enqueue(answer, partial(begin_answer, self.model, request, scores_prompt, answer.sampler.seed))

    def enqueue(self, answer: Answer, begin_again: Callable[[], Answer] | None = None) -> Ticket:
        ticket = Ticket(answer, begin_again)
        self.tickets.append(ticket)
        return ticket

    def step(self) -> list[tuple[Ticket, Event]]:
        """Decode every running answer and read one chunk of one prompt, and give the events that came of it.

        A fault of one request ends that request alone. A fault of the model or the machine is raised.
        """
        if self._is_mid_step:
            self._recover()
        self._is_mid_step = True
        known = {ticket: len(ticket.events) for ticket in self.tickets}
        self._drop_ended()
        self._admit()
        self._run_a_pass(self._next_reader())
        self._drop_ended()
        self._is_mid_step = False
        return [(ticket, event) for ticket, seen in known.items() for event in ticket.events[seen:]]

    def events(self, ticket: Ticket) -> Iterator[Event]:
        """Yield a request's events, stepping until it ends. This suits a caller that has the engine to itself."""
        while ticket in self.tickets:
            yield from (event for own, event in self.step() if own is ticket)

    def cancel_all(self) -> None:
        """Cancel every request. What they have read stays in the pool."""
        for ticket in self.tickets:
            ticket.cancel()
        self.step()

    def _prepare(self, sizes: Sizes) -> None:
        """Prepare a plan and its drafters. No change to a request helps a shared pool to fit."""
        self.decoding = Decoding(self.model, sizes, MEMORY_ADVICE if sizes.pages is None else "Try a smaller model.")
        self.lookahead = Lookahead(self.decoding)
        self.head: Head | None = None
        if self.bookmarks:  # pages outlive their answer, so all must serve the head
            self._open_head()

    def _open_head(self, answer: Answer | None = None) -> None:
        """Open any head that the model has, for all answers, or else if this one could use it."""
        if self.head or not self.model.has_head:
            return
        from jiuzhang_cli.text.heads import can_afford_head, open_head

        if answer is None or can_afford_head(self.decoding, answer):
            self.decoding.plan_for_head()
        if self.decoding.has_head:
            self.head = open_head(self.decoding, self.lookahead.costs)

    def _recover(self) -> None:
        """Make good a step that was interrupted, wherever that was. Every request waits, and is then read again.

        An answer that was half changed is written anew. It gives the same events, and those that it gave are skipped.
        """
        for ticket in self.tickets:
            ticket.is_running = False
            ticket.drafters = []
            ticket.head = None
            if ticket.is_changing and ticket.begin_again and not (ticket.is_cancelled or ticket.is_finished):
                ticket.answer = ticket.begin_again()
                ticket.is_changing = False
        if self.decoding.is_loaded:
            self.decoding.pool.forget_holders()
            self.lookahead.forget_holders()

    def _drop_ended(self) -> None:
        ended = [ticket for ticket in self.tickets if ticket.is_finished or ticket.is_cancelled]
        for ticket in ended:
            self._leave_pool(ticket)
            self.tickets.remove(ticket)

    def _leave_pool(self, ticket: Ticket) -> None:
        if ticket.is_running:
            answer = ticket.answer
            if ticket.head and self.bookmarks:
                ticket.head.flush()
            self.decoding.pool.close(ticket.sequence, useful=len(answer.prompt_ids) + len(answer.token_ids))
        while ticket.drafters:
            ticket.drafters.pop().close()
        ticket.head = None
        ticket.is_running = False

    def _fail(self, ticket: Ticket, error: JzError) -> None:
        ticket.events.append(Failed(error))
        self._leave_pool(ticket)

    def _admit(self) -> None:
        """Start the waiting requests in order, while the pool has room for the tokens that all have so far."""
        for ticket in self.tickets[: self.usual_sizes.rows]:
            if ticket.is_running:
                continue
            ticket.times.setdefault("load", perf_counter())
            if not (self._switch_pool_for(ticket.answer) and self._switch_edits_for(ticket.answer)):
                return
            may_draft = ticket.answer.looks_ahead and not ticket.answer.pictures
            if may_draft:
                self._open_head(ticket.answer)
            if not self.decoding.is_loaded and not self._encode(ticket):  # first, as both may not fit together
                continue
            if self.lookahead.is_named and (may_draft or self.sizes.pages):
                self.lookahead.load()  # before the main model, whose streamed weights would fill all the room
            pool = self.decoding.pool
            if may_draft and self.lookahead.is_worth_loading(ticket.answer):
                self.lookahead.load()
            if len(ticket.answer.ids) > self.sizes.positions:
                self._fail(
                    ticket, Shortfall(f"There is memory for only {self.sizes.positions:,} tokens. {MEMORY_ADVICE}")
                )
            elif pool.has_room([*map(_unread, self.running), Growth(pool.open(), len(ticket.answer.ids))]):
                self._start_reading(ticket)
                ticket.times.setdefault("prefill", perf_counter())
            else:
                return

    def _start_reading(self, ticket: Ticket) -> None:
        """Give the request an empty sequence. It finds what the pool still holds of it when its turn comes."""
        self._leave_pool(ticket)
        ticket.sequence = self.decoding.pool.open(ticket.answer.is_long)
        ticket.reading = ticket.answer.ids
        if self.head and self.decoding.has_head:
            ticket.head = self.head.drafter_for(ticket.answer, ticket.sequence)
        ticket.turn = next(self._turns)
        ticket.is_running = True

    def _switch_pool_for(self, answer: Answer) -> bool:
        """Change between the usual pool and one for a single long text where need be, or say that it must wait."""
        is_too_long = len(answer.ids) > self.usual_sizes.positions
        sizes = lone_sizes(answer) if is_too_long and not self.pace else self.usual_sizes
        if self.running:
            return sizes == self.sizes == self.usual_sizes
        if sizes not in (self.sizes, self.usual_sizes) and not self.model.fit(sizes):
            sizes = self.usual_sizes
        if sizes != self.sizes:
            self._prepare(sizes)
        return True

    def _switch_edits_for(self, answer: Answer) -> bool:
        """Have the plan take the answer's edits, or say that it must wait. A pass serves only answers edited alike."""
        editor = answer.edits.editor if answer.edits else None
        if not self.running:
            self.decoding.use_editor(editor)
        return self.decoding.is_using(editor)

    def _encode(self, ticket: Ticket) -> bool:
        """Run the encoders of the request's pictures, if they have not run, and say whether it can go on."""
        if ticket.answer.pictures and not ticket.encoded:
            try:
                ticket.encoded = self.decoding.encode(ticket.answer.pictures)
            except RunError as error:
                self._fail(ticket, error)
        return not ticket.is_finished

    def _next_reader(self) -> Ticket | None:
        """Pick the request whose turn it is to be read. If it has come to a picture, that takes its turn at once."""
        readers = [ticket for ticket in self.running if not _is_decoding(ticket)]
        if not readers:
            return None
        reader = min(readers, key=lambda ticket: ticket.turn)
        reader.turn = next(self._turns)
        self._catch_up(reader)
        starts = [splice.start for splice in reader.answer.splices]
        if reader.answer.pictures and reader.sequence.length in starts:
            self._read_splice(reader, reader.answer.pictures, starts.index(reader.sequence.length))
            return None
        return reader

    def _run_a_pass(self, reader: Ticket | None) -> None:
        feeds = {ticket: _feed(ticket, 1) for ticket in self.tickets if _is_decoding(ticket) and ticket is not reader}
        if reader:
            feeds[reader] = self._chunk(reader, len(feeds))
        self._make_room(feeds)
        if not feeds:
            return
        drafting = 0.0 if reader in feeds else self._add_guesses(feeds)
        chunk = feeds[reader].ids if reader in feeds else ()
        name = _name_of_pass(feeds, reader)
        start = perf_counter()
        logits = self.decoding.run(list(feeds.values()), name)
        seconds = perf_counter() - start
        first = 0
        gained = 0
        states = self.decoding.hidden_states(list(feeds.values())) if self.decoding.has_head else []
        for (ticket, feed), hidden in zip_longest(feeds.items(), states):
            gained += self._take(ticket, feed, logits[first : first + feed.wanted], hidden)
            first += feed.wanted
        if self.pace:
            self.pace.note(len(chunk), seconds)
        if not chunk:
            self.lookahead.costs.note_pass(len(logits), seconds, gained, drafting)

    def _catch_up(self, ticket: Ticket) -> None:
        """Skip what the pool holds of the request. Prompts that start alike thus share the reading of their start."""
        answer = ticket.answer
        pool = self.decoding.pool
        if ticket.head:
            ticket.head.flush()
        before = ticket.sequence.length
        keys = token_keys(answer.ids, 0, answer.wanted, answer)
        parting = pool.catch_up(ticket.sequence, keys, [range(splice.start, splice.end) for splice in answer.splices])
        if not ticket.events:
            ticket.shared_tokens = ticket.sequence.length - before + (ticket.shared_tokens if before else 0)
        if self.bookmarks and self.sizes == self.usual_sizes:  # a pool for one long text has no spare states
            pool.place_bookmarks(ticket.sequence, parting, len(answer.prompt_ids))

    def _chunk(self, ticket: Ticket, decoded: int) -> Feed:
        """Cut the request's next tokens to what a run has room for beside the `decoded` ones."""
        answer = ticket.answer
        start = ticket.sequence.length
        ends = [
            len(answer.ids) - _is_rereading(ticket),  # its newest token is then decoded as usual
            len(answer.ids),
            self.decoding.furthest_end(start, answer.wanted, beside=decoded),
            start + (self.pace.tokens if self.pace else self.sizes.tokens),
            *(splice.start for splice in answer.splices),
            *ticket.sequence.bookmarks,
        ]
        return _feed(ticket, min(end for end in ends if end > start) - start)

    def _add_guesses(self, feeds: dict[Ticket, Feed]) -> float:
        """Add the guesses that pay to each answer's feed, and give what making them cost."""
        cost = 0.0
        for ticket, feed in feeds.items():
            answer = ticket.answer
            rows = sum(len(each.ids) for each in feeds.values())
            longest = self.sizes.positions if answer.is_long else min(self.sizes.positions, answer.longest_short_text)
            room = min(longest - len(answer.ids), min(self.sizes.logit_tokens, self.sizes.tokens) - rows)
            most = min(answer.most_guesses, DRAFT_ROWS - 1, room)
            if most <= 0:
                continue
            if not ticket.drafters:
                ticket.drafters = self.lookahead.drafters_for(answer) + ([ticket.head] if ticket.head else [])
                if self.model.session.dry:  # its tokens are not real, so it makes one guess only to count the memory
                    next(ticket.drafters[-1].propose(), None)
            if self.model.session.dry:
                continue
            guesses, own_cost = draft(ticket.drafters, self.lookahead.costs, rows, most)
            cost += own_cost
            if guesses:
                feeds[ticket] = feed._replace(ids=[*feed.ids, *guesses], wanted=1 + len(guesses), guesses=len(guesses))
                if not self.decoding.pool.has_room([each.growth for each in feeds.values()]):
                    feeds[ticket] = feed
        return cost

    def _make_room(self, feeds: dict[Ticket, Feed]) -> None:
        """Send the youngest requests back to wait, until the rest have room. They are read again to the same bits."""
        while feeds and not self.decoding.pool.has_room([feed.growth for feed in feeds.values()]):
            *older, youngest = self.running
            assert older, "a request that has the pool to itself would be sent back for ever"
            self._leave_pool(youngest)
            feeds.pop(youngest, None)

    def _read_splice(self, ticket: Ticket, pictures: Pictures, index: int) -> None:
        splice = pictures.splices[index]
        ticket.head = None  # which cannot read a picture
        feeds = {ticket: _feed(ticket, splice.end - splice.start)}
        self._make_room(feeds)
        if feeds and self._encode(ticket):
            logits = self.decoding.run_splice(feeds[ticket], pictures.plans, splice.positions, ticket.encoded[index])
            self._take(ticket, feeds[ticket], logits)

    def _take(self, ticket: Ticket, feed: Feed, logits: np.ndarray, hidden: np.ndarray | None = None) -> int:
        """Hand a feed's logits to its answer for as long as that goes on as the feed did, and count the tokens kept."""
        answer = ticket.answer
        start = feed.sequence.length
        read = start + len(feed.ids) - len(logits)
        ticket.is_changing = True
        try:
            if answer.edits:
                answer.edits.editor.raise_failure()
            for row in logits:
                check_finite(row)
                if read == answer.wanted:
                    answer.take(row)
                read += 1
                goes_on = answer.ids is ticket.reading and not answer.finish_reason
                if not goes_on or answer.ids[read : read + 1] != feed.ids[read - start : read - start + 1]:
                    break
            self.decoding.pool.advance(feed.sequence, token_keys(ticket.reading, start, read, answer))
            if ticket.head and hidden is not None:
                ticket.head.follow(hidden[: len(hidden) - (start + len(feed.ids) - read)])
            ticket.drafted += feed.guesses
            ticket.accepted += read - start - 1 if feed.guesses else 0
            self._report(ticket)
        except JzError as error:
            ticket.events += answer.events[len(ticket.events) :]
            self._fail(ticket, error)
        ticket.is_changing = False
        return read - start

    def _report(self, ticket: Ticket) -> None:
        answer = ticket.answer
        ticket.events += answer.events[len(ticket.events) :]
        if answer.events:
            ticket.times.setdefault("decode", perf_counter())
            ticket.encoded = ()
        if answer.finish_reason:
            ticket.events.append(Finished(self._result(ticket)))
        elif len(answer.ids) > self.sizes.positions:
            self._leave_pool(ticket)
        elif answer.ids is not ticket.reading or answer.is_long != ticket.sequence.is_long:
            self._start_reading(ticket)

    def _result(self, ticket: Ticket) -> TextResult:
        times = [*ticket.times.values(), perf_counter()]
        timings = {stage: end - start for stage, start, end in zip(ticket.times, times, times[1:], strict=False)}
        return ticket.answer.result(
            model=self.name,
            timings=timings,
            shared_tokens=ticket.shared_tokens,
            drafted=ticket.drafted,
            accepted=ticket.accepted,
            random_weights=self.model.session.options.random_weights,
        )


def token_keys(ids: list[int], start: int, end: int, answer: Answer) -> list[Hashable]:
    """Give what the pool knows some tokens by. All placeholders have one id, so a picture's go by its content."""
    keys: list[Hashable] = [*ids[start:end]]
    for splice in answer.splices:
        for index in range(max(splice.start, start), min(splice.end, end)):
            keys[index - start] = ("spliced", splice.content)
    if answer.edits and keys and not start:
        keys[0] = answer.edits.first_key(keys[0])
    return keys


def _feed(ticket: Ticket, count: int) -> Feed:
    """Feed the request's next tokens. Where it wants no logits yet, the last token's still show any NaN."""
    answer = ticket.answer
    start = ticket.sequence.length
    end = start + count
    shift = next((splice.next_position - splice.end for splice in reversed(answer.splices) if splice.end <= start), 0)
    wanted = max(end - max(start, answer.wanted), 1)
    return Feed(ticket.sequence, answer.ids[start:end], wanted, shift=shift, edits=answer.edits)


def _unread(ticket: Ticket) -> Growth:
    return Growth(ticket.sequence, len(ticket.answer.ids) - ticket.sequence.length)


def _name_of_pass(feeds: dict[Ticket, Feed], reader: Ticket | None) -> str:
    if reader is not None and reader in feeds:
        return REREAD if _is_rereading(reader) else "prefill"
    return "lookahead" if any(feed.guesses for feed in feeds.values()) else "decode"


def _is_rereading(ticket: Ticket) -> bool:
    """Say whether an answer that is under way is being read again, with the frequencies for long texts."""
    answer = ticket.answer
    return ticket.sequence.is_long and bool(answer.token_ids) and ticket.sequence.length + 1 < len(answer.ids)


def _is_decoding(ticket: Ticket) -> bool:
    return bool(ticket.is_running and ticket.answer.token_ids) and ticket.sequence.length + 1 == len(ticket.answer.ids)
