"""The UNet: residual blocks with self- and cross-attention, down and back up."""

from dataclasses import dataclass
from typing import NamedTuple

from jiuzhang_cli.engine.builder import Builder, LayerPond, Scope, Value, call, named
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.families.stable_diffusion.unet_config import (
    SIZE_NUMBERS,
    AddedEmbedding,
    Resolution,
    read_added_embedding,
    read_inpaints,
    read_resolutions,
    read_sample_size,
    refuse_other_features,
)
from jiuzhang_cli.models.attention_rules import unmasked
from jiuzhang_cli.models.config import Config, stored_dtype
from jiuzhang_cli.models.layers import (
    DENOISER_STEP,
    conv,
    for_each_branch,
    layer_norm,
    linear,
    plain_mlp,
    silu,
    timestep_embedding,
    upsample,
)
from jiuzhang_cli.models.picture_layers import GroupNorm, resnet

MOST_LAYERS_PER_BLOCK = 16
# diffusers fixes these for its transformers, whatever the config's `norm_eps`.
GROUP_NORM_EPS = 1e-6
LAYER_NORM_EPS = 1e-5


class Conditions(NamedTuple):
    """What every block is told."""

    time: Value  # the timestep's embedding
    context: Value  # the prompts' features


@dataclass(frozen=True)
class Unet:
    latent_channels: int
    inpaints: bool
    context_width: int
    added: AddedEmbedding | None
    resolutions: tuple[Resolution, ...]
    layers: int  # in each block on the way down. Those on the way up have one more.
    has_middle: bool
    linear_projections: bool  # whether a transformer's outer projections are stored as matrices, or as convolutions
    norm: GroupNorm
    sample_size: tuple[int, int]
    dtype: str

    @classmethod
    def read(cls, config: Config) -> "Unet":
        refuse_other_features(config)
        # An absent key means the usual middle block, and a null means none.
        lacks_middle = "mid_block_type" in config.values and config.values["mid_block_type"] is None
        return cls(
            latent_channels=config.size("out_channels", 4),
            inpaints=read_inpaints(config),
            context_width=config.size("cross_attention_dim", 1280),
            added=read_added_embedding(config),
            resolutions=read_resolutions(config),
            layers=config.size("layers_per_block", 2, MOST_LAYERS_PER_BLOCK),
            has_middle=not lacks_middle,
            linear_projections=config.get("use_linear_projection", bool, False),
            norm=GroupNorm(config.size("norm_num_groups", 32), config.positive("norm_eps", 1e-5)),
            sample_size=read_sample_size(config),
            dtype=stored_dtype(config),
        )

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(resolution.channels for resolution in self.resolutions)

    @property
    def pooled_width(self) -> int | None:
        return self.added.pooled_width if self.added else None

    def plan(
        self,
        height: int,
        width: int,
        branches: int,
        tokens: int,
        prompt_widths: tuple[int, ...],
        is_controlled: bool = False,
    ) -> Plan:
        """Build the prediction for one picture's latents, once for each guidance branch's `tokens` of prompt.

        `prompt_widths` has the width of each text encoder's features. If it `is_controlled`, a ControlNet's
        `residuals.N` are added to what the way up reads, and the way down is as it was.
        """
        plan = Builder("denoise", "unet", self.dtype, traits=DENOISER_STEP)
        w = plan.root
        conditions = conditions_of(plan, self, branches, tokens, prompt_widths)
        x = plan.input("latents", 1, height, width, self.latent_channels)
        if self.inpaints:
            mask = plan.input("mask", 1, height, width, 1)
            x = call("concat", x, mask, plan.input("masked_latents", *x.shape), axis=-1)
        x = conv(w.conv_in, for_each_branch(x, branches), self.widths[0])
        skips = down(w.down_blocks, x, conditions, self)
        x = middle(w.mid_block, skips[-1], conditions, self) if self.has_middle else skips[-1]
        if is_controlled:
            *skips, x = [each + plan.input(f"residuals.{index}", *each.shape) for index, each in enumerate([*skips, x])]
        x = up(w.up_blocks, x, skips, conditions, self)
        return plan.finish(prediction=conv(w.conv_out, silu(self.norm(w.conv_norm_out, x)), self.latent_channels))


def conditions_of(plan: Builder, c: Unet, branches: int, tokens: int, prompt_widths: tuple[int, ...]) -> Conditions:
    """Declare the prompts and the timestep as inputs, and embed the timestep."""
    w = plan.root
    context = plan.input("context", branches, tokens, prompt_widths[0], steady=True)
    if len(prompt_widths) > 1:
        second = plan.input("context_2", branches, tokens, prompt_widths[1], steady=True)
        context = call("concat", context, second, axis=-1)
    sinusoids = timestep_embedding(w.time_proj, plan.input("time", 1, 1, 1, 1), c.widths[0])
    time = embed(w.time_embedding, sinusoids, 4 * c.widths[0])
    if c.added:
        time = embed(w.add_embedding, pooled_and_sizes(plan, branches, c.added), time.width) + time
    return Conditions(silu(time), context)  # every reader of the embedding takes it through SiLU


def embed(w: Scope, x: Value, width: int) -> Value:
    return plain_mlp(w.linear_1, w.linear_2, x, width, width, silu)


def pooled_and_sizes(plan: Builder, branches: int, added: AddedEmbedding) -> Value:
    pooled = plan.input("pooled", branches, 1, 1, added.pooled_width, steady=True)
    sizes = plan.input("sizes", branches, SIZE_NUMBERS, 1, steady=True)
    x = timestep_embedding(plan.root.add_time_proj, sizes, added.number_width)
    x = call("reshape", x, shape=(branches, 1, 1, SIZE_NUMBERS * added.number_width))
    return call("concat", pooled, x, axis=-1)


def down(w: Scope, x: Value, conditions: Conditions, c: Unet) -> list[Value]:
    """Run the way down. Return the input and each layer's output, all of which the way up reads again."""
    skips = [x]
    for depth, resolution in enumerate(c.resolutions):
        for index in range(c.layers):
            x = resnet(w[depth].resnets[index], x, resolution.channels, c.norm, conditions.time)
            if resolution.attends_down:
                x = transformer(w[depth].attentions[index], x, conditions.context, resolution, c)
            skips.append(x)
        if depth < len(c.resolutions) - 1:
            x = conv(w[depth].downsamplers[0].conv, x, x.width, stride=2)
            skips.append(x)
    return skips


def middle(w: Scope, x: Value, conditions: Conditions, c: Unet) -> Value:
    x = resnet(w.resnets[0], x, x.width, c.norm, conditions.time)
    x = transformer(w.attentions[0], x, conditions.context, c.resolutions[-1], c)
    return resnet(w.resnets[1], x, x.width, c.norm, conditions.time)


def up(w: Scope, x: Value, skips: list[Value], conditions: Conditions, c: Unet) -> Value:
    """Run the way up, on which each layer takes one of the `skips`, from the last."""
    for depth, resolution in enumerate(reversed(c.resolutions)):
        for index in range(c.layers + 1):
            x = call("concat", x, skips.pop(), axis=-1)
            x = resnet(w[depth].resnets[index], x, resolution.channels, c.norm, conditions.time)
            if resolution.attends_up:
                x = transformer(w[depth].attentions[index], x, conditions.context, resolution, c)
        if skips:
            next_size = skips[-1].shape[1:3]  # which is not quite double where a side was odd
            x = conv(w[depth].upsamplers[0].conv, upsample(x, next_size), x.width)
    return x


def transformer(w: Scope, entry: Value, context: Value, resolution: Resolution, c: Unet) -> Value:
    norm = GroupNorm(c.norm.groups, GROUP_NORM_EPS)
    x = project(w.proj_in, norm(w.norm, entry), c)
    for index in range(resolution.transformer_blocks):
        x = transformer_block(w.transformer_blocks[index], x, context, resolution.heads)
    return entry + project(w.proj_out, x, c)


def transformer_block(w: Scope, x: Value, context: Value, heads: int) -> Value:
    normed = layer_norm(w.norm1, x, LAYER_NORM_EPS)
    x = x + named("attention_out", attention(w.attn1, normed, normed, heads, "heads"))
    normed = layer_norm(w.norm2, x, LAYER_NORM_EPS)
    x = x + named("cross_attention_out", attention(w.attn2, normed, context, heads, "cross_heads"))
    x = x + named("mlp_out", feed_forward(w.ff.net, layer_norm(w.norm3, x, LAYER_NORM_EPS)))
    return named("residual", x)


def project(w: Scope, x: Value, c: Unet) -> Value:
    return linear(w, x, x.width, bias=True) if c.linear_projections else conv(w, x, x.width, size=1)


def attention(w: Scope, x: Value, attended: Value, heads: int, kind: LayerPond) -> Value:
    """Let every pixel see all that is `attended`: the picture itself, or the prompt."""
    q = linear(w.to_q, x, x.width)
    k = linear(w.to_k, attended, x.width)
    v = linear(w.to_v, attended, x.width)
    head_width = x.width // heads
    mixed = named(kind, unmasked(w, q, k, v, head_width), head_width=head_width)
    return linear(w.to_out[0], mixed, x.width, bias=True)


def feed_forward(w: Scope, x: Value) -> Value:
    gated = call("geglu", linear(w[0].proj, x, 8 * x.width, bias=True))
    return linear(w[2], gated, x.width, bias=True)
