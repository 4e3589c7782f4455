"""The transformer: diffusers' modules, with a forward pass that is compiled and has a fixed shape, for training speed.

Of the picture that it draws, it reads only the first 32 latent channels. Carrying noise through the next 32 would fill
a sixth of its width, so it only writes those. It also reads the channels that only a reference fills.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from diffusers import QwenImage21Transformer2DModel
from features import WIDTH
from latents import ARTWORK_CHANNELS, CHANNELS, DENOISED_CHANNELS, GRID, REFERENCE_CHANNELS
from scenes import Scene
from sequences import PATCHES, Sequences, sequences
from torch import Tensor, nn

HEAD = 32
ROPE_AXES = (4, 14, 14)
# A scene has one picture, so all the work is done at high noise. Sampling runs from 1 to here, then jumps to 0.
LAST_SIGMA = 0.6
# After this many blocks, a patch knows which figure it shows.
PLACING_BLOCKS = 3
# A reference's tokens start as strong as others end, so that they reach the last block, which copies them, intact.
REFERENCE_GAIN = 4


def new_transformer(channels: int = CHANNELS) -> QwenImage21Transformer2DModel:
    torch.manual_seed(0)
    return QwenImage21Transformer2DModel(
        in_channels=channels, out_channels=channels, num_layers=9, num_attention_heads=6, attention_head_dim=HEAD,
        context_in_dim=WIDTH, mlp_ratio=4, axes_dims_rope=ROPE_AXES,
    )  # fmt: skip


def pairs_apart(weight: Tensor) -> Tensor:
    """Reorder each head's rows. Rotating halves vectorises far better than rotating neighbours."""
    return weight.unflatten(0, (-1, HEAD // 2, 2)).transpose(1, 2).flatten(0, 2)


def rotated(x: Tensor, projection: nn.Linear, norm: nn.Module, cos: Tensor, sin: Tensor) -> Tensor:
    """Make queries or keys: [rows, heads, tokens, 32]."""
    heads = F.linear(x, pairs_apart(projection.weight)).unflatten(2, (-1, HEAD))
    first, second = (F.rms_norm(heads, (HEAD,), eps=1e-6) * pairs_apart(norm.weight)).chunk(2, -1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1).transpose(1, 2)


def by_token(modulation: Tensor, length: int) -> list[Tensor]:
    """Give the prefix the modulation of noise level 0, which is the last row's."""
    is_prefix = torch.arange(length)[:, None] < length - PATCHES
    return [torch.where(is_prefix, part[-1:], part[:-1]) for part in modulation[:, None].unbind(2)]


def scores(attention: nn.Module, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor) -> Tensor:
    queries = rotated(x, attention.to_q, attention.norm_q, cos, sin)
    return queries @ rotated(x, attention.to_k, attention.norm_k, cos, sin).mT * HEAD**-0.5 + mask


@torch.compile(dynamic=False)
def block_forward(block: nn.Module, x: Tensor, modulation: Tensor, cos: Tensor, sin: Tensor, mask: Tensor) -> Tensor:
    scale1, gate1, scale2, gate2 = by_token(modulation, x.shape[1])
    normed = (block.img_norm1(x) * scale1).bfloat16()
    values = block.attn.to_v(normed).unflatten(2, (-1, HEAD)).transpose(1, 2)
    mixed = torch.softmax(scores(block.attn, normed, cos, sin, mask), -1) @ values
    x = x + gate1 * block.attn.to_out[0](mixed.transpose(1, 2).flatten(2))
    return x + gate2 * block.img_mlp(block.img_norm2(x) * scale2)


class Output(NamedTuple):
    velocity: Tensor  # [rows, 64 patches, 64]
    placed: Tensor  # [rows, 64 patches, 192]: the patches as they leave the placing blocks
    aims: Tensor | None  # [rows, heads, 64 patches, tokens]: with references, the last block's attention scores


class Student(nn.Module):
    """The transformer without the channels that only references fill, and a layer that reads those."""

    def __init__(self) -> None:
        super().__init__()
        self.transformer = new_transformer()
        self.reference_in = nn.Linear(REFERENCE_CHANNELS, self.transformer.inner_dim, bias=False)

    def forward(self, batch: Sequences, latents: Tensor, sigma: Tensor) -> Output:
        """Give the velocity of 64 channels from the first 32."""
        model = self.transformer
        image_in = model.img_in.weight[:, :DENOISED_CHANNELS]
        references = F.linear(batch.references[..., :DENOISED_CHANNELS], image_in)
        references = references + REFERENCE_GAIN * self.reference_in(batch.references)
        x = torch.cat([model.txt_in(batch.text), references, F.linear(latents, image_in)], 1).float()
        time = model.time_text_embed(F.pad(sigma, (0, 1)), x)
        scale1, gate1, scale2, gate2 = model.modulation(time).float().chunk(4, -1)
        modulation = torch.stack([1 + scale1, gate1.tanh(), 1 + scale2, gate2.tanh()], 1)
        rates = [10000 ** -(torch.arange(0, width, 2) / width) for width in ROPE_AXES]
        angles = torch.cat([batch.positions[..., axis, None] * rate for axis, rate in enumerate(rates)], -1)[:, :, None]
        geometry = (angles.cos(), angles.sin(), batch.mask())
        *drawing, copying = model.transformer_blocks
        for block in drawing[:PLACING_BLOCKS]:
            x = block_forward(block, x, modulation, *geometry)
        placed = x[:, -PATCHES:]
        for block in drawing[PLACING_BLOCKS:]:
            x = block_forward(block, x, modulation, *geometry)
        aims = None
        if references.numel():
            normed = copying.img_norm1(x) * by_token(modulation, x.shape[1])[0]
            aims = scores(copying.attn, normed, *geometry)[:, :, -PATCHES:]
        x = block_forward(copying, x, modulation, *geometry)
        return Output(model.proj_out(model.norm_out(x[:, -PATCHES:], time[:-1])), placed, aims)


@torch.no_grad()
@torch.autocast("cpu", torch.bfloat16)
@torch.compiler.set_stance("force_eager")
def drawn(student: Student, scenes: Sequence[Scene], codes: Tensor) -> Tensor:
    """Draw scenes without references in two steps, which come as close as eight: [scenes, 55, 8, 8] of artwork."""
    pictures = []
    for first in range(0, len(scenes), 32):
        group = scenes[first : first + 32]
        batch = sequences(group, codes, [[]] * len(group))
        latents = F.pad(torch.randn(len(group), PATCHES, DENOISED_CHANNELS), (0, CHANNELS - DENOISED_CHANNELS))
        for sigma, following in pairwise([1.0, LAST_SIGMA, 0.0]):
            output = student(batch, latents[..., :DENOISED_CHANNELS], torch.full((len(group),), sigma))
            latents -= (sigma - following) * output.velocity.float()
        pictures.append(latents)
    return torch.cat(pictures).mT.unflatten(2, (GRID, GRID))[:, :ARTWORK_CHANNELS]
