"""Which family a checkpoint belongs to. A new family is added to `FAMILIES`, and nowhere else."""

from collections.abc import Sequence
from typing import Any

from jiuzhang_cli.checkpoints.sources.source import Source
from jiuzhang_cli.errors import ModelError
from jiuzhang_cli.families.hunyuan_image.pipeline import HunyuanImage
from jiuzhang_cli.families.klein.pipeline import Klein
from jiuzhang_cli.families.qwen_image.pipeline import QwenImage
from jiuzhang_cli.families.registry import TEXT_ARCHITECTURES
from jiuzhang_cli.families.stable_diffusion.pipeline import StableDiffusion
from jiuzhang_cli.families.stable_diffusion.xl import StableDiffusionXl
from jiuzhang_cli.images.family import ImageFamily

FAMILIES: Sequence[type[ImageFamily[Any]]] = (StableDiffusion, StableDiffusionXl, QwenImage, Klein, HunyuanImage)

BY_KIND = {kind: family for family in FAMILIES for kind in family.kinds}
SUPPORTED = "Supported: " + ", ".join(family.title for family in FAMILIES)


def writes_and_draws(source: Source) -> bool:
    """Whether a checkpoint that writes text draws pictures too."""
    return source.config("config.json").get("model_type", str, "") in BY_KIND


def family_of(source: Source) -> type[ImageFamily[Any]]:
    """A diffusers pipeline is known by its class. A checkpoint in transformers' layout is known by its model type."""
    if source.is_text_model():
        kind = source.config("config.json").get("model_type", str, "unknown")
        advice = "A text model goes with `jz gen-text`" if kind in TEXT_ARCHITECTURES else SUPPORTED
        refusal = ModelError(f"{source.name} ({kind}) is not a supported image pipeline. {advice}.")
    else:
        index = source.config("model_index.json")
        kind = index.get("_class_name", str)
        refusal = index.fault(f"the pipeline {kind!r} is not supported. {SUPPORTED}")
    if kind not in BY_KIND:
        raise refusal
    return BY_KIND[kind]
