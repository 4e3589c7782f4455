"""The UNet: residual blocks with self- and cross-attention, down and back up."""

from dataclasses import dataclass

from jiuzhang_cli.engine.builder import Builder, Scope, Value, call
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.models.config import Config, stored_dtype
from jiuzhang_cli.models.layers import conv, layer_norm, linear, silu, timestep_embedding, upsample
from jiuzhang_cli.models.stable_diffusion.resnet import GroupNorm, resnet

# What diffusers' UNet class can do beyond SD 1.x and 2.x, at the values that switch it off.
PLAIN = {
    **dict.fromkeys(("addition_embed_type", "class_embed_type", "num_class_embeds", "encoder_hid_dim")),
    **dict.fromkeys(("encoder_hid_dim_type", "time_cond_proj_dim", "time_embedding_dim", "time_embedding_act_fn")),
    **dict.fromkeys(("timestep_post_act", "cross_attention_norm", "num_attention_heads", "quantization_config")),
    **dict.fromkeys(("center_input_sample", "dual_cross_attention", "resnet_skip_time_act"), False),
    **dict.fromkeys(("downsample_padding", "mid_block_scale_factor", "resnet_out_scale_factor"), 1),
    **{"conv_in_kernel": 3, "conv_out_kernel": 3, "act_fn": "silu", "flip_sin_to_cos": True, "freq_shift": 0},
    **{"attention_type": "default", "resnet_time_scale_shift": "default", "time_embedding_type": "positional"},
    **{"mid_block_type": "UNetMidBlock2DCrossAttn", "transformer_layers_per_block": 1},
}


@dataclass(frozen=True)
class Level:
    channels: int
    heads: int
    attends_down: bool
    attends_up: bool


@dataclass(frozen=True)
class Unet:
    latent_channels: int
    context_width: int
    levels: tuple[Level, ...]
    layers: int
    has_middle: bool
    linear_projections: bool
    norm: GroupNorm
    sample_side: int
    dtype: str

    @classmethod
    def read(cls, config: Config) -> "Unet":
        channels = config.size("in_channels", 4)
        if channels != config.size("out_channels", 4):
            raise config.fault(f"a UNet with {channels} input channels, such as an inpainting one, is not supported")
        config.insist(**PLAIN)
        if any(config.items("only_cross_attention", bool, ())):
            raise config.fault("only_cross_attention is not supported")
        widths = config.items("block_out_channels", int, (320, 640, 1280, 1280))
        heads = config.items("attention_head_dim", int, (8,))  # despite its name, the count of heads
        heads *= len(widths) if len(heads) == 1 else 1
        down = config.items("down_block_types", str, ("CrossAttnDownBlock2D",) * 3 + ("DownBlock2D",))
        up = config.items("up_block_types", str, ("UpBlock2D",) + ("CrossAttnUpBlock2D",) * 3)
        if odd := {kind for kind in down + up if kind.removeprefix("CrossAttn") not in ("DownBlock2D", "UpBlock2D")}:
            raise config.fault(f"the block type {min(odd)} is not supported")
        if not 0 < len(widths) == len(heads) == len(down) == len(up) <= 8 or min(widths + heads) < 1:
            raise config.fault("the lists of channels, heads and blocks must describe the same 1 to 8 levels")
        if any(width % count for width, count in zip(widths, heads, strict=True)):
            raise config.fault("attention_head_dim, the count of heads, must divide each level's channels")
        attends = ([kind.startswith("CrossAttn") for kind in kinds] for kinds in (down, up[::-1]))
        return cls(
            latent_channels=channels,
            context_width=config.size("cross_attention_dim", 1280),
            levels=tuple(map(Level, widths, heads, *attends)),
            layers=config.size("layers_per_block", 2, 16),
            has_middle=config.values.get("mid_block_type", "absent") is not None,
            linear_projections=config.get("use_linear_projection", bool, False),
            norm=GroupNorm(config.size("norm_num_groups", 32), config.positive("norm_eps", 1e-5)),
            sample_side=config.size("sample_size", 64, 1024),
            dtype=stored_dtype(config),
        )

    def plan(self, height: int, width: int, branches: int, tokens: int) -> Plan:
        """The prediction for one picture's latents, once per guidance branch."""
        plan, first = Builder("denoise", "unet", self.dtype), self.levels[0].channels
        w, context = plan.root, plan.input("context", branches, tokens, self.context_width, steady=True)
        time = timestep_embedding(w.time_proj, plan.input("time", 1, 1, 1, 1), first)
        time = silu(linear(w.time_embedding.linear_1, time, 4 * first, bias=True))
        time = silu(linear(w.time_embedding.linear_2, time, 4 * first, bias=True))

        def layer(at: Scope, index: int, x: Value, level: Level, attends: bool) -> Value:
            x = resnet(at.resnets[index], x, level.channels, self.norm, time)
            return transformer(at.attentions[index], x, context, level.heads, self) if attends else x

        x = plan.input("latents", 1, height, width, self.latent_channels)
        skips = [x := conv(w.conv_in, call("concat", *[x] * branches, axis=0) if branches > 1 else x, first)]
        for depth, level in enumerate(self.levels):
            for index in range(self.layers):
                skips.append(x := layer(w.down_blocks[depth], index, x, level, level.attends_down))
            if depth < len(self.levels) - 1:
                skips.append(x := conv(w.down_blocks[depth].downsamplers[0].conv, x, x.width, stride=2))
        if self.has_middle:
            x = layer(w.mid_block, 1, layer(w.mid_block, 0, x, self.levels[-1], True), self.levels[-1], False)
        for depth, level in enumerate(reversed(self.levels)):
            for index in range(self.layers + 1):
                x = layer(w.up_blocks[depth], index, call("concat", x, skips.pop(), axis=-1), level, level.attends_up)
            if skips:
                x = conv(w.up_blocks[depth].upsamplers[0].conv, upsample(x, skips[-1].shape[1:3]), x.width)
        return plan.finish(prediction=conv(w.conv_out, silu(self.norm(w.conv_norm_out, x)), self.latent_channels))


def transformer(w: Scope, entry: Value, context: Value, heads: int, c: Unet) -> Value:
    def project(at: Scope, x: Value) -> Value:
        return linear(at, x, x.width, bias=True) if c.linear_projections else conv(at, x, x.width, size=1)

    x, block = project(w.proj_in, c.norm._replace(eps=1e-6)(w.norm, entry)), w.transformer_blocks[0]
    x = x + attention(block.attn1, layer_norm(block.norm1, x, 1e-5), None, heads)
    x = x + attention(block.attn2, layer_norm(block.norm2, x, 1e-5), context, heads)
    x = x + feed_forward(block.ff.net, layer_norm(block.norm3, x, 1e-5))
    return entry + project(w.proj_out, x)


def attention(w: Scope, x: Value, context: Value | None, heads: int) -> Value:
    q, k, v = linear(w.to_q, x, x.width), linear(w.to_k, context or x, x.width), linear(w.to_v, context or x, x.width)
    mixed = call("attention", q, k, v, at=w, head_width=x.width // heads, segments=None)
    return linear(w.to_out[0], mixed, x.width, bias=True)


def feed_forward(w: Scope, x: Value) -> Value:
    return linear(w[2], call("geglu", linear(w[0].proj, x, 8 * x.width, bias=True)), x.width, bias=True)
