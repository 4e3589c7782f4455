"""What the text encoder tells the transformer. Fixing this lets each be trained without running the other.

The user turn's first two tokens are anchors, from which a patch tells where in the picture it is. The prompt's words
are blanks. The template's last three tokens carry the subject's code.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

WIDTH = 160
CONTEXT = 96
CODE_TOKENS = 3
KINDS = torch.eye(WIDTH)[-(3 + CODE_TOKENS) :]
ANCHORS, BLANK, CODE_MARKS = KINDS[:2], KINDS[2], KINDS[3:]
CODE_WIDTH = WIDTH - len(KINDS)


def principal_codes(latents: Tensor) -> Tensor:
    """[subjects, 3, 154]: half-whitened principal components, which hand the transformer much of each picture."""
    flat = latents.flatten(1)
    left, strengths, _ = torch.linalg.svd(flat - flat.mean(0), full_matrices=False)
    codes = (left * strengths.sqrt())[:, : CODE_TOKENS * CODE_WIDTH].unflatten(1, (CODE_TOKENS, CODE_WIDTH))
    return codes / codes.square().sum(2, keepdim=True).mean(0).sqrt()


def code_features(codes: Tensor) -> Tensor:
    """Unit vectors, as the transformer normalises its features anyway."""
    return F.normalize(F.pad(codes, (0, len(KINDS))) + 0.5 * CODE_MARKS, dim=-1)
