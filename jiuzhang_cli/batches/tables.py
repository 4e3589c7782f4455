"""A batch as a spreadsheet saves it: CSV or TSV, under a heading with a `prompt` column or a template's fields."""

import csv
import re
from collections.abc import Callable, Collection, Iterator
from itertools import dropwhile, islice
from operator import not_
from typing import Any, NamedTuple, TextIO

from jiuzhang_cli.batches.templates import Template, as_key
from jiuzhang_cli.declared import suggestion
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.text_input import BYTE_ORDER_MARK, MOST_CHARACTERS

SEPARATORS = ",;\t|"
# A table of one column has no separator, so each of the usual ones is ordinary text there.
NO_SEPARATOR = "\x1f"
# A title, or Excel's `sep=;`, may stand in the lines above the heading.
LAST_HEADING_LINE = 10


class TableRow(NamedTuple):
    number: int  # of the line that it starts on
    values: dict[str, Any] | UsageError
    cells: tuple[str, ...]


class Table:
    """A CSV or TSV input, read under its heading.

    A column is an option, the `id`, or else the user's own, which is copied to the result. `opened` gives the file from
    its start. With a `template`, the heading has that one's fields in place of `prompt`.
    """

    def __init__(
        self, opened: Callable[[], TextIO], name: str, keys: Collection[str], template: Template | None = None
    ) -> None:
        self.opened = opened
        self.name = name
        self.keys = [*keys, "id"]
        self.template = template
        csv.field_size_limit(max(MOST_CHARACTERS, csv.field_size_limit()))
        self.heading_line, self.separator, heading = self._heading()
        self.columns = _headings(heading, self.separator)
        # Spreadsheets save empty columns after the last.
        self.named_columns = list(reversed(list(dropwhile(not_, reversed(self.columns)))))
        # People type a space after a separator. A program never puts one in the heading, or beside a cell's quotes.
        self.is_spaced = f"{self.separator} " in heading or any(was_padded for _, was_padded in self._body())
        self.own_columns = [column for column in self.columns if column and not self._is_option(column)]
        for column in self.own_columns:
            may_be_meant = not template or column.startswith("--")
            if may_be_meant and (near := suggestion(as_key(column), self.keys, closeness=0.85)):
                raise UsageError(f"{name} has a column {column!r}, which is not an option.{near} If not, rename it.")

    def _is_option(self, column: str) -> bool:
        """Tell whether a column sets an option of each row.

        Beside a template, the table is anyone's data. A plain word, such as Temperature, then sets no option.
        """
        key = as_key(column)
        if not self.template or key == "id":
            return key in self.keys
        is_field = key in map(as_key, self.template.fields)
        return key in self.keys and key != "prompt" and not is_field and ("_" in key or column.startswith("--"))

    def __iter__(self) -> Iterator[TableRow]:
        """Yield each row that is not empty."""
        lines = (line for line, _ in self._body())
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=self.is_spaced, strict=True)
        number = self.heading_line + 1
        try:
            for cells in reader:
                stripped = [cell.strip() for cell in cells]
                if any(stripped) and stripped != self.columns:  # joined files repeat their heading
                    yield TableRow(number, self._values(cells), tuple(cells))
                number = self.heading_line + reader.line_num + 1
        except csv.Error as error:
            advice = "A cell with quotes must be in quotes, with its own doubled."
            raise UsageError(f"The row at line {number} of {self.name} cannot be read: {error}. {advice}") from error

    def _body(self) -> Iterator[tuple[str, bool]]:
        """Yield each line under the heading with no blanks around its quoted cells, and whether it had any.

        After a blank, `csv` would take the quote for text and end the cell at its first separator.
        """
        separator = re.escape(self.separator)
        blanks = rf"[^\S\r\n{separator}]*+"
        quoted_cell = re.compile(rf'(?<![^{separator}]){blanks}("(?:[^"]++|"")*+)("?){blanks}')
        open_quote = ""  # of a cell that goes on from the line before
        for line in islice(self._lines(), self.heading_line, None):
            whole = open_quote + line
            tight = quoted_cell.sub(r"\1\2", whole).removeprefix(open_quote)
            open_quote = "" if all(closing for _, closing in quoted_cell.findall(whole)) else '"'
            yield tight, tight != line

    def _lines(self) -> Iterator[str]:
        file = self.opened()
        while line := file.readline(MOST_CHARACTERS + 1):
            if len(line) > MOST_CHARACTERS:
                raise UsageError(f"{self.name} has a line longer than {MOST_CHARACTERS:,} characters.")
            yield line.removeprefix(BYTE_ORDER_MARK)

    def _heading(self) -> tuple[int, str, str]:
        """Find its line's number, its separator, and the line."""
        readings = []
        for number, line in enumerate(islice(self._lines(), LAST_HEADING_LINE), 1):
            present = [separator for separator in SEPARATORS if separator in line]
            for separator in present or [NO_SEPARATOR]:
                columns = _headings(line, separator)
                if self._is_heading(columns):
                    return number, separator, line
                readings.append(columns)
        if self.template and not any(map(any, readings)):
            raise UsageError(f"{self.name} has no rows.")
        if self.template:
            self.template.check(max(readings, key=lambda columns: sum(map(bool, columns))), self.name)
            raise UsageError("With `batch`, `prompt` is a template. Put {COLUMN} where each row's text goes.")
        raise UsageError(
            f"{self.name} has no column named prompt. Name columns in a `prompt`, as in 'Summarise: {{Notes}}'. "
            "For a prompt per line, pass `batch_format=text`."
        )

    def _is_heading(self, columns: list[str]) -> bool:
        if not self.template:
            return "prompt" in map(as_key, columns)
        return self.template.fits(columns) if self.template.fields else any(map(self._is_option, columns))

    def _values(self, cells: list[str]) -> dict[str, Any] | UsageError:
        """Name a row's cells. Columns of one name give a list, as for an option that can be repeated."""
        if _splits_curly_quotes(cells):
            return UsageError('Curly quotes do not hold a cell together. Use straight ones: ".')
        values: dict[str, list[str]] = {}
        own: dict[str, list[str]] = {}
        for index, cell in enumerate(cells):
            column = self.columns[index] if index < len(self.columns) else ""
            if column in self.own_columns:
                own.setdefault(column, []).append(cell)
            elif self.template and not column and index < len(self.named_columns):
                continue  # such as the index that pandas writes
            elif cell.strip() and not column:
                return UsageError(f"Its cell {index + 1} has no heading. Quote a cell that holds {self.separator!r}.")
            elif cell and column:
                values.setdefault(as_key(column), []).append(cell)
        found = _lone_values_unwrapped(values)
        if own:
            found["columns"] = _lone_values_unwrapped(own)
        return found


def _splits_curly_quotes(cells: list[str]) -> bool:
    """Tell whether a quotation opens one cell and closes another, as when an editor has curled a cell's quotes."""
    texts = [cell.strip() for cell in cells]
    opens = any(text.startswith("“") and "”" not in text for text in texts)
    return opens and any(text.endswith("”") and "“" not in text for text in texts)


def _lone_values_unwrapped(cells: dict[str, list[str]]) -> dict[str, Any]:
    return {name: values[0] if len(values) == 1 else values for name, values in cells.items()}


def _headings(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
