"""Byte counts and picture sizes as people write them."""

import re

from jiuzhang_cli.errors import UsageError

LARGEST_SIDE = 8192


def format_bytes(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.{0 if count >= 100 * size else 1}f} {unit}"
    return f"{count:.0f} bytes"


def parse_bytes(text: str) -> int:
    """8GiB and 8G are powers of two, as in Docker; 8GB is a power of ten."""
    match = re.fullmatch(r"(\d{1,15}(?:\.\d{1,9})?) *(?:([kmgt])(ib?|b)?|b)", text.strip().lower())
    if not match or float(match[1]) == 0:
        raise UsageError(f"{text!r} is not an amount of memory. Write it like 8GiB or 500MB.")
    power = " kmgt".index(match[2] or " ")
    return int(float(match[1]) * (1000 if match[3] == "b" else 1024) ** power)


def parse_size(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"\s*([0-9]{1,9})\s*[xX×*]\s*([0-9]{1,9})\s*", text)
    if not match or not all(1 <= int(side) <= LARGEST_SIDE for side in match.groups()):
        raise UsageError(f"--size takes WIDTHxHEIGHT, such as 512x768, with sides up to {LARGEST_SIDE}, not {text!r}.")
    return int(match[1]), int(match[2])
