"""A batch's input, read a line at a time and as often as needed."""

import codecs
import io
import json
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from hashlib import sha256
from pathlib import Path
from typing import BinaryIO, NamedTuple

from jiuzhang_cli.batches.tables import Table
from jiuzhang_cli.errors import RunError, UsageError
from jiuzhang_cli.text_input import BYTE_ORDER_MARK, MOST_CHARACTERS, STDIN, piped_stdin

LONGEST_LINE = MOST_CHARACTERS
NO_PIPE = "`batch=-` reads the rows from a pipe. Pipe them in, or name a file."


class Line(NamedTuple):
    position: int  # among the rows, from 0
    number: int  # in the file, from 1
    text: str  # cut just past LONGEST_LINE
    fault: str | None = None

    def whole(self) -> str:
        if self.fault:
            raise UsageError(self.fault)
        if len(self.text) > LONGEST_LINE:
            raise UsageError(f"It is longer than {LONGEST_LINE:,} characters.")
        return self.text


class Lines:
    """The lines that are not blank. It reads a copy, as a pipe can be read only once and a file may be edited.

    With `columns`, the options that a heading may name, the file is a table, and each of its rows is a line of JSON.
    """

    def __init__(self, path: Path, stack: ExitStack, columns: Collection[str] | None = None) -> None:
        self.name = "Standard input" if path == STDIN else str(path)
        self.file = io.TextIOWrapper(self._copied(path, stack), "utf-8-sig", "surrogateescape")
        self.table = None if columns is None else Table(self.file, self.name, columns)
        self.count = 0
        digest = sha256()
        for line in self:
            digest.update(line.text.encode(errors="surrogateescape") + b"\n")
            self.count += 1
        self.digest = digest.hexdigest()
        if not self.count:
            raise UsageError(f"{self.name} has no rows.")

    def __iter__(self) -> Iterator[Line]:
        return self._rows(self.table) if self.table else self._lines()

    def _rows(self, table: Table) -> Iterator[Line]:
        for position, (number, values) in enumerate(table):
            if isinstance(values, UsageError):
                yield Line(position, number, "", str(values))
            else:
                yield Line(position, number, json.dumps(values, ensure_ascii=False))

    def _lines(self) -> Iterator[Line]:
        self.file.seek(0)
        position = 0
        for number, text in enumerate(iter(self._next_line, None), 1):
            if text.strip():
                yield Line(position, number, text)
                position += 1

    def _next_line(self) -> str | None:
        """The next line without its line end, or None after the last. Of one that is too long, only the start."""
        text = self.file.readline(LONGEST_LINE + 1)
        if not text:
            return None
        rest = text
        while rest and not rest.endswith("\n"):  # skips what is left of a line that is too long
            rest = self.file.readline(LONGEST_LINE)
        text = text.removesuffix("\n")
        # Files that were joined bring byte-order marks of their own.
        return text if len(text) > LONGEST_LINE else text.removeprefix(BYTE_ORDER_MARK)

    def _copied(self, path: Path, stack: ExitStack) -> BinaryIO:
        try:
            original = piped_stdin(NO_PIPE) if path == STDIN else stack.enter_context(path.open("rb"))
            head = original.read(64)
        except OSError as error:
            raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
        if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in head:
            bits = 32 if b"\0\0" in head else 16
            raise UsageError(f"{self.name} is UTF-{bits} text or binary data. Save it as UTF-8.")
        try:
            copy = stack.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
            # Through a buffer, because an unbuffered write may fall short without an error.
            with open(copy.fileno(), "wb", closefd=False) as writer:  # noqa: PTH123
                writer.write(head)
                shutil.copyfileobj(original, writer)
        except OSError as error:
            raise RunError(f"Cannot keep a copy of {path}: {error.strerror}. TMPDIR says where it goes.") from error
        return io.BufferedReader(copy)
