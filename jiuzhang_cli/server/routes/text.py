"""The paths that write text. Each API brings its own kind of reply, and all else is the same."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Protocol

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from jiuzhang_cli.errors import JzError
from jiuzhang_cli.files import json_line
from jiuzhang_cli.server.apis.messages import MessagesReply
from jiuzhang_cli.server.apis.responses import ResponsesReply
from jiuzhang_cli.server.bodies import read_body, unless_client_leaves
from jiuzhang_cli.server.job import Job, News
from jiuzhang_cli.server.records import CLIENT_LEFT, record_of
from jiuzhang_cli.server.refusals import MESSAGES, RESPONSES, error_body, json_response, shutting_down, status_of
from jiuzhang_cli.server.text_worker import TextWorker
from jiuzhang_cli.text.events import Event
from jiuzhang_cli.text.model import TextModel
from jiuzhang_cli.text.openai.calls import CHAT, COMPLETION, Call, read_call
from jiuzhang_cli.text.openai.replies import Json, Reply

# At a shutdown, a client that has stopped reading is waited for no longer than this.
LAST_EVENT_SECONDS = 1


class AnyReply(Protocol):
    call: Call

    def whole(self, answers: Sequence[Sequence[Event]]) -> Json: ...

    def chunks(self, index: int, events: Sequence[Event]) -> Iterator[Json]: ...

    def last_chunks(self) -> Iterator[Json | str]: ...

    def failure_chunks(self, error_body: Json) -> Iterator[Json]: ...


# For each path, what makes an empty reply from a body, the model's name and the model.
REPLIES: dict[str, Callable[[Json, str, TextModel], AnyReply]] = {
    CHAT: lambda body, name, model: Reply(read_call(CHAT, body), name, model.tokenizer),
    COMPLETION: lambda body, name, model: Reply(read_call(COMPLETION, body), name, model.tokenizer),
    RESPONSES: ResponsesReply,
    MESSAGES: MessagesReply,
}


async def answer(worker: TextWorker, request: Request) -> Response:
    body = await read_body(request, worker.model.name, worker.aliases)
    reply = REPLIES[request.scope["path"]](body, worker.name_for(body.get("model")), worker.model.text)
    record = record_of(request)
    record.passed_over += reply.call.passed_over
    worker.check(reply.call)
    job = Job(reply.call)
    worker.add(job)

    def end() -> None:
        worker.remove(job)
        job.report(record)

    try:
        if job.streams:  # the status waits for the first token, so that a request that the model refuses gets its 400
            return EventStream(request, job, reply, await unless_client_leaves(request, job.news()), end)
        await unless_client_leaves(request, job.finish())
    except BaseException:
        end()
        raise
    end()
    return json_response(reply.whole([ticket.events for ticket in job.tickets]))


class EventStream(StreamingResponse):
    """A streamed response. It calls `on_end` however it ends, even if its client left before the first event."""

    def __init__(self, request: Request, job: Job, reply: AnyReply, first: News, on_end: Callable[[], None]) -> None:
        super().__init__(self._events(first), media_type="text/event-stream", headers={"cache-control": "no-cache"})
        self.request = request
        self.job = job
        self.reply = reply
        self.on_end = on_end
        self.status = CLIENT_LEFT  # until it is known to have ended otherwise

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        except asyncio.CancelledError:
            with suppress(TimeoutError):
                async with asyncio.timeout(LAST_EVENT_SECONDS):
                    await send({"type": "http.response.body", "body": self._failure(shutting_down()).encode()})
            raise
        finally:
            record_of(self.request).status = self.status
            self.on_end()

    async def _events(self, news: News) -> AsyncIterator[str]:
        while True:
            if text := framed(chunk for index, events in news for chunk in self.reply.chunks(index, events)):
                yield text
            if self.job.is_all_taken:
                break
            try:
                news = await self.job.news()
            except JzError as error:
                yield self._failure(error)
                return
        self.status = 200
        yield framed(self.reply.last_chunks())

    def _failure(self, error: JzError) -> str:
        self.status = status_of(error)
        return framed(self.reply.failure_chunks(error_body(error, self.request.scope["path"])))


def framed(chunks: Iterable[Json | str]) -> str:
    """Write chunks as server-sent events. One that has a type is named by it."""
    lines = []
    for chunk in chunks:
        if isinstance(chunk, dict) and "type" in chunk:
            lines.append(f"event: {chunk['type']}\n")
        lines.append(f"data: {chunk if isinstance(chunk, str) else json_line(chunk)}\n\n")
    return "".join(lines)
