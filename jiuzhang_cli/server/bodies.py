"""Reading a request's body, and noticing that its client has left."""

import asyncio
from collections.abc import Awaitable, Sequence
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request

from jiuzhang_cli.checkpoints.sources.source import ALIASES, public_name
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.server.refusals import Refusal
from jiuzhang_cli.text_input import checked_text, parse_json

MOST_BODY_BYTES = 4_000_000
MOST_BODY_SECONDS = 60

Result = TypeVar("Result")


async def read_body(request: Request, model: str, aliases: Sequence[str] = ()) -> dict[str, Any]:
    """Read the JSON object. It may name the `model` that serves this path, by any of its names, and no other."""
    too_large = Refusal(413, f"The request is larger than {MOST_BODY_BYTES:,} bytes.")
    if int(request.headers.get("content-length", 0)) > MOST_BODY_BYTES:
        raise too_large
    content = bytearray()
    try:
        async with asyncio.timeout(MOST_BODY_SECONDS):
            async for chunk in request.stream():
                content += chunk
                if len(content) > MOST_BODY_BYTES:
                    raise too_large
    except TimeoutError as error:
        raise Refusal(408, f"The request took more than {MOST_BODY_SECONDS} seconds to arrive.") from error
    text = checked_text(content.decode("utf-8-sig", "surrogateescape"), "The request")
    body = parse_json(text, "The request")
    if not isinstance(body, dict):
        raise UsageError("The request must be a JSON object.")
    if body.get("model") not in (None, model, public_name(model), ALIASES.get(model), *aliases):
        names = " or ".join([public_name(model), *aliases])
        raise Refusal(404, f"`model` must be {names}, the only one served here.", "model_not_found")
    return body


async def unless_client_leaves(request: Request, work: Awaitable[Result]) -> Result:
    """Wait for the work, and cancel it if the connection closes first. The body must have been read."""
    working = asyncio.ensure_future(work)
    leaving = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()
