"""The loss in pixels, by which both picture stages train the decoder and whatever made its latents."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from autoencoder import decode
from latents import ARTWORK_CHANNELS, CHANNELS, GRID, assembled
from pictures import figure_brightness, on_grey, picture
from scenes import LAYOUTS, Figure, Placement, is_held_out, random_colour, training_figure
from subjects import HALF_SIZE, SIZE
from torch import Tensor, nn

# The transformer writes paint only roughly. Part of its error is the same all over a picture.
PAINT_NOISE = 0.05
PAINT_OFFSET = 0.04
# It copies a reference's artwork to within about 0.07.
COPY_NOISE = 0.07

Piece = tuple[int, Tensor]  # a subject's or a reference's number, and its artwork


@dataclass(frozen=True)
class Sheet:
    """One picture for the decoder."""

    placements: list[Placement]
    artworks: list[Tensor]
    background: str | None


def full_sheet(rng: random.Random, piece: Piece, paint_chance: float) -> Sheet:
    figure = training_figure(rng, piece[0], paint_chance)
    return Sheet([Placement(figure, 0, 0, SIZE)], [piece[1]], random_colour(rng, 0.7 * paint_chance))


def half_sheet(rng: random.Random, pieces: Sequence[Piece]) -> Sheet:
    """Lay out up to four different sprites, which teaches more than a scene does for the same arithmetic."""
    placements: list[Placement] = []
    artworks = []
    layout = rng.choice(["four"] * 9 + ["three", "beside", "above"])
    for (top, left, _), (subject, artwork) in zip(LAYOUTS[layout], pieces, strict=False):
        if not is_held_out((Figure(subject), *(place.figure for place in placements))):
            placements.append(Placement(training_figure(rng, subject, 0.4), top, left, HALF_SIZE))
            artworks.append(artwork)
    return Sheet(placements, artworks, random_colour(rng, 0.3))


def roughened(artwork: Tensor, strength: float) -> Tensor:
    return artwork + strength * torch.randn_like(artwork)


def reference_sheets(rng: random.Random, full: Tensor, half: Tensor) -> list[Sheet]:
    """Lay out the references, from their artwork at each size. The half-size ones go last, four to a sheet."""
    sheets = [full_sheet(rng, (-1 - n, roughened(artwork, COPY_NOISE)), 0.4) for n, artwork in enumerate(full)]
    pieces = [(-1 - n, roughened(artwork, COPY_NOISE)) for n, artwork in enumerate(half)]
    return sheets + [half_sheet(rng, pieces[first : first + 4]) for first in range(0, len(pieces), 4)]


@torch.compile(dynamic=False)
def pixel_errors(vae: nn.Module, latents: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """Decode the latents, and return each picture's loss and signal-to-noise ratio."""
    made = decode(vae, latents).float()
    # The real decoder clamps, so overshooting a saturated value is no error; it also makes the background exact.
    saturated = (made.abs() > 1) & (made * wanted >= made.abs())
    error = torch.where(saturated, 0, made - wanted)
    visible = 0.05 + 0.95 * (wanted[:, 3:] + 1) / 2
    error = torch.cat([error[:, :3] * visible, error[:, 3:] * 0.9], dim=1)
    # Absolute error alone gives up on thin lines, and squared error alone leaves flat colour blotchy.
    losses = (0.6 * error.abs() + 6 * error.square()).mean((1, 2, 3))
    # The error's steps between neighbours are largest where lines have run together.
    losses += 0.3 * (error.diff(dim=2).abs().mean((1, 2, 3)) + error.diff(dim=3).abs().mean((1, 2, 3)))
    shown = (on_grey(made.detach().clamp(-1, 1)) - on_grey(wanted)) / 2
    return losses, -10 * (shown.square().mean((1, 2, 3)) + 1e-6).log10()


def decoded(vae: nn.Module, sheets: list[Sheet], empty: Tensor, references: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Decode the sheets, and give each one's loss and signal-to-noise ratio."""
    latents = []
    for sheet in sheets:
        usual = [figure_brightness(place.figure, references) for place in sheet.placements]
        latents.append(assembled(sheet.placements, sheet.artworks, usual, roughened(empty, 0.02), sheet.background))
    noise = PAINT_NOISE * torch.randn(len(sheets), CHANNELS, GRID, GRID)
    noise += PAINT_OFFSET * torch.randn(len(sheets), CHANNELS, 1, 1)
    noise[:, :ARTWORK_CHANNELS] = 0
    wanted = torch.stack([picture(sheet.placements, sheet.background, references) for sheet in sheets])
    return pixel_errors(vae, torch.stack(latents) + noise, wanted)
