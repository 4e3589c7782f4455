"""A batch's input as rows: what each one asks of the model, and what it shows in a table of results."""

import os
from collections.abc import Collection, Iterator
from contextlib import ExitStack, suppress
from itertools import islice, zip_longest
from typing import Any

from jiuzhang_cli.batches.lines import FolderLines, Line, Lines
from jiuzhang_cli.batches.options import BatchOptions
from jiuzhang_cli.batches.row_reading import COPIED_KEYS, as_keyword, check_copied, format_by_name, row_object
from jiuzhang_cli.batches.templates import Template, as_key, as_text
from jiuzhang_cli.errors import Note, UsageError
from jiuzhang_cli.text_input import STDIN

# A column is known by its heading, and by its place among any others with that heading.
Column = tuple[str, int]


class BatchInput:
    """A batch's rows.

    Making one reads the input, and checks any template against it. `keys` are the options that a row may have.
    """

    def __init__(
        self, batch: BatchOptions, keys: Collection[str], template: str | None, note: Note, stack: ExitStack
    ) -> None:
        assert batch.batch
        self.keys = keys
        self.template = None if template is None else Template(template)
        self.folder = batch.batch if batch.batch != STDIN and os.path.isdir(batch.batch) else None  # noqa: PTH112
        if self.folder and batch.batch_format:
            raise UsageError(f"`batch_format` cannot take effect: {self.folder} is a folder, with a row for each file.")
        self.format = "text" if self.folder else batch.batch_format or format_by_name(batch.batch)
        if self.folder:
            self.lines: Lines = FolderLines(self.folder, stack)
        else:
            self.lines = Lines(batch.batch, stack, keys if self.format in ("csv", "tsv") else None, self.template)
        self.table = self.lines.table
        self.count = self.lines.count
        if self.template:
            self._check_template(self.template)
        self._note_idle_columns(note)

    def __iter__(self) -> Iterator[Line]:
        return iter(self.lines)

    @property
    def rows_have_options(self) -> bool:
        return self.format not in (None, "text")

    def heading(self, line: Line) -> dict[str, Any]:
        """Give what opens the line's result."""
        return {"index": line.position} | ({"name": line.name} if self.folder else {"line": line.number})

    def values(self, line: Line, heading: dict[str, Any]) -> dict[str, Any]:
        """Give the options that the line sets. What is only copied to the result goes into the `heading`."""
        values = row_object(line.whole(), self.format)
        if self.template:
            data = self._data(line, values)
            heading |= {"id": values["id"]} if "id" in values else {}
            prompt = self.template.filled(data)
            if self.template.finds_only_blanks(data):
                heading["warnings"] = ["It has nothing but blanks for the template."]
            values = self._with_data_apart(values) if self.format == "jsonl" else values
            values["prompt"] = prompt
        heading |= {key: values.pop(key) for key in COPIED_KEYS if key in values}
        return values

    def cells(self, line: Line) -> dict[Column, str]:
        """Give the line's own part of its row in a table of results."""
        if self.table:
            columns = self.table.named_columns
            texts = zip_longest(columns, line.cells[: len(columns)], fillvalue="")
            return {(column, place): text for place, (column, text) in enumerate(texts)}
        if self.folder:
            return {("name", 0): line.name}
        if self.format != "jsonl":
            return {("input" if self.template else "prompt", 0): line.text}
        return {(key, 0): as_text(value) for key, value in self._object(line).items()}

    def _data(self, line: Line, values: dict[str, Any]) -> dict[str, Any]:
        """Give what the line offers to the template, by name."""
        if self.table:
            return {column: text for (column, _), text in self.cells(line).items()}
        if self.format == "jsonl":
            return values
        return {"text": line.text} | ({"name": line.name} if self.folder else {})

    def _with_data_apart(self, values: dict[str, Any]) -> dict[str, Any]:
        """Move to `columns` the keys that the template names, and those that are no options."""
        data = {key: values[key] for key in self._data_keys(values)}
        options = {key: value for key, value in values.items() if key != "id" and key not in data}
        apart = options | ({"columns": data} if data else {})
        check_copied(apart)
        return apart

    def _data_keys(self, keys: Collection[str]) -> list[str]:
        """List the keys of a JSON row that are data beside the template."""
        named = self._named(keys)
        options = {*self.keys} - {"prompt"}
        return [key for key in keys if key != "id" and (key in named or as_keyword(key) not in options)]

    def _named(self, names: Collection[str]) -> set[str]:
        """Give those of the names that the template uses."""
        return {name for found in self.template.named(names).values() for name in found} if self.template else set()

    def _object(self, line: Line) -> dict[str, Any]:
        """Give a line's keys and values, or none for a bad line, which fails when its turn comes."""
        with suppress(UsageError):
            return row_object(line.whole(), self.format)
        return {}

    def _check_template(self, template: Template) -> None:
        """Refuse a template that no row can fill, or that leaves every row the same."""
        if self.table:
            template.check(self.table.columns, self.lines.name)
        elif self.folder:
            template.check(["text", "name"], "a folder's file")
        elif self.format != "jsonl":
            template.check(["text"], "a plain line")
        elif not any(template.fits(self._object(line)) for line in self):
            for first in islice(filter(None, map(self._object, self)), 1):  # with none, each row gives its own fault
                template.check(first, "the first row")
        if not template.fields and not (self.rows_have_options and any(map(self._sets_options, self))):
            example = "{COLUMN}" if self.rows_have_options else "{text}"
            raise UsageError(f"With `batch`, `prompt` is a template. Put {example} where each row's text goes.")

    def _sets_options(self, line: Line) -> bool:
        with suppress(UsageError):
            return len(self.values(line, {})) > 1
        return False

    def _note_idle_columns(self, note: Note) -> None:
        """Say which columns or keys have no effect, since one of them may be meant as an option."""
        if self.table:
            columns = self.table.own_columns
        elif self.template and self.format == "jsonl":
            columns = self._data_keys(self._object(next(iter(self))))
        else:
            return
        named = self._named(columns)
        if idle := [column for column in columns if column not in named]:
            note(f"These columns are only copied to the results: {', '.join(idle)}.")
        if like_options := [column for column in idle if as_key(column) in self.keys and as_key(column) != "prompt"]:
            flag = f"--{as_key(like_options[0]).replace('_', '-')}"
            note(f"Beside a template, the column {like_options[0]} is data. To make it an option, head it {flag}.")
