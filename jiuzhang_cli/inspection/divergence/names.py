"""Spelling one log's names as a recording does: by the user's map, and then by the prefix that fits best."""

import re
from collections.abc import Collection, Mapping
from itertools import product
from pathlib import Path
from typing import NamedTuple

from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.text_input import read_json

LONGEST_PREFIX = 2  # in dotted parts
MOST_MAP_ENTRIES = 10_000


class NameMap:
    """A table that respells ponds' names.

    Each key is one or more whole dotted parts of a name. Its value replaces them, and None leaves the name out.
    """

    def __init__(self, entries: Mapping[str, str | None]) -> None:
        self.entries = entries
        self.used: set[str] = set()
        longest_first = "|".join(map(re.escape, sorted(entries, key=len, reverse=True)))
        self.pattern = re.compile(rf"(?<![^.])(?:{longest_first})(?![^.:])" if entries else "(?!)")

    @classmethod
    def read(cls, path: Path | None) -> "NameMap":
        entries = read_json(path) if path else {}
        is_object = isinstance(entries, dict)
        if not is_object or not all(key and isinstance(value, str | None) for key, value in entries.items()):
            raise UsageError(f'`map` {path} must hold a JSON object of names, such as {{"self_attn": "attention"}}.')
        if len(entries) > MOST_MAP_ENTRIES:
            raise UsageError(f"`map` {path} has more than {MOST_MAP_ENTRIES:,} names. One entry serves every layer.")
        return cls(entries)

    def over(self, defaults: Mapping[str, str | None]) -> "NameMap":
        """Give this map with more entries, which need not be used."""
        merged = NameMap({**defaults, **self.entries})
        merged.used.update(defaults)
        return merged

    def renamed(self, name: str) -> str | None:
        keys = self.pattern.findall(name)
        self.used.update(keys)
        if any(self.entries[key] is None for key in keys):
            return None
        replaced = self.pattern.sub(lambda match: self.entries[match[0]] or "", name)
        return ".".join(filter(None, replaced.split(".")))

    def refuse_unused(self, log: Path | str) -> None:
        for key in self.entries:
            if key not in self.used:
                raise UsageError(f"`map` has the key {key!r}, which is no part of a name in {log}.")


class Reprefixing(NamedTuple):
    """A wrapper adds a prefix such as `transformer.` to every name in it, and one side may lack the wrapper."""

    old: str
    new: str

    def __call__(self, name: str) -> str:
        return self.new + name.removeprefix(self.old) if name.startswith(self.old) else name


def best_reprefixing(ours: Collection[str], theirs: Collection[str]) -> tuple[Reprefixing, int]:
    """Find the change of prefix that gives the most of our names a counterpart, and count those names."""
    our_endings = _endings_by_prefix(ours)
    their_endings = _endings_by_prefix(theirs)
    counts = {
        Reprefixing(old, new): len(our_endings[old] & their_endings[new])
        for old, new in product(our_endings, their_endings)
    }
    best = max(counts, key=lambda change: (counts[change], change.old == change.new, -len(change.old + change.new)))
    return best, counts[best]


def _endings_by_prefix(names: Collection[str]) -> dict[str, set[str]]:
    """Group the names' endings by each short prefix. A prefix stops before a layer's number, to keep layers apart."""
    endings: dict[str, set[str]] = {"": set(names)}
    for name in sorted(names):
        prefix = ""
        for part in name.split(".")[:-1][:LONGEST_PREFIX]:
            if part.isdigit():
                break
            prefix += f"{part}."
            endings.setdefault(prefix, set()).add(name.removeprefix(prefix))
    return endings
