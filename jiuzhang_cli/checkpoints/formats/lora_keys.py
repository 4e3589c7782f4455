"""The ways in which LoRA files name their tensors: kohya's, PEFT's, and those of older diffusers."""

import re
from typing import Literal, NamedTuple

from jiuzhang_cli.checkpoints.formats.spellings import Rule, original_unet_name, respelled

Role = Literal["down", "up", "alpha", "diff"]  # a `diff` is added as it is, where a weight has no low rank
ROLES: dict[str, Role] = {"down": "down", "A": "down", "up": "up", "B": "up", "alpha": "alpha", "diff": "diff"}

KEY = re.compile(
    r"""
    (?:base_model\.model\.)?
    (?:
        lora_unet_ | unet\.
        | (?P<text_encoder> lora_te1?_ | text_encoder\. | (?=text_model\.|encoder\.layers\.) )
        | (?P<text_encoder_2> lora_te2_ | text_encoder_2\. )
    )?
    (?P<layer>.+?)
    (?: [._]lora(?:_linear_layer)?[._] (?P<matrix>down|up|A|B) (?:\.default)? \.weight | \.(?P<whole>alpha|diff) )
    """,
    re.VERBOSE,
)
FLAT_NAME_RULES: list[Rule] = [
    (r"\.", "_"),
    (r"^text_model_", ""),
    (r"_processor_", "_"),
    (r"_to_out_0$", "_to_out"),
    # Older diffusers named the text encoder's projections like the UNet's.
    (r"_self_attn_to_(q|k|v|out)$", r"_self_attn_\1_proj"),
]
# kohya's SDXL files number the layers as the original layout does, for a UNet with so many in each block.
LAYERS_PER_BLOCK = 2


class LoraKey(NamedTuple):
    domain: str
    layer: str  # as `flat_name` spells it
    role: Role


def flat_name(layer: str) -> str:
    """One spelling of a layer's name for all styles. It has no dots, since kohya's underscores cannot be undone."""
    return respelled(layer, FLAT_NAME_RULES)


def parse_key(key: str) -> LoraKey | None:
    """None if the key is in no known style."""
    match = KEY.fullmatch(key)
    if match is None:
        return None
    domain = next((name for name in ("text_encoder", "text_encoder_2") if match[name] is not None), "unet")
    layer = _in_diffusers_layout(match["layer"]) if domain == "unet" else match["layer"]
    return LoraKey(domain, flat_name(layer), role_of(match))


def role_of(key: re.Match[str]) -> Role:
    return ROLES[key["matrix"] or key["whole"]]


def _in_diffusers_layout(layer: str) -> str:
    """The rules for the original layout need dots only around its numbers, and those can be put back."""
    words = re.split(r"[._]", layer)
    dotted = "_".join(f".{word}." if word.isdecimal() else word for word in words)
    path = re.sub(r"[._]*\.[._]*", ".", dotted + ".")
    return original_unet_name(path, LAYERS_PER_BLOCK).removesuffix(".")
