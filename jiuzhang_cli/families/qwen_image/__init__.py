"""Qwen-Image-2.1. The bundled sticker model has its architecture."""

from jiuzhang_cli.families.family import Family, FileKind, Pipeline, Published

PARTS = ("text_encoder", "transformer", "vae")

FAMILY = Family(
    "Qwen-Image",
    pictures={
        "QwenImage21Pipeline": Pipeline(
            "Qwen-Image-2.1", "qwen-image", "qwen_image.pipeline:QwenImage", "qwen_image.oracle:QwenImageOracle"
        )
    },
    single_file=FileKind("txt_in.text_norm.weight", "qwen_image.files:FILES.open"),
    aliases={
        "qwen-image": Published("Qwen/Qwen-Image-2.1", "image", 33_000_000_000, "Qwen Research License", PARTS),
    },
    builds_on=("qwen", "sticker"),
)
