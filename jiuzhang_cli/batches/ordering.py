"""Putting results that finish out of turn back in the order of their rows."""

from collections import deque
from collections.abc import Iterator

from jiuzhang_cli.batches.rows import Result


class Ordering:
    """It holds only the results that finished before an earlier row."""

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
