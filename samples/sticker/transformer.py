"""The transformer: diffusers' modules, with a forward pass that is compiled and has a fixed shape, for training speed.

It reads only the base model's 32 latent channels. Carrying noise through the 32 added ones would fill a sixth of its
width, so it only writes those, and the checkpoint holds them `ADDED_SCALE` times larger, which drowns their noise.
"""

from pathlib import Path

import torch
import torch.nn.functional as F
from base import base_weights, load_widened
from diffusers import QwenImage21Transformer2DModel
from features import ANCHORS, BLANK, CODE_TOKENS, SCENE_TOKENS, WIDTH
from latents import BASE_CHANNELS, CHANNELS, GRID
from torch import Tensor, nn

HEAD = 32
ROPE_AXES = (4, 14, 14)
PATCHES = GRID**2
ADDED_SCALE = 32
# A scene has one picture, so all the work is done at high noise. Sampling runs from 1 to here, then jumps to 0.
LAST_SIGMA = 0.6
# Two blank tokens, weighted in the softmax, stand in for a prompt's whole run of them.
BLANKS = 2
PREFIX = len(ANCHORS) + BLANKS + SCENE_TOKENS
# The base model's patches know where they are after two blocks. A new block there learns which sprite they are in.
NEW_BLOCK = 2


def new_transformer() -> QwenImage21Transformer2DModel:
    torch.manual_seed(0)
    return QwenImage21Transformer2DModel(
        in_channels=CHANNELS, out_channels=CHANNELS, num_layers=8, num_attention_heads=6, attention_head_dim=HEAD,
        context_in_dim=WIDTH, mlp_ratio=4, axes_dims_rope=ROPE_AXES,
    )  # fmt: skip


@torch.no_grad()
def start_from_base(model: nn.Module, run: Path) -> None:
    """The new block and channels start at zero, so the model starts out drawing what the base model does."""
    new_block = model.transformer_blocks.pop(NEW_BLOCK)
    load_widened(model, base_weights(run, "transformer"))
    model.transformer_blocks.insert(NEW_BLOCK, new_block)
    new_block.attn.to_out[0].weight.zero_()
    new_block.img_mlp.out.weight.zero_()


def rotation_angles(blanks: Tensor) -> Tensor:
    """The rotary angles, for rows whose prompts have these counts of blank tokens."""
    rows = len(blanks)
    count = blanks[:, None].float()
    spread = ((torch.arange(BLANKS) + torch.rand(rows, BLANKS)) * count / BLANKS).floor()
    text = torch.cat([torch.arange(2.0).expand(rows, 2), 2 + spread, 2 + count + torch.arange(SCENE_TOKENS)], 1)
    side = torch.arange(GRID) - GRID / 2
    grid = torch.cartesian_prod(side, side).expand(rows, PATCHES, 2)
    image = torch.cat([(2 + count + SCENE_TOKENS)[..., None].expand(rows, PATCHES, 1), grid], 2)
    positions = torch.cat([text[..., None].expand(-1, -1, 3), image], 1)
    angles = [positions[..., axis, None] * 10000 ** -(torch.arange(0, n, 2) / n) for axis, n in enumerate(ROPE_AXES)]
    return torch.cat(angles, -1)[:, :, None]


def attention_mask(blanks: Tensor) -> Tensor:
    """Added to the scores: text is causal, and each stand-in blank counts for its share of the prompt's."""
    mask = torch.zeros(len(blanks), 1, PREFIX + PATCHES, PREFIX + PATCHES)
    mask[:, :, :PREFIX] = torch.full((PREFIX, PREFIX + PATCHES), -1e4).triu(1)
    mask[..., 2 : 2 + BLANKS] += (blanks / BLANKS).log()[:, None, None, None]
    return mask


@torch.compile(dynamic=False)
def block_forward(block: nn.Module, x: Tensor, modulation: Tensor, cos: Tensor, sin: Tensor, mask: Tensor) -> Tensor:
    is_prefix = torch.arange(x.shape[1])[:, None] < PREFIX
    scale1, gate1, scale2, gate2 = (torch.where(is_prefix, m[-1:], m[:-1]) for m in modulation[:, None].unbind(2))

    def rotated(y: Tensor, weight: Tensor) -> Tensor:
        first, second = (F.rms_norm(y, (HEAD,), eps=1e-6) * weight).chunk(2, -1)
        return torch.cat([first * cos - second * sin, first * sin + second * cos], -1).transpose(1, 2)

    def pairs_apart(weight: Tensor) -> Tensor:
        """Rotating halves vectorises far better than rotating neighbours, and q . k does not mind the order."""
        return weight.unflatten(0, (-1, HEAD // 2, 2)).transpose(1, 2).flatten(0, 2)

    attention = block.attn
    weights = torch.cat([pairs_apart(attention.to_q.weight), pairs_apart(attention.to_k.weight), attention.to_v.weight])
    q, k, v = F.linear(block.img_norm1(x) * scale1, weights).unflatten(2, (3, -1, HEAD)).unbind(2)
    q = rotated(q, pairs_apart(attention.norm_q.weight))
    k = rotated(k, pairs_apart(attention.norm_k.weight))
    mixed = torch.softmax(q @ k.mT * HEAD**-0.5 + mask, -1) @ v.transpose(1, 2)
    x = x + gate1 * attention.to_out[0](mixed.transpose(1, 2).flatten(2))
    return x + gate2 * block.img_mlp(block.img_norm2(x) * scale2)


def roughened(scenes: Tensor) -> Tensor:
    """The whole prefix, with as much noise as the text encoder leaves in each kind of feature."""
    opening = torch.cat([ANCHORS, BLANK.expand(BLANKS, -1)])
    features = torch.cat([opening.expand(len(scenes), -1, -1), scenes], 1)
    roughness = torch.tensor([0.02] * len(ANCHORS) + [0.06] * BLANKS + [0.15] * 2 + [0.2] * 2 * CODE_TOKENS)
    strengths = roughness[:, None] * torch.rand(len(scenes), 1, 1)
    return features + strengths * WIDTH**-0.5 * torch.randn_like(features)


def forward(model: nn.Module, latents: Tensor, sigma: Tensor, scenes: Tensor, blanks: Tensor) -> tuple[Tensor, Tensor]:
    """The velocity of all 64 channels, and the patches as they leave the new block. `latents` has the first 32."""
    image = F.linear(latents, model.img_in.weight[:, :BASE_CHANNELS])
    x = torch.cat([model.txt_in(roughened(scenes)), image], 1).float()
    time = model.time_text_embed(F.pad(sigma, (0, 1)), x)
    scale1, gate1, scale2, gate2 = model.modulation(time).float().chunk(4, -1)
    modulation = torch.stack([1 + scale1, gate1.tanh(), 1 + scale2, gate2.tanh()], 1)
    angles = rotation_angles(blanks)
    cos = angles.cos()
    sin = angles.sin()
    mask = attention_mask(blanks)
    patches = []
    for block in model.transformer_blocks:
        x = block_forward(block, x, modulation, cos, sin, mask)
        patches.append(x[:, PREFIX:])
    return model.proj_out(model.norm_out(patches[-1], time[:-1])), patches[NEW_BLOCK]
