"""Reference pictures, sized as diffusers sizes them."""

import re
from math import sqrt

from PIL import Image

from jiuzhang_cli.checkpoints.sources.source import Source, public_name
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.multimodal.pixels import check_elongation, on_white
from jiuzhang_cli.units import Size

SHORTEST_SIDE = 64
KV_NAME = re.compile(r"klein.*(?:9b|[-_. ])kv(?![a-z])", re.IGNORECASE)
MOST_ELONGATION = 8


def fitted(picture: Image.Image, side: int, grid: int) -> Image.Image:
    """Put a picture on white, shrink it to at most `side` squared pixels, and crop it to multiples of `grid`."""
    width, height = picture.size
    if min(width, height) < SHORTEST_SIDE:
        raise UsageError(f"A {width}x{height} `image` is too small. Its sides must be at least {SHORTEST_SIDE}.")
    check_elongation(picture, MOST_ELONGATION)
    width, height = shrunk_size(picture.size, side)
    picture = on_white(picture).resize((width, height), Image.Resampling.LANCZOS)
    if min(width, height) < grid:
        raise UsageError(f"At `image_size={side}`, a reference would be only {width}x{height}. Raise `image_size`.")
    left = width % grid // 2
    top = height % grid // 2
    return picture.crop((left, top, left + width // grid * grid, top + height // grid * grid))


def shrunk_size(size: Size, side: int) -> Size:
    """Return the same shape with at most `side` squared pixels."""
    width, height = size
    scale = min(sqrt(side * side / (width * height)), 1)
    return int(width * scale), int(height * scale)


def is_kv_variant(source: Source) -> bool:
    """Tell by its name whether this is the model whose references see only themselves. Its tensors are the 9B's."""
    names = [public_name(source.name)]
    if source.folder.parent.name == "snapshots":  # in the hub's cache, where a folder is named by its commit
        names.append(source.folder.parent.parent.name)
    return any(KV_NAME.search(name) for name in names)
