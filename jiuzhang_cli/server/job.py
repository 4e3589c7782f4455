"""One call's answers, as the text worker's thread writes them and the event loop reads them."""

import asyncio
from contextlib import suppress
from typing import NamedTuple

from jiuzhang_cli.errors import JzError
from jiuzhang_cli.text.engine import Ticket
from jiuzhang_cli.text.openai.calls import Call
from jiuzhang_cli.text.openai.replies import Progress


class Written(NamedTuple):
    """How far an answer has come."""

    tokens: int = 0
    is_whole: bool = False


class Job:
    """The worker only raises a flag, so a client that reads slowly costs it nothing."""

    def __init__(self, call: Call, streams: bool) -> None:
        self.requests = call.requests()
        self.scores_prompt = call.scores_prompt
        self.streams = streams
        self.tickets: list[Ticket] = []
        self.written: dict[Ticket, Written] = {}  # by the worker
        self.error: JzError | None = None
        self.is_cancelled = False
        self._loop = asyncio.get_running_loop()
        self._has_news = asyncio.Event()
        self._taken: dict[Ticket, Written] = {}  # by the event loop

    @property
    def is_all_taken(self) -> bool:
        return sum(taken.is_whole for taken in self._taken.values()) == len(self.requests)

    def wake(self) -> None:
        """For the worker's thread."""
        with suppress(RuntimeError):  # the server has stopped, and its loop is closed
            self._loop.call_soon_threadsafe(self._has_news.set)

    async def news(self) -> list[tuple[int, Progress]]:
        """Waits for more, and gives it for each prompt by index."""
        await self._has_news.wait()
        self._has_news.clear()
        if self.error:
            raise self.error
        found = []
        for index, ticket in enumerate(self.tickets):
            now = self.written.get(ticket, Written())
            before = self._taken.get(ticket, Written())
            if now != before:
                found.append((index, Progress(before.tokens, now.tokens, now.is_whole)))
                self._taken[ticket] = now
        return found

    async def finish(self) -> None:
        while not self.is_all_taken:
            await self.news()
