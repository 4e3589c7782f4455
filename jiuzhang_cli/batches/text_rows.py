"""Rows of text, which decode together."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from jiuzhang_cli.batches.row_reading import row_options, with_pictures_read
from jiuzhang_cli.batches.rows import Outcome, Outcomes, Row
from jiuzhang_cli.declared import Declared, converted, options_of
from jiuzhang_cli.errors import JzError, UsageError
from jiuzhang_cli.model import Model
from jiuzhang_cli.text.beginning import begin_answer
from jiuzhang_cli.text.engine import TextEngine, Ticket
from jiuzhang_cli.text.events import Failed, Finished
from jiuzhang_cli.text.openai.calls import CHAT, COMPLETION, Call, read_call
from jiuzhang_cli.text.openai.replies import Reply
from jiuzhang_cli.text.request import TextRequest
from jiuzhang_cli.text.sampling import without_filters
from jiuzhang_cli.text.sizing import MOST_ANSWERS, shared_sizes


class TextWorker:
    def __init__(self, model: Model, most_rows: int) -> None:
        self.model = model
        self.engine = TextEngine(model.text, model.name, shared_sizes(model.text, min(MOST_ANSWERS, most_rows)))
        self.rows: dict[Ticket, Row] = {}

    def run(self, rows: Iterable[Row]) -> Outcomes:
        """Answer the rows. Each is taken only when the one before has started, so that memory does not grow."""
        for row in rows:
            try:
                ticket = self.engine.submit(row.request, scores_prompt=row.call is not None and row.call.scores_prompt)
                self.rows[ticket] = row
            except JzError as error:
                yield row.failed(error)
            while self.engine.is_crowded:
                yield from self._step()
        while self.engine.tickets:
            yield from self._step()

    def _step(self) -> Iterator[Outcome]:
        with self.model.unchanged_weights():
            news = self.engine.step()
        for ticket, event in news:
            if isinstance(event, Finished):
                row = self.rows.pop(ticket)
                fields = self._response(row.call, ticket) if row.call else event.result.as_json()
                yield Outcome(row.heading | fields)
            elif isinstance(event, Failed):
                yield self.rows.pop(ticket).failed(event.error)

    def _response(self, call: Call, ticket: Ticket) -> dict[str, Any]:
        body = Reply(call, self.model.name, self.model.text.tokenizer).whole([ticket.events])
        return {"response": {"status_code": 200, "request_id": body["id"], "body": body}, "error": None}


class TextRows:
    command = "gen-text"
    request_type: type[Declared] = TextRequest
    rows_per_task = 64
    writes_files = False
    new_worker = TextWorker
    keys = list(options_of(TextRequest))

    def __init__(self, inherited: dict[str, Any], budget: int | None = None) -> None:
        self.budget = budget
        self.inherited = with_pictures_read(TextRequest.converted_keywords(inherited), budget)

    def row(self, heading: dict[str, Any], values: dict[str, Any], base_seed: int) -> Row:
        call = None
        if "custom_id" in heading:  # one of OpenAI's rows, whose result has their shape even if it fails
            heading.setdefault("id", f"batch_req_{heading['index']}")
            heading["response"] = None
            call = _openai_call(values, self.inherited.get("logprobs"))
            own = call.options[0]
        else:
            own = row_options(values, self.keys)
        inherited = call.defaults | self.inherited if call else self.inherited
        if converted(options_of(TextRequest)["temperature"], own.get("temperature")) == 0:
            # The filters that it would inherit are for the rows that sample.
            inherited = without_filters(inherited)
        keywords = inherited | own
        request = TextRequest(**keywords).with_pictures_read(self.budget)
        if request.seed is None:
            request = replace(request, seed=base_seed + heading["index"])
        return Row(heading, request, frozenset(own), call=call)

    def paths(self, values: dict[str, Any], index: int) -> list[Path]:
        return []

    def make_room_for_results(self) -> None:
        """Do nothing, as the results' file needs no folder of its own."""

    def check(self, model: Model, row: Row) -> None:
        begin_answer(model.text, row.request)


def _openai_call(row: dict[str, Any], logprobs: int | None) -> Call:
    """Read a row in OpenAI's batch format.

    `logprobs` is the command line's count, for a body that does not say whether it wants any.
    """
    for key, value in row.items():
        if key not in ("url", "body") and (key, value) != ("method", "POST"):
            raise UsageError(f"A row with custom_id has url, body and the method POST, and not this {key[:40]!r}.")
    body = row.get("body")
    if not isinstance(body, dict):
        raise UsageError("A row with custom_id needs an object as its body.")
    call = read_call(row.get("url", CHAT if "messages" in body else COMPLETION), body)
    if len(call.options) > 1 or call.streams:
        raise UsageError("A row has one answer: it takes one prompt, no `n` above 1 and no `stream`.")
    return replace(call, top_logprobs=logprobs) if body.get("logprobs") is None else call
