"""The ways in which LoRA files name their tensors: kohya's, PEFT's, and those of older diffusers."""

import re
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from jiuzhang_cli.checkpoints.formats.spellings import Rule, respelled
from jiuzhang_cli.checkpoints.formats.stored import StoredTensor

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


class LoraKey(NamedTuple):
    domain: str
    layer: str  # as `flat_name` spells it
    role: Role


# From a tensor of a LoRA and its name, to what it is for each layer. That is nothing if the name is in no known style.
KeyReader = Callable[[str, StoredTensor], Mapping[LoraKey, StoredTensor]]


def flat_name(layer: str) -> str:
    """Spell a layer's name in one way for all styles: with no dots, since kohya's underscores cannot be undone."""
    return respelled(layer, FLAT_NAME_RULES)


def role_of(key: re.Match[str]) -> Role:
    return ROLES[key["matrix"] or key["whole"]]
