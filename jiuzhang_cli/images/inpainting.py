"""Which pixels of a picture are redrawn, and keeping all the others exactly."""

from typing import NamedTuple

import numpy as np
from PIL import Image, ImageChops

from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.images.request import ImageRequest
from jiuzhang_cli.units import Size

# A mask is scaled to its picture, if their shapes differ by no more than this share.
SHAPE_TOLERANCE = 0.02
DARKEST_WHITE = 128
LEAST_OPAQUE = 128
# Two values of a channel count as the same if they are this near, which allows for JPEG and for scaling.
NOISE = 32
# The share of a mask's pixels that tells what kind of mask it is. The rest may be soft edges and stray marks.
MOST = 0.9
PAINT_IT = "Paint what is to be redrawn white, on black."


class Mask(NamedTuple):
    whiteness: Image.Image  # in grey, and white where the picture is redrawn
    original: Image.Image  # what it is a mask for

    @classmethod
    def of(cls, request: ImageRequest) -> "Mask | None":
        """Read the mask of a request whose pictures have been decoded."""
        mask = request.mask_picture
        init = request.init_picture
        if mask is None or init is None:
            return None
        if not have_one_shape(mask.size, init.size):
            raise UsageError(
                f"The `mask` is {mask.width}x{mask.height}, and the `init` picture {init.width}x{init.height}. "
                "Give them the same shape."
            )
        return cls(_whiteness(mask, init), init)

    def redrawn(self, size: Size) -> np.ndarray:
        """Tell whether each pixel is redrawn at this size, shaped [height, width]. Shrinking loses no thin stroke."""
        width, height = size
        if width >= self.whiteness.width and height >= self.whiteness.height:
            return np.asarray(self.whiteness.resize(size, Image.Resampling.LANCZOS)) >= DARKEST_WHITE
        is_white = Image.fromarray(np.asarray(self.whiteness) >= DARKEST_WHITE)
        return np.asarray(is_white.convert("F").resize(size, Image.Resampling.BOX)) > 0

    def applied(self, drawn: Image.Image, size: Size) -> Image.Image:
        """Paste the redrawn pixels over the original, at this size. The original's transparency stays."""
        is_opaque = np.asarray(self.original.getchannel("A")).min() == 255
        mode = drawn.mode if is_opaque else "RGBA"
        result = self.original.convert(mode).resize(size, Image.Resampling.LANCZOS)
        result.paste(drawn.resize(size, Image.Resampling.LANCZOS), mask=Image.fromarray(self.redrawn(size)))
        result.info = {}
        return result


def have_one_shape(size: Size, other: Size) -> bool:
    """Say whether a picture of one size can be scaled to the other with no stretching to speak of."""
    return abs(size[0] * other[1] / (size[1] * other[0]) - 1) <= SHAPE_TOLERANCE


def redrawn_cells(redrawn: np.ndarray, side: int) -> np.ndarray:
    """Mark each square of this side in which any pixel is redrawn."""
    height, width = redrawn.shape
    return np.asarray(redrawn.reshape(height // side, side, width // side, side).any(axis=(1, 3)))


def _whiteness(mask: Image.Image, init: Image.Image) -> Image.Image:
    """Bring both kinds of mask to white on black, and refuse one that could be either.

    Some programs paint white where the picture is to change. Others erase that part of the picture, or of a sheet.
    """
    on_black = Image.new("RGB", mask.size)
    on_black.paste(mask, mask=mask.getchannel("A"))
    grey = on_black.convert("L")
    is_clear = np.asarray(mask.getchannel("A")) < LEAST_OPAQUE
    if is_clear.all():
        raise UsageError(f"The `mask` is wholly transparent. {PAINT_IT}")
    is_shown = ~is_clear
    is_grey = _is_like(mask, mask.convert("L"))
    if not is_clear.any():
        if not _most(is_grey) and _most(_is_like(mask, init)):
            raise UsageError(f"The `mask` is a copy of the `init` picture, with no hole in it. {PAINT_IT}")
        return grey

    lightness = np.asarray(mask.convert("L"))[is_shown]
    is_white = is_grey[is_shown] & (lightness >= DARKEST_WHITE)
    is_like_init = _is_like(mask, init)[is_shown]
    is_painted = is_white.any() and _most(is_white | (lightness <= NOISE))
    # White strokes over a white wall look like the picture too. A drawing on white paper is told from them by its ink.
    is_blank = _most(lightness >= 255 - NOISE) and not _most(is_like_init[~is_white])
    shows_init = _most(is_like_init) and not is_blank
    is_sheet = not (is_clear[[0, -1]].any() or is_clear[:, [0, -1]].any())  # all that is clear lies inside it
    if shows_init or (is_sheet and not is_painted):
        return Image.fromarray(is_clear).convert("L")
    if is_painted and not is_sheet:
        return grey
    raise UsageError(f"The `mask` is partly transparent, and could mean that part or the rest. {PAINT_IT}")


def _most(pixels: np.ndarray) -> bool:
    return bool(pixels.size and pixels.mean() >= MOST)


def _is_like(mask: Image.Image, other: Image.Image) -> np.ndarray:
    """Tell whether each of the mask's pixels has the other picture's colour there."""
    difference = ImageChops.difference(mask.convert("RGB"), other.convert("RGB").resize(mask.size))
    return np.asarray(np.maximum.reduce([np.asarray(channel) for channel in difference.split()]) <= NOISE)
