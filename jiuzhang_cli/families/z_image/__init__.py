"""Z-Image, and its distilled Turbo."""

from jiuzhang_cli.families.family import Family, FileKind, Pipeline, Published

PARTS = ("text_encoder", "transformer", "vae")

FAMILY = Family(
    "Z-Image",
    pictures={
        "ZImagePipeline": Pipeline("Z-Image", "z-image", "z_image.pipeline:ZImage", "z_image.oracle:ZImageOracle")
    },
    single_file=FileKind("cap_pad_token", "z_image.files:FILES.open"),
    aliases={"z-image": Published("Tongyi-MAI/Z-Image-Turbo", "image", 32_800_000_000, "Apache-2.0", PARTS)},
    builds_on=("qwen",),
)
