"""Turning the names that tensors go by in older files into diffusers' own, and the rules for the KL autoencoder."""

import re
from collections.abc import Callable, Iterable, Sequence

from jiuzhang_cli.checkpoints.formats.stored import Tensors

# A pattern and its replacement. Rules apply in order, each to the result of the one before.
Rule = tuple[str, str | Callable[[re.Match[str]], str]]

# ComfyUI saves a denoiser with this before its names, and loads one with or without it.
COMFY_PREFIX = "model.diffusion_model."
VAE_PREFIXES = ("first_stage_model.", "vae.")
UNUSED_IN_VAE = ("model_ema.", "loss.")  # left by training
OLD_VAE_RULES: list[Rule] = [
    (r"\.query\.", ".to_q."),
    (r"\.key\.", ".to_k."),
    (r"\.value\.", ".to_v."),
    (r"\.proj_attn\.", ".to_out.0."),
]
ORIGINAL_VAE_RULES: list[Rule] = [
    (r"\.down\.", ".down_blocks."),
    (r"\.block\.", ".resnets."),
    (r"\.(up|down)sample\.", r".\1samplers.0."),
    (r"\.nin_shortcut\.", ".conv_shortcut."),
    (r"\.norm_out\.", ".conv_norm_out."),
    (r"\.mid\.block_1\.", ".mid_block.resnets.0."),
    (r"\.mid\.block_2\.", ".mid_block.resnets.1."),
    (r"\.attn_1\.([qkv])\.", r".attn_1.to_\1."),
    (r"\.attn_1\.proj_out\.", ".attn_1.to_out.0."),
    (r"\.attn_1\.norm\.", ".attn_1.group_norm."),
    (r"\.mid\.attn_1\.", ".mid_block.attentions.0."),
]


def respelled(name: str, rules: Sequence[Rule]) -> str:
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name


def respelled_tensors(tensors: Tensors, rules: Sequence[Rule]) -> Tensors:
    return {respelled(name, rules): tensor for name, tensor in tensors.items()}


def numbers_in(names: Iterable[str], pattern: str) -> set[int]:
    """Collect the numbers that follow `pattern` at the start of any name."""
    return {int(match[1]) for name in names if (match := re.match(pattern + r"(\d{1,4})\.", name))}


def under(tensors: Tensors, prefixes: Iterable[str]) -> Tensors:
    """Return the tensors under the first of the prefixes that has any, with the prefix removed."""
    for prefix in prefixes:
        if found := {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}:
            return found
    return {}


def vae_tensors(tensors: Tensors) -> Tensors:
    """Name and shape a KL autoencoder's tensors as diffusers does, from a file of its own or of a whole model."""
    stored = under(tensors, VAE_PREFIXES) or tensors
    blocks = len(numbers_in(stored, r"decoder\.up\."))
    vae: Tensors = {}
    for stored_name, tensor in stored.items():
        if stored_name.startswith(UNUSED_IN_VAE):
            continue
        name = _original_vae_name(stored_name, blocks)
        # Attention's matrices are stored as convolutions of size one.
        is_matrix = ".attentions." in name and tensor.spec.shape[2:] in ((1,), (1, 1))
        vae[name] = tensor.in_working_type().reshaped(tensor.spec.shape[:2]) if is_matrix else tensor
    return vae


def current_vae_name(name: str) -> str:
    return respelled(name, OLD_VAE_RULES)


def _original_vae_name(name: str, blocks: int) -> str:
    """Respell a name of the original layout, whose decoder numbers its blocks from the picture's end."""

    def up_block(match: re.Match[str]) -> str:
        return f".up_blocks.{blocks - 1 - int(match[1])}."

    return respelled(name, [(r"\.up\.(\d{1,4})\.", up_block), *ORIGINAL_VAE_RULES])
