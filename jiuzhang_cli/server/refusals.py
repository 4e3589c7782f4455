"""Failures, foreseen or not, as the statuses and bodies that each API's clients expect."""

import asyncio
import re
from pathlib import Path
from traceback import extract_tb
from typing import Any

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jiuzhang_cli.errors import NAMED_OPTION, CutShort, JzError, Note, PastContext, RunError, UsageError
from jiuzhang_cli.files import json_line
from jiuzhang_cli.text.openai.declaring import BadBody

LOGGED_FRAMES = 6
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
# The APIs' names for our options.
API_NAMES = {"schema": "response_format", "template_arg": "chat_template_kwargs", "count": "n", "ids": "prompt"}
RESPONSES_NAMES = API_NAMES | {"schema": "text", "messages": "input", "max_tokens": "max_output_tokens"}
MESSAGES_NAMES = API_NAMES | {"schema": "output_config", "stop": "stop_sequences"}
KINDS = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
ANTHROPIC_KINDS = KINDS | {403: "permission_error", 404: "not_found_error", 500: "api_error", 503: "api_error"}


class Refusal(JzError):
    """A failure that has a status of its own."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


def past_context(error: PastContext, most_tokens: int) -> Refusal:
    """Reword the error. Agents shorten their history when they see OpenAI's or Anthropic's phrase for it."""
    message = f"This model's maximum context length is {most_tokens} tokens, so the prompt is too long. {error}"
    return Refusal(400, message, "context_length_exceeded")


def unexpected(error: Exception, note: Note) -> RunError:
    """Log where an unforeseen error arose, and give what to tell the client. Its message might quote the request."""
    kind = type(error).__name__
    places = [f"{Path(frame.filename).name}:{frame.lineno}" for frame in extract_tb(error.__traceback__)]
    note(f"A request failed with {kind}, at {' > '.join(places[-LOGGED_FRAMES:])}.")
    return RunError(f"The request failed with {kind}. The server's log says where.")


def status_of(error: JzError) -> int:
    if isinstance(error, Refusal):
        return error.status
    return 400 if isinstance(error, UsageError | CutShort) else 500


def error_body(error: JzError, path: str = "") -> dict[str, Any]:
    """Describe the error in the shape, and with the names, of the API that the path belongs to."""
    is_anthropics = path.startswith(MESSAGES)
    names = MESSAGES_NAMES if is_anthropics else RESPONSES_NAMES if path.startswith(RESPONSES) else API_NAMES
    if isinstance(error, BadBody):
        names = {ours: theirs for ours, theirs in names.items() if ours not in error.unknown}

    def respelled(match: re.Match[str]) -> str:
        return match[0].replace(match["name"], names.get(match["name"], match["name"]), 1)

    details = {
        "message": NAMED_OPTION.sub(respelled, str(error)),
        "type": (ANTHROPIC_KINDS if is_anthropics else KINDS).get(status_of(error), "invalid_request_error"),
        "param": error.field and names.get(error.field, error.field),
        "code": error.code if isinstance(error, Refusal) else None,
    }
    return {"type": "error", "error": details, "request_id": None} if is_anthropics else {"error": details}


def json_response(body: dict[str, Any], status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json_line(body), status, headers, "application/json")


def error_response(error: JzError, path: str = "") -> Response:
    """Word an error as the path's API does, and tell the client whether to try again.

    Only a full queue is worth it. The official clients would otherwise repeat every 500.
    """
    status = status_of(error)
    headers = {"retry-after": "1"} if status == 429 else {"x-should-retry": "false"}
    return json_response(error_body(error, path), status, headers)


def shutting_down() -> Refusal:
    return Refusal(503, "The server is shutting down.")


class AlwaysAnswers:
    """A stopping server cancels its requests. Each is answered here, as a model's step may be far from its end.

    A stream that has begun says so itself, in its last event. Unforeseen errors end here too, or uvicorn would log
    their messages.
    """

    def __init__(self, app: ASGIApp, note: Note) -> None:
        self.app = app
        self.note = note

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_begun = False

        async def send_and_remember(message: Message) -> None:
            nonlocal has_begun
            await send(message)
            has_begun = True

        try:
            await self.app(scope, receive, send_and_remember)
        except (asyncio.CancelledError, Exception) as error:
            failure = unexpected(error, self.note) if isinstance(error, Exception) else shutting_down()
            if not has_begun:
                await error_response(failure, scope["path"])(scope, receive, send)
