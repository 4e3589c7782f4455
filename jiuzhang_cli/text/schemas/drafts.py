"""Rewriting a schema of any draft in one plain form, so that the grammar and the validator read it alike.

The form is draft 2020-12 with constraints alone, in which every reference points into the root's `$defs`.
Nothing is ever fetched.
"""

import re
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urljoin

from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.text.schemas.reading import (
    CONSTRAINTS,
    COUNTS,
    DEFINITIONS,
    HOLDS_SCHEMAS,
    MAPS_TO_SCHEMAS,
    REFERENCES,
    Schema,
    children,
    unknown_keywords,
)


class References:
    """An index of one document's ids and anchors, in the spelling of any draft."""

    def __init__(self, root: Schema) -> None:
        self._named: dict[tuple[str, str], Schema] = {("", ""): root}  # by address and anchor
        self._addresses: dict[int, str] = {}  # of the resource that holds each part, by the part's id()
        self._dynamic_anchors: list[Any] = []
        self._index(root, "")

    def target(self, part: Schema, keyword: str) -> Any:
        """Follow the reference that the part has under this keyword."""
        reference = part[keyword]
        if not isinstance(reference, str):
            raise UsageError(f"The schema has a {keyword} that is not text.")
        address, fragment = _joined(self._addresses.get(id(part), ""), reference)
        if keyword != "$ref" and self._dynamic_anchors.count(fragment or True) > 1:
            raise UsageError(f"The schema cannot be enforced: its {keyword} has more than one target. Use $ref.")
        # Generators give each part an id of its own, and still mean the whole document by "#".
        for start in (address, "") if reference.startswith("#") else (address,):
            with suppress(LookupError, TypeError, ValueError):
                found = self._follow(start, fragment)
                self._index(found, start)  # it may lie under an unknown keyword
                return found
        raise UsageError(
            f"The schema cannot be enforced: its {keyword} {reference[:200]!r} is not in it, and nothing is fetched."
        )

    def _follow(self, address: str, fragment: str) -> Any:
        if not fragment.startswith("/"):
            return self._named[address, fragment]
        found: Any = self._named[address, ""]
        for step in fragment.split("/")[1:]:
            found = found[int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")]
        return found

    def _index(self, part: Any, address: str) -> None:
        if isinstance(part, list):
            for member in part:
                self._index(member, address)
        if not isinstance(part, dict) or id(part) in self._addresses:
            return
        anchors = [part.get("$anchor"), part.get("$dynamicAnchor")]
        if isinstance(own_id := part.get("$id", part.get("id")), str):
            address, fragment = _joined(address, own_id)
            anchors += ["", fragment]
        for anchor in anchors:
            if isinstance(anchor, str):
                self._named.setdefault((address, anchor), part)
        self._dynamic_anchors += [part[key] for key in ("$dynamicAnchor", "$recursiveAnchor") if key in part]
        self._addresses[id(part)] = address
        self._index(children(part), address)


def _joined(base: str, reference: str) -> tuple[str, str]:
    """Give the address and the fragment that a reference has where `base` is the address."""
    address, _, fragment = reference.partition("#")
    with suppress(ValueError):  # an id that is no URL still names its part
        address = urljoin(base, address)
    return address, unquote(fragment)


UUID_OF_VERSION = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"


class PlainSchema:
    """A schema that has been rewritten.

    `schema` is the plain form, and `ignored` has the unknown keywords that it leaves out.
    """

    def __init__(self, given: Schema, forgives_slips: bool = False) -> None:
        """Rewrite the given schema. A misspelled constraint is refused, unless this `forgives_slips`."""
        self._forgives_slips = forgives_slips
        self.ignored: set[str] = set()
        self._references = References(given)
        self._is_draft_3 = "/draft-03/" in str(given.get("$schema"))
        self._names: dict[int, str] = {}  # in `$defs`, by the id() of the part that is referred to
        self._unwritten: list[Any] = []
        self.schema: Schema = self._plain(given)
        while self._unwritten:
            target = self._unwritten.pop()
            self.schema.setdefault("$defs", {})[self._names[id(target)]] = self._plain(target)

    def _plain(self, given: Any) -> Any:
        """Rewrite a schema or a list of them. What is malformed stays, for the validator to refuse."""
        if isinstance(given, list):
            return [self._plain(member) for member in given]
        if not isinstance(given, dict):
            return given
        part = _without_draft_3_keywords(given) if self._is_draft_3 else given
        self.ignored.update(unknown_keywords(part, "The schema", self._forgives_slips))
        part = {keyword: value for keyword, value in part.items() if _constrains(keyword, value)}
        for rewrite in (_required, _types, _tuples, _dependencies, _numbers, _uuids):
            rewrite(part)
        for keyword, value in part.items():
            if keyword in HOLDS_SCHEMAS:
                part[keyword] = self._plain(value)
            elif keyword in MAPS_TO_SCHEMAS and isinstance(value, dict):
                part[keyword] = {name: self._plain(member) for name, member in value.items()}
        for keyword in REFERENCES:
            if keyword in part:
                self._refer(part, keyword, self._references.target(given, keyword))
        return part

    def _refer(self, part: Schema, keyword: str, target: Any) -> None:
        if id(target) not in self._names:
            name = re.sub("[^A-Za-z0-9]", "", part[keyword].rpartition("/")[2])  # for messages
            self._names[id(target)] = f"{name}_{len(self._names)}"
            self._unwritten.append(target)
        reference = {"$ref": f"#/$defs/{self._names[id(target)]}"}
        if keyword == "$ref":
            part.update(reference)
        else:
            del part[keyword]
            _add_rules(part, reference)


def _constrains(keyword: str, value: Any) -> bool:
    """Say whether to keep a keyword. Programs write null for an absent value, and some write [] for an empty object."""
    if keyword not in CONSTRAINTS or keyword in DEFINITIONS:
        return False
    return keyword == "const" or not (value is None or (value == [] and keyword in MAPS_TO_SCHEMAS))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _add_rules(part: Schema, *rules: Any) -> None:
    part["allOf"] = [*_listed(part.get("allOf", [])), *rules]


def _without_draft_3_keywords(given: Schema) -> Schema:
    part = dict(given)
    if "divisibleBy" in part:
        part["multipleOf"] = part.pop("divisibleBy")
    if extended := part.pop("extends", None):
        _add_rules(part, *_listed(extended))
    if "disallow" in part:
        _add_rules(part, {"not": {"type": part.pop("disallow")}})
    return part


def _required(part: Schema) -> None:
    """List the properties that say `"required": true` of themselves, as in draft 3."""
    if isinstance(part.get("required"), bool):
        del part["required"]
    names = part.get("required", [])
    properties = part.get("properties")
    if isinstance(names, list) and all(isinstance(name, str) for name in names):
        members = properties.items() if isinstance(properties, dict) else ()
        flagged = [name for name, member in members if isinstance(member, dict) and member.get("required") is True]
        if names or flagged:
            part["required"] = list(dict.fromkeys([*names, *flagged]))


def _types(part: Schema) -> None:
    """Read draft 3's `any` and its schemas among the types, and the capitals of Google's APIs."""
    if "type" not in part:
        return
    types = [kind.lower() if isinstance(kind, str) else kind for kind in _listed(part["type"])]
    if "any" in types:
        del part["type"]
    elif isinstance(part["type"], list) and any(isinstance(kind, dict) for kind in types):
        del part["type"]
        _add_rules(part, {"anyOf": [kind if isinstance(kind, dict) else {"type": kind} for kind in types]})
    else:
        part["type"] = types[0] if len(types) == 1 else types


def _tuples(part: Schema) -> None:
    """Rename a list of `items`, and the `additionalItems` that mean nothing without one."""
    rest = part.pop("additionalItems", None)
    if isinstance(part.get("items"), list):
        if first := part.pop("items"):
            part["prefixItems"] = first
        if rest is not None:
            part["items"] = rest


def _dependencies(part: Schema) -> None:
    """Split `dependencies` into those on names and those on schemas."""
    if isinstance(part.get("dependencies"), dict):
        for name, needed in part.pop("dependencies").items():
            if isinstance(needed, str | list):
                _add_rules(part, {"dependentRequired": {name: _listed(needed)}})
            else:
                _add_rules(part, {"dependentSchemas": {name: needed}})


def _numbers(part: Schema) -> None:
    """Read draft 4's switches that make a bound exclusive, and counts that were saved as 10.0."""
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(part.get(exclusive), bool) and part.pop(exclusive) and bound in part:
            part[exclusive] = part.pop(bound)
    for count in COUNTS:
        if isinstance(part.get(count), float) and part[count].is_integer():
            part[count] = int(part[count])


def _uuids(part: Schema) -> None:
    """Replace pydantic's formats uuid1 to uuid8, which are no standard ones, by their patterns."""
    if match := re.fullmatch("uuid([1-8])", str(part.get("format"))):
        del part["format"]
        part.setdefault("pattern", UUID_OF_VERSION % match[1])
