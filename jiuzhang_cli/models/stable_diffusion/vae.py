"""The KL autoencoder."""

from dataclasses import dataclass

from jiuzhang_cli.engine.builder import Builder, Scope, Value, call
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.models.config import Config
from jiuzhang_cli.models.layers import conv, linear, silu, upsample
from jiuzhang_cli.models.stable_diffusion.resnet import GroupNorm, resnet

RGB = 3


@dataclass(frozen=True)
class Vae:
    channels: int
    widths: tuple[int, ...]
    layers: int
    norm: GroupNorm
    scaling: float

    encoder_weights = ("encoder.*", "quant_conv.*")

    @classmethod
    def read(cls, config: Config) -> "Vae":
        widths = config.items("block_out_channels", int)
        if not 0 < len(widths) <= 8 or min(widths) < 1:
            raise config.fault("block_out_channels must hold 1 to 8 widths")
        config.insist(_class_name="AutoencoderKL", act_fn="silu", in_channels=RGB, out_channels=RGB)
        config.insist(use_quant_conv=True, use_post_quant_conv=True, mid_block_add_attention=True)
        config.insist(down_block_types=["DownEncoderBlock2D"] * len(widths), shift_factor=0, latents_mean=None)
        config.insist(up_block_types=["UpDecoderBlock2D"] * len(widths))
        return cls(
            channels=config.size("latent_channels", 4),
            widths=widths,
            layers=config.size("layers_per_block", 1, 16),
            norm=GroupNorm(config.size("norm_num_groups", 32), 1e-6),
            scaling=config.positive("scaling_factor", 0.18215),
        )

    @property
    def scale(self) -> int:
        """Image pixels along one side of a latent pixel."""
        return 1 << len(self.widths) - 1

    def encode_plan(self, height: int, width: int) -> Plan:
        """From pixels in [-1, 1] to a draw from the posterior, mixed with `noise` by the two `weights`."""
        plan = Builder("vae_encode", "vae")
        w, shape = plan.root.encoder, (1, height // self.scale, width // self.scale, self.channels)
        x = conv(w.conv_in, plan.input("image", 1, height, width, RGB), self.widths[0])
        for depth, channels in enumerate(self.widths):
            for index in range(self.layers):
                x = resnet(w.down_blocks[depth].resnets[index], x, channels, self.norm)
            if depth < len(self.widths) - 1:
                x = conv(w.down_blocks[depth].downsamplers[0].conv, x, channels, stride=2, padding=(0, 1))
        x = conv(w.conv_out, silu(self.norm(w.conv_norm_out, middle(w.mid_block, x, self.norm))), 2 * self.channels)
        x = call("gaussian", conv(plan.root.quant_conv, x, x.width, size=1), plan.input("draw", *shape))
        x = call("affine", x, scale=(self.scaling,), shift=(0.0,))
        return plan.finish(latents=call("weighted_sum", plan.input("weights", 2), x, plan.input("noise", *shape)))

    def decode_plan(self, height: int, width: int) -> Plan:
        """From latents of this height and width to pixels in about [-1, 1]."""
        plan = Builder("vae_decode", "vae")
        w, latents = plan.root.decoder, plan.input("latents", 1, height, width, self.channels)
        x = conv(
            plan.root.post_quant_conv,
            call("affine", latents, scale=(1 / self.scaling,), shift=(0.0,)),
            self.channels,
            size=1,
        )
        x = middle(w.mid_block, conv(w.conv_in, x, self.widths[-1]), self.norm)
        for depth, channels in enumerate(reversed(self.widths)):
            for index in range(self.layers + 1):
                x = resnet(w.up_blocks[depth].resnets[index], x, channels, self.norm)
            if depth < len(self.widths) - 1:
                x = conv(w.up_blocks[depth].upsamplers[0].conv, upsample(x), channels)
        return plan.finish(image=conv(w.conv_out, silu(self.norm(w.conv_norm_out, x)), RGB))


def middle(w: Scope, x: Value, norm: GroupNorm) -> Value:
    x = resnet(w.resnets[0], x, x.width, norm)
    return resnet(w.resnets[1], x + attention(w.attentions[0], norm(w.attentions[0].group_norm, x)), x.width, norm)


def attention(w: Scope, x: Value) -> Value:
    q, k, v = (linear(projection, x, x.width, bias=True) for projection in (w.to_q, w.to_k, w.to_v))
    return linear(w.to_out[0], call("attention", q, k, v, at=w, head_width=x.width, segments=None), x.width, bias=True)
