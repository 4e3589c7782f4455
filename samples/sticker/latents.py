"""What each latent channel means, and how a scene's latents are put together from its sprites'.

Artwork and paint have separate channels. A sprite's artwork is then the same in every colour and on every background,
so the transformer memorises it once, and the decoder learns to paint any sprite.

| Channels | Meaning |
|---|---|
| 0-54 | Artwork. The transformer denoises the first 32 channels, and writes the others without reading them. |
| 55 | The sprite's usual brightness, on which a tint is centred |
| 56-59 | The tint |
| 60-63 | The background |
| 64-119 | Channels 0-55 again, for the transformer to read |
| 120-174 | The artwork, at half size, of the four cells that start at this one |
| 175 | One, which marks a reference |

Only the encoder writes channels 64-175, and the decoder ignores them. With them, copying a reference at either size
takes each patch one look at one token.
"""

from dataclasses import dataclass
from pathlib import Path

import torch
from colours import BACKGROUNDS, TINTS
from scenes import Placement
from subjects import SIZE
from torch import Tensor

DENOISED_CHANNELS = 32
ARTWORK_CHANNELS = 55
CHANNELS = 64
BRIGHTNESS = 55
TINT = slice(56, 60)
BACKGROUND = slice(60, 64)
# Among the channels that only a reference fills, counted from the first of them.
REFERENCE_CHANNELS = 112
HALF_ARTWORK = slice(56, 111)
# The checkpoint holds channels 32-63, and those that only a reference fills, this many times larger than training
# does. That drowns the noise which sampling starts them with.
ADDED_SCALE = 32
REFERENCE_SCALE = 256
# The side of the square of pixels that one latent position stands for.
CELL = 16
GRID = SIZE // CELL
# Paint is written this large so that the transformer's errors do not show as blotches.
PAINT_STRENGTH = 2.0


def paint(rgb: tuple[float, float, float]) -> Tensor:
    """Encode a colour as [4, 1, 1]: red, green, blue, and a flag that tells mid grey from no paint."""
    return PAINT_STRENGTH * (2 * torch.tensor([*rgb, 1.0]) - 1)[:, None, None]


def cells(place: Placement) -> tuple[slice, slice]:
    """Return the latent rows and columns that a sprite covers."""
    rows = slice(place.top // CELL, (place.top + place.size) // CELL)
    columns = slice(place.left // CELL, (place.left + place.size) // CELL)
    return rows, columns


def brightness_latent(usual: float) -> float:
    return 3 * PAINT_STRENGTH * (usual - 0.6)


def assembled(
    placements: list[Placement], artworks: list[Tensor], usual: list[float], empty: Tensor, background: str | None
) -> Tensor:
    """Put a picture's latents together: [64, 8, 8].

    `artworks` and `usual` have each placement's latents and brightness. `empty` is a cell with nothing in it.
    """
    latents = torch.zeros(CHANNELS, GRID, GRID)
    latents[:ARTWORK_CHANNELS] = empty[:, None, None]
    for place, artwork, brightness in zip(placements, artworks, usual, strict=True):
        rows, columns = cells(place)
        latents[:ARTWORK_CHANNELS, rows, columns] = artwork
        if place.figure.colour is not None or place.figure.reference is not None:
            latents[BRIGHTNESS, rows, columns] = brightness_latent(brightness)
        if place.figure.colour is not None:
            latents[TINT, rows, columns] = paint(TINTS[place.figure.colour])
    if background is not None:
        latents[BACKGROUND] = paint(BACKGROUNDS[background])
    return latents


@dataclass(frozen=True)
class Knowledge:
    """What the starting weights know of each subject. Training keeps it, and need not memorise them afresh."""

    codes: Tensor  # [subjects + 2, 3, 160]: the text features that name each subject, and then the two references
    full: Tensor  # [subjects, 55, 8, 8]: the artwork that is drawn at full size
    half: Tensor  # [subjects, 55, 4, 4]
    empty: Tensor  # [55]: the artwork of a transparent cell


def knowledge(run: Path) -> Knowledge:
    return Knowledge(**torch.load(run / "start" / "knowledge.pt", weights_only=True))
