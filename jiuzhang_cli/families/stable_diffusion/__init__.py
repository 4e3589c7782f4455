"""Stable Diffusion 1.x, 2.x and XL."""

from jiuzhang_cli.families.family import Family, FileKind, Pipeline, Published

PARTS = ("text_encoder", "unet", "vae")
XL_PARTS = ("text_encoder", "text_encoder_2", "unet", "vae")
ORACLE = "stable_diffusion.oracle:StableDiffusionOracle"
SD = Pipeline("Stable Diffusion 1.x and 2.x", "sd15", "stable_diffusion.pipeline:StableDiffusion", ORACLE)
XL = Pipeline("SDXL", "sdxl", "stable_diffusion.pipeline:StableDiffusionXl", ORACLE)
TASKS = ("", "Img2Img", "Inpaint")  # diffusers has a class for each

FAMILY = Family(
    "Stable Diffusion",
    tokenizers={"CLIPTokenizer": "stable_diffusion.clip_tokenizer:TOKENIZER"},
    pictures={
        **{f"StableDiffusion{task}Pipeline": SD for task in TASKS},
        **{f"StableDiffusionXL{task}Pipeline": XL for task in TASKS},
    },
    single_file=FileKind(
        "input_blocks.0.0.weight", "stable_diffusion.single_file:open_file", ("safetensors", "pickle")
    ),
    aliases={
        "sd15": Published(
            "stable-diffusion-v1-5/stable-diffusion-v1-5", "image", 4_300_000_000, "CreativeML OpenRAIL-M", PARTS
        ),
        "sdxl": Published(
            "stabilityai/stable-diffusion-xl-base-1.0", "image", 13_900_000_000, "CreativeML OpenRAIL++-M", XL_PARTS
        ),
        "sdxl-turbo": Published("stabilityai/sdxl-turbo", "image", 13_900_000_000, "Stability AI's own", XL_PARTS),
    },
    option_help={
        "clip_skip": "For SD it is 1, and for SDXL 2.",
        "sampler": (
            "For SD: ddim, euler, euler-a, dpmpp-2m, dpmpp-2m-sde, dpmpp-2s, dpmpp-sde, unipc or lcm. "
            "Any may end in -karras."
        ),
        "spacing": "For SD, whose Lightning and Turbo files need trailing.",
        "strength": "SD's default without a mask is 0.8.",
        "control": "For SD.",
    },
)
