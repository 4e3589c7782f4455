"""What the writer and the reader of trace logs agree on.

The classes are the fields of a step's line that a comparison needs. msgspec checks their types, and skips the others.
"""

import struct
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.json import Decoder

Record = dict[str, Any]  # a step's line, or one of its parts

FORMAT = 1
PROJECTIONS = 8  # in the statistics of each pond
# Tokens are dealt in turn into this many groups. Being prime, it follows no picture's columns and no model's heads.
TOKEN_GROUPS = 13
GROUP_PROJECTIONS = struct.Struct(f"<{PROJECTIONS}f")  # one group's, as they are packed
# A pond of two to this many rows, such as the guidance branches, also has statistics for each row.
MOST_ROWS = 4

# A recording names a module's output by the module's path, and these name the rest.
INPUT_SUFFIX = ":input"
ROOT_OUTPUT = ":output"


def holds_rows(shape: tuple[int, ...]) -> bool:
    """Tell whether a recorded tensor's first axis is a few rows, each of tokens. If not, that axis is the tokens."""
    return len(shape) >= 3 and shape[0] <= MOST_ROWS


Projection = Annotated[tuple[float, ...], Meta(min_length=PROJECTIONS, max_length=PROJECTIONS)]


class TokenStatistics(Struct):
    width: Annotated[int, Meta(gt=0)]
    scale: Annotated[float, Meta(gt=0)]
    groups: bytes  # each group's projections

    def __post_init__(self) -> None:
        if not self.groups or len(self.groups) % GROUP_PROJECTIONS.size:
            raise ValueError("a group is not whole")


class Statistics(Struct):
    min: float
    max: float
    rms: float
    non_finite: int
    projection: Projection
    by_token: TokenStatistics | None = None


class Described(Struct, kw_only=True):
    """Some values: a pond's, a picture's, or one view of a recorded tensor."""

    shape: tuple[int, ...]
    stats: Statistics
    copies: int = 1
    rows: tuple[Statistics, ...] = ()
    layout: int = 0  # of a view: which way of arranging the tensor it has
    # Of a view that has only some tokens of one row.
    row: int | None = None
    tokens: tuple[int, int] | None = None


class Written(Described, kw_only=True):
    pond: str
    role: str
    dropped: int = 0
    views: tuple[Described, ...] | None = None


class Picture(Described, kw_only=True):
    sha256: str


class End(Struct):
    steps: int
    token_ids: list[int] = []
    pictures: list[Picture] = []


class StepLine(Struct):
    stage: str
    iteration: int
    step: int
    machine: str
    reads: tuple[str, ...]
    writes: tuple[Written]
    domain: str = ""
    replaces: tuple[str, ...] = ()
    end: End | None = None


STEP_LINES = Decoder(StepLine)
