"""What goes to a batch's worker and what comes back. Both may cross a network."""

from collections.abc import Generator, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from jiuzhang_cli.declared import Declared
from jiuzhang_cli.errors import JzError
from jiuzhang_cli.model import Model
from jiuzhang_cli.text.openai.calls import Call

Result = dict[str, Any]  # one line of a batch's output


@dataclass(frozen=True)
class Outcome:
    result: Result
    files: Mapping[Path, bytes] = field(default_factory=dict)  # to be written before the result


Outcomes = Generator[Outcome, None, None]


@dataclass(frozen=True)
class Row:
    heading: dict[str, Any]  # what opens its result: `index`, `line` or `name`, and what is copied from the row
    request: Any = None
    own_options: frozenset[str] = frozenset()  # those that it set itself, and did not inherit
    paths: tuple[Path, ...] = ()  # where its pictures go
    call: Call | None = None  # for a row of OpenAI's, which is answered in that shape

    def failed(self, error: JzError | str) -> Outcome:
        message = f"{place_of(self.heading)}: {error}"
        if "response" in self.heading:  # in OpenAI's shape
            return Outcome(self.heading | {"error": {"code": "row_failed", "message": message}})
        return Outcome(self.heading | {"error": message})


def place_of(result: Result) -> str:
    """Say where a row came from: a line, or a folder's file."""
    return f"Line {result['line']}" if "line" in result else str(result["name"])


def error_of(result: Result) -> str | None:
    """Say why a row failed, if it did. In OpenAI's shape the message is inside an object, and a good row has null."""
    error = result.get("error")
    return str(error.get("message")) if isinstance(error, dict) else error


def response_body(result: Result) -> dict[str, Any] | None:
    """Give the body of a good result in OpenAI's shape, or None for any other result."""
    return result["response"]["body"] if result.get("response") else None


def is_cut(result: Result) -> bool:
    """Tell whether a text row's answer ran out of room."""
    body = response_body(result)
    answer = body["choices"][0] if body else result
    return answer.get("finish_reason") in ("length", "context")


class Worker(Protocol):
    """Runs rows on one loaded model. A fault of one row is that row's outcome, and a fault of the model is raised."""

    def run(self, rows: Iterable[Row]) -> Outcomes: ...


class WorkerFactory(Protocol):
    def __call__(self, model: Model, most_rows: int) -> Worker:
        """Make a worker that will be given at most `most_rows` at once."""


class RowKind(Protocol):
    """What differs between a batch of text and one of pictures."""

    command: str
    request_type: type[Declared]
    rows_per_task: int  # the most that a cluster's worker gets at once
    writes_files: bool  # beside the results

    @property
    def keys(self) -> list[str]:
        """List the keys that a row may have, beside `id`."""

    @property
    def new_worker(self) -> WorkerFactory: ...

    def row(self, heading: dict[str, Any], values: dict[str, Any], base_seed: int) -> Row:
        """Make a row from a line's own `values`, over the options that every row inherits.

        It may add to the `heading`.
        """

    def paths(self, values: dict[str, Any], index: int) -> list[Path]:
        """List the files that the row writes, which it thereby claims."""

    def make_room_for_results(self) -> None:
        """Make any folder that the results go in."""

    def check(self, model: Model, row: Row) -> None:
        """Refuse a row that the model cannot run, with no weight loaded."""
