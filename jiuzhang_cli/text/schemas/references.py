"""Finding what a reference in a JSON Schema points to. Nothing is ever fetched."""

from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urljoin

from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.text.schemas.keywords import Schema, children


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
