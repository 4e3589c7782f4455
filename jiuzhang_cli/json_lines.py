"""Results as single lines of JSON that any reader, a terminal included, can take safely."""

import json
import re
from typing import Any

# What a terminal obeys, what some readers take for a line's end, and the bytes of a file name that is not UTF-8.
UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def json_line(result: dict[str, Any]) -> str:
    """Write a result as one line of JSON, without its end, that any reader or terminal can take safely."""
    return UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", json.dumps(result, ensure_ascii=False))
