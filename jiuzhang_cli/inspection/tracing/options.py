"""What a trace shows and writes, and how strictly two traces are compared."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from jiuzhang_cli.declared import Declared, option
from jiuzhang_cli.engine.changes import fits_glob
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.files import PLOT_SUFFIXES
from jiuzhang_cli.inspection.figures import check_plot_name

DEFAULT_DUMP_FILE = Path("ponds.safetensors")
ATTENTION_SUFFIXES = (*PLOT_SUFFIXES, ".safetensors")
GRAPH_SUFFIXES = (".json", ".dot", ".mmd")
FILM_SUFFIXES = (*PLOT_SUFFIXES, ".gif", ".webp")


@dataclass(frozen=True, kw_only=True)
class MatchOptions(Declared):
    """What `diff` and `against` share."""

    rtol: float = option("The error allowed, as a share of a token's RMS.", "R", default=5e-4, least=0, most=1_000_000)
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
    plot: Path | None = option("Draw the water levels, or with --against the errors (.png, .svg, .pdf).", "FILE")
    graph: Path | None = option("Write the plans: whole (.json), or with layers folded (.dot, .mmd).", "FILE")
    film: Path | None = option("Show a picture after each denoising step (.png, .svg, .pdf, .gif, .webp).", "FILE")
    timeline: Path | None = option("Write a Chrome trace, for Perfetto.", "FILE")
    dump: tuple[str, ...] = option("Save the matching ponds' values. Repeatable.", "GLOB", default=())
    dump_file: Path | None = option(f"Default: {DEFAULT_DUMP_FILE}.", "FILE")
    attention: Path | None = option("Draw what was attended to (.png, .svg, .pdf), or save it (.safetensors).", "FILE")
    heads: bool = option("With --attention, draw each head.", default=False)
    hardware: str | None = option("A dry run with times, for a GPU such as rtx-4090, or for here.", "NAME|FILE")
    against: Literal["transformers", "diffusers"] | None = option("Compare each layer with this library's.")
    isolate: bool = option("With --against, feed each layer the library's input, and rank the layers.", default=False)

    def check(self) -> None:
        self.refuse_together("against", "dry_run", "hardware")
        if self.against:
            self._set("stats", True)
        if self.hardware is not None:
            self._set("dry_run", True)
        for name in ("stats", "dump", "attention", "film", "timeline"):
            if self.dry_run and self.is_set(name):
                raise UsageError(f"`{name}` cannot take effect: a dry run has no values or times.")
        for name, suffixes in {"attention": ATTENTION_SUFFIXES, "graph": GRAPH_SUFFIXES, "film": FILM_SUFFIXES}.items():
            if self.is_set(name) and getattr(self, name).suffix.lower() not in suffixes:
                raise UsageError(f"End the name for `{name}` in {', '.join(suffixes)}.")
        self.refuse_without("against", "isolate")
        self.refuse_without("attention", "heads")
        if self.heads and self.attention and self.attention.suffix.lower() not in PLOT_SUFFIXES:
            raise UsageError("`heads` is for a plot. A .safetensors file holds every head already.")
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
        """List the files that the trace writes."""
        dump = self.dump_path if self.dump else None
        paths = [self.log, self.plot, self.graph, self.film, self.timeline, self.attention, dump]
        return [path for path in paths if path]


@dataclass(frozen=True, kw_only=True)
class DiffOptions(MatchOptions):
    partial: bool = option("Accept logs that are cut or hold different steps, and compare the rest.", default=False)
    plot: Path | None = option("Draw each pond's error, by layer (.png, .svg, .pdf).", "FILE")

    def check(self) -> None:
        check_plot_name(self.plot)


def matches(glob: str, pond: str) -> bool:
    """Tell whether a glob picks a pond.

    A glob may leave out the dotted parts before and after it: `layers.1.mlp` finds that sublayer's ponds.
    """
    return fits_glob(f".{pond}.", f"*.{glob}.*")


class PondGlobs:
    """The globs given to one option. It remembers which have matched, so that the others can be refused."""

    def __init__(self, keyword: str, globs: tuple[str, ...]) -> None:
        self.keyword = keyword
        self.globs = globs
        self.used: set[str] = set()

    def match(self, pond: str) -> bool:
        matching = [glob for glob in self.globs if matches(glob, pond)]
        self.used.update(matching)
        return bool(matching)
