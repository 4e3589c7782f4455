"""Answering the requests that are still running when the server stops."""

import asyncio
from contextlib import suppress

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jiuzhang_cli.server.refusals import Refusal, error_body, error_response, stream_event

# A client that has stopped reading is waited for no longer than this.
LAST_EVENT_SECONDS = 1


class AnswersWhenCancelled:
    """A stopping server cancels its requests. Each is answered here, as a model's step may be far from its end."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_begun = False

        async def send_and_remember(message: Message) -> None:
            nonlocal has_begun
            await send(message)
            has_begun = True

        try:
            await self.app(scope, receive, send_and_remember)
        except asyncio.CancelledError:
            refusal = Refusal(503, "The server is shutting down.")
            if has_begun:
                await _end_stream(send, refusal)
            else:
                await error_response(refusal)(scope, receive, send)


async def _end_stream(send: Send, refusal: Refusal) -> None:
    """Its status has gone out already, so the refusal is its last event."""
    with suppress(TimeoutError):
        async with asyncio.timeout(LAST_EVENT_SECONDS):
            await send({"type": "http.response.body", "body": stream_event(error_body(refusal)).encode()})
