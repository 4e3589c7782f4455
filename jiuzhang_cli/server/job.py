"""One text call, as the server's event loop and its text worker share it."""

import asyncio
from contextlib import suppress

from jiuzhang_cli.errors import JzError, Shortfall
from jiuzhang_cli.server.records import Record
from jiuzhang_cli.server.refusals import Refusal
from jiuzhang_cli.text.engine import Ticket
from jiuzhang_cli.text.events import Event, Failed, Finished, Started
from jiuzhang_cli.text.openai.calls import Call

News = list[tuple[int, list[Event]]]  # the new events of some answers, by their indexes


class Job:
    """The worker only raises a flag, so a client that reads slowly costs it nothing."""

    def __init__(self, call: Call) -> None:
        self.requests = call.requests()
        self.copies = call.copies
        self.scores_prompt = call.scores_prompt
        self.streams = call.streams
        self.first_token_at: float | None = None
        self.tickets: list[Ticket] = []
        self.error: JzError | None = None
        self.is_cancelled = False
        self.logprobs = 0  # how many its answers hold
        self._loop = asyncio.get_running_loop()
        self._has_news = asyncio.Event()
        self._taken = [0] * len(self.requests)  # how many of each ticket's events the event loop has had
        self._finished = 0

    @property
    def is_all_taken(self) -> bool:
        return self._finished == len(self.requests)

    def wake(self) -> None:
        """Tell the event loop, from the worker's thread, that there is news."""
        with suppress(RuntimeError):  # the server has stopped, and its loop is closed
            self._loop.call_soon_threadsafe(self._has_news.set)

    async def news(self) -> News:
        """Wait for more events."""
        await self._has_news.wait()
        self._has_news.clear()
        if self.error:
            raise self.error
        found = []
        for index, ticket in enumerate(self.tickets):
            if events := ticket.events[self._taken[index] :]:
                if isinstance(events[-1], Failed):
                    raise _as_told(ticket, events[-1].error)
                found.append((index, events))
                self._taken[index] += len(events)
                self._finished += isinstance(events[-1], Finished)
        return found

    async def finish(self) -> None:
        while not self.is_all_taken:
            await self.news()

    def report(self, record: Record) -> None:
        """Count the tokens of the answers that began, even of those that were cancelled or failed."""
        for ticket in self.tickets:
            if ticket.events and isinstance(ticket.events[0], Started):
                record.prompt_tokens += len(ticket.answer.prompt_ids)
                record.cached_tokens += ticket.shared_tokens
                record.written_tokens += len(ticket.answer.token_ids)
                record.drafted_tokens += ticket.drafted
                record.accepted_tokens += ticket.accepted
        if self.first_token_at is not None:
            record.first_token_seconds = self.first_token_at - record.began


def _as_told(ticket: Ticket, error: JzError) -> JzError:
    """Blame the request for an answer that outgrew the pool. Any other lack of memory is the server's own failure."""
    return Refusal(400, str(error)) if isinstance(error, Shortfall) and ticket.answer.token_ids else error
