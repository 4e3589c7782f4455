"""What a trace shows and writes, and how strictly two traces are compared."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

from jiuzhang_cli.declared import Declared, option
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.files import PLOT_SUFFIXES
from jiuzhang_cli.inspection.figures import check_plot_name

DEFAULT_DUMP_FILE = Path("ponds.safetensors")
ATTENTION_SUFFIXES = (*PLOT_SUFFIXES, ".safetensors")


@dataclass(frozen=True, kw_only=True)
class MatchOptions(Declared):
    """What `diff` and `against` share."""

    rtol: float = option("The error allowed, as a share of a pond's RMS.", "R", default=5e-4, least=0, most=1_000_000)
    atol: float = option("The error allowed on top of that.", "A", default=1e-7, least=0, most=1e30)
    map: Path | None = option("A JSON object that respells parts of names as the other side does.", "FILE")

    def allowed_error(self, size: float) -> float:
        return self.atol + self.rtol * size


@dataclass(frozen=True, kw_only=True)
class TraceOptions(Declared):
    dry_run: bool = option("Work out only shapes and memory. Needs no weights.", default=False)
    stats: bool = option("Record each pond's values in brief, and stop at the first NaN.", default=False)
    ponds: tuple[str, ...] = option(
        "Print each step that writes a matching pond, or pick the layers for --attention. Repeatable.",
        "GLOB",
        default=(),
    )
    verbose: bool = option("Print every step.", short="-v", default=False)
    log: Path | None = option("Stream a record of every step, as JSON Lines.", "FILE")
    plot: Path | None = option("Draw levels and memory, or with --against the errors (.png, .svg, .pdf).", "FILE")
    timeline: Path | None = option("Write a Chrome trace, for Perfetto.", "FILE")
    dump: tuple[str, ...] = option("Save the matching ponds' values. Repeatable.", "GLOB", default=())
    dump_file: Path | None = option(f"Default: {DEFAULT_DUMP_FILE}.", "FILE")
    attention: Path | None = option("Draw what was attended to (.png, .svg, .pdf), or save it (.safetensors).", "FILE")
    hardware: str | None = option("A dry run with times, for a GPU such as rtx-4090, or for here.", "NAME|FILE")
    against: Literal["transformers", "diffusers"] | None = option("Compare each layer with this library's.")

    def check(self) -> None:
        self.refuse_together("against", "dry_run", "hardware")
        if self.against:
            self._set("stats", True)
        if self.hardware is not None:
            self._set("dry_run", True)
        if self.dry_run and (self.reads_values or self.timeline):
            raise UsageError(
                "`stats`, `dump`, `attention` and `timeline` need values and times, which a dry run lacks."
            )
        if self.attention and self.attention.suffix.lower() not in ATTENTION_SUFFIXES:
            raise UsageError(f"End the name for `attention` in {', '.join(ATTENTION_SUFFIXES)}.")
        if self.ponds and self.verbose and not self.attention:
            raise UsageError("`verbose` prints every step, and `ponds` only some. Drop one.")
        if "" in (*self.ponds, *self.dump):
            raise UsageError("A GLOB cannot be empty.")
        self.refuse_without("dump", "dump_file")
        check_plot_name(self.plot)
        for name in ("log", "timeline", "dump_file"):
            if getattr(self, name) == Path("-"):
                raise UsageError(f"stdout carries the trace. Give `{name}` a file.")

    @property
    def reads_values(self) -> bool:
        return self.stats or bool(self.dump or self.attention)

    @property
    def printed_ponds(self) -> tuple[str, ...]:
        return () if self.attention else self.ponds

    @property
    def prints_steps(self) -> bool:
        return self.verbose or bool(self.printed_ponds)

    @property
    def dump_path(self) -> Path:
        return self.dump_file or DEFAULT_DUMP_FILE

    @property
    def outputs(self) -> list[Path]:
        """The files that the trace writes."""
        paths = [self.log, self.plot, self.timeline, self.attention, self.dump_path if self.dump else None]
        return [path for path in paths if path]


@dataclass(frozen=True, kw_only=True)
class DiffOptions(MatchOptions):
    partial: bool = option("Accept logs that are cut or hold different steps, and compare the rest.", default=False)


class PondGlobs:
    """The globs given to one option. It remembers which have matched, so that the others can be refused."""

    def __init__(self, keyword: str, globs: tuple[str, ...]) -> None:
        self.keyword = keyword
        self.globs = globs
        self.used: set[str] = set()

    def match(self, pond: str) -> bool:
        """A glob may leave out the dotted parts before and after it: `layers.1.mlp` finds that sublayer's ponds."""
        matching = [glob for glob in self.globs if fnmatchcase(f".{pond}.", f"*.{glob}.*")]
        self.used.update(matching)
        return bool(matching)

    def refuse_unused(self) -> None:
        for glob in self.globs:
            if glob not in self.used:
                raise UsageError(f"`{self.keyword}` {glob} matches no pond that a step writes. `verbose` lists them.")
