"""The VAE. Its modules are diffusers'; the forward passes here are 2D and channels-last, for training speed."""

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLQwenImage21
from latents import ARTWORK_CHANNELS, BRIGHTNESS, CHANNELS
from torch import Tensor, nn

PATCH = 4


def new_vae(channels: int = CHANNELS) -> AutoencoderKLQwenImage21:
    """Make the VAE. Folding 4x4 pixels into channels keeps its convolutions wide and small, which suits a CPU."""
    return AutoencoderKLQwenImage21(
        base_dim=48, decoder_base_dim=64, z_dim=channels, dim_mult=[1, 2, 2], num_res_blocks=1,
        temperal_downsample=[False, False], patch_size=PATCH, in_channels=4 * PATCH**2, out_channels=4 * PATCH**2,
        latents_mean=[0.0] * channels, latents_std=[1.0] * channels,
    )  # fmt: skip


def conv(layer: nn.Conv2d, x: Tensor) -> Tensor:
    return F.conv2d(x, layer.weight, layer.bias, padding=layer.kernel_size[0] // 2)


def norm(layer: nn.Module, x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().mean(1, keepdim=True) + 1e-12) * layer.gamma.view(-1, 1, 1)


def residual(block: nn.Module, x: Tensor) -> Tensor:
    y = conv(block.conv2, F.silu(norm(block.norm2, conv(block.conv1, F.silu(norm(block.norm1, x))))))
    return y + (x if block.in_dim == block.out_dim else conv(block.conv_shortcut, x))


def middle(block: nn.Module, x: Tensor) -> Tensor:
    x = residual(block.resnets[0], x)
    attention = block.attentions[0]
    q, k, v = conv(attention.to_qkv, norm(attention.norm, x)).flatten(2).mT.chunk(3, dim=-1)
    mixed = (torch.softmax(q @ k.mT * q.shape[-1] ** -0.5, dim=-1) @ v).mT.unflatten(2, x.shape[2:])
    return residual(block.resnets[1], x + conv(attention.proj, mixed))


def upsampled_conv(layer: nn.Conv2d, x: Tensor) -> Tensor:
    """Double the size and convolve by 3x3, as the one 4x4 transposed convolution that equals the two."""
    padded = F.pad(layer.weight, (1, 1, 1, 1))
    folded = padded[..., 1:, 1:] + padded[..., :-1, 1:] + padded[..., 1:, :-1] + padded[..., :-1, :-1]
    return F.conv_transpose2d(x, folded.flip(2, 3).transpose(0, 1), stride=2, padding=1) + layer.bias[:, None, None]


def encode(vae: nn.Module, images: Tensor) -> tuple[Tensor, Tensor]:
    """Return each cell's artwork and brightness, and the half-size artwork of the four cells that start at it.

    Nothing is sampled, so in training the half-size artwork takes the place of the variances.
    """
    x = conv(vae.encoder.conv_in, F.pixel_unshuffle(images.mT, PATCH).mT.contiguous(memory_format=torch.channels_last))
    for block in vae.encoder.down_blocks:
        shortcut = block.avg_shortcut(x[:, :, None])[:, :, 0]
        x = residual(block.resnets[0], x)
        x = (block.downsampler.resample(x) if block.downsampler else x) + shortcut
    x = conv(vae.encoder.conv_out, F.silu(norm(vae.encoder.norm_out, middle(vae.encoder.mid_block, x))))
    x = conv(vae.quant_conv, x).float()
    return x[:, : BRIGHTNESS + 1], x[:, CHANNELS : CHANNELS + ARTWORK_CHANNELS]


def decode(vae: nn.Module, latents: Tensor) -> Tensor:
    x = conv(vae.post_quant_conv, latents.contiguous(memory_format=torch.channels_last))
    x = middle(vae.decoder.mid_block, conv(vae.decoder.conv_in, x))
    for block in vae.decoder.up_blocks:
        entry = x
        for resnet in block.resnets:
            x = residual(resnet, x)
        if block.upsampler:  # these blocks keep their width, so the shortcut is plain doubling
            x = upsampled_conv(block.upsampler.resample[1], x) + F.interpolate(entry, scale_factor=2)
    x = conv(vae.decoder.conv_out, F.silu(norm(vae.decoder.norm_out, x)))
    return F.pixel_shuffle(x.mT, PATCH).mT
