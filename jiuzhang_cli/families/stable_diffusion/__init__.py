"""Stable Diffusion 1.x and SDXL."""

from jiuzhang_cli.families.family import Family, Published

PARTS = ("text_encoder", "unet", "vae")
XL_PARTS = ("text_encoder", "text_encoder_2", "unet", "vae")

FAMILY = Family(
    "Stable Diffusion",
    tokenizers={"CLIPTokenizer": "stable_diffusion.clip_tokenizer:TOKENIZER"},
    aliases={
        "sd15": Published(
            "stable-diffusion-v1-5/stable-diffusion-v1-5", "image", 4_300_000_000, "CreativeML OpenRAIL-M", PARTS
        ),
        "sdxl": Published(
            "stabilityai/stable-diffusion-xl-base-1.0", "image", 13_900_000_000, "CreativeML OpenRAIL++-M", XL_PARTS
        ),
        "sdxl-turbo": Published("stabilityai/sdxl-turbo", "image", 13_900_000_000, "Stability AI's own", XL_PARTS),
    },
)
