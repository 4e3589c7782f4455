"""A text batch's results as CSV or TSV.

The table is only a view of the journal, and is always written whole. So a kill leaves it readable, and loses nothing.
"""

import csv
import json
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from jiuzhang_cli.batches.inputs import BatchInput, Column
from jiuzhang_cli.batches.journal import Journal
from jiuzhang_cli.batches.lines import Line
from jiuzhang_cli.batches.rows import Result, error_of, response_body
from jiuzhang_cli.batches.templates import as_key, as_text
from jiuzhang_cli.checkpoints.sources.identity import digest_of, sha256_of
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.files import is_file, is_stream, whole_file
from jiuzhang_cli.text_input import BYTE_ORDER_MARK, MOST_CHARACTERS

SEPARATORS = {".csv": ",", ".tsv": "\t"}
# A spreadsheet may run a cell that starts so. Some first drop blanks, or narrow the wide forms of these signs.
FORMULA = re.compile(r"[\t\r]|[\s\x00-\x1f\ufeff]*[-+=@\uff0d\uff0b\uff1d\uff20]")
NUMBER = re.compile(r" *[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?%?", re.ASCII)
# A spreadsheet may split at any of these, whichever the file was written with.
NEEDS_QUOTES = re.compile('[,;\t"\r\n]')
# While a batch runs, the table is rewritten at most so often, and for at most this share of the time.
LEAST_SECONDS_APART = 1.0
MOST_TIME_SHARE = 0.02


def names_table(path: Path) -> bool:
    return path.suffix.lower() in SEPARATORS


def journal_path(table: Path) -> Path:
    return table.with_name(f"{table.name}.jsonl")


def as_cell(text: str) -> str:
    """Spell a text so that a spreadsheet takes it for one cell, and never for a formula."""
    if FORMULA.match(text) and not NUMBER.fullmatch(text):
        text = f"'{text}"
    return '"' + text.replace('"', '""') + '"' if NEEDS_QUOTES.search(text) else text


class ResultTable:
    """A batch's results as a CSV or TSV file. `schema` is the one that every row inherits, if there is one."""

    def __init__(self, path: Path, rows: BatchInput, schema: dict[str, Any] | None) -> None:
        if is_stream(path):
            raise UsageError(f"A table of results needs a file of its own, and {path} is not one.")
        self.path = path
        self.rows = rows
        self.schema = schema
        # A table goes back to the spreadsheet that it came from, which may need its semicolons and its mark of UTF-8.
        self.separator = SEPARATORS[path.suffix.lower()]
        if self.separator == "," and rows.table and rows.table.separator == ";":
            self.separator = ";"
        self.mark = BYTE_ORDER_MARK if rows.table and rows.lines.has_byte_order_mark else ""
        self._next_due = 0.0

    @property
    def has_content(self) -> bool:
        return is_file(self.path) and self.path.stat().st_size > 0

    @property
    def holds_json_lines(self) -> bool:
        """Tell whether the file is itself a journal, which a stored batch may have under any name."""
        with suppress(OSError), self.path.open("rb") as file:
            return file.read(9) == b'{"index":'
        return False

    def refuse_if_edited(self, journal: Journal) -> None:
        """Refuse a table that has been changed since it was written, as writing it anew would lose the changes."""
        if not self.has_content or digest_of(self.path) == sha256_of(self._lines(journal)):
            return
        # A kill leaves a table that is older than its journal. So may a copy of both, so the rows are compared too.
        is_newer = self.path.stat().st_mtime_ns > journal.path.stat().st_mtime_ns
        if is_newer or not self._has_only_answers_of(journal):
            raise UsageError(f"{self.path} has been edited, and resuming would replace it. Move it, and resume.")

    def _has_only_answers_of(self, journal: Journal) -> bool:
        """Tell whether each good row of the table is one that the journal gives."""
        with suppress(csv.Error), self.path.open(encoding="utf-8", errors="replace", newline="") as file:
            return self._good_rows(file) <= self._good_rows(line.decode() for line in self._lines(journal))
        return False

    def _good_rows(self, lines: Iterable[str]) -> set[int]:
        """Hash each row that has no error. Its cells' places do not count, since a later row may add a column."""
        csv.field_size_limit(max(MOST_CHARACTERS, csv.field_size_limit()))
        rows = csv.reader(lines, delimiter=self.separator)
        has_errors = any(heading.endswith("error") for heading in next(rows, [])[-1:])
        return {hash(tuple(sorted(filter(None, row)))) for row in rows if row and not (has_errors and row[-1])}

    def write(self, journal: Journal) -> None:
        start = time.monotonic()
        with whole_file(self.path, alone=True) as file:
            file.writelines(self._lines(journal))
        end = time.monotonic()
        self._next_due = end + max(LEAST_SECONDS_APART, (end - start) / MOST_TIME_SHARE)

    def write_if_due(self, journal: Journal) -> None:
        if time.monotonic() >= self._next_due:
            self.write(journal)

    def _lines(self, journal: Journal) -> Iterator[bytes]:
        """Yield the heading and each finished row. The rows are read twice, as any of them may add a column."""
        properties = (self.schema or {}).get("properties")
        own: dict[Column, str] = {}
        fields = dict.fromkeys(properties if isinstance(properties, dict) else (), "")
        extras: dict[str, str] = {}
        for row in self._rows(journal):
            own |= row[0]
            fields |= row[1]
            extras |= row[2]
        answer_names = list(fields) or ["text"]
        extra_names = sorted(extras, key=lambda name: name == "error")

        headings = [heading for heading, _ in own]
        for name in [*answer_names, *extra_names]:
            while name in headings:
                name = f"answer_{name}"
            headings.append(name)
        yield self.mark.encode() + self._line(headings)
        for cells, answer, extra in self._rows(journal):
            texts = [cells.get(column, "") for column in own]
            texts += [answer.get(name, "") for name in answer_names]
            texts += [extra.get(name, "") for name in extra_names]
            yield self._line(texts)

    def _line(self, texts: list[str]) -> bytes:
        return (self.separator.join(map(as_cell, texts)) + "\n").encode(errors="backslashreplace")

    def _rows(self, journal: Journal) -> Iterator[tuple[dict[Column, str], dict[str, str], dict[str, str]]]:
        """Yield each finished row's own cells, those of its answer, and those of any calls or error."""
        lines = iter(self.rows)
        for result in journal.in_order():
            line = next(line for line in lines if line.position == result["index"])
            if error := error_of(result):
                yield self.rows.cells(line), {}, {"error": error}
                continue
            text, calls = _answer(result)
            yield self.rows.cells(line), self._fields(line, text), {"tool_calls": as_text(calls)} if calls else {}

    def _fields(self, line: Line, text: str) -> dict[str, str]:
        """Give the cells of an answer: one for each field of a schema's object, or else `text`."""
        if not (self.schema is not None or self._has_own_schema(line)):
            return {"text": text}
        try:
            value = json.loads(text)
        except ValueError:  # it called a tool instead, or was cut short
            return {"text": text} if text else {}
        fields = value if isinstance(value, dict) else {"text": value}
        return {name: "" if field is None else as_text(field) for name, field in fields.items()}

    def _has_own_schema(self, line: Line) -> bool:
        return self.rows.rows_have_options and "schema" in map(as_key, self.rows.values(line, {}))


def _answer(result: Result) -> tuple[str, list[Any] | None]:
    """Give a good result's text, without any reasoning, and its calls."""
    if body := response_body(result):
        choice = body["choices"][0]
        message = choice.get("message", {})
        return message.get("content") or choice.get("text", ""), message.get("tool_calls")
    return result["answer" if "answer" in result else "text"], result.get("tool_calls")
