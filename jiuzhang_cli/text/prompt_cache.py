"""A file that keeps a prompt's keys and values between commands.

After a heading, it holds blocks of tokens in order: a count, a checksum, the ids, and each cache pond's part. A
block's checksum also covers every block before it, and everything else that the values depend on. So a block that
passes is right for this run, and a new prompt rewrites only the blocks after those that it shares.
"""

import fcntl
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from os.path import commonprefix
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from xxhash import xxh3_128

from jiuzhang_cli import __version__
from jiuzhang_cli.backends.cpu.cache import cache_key
from jiuzhang_cli.checkpoints.weight_files import loaded_checksum
from jiuzhang_cli.engine.caches import Caches
from jiuzhang_cli.engine.states import AppendedCache
from jiuzhang_cli.errors import RunError, UsageError
from jiuzhang_cli.files import is_stream, write_whole
from jiuzhang_cli.text.model import TextModel

HEADING = b"Jiuzhang prompt cache\n"
BLOCK_TOKENS = 64
BLOCK_START = struct.Struct("<I16s")  # the count of tokens, and the checksum
ID_TYPE = np.dtype("<i8")


class PromptCache:
    """Making one refuses a file that is something else."""

    def __init__(self, path: Path, model: TextModel) -> None:
        self.path = path
        self.model = model
        if not model.session.device.is_host:
            raise UsageError("`prompt_cache` works only on the CPU. Add `device=cpu`.")
        if not model.can_rewind:
            raise UsageError("`prompt_cache` cannot take effect: this model's state does not keep every token.")
        if is_stream(path):
            raise UsageError(f"`prompt_cache` needs a file of its own, and {path} is not one.")
        with self._opened():
            pass

    @contextmanager
    def restoring(self, caches: Caches, slot: int, prompt: Sequence[int], kernels: int) -> Iterator[int]:
        """Fills the slot with the start of the prompt, and gives its length. The rest is stored after the block.

        `kernels` tells apart the sets of kernels that read prompts, since their sums round differently.
        """
        states = {name: state for name, state in caches.states.items() if type(state) is AppendedCache}
        assert len(states) == len(caches.states), "the capacity must keep every token"
        blocks = Blocks(list(states.values()), slot, self._conditions(states, kernels))
        with self._opened() as file:
            known = blocks.read(file, prompt) if file else 0
        yield known
        if known < len(prompt):
            self._store(blocks, prompt)

    def _store(self, blocks: "Blocks", prompt: Sequence[int]) -> None:
        if not self.path.exists() or not self.path.stat().st_size:
            write_whole(self.path, HEADING)
        with self._opened("r+b") as file:
            if file:
                blocks.write(file, prompt)

    @contextmanager
    def _opened(self, mode: str = "rb") -> Iterator[Any]:
        """Gives the file just past its heading, or None if there is none yet."""
        if not self.path.exists():
            yield None
            return
        try:
            with self.path.open(mode) as file:
                fcntl.flock(file, fcntl.LOCK_SH if mode == "rb" else fcntl.LOCK_EX)
                if file.read(len(HEADING)) not in (HEADING, b""):
                    raise UsageError(f"{self.path} is not a prompt cache, so it was left alone. Name another file.")
                yield file
        except OSError as error:
            raise RunError(f"Cannot use {self.path}: {error.strerror}.") from error

    def _conditions(self, states: Mapping[str, AppendedCache], kernels: int) -> bytes:
        """A digest of all that the values depend on, but for the tokens."""
        options = self.model.session.options
        settings = (options.backend, options.quant, options.dtype, options.random_weights, options.variant)
        ponds = [(name, state.span(0, 0, 1).shape, state.pond.dtype) for name, state in states.items()]
        conditions = xxh3_128(repr((__version__, cache_key(), settings, kernels, ponds)).encode())
        conditions.update(loaded_checksum(self.model.source))
        return conditions.digest()


class Blocks:
    """Moves blocks between the file and one slot. It remembers how far the two are known to be the same."""

    def __init__(self, states: Sequence[AppendedCache], slot: int, conditions: bytes) -> None:
        self.states = states
        self.slot = slot
        self.token_bytes = ID_TYPE.itemsize + sum(state.span(slot, 0, 1).nbytes for state in self.states)
        self.whole_blocks = 0  # that are full, and that the prompt starts with
        self.checksum = conditions  # of the last of them

    def read(self, file: BinaryIO, prompt: Sequence[int]) -> int:
        """Gives how many of the prompt's tokens it found. It stops at the first block that differs or is damaged."""
        known = 0
        while block := self._next_block(file):
            count, checksum, content = block
            ids = content[: count * ID_TYPE.itemsize].view(ID_TYPE).tolist()
            shared = len(commonprefix([ids, list(prompt[known : known + count])]))
            self._scatter(content, count, known, shared)
            known += shared
            if shared < BLOCK_TOKENS:
                break
            self.whole_blocks += 1
            self.checksum = checksum
        for state in self.states:
            state.lengths[self.slot] = known
        return known

    def write(self, file: BinaryIO, prompt: Sequence[int]) -> None:
        """If another run has changed the earlier blocks meanwhile, these will only fail their checksums."""
        file.truncate(file.seek(len(HEADING) + self.whole_blocks * self._block_bytes(BLOCK_TOKENS)))
        for start in range(self.whole_blocks * BLOCK_TOKENS, len(prompt), BLOCK_TOKENS):
            ids = np.array(prompt[start : start + BLOCK_TOKENS], ID_TYPE)
            spans = [state.span(self.slot, start, start + len(ids)) for state in self.states]
            content = np.concatenate([ids.view(np.uint8), *spans], axis=None)
            self.checksum = self._checksum_of(content)
            file.write(BLOCK_START.pack(len(ids), self.checksum))
            file.write(content.data)

    def _next_block(self, file: BinaryIO) -> tuple[int, bytes, np.ndarray] | None:
        start = file.read(BLOCK_START.size)
        if len(start) < BLOCK_START.size:
            return None
        count, checksum = BLOCK_START.unpack(start)
        if count > BLOCK_TOKENS:
            return None
        content = np.frombuffer(file.read(count * self.token_bytes), np.uint8)
        is_whole = len(content) == count * self.token_bytes and self._checksum_of(content) == checksum
        return (count, checksum, content) if is_whole and count else None

    def _scatter(self, content: np.ndarray, count: int, start: int, wanted: int) -> None:
        """Copies the first `wanted` of a block's `count` tokens into the slot."""
        offset = count * ID_TYPE.itemsize
        for state in self.states:
            target = state.span(self.slot, start, start + wanted)
            heads, _, head_bytes = target.shape
            stored = content[offset : offset + heads * count * head_bytes].reshape(heads, count, head_bytes)
            target[...] = stored[:, :wanted]
            offset += stored.size

    def _checksum_of(self, content: np.ndarray) -> bytes:
        checksum = xxh3_128(self.checksum)
        checksum.update(content.data)
        return checksum.digest()

    def _block_bytes(self, count: int) -> int:
        return BLOCK_START.size + count * self.token_bytes
