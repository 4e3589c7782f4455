"""jz gen-image"""

import os
import sys
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from jiuzhang_cli.batches.options import BatchOptions
from jiuzhang_cli.cli import generating, stdin
from jiuzhang_cli.cli.commands import Command, examples
from jiuzhang_cli.cli.console import Console, as_json, write
from jiuzhang_cli.cli.flags import ModelFlag, Reporting, flags, spelled
from jiuzhang_cli.declared import option
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.files import check_outputs, check_writable, numbered, write_whole
from jiuzhang_cli.images.request import ImageRequest
from jiuzhang_cli.runtime.options import Options
from jiuzhang_cli.text_input import STDIN

if TYPE_CHECKING:
    from PIL.Image import Image

    from jiuzhang_cli.images.drawing import Drawing

EXAMPLES = examples(
    'jz gen-image "a red apple" -o out.png',
    'jz gen-image "一只可爱的猫" --seed 7 -o cat.webp',
    'jz gen-image "a lighthouse at dusk" -m sd15 --sampler dpmpp-2m-karras --steps 20',
    'jz gen-image "a pond with (lilies:1.4)" -m sdxl --init pond.png --mask water.png',
    "jz gen-image --from cat.webp --seed 8",
    'jz gen-image "put the cat on the sofa" --image cat.png --image sofa.jpg -m qwen-image',
    'jz gen-image "a harbour in fog" -m hunyuan-image-distil --reason recaption --size auto',
    "jz gen-image --batch prompts.txt -o pictures --resume",
)
SMALL_MODEL = "Using the small bundled sticker model. For a full-size one: -m klein (16 GB) or -m sd15 (4.3 GB)."
STDOUT = Path("-")
# The flags whose picture may be replaced by its own edit.
EDITED_IN_PLACE = ("init", "image")


@dataclass(frozen=True, kw_only=True)
class ImageFlags(Reporting):
    output: Path | None = option("A .png, .jpg or .webp file, - for stdout, or a batch's folder.", "FILE", short="-o")
    from_: Path | None = option("Remake this picture from the settings it records. Other flags override them.", "FILE")


app = typer.Typer(add_completion=False)


@app.command("gen-image", cls=Command, epilog=EXAMPLES)
@flags("keywords", ImageRequest, without=["prompt"], as_keywords=True)
@flags("own", ImageFlags)
@flags("batch", BatchOptions)
@flags("model_keywords", Options, without=["draft", "lora", "chat_template"], as_keywords=True)
def command(
    *,
    ctx: typer.Context,
    prompt: Annotated[str | None, typer.Argument(metavar="PROMPT", hidden=True)] = None,
    model: ModelFlag = None,
    keywords: dict[str, Any],
    own: ImageFlags,
    batch: BatchOptions,
    model_keywords: dict[str, Any],
) -> None:
    """Draw a picture from a prompt, and print its path.

    A PROMPT of - is read from stdin. The default model is JZ_IMAGE_MODEL, or the bundled sticker.
    """
    from jiuzhang_cli.images import saving
    from jiuzhang_cli.images.remaking import Remake

    tracing: generating.Tracing | None = ctx.obj
    console = Console(own.quiet or bool(tracing and tracing.quiet))
    name = generating.chosen_model(model, "image")
    is_default_model = model is None and not os.environ.get("JZ_IMAGE_MODEL") and not own.from_
    options = Options(**model_keywords)
    generating.note_random_weights(options, console)
    if batch.batch is not None:
        from jiuzhang_cli.cli.batching import batch_keywords

        keywords = batch_keywords(keywords, prompt, tracing)
        if own.from_:
            raise UsageError("`from_` remakes one picture, so it cannot go with `batch`.")
        if is_default_model:
            console.note(SMALL_MODEL)
        draw_batch(keywords, name, options, batch, own, console)
        return
    if prompt is not None:
        keywords["prompt"] = stdin.read_prompt() if prompt == "-" else prompt
    elif not own.from_:
        raise UsageError("Give a PROMPT, `from_=FILE` or `batch=FILE`.")
    remake = Remake(own.from_, keywords) if own.from_ else None
    if remake:
        name = remake.model(name) if model is None else model
        options = Options.from_keywords(remake.model_options(name, model_keywords))
        keywords = remake.keywords()
    request = ImageRequest(**keywords)
    format = "PNG" if own.output in (None, STDOUT) else saving.format_of(own.output)
    if tracing:
        tracing.check_output(own.output, own.json)
    paths = planned_paths(own, request.count, is_traced=bool(tracing))
    files = [path for path in paths if path != STDOUT]
    trace_files = tracing.outputs if tracing else []
    check_files(files, trace_files, keywords, reads_stdin=prompt == "-")
    check_outputs([*files, *trace_files], [own.from_])

    loaded = generating.open_model(name, options, console, tracing)
    generating.spare_model_files(loaded, [*files, *trace_files])
    if remake and remake.follows_stored_schedule(loaded.source):
        request = replace(request, steps=None)
    with remake.refusals_explained() if remake else nullcontext():
        drawing = loaded.pictures.prepare(request, once=True)
    if remake:
        drawing.warnings += remake.warnings
    if tracing:
        tracing.begin(loaded, drawing.seeds[0], drawing)
    if is_default_model:
        console.note(SMALL_MODEL)
    for warning in drawing.warnings:
        console.note(warning)
    written = []
    traced_pictures = []
    for seed, planned in zip(drawing.seeds, paths, strict=True):
        with loaded.unchanged_weights():
            picture = draw(drawing, seed, console, shows_progress=not tracing)
        if tracing:
            traced_pictures.append(picture)
        if planned or not tracing:
            path = planned or saving.free_name(drawing.settings.prompt, seed)
            deliver(saving.encoded(picture, format), path, announce=not (own.json or tracing))
            written.append(str(path))
    if tracing:
        tracing.report(drawing.facts, traced_pictures)
    elif own.json:
        write(as_json(drawing.result().as_json(written) | {"warnings": list(map(spelled, drawing.warnings))}))
    else:
        console.note(f"Seed: {drawing.seeds[0]}")


def draw(drawing: "Drawing", seed: int, console: Console, shows_progress: bool) -> "Image":
    told = len(drawing.warnings)
    reasons = drawing.reasoning_tokens > 0
    with console.progress("Reasoning", drawing.reasoning_tokens, wanted=shows_progress and reasons) as advance:
        drawing.reason(seed, advance)
    for warning in drawing.warnings[told:]:
        console.note(warning)
    with console.progress("Drawing", drawing.facts["timesteps"], wanted=shows_progress) as advance:
        return drawing.picture(seed, advance)


def planned_paths(own: ImageFlags, count: int | None, is_traced: bool) -> list[Path | None]:
    """List a path for each picture. None stands for a name that is picked when the picture is ready."""
    if own.output is None:
        if not is_traced:
            check_writable(Path("a new picture"))
        return [None] * (count or 1)
    if own.output != STDOUT:
        return list(numbered(own.output, count))
    if own.json or (count or 1) > 1:
        raise UsageError("-o - fills stdout with one PNG, so it cannot go with `json` or `count`.")
    if sys.stdout.isatty():
        raise UsageError("-o - would write a PNG to the terminal. Redirect it, or give a file name.")
    return [STDOUT]


def check_files(
    pictures: list[Path | None], trace_files: list[Path], keywords: dict[str, Any], reads_stdin: bool
) -> None:
    """Refuse an output that would replace an input, except that a picture may be edited in place."""
    edited = {name: value for name, value in keywords.items() if name in EDITED_IN_PLACE}
    others = {name: value for name, value in keywords.items() if name not in EDITED_IN_PLACE}
    inputs = [*generating.input_files(ImageRequest, others), STDIN if reads_stdin else None]
    check_outputs([*pictures, *trace_files], inputs)
    check_outputs(trace_files, generating.input_files(ImageRequest, edited))


def deliver(content: bytes, path: Path, announce: bool) -> None:
    if path == STDOUT:
        write(content)
        return
    write_whole(path, content)
    if announce:
        write(f"{path}\n")


def draw_batch(
    keywords: dict[str, Any], model: str, options: Options, batch: BatchOptions, own: ImageFlags, console: Console
) -> None:
    from jiuzhang_cli.batches.image_rows import ImageRows
    from jiuzhang_cli.cli.batching import run_batch
    from jiuzhang_cli.images.saving import FORMATS

    folder = own.output
    if folder is None or folder == STDOUT or folder.suffix.lower() in (*FORMATS, ".jsonl"):
        raise UsageError("`batch` needs a folder for the pictures and results.jsonl. Name it with -o.")

    def paths_of(result: dict[str, Any]) -> str:
        return "".join(f"{image['path']}\n" for image in result.get("images", ()))

    make_kind = partial(ImageRows, folder=folder, budget=options.max_memory)
    shown = as_json if own.json else paths_of
    run_batch(make_kind, keywords, model, options, batch, folder / "results.jsonl", shown, console)
