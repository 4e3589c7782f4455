"""A file that keeps a prompt's pages between commands.

After a heading, it holds the pages of keys and values in order, and then a few recurrent states. Each entry has a
checksum that also covers all the tokens before it, and everything else that its values depend on. So an entry that
passes is right for this run, and a new prompt rewrites only the entries after those that it shares.
"""

import fcntl
import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from xxhash import xxh3_128

from jiuzhang_cli import __version__
from jiuzhang_cli.backends.cpu.cache import cache_key
from jiuzhang_cli.checkpoints.weight_files import loaded_checksum
from jiuzhang_cli.engine.states import PAGE_TOKENS
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.files import is_stream
from jiuzhang_cli.text.answer import Answer
from jiuzhang_cli.text.engine import TextEngine
from jiuzhang_cli.text.model import TextModel
from jiuzhang_cli.text.pages import Label, PagePool, Shelf, StateShelf, common_length, labels_of
from jiuzhang_cli.text.sizing import KEPT_FOR_EACH

HEADING = b"Jiuzhang prompt cache\n"
# The shelf's number, the position after the entry's last token, and the checksum. Its ids and its pages follow.
ENTRY_START = struct.Struct("<II16s")
ID_TYPE = np.dtype("<i8")
# The prompt's tokens can be read from the file, so only its owner may read that.
PRIVATE = 0o600


class PromptCache:
    """A file of a prompt's pages. Making one refuses a file that is something else."""

    def __init__(self, path: Path, model: TextModel) -> None:
        self.path = path
        self.model = model
        if not model.session.device.is_host:
            raise UsageError("`prompt_cache` works only on the CPU. Add `device=cpu`.")
        if is_stream(path):
            raise UsageError(f"`prompt_cache` needs a file of its own, and {path} is not one.")
        try:
            if path.exists() or not path.parent.is_dir():
                with self._opened(os.O_RDONLY):
                    pass
        except OSError as error:
            raise UsageError(f"Cannot use {path} as `prompt_cache`: {error.strerror}.") from error

    @contextmanager
    def serving(self, engine: TextEngine, answer: Answer) -> Iterator[None]:
        """Give the engine what the file has of the prompt, and after the block store what the engine has of it."""
        entries = Entries(engine.decoding.pool, labels_of(answer.cached_ids, answer.is_long), self._conditions(engine))
        if self.path.exists():
            with self._noting_failure("read"), self._opened(os.O_RDONLY) as file:
                entries.read(file)
        try:
            yield
        finally:  # an answer that is cut short, as by a closed pipe, has still read its prompt
            engine.cancel_all()
            if entries.has_news():
                self.model.source.check_unchanged()
                with self._noting_failure("updated"), self._opened(os.O_RDWR | os.O_CREAT) as file:
                    entries.write(file)

    @contextmanager
    def _noting_failure(self, verb: str) -> Iterator[None]:
        """Let the answer stand when the file fails, since the cache only saves time."""
        try:
            yield
        except OSError as error:
            self.model.session.note(f"The prompt cache {self.path} was not {verb}: {error.strerror}.")

    @contextmanager
    def _opened(self, flags: int) -> Iterator[BinaryIO]:
        """Lock the file, and give it just past its heading. An empty file counts as a cache."""
        reads_only = flags == os.O_RDONLY
        with os.fdopen(os.open(self.path, flags, PRIVATE), "rb" if reads_only else "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_SH if reads_only else fcntl.LOCK_EX)
            if file.read(len(HEADING)) not in (HEADING, b""):
                raise UsageError(f"{self.path} is not a prompt cache, so it was left alone. Name another file.")
            yield file

    def _conditions(self, engine: TextEngine) -> bytes:
        """Digest all that the values depend on, but for the tokens."""
        options = self.model.session.options
        settings = (options.backend, options.quant, options.dtype, options.random_weights, options.variant)
        ponds = [(pond.name, pond.shape[1:], pond.dtype) for pond in engine.decoding.stage.plan.having("cache")]
        conditions = xxh3_128(repr((__version__, cache_key(), settings, ponds)).encode())
        conditions.update(loaded_checksum(self.model.source))
        if self.model.loras:
            conditions.update(self.model.loras.checksum())
        return conditions.digest()


class Entry(NamedTuple):
    shelf: int
    end: int  # the position after its last token


class Entries:
    """Moves a prompt's pages between the file and the pool."""

    def __init__(self, pool: PagePool, labels: list[Label], conditions: bytes) -> None:
        self.shelves = list(pool.shelves.values())
        self.labels = labels
        self.conditions = conditions
        self.found: set[Entry] = set()  # what the file has of the prompt
        self.lasting: list[Entry] = []  # its first entries, which are whole pages of the prompt and so can stay
        self.lasting_bytes = len(HEADING)

    def read(self, file: BinaryIO) -> None:
        """Put into the pool each entry that serves the prompt. Stop at one that is damaged."""
        while len(start := file.read(ENTRY_START.size)) == ENTRY_START.size:
            number, end, checksum = ENTRY_START.unpack(start)
            if number >= len(self.shelves) or not end:
                return
            shelf = self.shelves[number]
            index, last_place = divmod(end - 1, PAGE_TOKENS)
            ids = file.read((last_place + 1) * ID_TYPE.itemsize).ljust((last_place + 1) * ID_TYPE.itemsize)
            keys = tuple(np.frombuffer(ids, ID_TYPE).tolist())
            shared = common_length(keys, self.labels[index].keys) if index < len(self.labels) else 0
            page_bytes = sum(memory.nbytes for memory in _memories(shelf, 0))
            if shared < (len(keys) if isinstance(shelf, StateShelf) else 1):
                file.seek(page_bytes, os.SEEK_CUR)
                continue
            label = Label(self.labels[index].before, keys)
            content = np.frombuffer(file.read(page_bytes), np.uint8)
            if self._checksum(Entry(number, end), label, [content]) != checksum:
                continue
            self._restore(shelf, label, end, content)
            entry = Entry(number, index * PAGE_TOKENS + shared)
            self.found.add(entry)
            follows_on = file.tell() == self.lasting_bytes + ENTRY_START.size + len(ids) + page_bytes
            if follows_on and shared == PAGE_TOKENS and not isinstance(shelf, StateShelf):
                self.lasting.append(entry)
                self.lasting_bytes = file.tell()

    def has_news(self) -> bool:
        return not self.found.issuperset(self._in_pool())

    def write(self, file: BinaryIO) -> None:
        """Replace the entries after the lasting ones. If another run has changed those, each is still checked."""
        os.fchmod(file.fileno(), PRIVATE)
        file.seek(0)
        file.write(HEADING)
        file.truncate(file.seek(self.lasting_bytes))
        lasting = set(self.lasting)
        for entry, page in self._in_pool().items():
            if entry not in lasting:
                index, last_place = divmod(entry.end - 1, PAGE_TOKENS)
                before, keys = self.labels[index]
                label = Label(before, keys[: last_place + 1])
                memories = _memories(self.shelves[entry.shelf], page)
                file.write(ENTRY_START.pack(*entry, self._checksum(entry, label, memories)))
                file.writelines([np.array(label.keys, ID_TYPE).data, *(memory.data for memory in memories)])

    def _in_pool(self) -> dict[Entry, int]:
        """Find the pool's page for each entry that the file should have."""
        keys: dict[Entry, int] = {}
        states: dict[Entry, int] = {}
        for index, label in enumerate(self.labels):
            for number, shelf in enumerate(self.shelves):
                for length, page in sorted(shelf.matches(label).items()):
                    entries = states if isinstance(shelf, StateShelf) else keys
                    entries[Entry(number, index * PAGE_TOKENS + length)] = page
        return keys | dict(list(states.items())[-KEPT_FOR_EACH:])

    def _checksum(self, entry: Entry, label: Label, memories: Sequence[np.ndarray]) -> bytes:
        checksum = xxh3_128(self.conditions + repr(entry).encode() + label.after)
        for memory in memories:
            checksum.update(memory.data)
        return checksum.digest()

    def _restore(self, shelf: Shelf, label: Label, end: int, content: np.ndarray) -> None:
        page = shelf.take_for(end)
        for memory in _memories(shelf, page):
            memory[:] = content[: len(memory)]
            content = content[len(memory) :]
        shelf.let_go(shelf.labelled(page, label))


def _memories(shelf: Shelf, page: int) -> list[np.ndarray]:
    return [cache.by_page()[page] for cache in shelf.caches]
