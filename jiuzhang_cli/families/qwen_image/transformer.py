"""The single-stream transformer, as three plans over the same blocks.

The prefix cannot see the target and is modulated at t = 0. So `prefix_plan` caches its keys and values once, and
`step_plan` runs only the target, with one row and cache slot per guidance branch. `whole_plan` runs both together.
"""

from dataclasses import dataclass
from typing import NamedTuple

from jiuzhang_cli.engine.builder import Builder, Scope, Value, call, named
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.models.attention_rules import AttentionRule, Prefixed, Segmented
from jiuzhang_cli.models.config import MOST_LAYERS, WIDEST_HEAD, Config, stored_dtype
from jiuzhang_cli.models.layers import (
    DENOISER_PREFIX,
    DENOISER_STEP,
    for_each_branch,
    gated_mlp,
    linear,
    one_plus,
    plain_mlp,
    rms_norm,
    slot_table,
    split,
    tanh_gelu,
)
from jiuzhang_cli.models.picture_layers import Grid, embed_time, read_axis_widths, scaled_norm
from jiuzhang_cli.models.rotary import axial_rotary
from jiuzhang_cli.models.token_sequence import TokenSequence

ROPE_THETA = 10_000


class Modulation(NamedTuple):
    """What the timestep does to each block."""

    attention_scale: Value
    attention_gate: Value
    mlp_scale: Value
    mlp_gate: Value


@dataclass(frozen=True)
class Transformer:
    channels: int
    feature_width: int  # the text encoder's width
    layers: int
    heads: int
    head_width: int
    mlp_ratio: int
    rope_widths: tuple[int, ...]  # how much of a head each position axis turns
    eps: float
    dtype: str

    @classmethod
    def read(cls, config: Config) -> "Transformer":
        channels = config.size("in_channels", 64)
        head_width = config.size("attention_head_dim", 128, WIDEST_HEAD)
        config.insist(patch_size=1, causal_condition=True, out_channels=channels, quantization_config=None)
        return cls(
            channels=channels,
            feature_width=config.size("context_in_dim", 4096),
            layers=config.size("num_layers", 32, MOST_LAYERS),
            heads=config.size("num_attention_heads", 32),
            head_width=head_width,
            mlp_ratio=config.size("mlp_ratio", 3),
            rope_widths=read_axis_widths(config, (16, 56, 56), head_width),
            eps=config.positive("eps", 1e-6),
            dtype=stored_dtype(config, "bfloat16"),
        )

    @property
    def width(self) -> int:
        return self.heads * self.head_width

    def prefix_plan(self, prefix: TokenSequence, slots: int, positions: int) -> Plan:
        """Plan the filling of one slot of caches that have this many `slots` and `positions`.

        The plan has no output. One for text alone also runs any shorter text.
        """
        lengths = {"text": prefix.text_tokens, "tokens": len(prefix)}
        plan = Builder("prefix", "transformer", self.dtype, traits=DENOISER_PREFIX, **lengths)
        w = plan.root
        attend = Segmented(prefix.images, slot_table(plan, 1, slots, positions))
        x = self._embed_prefix(plan, prefix, "text")
        time = embed_time(w.time_text_embed, plan.input("time", 1, 1), self.width)
        modulation = modulate(w, time, self)
        blocks(w, x, modulation, plan.input("positions", 1, "tokens", 3, dtype="int64"), attend, self)
        return plan.finish()

    def step_plan(self, tokens: int, slots: int, positions: int) -> Plan:
        """Plan one denoising step, which gives the velocities of a target of `tokens` after each slot's prefix."""
        plan = Builder("denoise", "transformer", self.dtype, traits=DENOISER_STEP)
        w = plan.root
        attend = Prefixed(slot_table(plan, slots, slots, positions))
        x = linear(w.img_in, plan.input("latents", 1, tokens, self.channels), self.width)
        x = for_each_branch(x, slots)
        time = embed_time(w.time_text_embed, plan.input("time", 1, 1), self.width)
        modulation = modulate(w, time, self)
        x = blocks(w, x, modulation, plan.input("positions", slots, tokens, 3, dtype="int64"), attend, self)
        return plan.finish(velocity=project_out(w, x, time, self))

    def whole_plan(self, prefix: TokenSequence, target: Grid) -> Plan:
        """Plan one denoising step with no cache, over the prefix and the target together.

        `time` has a row for the prefix and a row for the target, and `is_target` picks one for each token.
        """
        plan = Builder("denoise", "transformer", self.dtype, traits=DENOISER_STEP)
        w = plan.root
        plan.prompt_tokens = len(prefix)
        whole = prefix.then(target)
        is_target = plan.input("is_target", 1, len(whole), dtype="int64")
        attend = Segmented(whole.images)
        latents = linear(w.img_in, plan.input("latents", 1, len(whole) - len(prefix), self.channels), self.width)
        x = call("concat", self._embed_prefix(plan, prefix, prefix.text_tokens), latents, at=w.whole_sequence, axis=1)
        both_times = embed_time(w.time_text_embed, plan.input("time", 2, 1), self.width)
        both_modulations = modulate(w, both_times, self)
        modulation = Modulation(*(call("embedding", is_target, both) for both in both_modulations))
        x = blocks(w, x, modulation, plan.input("positions", 1, len(whole), 3, dtype="int64"), attend, self)
        x = call("take", x, axis=1, start=len(prefix), end=None)
        target_time = call("take", both_times, axis=0, start=1, end=None)
        return plan.finish(velocity=project_out(w, x, target_time, self))

    def _embed_prefix(self, plan: Builder, prefix: TokenSequence, text_tokens: int | str) -> Value:
        w = plan.root
        text = project_text(w.txt_in, plan.input("features", 1, text_tokens, self.feature_width), self)
        if not prefix.grids:
            return text
        images = linear(w.img_in, plan.input("references", 1, prefix.image_tokens, self.channels), self.width)
        return prefix.interleaved(w.sequence, text, images)


def project_text(w: Scope, x: Value, c: Transformer) -> Value:
    x = call("rms_norm", x, one_plus(w.text_norm.weight(c.feature_width)), at=w.text_norm, eps=c.eps)
    return plain_mlp(w.in_layer, w.out_layer, x, c.width, c.width, tanh_gelu, bias=False)


def modulate(w: Scope, time: Value, c: Transformer) -> Modulation:
    """Turn the time into the sublayers' scales and gates. One projection serves every layer."""
    attention_scale, attention_gate, mlp_scale, mlp_gate = split(linear(w.modulation[1], time, 4 * c.width), 4)
    return Modulation(
        attention_scale=one_plus(attention_scale),
        attention_gate=call("tanh", attention_gate),
        mlp_scale=one_plus(mlp_scale),
        mlp_gate=call("tanh", mlp_gate),
    )


def blocks(
    w: Scope, x: Value, modulation: Modulation, positions: Value, attend: AttentionRule, c: Transformer
) -> Value:
    angles = axial_rotary(w.pos_embed, positions, c.rope_widths, ROPE_THETA)
    for layer in range(c.layers):
        x = block(w.transformer_blocks[layer], x, angles, modulation, attend, c)
    return x


def block(w: Scope, x: Value, angles: Value, modulation: Modulation, attend: AttentionRule, c: Transformer) -> Value:
    normed = scaled_norm(w.img_norm1, x, modulation.attention_scale, c.eps)
    x = x + named("attention_out", modulation.attention_gate * attention(w.attn, normed, angles, attend, c))
    normed = scaled_norm(w.img_norm2, x, modulation.mlp_scale, c.eps)
    x = x + named("mlp_out", modulation.mlp_gate * mlp(w.img_mlp, normed, c))
    return named("residual", x)


def attention(w: Scope, x: Value, angles: Value, attend: AttentionRule, c: Transformer) -> Value:
    q = rms_norm(w.norm_q, linear(w.to_q, x, c.width), c.eps, c.head_width)
    q = call("rope", q, angles, pairing="neighbours")
    k = rms_norm(w.norm_k, linear(w.to_k, x, c.width), c.eps, c.head_width)
    k = call("rope", k, angles, pairing="neighbours")
    v = linear(w.to_v, x, c.width)
    mixed = named("heads", attend(w, q, k, v, c.head_width), head_width=c.head_width)
    return linear(w.to_out[0], mixed, c.width)


def mlp(w: Scope, x: Value, c: Transformer) -> Value:
    return gated_mlp(w.gate_layer, w.proj, w.out, x, c.mlp_ratio * c.width)


def project_out(w: Scope, x: Value, time: Value, c: Transformer) -> Value:
    scale = one_plus(linear(w.norm_out.linear, time, c.width))
    return linear(w.proj_out, scaled_norm(w.norm_out, x, scale, c.eps), c.channels)
