"""The transformer's one sequence: the padded prompt, the picture, and then each reference."""

from collections.abc import Sequence
from itertools import product

import numpy as np

from jiuzhang_cli.attention.layout import Layout
from jiuzhang_cli.attention.rule import Segment, filled
from jiuzhang_cli.families.klein.text_encoder import TOKENS
from jiuzhang_cli.models.picture_layers import Grid

# The picture is at 0 on the first position axis, and the references follow at this spacing.
REFERENCE_SPACING = 10


def positions(target: Grid, references: Sequence[Grid]) -> np.ndarray:
    """Return each token's place on RoPE's axes, shaped [1, tokens, axes]."""
    places = [(0, 0, 0, index) for index in range(TOKENS)]
    for number, (height, width) in enumerate([target, *references]):
        places += product([REFERENCE_SPACING * number], range(height), range(width), [0])
    return np.array([places], np.int64)


def layout(prompt_tokens: int, target: Grid, references: Sequence[Grid]) -> Layout:
    """Describe the sequence for `jz mask`. The prompt's padding is not masked, so it is text under another name."""
    target_id = len(references)
    segments = [Segment(0, prompt_tokens)]
    start = TOKENS
    for image_id, (height, width) in [(target_id, target), *enumerate(references)]:
        segments.append(Segment(start, start + height * width, image_id))
        start += height * width
    names = {prompt_tokens: "filler"} if prompt_tokens < TOKENS else {}
    return Layout.joint(filled(segments, start), target_id, names)
