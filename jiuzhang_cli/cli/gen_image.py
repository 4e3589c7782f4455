"""jz gen-image"""

import math
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Context, Option

from jiuzhang_cli.cli import options, prompts
from jiuzhang_cli.cli.console import Console, as_json, write
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.pipelines.files import check_writable, write_whole
from jiuzhang_cli.units import parse_size

EXAMPLES = (
    'jz gen-image "a red apple" -o out.png',
    'jz gen-image "一只可爱的猫" --seed 7 -o cat.webp',
    'jz gen-image "a lighthouse at dusk" -m sd15 --sampler dpmpp-2m-karras --steps 20',
    'jz gen-image "put the cat on the sofa" --image cat.png --image sofa.jpg -m qwen-image',
)
STDOUT = Path("-")


def gen_image(
    context: Context,
    prompt: Annotated[str, Argument(help="What to draw. - reads it from stdin.")],
    model: options.Model = None,
    output: Annotated[
        Path | None,
        Option("-o", "--output", metavar="FILE", help="A .png, .jpg or .webp file, or - for PNG on stdout."),
    ] = None,
    size: options.Size = None,
    steps: options.Steps = None,
    guidance: Annotated[
        float | None, Option(metavar="G", callback=options.within(0, 100), help="Above 1, follow the prompt harder.")
    ] = None,
    negative: Annotated[str | None, Option(metavar="TEXT", help="What guidance steers away from.")] = None,
    count: Annotated[
        int | None, Option(min=1, max=10_000, metavar="N", help="Picture i has seed + i and is named out-i.png.")
    ] = None,
    sampler: Annotated[
        str | None, Option(metavar="NAME", help="For SD: ddim, euler, euler-a, dpmpp-2m, dpmpp-2m-karras or lcm.")
    ] = None,
    images: options.Images = None,
    image_size: options.ImageSize = None,
    no_prefix_cache: Annotated[
        bool, Option("--no-prefix-cache", help="Recompute the prompt and references at every step, for comparison.")
    ] = False,
    init: Annotated[Path | None, Option(metavar="FILE", help="Start from this picture, not from noise.")] = None,
    strength: Annotated[
        float | None,
        Option(metavar="S", callback=options.within(0, 1, True), help="How far to move from --init. Default: 0.8."),
    ] = None,
    lora: Annotated[list[str] | None, Option(metavar="FILE[:WEIGHT]", help="A LoRA to merge in. Repeatable.")] = None,
    prediction_type: Annotated[
        Literal["epsilon", "v_prediction", "v"] | None, Option(help="What the UNet predicts, if its file does not say.")
    ] = None,
    config: Annotated[
        str | None, Option(metavar="MODEL", help="For a single file: a model whose configs and tokenizer it uses.")
    ] = None,
    seed: options.Seed = None,
    json: options.Json = False,
    quiet: options.Quiet = False,
    revision: options.Revision = None,
    variant: options.Variant = None,
    random_weights: options.RandomWeights = False,
    device: options.Device = "auto",
    threads: options.Threads = None,
    backend: options.Backend = "tuned",
    quant: options.Quant = "none",
    max_memory: options.MaxMemory = None,
) -> None:
    """Draw a picture from a prompt, and print its path."""
    from jiuzhang_cli.checkpoints.source import locate
    from jiuzhang_cli.pipelines import image_files
    from jiuzhang_cli.pipelines.image_loader import load_picture

    prompt, wanted_size = prompts.read_prompt(prompt), parse_size(size)
    if not prompt.strip():
        raise UsageError("The prompt is empty. Say what to draw.")
    negative = negative and prompts.checked_text(negative, "--negative")
    format = "PNG" if output in (None, STDOUT) else image_files.format_of(output or STDOUT)
    if tracing := context.obj:
        tracing.check_output(output, json)
    paths = [None] * (count or 1) if tracing and not output else planned_paths(output, count, json)
    references, loras = options.read_references(images, image_size), [parse_lora(text) for text in lora or ()]
    if strength and not init:
        raise UsageError("--strength cannot take effect without --init.")
    first_picture = load_picture(init) if init else None

    console, name, seed = (
        Console(quiet or bool(tracing and tracing.quiet)),
        options.chosen_model(model, "image"),
        options.chosen_seed(seed),
    )
    source = locate(name, revision, variant, console.note, config)
    runtime = options.make_runtime(console, device, backend, threads, max_memory, random_weights, quant)
    if tracing:
        tracing.watch(runtime, name, seed)
    from jiuzhang_cli.pipelines.images import ImageRequest, open_image_model

    request = ImageRequest(
        *(prompt, negative, wanted_size, steps, guidance, sampler),
        references=references,
        reference_side=image_size,
        no_prefix_cache=no_prefix_cache,
        init=first_picture,
        strength=strength,
        loras=loras,
        prediction="v_prediction" if prediction_type == "v" else prediction_type,
    )
    painter = open_image_model(source, runtime).painter(request)
    settings, written = painter.settings, []
    for file, origin in zip(images or (), map(image_files.made_with, references), strict=True):
        if origin and origin[1] == settings.size and seed <= origin[0] < seed + len(paths):
            advice = "Editing with the same seed and size gives an over-sharpened near-copy: choose another --seed."
            settings.warnings.append(f"{file} was made with seed {origin[0]} at this size. {advice}")
    if model is None and not os.environ.get("JZ_IMAGE_MODEL"):
        console.note(
            "Using the small bundled sticker model. For a full-size one: -m sd15 (4.3 GB) or -m qwen-image (33 GB)."
        )
    for warning in settings.warnings:
        console.note(warning)
    # A picture gets shared, so it records a local model's name and not where that lives.
    label = (Path(name).resolve().name if Path(name).exists() else name) + (
        " (random weights)" if random_weights else ""
    )

    for image_seed, planned in enumerate(paths, seed):
        with console.progress("Drawing", painter.facts["timesteps"], wanted=not tracing) as advance:
            pixels = painter.paint(image_seed, advance)
        if tracing and not planned:
            continue
        content = image_files.encoded(pixels, format, image_files.parameters(settings, label, image_seed))
        path = planned or image_files.free_name(prompt, image_seed)
        if path == STDOUT:
            write(content)
        else:
            write_whole(path, content)
            write("" if json or tracing else f"{path}\n")
        written.append({"path": str(path), "seed": image_seed, "width": settings.size[0], "height": settings.size[1]})
    if tracing:
        tracing.report(**painter.facts)
    elif json:
        fields = {"model": name, "images": written, "steps": settings.steps, "sampler": settings.sampler}
        write(
            as_json(
                fields | {"timings": painter.timings, "warnings": settings.warnings, "random_weights": random_weights}
            )
        )
    else:
        console.note(f"Seed: {seed}")


def parse_lora(text: str) -> tuple[Path, float]:
    """A name that exists is taken whole, so a file may have a colon in it."""
    name, colon, weight = text.rpartition(":")
    if Path(text).is_file():
        return Path(text), 1.0
    if not (colon and Path(name).is_file()):
        raise UsageError(f"--lora {text}: there is no such file.")
    with suppress(ValueError):
        if math.isfinite(float(weight)):
            return Path(name), float(weight)
    raise UsageError(f"--lora {text}: the weight after the colon should be a number, such as 0.8.")


def planned_paths(output: Path | None, count: int | None, json: bool) -> list[Path | None]:
    """One per picture, checked now. None stands for a name to be picked when the picture is ready."""
    if output is None:
        check_writable(Path("a new picture"))
        return [None] * (count or 1)
    if output == STDOUT:
        if json or (count or 1) > 1:
            raise UsageError("-o - fills stdout with one PNG, so it cannot go with --json or --count.")
        if sys.stdout.isatty():
            raise UsageError("-o - would write a PNG to the terminal. Redirect it, or give a file name.")
        return [output]
    paths = [output.with_stem(f"{output.stem}-{index}") for index in range(count)] if count else [output]
    for path in paths:
        check_writable(path)
    return list(paths)
