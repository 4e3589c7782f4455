"""/v1/chat/completions and /v1/completions"""

from collections.abc import AsyncIterator, Callable
from typing import Any

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from jiuzhang_cli.checkpoints.sources.source import public_name
from jiuzhang_cli.errors import JzError, UsageError
from jiuzhang_cli.server.bodies import read_body, unless_client_leaves
from jiuzhang_cli.server.job import Job
from jiuzhang_cli.server.refusals import error_body, json_response, stream_event
from jiuzhang_cli.server.text_worker import TextWorker
from jiuzhang_cli.text.events import Event
from jiuzhang_cli.text.openai.calls import read_call, switch
from jiuzhang_cli.text.openai.replies import Reply


class EventStream(StreamingResponse):
    """Calls `on_end` however the response ends, even if its client left before the first event."""

    def __init__(self, events: AsyncIterator[str], on_end: Callable[[], None]) -> None:
        super().__init__(events, media_type="text/event-stream", headers={"cache-control": "no-cache"})
        self.on_end = on_end

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self.on_end()


async def complete(worker: TextWorker, request: Request) -> Response:
    model = worker.model
    body = await read_body(request, model.name)
    call = read_call(request.scope["path"], body)
    streams = switch(body, "stream")
    wants_usage = _wants_usage(body, streams)
    reply = Reply(call, public_name(model.name), model.text.tokenizer)
    job = Job(call, streams)
    worker.add(job)
    try:
        if streams:  # the status waits for the first token, so that a request that the model refuses gets its 400
            first = await unless_client_leaves(request, job.news())
            return EventStream(_events(job, reply, first, wants_usage), lambda: worker.remove(job))
        await unless_client_leaves(request, job.finish())
    except BaseException:
        worker.remove(job)
        raise
    worker.remove(job)
    return json_response(reply.whole([ticket.events for ticket in job.tickets]))


def _wants_usage(body: dict[str, Any], streams: bool) -> bool:
    settings = body.get("stream_options") or {}
    if not isinstance(settings, dict) or any(value for key, value in settings.items() if key != "include_usage"):
        raise UsageError("`stream_options` takes only include_usage.")
    if settings and not streams:
        raise UsageError("`stream_options` cannot take effect without `stream`.")
    return switch(settings, "include_usage")


async def _events(job: Job, reply: Reply, news: list[tuple[int, list[Event]]], wants_usage: bool) -> AsyncIterator[str]:
    while True:
        for index, events in news:
            yield stream_event(reply.chunk(index, events))
        if job.is_all_taken:
            break
        try:
            news = await job.news()
        except JzError as error:
            yield stream_event(error_body(error))
            return
    if wants_usage:
        yield stream_event(reply.usage_chunk())
    yield "data: [DONE]\n\n"
