"""FLUX.2 klein."""

from jiuzhang_cli.families.family import Family, FileKind, Pipeline, Published

PARTS = ("text_encoder", "transformer", "vae")

FAMILY = Family(
    "FLUX.2 klein",
    pictures={
        "Flux2KleinPipeline": Pipeline("FLUX.2 klein", "klein", "klein.pipeline:Klein", "klein.oracle:KleinOracle")
    },
    single_file=FileKind("single_stream_modulation.lin.weight", "klein.files:FILES.open"),
    aliases={"klein": Published("black-forest-labs/FLUX.2-klein-4B", "image", 16_000_000_000, "Apache-2.0", PARTS)},
    builds_on=("qwen",),
)
