"""Qwen-Image-2.1, and the bundled sticker model, which has its architecture."""

from jiuzhang_cli.families.family import BUNDLED, Family, Published

PARTS = ("text_encoder", "transformer", "vae")

FAMILY = Family(
    "Qwen-Image",
    aliases={
        "sticker": Published(BUNDLED / "sticker", "image", 22_600_000, "Noto Emoji art: OFL-1.1, Apache-2.0", PARTS),
        "qwen-image": Published("Qwen/Qwen-Image-2.1", "image", 33_000_000_000, "Qwen Research License", PARTS),
    },
    builds_on=("qwen",),
)
