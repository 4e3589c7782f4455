"""The KL autoencoder."""

from dataclasses import dataclass, replace
from functools import partial

from jiuzhang_cli.engine.builder import Builder, Scope, Value, call
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.models.attention_rules import unmasked
from jiuzhang_cli.models.config import Config
from jiuzhang_cli.models.layers import VAE, conv, linear, silu, upsample
from jiuzhang_cli.models.picture_layers import RGB, GroupNorm, resnet, vae_middle

MOST_BLOCKS = 8
MOST_RESNETS = 16


@dataclass(frozen=True)
class Vae:
    channels: int
    widths: tuple[int, ...]  # of the encoder's blocks. The decoder has them in reverse.
    resnets: int  # in each block of the encoder. The decoder's have one more.
    norm: GroupNorm
    scaling: float  # brings the latents to about unit variance
    shift: float = 0.0  # their mean, which is taken off before that
    has_quant_conv: bool = True  # after the encoder
    has_post_quant_conv: bool = True  # before the decoder

    encoder_weights = ("encoder.*", "quant_conv.*")

    @classmethod
    def read(cls, config: Config) -> "Vae":
        widths = config.items("block_out_channels", int)
        if not 0 < len(widths) <= MOST_BLOCKS or min(widths) < 1:
            raise config.fault(f"block_out_channels must hold 1 to {MOST_BLOCKS} widths")
        config.insist(_class_name="AutoencoderKL", act_fn="silu", in_channels=RGB, out_channels=RGB)
        config.insist(mid_block_add_attention=True)
        config.insist(down_block_types=["DownEncoderBlock2D"] * len(widths))
        config.insist(up_block_types=["UpDecoderBlock2D"] * len(widths))
        config.insist(shift_factor=0, latents_mean=None, latents_std=None, quantization_config=None)
        return cls(
            channels=config.size("latent_channels", 4),
            widths=widths,
            resnets=config.size("layers_per_block", 1, MOST_RESNETS),
            norm=GroupNorm(config.size("norm_num_groups", 32), 1e-6),
            scaling=config.positive("scaling_factor", 0.18215),
            has_quant_conv=config.get("use_quant_conv", bool, True),
            has_post_quant_conv=config.get("use_post_quant_conv", bool, True),
        )

    @classmethod
    def read_shifted(cls, config: Config) -> "Vae":
        """Read the config for a pipeline that applies its `shift_factor`. Older pipelines ignore that."""
        return replace(cls.read(config.with_values(shift_factor=None)), shift=config.get("shift_factor", float, 0.0))

    @property
    def scale(self) -> int:
        """Count the image pixels along one side of a latent pixel."""
        return 1 << (len(self.widths) - 1)

    def encode_plan(self, height: int, width: int, gives_clean: bool = False) -> Plan:
        """Build the plan from pixels in [-1, 1] to a draw from the posterior, mixed with `noise` by the two `weights`.

        Inpainting also needs the draw with no noise, which is then the output `clean`.
        """
        plan = Builder("vae_encode", "vae", traits=VAE)
        moments = encode(plan.root, plan.input("image", 1, height, width, RGB), self)
        shape = (1, height // self.scale, width // self.scale, self.channels)
        x = call("gaussian", moments, plan.input("draw", *shape))
        x = call("affine", x, scale=(self.scaling,), shift=(-self.shift * self.scaling,))
        latents = call("weighted_sum", plan.input("weights", 2), x, plan.input("noise", *shape))
        return plan.finish(clean=x, latents=latents) if gives_clean else plan.finish(latents=latents)

    def decode_plan(self, height: int, width: int) -> Plan:
        """Build the plan from latents of this height and width to pixels in about [-1, 1]."""
        plan = Builder("vae_decode", "vae", traits=VAE)
        latents = plan.input("latents", 1, height, width, self.channels)
        x = call("affine", latents, scale=(1 / self.scaling,), shift=(self.shift,))
        return plan.finish(image=decode(plan.root, x, self))


def encode(root: Scope, image: Value, c: Vae) -> Value:
    """Compute the posterior's means, and then the logarithms of its variances."""
    w = root.encoder
    x = conv(w.conv_in, image, c.widths[0])
    for depth, channels in enumerate(c.widths):
        block = w.down_blocks[depth]
        for index in range(c.resnets):
            x = resnet(block.resnets[index], x, channels, c.norm)
        if depth < len(c.widths) - 1:
            x = conv(block.downsamplers[0].conv, x, channels, stride=2, padding=(0, 1))
    x = middle(w.mid_block, x, c.norm)
    x = conv(w.conv_out, silu(c.norm(w.conv_norm_out, x)), 2 * c.channels)
    return conv(root.quant_conv, x, x.width, size=1) if c.has_quant_conv else x


def decode(root: Scope, latents: Value, c: Vae) -> Value:
    w = root.decoder
    x = conv(root.post_quant_conv, latents, c.channels, size=1) if c.has_post_quant_conv else latents
    x = middle(w.mid_block, conv(w.conv_in, x, c.widths[-1]), c.norm)
    for depth, channels in enumerate(reversed(c.widths)):
        block = w.up_blocks[depth]
        for index in range(c.resnets + 1):
            x = resnet(block.resnets[index], x, channels, c.norm)
        if depth < len(c.widths) - 1:
            x = conv(block.upsamplers[0].conv, upsample(x), channels)
    return conv(w.conv_out, silu(c.norm(w.conv_norm_out, x)), RGB)


def middle(w: Scope, x: Value, norm: GroupNorm) -> Value:
    return vae_middle(w, x, norm, partial(attention, norm=norm))


def attention(w: Scope, x: Value, norm: GroupNorm) -> Value:
    """Attend with one head, in which every pixel sees every other."""
    x = norm(w.group_norm, x)
    q = linear(w.to_q, x, x.width, bias=True)
    k = linear(w.to_k, x, x.width, bias=True)
    v = linear(w.to_v, x, x.width, bias=True)
    mixed = unmasked(w, q, k, v, head_width=x.width)
    return linear(w.to_out[0], mixed, x.width, bias=True)
