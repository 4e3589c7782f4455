"""A reference picture is resized twice: to its bucket for the VAE, and to whole patches for the vision tower."""

from math import ceil

import numpy as np
from PIL import Image

from jiuzhang_cli.families.hunyuan_image.vision import PATCH, PATCH_VALUES
from jiuzhang_cli.models.picture_layers import Grid
from jiuzhang_cli.units import Size

# SigLIP2's processor searches between these scales, and stops at this precision.
SMALLEST_SCALE = 1e-6
LARGEST_SCALE = 100.0
PRECISION = 1e-5


def covering(picture: Image.Image, size: Size) -> Image.Image:
    """Scale a picture until it just covers the size, and crop it to that about the centre."""
    width, height = size
    if picture.height / picture.width < height / width:
        scaled = (round(height / picture.height * picture.width), height)
    else:
        scaled = (width, round(width / picture.width * picture.height))
    left = round((scaled[0] - width) / 2)
    top = round((scaled[1] - height) / 2)
    return picture.resize(scaled, Image.Resampling.LANCZOS).crop((left, top, left + width, top + height))


def patch_grid(size: Size, most_patches: int) -> Grid:
    """Find the grid at the largest scale whose sides, rounded up to whole patches, need at most `most_patches`."""
    width, height = size

    def grid_at(scale: float) -> Grid:
        return ceil(height * scale / PATCH), ceil(width * scale / PATCH)

    fitting = SMALLEST_SCALE
    too_large = LARGEST_SCALE
    while too_large - fitting >= PRECISION:
        middle = (fitting + too_large) / 2
        down, across = grid_at(middle)
        if down * across <= most_patches:
            fitting = middle
        else:
            too_large = middle
    return grid_at(fitting)


def patches(picture: Image.Image, grid: Grid, tokens: int) -> np.ndarray:
    """Make the tower's input, from -1 to 1 and padded with zeros. Torch resizes it, as Pillow rounds differently."""
    import torch
    import torch.nn.functional as F

    down, across = grid
    planes = torch.from_numpy(np.array(picture)).permute(2, 0, 1)[None]
    resized = F.interpolate(planes, (down * PATCH, across * PATCH), mode="bilinear", antialias=True)
    squares = resized[0].numpy().reshape(3, down, PATCH, across, PATCH).transpose(1, 3, 2, 4, 0)
    padded = np.zeros((1, tokens, PATCH_VALUES), np.float32)
    padded[0, : down * across] = squares.reshape(-1, PATCH_VALUES) / 127.5 - 1
    return padded
