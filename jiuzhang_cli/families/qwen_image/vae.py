"""The RGBA autoencoder. It descends from a video model, and a still is that model's first frame."""

from dataclasses import dataclass
from itertools import product

from jiuzhang_cli.engine.builder import Builder, Scope, Value, call
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.models.attention_rules import unmasked
from jiuzhang_cli.models.config import Config
from jiuzhang_cli.models.layers import VAE, conv, silu, split, upsample
from jiuzhang_cli.models.picture_layers import FoldOrder, folded, resnet, unfolded, vae_middle

SCALE = 16  # image pixels along one side of a latent pixel
RGBA = 4
WIDEST_BASE = 1 << 14
MOST_RESNETS = 64
FOLD_ORDER: FoldOrder = "channel column row"


@dataclass(frozen=True)
class Vae:
    channels: int
    encoder_widths: tuple[int, ...]  # the first convolution's, then each block's
    decoder_widths: tuple[int, ...]  # each block's, from the last to run
    resnets: int  # in each block of the encoder. The decoder's have one more.
    frames: tuple[int, ...]  # by how much each block but the last would shorten a video
    patch: int  # the side of the squares of pixels that are folded into channels first
    mean: tuple[float, ...]  # of each latent channel
    std: tuple[float, ...]

    unread = ("*.time_conv.*",)
    encoder_weights = ("encoder.*", "quant_conv.*")

    @classmethod
    def read(cls, config: Config) -> "Vae":
        channels = config.size("z_dim", 64)
        patch = config.size("patch_size", 1, SCALE)
        config.insist(is_residual=True, quantization_config=None)
        config.insist(in_channels=RGBA * patch**2, out_channels=RGBA * patch**2)
        multipliers = config.items("dim_mult", int, (1, 2, 4, 8, 8))
        halves_time = config.items("temperal_downsample", bool, (False, True, True, True))  # the publisher's spelling
        halvings = len(multipliers) - 1
        if patch * 2**halvings != SCALE or len(halves_time) != halvings or min(multipliers) < 1:
            raise config.fault(f"dim_mult and temperal_downsample must describe a {SCALE}-fold reduction")
        mean = config.items("latents_mean", float)
        std = config.items("latents_std", float)
        if not len(mean) == len(std) == channels or 0 in std:
            raise config.fault(f"latents_mean and latents_std must each hold {channels} numbers, and no std be 0")
        base = config.size("base_dim", 96, WIDEST_BASE)
        # In diffusers, a null here means the encoder's width, and an absent key means 144.
        decoder_base = config.over(decoder_base_dim=144).size("decoder_base_dim", base, WIDEST_BASE)
        return cls(
            channels=channels,
            encoder_widths=tuple(base * multiplier for multiplier in (1, *multipliers)),
            decoder_widths=tuple(decoder_base * multiplier for multiplier in multipliers),
            resnets=config.size("num_res_blocks", 2, MOST_RESNETS),
            frames=tuple(2 if halves else 1 for halves in halves_time),
            patch=patch,
            mean=mean,
            std=std,
        )

    def encode_plan(self, height: int, width: int, kept: int | None = None) -> Plan:
        """Plan the way from pixels in [-1, 1] to the posterior's mean, normalised."""
        plan = Builder("vae_encode", "vae", traits=VAE)
        w = plan.root.encoder
        x = plan.input("image", 1, height, width, RGBA)
        if self.patch > 1:
            x = folded(x, self.patch, FOLD_ORDER)
        x = conv(w.conv_in, x, self.encoder_widths[0])
        for index, frames in enumerate([*self.frames, None]):
            x = down_block(w.down_blocks[index], x, self.encoder_widths[1 + index], self.resnets, frames)
        x = vae_middle(w.mid_block, x, norm, attention)
        x = conv(w.conv_out, silu(norm(w.norm_out, x)), 2 * self.channels)
        moments = conv(plan.root.quant_conv, x, x.width, size=1)
        posterior_mean = call("take", moments, axis=-1, start=0, end=self.channels)
        scale = tuple(1 / std if kept is None or channel < kept else 0.0 for channel, std in enumerate(self.std))
        shift = tuple(-mean * factor for mean, factor in zip(self.mean, scale, strict=True))
        return plan.finish(latents=call("affine", posterior_mean, scale=scale, shift=shift))

    def decode_plan(self, height: int, width: int) -> Plan:
        """Plan the way from latents of this height and width to pixels in about [-1, 1]."""
        plan = Builder("vae_decode", "vae", traits=VAE)
        w = plan.root.decoder
        widths = self.decoder_widths[::-1]
        x = call("affine", plan.input("latents", 1, height, width, self.channels), scale=self.std, shift=self.mean)
        x = conv(plan.root.post_quant_conv, x, self.channels, size=1)
        x = vae_middle(w.mid_block, conv(w.conv_in, x, widths[0]), norm, attention)
        for index, frames in enumerate([*reversed(self.frames), None]):
            x = up_block(w.up_blocks[index], x, widths[index], self.resnets + 1, frames)
        x = conv(w.conv_out, silu(norm(w.norm_out, x)), RGBA * self.patch**2)
        if self.patch > 1:
            x = unfolded(x, self.patch, FOLD_ORDER)
        return plan.finish(image=x)


def norm(w: Scope, x: Value, unit_axes: int = 3) -> Value:
    """Apply an RMS norm, whose weight is stored with `unit_axes` further axes of size 1.

    diffusers divides by the L2 norm, floored at 1e-12, and multiplies by the root of the width, which is the same.
    """
    return call("rms_norm", x, w.gamma(x.width, *[1] * unit_axes), at=w, eps=1e-24 / x.width)


def attention(w: Scope, x: Value) -> Value:
    q, k, v = split(conv(w.to_qkv, norm(w.norm, x, unit_axes=2), 3 * x.width, size=1), 3)
    mixed = unmasked(w, q, k, v, head_width=x.width)
    return conv(w.proj, mixed, x.width, size=1)


def down_block(w: Scope, entry: Value, channels: int, resnets: int, frames: int | None) -> Value:
    """Apply the resnets and halve the picture. `frames` is None for the last block, which keeps the size."""
    x = entry
    for index in range(resnets):
        x = resnet(w.resnets[index], x, channels, norm)
    if frames is None:
        return x + averaging_shortcut(w.avg_shortcut, entry, channels, factor=1, frames=1)
    x = conv(w.downsampler.resample[1], x, channels, stride=2, padding=(0, 1))
    return x + averaging_shortcut(w.avg_shortcut, entry, channels, factor=2, frames=frames)


def averaging_shortcut(w: Scope, x: Value, channels: int, factor: int, frames: int) -> Value:
    """List each square's values by channel, frame and corner, and average equal runs of them into `channels`.

    A still is the last frame, after frames of zeros. The source of a zero is -1.
    """
    sources = []
    for channel, frame, corner in product(range(x.width), range(frames), range(factor**2)):
        sources.append(corner * x.width + channel if frame == frames - 1 else -1)
    return call("pool", x, at=w, factor=factor, sources=tuple(sources), channels=channels)


def up_block(w: Scope, entry: Value, channels: int, resnets: int, frames: int | None) -> Value:
    """Apply the resnets and double the picture. `frames` is None for the last block, which keeps the size."""
    x = entry
    for index in range(resnets):
        x = resnet(w.resnets[index], x, channels, norm)
    if frames is None:
        return x
    x = conv(w.upsampler.resample[1], upsample(x), channels)
    return x + repeating_shortcut(w.avg_shortcut, entry, channels, frames)


def repeating_shortcut(w: Scope, x: Value, channels: int, frames: int) -> Value:
    """Repeat each value until they fill a 2x2 square, listed by channel, frame and corner. Keep the last frame."""
    corners = 4
    cells = channels * frames * corners
    sources = []
    for corner, channel in product(range(corners), range(channels)):
        cell = (channel * frames + frames - 1) * corners + corner
        sources.append(cell * x.width // cells)
    return call("spread", x, at=w, factor=2, sources=tuple(sources))
