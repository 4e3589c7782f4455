"""The kinds of state that a cache pond can be, and how full each of its pages is.

A cache's first axis is its pages. A step that touches one reads, last, a table with a row for each sequence in the run.
A row lists that sequence's pages, and ends with two positions: where its new tokens start, and where they end.
The run's tokens belong to the rows in order.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar, NamedTuple, TypeVar

import numpy as np

from jiuzhang_cli.engine.plan import PlanError, Pond, Spec

if TYPE_CHECKING:
    from torch import Tensor

Values = TypeVar("Values", np.ndarray, "Tensor")
# A page of a text model's keys or values has room for this many tokens.
PAGE_TOKENS = 64
# No step writes this page of a recurrent state, so it holds the zeros that every sequence starts from.
FIRST_STATE = 0


class Row(NamedTuple):
    pages: np.ndarray
    start: int
    end: int

    @property
    def tokens(self) -> int:
        return self.end - self.start


def rows_of(table: "np.ndarray | Tensor") -> list[Row]:
    """Read a table that is on the host."""
    return [Row(row[:-2], int(row[-2]), int(row[-1])) for row in np.asarray(table)]


def first_seen(position: int, window: int | None) -> int:
    """Give the earliest position that the token at this one attends to."""
    return max(position - window + 1, 0) if window else 0


def page_span(start: int, end: int, page_tokens: int) -> range:
    """Count the pages of a sequence, from its first, that hold the positions from `start` to `end`."""
    return range(start // page_tokens, -(-end // page_tokens))


def key_pages(row: Row, span: range) -> list[int]:
    """Look up a span of a sequence's pages. They wrap around the row, so a window needs only a short one."""
    pages: list[int] = row.pages.take(np.arange(span.start, span.stop), mode="wrap").tolist()
    return pages


def kept_states(row: Row) -> dict[int, int]:
    """Give the pages that a run leaves a sequence's state in, each with how many of the run's tokens it has taken in.

    The row's first page has the state to start from. The others get the state after each of the last tokens.
    """
    targets = row.pages[1:][-row.tokens :].tolist()
    return {page: taken for taken, page in enumerate(targets, start=row.tokens - len(targets) + 1)}


class Pages(ABC):
    """The water levels of caches that are filled alike, as the layers of a model are."""

    joining_axis: ClassVar[int]  # along which the filled parts of several pages are shown as one

    def __init__(self, pond: Pond) -> None:
        self.count = pond.shape[0]
        self.window = pond.window
        self.ends: dict[int, int] = {}  # for each page in use, the position after the last token that it took in

    @property
    def dropped(self) -> int:
        """Count the first tokens that no page holds any longer."""
        return 0

    def suits(self, pond: Pond) -> bool:
        return pond.shape[0] == self.count

    @abstractmethod
    def check_read(self, row: Row, end: int) -> None:
        """Raise unless the row's pages hold what its tokens need of the positions before `end`."""

    @abstractmethod
    def written(self, row: Row) -> dict[int, int]:
        """Give the pages that appending the row's tokens writes, each with the end that it will have."""

    @abstractmethod
    def level(self, pond: Pond) -> int: ...

    @abstractmethod
    def filled_spec(self, pond: Pond) -> Spec:
        """Cut the pond's spec down to what is in use."""

    @abstractmethod
    def filled(self, values: Values) -> list[Values]:
        """Give the parts of a pond's values that are in use, a page each."""

    def check_numbers(self, pages: list[int]) -> None:
        if pages and not 0 <= min(pages) <= max(pages) < self.count:
            raise PlanError(f"needs page {max(pages, key=abs)}, past its capacity of {self.count} pages")

    def check_end(self, page: int, end: int, is_right: bool) -> None:
        if not is_right:
            raise PlanError(f"reads it where it is dry: page {page} ends at {self.ends.get(page, 0)}, not at {end}")


class KeyPages(Pages):
    """Keys or values, as [pages, heads, positions, head width]. Each token keeps a position of its own."""

    joining_axis = 2

    def __init__(self, pond: Pond) -> None:
        super().__init__(pond)
        self.page_tokens = pond.shape[2]

    def suits(self, pond: Pond) -> bool:
        return super().suits(pond) and pond.shape[2] == self.page_tokens

    def check_read(self, row: Row, end: int) -> None:
        size = self.page_tokens
        first = first_seen(row.start, self.window)
        span = page_span(first, row.end, size)
        if len(span) > len(row.pages):
            raise PlanError(f"needs {row.end - first} positions, past its capacity of {len(row.pages) * size}")
        pages = key_pages(row, span)
        self.check_numbers(pages)
        for start, page in zip(range(span.start * size, end, size), pages, strict=False):
            held = self.ends.get(page, 0)
            if held != start + size:
                self.check_end(page, min(end, start + size), end <= held < start + size)

    def written(self, row: Row) -> dict[int, int]:
        span = page_span(row.start, row.end, self.page_tokens)
        ends = [min((index + 1) * self.page_tokens, row.end) for index in span]
        return dict(zip(key_pages(row, span), ends, strict=True))

    def level(self, pond: Pond) -> int:
        _, heads, _, head_width = pond.shape
        return sum(end - self._start_of(end) for end in self.ends.values()) * heads * head_width

    def filled_spec(self, pond: Pond) -> Spec:
        _, heads, _, head_width = pond.shape
        dropped = self.dropped
        sequences = sum(self._start_of(end) == dropped for end in self.ends.values())
        return Spec((sequences, heads, max(self.ends.values()) - dropped, head_width), pond.dtype)

    def filled(self, values: Values) -> list[Values]:
        return [values[page : page + 1, :, : end - start] for page, start, end in self._in_order()]

    @property
    def dropped(self) -> int:
        return self._start_of(min(self.ends.values())) if self.window else 0

    def _start_of(self, end: int) -> int:
        return (end - 1) // self.page_tokens * self.page_tokens

    def _in_order(self) -> Iterator[tuple[int, int, int]]:
        """Give each page in use, with the positions at which it starts and ends."""
        for start, page, end in sorted((self._start_of(end), page, end) for page, end in self.ends.items()):
            yield page, start, end


class StatePages(Pages):
    """Summaries of fixed size. Each page stands for all the tokens of a sequence up to some position."""

    joining_axis = 0

    def check_read(self, row: Row, end: int) -> None:
        source = int(row.pages[0])
        self.check_numbers(row.pages.tolist())
        self.check_end(source, row.start, self.ends.get(source, 0) == row.start if row.start else source == FIRST_STATE)

    def written(self, row: Row) -> dict[int, int]:
        kept = kept_states(row)
        if FIRST_STATE in kept or (len(kept) > 1 and row.pages[0] in kept):
            raise PlanError("would overwrite a state that is still to be read")
        return {page: row.start + taken for page, taken in kept.items()}

    def level(self, pond: Pond) -> int:
        return self.filled_spec(pond).level

    def filled_spec(self, pond: Pond) -> Spec:
        return Spec((len(self.ends), *pond.shape[1:]), pond.dtype)

    def filled(self, values: Values) -> list[Values]:
        return [values[page : page + 1] for page in sorted(self.ends, key=self.ends.__getitem__)]


STATE_KINDS: dict[str | None, type[Pages]] = {"appended": KeyPages, "recurrent": StatePages}
