"""Reading the config of diffusers' UNet2DConditionModel."""

import re
from typing import Any, NamedTuple

from jiuzhang_cli.models.config import Config

MOST_RESOLUTIONS = 8
MOST_TRANSFORMER_BLOCKS = 64
# The height and width of the original, the corner of its crop, and the height and width to draw.
SIZE_NUMBERS = 6
LARGEST_SAMPLE_SIDE = 1024

# What the class can do beyond SD 1.x, 2.x and XL, at the values that switch it off.
SWITCHED_OFF: dict[str, Any] = {
    "act_fn": "silu",
    "addition_embed_type": "text_time",
    "attention_type": "default",
    "center_input_sample": False,
    "class_embed_type": None,
    "class_embeddings_concat": False,
    "conv_in_kernel": 3,
    "conv_out_kernel": 3,
    "cross_attention_norm": None,
    "downsample_padding": 1,
    "dual_cross_attention": False,
    "encoder_hid_dim": None,
    "encoder_hid_dim_type": None,
    "flip_sin_to_cos": True,
    "freq_shift": 0,
    "mid_block_scale_factor": 1,
    "mid_block_type": "UNetMidBlock2DCrossAttn",
    "num_attention_heads": None,
    "num_class_embeds": None,
    "quantization_config": None,
    "resnet_out_scale_factor": 1,
    "resnet_skip_time_act": False,
    "resnet_time_scale_shift": "default",
    "reverse_transformer_layers_per_block": None,
    "time_cond_proj_dim": None,
    "time_embedding_act_fn": None,
    "time_embedding_dim": None,
    "time_embedding_type": "positional",
    "timestep_post_act": None,
}


class Resolution(NamedTuple):
    """The UNet's two blocks at one size of picture: one on the way down, and one on the way up."""

    channels: int
    heads: int
    transformer_blocks: int
    attends_down: bool
    attends_up: bool


class AddedEmbedding(NamedTuple):
    """What SDXL adds to the timestep's embedding: a pooled prompt, and the picture's size."""

    pooled_width: int
    number_width: int  # of each of the `SIZE_NUMBERS`


def read_added_embedding(config: Config) -> AddedEmbedding | None:
    if "addition_embed_type" not in config:
        return None
    if "addition_time_embed_dim" not in config or "projection_class_embeddings_input_dim" not in config:
        raise config.fault(
            "addition_embed_type needs addition_time_embed_dim and projection_class_embeddings_input_dim"
        )
    number_width = config.size("addition_time_embed_dim")
    if number_width % 2:
        raise config.unsupported("addition_time_embed_dim")
    pooled_width = config.size("projection_class_embeddings_input_dim") - SIZE_NUMBERS * number_width
    return AddedEmbedding(pooled_width, number_width)


def read_inpaints(config: Config) -> bool:
    """Say whether the UNet inpaints. It then also takes a mask, and the latents of what lies outside it."""
    inputs = config.size("in_channels", 4)
    outputs = config.size("out_channels", 4)
    if inputs not in (outputs, 2 * outputs + 1):
        raise config.fault(f"a UNet with in_channels = {inputs} is neither an ordinary nor an inpainting one")
    return inputs != outputs


def refuse_other_features(config: Config) -> None:
    config.insist(**SWITCHED_OFF)
    if any(config.items("only_cross_attention", bool, ())):
        raise config.unsupported("only_cross_attention")


def read_resolutions(config: Config) -> tuple[Resolution, ...]:
    """Read the blocks at each size of picture, from the largest to the smallest."""
    widths = config.items("block_out_channels", int, (320, 640, 1280, 1280))
    heads = config.items("attention_head_dim", int, (8,))  # despite its name, the count of heads
    if len(heads) == 1:
        heads *= len(widths)
    depths = config.items("transformer_layers_per_block", int, (1,))
    if len(depths) == 1:
        depths *= len(widths)
    if len(depths) != len(widths) or not all(0 <= depth <= MOST_TRANSFORMER_BLOCKS for depth in depths):
        raise config.fault(f"transformer_layers_per_block must give each block 0 to {MOST_TRANSFORMER_BLOCKS} layers")
    attends_down = _blocks_attend(config, "down_block_types", "DownBlock2D", (True, True, True, False))
    attends_up = _blocks_attend(config, "up_block_types", "UpBlock2D", (False, True, True, True))
    lengths_agree = len(widths) == len(heads) == len(attends_down) == len(attends_up)
    if not (lengths_agree and 0 < len(widths) <= MOST_RESOLUTIONS) or min(widths + heads) < 1:
        raise config.fault(
            "block_out_channels, attention_head_dim, down_block_types and up_block_types "
            f"must describe the same 1 to {MOST_RESOLUTIONS} blocks"
        )
    if any(width % count for width, count in zip(widths, heads, strict=True)):
        raise config.fault("attention_head_dim, the count of heads, must divide each block's channels")
    return tuple(map(Resolution, widths, heads, depths, attends_down, reversed(attends_up)))


def read_sample_size(config: Config) -> tuple[int, int]:
    """Read the height and width of the latents that the UNet was trained on."""
    sides = config.items("sample_size", int, (64,))
    if len(sides) not in (1, 2) or not all(1 <= side <= LARGEST_SAMPLE_SIDE for side in sides):
        raise config.unsupported("sample_size")
    if len(sides) == 2:
        return sides[0], sides[1]
    # Before 0.9, diffusers saved a size that it never used. Its pipeline raises any such size to 64.
    side = max(sides[0], 64) if _was_saved_before(config, (0, 9)) else sides[0]
    return side, side


def _was_saved_before(config: Config, version: tuple[int, int]) -> bool:
    saved_by = re.match(r"v?(\d{1,9})\.(\d{1,9})", config.get("_diffusers_version", str, ""))
    return saved_by is not None and (int(saved_by[1]), int(saved_by[2])) < version


def _blocks_attend(config: Config, key: str, plain_type: str, default: tuple[bool, ...]) -> tuple[bool, ...]:
    """Say for each block of a list whether it has attention."""
    if key not in config:
        return default
    attending_type = f"CrossAttn{plain_type}"
    block_types = config.items(key, str)
    for block_type in block_types:
        if block_type not in (plain_type, attending_type):
            raise config.fault(f"{key} has {block_type}, which is not supported")
    return tuple(block_type == attending_type for block_type in block_types)
