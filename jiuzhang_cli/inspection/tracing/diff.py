"""Two --stats logs, lined up by stage, iteration and pond name. No Torch."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import dist, isfinite, sqrt
from pathlib import Path
from typing import Any, NamedTuple

from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.inspection.tables import table

FORMAT = 1
LONGEST_LINE = 1 << 20
GROWTH_ROWS = 12


class Entry(NamedTuple):
    stage: str
    iteration: int
    pond: str
    step: int
    machine: str
    shape: tuple[int, ...]
    rms: float
    non_finite: int
    projection: tuple[float, ...]

    @classmethod
    def of(cls, record: Any) -> "Entry":
        """A pond that holds one row for several alike is compared as all of them."""
        (written,) = record["writes"]
        stats, (rows, *rest) = written["stats"], map(int, written["shape"])
        entry = cls(
            stage=str(record["stage"]),
            iteration=int(record["iteration"]),
            pond=str(written["pond"]).removesuffix(".shared"),
            step=int(record["step"]),
            machine=str(record["machine"]),
            shape=(rows * int(written.get("copies", 1)), *rest),
            rms=float(stats["rms"]),
            non_finite=int(stats["non_finite"]),
            projection=tuple(map(float, stats["projection"])),
        )
        if len(entry.projection) != 8 or not all(map(isfinite, (entry.rms, *entry.projection))):
            raise ValueError("bad statistics")
        return entry


@dataclass
class TraceLog:
    path: Path
    notes: list[str]
    conditions: dict[str, Any] = field(default_factory=dict)

    def entries(self) -> Iterator[Entry]:
        try:
            with self.path.open(encoding="utf-8-sig", errors="replace") as file:
                self._read_header(file.readline(LONGEST_LINE))
                for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE), ""), 2):
                    try:
                        yield from [Entry.of(json.loads(line))] if line.strip() else []
                    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
                        if line.endswith("\n") and file.read(LONGEST_LINE).strip():
                            raise UsageError(f"Line {number} of {self.path} is not a trace record.") from error
                        self.notes.append(f"{self.path} is cut short at line {number}, and was read as far as that.")
                        return
        except OSError as error:
            raise UsageError(f"Cannot read {self.path}: {error.strerror}.") from error

    def _read_header(self, line: str) -> None:
        try:
            header = json.loads(line)
            version, self.conditions = header["format"], dict(header["conditions"])
            has_stats = self.conditions["stats"]
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise UsageError(
                f"{self.path} is not a trace log. `jz trace --stats --log FILE ...` writes one."
            ) from error
        if version != FORMAT:
            raise UsageError(f"{self.path} is in log format {version}, and this jz reads format {FORMAT}. Upgrade jz.")
        if not has_stats:
            raise UsageError(f"{self.path} holds no values to compare. Record it again with --stats.")


@dataclass
class Difference:
    compared: int = 0
    differing: int = 0
    largest_error: float = 0.0
    first_difference: dict[str, Any] | None = None
    growth: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def as_text(self) -> str:
        if not (first := self.first_difference):
            return f"The traces agree on {self.compared:,} ponds, to a relative error of {self.largest_error:.2g}.\n"
        text = "First difference: {pond} ({stage}, iteration {iteration}, step {step}, machine {machine}).\n{detail}\n"
        text = text.format_map(first) + f"{self.differing:,} of {self.compared:,} ponds differ.\n\n"
        rows = [[g["stage"], str(g["iteration"]), g["pond"], f"{g['error']:.2g}"] for g in self.growth]
        return text + table([["stage", "iteration", "pond", "relative error"], *rows], left=3)


def compare_logs(first: Path, second: Path, rtol: float, atol: float) -> Difference:
    """Ponds that only one log has are passed over: a backend may fuse, hoist or drop steps."""
    result, after = Difference(), list[dict[str, Any]]()
    ours, theirs = TraceLog(first, result.notes), TraceLog(second, result.notes)
    others = {entry[:3]: entry for entry in theirs.entries()}
    seen: dict[tuple[str, int, str], None] = {}
    for entry in ours.entries():
        other, is_repeat = others.get(entry[:3]), entry[:3] in seen
        seen[entry[:3]] = None
        if other is None or is_repeat:
            continue
        gap, size = dist(entry.projection, other.projection) / sqrt(len(entry.projection)), max(entry.rms, other.rms)
        gap = max(gap, abs(entry.rms - other.rms))
        if entry.shape != other.shape:
            error, detail = 1.0, f"Its shape is {list(entry.shape)} in one and {list(other.shape)} in the other."
        elif entry.non_finite != other.non_finite:
            error, detail = (
                1.0,
                f"It has {entry.non_finite} non-finite values in one and {other.non_finite} in the other.",
            )
        else:
            error = gap / size if size else 0.0
            detail = f"Its values differ by about {error:.2g} of their RMS." if gap > atol + rtol * size else ""
        result.compared, result.differing = result.compared + 1, result.differing + bool(detail)
        result.largest_error = max(result.largest_error, error)
        if detail or after:
            after.append(
                {
                    "stage": entry.stage,
                    "iteration": entry.iteration,
                    "step": entry.step,
                    "pond": entry.pond,
                    "error": error,
                }
            )
            result.first_difference = result.first_difference or after[0] | {"machine": entry.machine, "detail": detail}
    if not result.compared:
        raise UsageError(f"{first} and {second} have no step in common. Are they traces of the same model?")
    result.growth = (
        [after[i] for i in sorted({(len(after) - 1) * n // (GROWTH_ROWS - 1) for n in range(GROWTH_ROWS)})]
        if after
        else []
    )
    for log, keys, longer in ((first, seen, others), (second, others, seen)):
        if (end := next(reversed(longer))) not in keys:
            result.notes.append(
                f"{log} stops before the end of {end[0]} iteration {end[1]}, and was compared as far as it goes."
            )
    if result.first_difference and ours.conditions.get("seed") != theirs.conditions.get("seed"):
        result.notes.append("The runs had different seeds, which matters if they sample.")
    return result
