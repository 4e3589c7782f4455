"""SDXL: Stable Diffusion with a second text encoder, and a UNet that is told the picture's size."""

from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from jiuzhang_cli.checkpoints.sources.source import Source, public_name
from jiuzhang_cli.checkpoints.weight_files import TEXT_ENCODER, TEXT_ENCODER_2, UNET, VAE
from jiuzhang_cli.errors import ModelError
from jiuzhang_cli.families.stable_diffusion.clip import Clip
from jiuzhang_cli.families.stable_diffusion.pipeline import CLIP_TOKENIZERS, StableDiffusion
from jiuzhang_cli.families.stable_diffusion.settings import Defaults
from jiuzhang_cli.images.components import check_components, component_class
from jiuzhang_cli.images.request import ImageRequest
from jiuzhang_cli.images.settings import Settings
from jiuzhang_cli.models.config import Config

# Nothing in its configs says that it was distilled, so it is known by the name of its repository or folder.
TURBO_NAME = "sdxl-turbo"
TURBO_DEFAULTS = Defaults(steps=4, guidance=1.0, clip_skip=2)


class StableDiffusionXl(StableDiffusion):
    stems: ClassVar[Sequence[str]] = (TEXT_ENCODER, TEXT_ENCODER_2, UNET, VAE)
    defaults = Defaults(steps=30, guidance=5.0, clip_skip=2)

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        if Path(public_name(source.name)).name == TURBO_NAME:
            self.defaults = TURBO_DEFAULTS
        index = source.config("model_index.json")
        self._has_zeros_for_no_negative = index.get("force_zeros_for_empty_prompt", bool, True)

    def _read_clips(self, source: Source, index: Config) -> list[Clip]:
        if index.get("requires_aesthetics_score", bool, False) or component_class(index, "text_encoder") is None:
            raise ModelError(f"{source.name} is an SDXL refiner, which is not supported. Use a base model.")
        check_components(index, text_encoder_2=("CLIPTextModelWithProjection",), tokenizer_2=CLIP_TOKENIZERS)
        first = Clip.read(source.config("text_encoder/config.json"), norms_features=False)
        second = Clip.read(source.config("text_encoder_2/config.json"), norms_features=False, is_second=True)
        return [first, second]

    def _steps_offset(self, sampler: str) -> int:
        """Unlike the older pipeline, diffusers' SDXL pipeline leaves the scheduler's config as it is."""
        config = self.scheduler.config
        if sampler.startswith(("ddim", "lcm")):
            config.insist(clip_sample=False)
        offset = config.get("steps_offset", int, 0)
        if offset < 0:
            raise config.unsupported("steps_offset")
        return offset

    def _encoded_prompts(self, request: ImageRequest, settings: Settings) -> list[str]:
        if request.negative is None and self._has_zeros_for_no_negative:
            return [settings.prompt]
        return settings.branch_prompts
