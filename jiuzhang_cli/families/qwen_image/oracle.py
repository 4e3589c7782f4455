"""Qwen-Image in diffusers."""

import json
from pathlib import Path
from typing import Any

import diffusers
import transformers
from PIL.Image import Image
from torch import Tensor

from jiuzhang_cli.checkpoints.sources.source import Source
from jiuzhang_cli.families.qwen_image.files import FILES
from jiuzhang_cli.families.qwen_image.limits import TrainingLimits
from jiuzhang_cli.images.oracle import TransformerOracle
from jiuzhang_cli.images.request import ImageRequest
from jiuzhang_cli.images.settings import Settings


class StillsProcessor(transformers.Qwen3VLProcessor):  # type: ignore[misc]
    """The stock processor without its video half, which would need torchvision."""

    def check_argument_for_proper_class(self, argument_name: str, argument: Any) -> None:
        pass


class QwenImageOracle(TransformerOracle):
    files = FILES
    text_encoder = "Qwen3VLForConditionalGeneration"
    transformer = "QwenImage21Transformer2DModel"
    vae = "AutoencoderKLQwenImage21"
    limits: TrainingLimits  # of the model that was loaded last

    def assembled(self, folder: Path, weights: dict[str, Any], parts: dict[str, Any]) -> Any:
        """Put the pipeline together by hand, so that it gets a processor that needs no torchvision."""
        self.limits = TrainingLimits(Source(str(folder), folder))
        processor = StillsProcessor(
            image_processor=transformers.Qwen2VLImageProcessorPil.from_pretrained(folder / "processor"),
            tokenizer=transformers.AutoTokenizer.from_pretrained(folder / "processor", trust_remote_code=False),
            chat_template=(folder / "processor/chat_template.jinja").read_text(encoding="utf-8"),
        )
        for name, kind in (("vae", self.vae), ("transformer", self.transformer)):
            if name not in parts:
                parts[name] = getattr(diffusers, kind).from_pretrained(folder / name, **weights)
        return diffusers.QwenImage21Pipeline(
            scheduler=diffusers.FlowMatchEulerDiscreteScheduler.from_pretrained(folder / "scheduler"),
            processor=processor,
            sample_sigmas=json.loads((folder / "model_index.json").read_bytes()).get("sample_sigmas"),
            **parts,
        )

    def encoded(self, pipeline: Any, folder: Path, pixels: Tensor) -> Tensor:
        """Encode a picture as a video's one frame, and empty the channels that a small model keeps for references."""
        latents = super().encoded(pipeline, folder, pixels.unsqueeze(2))
        if drawn_channels := self.limits.drawn_channels:
            latents[:, drawn_channels:] = 0
        return latents

    def guidance(self, settings: Settings) -> dict[str, Any]:
        """Name the negative prompt even if it is empty, since the pipeline does not guide without one."""
        return {"true_cfg_scale": settings.guidance, "negative_prompt": settings.negative}

    def pictures(self, pipeline: Any, request: ImageRequest, settings: Settings) -> dict[str, Any]:
        """Fit the references into a small model's square, as jz does. The pipeline would take 1024 pixels a side."""
        arguments = super().pictures(pipeline, request, settings)
        if request.references and self.limits.reference_side:
            framed = [self.limits.framed(picture) for picture in request.references]
            arguments |= {"image": framed, "output_resolution": self.limits.reference_side}
        return arguments

    def reference(self, picture: Image) -> Image:
        """Keep the picture's transparency, which the model sees."""
        return picture
