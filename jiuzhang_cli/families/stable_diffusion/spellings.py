"""The other names that the UNet's and CLIP's layers go by, in single files and in LoRAs."""

import re
from collections.abc import Mapping

from jiuzhang_cli.checkpoints.formats.spellings import Rule, respelled
from jiuzhang_cli.checkpoints.formats.stored import StoredTensor
from jiuzhang_cli.checkpoints.lora.keys import KEY, LoraKey, flat_name, role_of

ORIGINAL_UNET_RULES: list[Rule] = [
    (r"^time_embed\.0\.", "time_embedding.linear_1."),
    (r"^time_embed\.2\.", "time_embedding.linear_2."),
    (r"^label_emb\.0\.0\.", "add_embedding.linear_1."),
    (r"^label_emb\.0\.2\.", "add_embedding.linear_2."),
    (r"^input_blocks\.0\.0\.", "conv_in."),
    (r"^out\.0\.", "conv_norm_out."),
    (r"^out\.2\.", "conv_out."),
    (r"^middle_block\.0\.", "mid_block.resnets.0."),
    (r"^middle_block\.1\.", "mid_block.attentions.0."),
    (r"^middle_block\.2\.", "mid_block.resnets.1."),
    (r"\.in_layers\.0\.", ".norm1."),
    (r"\.in_layers\.2\.", ".conv1."),
    (r"\.out_layers\.0\.", ".norm2."),
    (r"\.out_layers\.3\.", ".conv2."),
    (r"\.emb_layers\.1\.", ".time_emb_proj."),
    (r"\.skip_connection\.", ".conv_shortcut."),
]
OPEN_CLIP_RULES: list[Rule] = [
    (r"^positional_embedding$", "embeddings.position_embedding.weight"),
    (r"^token_embedding\.", "embeddings.token_embedding."),
    (r"^ln_final\.", "final_layer_norm."),
    (r"^transformer\.resblocks\.", "encoder.layers."),
    (r"\.ln_([12])\.", r".layer_norm\1."),
    (r"\.c_fc\.", ".fc1."),
    (r"\.c_proj\.", ".fc2."),
    (r"\.attn\.", ".self_attn."),
]
# kohya's SDXL files number the layers as the original layout does, for a UNet with so many in each block.
LAYERS_PER_BLOCK = 2


def current_clip_name(name: str) -> str:
    """Add the prefix that files of some ages lack. The projection lies outside it."""
    return name if name.startswith("text_projection") else "text_model." + name.removeprefix("text_model.")


def open_clip_name(name: str) -> str:
    return current_clip_name(respelled(name, OPEN_CLIP_RULES))


def original_unet_name(name: str, layers_per_block: int) -> str:
    """Respell a name of the original layout, which numbers the layers straight through, resamplers included."""

    def layer(way: str, number: int, match: re.Match[str]) -> str:
        block, index = divmod(number, layers_per_block + 1)
        if match["resampler"]:
            return f"{way}_blocks.{block}.{way}samplers.0.conv."
        kind = "attentions" if match["slot"] == "1" else "resnets"
        return f"{way}_blocks.{block}.{kind}.{index}."

    def down_layer(match: re.Match[str]) -> str:
        return layer("down", int(match["number"]) - 1, match)  # number 0 is the input convolution

    def up_layer(match: re.Match[str]) -> str:
        return layer("up", int(match["number"]), match)

    numbering: list[Rule] = [
        (r"^input_blocks\.(?P<number>\d{1,4})\.(?P<slot>\d)\.(?P<resampler>op\.)?", down_layer),
        (r"^output_blocks\.(?P<number>\d{1,4})\.(?P<slot>\d)\.(?P<resampler>conv\.)?", up_layer),
    ]
    return respelled(name, [*ORIGINAL_UNET_RULES, *numbering])


def lora_parts(name: str, tensor: StoredTensor) -> Mapping[LoraKey, StoredTensor]:
    """Find the layer that one tensor of a LoRA updates. A name in no known style gives nothing."""
    match = KEY.fullmatch(name)
    if match is None:
        return {}
    domain = next((part for part in ("text_encoder", "text_encoder_2") if match[part] is not None), "unet")
    layer = _in_diffusers_layout(match["layer"]) if domain == "unet" else match["layer"]
    return {LoraKey(domain, flat_name(layer), role_of(match)): tensor}


def _in_diffusers_layout(layer: str) -> str:
    """Respell a layer of kohya's. The rules need dots only around numbers, and those can be put back."""
    words = re.split(r"[._]", layer)
    dotted = "_".join(f".{word}." if word.isdecimal() else word for word in words)
    path = re.sub(r"[._]*\.[._]*", ".", dotted + ".")
    return original_unet_name(path, LAYERS_PER_BLOCK).removesuffix(".")
