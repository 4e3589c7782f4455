"""A vocabulary's tokens and their ids, held in one of two ways."""

from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple, Protocol
from zlib import crc32

import numpy as np

HASH_VALUES = 1 << 20


class TokenList(Protocol):
    """The ids count up from 0."""

    def size(self) -> int: ...

    def longest(self) -> int:
        """Count the characters of the longest token."""

    def spelling(self, index: int) -> str: ...

    def ids_of(self, wanted: Iterable[str]) -> dict[str, int]:
        """Find the ids of those `wanted` tokens that the vocabulary has."""

    def all_ids(self) -> dict[str, int]: ...


class ListedTokens:
    """A vocabulary held as Python's own strings."""

    def __init__(self, ids: dict[str, int]) -> None:
        self._ids = ids
        self._spellings = list(ids)

    def size(self) -> int:
        return len(self._ids)

    def longest(self) -> int:
        return max(map(len, self._spellings))

    def spelling(self, index: int) -> str:
        return self._spellings[index]

    def ids_of(self, wanted: Iterable[str]) -> dict[str, int]:
        return {token: self._ids[token] for token in wanted if token in self._ids}

    def all_ids(self) -> dict[str, int]:
        return self._ids


class PackedTokens(NamedTuple):
    """A vocabulary held as one string and two arrays, which are read with no object made for each token."""

    joined: str
    bounds: np.ndarray  # token i is joined[bounds[i] : bounds[i + 1]]
    hashes: np.ndarray

    @classmethod
    def of(cls, spellings: list[str]) -> "PackedTokens":
        bounds = np.cumsum([0, *map(len, spellings)], dtype=np.int32)
        return cls("".join(spellings), bounds, _hashes(spellings))

    def size(self) -> int:
        return len(self.hashes)

    def longest(self) -> int:
        return int(np.diff(self.bounds).max())

    def spelling(self, index: int) -> str:
        return self.joined[self.bounds[index] : self.bounds[index + 1]]

    def ids_of(self, wanted: Iterable[str]) -> dict[str, int]:
        wanted = set(wanted)
        is_wanted_hash = np.zeros(HASH_VALUES, bool)
        is_wanted_hash[_hashes(wanted)] = True
        candidates = np.flatnonzero(is_wanted_hash[self.hashes]).tolist()
        return {token: index for index in candidates if (token := self.spelling(index)) in wanted}

    def all_ids(self) -> dict[str, int]:
        return {self.joined[start:end]: index for index, (start, end) in enumerate(pairwise(self.bounds.tolist()))}


def _hashes(tokens: Iterable[str]) -> np.ndarray:
    return np.array([crc32(token.encode(errors="surrogatepass")) % HASH_VALUES for token in tokens], np.int32)
