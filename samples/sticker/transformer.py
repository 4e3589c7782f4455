"""The transformer stage: flow matching from a subject's code to its latents."""

from pathlib import Path

import torch
import torch.nn.functional as F
from autoencoder import CHANNELS, training_latents
from diffusers import QwenImage21Transformer2DModel
from features import ANCHORS, BLANK, CODE_TOKENS, CODE_WIDTH, CONTEXT, WIDTH, code_features, principal_codes
from subjects import subjects
from torch import Tensor, nn
from trainer import epoch_batch, restored, train

HEAD = 32
ROPE_AXES = (4, 14, 14)
BATCH = 48
# A caption has one picture, so all the work is done at high noise. Sampling runs from 1 to here, then jumps to 0.
LAST_SIGMA = 0.6
STEPS = 8
# Two blank tokens, weighted in the softmax, stand in for a prompt's whole run of them.
BLANKS = 2
PREFIX = len(ANCHORS) + BLANKS + CODE_TOKENS
# Codes are stored this much larger than they are used, which slows their learning as much.
CODE_SCALE = 3


class Student(nn.Module):
    """The transformer, with two tables that only training uses."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.transformer = QwenImage21Transformer2DModel(
            in_channels=CHANNELS, out_channels=CHANNELS, num_layers=7, num_attention_heads=6, attention_head_dim=HEAD,
            context_in_dim=WIDTH, mlp_ratio=4, axes_dims_rope=ROPE_AXES,
        )  # fmt: skip
        self.code_table = nn.Parameter(torch.zeros(len(subjects()), CODE_TOKENS, CODE_WIDTH))
        self.place_table = nn.Parameter(0.7 * torch.randn(64, self.transformer.inner_dim))
        give_head_start(self.transformer)

    def features(self) -> Tensor:
        return code_features(self.code_table / CODE_SCALE)


@torch.no_grad()
def give_head_start(model: nn.Module) -> None:
    """Start with the gates open and the noise passing straight through."""
    model.proj_out.weight.copy_(nn.init.orthogonal_(model.img_in.weight).T)
    model.norm_out.linear.weight.zero_()
    model.txt_in.out_layer.weight.mul_(5)
    for block in model.transformer_blocks:
        block.attn.norm_q.weight.fill_(1.5)
    # The modulation has no bias, so a constant has to be fitted from the time embedding.
    sigmas = F.pad(torch.linspace(LAST_SIGMA, 1, 64), (0, 16))
    times = F.silu(model.time_text_embed(sigmas, sigmas))
    constant = torch.linalg.solve(times.T @ times + 0.01 * torch.eye(model.inner_dim), times.sum(0))
    model.modulation[1].weight.zero_().unflatten(0, (4, -1))[1::2] = 0.6 * constant


def layout(blanks: Tensor) -> tuple[Tensor, Tensor]:
    """Rotary angles and the additive attention mask, for rows whose prompts have these counts of blank tokens."""
    rows, count = len(blanks), blanks[:, None].float()
    spread = ((torch.arange(BLANKS) + torch.rand(rows, BLANKS)) * count / BLANKS).floor()
    text = torch.cat([torch.arange(2.0).expand(rows, 2), 2 + spread, 2 + count + torch.arange(CODE_TOKENS)], 1)
    grid = torch.cartesian_prod(torch.arange(-4.0, 4), torch.arange(-4.0, 4)).expand(rows, 64, 2)
    image = torch.cat([(2 + count + CODE_TOKENS)[..., None].expand(rows, 64, 1), grid], 2)
    positions = torch.cat([text[..., None].expand(-1, -1, 3), image], 1)
    angles = [positions[..., axis, None] * 10000 ** -(torch.arange(0, n, 2) / n) for axis, n in enumerate(ROPE_AXES)]
    mask = torch.zeros(rows, 1, PREFIX + 64, PREFIX + 64)
    mask[:, :, :PREFIX] = torch.full((PREFIX, PREFIX + 64), -1e4).triu(1)
    mask[..., 2 : 2 + BLANKS] += (count / BLANKS).log()[..., None, None]
    return torch.cat(angles, -1)[:, :, None], mask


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
    q, k = rotated(q, pairs_apart(attention.norm_q.weight)), rotated(k, pairs_apart(attention.norm_k.weight))
    mixed = torch.softmax(q @ k.mT * HEAD**-0.5 + mask, -1) @ v.transpose(1, 2)
    x = x + gate1 * attention.to_out[0](mixed.transpose(1, 2).flatten(2))
    return x + gate2 * block.img_mlp(block.img_norm2(x) * scale2)


def forward(model: nn.Module, latents: Tensor, sigma: Tensor, codes: Tensor, blanks: Tensor) -> tuple[Tensor, Tensor]:
    """The velocity, and the patches as they leave the second block."""
    features = torch.cat([torch.cat([ANCHORS, BLANK.expand(BLANKS, -1)]).expand(len(codes), -1, -1), codes], 1)
    # As much noise as the text encoder leaves in each kind of feature.
    roughness = torch.tensor([0.02, 0.02, *[0.06] * BLANKS, *[0.15] * CODE_TOKENS])[:, None] * torch.rand(
        len(codes), 1, 1
    )
    x = torch.cat(
        [model.txt_in(features + roughness * WIDTH**-0.5 * torch.randn_like(features)), model.img_in(latents)], 1
    )
    time = model.time_text_embed(F.pad(sigma, (0, 1)), x)
    scale1, gate1, scale2, gate2 = model.modulation(time).chunk(4, -1)
    modulation = torch.stack([1 + scale1, gate1.tanh(), 1 + scale2, gate2.tanh()], 1)
    angles, mask = layout(blanks)
    cos, sin, patches = angles.cos(), angles.sin(), []
    for block in model.transformer_blocks:
        x = block_forward(block, x, modulation, cos, sin, mask)
        patches.append(x[:, PREFIX:])
    return model.proj_out(model.norm_out(patches[-1], time[:-1])), patches[1]


def random_blank_counts(rows: int) -> Tensor:
    short, long = 1 + torch.empty(rows).exponential_(1 / 4).long(), torch.randint(1, CONTEXT - 13, (rows,))
    return torch.where(torch.rand(rows) < 0.06, long, short)


def train_transformer(run: Path, steps: int) -> None:
    student, data = Student(), training_latents(run)
    student.code_table.data.copy_(CODE_SCALE * principal_codes(data))

    def loss_at(step: int) -> dict[str, Tensor]:
        batch = epoch_batch(step, BATCH, len(data))
        clean, noise = data[batch], torch.randn(BATCH, 64, CHANNELS)
        sigma = (LAST_SIGMA - 0.05 + 0.5 * torch.rand(BATCH)).clamp(LAST_SIGMA, 1)
        noisy, codes = (
            torch.lerp(clean, noise, sigma[:, None, None]),
            code_features(student.code_table[batch] / CODE_SCALE),
        )
        velocity, patches = forward(student.transformer, noisy, sigma, codes, random_blank_counts(BATCH))
        error = velocity - (noise - clean)
        # The architecture has no absolute positions. Left alone it finds them late and roughly, wasting half its depth.
        guesses = 0.1 * F.layer_norm(patches, patches.shape[-1:]) @ student.place_table.T
        lost = F.cross_entropy(guesses.flatten(0, 1), torch.arange(64).repeat(BATCH))
        latent_error = (error.detach() * sigma[:, None, None]).square().mean()
        return {"loss": error.square().mean() + 0.3 * lost, "latent_error": latent_error, "lost": lost}

    train(student, loss_at, run / "transformer.pt", steps, rate=3e-3, weight_decay=0.02)


@torch.no_grad()
def recalled_latents(run: Path, draws: int = 2) -> Tensor:
    """[draws, subjects, 64, 32]: like what sampling gives for each code. Two steps come as close as eight."""
    student, results = restored(Student(), run / "transformer.pt"), []
    codes = student.features().repeat(draws, 1, 1)
    for group in F.pad(codes, (0, 0, 0, 0, 0, -len(codes) % BATCH)).split(BATCH):
        latents, blanks = torch.randn(BATCH, 64, CHANNELS), random_blank_counts(BATCH)
        for sigma, following in ((1.0, LAST_SIGMA), (LAST_SIGMA, 0.0)):
            latents += (following - sigma) * forward(
                student.transformer, latents, torch.full((BATCH,), sigma), group, blanks
            )[0]
        results.append(latents)
    return torch.cat(results)[: len(codes)].unflatten(0, (draws, -1))
