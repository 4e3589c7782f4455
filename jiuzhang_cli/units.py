"""Byte counts and picture sizes as people write them."""

import re

from jiuzhang_cli.errors import UsageError

LARGEST_SIDE = 8192
POWERS = {None: 0, "k": 1, "m": 2, "g": 3, "t": 4}

Size = tuple[int, int]  # width, height


def format_bytes(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            decimals = 0 if count >= 100 * size else 1
            return f"{count / size:.{decimals}f} {unit}"
    return f"{count:.0f} bytes"


def parse_bytes(amount: str | int) -> int:
    """Read a size. 8GiB and 8G are powers of two, as in Docker; 8GB is a power of ten. An integer is bytes."""
    if type(amount) is int and amount > 0:
        return amount
    pattern = r"(?P<count>\d{1,15}(?:\.\d{1,9})?) *(?:(?P<prefix>[kmgt])(?P<suffix>ib?|b)?|b)"
    match = re.fullmatch(pattern, str(amount).strip().lower())
    if not match or float(match["count"]) == 0:
        raise UsageError(f"`max_memory` takes an amount such as 8GiB or 500MB, not {amount!r}.")
    base = 1000 if match["suffix"] == "b" else 1024
    power = POWERS[match["prefix"]]
    return max(int(float(match["count"]) * base**power), 1)


def parse_size(size: str | tuple[int, int]) -> Size:
    """Read a width and a height, from text such as 512x768 or from a pair."""
    text = "x".join(map(str, size)) if isinstance(size, tuple | list) else str(size)
    match = re.fullmatch(r"\s*([0-9]{1,9})\s*[xX×*]\s*([0-9]{1,9})\s*", text)
    if not match or not all(1 <= int(side) <= LARGEST_SIDE for side in match.groups()):
        raise UsageError(f"`size` takes WIDTHxHEIGHT, such as 512x768, with sides up to {LARGEST_SIDE}, not {text!r}.")
    return int(match[1]), int(match[2])
