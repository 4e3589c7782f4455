"""The fields of a log's step lines that a comparison needs. msgspec checks their types, and skips the others."""

from typing import Annotated

from msgspec import Meta, Struct
from msgspec.json import Decoder

from jiuzhang_cli.inspection.tracing.log_format import PROJECTIONS


class Statistics(Struct):
    min: float
    max: float
    rms: float
    non_finite: int
    projection: Annotated[tuple[float, ...], Meta(min_length=PROJECTIONS, max_length=PROJECTIONS)]


class Described(Struct, kw_only=True):
    """Some values: a pond's, a picture's, or one view of a recorded tensor."""

    shape: tuple[int, ...]
    stats: Statistics
    copies: int = 1
    rows: tuple[Statistics, ...] = ()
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
