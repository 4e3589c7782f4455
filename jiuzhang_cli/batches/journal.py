"""A batch's results: their file, which a kill at any moment leaves fit to resume, and their order."""

import fcntl
import json
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from jiuzhang_cli.batches.rows import Result, error_of, is_cut
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.files import LineStream, is_stream, json_line, whole_file


class Journal:
    """The file of a batch's results, a line for each row. It is locked until `stack` closes."""

    def __init__(self, path: Path, rows: int, stack: ExitStack) -> None:
        self.path = path
        self.stack = stack
        self.is_stream = is_stream(path)
        self.stream = self._locked(path)
        self.done = bytearray(rows)  # 1 for each row that an earlier run finished well
        self.cut_answers = 0  # among those rows

    @property
    def is_empty(self) -> bool:
        return self.is_stream or not self.path.stat().st_size

    def add(self, result: Result) -> None:
        self.stream.write_line(json_line(result))

    def recover(self) -> None:
        """Keep the good results. A failed row's goes, and so does a line that a kill cut, so those rows run again."""
        seen = bytearray(len(self.done))
        kept_bytes = 0
        for number, _, line in self._whole_lines():
            result = self._parsed(line, number, seen)
            if not error_of(result):
                self.done[result["index"]] = 1
                self.cut_answers += is_cut(result)
                kept_bytes += len(line)
        if kept_bytes < self.path.stat().st_size:
            self._replace_with(line for *_, line in self._whole_lines() if not error_of(json.loads(line)))

    def sort(self) -> None:
        """Put the results in the order of their rows."""
        self._replace_with(self._lines_in_order())

    def in_order(self) -> Iterator[Result]:
        return map(json.loads, self._lines_in_order())

    def _lines_in_order(self) -> Iterator[bytes]:
        """Yield the whole lines in the order of their rows. Only their places in the file are held in memory."""
        seen = bytearray(len(self.done))
        starts = {self._parsed(line, number, seen)["index"]: start for number, start, line in self._whole_lines()}
        with self.path.open("rb") as file:
            for index in sorted(starts):
                file.seek(starts[index])
                yield file.readline()

    def _replace_with(self, lines: Iterable[bytes]) -> None:
        """Rewrite the journal as these lines.

        The new file is locked before it takes the old one's place, so that no other batch can slip in.
        """
        with whole_file(self.path, alone=True) as file:
            file.writelines(lines)
            self.stream = self._locked(Path(file.name))
        self.stream.path = self.path

    def _locked(self, path: Path) -> LineStream:
        stream = self.stack.enter_context(LineStream(path, "a"))
        try:
            if not self.is_stream:
                fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise UsageError(f"Another batch is writing {self.path}. Wait for it, or name another -o.") from error
        return stream

    def _whole_lines(self) -> Iterator[tuple[int, int, bytes]]:
        """Yield each line's number, start and bytes. Blank lines are left out, and so is a last one that was cut."""
        with self.path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if line.endswith(b"\n") and line.strip():
                    yield number, file.tell() - len(line), line

    def _parsed(self, line: bytes, number: int, seen: bytearray) -> Result:
        """Read a line's result, and mark its row in `seen`. A row that was marked before is refused."""
        with suppress(ValueError, LookupError, TypeError):
            result: Result = json.loads(line)
            if result["index"] >= 0 and not seen[result["index"]]:
                seen[result["index"]] = 1
                return result
        raise UsageError(f"Line {number} of {self.path} is damaged or repeats a row. Delete it, and resume.")


class Ordering:
    """Puts results back in the order of their rows. It holds only those that finished before an earlier row."""

    def __init__(self) -> None:
        self._expected: deque[int] = deque()
        self._early: dict[int, Result] = {}

    def expect(self, index: int) -> None:
        self._expected.append(index)

    def due(self, result: Result) -> Iterator[Result]:
        """Take a result, and yield all those whose turn has now come."""
        self._early[result["index"]] = result
        while self._expected and self._expected[0] in self._early:
            yield self._early.pop(self._expected.popleft())
