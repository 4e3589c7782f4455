"""What one token sees, and why, in words."""

from collections.abc import Iterator
from typing import NamedTuple

from jiuzhang_cli.attention.layout import Layout, tokens_between
from jiuzhang_cli.attention.rule import Segment
from jiuzhang_cli.errors import UsageError


class Verdict(NamedTuple):
    keys: Segment
    is_seen: bool
    reason: str


def explain_row(layout: Layout, token: int) -> str:
    if token >= layout.length:
        raise UsageError(f"`row={token}` is past the last token, {layout.length - 1}.")
    index = next(index for index, segment in enumerate(layout.segments) if token < segment.end)
    verdicts = [verdict for verdict in _verdicts(layout, index, token) if verdict.keys.start < verdict.keys.end]
    seen = sum(keys.end - keys.start for keys, is_seen, _ in verdicts if is_seen)
    place = layout.describe(layout.segments[index])
    text = f"Token {token} is in {place}. It sees {seen:,} of {layout.length:,} keys.\n"
    for keys, is_seen, reason in verdicts:
        verb = "sees" if is_seen else "cannot see"
        text += f"  {verb:<10}  {tokens_between(keys.start, keys.end)} ({layout.name(keys)}): {reason}\n"
    return text


def _verdicts(layout: Layout, index: int, token: int) -> Iterator[Verdict]:
    """Yield whether and why the token sees each run of keys. It is in the segment at `index`.

    The runs cover every key in order, and some may be empty.
    """
    own = layout.segments[index]
    seen = layout.visibility[index]
    for keys in layout.segments:
        if any(start <= keys.start < end for start, end in seen.spans):
            yield Verdict(keys, True, "this model has no mask" if layout.is_joint else _why_seen(own, keys))
        elif keys == own and seen.causal:
            first = max(own.start, token + 1 - layout.window) if layout.window else own.start
            yield Verdict(own._replace(end=first), False, f"it is outside the sliding window of {layout.window}")
            yield Verdict(own._replace(start=first, end=token + 1), True, "text sees itself and what comes earlier")
            yield Verdict(own._replace(start=token + 1), False, "text cannot see ahead")
        elif layout.document_of(keys.start) != layout.document_of(token):
            yield Verdict(keys, False, "it is in another document")
        else:
            yield Verdict(keys, False, "it comes later" if keys.valid else "padding is never a key")


def _why_seen(own: Segment, keys: Segment) -> str:
    if keys == own:
        return "its own image, which sees all of itself"
    return "it has the same image id" if keys.image_id == own.image_id >= 0 else "it comes earlier"
