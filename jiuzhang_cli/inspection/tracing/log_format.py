"""What the writer and the reader of trace logs agree on."""

from struct import Struct
from typing import Any

Record = dict[str, Any]  # a step's line, or one of its parts

FORMAT = 1
PROJECTIONS = 8  # in the statistics of each pond
# Tokens are dealt in turn into this many groups. Being prime, it follows no picture's columns and no model's heads.
TOKEN_GROUPS = 13
GROUP_PROJECTIONS = Struct(f"<{PROJECTIONS}f")  # one group's, as they are packed
# A pond of two to this many rows, such as the guidance branches, also has statistics for each row.
MOST_ROWS = 4

# A recording names a module's output by the module's path, and these name the rest.
INPUT_SUFFIX = ":input"
ROOT_OUTPUT = ":output"


def holds_rows(shape: tuple[int, ...]) -> bool:
    """Tell whether a recorded tensor's first axis is a few rows, each of tokens. If not, that axis is the tokens."""
    return len(shape) >= 3 and shape[0] <= MOST_ROWS
