"""The options that several commands share."""

import math
import os
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import BadParameter, Option

from jiuzhang_cli.cli.console import Console
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.pipelines.files import check_writable
from jiuzhang_cli.units import LARGEST_SIDE, parse_bytes

if TYPE_CHECKING:
    from PIL.Image import Image

    from jiuzhang_cli.pipelines.runtime import Runtime

PLOTS = (".png", ".svg", ".pdf")
DEFAULT_MODELS = {"text": "smollm2", "image": "sticker"}


def within(low: float, high: float, above: bool = False) -> Callable[[float | None], float | None]:
    """Unlike Typer's own range check, this refuses NaN."""

    def check(value: float | None) -> float | None:
        if value is not None and (math.isnan(value) or not low <= value <= high or (above and value == low)):
            raise BadParameter(f"it must be {'above' if above else 'at least'} {low:g} and at most {high:g}.")
        return value

    return check


def engine_option(*names: str, help: str, **settings: Any) -> Any:
    return Option(*names, help=help, rich_help_panel="Engine", **settings)


Model = Annotated[
    str | None, Option("-m", "--model", metavar="MODEL", help="An alias, a folder, a checkpoint file or a hub id.")
]
Revision = Annotated[str | None, engine_option(metavar="REV", help="A hub branch, tag or commit.")]
Variant = Annotated[str | None, engine_option(metavar="NAME", help="A publisher's other weight files, such as fp16.")]
RandomWeights = Annotated[
    bool, engine_option("--random-weights", help="Run the config on random weights, for sizing and benchmarks.")
]
Device = Annotated[str, engine_option(metavar="NAME", help="auto or cpu.")]
Threads = Annotated[
    int | None, engine_option(min=1, max=1024, metavar="N", help="Default: the cores this process may use.")
]
Backend = Annotated[Literal["tuned", "reference"], engine_option(help="reference runs each step in plain Torch.")]
Quant = Annotated[
    Literal["none", "q8", "q4"], engine_option(help="Weights in 8 bits, or for text 4: smaller, and lossy.")
]
MaxMemory = Annotated[
    str | None, engine_option(metavar="SIZE", help="Stay within this, such as 8GiB. Default: what is free.")
]
Seed = Annotated[int | None, Option(callback=within(0, 2**63), metavar="N", help="Default: random, and reported.")]
Size = Annotated[str | None, Option(metavar="WxH", help="Default: the model's own.")]
Steps = Annotated[int | None, Option(min=1, max=1000, metavar="N", help="Denoising steps. Default: the model's own.")]
Images = Annotated[list[Path] | None, Option("--image", metavar="FILE", help="A reference picture. Repeatable.")]
ImageSize = Annotated[
    int | None,
    Option(min=32, max=LARGEST_SIDE, metavar="N", help="Scale references to about N x N pixels. Default: 1024."),
]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Quiet = Annotated[bool, Option("-q", "--quiet", help="Print only errors on stderr.")]


def chosen_model(model: str | None, kind: str) -> str:
    return model if model is not None else os.environ.get(f"JZ_{kind.upper()}_MODEL") or DEFAULT_MODELS[kind]


def chosen_seed(seed: int | None) -> int:
    return secrets.randbits(32) if seed is None else seed


def read_references(paths: list[Path] | None, side: int | None) -> list["Image"]:
    if side and not paths:
        raise UsageError("--image-size cannot take effect without --image.")
    from jiuzhang_cli.pipelines.image_loader import load_picture

    return [load_picture(path) for path in paths or ()]


def check_plot(path: Path | None) -> None:
    if path and path.suffix.lower() not in PLOTS:
        raise UsageError(f"End the name for --plot in {', '.join(PLOTS)}.")
    if path:
        check_writable(path)


def check_device(device: str) -> None:
    if device not in ("auto", "cpu"):
        raise UsageError(f"--device {device} is not available: this version runs on the CPU. Use auto or cpu.")


def make_runtime(
    console: Console,
    device: str,
    backend: str,
    threads: int | None,
    max_memory: str | None,
    random_weights: bool,
    quant: str,
) -> "Runtime":
    check_device(device)
    budget = None if max_memory is None else parse_bytes(max_memory)
    if random_weights:
        console.note("The weights are random, so the output is meaningless.")
    from jiuzhang_cli.pipelines.runtime import Runtime

    return Runtime(backend, threads or 0, budget, random_weights, console.note, quant=quant)
