"""Which pixels of a picture are redrawn, and keeping all the others exactly."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.images.request import ImageRequest
from jiuzhang_cli.units import Size

# A mask is scaled to its picture, if their shapes differ by no more than this share.
SHAPE_TOLERANCE = 0.02
DARKEST_WHITE = 128


class Mask(NamedTuple):
    """White is redrawn. Black is kept, and so is whatever is transparent."""

    picture: Image.Image
    original: Image.Image  # what it is a mask for

    @classmethod
    def of(cls, request: ImageRequest) -> "Mask | None":
        """From a request whose pictures have been read."""
        mask = request.mask_picture
        init = request.init_picture
        if mask is None or init is None:
            return None
        if abs(mask.width * init.height / (mask.height * init.width) - 1) > SHAPE_TOLERANCE:
            raise UsageError(
                f"The `mask` is {mask.width}x{mask.height}, and the `init` picture {init.width}x{init.height}. "
                "Give them the same shape."
            )
        return cls(mask, init)

    def redrawn(self, size: Size) -> np.ndarray:
        """Whether each pixel is, shaped [height, width]."""
        on_black = Image.new("RGB", self.picture.size)
        on_black.paste(self.picture, mask=self.picture.getchannel("A"))
        grey = on_black.resize(size, Image.Resampling.LANCZOS).convert("L")
        return np.asarray(grey) >= DARKEST_WHITE

    def applied(self, drawn: Image.Image, size: Size) -> Image.Image:
        """The original at this size, with the drawn pixels where the mask is white. Its transparency stays."""
        is_opaque = np.asarray(self.original.getchannel("A")).min() == 255
        mode = "RGB" if is_opaque else "RGBA"
        result = self.original.convert(mode).resize(size, Image.Resampling.LANCZOS)
        result.paste(drawn.resize(size, Image.Resampling.LANCZOS), mask=Image.fromarray(self.redrawn(size)))
        result.info = {}
        return result
