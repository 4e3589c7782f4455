"""jz trace"""

import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from jiuzhang_cli.checkpoints.sources.source import Alias
from jiuzhang_cli.cli.commands import Command, Group, examples
from jiuzhang_cli.cli.console import Console, as_json, write
from jiuzhang_cli.cli.flags import Reporting, flags
from jiuzhang_cli.declared import options_of
from jiuzhang_cli.errors import Note, UsageError
from jiuzhang_cli.files import check_outputs
from jiuzhang_cli.inspection.tracing.options import DiffOptions, MatchOptions, TraceOptions

if TYPE_CHECKING:
    from jiuzhang_cli.embeddings.model import Encoding
    from jiuzhang_cli.engine.device import Device
    from jiuzhang_cli.engine.scheduler import Event
    from jiuzhang_cli.images.drawing import Drawing
    from jiuzhang_cli.inspection.tracing.diff import Comparison
    from jiuzhang_cli.model import Model
    from jiuzhang_cli.runtime.options import Options
    from jiuzhang_cli.text.answer import Answer

EXAMPLES = examples(
    'jz trace gen-text "Why do ponds freeze from the top?" -n 3',
    'jz trace --dry-run gen-image "a lighthouse" -m sd15 --size 768x768 --max-memory 8GiB',
    'jz trace --hardware rtx-4090 gen-image "a lighthouse" -m qwen-image',
    'jz trace --plot levels.png --graph plan.dot gen-text "Hello" -n 20',
    'jz trace --film steps.gif gen-image "a red apple"',
    'jz trace --attention heat.png gen-image "a red apple"',
    'jz trace --against transformers gen-text "Why do ponds freeze from the top?" -n 3',
    'jz trace --against transformers --isolate gen-text "Hello" -n 3 --quant q4',
    'jz trace --stats --log tuned.jsonl gen-image "a red apple" --seed 1',
    "jz trace diff tuned.jsonl reference.jsonl",
)
DIFF_EXAMPLES = examples(
    "jz trace diff good.jsonl bad.jsonl",
    "jz trace diff a.jsonl b.jsonl --rtol 0.05 --json",
    "jz trace diff exact.jsonl q8.jsonl --plot errors.png",
    "jz trace diff jz.jsonl port.jsonl --map names.json",
    "jz trace diff whole.jsonl interrupted.jsonl --partial",
)
# What `jz trace` with no command gives to gen-image.
BARE_RUN = ("a red apple", "--model", Alias("sticker"), "--seed", "0")


class TracedCommand:
    """The `generating.Tracing` that is handed to gen-text or gen-image. It prints what the tracer finds."""

    def __init__(
        self, options: TraceOptions, match: MatchOptions, reporting: Reporting, files: ExitStack, draws: bool
    ) -> None:
        from jiuzhang_cli.inspection.tracing.tracer import Tracer

        self.tracer = Tracer(options, write, shutil.get_terminal_size().columns, files)
        self.draws = draws
        self.json = reporting.json
        self.quiet = reporting.quiet
        self.dry = options.dry_run
        self.outputs = options.outputs
        if self.tracer.estimator:
            check_outputs(self.outputs, [self.tracer.estimator.file])
        if options.against:
            from jiuzhang_cli.inspection.divergence.against import Against

            check_outputs(self.outputs, [match.map])
            self.tracer.against = Against(options.against, DiffOptions(**vars(match)), options.isolate, files)

    def check_model(self, model: "Model") -> None:
        self.tracer.attach(model)
        if self.tracer.estimator:
            model.session.weights.budget.limit_to_what_is_free()
        if self.tracer.against:
            self.tracer.against.check(model, draws=self.draws)

    def check_output(self, output: Path | None, json: bool) -> None:
        if self.tracer.against:
            check_outputs([output], [self.tracer.against.options.map])
        if output and self.dry:
            raise UsageError("`output` cannot take effect: a dry run makes nothing.")
        if output == Path("-") or json:
            raise UsageError(
                "Under `jz trace`, stdout carries the trace. Give `output` a file, or put `json` before the command."
            )

    def device(self, options: "Options", note: Note) -> "Device | None":
        return self.tracer.estimator.device(options, note) if self.tracer.estimator else None

    def observe(self, event: "Event") -> None:
        self.tracer.observe(event)

    def begin(self, model: "Model", seed: int, work: "Answer | Drawing | Encoding") -> None:
        self.tracer.begin(seed)
        self.tracer.follow(work)

    def report(self, facts: dict[str, int], results: list[Any]) -> None:
        """Print the trace. A dry run that would not fit is refused only after that, as the trace shows the cause."""
        from jiuzhang_cli.inspection.tracing.view import summary_text

        summary = self.tracer.finish(facts, results)
        if self.tracer.against:
            show_comparison(self.tracer.against.comparison, summary.as_json() if self.json else None, self.quiet)
        elif self.json:
            write(as_json(summary.as_json()))
        else:
            write(summary_text(summary, not self.tracer.options.prints_steps, self.tracer.width))
        if shortfall := self.tracer.model.session.weights.shortfall:
            raise shortfall


def show_comparison(comparison: "Comparison", json_fields: dict[str, Any] | None, quiet: bool) -> None:
    """Print a comparison as text, or as JSON after the fields given. Exit 1 if the two sides part."""
    write(comparison.as_text() if json_fields is None else as_json(json_fields | comparison.as_json()))
    console = Console(quiet)
    for note in comparison.notes:
        console.note(note)
    if comparison.first_difference:
        raise typer.Exit(1)


class Trace(Group):
    modules = ("gen-text", "gen-image", "embed", "rank")


app = typer.Typer(name="trace", cls=Trace, epilog=EXAMPLES, add_completion=False)


@app.callback(invoke_without_command=True)
@flags("options", TraceOptions)
@flags("match", MatchOptions)
@flags("reporting", Reporting)
def command(*, ctx: typer.Context, options: TraceOptions, match: MatchOptions, reporting: Reporting) -> None:
    """Show every step of a run, size it, or compare it with another.

    These options come first, and then a whole gen-text, gen-image, embed or rank command. A pond is a named tensor,
    and its level is how many of its elements are in use.
    """
    if ctx.invoked_subcommand == "diff":
        if options != TraceOptions() or match != MatchOptions() or reporting != Reporting():
            raise UsageError("`jz trace diff` takes its options after the word diff.")
        return
    if reporting.json and options.prints_steps:
        raise UsageError("`json` prints only the summary. For the steps, use `log`.")
    for name, declared in options_of(MatchOptions).items():
        if getattr(match, name) != declared.default and not options.against:
            raise UsageError(f"`{name}` cannot take effect without `against`.")
    draws = ctx.invoked_subcommand in (None, "gen-image")
    ctx.obj = TracedCommand(options, match, reporting, ctx.with_resource(ExitStack()), draws)
    if ctx.invoked_subcommand is None:
        from jiuzhang_cli.cli import gen_image

        bare = typer.main.get_command(gen_image.app)
        with bare.make_context("gen-image", list(BARE_RUN), parent=ctx) as inner:
            bare.invoke(inner)


@app.command(cls=Command, epilog=DIFF_EXAMPLES)
@flags("options", DiffOptions)
@flags("reporting", Reporting)
def diff(
    *,
    first: Annotated[str, typer.Argument(metavar="A.jsonl", hidden=True)],
    second: Annotated[str, typer.Argument(metavar="B.jsonl", hidden=True)],
    options: DiffOptions,
    reporting: Reporting,
) -> None:
    """Find the first step where two traces part.

    A.jsonl and B.jsonl are logs from `jz trace --stats --log`, or recordings of PyTorch modules.
    They agree only if both are whole.
    """
    from jiuzhang_cli.inspection.divergence.comparison import compare_files
    from jiuzhang_cli.inspection.divergence.layers import by_layer, save_error_plot

    check_outputs([options.plot], [Path(first), Path(second), options.map])
    comparison = compare_files(Path(first), Path(second), options)
    if options.plot:
        title = f"{Path(first).name} against {Path(second).name}"
        save_error_plot(by_layer(comparison.ponds), comparison.first_difference, options.rtol, title, options.plot)
    show_comparison(comparison, {} if reporting.json else None, reporting.quiet)
