"""The picture that a scene should give. It is the target in training, and the ideal in evaluation."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from colours import BACKGROUNDS, reference_brightness, tinted, usual_brightness
from scenes import Figure, Placement
from subjects import SIZE, sprites
from torch import Tensor


def halved(sprite: Tensor) -> Tensor:
    alpha = F.avg_pool2d(sprite[3:], 2)
    return torch.cat([F.avg_pool2d(sprite[:3] * sprite[3:], 2) / alpha.clamp(min=1e-6), alpha])


def figure_brightness(figure: Figure, references: Sequence[Tensor]) -> float:
    """Find the brightness that takes a tint's own colour."""
    if figure.reference is None:
        return usual_brightness()[figure.subject].item()
    return reference_brightness(references[figure.reference])


def figure_sprite(figure: Figure, size: int, references: Sequence[Tensor] = ()) -> Tensor:
    """Draw one figure: [4, size, size] in [0, 1]."""
    if figure.reference is None:
        sprite = sprites(size)[figure.subject]
    else:
        sprite = references[figure.reference] if size == SIZE else halved(references[figure.reference])
    if figure.colour is None:
        return sprite
    return tinted(sprite, figure_brightness(figure, references), figure.colour)


def on_background(canvas: Tensor, background: str | None) -> Tensor:
    """Finish a canvas, [4, height, width] in [0, 1], as a picture in [-1, 1]."""
    alpha = canvas[3:]
    if background is None:
        return 2 * torch.cat([torch.where(alpha > 0, canvas[:3], 1), alpha]) - 1
    behind = torch.tensor(BACKGROUNDS[background])[:, None, None]
    return 2 * torch.cat([torch.lerp(behind, canvas[:3], alpha), torch.ones_like(alpha)]) - 1


def picture(placements: list[Placement], background: str | None, references: Sequence[Tensor] = ()) -> Tensor:
    """Draw a picture: [4, 128, 128] in [-1, 1], white under transparent pixels."""
    canvas = torch.ones(4, SIZE, SIZE)
    canvas[3] = 0
    for place in placements:
        rows = slice(place.top, place.top + place.size)
        columns = slice(place.left, place.left + place.size)
        canvas[:, rows, columns] = figure_sprite(place.figure, place.size, references)
    return on_background(canvas, background)


def on_grey(images: Tensor) -> Tensor:
    """Return the colour as it shows over mid grey, and alpha, so that distances ignore what cannot be seen."""
    colour = images[:, :3]
    alpha = images[:, 3:]
    return torch.cat([colour * (alpha + 1) / 2, alpha], dim=1)


def decibels(made: Tensor, wanted: Tensor) -> Tensor:
    """Measure the peak signal-to-noise ratio of a batch of pictures, in their colours over grey and their alpha."""
    return -10 * ((on_grey(made) - on_grey(wanted)) / 2).square().mean().log10()
