"""Options that are declared once, as the fields of a dataclass that checks itself.

Flags, Python keywords, batch rows and resume settings are all derived from these fields.
"""

import json
import math
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import Field, dataclass, field, fields
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, ClassVar, Literal, NamedTuple, Self, Union, get_args, get_origin

from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.text_input import checked_text

RANDOM_SEED = -1  # as in llama.cpp and AUTOMATIC1111
BOOLEAN_WORDS = {
    "true": True,
    "yes": True,
    "on": True,
    "1": True,
    "false": False,
    "no": False,
    "off": False,
    "0": False,
}


class Option(NamedTuple):
    """What one field takes. `option` makes it, and `options_of` adds the field's name, type and default."""

    help: str
    metavar: str | None = None
    short: str | None = None  # a one-letter flag
    least: float | None = None
    above: float | None = None
    most: float | None = None
    read: Callable[[Any], Any] | None = None  # replaces the usual conversion, and must accept its own result
    repeatable: bool = False
    names_files: bool = False  # so a network client may not set it. A field of paths need not say so.
    name: str = ""
    kind: Any = None  # the type of one value
    default: Any = None

    @property
    def flag(self) -> str:
        """Spell the option as a flag.

        A name that Python reserves, such as `from`, is declared with an underscore after.
        """
        return "--" + self.name.removesuffix("_").replace("_", "-")

    @property
    def choices(self) -> tuple[str, ...]:
        return get_args(self.kind) if get_origin(self.kind) is Literal else ()


def option(help: str, metavar: str | None = None, *, default: Any = None, **rules: Any) -> Any:
    """Declare a field of a `Declared` class. The `rules` are those of `Option`."""
    return field(default=default, metadata={"option": Option(help, metavar, **rules)})


def seed_option() -> Any:
    return option("Default, or -1: random, and reported.", "N", least=RANDOM_SEED, most=2**63)


def chosen_seed(seed: int | None) -> int:
    """Return the seed to run with. Use this, and never a request's own `seed`, which may only ask for a random one."""
    return int.from_bytes(os.urandom(4)) if seed is None or seed == RANDOM_SEED else seed


def options_of(declaration: type["Declared"]) -> dict[str, Option]:
    """Give a class's options by keyword, in the order of its fields."""
    return _options_of(fields(declaration))


@cache
def _options_of(declared_fields: tuple[Field[Any], ...]) -> dict[str, Option]:
    found = {}
    for declared in declared_fields:
        rules: Option = declared.metadata["option"]
        kind = _without_none(declared.type)
        if get_origin(kind) is tuple and get_args(kind)[-1] is Ellipsis and not rules.read:
            rules = rules._replace(repeatable=True)
            kind = get_args(kind)[0]
        if kind is Path:
            rules = rules._replace(names_files=True)
        found[declared.name] = rules._replace(name=declared.name, kind=kind, default=declared.default)
    return found


@dataclass(frozen=True, kw_only=True)
class Declared:
    """The base of every class of options. Each value is converted and checked, so an instance is always valid.

    None means absent.
    """

    heading: ClassVar[str | None] = None  # for help to list these options apart from a command's own

    def __post_init__(self) -> None:
        for name, rules in options_of(type(self)).items():
            value = getattr(self, name)
            if value is not rules.default:
                self._set(name, converted(rules, value))
        self.check()

    def check(self) -> None:
        """Refuse values that are each valid, but not together."""

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        """Make an instance. An unknown keyword is a `UsageError` with a suggestion."""
        known = options_of(cls)
        for name in keywords:
            if name not in known:
                raise UsageError(f"{name!r} is not an option here.{suggestion(name, list(known))}")
        return cls(**keywords)

    @classmethod
    def converted_keywords(cls, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """Check and convert each value by itself, for keywords that are only part of an instance."""
        return {name: converted(options_of(cls)[name], value) for name, value in keywords.items()}

    def is_set(self, name: str) -> bool:
        value = getattr(self, name)
        return not (value is None or value is False or value == () or value == {})

    def refuse_together(self, name: str, *others: str) -> None:
        for other in others:
            if self.is_set(name) and self.is_set(other):
                raise UsageError(f"`{name}` and `{other}` cannot be used together. Drop one.")

    def refuse_without(self, needed: str, *names: str) -> None:
        for name in names:
            if self.is_set(name) and not self.is_set(needed):
                raise UsageError(f"`{name}` cannot take effect without `{needed}`.")

    def _set(self, name: str, value: Any) -> None:
        """Set a frozen field. Use this only while the instance is being made."""
        object.__setattr__(self, name, value)


def suggestion(word: str, known: list[str], closeness: float = 0.6) -> str:
    """Word a "Did you mean" to add to a refusal, with a space before it, or nothing if no known word is close."""
    from difflib import get_close_matches

    near = get_close_matches(word, known, 1, closeness)
    return f" Did you mean {near[0]}?" if near else ""


def converted(rules: Option, value: Any) -> Any:
    """Convert a value to its field's type, from any form that a flag, a JSON row or a Python caller gives it in."""
    if value is None:
        return rules.default
    if rules.read:
        return rules.read(value)
    if rules.repeatable:
        return tuple(_one_value(rules, item) for item in as_list(value))
    return _one_value(rules, value)


def as_list(value: Any) -> list[Any]:
    """Wrap a lone value in a list, since a repeatable option also takes one."""
    return list(value) if isinstance(value, list | tuple) else [value]


def _without_none(annotation: Any) -> Any:
    if get_origin(annotation) in (Union, UnionType):
        return next(member for member in get_args(annotation) if member is not NoneType)
    return annotation


def _one_value(rules: Option, value: Any) -> Any:
    if rules.choices:
        if value not in rules.choices:
            raise _refusal(rules, value, f"one of {', '.join(rules.choices)}")
        return value
    if rules.kind is bool:
        if str(value).lower() not in BOOLEAN_WORDS:
            raise _refusal(rules, value, "true or false")
        return BOOLEAN_WORDS[str(value).lower()]
    if rules.kind is Path:
        if not isinstance(value, str | Path) or "\0" in str(value):
            raise _refusal(rules, value, "a file name")
        return Path(value)
    if rules.kind is str:
        if isinstance(value, bool) or not isinstance(value, str | int | float):
            raise _refusal(rules, value, "text")
        return checked_text(str(value), f"`{rules.name}`")
    return _number(rules, value)


def _number(rules: Option, value: Any) -> float:
    number = math.nan  # which is in no range
    with suppress(TypeError, ValueError, OverflowError):
        # A table that has gaps in a column of counts is often saved with 2.0 for 2.
        is_count_as_text = rules.kind is int and isinstance(value, str)
        number = rules.kind(value.removesuffix(".0") if is_count_as_text else value)
    was_rounded = not isinstance(value, str) and number != value
    lowest = -math.inf if rules.least is None else rules.least
    highest = math.inf if rules.most is None else rules.most
    is_in_range = lowest <= number <= highest and (rules.above is None or number > rules.above)
    if isinstance(value, bool) or was_rounded or not is_in_range:
        bounds = {"at least": rules.least, "above": rules.above, "at most": rules.most}
        limits = " and ".join(f"{words} {bound:,}" for words, bound in bounds.items() if bound is not None)
        raise _refusal(rules, value, f"{'a whole number' if rules.kind is int else 'a number'}, {limits}")
    return number


def _refusal(rules: Option, value: Any, wanted: str) -> UsageError:
    shown = json.dumps(value, default=str)[:40]
    return UsageError(f"`{rules.name}` must be {wanted}, not {shown}.")
