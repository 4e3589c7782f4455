"""The RGBA autoencoder. It descends from a video model, and a still is that model's first frame."""

from dataclasses import dataclass
from itertools import product

from jiuzhang_cli.engine.builder import Builder, Scope, Value, call
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.models.config import Config
from jiuzhang_cli.models.layers import conv, silu, split, upsample

SCALE = 16  # image pixels along one side of a latent pixel
RGBA = 4


@dataclass(frozen=True)
class Vae:
    channels: int
    encoder_widths: tuple[int, ...]  # the stem's, then each level's
    decoder_widths: tuple[int, ...]
    resnets: int
    frames: tuple[int, ...]  # by how much each level but the last would shorten a video
    patch: int
    mean: tuple[float, ...]
    std: tuple[float, ...]

    unread = ("*.time_conv.*",)
    encoder_weights = ("encoder.*", "quant_conv.*")

    @classmethod
    def read(cls, config: Config) -> "Vae":
        channels, patch = config.size("z_dim", 64), config.size("patch_size", 1, SCALE)
        config.insist(is_residual=True, quantization_config=None)
        config.insist(in_channels=RGBA * patch**2, out_channels=RGBA * patch**2)
        multipliers = config.items("dim_mult", int, (1, 2, 4, 8, 8))
        temporal = config.items("temperal_downsample", bool, (False, True, True, True))
        mean, std = config.items("latents_mean", float), config.items("latents_std", float)
        if patch * 2 ** len(multipliers) != 2 * SCALE or len(temporal) != len(multipliers) - 1 or min(multipliers) < 1:
            raise config.fault(f"dim_mult and temperal_downsample must describe a {SCALE}-fold reduction")
        if not len(mean) == len(std) == channels or 0 in std:
            raise config.fault(f"latents_mean and latents_std must each hold {channels} numbers, and no std be 0")
        base = config.size("base_dim", 96, 1 << 14)
        return cls(
            channels=channels,
            encoder_widths=tuple(base * multiplier for multiplier in (1, *multipliers)),
            decoder_widths=tuple(
                config.size("decoder_base_dim", base, 1 << 14) * multiplier for multiplier in multipliers
            ),
            resnets=config.size("num_res_blocks", 2, 64),
            frames=tuple(1 + halves for halves in temporal),
            patch=patch,
            mean=mean,
            std=std,
        )

    def encode_plan(self, height: int, width: int) -> Plan:
        """From pixels in [-1, 1] to the posterior's mean, normalised."""
        plan = Builder("vae_encode", "vae")
        w, x = plan.root.encoder, plan.input("image", 1, height, width, RGBA)
        x = conv(w.conv_in, folded(x, self.patch) if self.patch > 1 else x, self.encoder_widths[0])
        for level, (channels, frames) in enumerate(zip(self.encoder_widths[1:], (*self.frames, 0), strict=True)):
            x = down_block(w.down_blocks[level], x, channels, self.resnets, frames)
        x = conv(w.conv_out, silu(norm(w.norm_out, middle(w.mid_block, x))), 2 * self.channels)
        x = call("take", conv(plan.root.quant_conv, x, x.width, size=1), axis=-1, start=0, end=self.channels)
        shift = tuple(-mean / std for mean, std in zip(self.mean, self.std, strict=True))
        return plan.finish(latents=call("affine", x, scale=tuple(1 / std for std in self.std), shift=shift))

    def decode_plan(self, height: int, width: int) -> Plan:
        """From latents of this height and width to pixels in about [-1, 1]."""
        plan = Builder("vae_decode", "vae")
        w = plan.root.decoder
        x = call("affine", plan.input("latents", 1, height, width, self.channels), scale=self.std, shift=self.mean)
        x = conv(plan.root.post_quant_conv, x, self.channels, size=1)
        x = middle(w.mid_block, conv(w.conv_in, x, self.decoder_widths[-1]))
        for level, (channels, frames) in enumerate(
            zip(self.decoder_widths[::-1], (*self.frames[::-1], 0), strict=True)
        ):
            x = up_block(w.up_blocks[level], x, channels, self.resnets + 1, frames)
        x = conv(w.conv_out, silu(norm(w.norm_out, x)), RGBA * self.patch**2)
        return plan.finish(image=unfolded(x, self.patch) if self.patch > 1 else x)


def norm(w: Scope, x: Value, unit_axes: int = 3) -> Value:
    """The reference divides by the L2 norm, floored at 1e-12, and multiplies by the root of the width."""
    return call("rms_norm", x, w.gamma(x.width, *[1] * unit_axes), at=w, eps=1e-24 / x.width)


def residual(w: Scope, x: Value, channels: int) -> Value:
    y = conv(w.conv1, silu(norm(w.norm1, x)), channels)
    shortcut = x if x.width == channels else conv(w.conv_shortcut, x, channels, size=1)
    return shortcut + conv(w.conv2, silu(norm(w.norm2, y)), channels)


def attention(w: Scope, x: Value) -> Value:
    q, k, v = split(conv(w.to_qkv, norm(w.norm, x, unit_axes=2), 3 * x.width, size=1), 3)
    return conv(w.proj, call("attention", q, k, v, at=w, head_width=x.width, segments=None), x.width, size=1)


def middle(w: Scope, x: Value) -> Value:
    x = residual(w.resnets[0], x, x.width)
    return residual(w.resnets[1], x + attention(w.attentions[0], x), x.width)


def down_block(w: Scope, entry: Value, channels: int, resnets: int, frames: int) -> Value:
    """`frames` is 0 for the last block, which does not shrink the picture."""
    x = entry
    for index in range(resnets):
        x = residual(w.resnets[index], x, channels)
    if frames:
        x = conv(w.downsampler.resample[1], x, channels, stride=2, padding=(0, 1))
    # The shortcut averages runs of (channel, frame, row, column). A still is the last frame, after frames of zeros.
    factor, frames = (2, frames) if frames else (1, 1)
    cells = product(range(entry.width), range(frames), range(factor**2))
    sources = tuple(corner * entry.width + channel if frame == frames - 1 else -1 for channel, frame, corner in cells)
    return x + call("pool", entry, at=w.avg_shortcut, factor=factor, sources=sources, channels=channels)


def up_block(w: Scope, entry: Value, channels: int, resnets: int, frames: int) -> Value:
    """`frames` is 0 for the last block, which does not grow the picture."""
    x = entry
    for index in range(resnets):
        x = residual(w.resnets[index], x, channels)
    if not frames:
        return x
    x = conv(w.upsampler.resample[1], upsample(x), channels)
    # The shortcut repeats the channels until they fill (channel, frame, row, column), and keeps the last frame.
    cells = channels * frames * 4
    sources = tuple(
        (((channel + 1) * frames - 1) * 4 + corner) * entry.width // cells
        for corner, channel in product(range(4), range(channels))
    )
    return x + call("spread", entry, at=w.avg_shortcut, factor=2, sources=sources)


def folded(x: Value, patch: int) -> Value:
    cells = product(range(RGBA), range(patch), range(patch))
    sources = tuple((row * patch + column) * RGBA + colour for colour, column, row in cells)
    return call("pool", x, factor=patch, sources=sources, channels=len(sources))


def unfolded(x: Value, patch: int) -> Value:
    """Pixels folded into channels are ordered (colour, column, row)."""
    cells = product(range(patch), range(patch), range(RGBA))
    return call(
        "spread", x, factor=patch, sources=tuple((c * patch + column) * patch + row for row, column, c in cells)
    )
