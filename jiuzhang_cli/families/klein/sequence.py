"""The transformer's one sequence: the padded prompt, the picture, and then each reference, sized as in diffusers."""

import re
from collections.abc import Sequence
from itertools import product
from math import sqrt

import numpy as np
from PIL import Image

from jiuzhang_cli.attention.layout import Layout
from jiuzhang_cli.attention.rule import Segment, filled
from jiuzhang_cli.checkpoints.sources.source import Source, public_name
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.families.klein.text_encoder import TOKENS
from jiuzhang_cli.models.picture_layers import Grid
from jiuzhang_cli.multimodal.pixels import check_elongation, on_white
from jiuzhang_cli.units import Size

# The picture is at 0 on the first position axis, and the references follow at this spacing.
REFERENCE_SPACING = 10

SHORTEST_SIDE = 64
KV_NAME = re.compile(r"klein.*(?:9b|[-_. ])kv(?![a-z])", re.IGNORECASE)
MOST_ELONGATION = 8


def rotary_positions(target: Grid, references: Sequence[Grid]) -> np.ndarray:
    """Return each token's place on RoPE's axes, shaped [1, tokens, axes]."""
    places = [(0, 0, 0, index) for index in range(TOKENS)]
    for number, (height, width) in enumerate([target, *references]):
        places += product([REFERENCE_SPACING * number], range(height), range(width), [0])
    return np.array([places], np.int64)


def attention_layout(prompt_tokens: int, target: Grid, references: Sequence[Grid]) -> Layout:
    """Describe the sequence for `jz mask`. The prompt's padding is not masked, so it is text under another name."""
    target_id = len(references)
    segments = [Segment(0, prompt_tokens)]
    start = TOKENS
    for image_id, (height, width) in [(target_id, target), *enumerate(references)]:
        segments.append(Segment(start, start + height * width, image_id))
        start += height * width
    names = {prompt_tokens: "filler"} if prompt_tokens < TOKENS else {}
    return Layout.joint(filled(segments, start), target_id, names)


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
