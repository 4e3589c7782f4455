"""What every image pipeline takes and gives, and which one a checkpoint needs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from PIL import Image
from torch import Tensor

from jiuzhang_cli.checkpoints.source import Source
from jiuzhang_cli.errors import ModelError, UsageError
from jiuzhang_cli.models.qwen_image.sequence import TokenSequence
from jiuzhang_cli.pipelines.runtime import Runtime, Timings, check_finite

Size = tuple[int, int]  # width, height


@dataclass(frozen=True)
class ImageRequest:
    """None leaves a setting to the model."""

    prompt: str
    negative: str | None = None
    size: Size | None = None
    steps: int | None = None
    guidance: float | None = None
    sampler: str | None = None
    references: Sequence[Image.Image] = ()  # RGBA
    reference_side: int | None = None
    prefix_cache: bool = True


@dataclass(frozen=True)
class Settings:
    """A request with every choice made. `negative` is None when there is no guidance."""

    prompt: str
    negative: str | None
    size: Size
    steps: int
    guidance: float
    sampler: str
    warnings: list[str] = field(default_factory=list)


class Painter(Protocol):
    """A request that has been checked. Work that does not depend on the seed is done once."""

    settings: Settings
    timings: Timings
    layout: TokenSequence  # of the denoiser's attention, with the target last
    cache_bytes: int

    def paint(self, seed: int, on_step: Callable[[], None]) -> np.ndarray:
        """Bytes, [height, width, channels]."""


class ImageModel(Protocol):
    def painter(self, request: ImageRequest) -> Painter: ...


def open_image_model(source: Source, runtime: Runtime) -> ImageModel:
    if not source.find("model_index.json") and source.find("config.json"):
        kind = source.config("config.json").get("model_type", str, "unknown")
        raise ModelError(f"{source.name} ({kind}) is not an image pipeline. A text model goes with `jz gen-text`.")
    index = source.config("model_index.json")
    kind = index.get("_class_name", str)
    if kind == "QwenImage21Pipeline":
        from jiuzhang_cli.pipelines.qwen_image.model import QwenImage

        return QwenImage(source, runtime)
    raise index.fault(f"the pipeline {kind!r} is not supported. Supported: QwenImage21Pipeline")


def check_grid(size: Size, grid: int) -> None:
    nearest = [max(grid, (side + grid // 2) // grid * grid) for side in size]
    if nearest != list(size):
        raise UsageError(
            f"This model takes sizes in multiples of {grid}. The nearest is --size {nearest[0]}x{nearest[1]}."
        )


def negative_prompt(request: ImageRequest, guidance: float) -> str | None:
    if guidance <= 1 and request.negative is not None:
        raise UsageError("--negative cannot take effect without --guidance above 1.")
    return (request.negative or "") if guidance > 1 else None


def to_bytes(image: Tensor) -> np.ndarray:
    """From the VAE's [1, height, width, channels] in about [-1, 1]."""
    check_finite(image, "VAE")
    if image.is_meta:
        return np.zeros((1, 1, image.shape[3]), np.uint8)
    return (image[0] / 2 + 0.5).clamp_(0, 1).mul_(255).round_().byte().numpy()
