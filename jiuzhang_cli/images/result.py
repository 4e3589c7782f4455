"""What a caller is given: finished pictures, and a view of each denoising step on the way."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True)
class ImageResult:
    """A request's finished pictures.

    Its fields are those of `jz gen-image --json`. Each picture's `info["parameters"]` records its settings.
    """

    model: str
    images: list["Image"]
    seeds: list[int]
    sizes: list[tuple[int, int]]  # they differ only where the model chooses them
    reasonings: list[str | None]  # what the model wrote before each picture
    steps: int
    sampler: str
    timings: dict[str, float]  # in seconds
    warnings: list[str]
    random_weights: bool
    edits: list[str] | None = None
    ponds: dict[str, Any] | None = field(default=None, compare=False, repr=False)  # arrays, from `Model.trace`

    @property
    def size(self) -> tuple[int, int]:
        """Return the first picture's size."""
        return self.sizes[0]

    @property
    def reasoning(self) -> str | None:
        """Return what the model wrote before the first picture."""
        return self.reasonings[0]

    def as_json(self, paths: Sequence[str]) -> dict[str, Any]:
        """Describe the result for `--json`. `paths` are where the pictures were written."""
        by_picture = zip(paths, self.seeds, self.sizes, self.reasonings, strict=True)
        images = [
            {"path": path, "seed": seed, "width": width, "height": height, **_with_reasoning(reasoning)}
            for path, seed, (width, height), reasoning in by_picture
        ]
        return {
            "model": self.model,
            "images": images,
            **_with_reasoning(self.reasoning),
            "steps": self.steps,
            "sampler": self.sampler,
            "timings": self.timings,
            "warnings": self.warnings,
            "random_weights": self.random_weights,
            **({"edits": self.edits} if self.edits else {}),
        }


def _with_reasoning(reasoning: str | None) -> dict[str, str]:
    return {"reasoning": reasoning} if reasoning else {}


@dataclass(frozen=True, eq=False)
class DenoisingStep:
    """One finished step. The arrays are copies, shaped [height, width, channels], and may be kept."""

    seed: int
    index: int  # from 0
    steps: int
    timestep: float
    latents: np.ndarray = field(repr=False)  # after this step, with the noise that is left
    estimate: np.ndarray = field(repr=False)  # the clean latents, as the model sees them now
    _decode: "Callable[[np.ndarray], Image]" = field(repr=False)

    def picture(self) -> "Image":
        """Decode the estimate, now or at any later time. Each call runs the VAE."""
        return self._decode(self.estimate)
