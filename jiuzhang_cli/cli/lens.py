"""jz lens"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from jiuzhang_cli.cli import generating, stdin
from jiuzhang_cli.cli.commands import Command, examples
from jiuzhang_cli.cli.console import Console, as_json, write
from jiuzhang_cli.cli.flags import ModelFlag, Reporting, flags
from jiuzhang_cli.declared import option
from jiuzhang_cli.files import check_outputs
from jiuzhang_cli.inspection.figures import check_plot_name
from jiuzhang_cli.runtime.options import Options
from jiuzhang_cli.text.lens import Lens, LensOptions

EXAMPLES = examples(
    'jz lens --raw "The capital of France is"',
    'jz lens --raw "The capital of France is" --follow " Paris" --plot lens.png',
)
UNUSED_OPTIONS = ("config", "draft")


@dataclass(frozen=True, kw_only=True)
class MapFlags(Reporting):
    plot: Path | None = option("Also draw it (.png, .svg, .pdf).", "FILE")

    def check(self) -> None:
        check_plot_name(self.plot)


app = typer.Typer(add_completion=False)


@app.command("lens", cls=Command, epilog=EXAMPLES)
@flags("request", LensOptions)
@flags("own", MapFlags)
@flags("options", Options, without=UNUSED_OPTIONS)
def command(
    *,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", hidden=True)] = "-",
    model: ModelFlag = None,
    request: LensOptions,
    own: MapFlags,
    options: Options,
) -> None:
    """Show what each layer of a language model would answer.

    The table is for the prompt's last token. The plot also has the latest tokens before it, and the JSON has them
    all. With no PROMPT, or -, the prompt is read from stdin.
    """
    from jiuzhang_cli.inspection.probes.view import MOST_LENS_COLUMNS, lens_table

    console = Console(own.quiet)
    check_outputs([own.plot], [edit.file for edit in request.edit])
    prompt = stdin.read_prompt() if prompt == "-" else prompt
    generating.note_random_weights(options, console)
    loaded = generating.open_model(generating.chosen_model(model, "text"), options, console, None)
    generating.spare_model_files(loaded, [own.plot])
    shown_positions = MOST_LENS_COLUMNS if own.plot else 1
    lens = Lens(loaded.text, prompt, request, None if own.json else shown_positions)
    with loaded.unchanged_weights(), console.progress("Reading", lens.rows) as advance:
        result = lens.run(loaded.name, advance)
    if own.plot:
        from jiuzhang_cli.inspection.probes.plot import save_lens_plot

        save_lens_plot(result, own.plot, title_of(loaded.name, options) + (", edited" if result.edits else ""))
    write(as_json(result.as_json()) if own.json else lens_table(result))


def title_of(model: str, options: Options) -> str:
    return Path(model).name + (" (random weights)" if options.random_weights else "")
