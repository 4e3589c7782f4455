"""Reading a trace log that has statistics, as far as it goes. No Torch."""

import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from math import dist, hypot, prod, sqrt
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.inspection.tracing.log_format import (
    FORMAT,
    GROUP_PROJECTIONS,
    PROJECTIONS,
    STEP_LINES,
    Described,
    End,
    Statistics,
    StepLine,
    TokenStatistics,
)

# The last line is the longest, as it holds the results.
LONGEST_LINE = 1 << 24
# What taking the wrong JSON apart can raise.
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)
# A group of tokens holds a fault of its own if its error is this many times a typical group's.
STANDING_OUT = 10


class TokenErrors(NamedTuple):
    """Estimates of how far two ponds' tokens are apart, each as a share of its own RMS."""

    overall: float  # the RMS over all tokens
    outlier: float  # that of one token or a few, if they stand out from the rest, and otherwise zero
    scale: float  # a small token's RMS


class Values(NamedTuple):
    """What a log says of the values of a pond or a picture."""

    shape: tuple[int, ...]
    low: float
    high: float
    rms: float
    non_finite: int
    projection: tuple[float, ...]
    by_token: TokenStatistics | None  # None for a single token, and in a log from before jz kept these

    @classmethod
    def of(cls, shape: tuple[int, ...], stats: Statistics) -> "Values":
        return cls(shape, stats.min, stats.max, stats.rms, stats.non_finite, stats.projection, stats.by_token)

    @classmethod
    def read(cls, described: Described) -> "Values":
        """Take a pond's values from its log line. One row that stands for several equal ones counts as all of them."""
        return cls.of((described.shape[0] * described.copies, *described.shape[1:]), described.stats)

    @classmethod
    def read_rows(cls, described: Described) -> tuple["Values", ...]:
        """Take each row's values from a log line, or none if it does not tell the rows apart."""
        return tuple([cls.of((1, *described.shape[1:]), stats) for stats in described.rows])

    @property
    def level(self) -> int:
        return prod(self.shape)

    def distance(self, other: "Values") -> float:
        """Estimate the RMS of the difference."""
        projected = dist(self.projection, other.projection) / sqrt(PROJECTIONS)
        return max(projected, abs(self.rms - other.rms))

    def token_errors(self, other: "Values") -> TokenErrors | None:
        """Estimate the tokens' relative errors. Give None unless both sides have statistics for the same tokens."""
        ours, theirs = self.by_token, other.by_token
        if not (ours and theirs and ours.width == theirs.width and self.level):
            return None
        groups = map(dist, GROUP_PROJECTIONS.iter_unpack(ours.groups), GROUP_PROJECTIONS.iter_unpack(theirs.groups))
        errors = sorted(distance / sqrt(PROJECTIONS) for distance in groups)
        typical = errors[(len(errors) - 1) // 2]
        return TokenErrors(
            overall=hypot(*errors) * sqrt(ours.width / self.level),
            outlier=errors[-1] if errors[-1] > STANDING_OUT * typical else 0.0,
            scale=max(ours.scale, theirs.scale),
        )


class View(NamedTuple):
    """A recorded tensor in one layout, or a part of it."""

    values: Values
    row: int | None  # None for all of them
    tokens: range | None
    layout: int

    @classmethod
    def read_all(cls, described: Described) -> Iterator["View"]:
        """Yield the view that is described, and then one for each of its rows."""
        tokens = range(*described.tokens) if described.tokens else None
        yield cls(Values.read(described), described.row, tokens, described.layout)
        for index, values in enumerate(Values.read_rows(described)):
            yield cls(values, index, None, described.layout)


class LoggedStep(NamedTuple):
    stage: str
    iteration: int
    step: int  # its index in the plan
    machine: str
    pond: str
    is_output: bool
    values: Values
    domain: str  # empty in an older log
    reads: tuple[str, ...]
    replaces: tuple[str, ...]
    rows: tuple[Values, ...]  # each row's values, or else the whole pond's
    views: tuple[View, ...]  # only a recording has them
    dropped: int = 0  # the tokens that a sliding window's cache no longer holds

    @classmethod
    def read(cls, line: StepLine) -> "LoggedStep":
        (written,) = line.writes
        values = Values.read(written)
        layouts = [] if written.views is None else [written, *written.views]
        if not (layouts or line.reads):
            raise ValueError("a step reads nothing")
        return cls(
            stage=line.stage,
            iteration=line.iteration,
            step=line.step,
            machine=line.machine,
            pond=_unshared(written.pond),
            is_output=written.role == "output",
            values=values,
            domain=line.domain,
            reads=_all_unshared(line.reads),
            replaces=_all_unshared(line.replaces),
            rows=Values.read_rows(written) if written.rows else (values,),
            views=tuple([view for layout in layouts for view in View.read_all(layout)]),
            dropped=written.dropped,
        )

    @property
    def key(self) -> tuple[str, int, str]:
        """Identify the step by what is the same on every backend."""
        return self.stage, self.iteration, self.pond

    @property
    def where(self) -> str:
        return f"{self.stage} iteration {self.iteration}, step {self.step}"


def _unshared(pond: str) -> str:
    """Give the name that a pond has on every backend. Names recur in every iteration, so each is kept once."""
    return sys.intern(pond.removesuffix(".shared"))


@lru_cache(maxsize=1 << 16)
def _all_unshared(ponds: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(map(_unshared, ponds))


class LoggedPicture(NamedTuple):
    digest: str
    values: Values


class Ending(NamedTuple):
    """What a run that finished adds to its last record."""

    steps: int
    token_ids: list[int]
    pictures: list[LoggedPicture]

    @classmethod
    def read(cls, end: End, has_results: bool) -> "Ending":
        pictures = [LoggedPicture(picture.sha256, Values.read(picture)) for picture in end.pictures]
        if has_results and not (end.token_ids or pictures):
            raise ValueError("no results")
        return cls(end.steps, end.token_ids, pictures)


@dataclass
class TraceLog:
    path: Path
    conditions: dict[str, Any]
    marks_end: bool  # whether its writer adds an ending to a whole log, which jz 0.1 did not
    steps: list[LoggedStep] = field(default_factory=list)
    ending: Ending | None = None
    broken_line: int | None = None  # the number of a last line that is only part of a record

    @property
    def is_recording(self) -> bool:
        """Tell whether `record` wrote this log, from a PyTorch module."""
        return bool(self.conditions.get("recording"))

    @property
    def tells_tokens_apart(self) -> bool:
        return any(step.values.by_token for step in self.steps)


def read_log(path: Path) -> TraceLog:
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            log = _read_header(path, file.readline(LONGEST_LINE))
            _read_steps(log, file)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    return log


def _read_header(path: Path, line: str) -> TraceLog:
    try:
        header = json.loads(line)
        version = header["format"]
        conditions = dict(header["conditions"])
        has_stats = conditions["stats"]
    except MALFORMED as error:
        raise UsageError(f"{path} is not a trace log. `jz trace --stats --log FILE ...` writes one.") from error
    if version != FORMAT:
        raise UsageError(f"{path} is in log format {version}, and this jz reads format {FORMAT}. Upgrade jz.")
    if conditions.get("dry_run"):
        raise UsageError(f"{path} is from a dry run, which has no values to compare. Record a real run with --stats.")
    if not has_stats:
        raise UsageError(f"{path} holds no values to compare. Record it again with --stats.")
    return TraceLog(path, conditions, bool(header.get("marks_end")))


def _read_steps(log: TraceLog, file: TextIO) -> None:
    """Add the file's steps to the log. A bad line at the very end is a cut, and anywhere else an error."""
    for number, line in _numbered_lines(file):
        try:
            record = STEP_LINES.decode(line)
            step = LoggedStep.read(record)
            ending = Ending.read(record.end, not log.is_recording) if record.end else None
        except MALFORMED as error:
            if file.read(LONGEST_LINE).strip():
                raise UsageError(f"Line {number} of {log.path} is not a trace record.") from error
            log.broken_line = number
            return
        log.steps.append(step)
        log.ending = ending


def _numbered_lines(file: TextIO) -> Iterator[tuple[int, str]]:
    """Yield the lines after the header that are not blank, each with its number."""
    number = 1
    while line := file.readline(LONGEST_LINE):
        number += 1
        if line.strip():
            yield number, line
