"""jz mask"""

import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from jiuzhang_cli.cli import generating, stdin
from jiuzhang_cli.cli.commands import Command, examples
from jiuzhang_cli.cli.console import Console, as_json, tell, write, write_coloured
from jiuzhang_cli.cli.flags import ModelFlag, Reporting, flags
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.files import check_outputs
from jiuzhang_cli.images.request import ImageRequest
from jiuzhang_cli.inspection.masks.options import MaskOptions
from jiuzhang_cli.runtime.options import Options
from jiuzhang_cli.text_input import STDIN

if TYPE_CHECKING:
    from jiuzhang_cli.inspection.masks.report import Report

EXAMPLES = examples(
    "jz mask --segments text,img0,img1,target",
    "jz mask --segments text:12,pad:4,img0:4x4,target:4x4 -o mask.pdf",
    "jz mask --segments text:16 --window 4 --against mine.pt",
    "jz mask --image-ids ids.npy --key-valid valid.npy --expect-padding 4 --against mine.npy",
    "jz mask --from mine.pt",
    'jz mask -m sticker --prompt "a red apple"',
)


app = typer.Typer(add_completion=False)


@app.command("mask", cls=Command, epilog=EXAMPLES)
@flags("options", MaskOptions, without=["length"])
@flags("request_keywords", ImageRequest, only=["image", "image_size", "size"], as_keywords=True)
@flags("model_keywords", Options, only=["revision"], as_keywords=True)
@flags("reporting", Reporting)
def command(
    *,
    options: MaskOptions,
    model: ModelFlag = None,
    request_keywords: dict[str, Any],
    model_keywords: dict[str, Any],
    reporting: Reporting,
) -> None:
    """Show who attends to whom, or check an attention mask.

    Give the layout as --segments, as --image-ids or as a model's --prompt, or infer it --from a mask.
    """
    from jiuzhang_cli.inspection.masks.examining import examine_described

    if options.prompt is None and (model is not None or request_keywords or model_keywords):
        raise UsageError("`model`, `image`, `image_size`, `size` and `revision` go with --prompt.")
    if reporting.json and options.format not in (None, "json"):
        raise UsageError(f"`format={options.format}` cannot go with `json`.")
    inputs = [*options.inputs, *generating.input_files(ImageRequest, request_keywords)]
    check_outputs([options.output], [*inputs, STDIN] if options.prompt == "-" else inputs)

    console = Console(reporting.quiet)
    if options.prompt is None:
        report = examine_described(options)
    else:
        report = examine_request(options, model, request_keywords, model_keywords, console)
    if options.output:
        save(report, options.output, options.saves_array)
    show(report, "json" if reporting.json else options.format)
    if report.remark:
        console.note(report.remark)
    if options.output:
        console.note(f"Wrote {options.output}.")
    failed = [check for check in report.checks if not check.ok]
    for check in failed:
        tell(f"jz: check {check.name} failed: {check.detail}.")
    if failed:
        raise typer.Exit(1)


def examine_request(
    options: MaskOptions,
    model: str | None,
    request_keywords: dict[str, Any],
    model_keywords: dict[str, Any],
    console: Console,
) -> "Report":
    from jiuzhang_cli.inspection.masks.examining import examine
    from jiuzhang_cli.inspection.masks.model_layout import request_layout
    from jiuzhang_cli.model import Model

    prompt = stdin.read_prompt() if options.prompt == "-" else options.prompt
    request = ImageRequest(**request_keywords, prompt=prompt)
    name = generating.chosen_model(model, "image")
    loaded = Model(name, Options(**model_keywords, device="cpu"), console.note, dry=True)
    generating.spare_model_files(loaded, [options.output])
    layout, facts = request_layout(loaded, request, options.layer)
    return examine(layout, options, facts)


def save(report: "Report", path: Path, as_array: bool) -> None:
    if as_array:
        from jiuzhang_cli.inspection.masks.dense import save_mask

        save_mask(report, path)
    else:
        from jiuzhang_cli.inspection.masks.plot import save_plot

        save_plot(report, path)


def show(report: "Report", format: str | None) -> None:
    from jiuzhang_cli.inspection.masks.dense import bit_lines
    from jiuzhang_cli.inspection.masks.view import report_text

    if format == "json":
        write(as_json(report.as_json()))
    elif format == "bits":
        for lines in bit_lines(report):
            write(lines)
    elif report.row:
        write(report.row)
    else:
        write_coloured(report_text(report, shutil.get_terminal_size().columns))
