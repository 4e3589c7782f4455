"""The pool of cache pages that all of an engine's sequences share.

A page that will not change again is labelled with its tokens and a digest of all the tokens before them. Any sequence
that starts with those tokens can then hold it too. A labelled page that nobody holds stays until its room is needed.
"""

from abc import ABC, abstractmethod
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from hashlib import blake2b
from itertools import chain
from typing import NamedTuple

import numpy as np

from jiuzhang_cli.engine.caches import Cache
from jiuzhang_cli.engine.scheduler import Stage
from jiuzhang_cli.engine.states import FIRST_STATE, PAGE_TOKENS, first_seen, page_span

# A recurrent state serves only prompts that start with all that it has taken in, so it is kept at some page ends.
# Two lie this far before a prompt's end, since a next turn changes its last tokens, and a new question changes more.
BOOKMARK_DISTANCES = (8, 128)

# What decides a token's keys and values, beside the tokens before it. That is its id, unless it is part of a picture.
Keys = tuple[Hashable, ...]
# The pages of one shelf that a sequence holds. `KeyShelf` has them by index, and `StateShelf` by length.
Held = dict[int, int]


class Label(NamedTuple):
    before: bytes  # a digest of the tokens of the earlier pages
    keys: Keys

    @property
    def after(self) -> bytes:
        return blake2b(repr(self).encode(), digest_size=32).digest()


def labels_of(keys: Sequence[Hashable], is_long: bool = False) -> list[Label]:
    sequence = PagedSequence(is_long=is_long)
    sequence.extend(keys)
    return sequence.labels


def common_length(one: Sequence[Hashable], other: Sequence[Hashable]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((index for index, (ours, theirs) in pairs if ours != theirs), min(len(one), len(other)))


class PagedSequence:
    """The tokens that one request has in the pool, and the pages that hold them.

    If it `is_long`, all its tokens take the model's frequencies for long texts, so it shares no page with a short one.
    """

    def __init__(self, shelves: Iterable["Shelf"] = (), is_long: bool = False) -> None:
        self.is_long = is_long
        self.length = 0
        self.settled = 0  # the tokens after these are guesses, which may be taken back
        self.labels: list[Label] = []
        self.held: dict[Shelf, Held] = {shelf: {} for shelf in shelves}
        self.bookmarks: set[int] = set()  # the lengths at which its recurrent state is to be kept

    def extend(self, keys: Sequence[Hashable]) -> None:
        first = self.length
        origin = b"long" if self.is_long else b""
        while self.length < first + len(keys):
            if not self.length % PAGE_TOKENS:
                self.labels.append(Label(self.labels[-1].after if self.labels else origin, ()))
            before, earlier = self.labels[-1]
            taken = self.length - first
            added = keys[taken : taken + PAGE_TOKENS - len(earlier)]
            self.labels[-1] = Label(before, (*earlier, *added))
            self.length += len(added)

    def cut(self, length: int) -> None:
        del self.labels[-(-length // PAGE_TOKENS) :]
        if length % PAGE_TOKENS:
            before, keys = self.labels[-1]
            self.labels[-1] = Label(before, keys[: length % PAGE_TOKENS])
        self.length = length


class Growth(NamedTuple):
    """Some more tokens for a sequence. The last `guesses` of them may be taken back."""

    sequence: PagedSequence
    added: int
    guesses: int = 0

    @property
    def end(self) -> int:
        return self.sequence.length + self.added


class Shelf(ABC):
    """The pages of the caches that one table serves. A page's number stands for that page of each of them."""

    first_page = 0

    def __init__(self, caches: list[Cache], columns: int, most_sequences: int) -> None:
        self.caches = caches
        self.levels = caches[0].pages
        self.columns = columns  # of the table
        self.most_sequences = most_sequences
        self.holders = Counter[int]()
        self.labels: dict[int, Label] = {}
        self.following: dict[bytes, dict[Keys, int]] = {}  # the labelled pages, by what comes before them
        self.idle = OrderedDict[int, None]()  # those that nobody holds, the least recently used first
        self.free: list[int] = []
        self.touched = self.first_page  # the pages from here on have never been written, and so take no memory
        self.most_kept = self.levels.count  # past this many, an idle page goes before a new one is touched

    @property
    def available(self) -> int:
        return self.levels.count - self.first_page - len(self.holders)

    @abstractmethod
    def matches(self, label: Label) -> dict[int, int]:
        """Find the pages that can stand for the first tokens of a label, by the count of those tokens."""

    @abstractmethod
    def needed_at(self, length: int, matches: list[dict[int, int]]) -> Held | None:
        """Pick from each page's matches what a sequence of this length must hold, or give None if any is missing."""

    @abstractmethod
    def lacking(self, growth: Growth) -> int: ...

    @abstractmethod
    def row(self, growth: Growth) -> np.ndarray:
        """Take the pages that the new tokens need, and give the sequence's row of the table."""

    @abstractmethod
    def settle(self, sequence: PagedSequence, is_closing: bool) -> None:
        """Label what is worth keeping of a sequence's new tokens, and let go of the pages that it no longer needs."""

    def take(self) -> int:
        """Hold a page that may be written, at the cost of the least recently used idle one if need be."""
        if self.free:
            page = self.free.pop()
        elif self.idle and self.touched >= min(self.most_kept, self.levels.count):
            page = next(iter(self.idle))
            self._unlabel(page)
        else:
            page = self.touched
            self.touched += 1
        self.hold(page)
        return page

    def take_for(self, end: int) -> int:
        """Take a page that will be filled from outside a run, up to this position."""
        page = self.take()
        self.levels.ends[page] = end
        return page

    def hold(self, page: int) -> None:
        self.holders[page] += 1
        self.idle.pop(page, None)

    def let_go(self, page: int) -> None:
        self.holders[page] -= 1
        if self.holders[page]:
            return
        del self.holders[page]
        if page in self.labels:
            self.idle[page] = None
        else:
            self.levels.ends.pop(page, None)
            self.free.append(page)

    def labelled(self, page: int, label: Label) -> int:
        """Label a held page. If another already has that label, hold that one in its place."""
        if page in self.labels:
            return page
        first = self.following.setdefault(label.before, {}).setdefault(label.keys, page)
        self.labels[first] = label
        self.hold(first)
        self.let_go(page)
        return first

    def forget_holders(self) -> None:
        """Start again from the labelled pages, which are right wherever this shelf's work was interrupted."""
        self.holders.clear()
        self.labels = {
            page: Label(before, keys) for before, pages in self.following.items() for keys, page in pages.items()
        }
        self.idle = OrderedDict.fromkeys(page for page in [*self.idle, *self.labels] if page in self.labels)
        self.free = [page for page in range(self.first_page, self.touched) if page not in self.labels]
        for page in self.free:
            self.levels.ends.pop(page, None)

    def _unlabel(self, page: int) -> None:
        before, keys = self.labels.pop(page)
        del self.following[before][keys]
        if not self.following[before]:
            del self.following[before]
        del self.levels.ends[page]

    def row_of(self, pages: Mapping[int, int], start: int, end: int) -> np.ndarray:
        """Make a row of the table from pages by their index, which wraps around."""
        row = np.zeros(self.columns, np.int64)
        row[[index % (self.columns - 2) for index in pages]] = list(pages.values())
        row[-2:] = start, end
        return row


class KeyShelf(Shelf):
    """Keys and values. A sequence holds a page for every token, or for every token in its window."""

    def __init__(self, caches: list[Cache], columns: int, most_sequences: int) -> None:
        super().__init__(caches, columns, most_sequences)
        self.most_kept = 0

    def matches(self, label: Label) -> dict[int, int]:
        pages = self.following.get(label.before, {})
        if label.keys in pages:
            return {len(label.keys): pages[label.keys]}
        length, page = max(((common_length(keys, label.keys), page) for keys, page in pages.items()), default=(0, 0))
        return {length: page} if length else {}

    def needed_at(self, length: int, matches: list[dict[int, int]]) -> Held | None:
        held = {}
        for index in page_span(first_seen(length, self.levels.window), length, PAGE_TOKENS):
            matched, page = max(matches[index].items(), default=(0, 0))
            if matched < min(length - index * PAGE_TOKENS, PAGE_TOKENS):
                return None
            held[index] = page
        return held

    def lacking(self, growth: Growth) -> int:
        held = growth.sequence.held[self]
        span = page_span(growth.sequence.length, growth.end, PAGE_TOKENS)
        has_first_to_itself = span.start in held and self.holders[held[span.start]] == 1
        return min(len(span) - has_first_to_itself, self.columns - 2)

    def row(self, growth: Growth) -> np.ndarray:
        held = growth.sequence.held[self]
        span = page_span(growth.sequence.length, growth.end, PAGE_TOKENS)
        self._keep_up_to(span.stop)
        for index in span:
            if index not in held:
                held[index] = self.take()
            elif held[index] in self.labels:
                held[index] = self._copy(held[index], growth.sequence.length)
        return self.row_of(held, growth.sequence.length, growth.end)

    def take_for(self, end: int) -> int:
        self._keep_up_to(-(-end // PAGE_TOKENS))
        return super().take_for(end)

    def _keep_up_to(self, pages: int) -> None:
        """Note a sequence of this many pages. Idle pages take no more memory than the longest sequences could."""
        self.most_kept = max(self.most_kept, (self.most_sequences + 1) * pages)

    def settle(self, sequence: PagedSequence, is_closing: bool) -> None:
        held = sequence.held[self]
        in_reach = page_span(first_seen(sequence.length, self.levels.window), sequence.length, PAGE_TOKENS)
        for index in range(
            sequence.settled // PAGE_TOKENS, in_reach.stop if is_closing else sequence.length // PAGE_TOKENS
        ):
            if index in held:
                held[index] = self.labelled(held[index], sequence.labels[index])
        if len(held) > len(in_reach):
            for index in [index for index in held if index not in in_reach]:
                self.let_go(held.pop(index))

    def _copy(self, shared: int, length: int) -> int:
        """Swap a labelled page for a copy that may be written. With no room for both, the page itself is taken."""
        self.let_go(shared)
        page = self.take_for(length)
        for cache in self.caches:
            if page != shared and cache.buffer.owner is not None:
                memory = cache.by_page()
                memory[page] = memory[shared]
        return page


class StateShelf(Shelf):
    """Recurrent states. A sequence holds the one after its last token, and during a run one after each guess too."""

    first_page = FIRST_STATE + 1

    def matches(self, label: Label) -> dict[int, int]:
        pages = self.following.get(label.before, {})
        return {len(keys): page for keys, page in pages.items() if label.keys[: len(keys)] == keys}

    def needed_at(self, length: int, matches: list[dict[int, int]]) -> Held | None:
        index, last_place = divmod(length - 1, PAGE_TOKENS)
        page = matches[index].get(last_place + 1)
        return None if page is None else {length: page}

    def lacking(self, growth: Growth) -> int:
        return 0 if self._is_in_place(growth) else len(self._kept_ends(growth))

    def row(self, growth: Growth) -> np.ndarray:
        held = growth.sequence.held[self]
        source = held.get(growth.sequence.length, FIRST_STATE)
        ends = self._kept_ends(growth)
        if self._is_in_place(growth):
            held[growth.end] = held.pop(growth.sequence.length)
        else:
            held.update((end, self.take()) for end in ends)
        targets = [held[max(end, ends.start)] for end in range(ends.stop - (self.columns - 3), ends.stop)]
        return self.row_of(dict(enumerate([source, *targets])), growth.sequence.length, growth.end)

    def settle(self, sequence: PagedSequence, is_closing: bool) -> None:
        held = sequence.held[self]
        for length in [length for length in held if length != sequence.length]:
            self.let_go(held.pop(length))
        if held and (is_closing or sequence.length in sequence.bookmarks):
            held[sequence.length] = self.labelled(held[sequence.length], sequence.labels[-1])

    def _kept_ends(self, growth: Growth) -> range:
        return range(max(growth.end - growth.guesses, growth.sequence.length + 1), growth.end + 1)

    def _is_in_place(self, growth: Growth) -> bool:
        source = growth.sequence.held[self].get(growth.sequence.length)
        return source is not None and source not in self.labels and not growth.guesses


class PagePool:
    """An engine's cache pages, on a shelf for each table through which the stage appends to its caches.

    Any `others` use the same tables.
    """

    def __init__(self, stage: Stage, *others: Stage) -> None:
        caches: dict[str, list[Cache]] = {}
        for step in chain.from_iterable(each.plan.steps for each in (stage, *others)):
            if step.action == "update_cache":
                caches.setdefault(step.reads[-1], []).append(stage.caches.states[step.write])
        self.shelves: dict[str, Shelf] = {}  # by the name of their table
        for name, own in caches.items():
            rows, columns = stage.plan.pond[name].shape
            kind = StateShelf if own[0].pond.state_kind == "recurrent" else KeyShelf
            self.shelves[name] = kind(own, columns, rows)
        self.has_states = any(isinstance(shelf, StateShelf) for shelf in self.shelves.values())

    def open(self, is_long: bool = False) -> PagedSequence:
        return PagedSequence(self.shelves.values(), is_long)

    def has_room(self, growths: Sequence[Growth]) -> bool:
        return all(sum(map(shelf.lacking, growths)) <= shelf.available for shelf in self.shelves.values())

    def held_row(self, table: str, sequence: PagedSequence, start: int, end: int) -> np.ndarray | None:
        """Give a row of a table of keys for these positions, or None if that would need a page that is not held."""
        shelf = self.shelves[table]
        held = sequence.held[shelf]
        span = page_span(first_seen(start, shelf.levels.window), end, PAGE_TOKENS)
        return shelf.row_of(held, start, end) if span.start in held and span.stop - 1 in held else None

    def catch_up(self, sequence: PagedSequence, keys: Sequence[Hashable], unbroken: Sequence[range] = ()) -> int:
        """Skip as many of the sequence's `keys` as the pool holds, but never into one of the `unbroken` stretches.

        Give how far any page matches them, which is where they part from every earlier sequence.
        """
        labels = labels_of(keys, sequence.is_long)
        matches = {shelf: [shelf.matches(label) for label in labels] for shelf in self.shelves.values()}
        ends = set(_matched_ends(matches.values()))
        stops = {next((stretch.start for stretch in unbroken if end in stretch), end) for end in ends}
        for length in sorted((stop for stop in stops if stop > sequence.length), reverse=True):
            if needed := _needed_at(length, matches):
                self._move(sequence, needed, labels_of(keys[:length], sequence.is_long), length)
                break
        return max(ends, default=0)

    def place_bookmarks(self, sequence: PagedSequence, parting: int, prompt_length: int) -> None:
        """Choose where a prompt's recurrent state is kept: where it parts from the others, and near its end."""
        if self.has_states:
            places = [parting, *(prompt_length - distance for distance in BOOKMARK_DISTANCES)]
            sequence.bookmarks.update(place - place % PAGE_TOKENS for place in places)

    def advance(self, sequence: PagedSequence, keys: Sequence[Hashable]) -> None:
        """Accept the first tokens of the run that has just ended. The pages of any after them are given back."""
        sequence.extend(keys)
        self.settle(sequence, sequence.length)

    def settle(self, sequence: PagedSequence, length: int) -> None:
        """Make a sequence's first tokens certain, and take back any guesses after them."""
        sequence.cut(length)
        for shelf in self.shelves.values():
            shelf.settle(sequence, is_closing=False)
        sequence.settled = length

    def close(self, sequence: PagedSequence, useful: int | None = None) -> None:
        """End a sequence. Its pages stay for later ones, and its last pages are the first to make way.

        Pages past its first `useful` tokens, as a weighed choice's are, make way before those of any other sequence.
        """
        for shelf, held in sequence.held.items():
            shelf.settle(sequence, is_closing=True)
            for place in sorted(held, reverse=True):
                page = held.pop(place)
                shelf.let_go(page)
                if useful and page in shelf.idle and min(shelf.levels.ends[page], sequence.length) > useful:
                    shelf.idle.move_to_end(page, last=False)

    def forget_holders(self) -> None:
        for shelf in self.shelves.values():
            shelf.forget_holders()

    def _move(self, sequence: PagedSequence, needed: dict[Shelf, Held], labels: list[Label], length: int) -> None:
        for shelf, held in needed.items():
            for page in held.values():
                shelf.hold(page)
            for page in sequence.held[shelf].values():
                shelf.let_go(page)
        sequence.held = needed
        sequence.labels = labels
        sequence.length = sequence.settled = length


def _needed_at(length: int, matches: dict[Shelf, list[dict[int, int]]]) -> dict[Shelf, Held] | None:
    """Pick what a sequence of this length must hold, or give None if any page is missing.

    States and windows are asked first, since they lack a page most often, and answer without going through them all.
    """
    needed = {}
    for shelf in sorted(matches, key=lambda shelf: isinstance(shelf, KeyShelf) and not shelf.levels.window):
        held = shelf.needed_at(length, matches[shelf])
        if held is None:
            return None
        needed[shelf] = held
    return needed


def _matched_ends(matches: Iterable[list[dict[int, int]]]) -> Iterator[int]:
    for by_page in matches:
        for index, found in enumerate(by_page):
            yield from (index * PAGE_TOKENS + length for length in found)
