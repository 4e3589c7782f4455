"""jz bench"""

from typing import Annotated, Any, Literal

from typer import Argument, Option

from jiuzhang_cli.cli import options
from jiuzhang_cli.cli.console import Console, as_json, write
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.inspection.tables import table
from jiuzhang_cli.units import parse_bytes, parse_size

EXAMPLES = ("jz bench", "jz bench text --against llama.cpp,transformers", "jz bench image --runs 10 --json")


def bench(
    kind: Annotated[
        Literal["text", "image"] | None, Argument(help="Without it, a short offline run of the bundled model.")
    ] = None,
    model: options.Model = None,
    runs: Annotated[int, Option(min=1, max=1000, metavar="N", help="Timed rounds, after one warm-up.")] = 5,
    against: Annotated[
        str | None, Option(metavar="PEER[,PEER]", help="Also time llama.cpp, transformers or diffusers.")
    ] = None,
    size: options.Size = None,
    steps: options.Steps = None,
    images: options.Images = None,
    image_size: options.ImageSize = None,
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
    """Time a model on this machine, beside other engines if asked."""
    if kind is None and model is not None:
        raise UsageError("Say what the model is: `jz bench text` or `jz bench image`.")
    if kind == "text" and (size or steps or images):
        raise UsageError("--size, --steps and --image apply only to `jz bench image`.")
    options.check_device(device)
    options.read_references(images, image_size)
    from jiuzhang_cli.inspection.bench import benchmark
    from jiuzhang_cli.inspection.workload import Workload

    name, budget = (
        options.chosen_model(model, kind) if kind else "sticker",
        parse_bytes(max_memory) if max_memory else None,
    )
    sizes: dict[str, Any] = {"threads": threads or 0, "size": parse_size(size), "steps": steps}
    sizes |= {"images": tuple(map(str, images or ())), "image_size": image_size}
    workload = Workload(kind or "image", name, revision, variant, random_weights, backend, budget, **sizes)
    peers = [] if against is None else [peer.strip().lower() for peer in against.split(",")]
    console = Console(quiet)
    with console.progress("Timing", runs + 1) as advance:
        report = benchmark(workload, peers, runs, advance, console.note)
    write(as_json(report) if json else as_table(report))


def as_table(report: dict[str, Any]) -> str:
    rows = [["", "engine", "unit", "p50", "p95", "p99", "samples", "tokens/s", "peer / jz"]]
    for result in report["results"]:
        percentiles = [f"{result[key]:.{2 if result['p50'] < 100 else 0}f}" for key in ("p50", "p95", "p99")]
        rate = f"{1000 / result['typical']:.1f}" if result["unit"] == "ms/token" else ""
        ratio = f"{result['ratio']:.2f}x" if result["ratio"] else ""
        rows.append(
            [result["name"], result["engine"], result["unit"], *percentiles, str(result["samples"]), rate, ratio]
        )
    lines = table(rows, left=3).splitlines()
    for label, levels in report.get("largest_pixel_difference", {}).items():
        lines.append(f"The picture from {label} differs from ours by at most {levels}/255.")
    conditions = dict(report["conditions"])
    conditions["versions"] = ", ".join(f"{package} {number}" for package, number in conditions["versions"].items())
    return "\n".join([*lines, "", *(f"{key}: {value}" for key, value in conditions.items())]) + "\n"
