"""Failures, as the statuses and bodies that OpenAI's clients expect."""

import re
from typing import Any

from starlette.responses import Response

from jiuzhang_cli.errors import NAMED_OPTION, CutShort, JzError, UsageError
from jiuzhang_cli.json_lines import json_line

# The API's names for our options.
API_NAMES = {"schema": "response_format", "template_arg": "chat_template_kwargs", "count": "n", "ids": "prompt"}
KINDS = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class Refusal(JzError):
    """A failure that has a status of its own."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


def status_of(error: JzError) -> int:
    if isinstance(error, Refusal):
        return error.status
    return 400 if isinstance(error, UsageError | CutShort) else 500


def error_body(error: JzError) -> dict[str, Any]:
    def respelled(match: re.Match[str]) -> str:
        return match[0].replace(match["name"], API_NAMES.get(match["name"], match["name"]), 1)

    details = {
        "message": NAMED_OPTION.sub(respelled, str(error)),
        "type": KINDS.get(status_of(error), "invalid_request_error"),
        "param": error.field and API_NAMES.get(error.field, error.field),
        "code": error.code if isinstance(error, Refusal) else None,
    }
    return {"error": details}


def json_response(body: dict[str, Any], status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json_line(body), status, headers, "application/json")


def stream_event(content: dict[str, Any]) -> str:
    return f"data: {json_line(content)}\n\n"


def error_response(error: JzError) -> Response:
    """Only a full queue is worth trying again. The official clients would otherwise repeat every 500."""
    status = status_of(error)
    headers = {"retry-after": "1"} if status == 429 else {"x-should-retry": "false"}
    return json_response(error_body(error), status, headers)
