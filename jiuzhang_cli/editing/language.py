"""Reading edits, `PLACE OP VALUE`, from text and from Python's mappings. No model is consulted here."""

import json
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jiuzhang_cli.declared import as_list, suggestion
from jiuzhang_cli.editing.values import Values, file_and_weight, given_values, is_control_vector, is_number, read_values
from jiuzhang_cli.engine.changes import fits_glob
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.machines.elementwise import Operation
from jiuzhang_cli.text_input import checked_text

LONGEST_EDIT = 4096
LONGEST_GLOB = 200
MOST_EDITS = 1000
EXAMPLE = "'layers.9.heads[head=6] = 0'"
# The end of a span that has none.
ENDLESS = sys.maxsize
# A glob has brackets of its own, as in layers.[0-5].residual. Those of a selector hold an equals sign.
PLACE = re.compile(
    r"\s*(?:(?P<stage>\w+)/)?(?P<glob>(?:[\w.?]|\*(?!=)|\[[^]=]*\])+)(?P<selectors>(?:[\s,]*\[[^]=]*=[^]]*\])*)\s*"
)
OPERATION = re.compile(r"(?P<operation>[+*]?=)\s*(?P<value>.*)", re.DOTALL)
SPAN = re.compile(r"(?P<start>-?[0-9]{1,9})?\s*(?:(?P<colon>:)\s*(?P<stop>-?[0-9]{1,9})?)?")
SELECTORS = ("head", "token", "iteration")
# As a control vector is used when only its file is named.
CONTROLLED = "layers.*.residual += "


class Span(NamedTuple):
    """Some indexes, as in Python's slices. With no `stop`, and unless it `is_one` index, it never ends."""

    start: int = 0
    stop: int | None = None
    is_one: bool = False

    @property
    def has_fixed_length(self) -> bool:
        """Say whether its length is the same wherever the end lies that negative indexes count from."""
        return self.stop is None or (self.start < 0) == (self.stop < 0)

    def indexes(self, end: int = 0) -> range:
        """Give the indexes, of which negative ones count back from `end`."""
        start = self.start + end if self.start < 0 else self.start
        if self.is_one:
            return range(max(start, 0), start + 1)
        stop = ENDLESS if self.stop is None else self.stop + end if self.stop < 0 else self.stop
        return range(max(start, 0), stop)


EVERY = Span()


class Place(NamedTuple):
    glob: str
    stage: str | None = None
    head: Span = EVERY
    token: Span = EVERY
    iteration: Span = EVERY

    def matches(self, name: str) -> bool:
        """Say whether the glob fits a name. It may leave out dotted parts at the start, such as `model.`."""
        return fits_glob(f".{name}", f"*.{self.glob}")


@dataclass(frozen=True)
class Edit:
    """Two edits are equal if they do the same. A function may do otherwise next time, so each reading is new."""

    place: Place
    operation: Operation
    digest: str  # of its values
    written_place: str = field(compare=False)
    values: Values | None = field(compare=False, default=None, repr=False)
    function: Callable[[np.ndarray], Any] | None = field(compare=False, default=None)

    def __str__(self) -> str:
        name = getattr(self.function, "__name__", type(self.function).__name__)
        label = self.values.label if self.values else f"<function {name.strip('<>')}>"
        return f"{self.written_place} {self.operation} {label}"

    @property
    def file(self) -> Path | None:
        return self.values.file if self.values else None

    def without_folders(self) -> str:
        """Spell the edit with only the last part of its file's path, for a record that may be shared."""
        if not (self.values and self.values.file):
            return str(self)
        return f"{self.written_place} {self.operation} {self.values.label.rpartition(os.sep)[2]}"

    def refusal(self, problem: str) -> UsageError:
        return UsageError(f"`edit` '{str(self)[:200]}': {problem}")


def read_edits(given: Any) -> tuple[Edit, ...]:
    """Read a text, a mapping from places to values or functions, or a list of those."""
    items = as_list(given)
    if sum(len(item) if isinstance(item, Mapping) else 1 for item in items) > MOST_EDITS:
        raise UsageError(f"`edit` takes at most {MOST_EDITS:,} edits. A glob can name many ponds in one.")
    return tuple(edit for item in items for edit in _edits_in(item))


def read_places(given: Any, option: str) -> list[Place]:
    """Read one glob or several, each of which stands for whole ponds."""
    places = []
    for text in as_list(given) or [""]:
        place, _, rest = split_place(text, option)
        if rest or place != Place(place.glob, place.stage):
            raise UsageError(f"`{option}` takes a pond's glob, such as layers.*.residual, and not {text[:80]!r}.")
        places.append(place)
    return places


def file_in(text: str) -> Path | None:
    """Find the file that an edit names, without reading it."""
    *_, value = _split_edit(text)
    return None if is_number(value) else file_and_weight(value)[0]


def recorded_edits(record: str, find: Callable[[str], Path]) -> list[str] | None:
    """Read back a JSON list of edits `without_folders`, or give None if any cannot be. `find` says where a file is."""
    try:
        texts = json.loads(record)
    except (ValueError, RecursionError):
        return None
    edits = []
    for text in as_list(texts)[: MOST_EDITS + 1]:
        _, place, operation, value = _split_edit(str(text))
        if value.startswith("<"):  # an array or a function that was given in Python
            return None
        if not is_number(value):
            name, colon, weight = value.rpartition(":")
            value = f"{find(name)}:{weight}" if colon and is_number(weight) else str(find(value))
        edits.append(f"{place} {operation} {value}")
    return edits


def split_place(text: str, option: str = "edit") -> tuple[Place, str, str]:
    """Read the place that a text starts with. Give it, its spelling, and the rest of the text."""
    if not isinstance(text, str) or len(text) > LONGEST_EDIT:
        raise UsageError(f"`{option}` takes text of at most {LONGEST_EDIT:,} characters for each place.")
    match = PLACE.match(checked_text(text, f"`{option}`"))
    if not match or len(match["glob"]) > LONGEST_GLOB:
        raise UsageError(f"`{option}` {text[:80]!r} does not start with a pond's name, such as layers.3.residual.")
    if ":" in match["glob"]:
        raise UsageError(
            f"`{option}` {text[:80]!r}: write layers as layers.[10-20].residual, and tokens as [token=2:5]."
        )
    spans: dict[str, Span] = {}
    for selector in filter(str.strip, re.split(r"[][,]", match["selectors"])):
        name, span = _selector(selector, option)
        if spans.setdefault(name, span) is not span:
            raise UsageError(f"`{option}` {text[:80]!r} gives {name} twice. Give a range, or two edits.")
    return Place(match["glob"], match["stage"], **spans), match[0].strip(), text[match.end() :]


def _selector(text: str, option: str) -> tuple[str, Span]:
    name, _, indexes = (part.strip() for part in text.partition("="))
    if name not in SELECTORS:
        hint = suggestion(name, list(SELECTORS))
        raise UsageError(f"`{option}` selects by head, token or iteration, and not by {name[:40]!r}.{hint}")
    match = SPAN.fullmatch(indexes)
    if not (indexes and match):
        raise UsageError(f"`{option}`: {name} takes a number or a range such as 2:5, and not {indexes[:40]!r}.")
    if name != "token" and "-" in indexes:
        raise UsageError(f"`{option}`: {name} counts from 0. Only a token may be negative.")
    stop = None if match["stop"] is None else int(match["stop"])
    return name, Span(int(match["start"] or 0), stop, is_one=not match["colon"])


def _edits_in(item: Any) -> Iterator[Edit]:
    if isinstance(item, Edit):
        yield replace(item, digest=_unique_digest()) if item.function else item
    elif isinstance(item, Mapping):
        yield from (_paired(place, value) for place, value in item.items())
    elif isinstance(item, str | os.PathLike):
        yield _written(os.fspath(item))
    else:
        raise UsageError(f"`edit` takes text such as {EXAMPLE}, or a mapping, and not {type(item).__name__}.")


def _split_edit(text: str) -> tuple[Place, str, Operation, str]:
    """Give an edit's place, the spelling of that, its operation, and the text of its value."""
    place, written_place, rest = split_place(CONTROLLED + text if is_control_vector(text) else text)
    match = OPERATION.fullmatch(rest.strip())
    if not (match and match["value"]):
        raise UsageError(f"`edit` takes PLACE OP VALUE with =, += or *=, as in {EXAMPLE}, and not {text[:80]!r}.")
    operation: Any = match["operation"]
    return place, written_place, operation, match["value"]


def _written(text: str) -> Edit:
    place, written_place, operation, value = _split_edit(text)
    values = read_values(value)
    return Edit(place, operation, values.digest, written_place, values)


def _paired(key: Any, value: Any) -> Edit:
    """Read one item of a mapping. Its key may end in an operation, and otherwise the value replaces the pond's."""
    place, written_place, rest = split_place(key)
    operation: Any = rest.strip() or "="
    if operation not in ("=", "+=", "*="):
        raise UsageError(f"`edit`: a mapping's key is a place, which may end in += or *=, and not {key[:80]!r}.")
    if callable(value):
        return Edit(place, operation, _unique_digest(), written_place, function=value)
    values = read_values(os.fspath(value)) if isinstance(value, str | os.PathLike) else given_values(value)
    return Edit(place, operation, values.digest, written_place, values)


def _unique_digest() -> str:
    return os.urandom(16).hex()
