"""Stable Diffusion's original layout, in which one file holds all the parts, each under a prefix.

Whatever lies outside those prefixes is not needed: schedule tables, say, or an EMA copy.
"""

import re
from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

from jiuzhang_cli.checkpoints.formats.spellings import VAE_PREFIXES, numbers_in, under, vae_tensors
from jiuzhang_cli.checkpoints.formats.stored import Tensors
from jiuzhang_cli.errors import ModelError
from jiuzhang_cli.families.stable_diffusion import spellings

UNET_PREFIXES = ("model.diffusion_model.",)
CLIP_PREFIXES = ("cond_stage_model.transformer.", "conditioner.embedders.0.transformer.")
# The second is SD-Turbo's, whose file is laid out like SDXL's.
OPEN_CLIP_PREFIXES = ("cond_stage_model.model.", "conditioner.embedders.0.model.")
SECOND_ENCODER_PREFIXES = ("conditioner.embedders.1.model.",)
# Tensors that only mark how a model was trained.
UNSUPPORTED_MARKS = {
    "ztsnr": "zero terminal SNR",
    "edm_mean": "EDM's noise levels",
    "edm_vpred.sigma_max": "EDM's noise levels",
}

# These serve to compare a text with a picture, or only count from zero. Merged models have the last in odd places.
UNUSED_IN_CLIP = "logit_scale|attn_mask|position_ids"
PROJECTION = "text_projection"
# SD 2 reads the output of the 23rd of OpenCLIP's 24 layers. A file may keep the last layer, or have dropped it.
UNUSED_IN_SD2 = "text_model.encoder.layers.23."
SD2_TEXT_WIDTH = 1024
TOKEN_EMBEDDING = "text_model.embeddings.token_embedding.weight"


class DiffusionParts(NamedTuple):
    """Each part's tensors, named and shaped as diffusers has them."""

    unet: Tensors
    vae: Tensors
    text_encoder: Tensors
    text_encoder_2: Tensors  # empty, unless the model is SDXL
    is_sd2: bool


def split_parts(stored: Tensors, origin: str) -> DiffusionParts:
    _refuse_other_models(stored, origin)
    tensors = {name: tensor.in_working_type() for name, tensor in stored.items()}
    if open_clip := under(tensors, OPEN_CLIP_PREFIXES):
        text_encoder = _with_separate_qkv(_renamed(open_clip, spellings.open_clip_name))
    else:
        text_encoder = _renamed(under(tensors, CLIP_PREFIXES), spellings.current_clip_name)
    embedding = text_encoder.get(TOKEN_EMBEDDING)
    is_sd2 = bool(open_clip) or (embedding is not None and embedding.spec.shape[1:] == (SD2_TEXT_WIDTH,))
    text_encoder = {name: tensor for name, tensor in text_encoder.items() if _is_used_in_text_encoder(name, is_sd2)}
    return DiffusionParts(
        _unet(tensors), vae_tensors(under(tensors, VAE_PREFIXES)), text_encoder, _second_encoder(tensors), is_sd2
    )


def _refuse_other_models(tensors: Tensors, origin: str) -> None:
    unet = under(tensors, UNET_PREFIXES)
    embedders = numbers_in(tensors, r"conditioner\.embedders\.")
    # The refiner embeds the picture's size as the base model does, but has only one text encoder.
    if embedders == {0} and numbers_in(unet, r"label_emb\."):
        raise ModelError(f"{origin} is an SDXL refiner, which is not supported. Use a base model.")
    if "input_blocks.0.0.weight" not in unet:
        raise ModelError(f"{origin} is not a whole SD 1.x, 2.x or XL model. For any other, name its folder.")
    for mark, training in UNSUPPORTED_MARKS.items():
        if mark in tensors:
            raise ModelError(f"{origin} was trained with {training}, which is not supported.")


def _renamed(tensors: Tensors, rename: Callable[[str], str]) -> Tensors:
    return {rename(name): tensor for name, tensor in tensors.items()}


def _unet(tensors: Tensors) -> Tensors:
    unet = under(tensors, UNET_PREFIXES)
    return _renamed(unet, partial(spellings.original_unet_name, layers_per_block=layers_per_block(unet)))


def layers_per_block(names: Collection[str]) -> int:
    """Count the layers in each block of a UNet's way down, from its tensors' original names."""
    # The input convolution is number 0. The first block's layers follow, and then its downsampler, if it has one.
    downsamplers = numbers_in((name for name in names if ".0.op." in name), r"input_blocks\.")
    first_block_end = min(downsamplers, default=len(numbers_in(names, r"input_blocks\.")))
    return max(first_block_end - 1, 0)


def _second_encoder(tensors: Tensors) -> Tensors:
    stored = _with_separate_qkv(_renamed(under(tensors, SECOND_ENCODER_PREFIXES), spellings.open_clip_name))
    encoder = {name: tensor for name, tensor in stored.items() if not re.search(UNUSED_IN_CLIP, name)}
    if PROJECTION in encoder and len(encoder[PROJECTION].spec.shape) == 2:  # OpenCLIP stores it as [in, out]
        encoder[f"{PROJECTION}.weight"] = encoder.pop(PROJECTION).transposed()
    return encoder


def _with_separate_qkv(tensors: Tensors) -> Tensors:
    """Split the query, key and value projections, which OpenCLIP stacks in one tensor."""
    separate: Tensors = {}
    for name, tensor in tensors.items():
        attention, is_stacked, weight_or_bias = name.partition("in_proj_")
        if is_stacked and tensor.spec.shape and tensor.spec.shape[0] % 3 == 0:
            for letter, piece in zip("qkv", tensor.split(3), strict=True):
                separate[f"{attention}{letter}_proj.{weight_or_bias}"] = piece
        else:
            separate[name] = tensor
    return separate


def _is_used_in_text_encoder(name: str, is_sd2: bool) -> bool:
    if is_sd2 and name.startswith(UNUSED_IN_SD2):
        return False
    return PROJECTION not in name and not re.search(UNUSED_IN_CLIP, name)
