"""Declaring the body of a request to an API. Each of its keys takes effect, is passed over, or is refused by name."""

import json
from collections.abc import Mapping
from functools import cache
from typing import Any, ClassVar, Literal, Self, get_args, get_origin

import msgspec
from msgspec.structs import FieldInfo

from jiuzhang_cli.declared import Option, converted
from jiuzhang_cli.errors import UsageError

MOST_NAMED = 30


class BadBody(UsageError):
    """The faults of a body. Its `unknown` keys are as the client spelled them, even where we have such an option."""

    def __init__(self, unknown: list[str], faults: list[str]) -> None:
        super().__init__(" ".join([_not_supported(unknown), *faults]).strip())
        self.unknown = unknown


class Body(msgspec.Struct, kw_only=True):
    """The body of a request. A subclass's fields are the API's own keys. Null means absent, whatever a field's type."""

    # Keys that do not change the answer, and so may hold anything.
    harmless: ClassVar[tuple[str, ...]] = ()
    # By the API's name for a field or for one of our options, its name here.
    other_names: ClassVar[Mapping[str, str]] = {}
    # For some keys that are refused, what to do instead.
    advice: ClassVar[Mapping[str, str]] = {}

    # These two are no keys. `read` fills them in.
    options: dict[str, Any] = {}
    passed_over: list[str] = []

    @classmethod
    def read(cls, given: Mapping[str, Any], known: Mapping[str, Option] | None = None) -> Self:
        """Check a body, and name all its faults in one refusal.

        It may also set the `known` options, but never one that names a file.
        """
        declared = _fields(cls)
        allowed = {name: rules for name, rules in (known or {}).items() if not rules.names_files}
        present = {key: value for key, value in given.items() if value is not None}
        values: dict[str, Any] = {}
        unknown = []
        faults = [f"`{name}` is missing." for name, field in declared.items() if field.required and name not in present]
        for key, value in present.items():
            name = cls.other_names.get(key, key)
            try:
                if name in declared:
                    _keep(values, key, name, typed(key, value, declared[name].type))
                elif name in allowed:
                    _keep(values, key, name, converted(allowed[name], value))
                elif key in cls.advice:
                    faults.append(f"`{key}` is not supported. {cls.advice[key]}")
                elif key not in cls.harmless:
                    unknown.append(key)
            except UsageError as error:
                faults.append(str(error))
        if unknown or faults:
            raise BadBody(unknown, faults)
        return cls(
            **{name: value for name, value in values.items() if name in declared},
            options={name: value for name, value in values.items() if name not in declared},
            passed_over=[key for key in present if key in cls.harmless],
        )


@cache
def _fields(kind: type[Body]) -> dict[str, FieldInfo]:
    return {field.name: field for field in msgspec.structs.fields(kind) if field.name not in Body.__struct_fields__}


def _keep(values: dict[str, Any], key: str, name: str, value: Any) -> None:
    if values.setdefault(name, value) != value:
        raise UsageError(f"`{name}` is given twice, differently. Remove {key!r}.")


def typed(key: str, value: Any, kind: Any) -> Any:
    """Convert the value of a key to a declared type, or refuse it by that key."""
    is_whole = isinstance(value, float) and value.is_integer()  # some languages write every number as 16.0
    try:
        return msgspec.convert(int(value) if is_whole else value, kind)
    except msgspec.ValidationError as error:
        if get_origin(kind) is Literal:
            choices = " or ".join(map(json.dumps, get_args(kind)))
            raise UsageError(f"`{key}` is supported only as {choices}.") from error
        problem, _, place = str(error).replace("`", "").rpartition(" - at $")
        if not problem:
            problem, place = place, ""
        where = f" at {place[:80]}" if place else ""
        raise UsageError(f"`{key}` is not valid{where}: {problem[:120]}.") from error


def _not_supported(keys: list[str]) -> str:
    names = ", ".join(f"`{key[:40]}`" for key in keys[:MOST_NAMED])
    if len(keys) > MOST_NAMED:
        names += f" and {len(keys) - MOST_NAMED:,} more"
    if len(keys) == 1:
        return f"{names} is not supported. Remove it."
    return f"{names} are not supported. Remove them." if keys else ""
