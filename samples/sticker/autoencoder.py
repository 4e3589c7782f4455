"""The VAE stages. The modules are diffusers'; the forward passes here are 2D and channels-last, for training speed."""

from pathlib import Path

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLQwenImage21
from subjects import on_grey, pictures
from torch import Tensor, nn
from trainer import epoch_batch, restored, train

CHANNELS = 32
PATCH = 4
# The transformer recalls latents only roughly, so the decoder learns to read them through this much noise.
LATENT_NOISE = 0.22


def new_vae() -> AutoencoderKLQwenImage21:
    """Folding 4x4 pixels into channels keeps every convolution wide and small, which a CPU runs near its peak."""
    torch.manual_seed(0)
    vae = AutoencoderKLQwenImage21(
        base_dim=32, decoder_base_dim=48, z_dim=CHANNELS, dim_mult=[1, 2, 2], num_res_blocks=1,
        temperal_downsample=[False, False], patch_size=PATCH, in_channels=4 * PATCH**2, out_channels=4 * PATCH**2,
        latents_mean=[0.0] * CHANNELS, latents_std=[1.0] * CHANNELS,
    )  # fmt: skip
    for name, weight in vae.named_parameters():
        if "conv2" in name or ".proj." in name or name.startswith("decoder.conv_out"):
            weight.data.mul_(0.1)
    return vae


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
    """Nearest doubling and a 3x3 convolution, as the one 4x4 transposed convolution that equals them."""
    padded = F.pad(layer.weight, (1, 1, 1, 1))
    folded = padded[..., 1:, 1:] + padded[..., :-1, 1:] + padded[..., 1:, :-1] + padded[..., :-1, :-1]
    return F.conv_transpose2d(x, folded.flip(2, 3).transpose(0, 1), layer.bias, stride=2, padding=1)


def encode(vae: nn.Module, images: Tensor) -> Tensor:
    x = conv(vae.encoder.conv_in, F.pixel_unshuffle(images.mT, PATCH).mT.contiguous(memory_format=torch.channels_last))
    for block in vae.encoder.down_blocks:
        shortcut = block.avg_shortcut(x[:, :, None])[:, :, 0]
        x = residual(block.resnets[0], x)
        x = (block.downsampler.resample(x) if block.downsampler else x) + shortcut
    x = conv(vae.encoder.conv_out, F.silu(norm(vae.encoder.norm_out, middle(vae.encoder.mid_block, x))))
    return conv(vae.quant_conv, x)[:, :CHANNELS]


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


def picture_loss(made: Tensor, wanted: Tensor) -> dict[str, Tensor]:
    # The real decoder clamps, so overshooting a saturated value is no error; it also makes the background exact.
    saturated = (made.abs() > 1) & (made * wanted >= made.abs())
    error = torch.where(saturated, 0, made - wanted)
    visible = 0.1 + 0.9 * (wanted[:, 3:] + 1) / 2
    error = torch.cat([error[:, :3] * visible, error[:, 3:] * 0.7], dim=1)
    edges = error.diff(dim=2).abs().mean() + error.diff(dim=3).abs().mean()
    decibels = -10 * ((on_grey(made.detach().clamp(-1, 1)) - on_grey(wanted)) / 2).square().mean().log10()
    return {"loss": error.abs().mean() + 2 * error.square().mean() + 0.4 * edges, "dB": decibels}


def train_vae(run: Path, steps: int) -> None:
    vae, data = new_vae(), pictures()

    @torch.compile
    def loss(images: Tensor, noise: Tensor) -> dict[str, Tensor]:
        latents = encode(vae, images)
        # Noise in proportion to the latents' size cannot be escaped by growing them.
        power = latents.square().mean()
        figures = picture_loss(decode(vae, latents + LATENT_NOISE * power.sqrt() * noise), images)
        return figures | {"loss": figures["loss"] + 0.01 * power.log().square(), "power": power.detach()}

    def loss_at(step: int) -> dict[str, Tensor]:
        return loss(data[epoch_batch(step, 8, len(data))], torch.randn(8, CHANNELS, 8, 8))

    train(vae, loss_at, run / "vae.pt", steps, rate=3e-3)


@torch.no_grad()
def training_latents(run: Path) -> Tensor:
    """[subjects, 64, 32]: one row per latent pixel. Training holds their power near one, so they need no scaling."""
    vae = restored(new_vae(), run / "vae.pt")
    return torch.cat([encode(vae, images) for images in pictures().split(64)]).flatten(2).mT.contiguous()


def tune_decoder(run: Path, steps: int, recalled: Tensor) -> None:
    """Teach the decoder the transformer's own latents, [draws, subjects, 64, 32], whose errors are mostly fixed."""
    vae, data = restored(new_vae(), run / "vae.pt"), pictures()

    @torch.compile
    def loss(images: Tensor, latents: Tensor) -> dict[str, Tensor]:
        return picture_loss(decode(vae, latents), images)

    def loss_at(step: int) -> dict[str, Tensor]:
        batch = epoch_batch(step, 8, len(data))
        latents = recalled[torch.randint(len(recalled), (8,)), batch].mT.unflatten(2, (8, 8))
        return loss(data[batch], latents + 0.05 * torch.randn_like(latents))

    train(vae, loss_at, run / "decoder.pt", steps, rate=2e-3)
