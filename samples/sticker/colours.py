"""The eleven colours, and how a sprite is tinted with one."""

from functools import cache

import torch
from subjects import SIZE, sprites
from torch import Tensor

# Black is a dark grey and white a light one, so that outlines and highlights still show on them.
TINTS = {
    "red": (0.90, 0.16, 0.16),
    "orange": (1.00, 0.55, 0.08),
    "yellow": (1.00, 0.86, 0.14),
    "green": (0.26, 0.70, 0.28),
    "blue": (0.20, 0.48, 0.95),
    "purple": (0.60, 0.28, 0.84),
    "pink": (1.00, 0.56, 0.76),
    "brown": (0.55, 0.35, 0.19),
    "black": (0.20, 0.20, 0.22),
    "white": (0.92, 0.92, 0.93),
    "grey": (0.57, 0.58, 0.60),
}
# Each is lighter or darker than the tint of its name, so that a blue bird shows on a blue background.
BACKGROUNDS = {
    "red": (0.70, 0.07, 0.11),
    "orange": (1.00, 0.69, 0.32),
    "yellow": (1.00, 0.95, 0.50),
    "green": (0.53, 0.85, 0.50),
    "blue": (0.46, 0.71, 1.00),
    "purple": (0.42, 0.17, 0.64),
    "pink": (1.00, 0.77, 0.87),
    "brown": (0.39, 0.24, 0.13),
    "black": (0.03, 0.03, 0.03),
    "white": (1.00, 1.00, 1.00),
    "grey": (0.74, 0.75, 0.77),
}
COLOURS = list(TINTS)
# How far a tint's highlights go toward white.
HIGHLIGHT = 0.75
# Stretching a narrower range of brightness than this would turn faint shading into hard edges.
NARROWEST_RANGE = 0.5


def brightness(sprite: Tensor) -> Tensor:
    return 0.3 * sprite[0] + 0.59 * sprite[1] + 0.11 * sprite[2]


@cache
def usual_brightness() -> Tensor:
    """Return the median brightness of each subject's opaque pixels."""
    return torch.stack([brightness(sprite)[sprite[3] > sprite[3].max() / 2].median() for sprite in sprites(SIZE)])


def reference_brightness(sprite: Tensor) -> float:
    """Average the brightness of what shows. White hardly counts, so that a doodle's ink takes a tint, not its paper."""
    shades = brightness(sprite)
    weights = sprite[3] * (10 * (0.95 - shades)).clamp(0.002, 1) + 1e-6
    return float((shades * weights).sum() / weights.sum())


def tinted(sprite: Tensor, usual: float, colour: str) -> Tensor:
    """Paint pixels of the `usual` brightness in the colour, darker ones toward black and lighter ones toward white."""
    shade = brightness(sprite) - usual
    darkness = (-shade / max(usual, NARROWEST_RANGE)).clamp(min=0)
    lightness = (shade / max(1 - usual, NARROWEST_RANGE)).clamp(min=0)
    tint = torch.tensor(TINTS[colour])[:, None, None]
    painted = tint * (1 - darkness) + (1 - tint) * lightness * HIGHLIGHT
    return torch.cat([painted, sprite[3:]])
