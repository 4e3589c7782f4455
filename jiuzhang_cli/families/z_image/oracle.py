"""Z-Image in diffusers."""

from typing import Any

from jiuzhang_cli.families.z_image.files import FILES
from jiuzhang_cli.images.oracle import TransformerOracle
from jiuzhang_cli.images.settings import Settings


class ZImageOracle(TransformerOracle):
    files = FILES
    text_encoder = "Qwen3Model"
    transformer = "ZImageTransformer2DModel"
    vae = "AutoencoderKL"
    variation = "ZImageImg2ImgPipeline"
    inpainting = "ZImageInpaintPipeline"
    cell = 8

    def guidance(self, settings: Settings) -> dict[str, Any]:
        """Count the guidance from 0, as this pipeline does."""
        return {"guidance_scale": max(settings.guidance - 1, 0.0)}
