"""What the text encoder tells the transformer. Fixing this lets each be trained without running the other.

The user turn's first two tokens are anchors, from which a patch tells where in the picture it is. The prompt's words
are blanks, and so are the tokens around a reference, but for the two that open the second: those mark it as the second.
A reference has a code as a subject does. The eight tokens after the prompt describe the scene:

| Tokens | Meaning |
|---|---|
| 0 | The layout and the background |
| 1 | Each figure's colour |
| 2-4 | The second subject's code, or blanks |
| 5-7 | The first subject's code |
"""

import torch
import torch.nn.functional as F
from colours import COLOURS
from scenes import LAYOUTS, Scene
from torch import Tensor

SYSTEM_TURN = "<|im_start|>system\nComprehend and analyze the provided prompt.<|im_end|>\n"
USER_TURN = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"

WIDTH = 160
CONTEXT = 112
CODE_TOKENS = 3
SCENE_TOKENS = 2 + 2 * CODE_TOKENS
SECOND_CODE = slice(2, 5)
FIRST_CODE = slice(5, 8)

AXES = torch.eye(WIDTH)
ANCHORS = AXES[154:156]
BLANK = AXES[156]
SECOND_MARK = AXES[157]
# Every choice in a scene has an axis to itself.
COLOUR_CHOICES = [None, *COLOURS]
LAYOUT_AXES = AXES[[*range(7), 43]]
BACKGROUND_AXES = AXES[7:19]
COLOUR_AXES = (AXES[19:31], AXES[31:43])
# The token and the axes of each choice.
CHOICES = [(0, LAYOUT_AXES), (0, BACKGROUND_AXES), (1, COLOUR_AXES[0]), (1, COLOUR_AXES[1])]


def scene_features(scene: Scene, codes: Tensor) -> Tensor:
    """Describe a scene in [8, 160] unit vectors. `codes` is as in `Knowledge`."""
    features = BLANK.repeat(SCENE_TOKENS, 1)
    features[:2] *= 0.5
    features[0] += LAYOUT_AXES[list(LAYOUTS).index(scene.layout)]
    features[0] += BACKGROUND_AXES[COLOUR_CHOICES.index(scene.background)]
    colours = [figure.colour for figure in scene.figures] + [None]
    for axes, colour in zip(COLOUR_AXES, colours, strict=False):
        features[1] += axes[COLOUR_CHOICES.index(colour)]
    features[FIRST_CODE] = codes[scene.figures[0].subject]
    if len(scene.figures) == 2:
        # Leaning toward the blank marks a code as the second.
        features[SECOND_CODE] = codes[scene.figures[1].subject] + 0.5 * BLANK
    return F.normalize(features, dim=-1)
