"""The random numbers of one picture."""

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from torch import Generator


class Noise:
    """Draws as diffusers does, from Torch's CPU generator with channels first, so a seed gives the same picture."""

    def __init__(self, seed: int, latent_shape: tuple[int, int, int], dry: bool) -> None:
        self.seed = seed
        self.latent_shape = latent_shape
        self.dry = dry

    def draw(self, shape: tuple[int, int, int] | None = None) -> np.ndarray:
        """Draw fresh noise, shaped [1, height, width, channels] as the latents are, or as `shape` says.

        A dry run gets zeros, and does not import Torch.
        """
        height, width, channels = shape or self.latent_shape
        if self.dry:
            return np.zeros((1, height, width, channels), np.float32)
        import torch

        drawn = torch.randn((1, channels, height, width), generator=self._generator, dtype=torch.float32, device="cpu")
        return drawn.numpy().transpose(0, 2, 3, 1)

    @cached_property
    def _generator(self) -> "Generator":
        import torch

        return torch.Generator().manual_seed(self.seed)


def rounded_to_bfloat16(values: np.ndarray) -> np.ndarray:
    """Round each finite float32 to the nearest that bfloat16 holds, with ties to even."""
    bits = values.view(np.uint32)
    last_kept_bit = (bits >> 16) & 1
    rounded: np.ndarray = (bits + 0x7FFF + last_kept_bit) & 0xFFFF0000
    return rounded.view(np.float32)
