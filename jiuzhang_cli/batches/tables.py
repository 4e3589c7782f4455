"""A batch as a spreadsheet saves it: CSV or TSV, under a heading that has a `prompt` column."""

import csv
import re
from collections.abc import Collection, Iterator
from itertools import islice
from typing import Any, TextIO

from jiuzhang_cli.declared import suggestion
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.text_input import BYTE_ORDER_MARK, MOST_CHARACTERS

SEPARATORS = ",;\t|"
# A table of one column has no separator, so each of the usual ones is ordinary text there.
NO_SEPARATOR = "\x1f"
# A title, or Excel's `sep=;`, may stand in the lines above the heading.
LAST_HEADING_LINE = 10


class Table:
    """Finds the heading. A column is an option, the `id`, or else the user's own, which is copied to the result."""

    def __init__(self, file: TextIO, name: str, keys: Collection[str]) -> None:
        self.file = file
        self.name = name
        self.keys = [*keys, "id"]
        csv.field_size_limit(max(MOST_CHARACTERS, csv.field_size_limit()))
        self.heading_line, self.separator, heading = self._heading()
        self.columns = _headings(heading, self.separator)
        # People type a space after a separator. A program never puts one in the heading, or beside a cell's quotes.
        self.is_spaced = f"{self.separator} " in heading or any(was_padded for _, was_padded in self._body())
        self.own_columns = [column for column in self.columns if column and _key(column) not in self.keys]
        for column in self.own_columns:
            if near := suggestion(_key(column), self.keys, closeness=0.85):
                raise UsageError(f"{name} has a column {column!r}, which is not an option.{near} If not, rename it.")

    def __iter__(self) -> Iterator[tuple[int, dict[str, Any] | UsageError]]:
        """Yield each row that is not empty, with the line that it starts on."""
        lines = (line for line, _ in self._body())
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=self.is_spaced, strict=True)
        number = self.heading_line + 1
        try:
            for cells in reader:
                stripped = [cell.strip() for cell in cells]
                if any(stripped) and stripped != self.columns:  # joined files repeat their heading
                    yield number, self._values(cells)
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
        self.file.seek(0)
        for line in islice(self._lines(), self.heading_line, None):
            whole = open_quote + line
            tight = quoted_cell.sub(r"\1\2", whole).removeprefix(open_quote)
            open_quote = "" if all(closing for _, closing in quoted_cell.findall(whole)) else '"'
            yield tight, tight != line

    def _lines(self) -> Iterator[str]:
        while line := self.file.readline(MOST_CHARACTERS + 1):
            if len(line) > MOST_CHARACTERS:
                raise UsageError(f"{self.name} has a line longer than {MOST_CHARACTERS:,} characters.")
            yield line.removeprefix(BYTE_ORDER_MARK)

    def _heading(self) -> tuple[int, str, str]:
        """Its line's number, its separator, and the line."""
        self.file.seek(0)
        for number, line in enumerate(islice(self._lines(), LAST_HEADING_LINE), 1):
            present = [separator for separator in SEPARATORS if separator in line]
            for separator in present or [NO_SEPARATOR]:
                if "prompt" in map(_key, _headings(line, separator)):
                    return number, separator, line
        raise UsageError(f"{self.name} has no column named prompt. For a prompt per line, pass `batch_format=text`.")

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
            elif cell.strip() and not column:
                return UsageError(f"Its cell {index + 1} has no heading. Quote a cell that holds {self.separator!r}.")
            elif cell and column:
                values.setdefault(_key(column), []).append(cell)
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


def _key(column: str) -> str:
    """People head a column `Max tokens` or `--max-tokens`."""
    return column.lower().lstrip("-").replace("-", "_").replace(" ", "_")
