"""jz bench"""

from typing import Annotated, Any, Literal, get_args

import typer

from jiuzhang_cli.cli import generating
from jiuzhang_cli.cli.commands import Command, examples
from jiuzhang_cli.cli.console import Console, as_json, tell, write
from jiuzhang_cli.cli.flags import ModelFlag, Reporting, flags
from jiuzhang_cli.errors import UsageError, ignore_note
from jiuzhang_cli.files import check_outputs
from jiuzhang_cli.images.request import ImageRequest
from jiuzhang_cli.inspection.benchmarks.workload import DECODE_TOKENS, DEFAULT_SEGMENTS, BenchOptions, Workload
from jiuzhang_cli.runtime.options import Options

EXAMPLES = examples(
    "jz bench",
    "jz bench text --against llama.cpp,transformers --plot text.png",
    "jz bench embed --quant q8 --against onnxruntime",
    "jz bench quality --quant q4",
    "jz bench quality -m model.gguf --reference smollm2 --against llama.cpp",
    "jz bench text --baseline old.json --max-regression 10",
)
Kind = Literal["text", "image", "embed", "attention", "quality"]
# The bare command, which has no kind, is an image benchmark of this model.
BARE = None
BARE_MODEL = "sticker"
# The kinds that an option applies to, where that is not all of them.
TAKEN_BY: dict[str, tuple[str | None, ...]] = {
    **dict.fromkeys(("model", "revision", "variant", "quant"), ("text", "image", "embed", "quality")),
    **dict.fromkeys(("random_weights", "backend", "max_memory"), ("text", "image", "embed", "quality", BARE)),
    **dict.fromkeys(("size", "steps", "image"), ("image", BARE)),
    **dict.fromkeys(("context", "decode_tokens", "draft", "lora"), ("text",)),
    "reference": ("quality",),
    "segments": ("attention",),
    "runs": ("text", "image", "embed", "attention", BARE),
}


app = typer.Typer(add_completion=False)


@app.command("bench", cls=Command, epilog=EXAMPLES)
@flags("bench", BenchOptions)
@flags("request_keywords", ImageRequest, only=["size", "steps", "image", "image_size"], as_keywords=True)
@flags("options", Options, without=["config", "chat_template"])
@flags("reporting", Reporting)
def command(
    *,
    kind: Annotated[Kind | None, typer.Argument(metavar="|".join(get_args(Kind)), hidden=True)] = None,
    model: ModelFlag = None,
    bench: BenchOptions,
    request_keywords: dict[str, Any],
    options: Options,
    reporting: Reporting,
) -> None:
    """Time a model on this machine, beside other engines if asked.

    With no kind, it is a short offline run of the bundled model.
    """
    from jiuzhang_cli.inspection.benchmarks.results import as_text, change_text
    from jiuzhang_cli.inspection.benchmarks.runner import Benchmark

    request = ImageRequest(**request_keywords)
    if request.size == "auto":
        raise UsageError("A benchmark needs the same work in every run, so `size` cannot be auto.")
    images = list(generating.input_files(ImageRequest, request_keywords))
    refuse_unused(kind, {"model": model} | vars(bench) | vars(request) | vars(options))
    if bench.context and options.draft not in ("auto", "none"):
        raise UsageError("`draft` cannot take effect: `context` times only single steps.")
    check_outputs([bench.plot], [bench.baseline, *images])
    console = Console(reporting.quiet)
    generating.note_random_weights(options, console)
    name = model_for(kind, model)
    if kind in ("text", "quality"):
        options = with_models_device(name, options)
    workload = Workload(
        kind=kind or "image",
        model=name,
        options=options,
        context=bench.context or 0,
        decode_tokens=bench.decode_tokens or DECODE_TOKENS,
        reference=bench.reference,
        segments=DEFAULT_SEGMENTS if bench.segments is None else bench.segments,
        size=request.given_size,
        steps=request.steps,
        images=tuple(map(str, images)),
        image_size=request.image_size,
    )
    benchmark = Benchmark(workload, bench, console.note)
    with console.progress("Measuring", benchmark.runs + 1) as advance:
        report = benchmark.report(advance)

    write(as_json(report) if reporting.json else as_text(report))
    if bench.plot:
        from jiuzhang_cli.inspection.benchmarks.plot import save_plot

        save_plot(report, bench.plot)
    worse = [
        f"{change['name']} ({change_text(change)})" for change in report.get("baseline", ()) if change["regressed"]
    ]
    if worse:
        tell(f"jz: worse than {bench.baseline}: {', '.join(worse)}.")
        raise typer.Exit(1)


def with_models_device(name: str, options: Options) -> Options:
    """Settle `device=auto` for a text model, so that its peers run where it does."""
    from jiuzhang_cli.checkpoints.sources.locate import locate
    from jiuzhang_cli.runtime.devices import with_device_for

    return with_device_for(locate(name, options.revision, options.variant, ignore_note, options.config), options)


def refuse_unused(kind: str | None, given: dict[str, Any]) -> None:
    defaults = {"model": None} | vars(BenchOptions()) | vars(ImageRequest()) | vars(Options(device="auto"))
    for name, kinds in TAKEN_BY.items():
        if kind not in kinds and given[name] != defaults[name]:
            raise UsageError(f"`{name}` can take effect only in `jz bench {'|'.join(filter(None, kinds))}`.")


def model_for(kind: str | None, model: str | None) -> str:
    if kind is BARE:
        return BARE_MODEL
    return generating.chosen_model(model, {"image": "image", "embed": "embedding"}.get(kind, "text"))
