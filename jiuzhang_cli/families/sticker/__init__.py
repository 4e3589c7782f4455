"""The bundled model, and the rules that word its warnings. They decide no pixel: its architecture is another's."""

from jiuzhang_cli.families.family import BUNDLED, Family, Published

PARTS = ("text_encoder", "transformer", "vae")

FAMILY = Family(
    "sticker",
    aliases={
        "sticker": Published(BUNDLED / "sticker", "image", 27_900_000, "Noto Emoji art: OFL-1.1, Apache-2.0", PARTS),
    },
)
