"""The single-stream transformer, as three plans over the same blocks.

The prefix cannot see the target and is modulated at t = 0. So `prefix_plan` caches its keys and values once, and
`step_plan` runs only the target, with one row and cache slot per guidance branch. `whole_plan` runs both together.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from jiuzhang_cli.engine.builder import Builder, Scope, Value, call
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.models.config import MOST_LAYERS, Config, stored_dtype
from jiuzhang_cli.models.layers import (
    appended,
    kv_cache,
    linear,
    one_plus,
    rms_norm,
    rope_frequencies,
    silu,
    split,
    swiglu,
    timestep_embedding,
)
from jiuzhang_cli.models.qwen_image.sequence import Grid, TokenSequence

TIME_WIDTH = 256

# How a layer's queries, keys and values are mixed.
Mix = Callable[[Scope, Value, Value, Value], Value]


class Modulation(NamedTuple):
    attention_scale: Value
    attention_gate: Value
    mlp_scale: Value
    mlp_gate: Value


@dataclass(frozen=True)
class Transformer:
    channels: int
    feature_width: int
    layers: int
    heads: int
    head_width: int
    mlp_ratio: int
    rope_widths: tuple[int, ...]
    eps: float
    dtype: str

    @classmethod
    def read(cls, config: Config) -> "Transformer":
        channels, head_width = config.size("in_channels", 64), config.size("attention_head_dim", 128, 4096)
        config.insist(patch_size=1, causal_condition=True, out_channels=channels, quantization_config=None)
        rope_widths = config.items("axes_dims_rope", int, (16, 56, 56))
        if len(rope_widths) != 3 or sum(rope_widths) != head_width or any(w < 2 or w % 2 for w in rope_widths):
            raise config.fault(f"axes_dims_rope must be three even widths that add up to {head_width}")
        return cls(
            channels=channels,
            feature_width=config.size("context_in_dim", 4096),
            layers=config.size("num_layers", 32, MOST_LAYERS),
            heads=config.size("num_attention_heads", 32),
            head_width=head_width,
            mlp_ratio=config.size("mlp_ratio", 3),
            rope_widths=rope_widths,
            eps=config.positive("eps", 1e-6),
            dtype=stored_dtype(config, "bfloat16"),
        )

    @property
    def width(self) -> int:
        return self.heads * self.head_width

    def prefix_plan(self, prefix: TokenSequence, slots: int, positions: int) -> Plan:
        plan = Builder("prefix", "transformer", self.dtype, slots=slots, positions=positions)
        w, rows = plan.root, plan.input("rows", 1, 2, dtype="int64")

        def mix(at: Scope, q: Value, k: Value, v: Value) -> Value:
            appended(kv_cache(at, rows, self.heads, self.head_width), k, v)
            return call("attention", q, k, v, at=at, head_width=self.head_width, segments=prefix.images)

        x, time = self._embed_prefix(plan, prefix), embed_time(w.time_text_embed, plan.input("time", 1, 1), self)
        blocks(w, x, modulate(w, time, self), plan.input("positions", 1, len(prefix), 3, dtype="int64"), mix, self)
        return plan.finish()

    def step_plan(self, tokens: int, slots: int, positions: int) -> Plan:
        plan = Builder("denoise", "transformer", self.dtype, slots=slots, positions=positions)
        w, rows = plan.root, plan.input("rows", slots, 2, dtype="int64")

        def mix(at: Scope, q: Value, k: Value, v: Value) -> Value:
            return call("prefixed_attention", q, k, v, *kv_cache(at, rows, self.heads, self.head_width), at=at)

        x = linear(w.img_in, plan.input("latents", 1, tokens, self.channels), self.width)
        x = call("concat", *[x] * slots, axis=0) if slots > 1 else x
        time = embed_time(w.time_text_embed, plan.input("time", 1, 1), self)
        x = blocks(w, x, modulate(w, time, self), plan.input("positions", slots, tokens, 3, dtype="int64"), mix, self)
        return plan.finish(velocity=project_out(w, x, time, self))

    def whole_plan(self, prefix: TokenSequence, target: Grid) -> Plan:
        """`time` has a row for the prefix and a row for the target, and `is_target` picks one for each token."""
        plan, whole = Builder("denoise", "transformer", self.dtype), prefix.then(target)
        w, is_target = plan.root, plan.input("is_target", 1, len(whole), dtype="int64")

        def mix(at: Scope, q: Value, k: Value, v: Value) -> Value:
            return call("attention", q, k, v, at=at, head_width=self.head_width, segments=whole.images)

        latents = linear(w.img_in, plan.input("latents", 1, len(whole) - len(prefix), self.channels), self.width)
        x = call("concat", self._embed_prefix(plan, prefix), latents, at=w.whole_sequence, axis=1)
        times = embed_time(w.time_text_embed, plan.input("time", 2, 1), self)
        modulation = Modulation(*(call("embedding", is_target, rows) for rows in modulate(w, times, self)))
        x = blocks(w, x, modulation, plan.input("positions", 1, len(whole), 3, dtype="int64"), mix, self)
        x, time = call("take", x, axis=1, start=len(prefix), end=None), call("take", times, axis=0, start=1, end=None)
        return plan.finish(velocity=project_out(w, x, time, self))

    def _embed_prefix(self, plan: Builder, prefix: TokenSequence) -> Value:
        w = plan.root
        text = project_text(w.txt_in, plan.input("features", 1, prefix.text_tokens, self.feature_width), self)
        if not prefix.grids:
            return text
        images = linear(w.img_in, plan.input("references", 1, prefix.image_tokens, self.channels), self.width)
        return prefix.interleaved(w.sequence, text, images)


def project_text(w: Scope, x: Value, c: Transformer) -> Value:
    x = call("rms_norm", x, one_plus(w.text_norm.weight(c.feature_width)), at=w.text_norm, eps=c.eps)
    return linear(w.out_layer, call("gelu", linear(w.in_layer, x, c.width), approximate="tanh"), c.width)


def embed_time(w: Scope, timestep: Value, c: Transformer) -> Value:
    """`timestep` runs from 1000 to 0. Both readers of the embedding take it through SiLU, so that is done here."""
    x = timestep_embedding(w.time_proj, timestep, TIME_WIDTH)
    x = silu(linear(w.timestep_embedder.linear_1, x, c.width))
    return silu(linear(w.timestep_embedder.linear_2, x, c.width))


def modulate(w: Scope, time: Value, c: Transformer) -> Modulation:
    """One projection serves every layer."""
    scale1, gate1, scale2, gate2 = split(linear(w.modulation[1], time, 4 * c.width), 4)
    return Modulation(one_plus(scale1), call("tanh", gate1), one_plus(scale2), call("tanh", gate2))


def blocks(w: Scope, x: Value, modulation: Modulation, positions: Value, mix: Mix, c: Transformer) -> Value:
    frequencies = tuple(frequency for width in c.rope_widths for frequency in rope_frequencies(10000, width))
    axes = tuple(axis for axis, width in enumerate(c.rope_widths) for _ in range(width // 2))
    angles = call("sinusoids", positions, at=w.pos_embed, frequencies=frequencies, axes=axes)
    for layer in range(c.layers):
        x = block(w.transformer_blocks[layer], x, angles, modulation, mix, c)
    return x


def block(w: Scope, x: Value, angles: Value, m: Modulation, mix: Mix, c: Transformer) -> Value:
    x = x + m.attention_gate * attention(w.attn, modulated(w.img_norm1, x, m.attention_scale, c), angles, mix, c)
    return x + m.mlp_gate * mlp(w.img_mlp, modulated(w.img_norm2, x, m.mlp_scale, c), c)


def modulated(w: Scope, x: Value, scale: Value, c: Transformer) -> Value:
    return call("layer_norm", x, at=w, eps=c.eps) * scale


def attention(w: Scope, x: Value, angles: Value, mix: Mix, c: Transformer) -> Value:
    q = call("rope", rms_norm(w.norm_q, linear(w.to_q, x, c.width), c.eps, c.head_width), angles, pairing="neighbours")
    k = call("rope", rms_norm(w.norm_k, linear(w.to_k, x, c.width), c.eps, c.head_width), angles, pairing="neighbours")
    return linear(w.to_out[0], mix(w, q, k, linear(w.to_v, x, c.width)), c.width)


def mlp(w: Scope, x: Value, c: Transformer) -> Value:
    return swiglu(w.gate_layer, w.proj, w.out, x, c.mlp_ratio * c.width)


def project_out(w: Scope, x: Value, time: Value, c: Transformer) -> Value:
    return linear(
        w.proj_out, modulated(w.norm_out, x, one_plus(linear(w.norm_out.linear, time, c.width)), c), c.channels
    )
