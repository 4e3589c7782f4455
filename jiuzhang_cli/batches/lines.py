"""A batch's input, read a line at a time and as often as needed."""

import codecs
import io
import json
import os
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from hashlib import sha256
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TextIO

from jiuzhang_cli.batches.tables import Table
from jiuzhang_cli.batches.templates import Template
from jiuzhang_cli.errors import RunError, UsageError
from jiuzhang_cli.files import is_file
from jiuzhang_cli.text_input import BYTE_ORDER_MARK, MOST_CHARACTERS, STDIN, piped_stdin, read_text

LONGEST_LINE = MOST_CHARACTERS
COPIED_AT_ONCE = 1 << 20
NO_PIPE = "`batch=-` reads the rows from a pipe. Pipe them in, or name a file."


class Line(NamedTuple):
    position: int  # among the rows, from 0
    number: int  # in the file, from 1
    text: str  # cut just past LONGEST_LINE
    fault: str | None = None
    cells: tuple[str, ...] = ()  # of a table's row
    name: str = ""  # of a folder's file

    def whole(self) -> str:
        """Return the text, or refuse a line that is damaged or too long."""
        if self.fault:
            raise UsageError(self.fault)
        if len(self.text) > LONGEST_LINE:
            raise UsageError(f"It is longer than {LONGEST_LINE:,} characters.")
        return self.text


class Lines:
    """The lines that are not blank. It reads a copy, as a pipe can be read only once and a file may be edited.

    With `columns`, the options that a heading may name, the file is a table, and each of its rows is a line of JSON.
    Several readers may go through the lines at once.
    """

    def __init__(
        self, path: Path, stack: ExitStack, columns: Collection[str] | None = None, template: Template | None = None
    ) -> None:
        self.name = "Standard input" if path == STDIN else str(path)
        self._copy = _kept(self._content(path, stack), path, stack)
        self.has_byte_order_mark = os.pread(self._copy.fileno(), 3, 0) == codecs.BOM_UTF8
        self.table = None if columns is None else Table(self._opened, self.name, columns, template)
        self.count = 0
        digest = sha256()
        for line in self:
            digest.update(line.text.encode(errors="surrogateescape") + b"\n")
            if line.name or (template and line.cells):  # a template may use what the line's text leaves out
                digest.update(json.dumps([line.name, line.cells]).encode())
            self.count += 1
        self.digest = digest.hexdigest()
        if not self.count:
            raise UsageError(f"{self.name} has no rows.")

    def __iter__(self) -> Iterator[Line]:
        return self._rows(self.table) if self.table else self._lines()

    def _opened(self) -> TextIO:
        return io.TextIOWrapper(io.BufferedReader(OwnPosition(self._copy)), "utf-8-sig", "surrogateescape")

    def _rows(self, table: Table) -> Iterator[Line]:
        for position, (number, values, cells) in enumerate(table):
            if isinstance(values, UsageError):
                yield Line(position, number, "", str(values), cells)
            else:
                yield Line(position, number, json.dumps(values, ensure_ascii=False), None, cells)

    def _lines(self) -> Iterator[Line]:
        position = 0
        for number, text in enumerate(iter(partial(_next_line, self._opened()), None), 1):
            if text.strip():
                yield Line(position, number, text)
                position += 1

    def _content(self, path: Path, stack: ExitStack) -> Iterable[bytes]:
        try:
            original = piped_stdin(NO_PIPE) if path == STDIN else stack.enter_context(path.open("rb"))
            head = original.read(64)
        except OSError as error:
            raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
        if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in head:
            bits = 32 if b"\0\0" in head else 16
            raise UsageError(f"{self.name} is UTF-{bits} text or binary data. Save it as UTF-8.")
        return chain([head], iter(partial(original.read, COPIED_AT_ONCE), b""))


class FolderLines(Lines):
    """A line for each file under a folder, in the order of their names. Hidden files and folders are left out."""

    def _content(self, path: Path, stack: ExitStack) -> Iterable[bytes]:
        for name in sorted(_file_names(path)):
            try:
                record = [name, read_text(path.absolute() / name).rstrip("\n"), None]  # so - is not stdin
            except UsageError as error:
                record = [name, "", str(error)]
            yield json.dumps(record).encode() + b"\n"

    def _lines(self) -> Iterator[Line]:
        for position, record in enumerate(self._opened()):
            name, text, fault = json.loads(record)
            yield Line(position, position + 1, text, fault, name=name)


class OwnPosition(io.RawIOBase):
    """Reads a file from its start, without moving any other reader of it."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._position = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        content = os.pread(self._file.fileno(), len(buffer), self._position)
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)


def _kept(content: Iterable[bytes], path: Path, stack: ExitStack) -> BinaryIO:
    """Write the content of the input at `path` to a temporary file."""
    try:
        copy = stack.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
        # Through a buffer, because an unbuffered write may fall short without an error.
        with open(copy.fileno(), "wb", closefd=False) as writer:  # noqa: PTH123
            writer.writelines(content)
    except OSError as error:
        raise RunError(f"Cannot keep a copy of {path}: {error.strerror}. TMPDIR says where it goes.") from error
    return copy


def _next_line(file: TextIO) -> str | None:
    """Give the next line without its line end, or None after the last. Of one that is too long, give the start."""
    text = file.readline(LONGEST_LINE + 1)
    if not text:
        return None
    rest = text
    while rest and not rest.endswith("\n"):  # skips what is left of a line that is too long
        rest = file.readline(LONGEST_LINE)
    text = text.removesuffix("\n")
    # Files that were joined bring byte-order marks of their own.
    return text if len(text) > LONGEST_LINE else text.removeprefix(BYTE_ORDER_MARK)


def _file_names(root: Path) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}.") from error

    for folder, folders, names in os.walk(root, onerror=refuse):
        folders[:] = [name for name in folders if not name.startswith(".")]
        files = [Path(folder, name) for name in names if not name.startswith(".")]
        yield from (file.relative_to(root).as_posix() for file in files if is_file(file))
