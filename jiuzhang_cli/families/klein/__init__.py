"""FLUX.2 klein."""

from jiuzhang_cli.families.family import Family, Published

PARTS = ("text_encoder", "transformer", "vae")

FAMILY = Family(
    "FLUX.2 klein",
    aliases={"klein": Published("black-forest-labs/FLUX.2-klein-4B", "image", 16_000_000_000, "Apache-2.0", PARTS)},
    builds_on=("qwen",),
)
