"""The usual decoder: one definition for every family, for prefill and decode, and for text encoders.

In the functions that build a plan, `w` is a scope in the checkpoint, `x` the hidden states and `c` the configuration.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Literal

from jiuzhang_cli.engine.builder import Scope, Value, call, named
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.models.attention_rules import AttentionRule, Cached
from jiuzhang_cli.models.config import MOST_LAYERS, WIDEST_HEAD, Config, stored_dtype
from jiuzhang_cli.models.experts import Experts, expert_storage, routed_experts
from jiuzhang_cli.models.layers import embedding, gated_mlp, linear, rms_norm, silu, sinusoids, split
from jiuzhang_cli.models.rotary import LongRope, QueryGrowth, read_rotary, rope_section
from jiuzhang_cli.models.storage import HEAD, Storage, resolve_tying
from jiuzhang_cli.models.text import IS_LONG, Sizes, refuse_shared_switches, text_plan, wanted_tokens

# What transformers' config classes start from, where a config leaves a size out.
USUAL_SIZES = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}


@dataclass(frozen=True)
class Decoder:
    vocabulary: int
    width: int
    inner: int  # the width inside the MLP
    layers: int
    heads: int
    kv_heads: int
    head_width: int
    context: int
    eps: float
    frequencies: tuple[float, ...]  # RoPE's
    rope_scale: float
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    tied: bool  # whether the embedding table is also the output head
    dtype: str
    qk_norm: Literal["before_rope", "after_rope"] | None = None
    windows: tuple[int | None, ...] = ()  # by layer: how many tokens a query sees, itself included
    experts: tuple[Experts | None, ...] = ()  # by layer
    fused_projections: bool = False  # whether q, k and v are one matrix, and a shared expert's gate and up another
    stacked_projections: bool = False  # whether one matrix has all of q, then k, then v, and another gate and then up
    has_sinks: bool = False  # whether each head has one more logit in its softmax
    long_rope: LongRope | None = None
    query_growth: QueryGrowth | None = None
    storage: Storage = Storage(unread=("*.rotary_emb.inv_freq", HEAD))

    @classmethod
    def read(cls, config: Config, rotated: float = 1) -> "Decoder":
        """Read the usual keys. A family supplies its own defaults first, and makes its changes afterwards.

        `rotated` is the share of each head that RoPE turns.
        """
        refuse_shared_switches(config)
        config.insist(hidden_act="silu", rope_interleaved=False)
        if "partial_rotary_factor" not in rope_section(config):
            config.insist(partial_rotary_factor=rotated)
        width = config.size("hidden_size")
        heads = config.size("num_attention_heads")
        kv_heads = config.size("num_key_value_heads", heads)
        head_width = config.size("head_dim", width // heads, WIDEST_HEAD)
        if heads % kv_heads:
            raise config.fault(f"num_key_value_heads is {kv_heads}, which does not divide {heads} attention heads")
        rotated_width = int(head_width * min(rotated, 1))
        if rotated_width % 2 or not rotated_width or rotated > 1:
            raise config.fault(f"head_dim is {head_width}, and the part that RoPE turns must be of an even width")
        context = config.size("max_position_embeddings", 2048)
        rotary = read_rotary(config, rotated_width, context, rotated)
        attention_bias = config.get("attention_bias", bool, False)
        return cls(
            vocabulary=config.size("vocab_size"),
            width=width,
            inner=config.size("intermediate_size"),
            layers=config.size("num_hidden_layers", most=MOST_LAYERS),
            heads=heads,
            kv_heads=kv_heads,
            head_width=head_width,
            context=context,
            eps=config.positive("rms_norm_eps", 1e-6),
            frequencies=rotary.frequencies,
            rope_scale=rotary.scale,
            qkv_bias=attention_bias,
            output_bias=attention_bias,
            mlp_bias=config.get("mlp_bias", bool, False),
            tied=config.get("tie_word_embeddings", bool, False),
            dtype=stored_dtype(config),
        )

    def for_tensors(self, names: Collection[str]) -> "Decoder":
        storage = self.storage
        if "norm.weight" in names:  # saved without the head's wrapper, which is what adds `model.` to the names
            storage = storage._replace(renamed={name: f"model.{name}" for name in names if name != HEAD})
        tied, storage = resolve_tying(self.tied, storage, names, "model.embed_tokens.weight")
        stored_as = expert_storage(names)
        experts = tuple(layer and layer._replace(storage=stored_as) for layer in self.experts)
        return replace(self, tied=tied, storage=storage, experts=experts)

    def layer_experts(self, layer: int) -> Experts | None:
        return self.experts[layer] if self.experts else None

    def plan(self, sizes: Sizes) -> Plan:
        plan, inputs = text_plan(sizes, self.dtype, position_axes=1)
        w = plan.root
        x = embedding(w.model.embed_tokens, inputs.ids, self.vocabulary, self.width)
        angles = rotary(w.model, inputs.positions, self)
        query_angles = rotary_for_queries(w.model, inputs.positions, self) or angles
        attend = Cached(inputs.cache_rows, self.has_sinks)
        for layer in range(self.layers):
            x = block(w.model.layers[layer], x, angles, attend, self, layer, query_angles)
        x = rms_norm(w.model.norm, wanted_tokens(w.model, x, inputs), self.eps)
        head = w.model.embed_tokens if self.tied else w.lm_head
        return plan.finish(logits=call("linear", x, head.weight(self.vocabulary, self.width)))


@dataclass(frozen=True)
class AroundDecoder:
    """An architecture that builds a plan of its own from a `Decoder`'s layers, and has that decoder's sizes."""

    decoder: Decoder

    @property
    def vocabulary(self) -> int:
        return self.decoder.vocabulary

    @property
    def context(self) -> int:
        return self.decoder.context

    @property
    def width(self) -> int:
        return self.decoder.width

    @property
    def storage(self) -> Storage:
        return self.decoder.storage


def rotary(w: Scope, positions: Value, c: Decoder, axes: tuple[int, ...] = ()) -> Value:
    """Compute RoPE's cosines and sines. With LongRoPE, that declares the input which chooses their frequencies."""
    if c.long_rope is None:
        return sinusoids(w.rotary_emb, positions, c.frequencies, axes, c.rope_scale)
    is_long = positions.builder.input(IS_LONG, 1, "tokens", dtype="int64")
    both = c.frequencies + c.long_rope.frequencies
    axes = (0,) * len(c.frequencies)
    return call("sinusoids", positions, is_long, at=w.rotary_emb, frequencies=both, axes=axes, scale=c.rope_scale)


def rotary_for_queries(w: Scope, positions: Value, c: Decoder) -> Value | None:
    """Compute cosines and sines that also apply any growth of the queries, which then needs no step in each layer."""
    if c.query_growth is None:
        return None
    rate, period = c.query_growth
    return call(
        "sinusoids",
        positions,
        at=w.rotary_emb.queries,
        frequencies=c.frequencies,
        axes=(0,) * len(c.frequencies),
        scale=c.rope_scale,
        growth=rate,
        period=period,
    )


def block(
    w: Scope, x: Value, angles: Value, attend: AttentionRule, c: Decoder, layer: int, query_angles: Value | None = None
) -> Value:
    window = c.windows[layer] if c.windows else None
    normed = rms_norm(w.input_layernorm, x, c.eps)
    x = x + named("attention_out", attention(w.self_attn, normed, angles, attend, c, window, query_angles))
    normed = rms_norm(w.post_attention_layernorm, x, c.eps)
    experts = c.layer_experts(layer)
    fed = mixture(w.mlp, normed, c, experts) if experts else dense_mlp(w.mlp, normed, c)
    return named("residual", x + named("mlp_out", fed))


def attention(
    w: Scope,
    x: Value,
    angles: Value,
    attend: AttentionRule,
    c: Decoder,
    window: int | None,
    query_angles: Value | None = None,
) -> Value:
    q, k, v = qkv(w, x, c)
    if c.qk_norm == "before_rope":
        q = rms_norm(w.q_norm, q, c.eps, c.head_width)
        k = rms_norm(w.k_norm, k, c.eps, c.head_width)
    partly: dict[str, Any] = {"head_width": c.head_width} if angles.width < c.head_width else {}
    q = call("rope", q, query_angles or angles, pairing="halves", **partly)
    k = call("rope", k, angles, pairing="halves", **partly)
    if c.qk_norm == "after_rope":
        q = rms_norm(w.query_layernorm, q, c.eps, c.head_width)
        k = rms_norm(w.key_layernorm, k, c.eps, c.head_width)
    mixed = named("heads", attend(w, q, k, v, c.head_width, window), head_width=c.head_width)
    return linear(w.o_proj, mixed, c.width, c.output_bias)


def qkv(w: Scope, x: Value, c: Decoder) -> tuple[Value, Value, Value]:
    if c.fused_projections:
        return fused_qkv(w.qkv_proj, x, c)
    if c.stacked_projections:
        return stacked_qkv(w.qkv_proj, x, c)
    q = linear(w.q_proj, x, c.heads * c.head_width, c.qkv_bias)
    k = linear(w.k_proj, x, c.kv_heads * c.head_width, c.qkv_bias)
    v = linear(w.v_proj, x, c.kv_heads * c.head_width, c.qkv_bias)
    return q, k, v


def stacked_qkv(w: Scope, x: Value, c: Decoder) -> tuple[Value, Value, Value]:
    key_start = c.heads * c.head_width
    value_start = key_start + c.kv_heads * c.head_width
    end = value_start + c.kv_heads * c.head_width
    stacked = linear(w, x, end, c.qkv_bias)
    q = call("take", stacked, at=w.q, axis=-1, start=0, end=key_start)
    k = call("take", stacked, at=w.k, axis=-1, start=key_start, end=value_start)
    v = call("take", stacked, at=w.v, axis=-1, start=value_start, end=end)
    return q, k, v


def fused_qkv(w: Scope, x: Value, c: Decoder) -> tuple[Value, Value, Value]:
    """Project with a matrix that has a group of rows for each KV head: its queries, its key and its value."""
    key_start = c.heads // c.kv_heads * c.head_width
    value_start = key_start + c.head_width
    group_width = value_start + c.head_width
    fused = linear(w, x, c.kv_heads * group_width, c.qkv_bias)
    q = call("take_per_group", fused, at=w.q, groups=c.kv_heads, start=0, end=key_start)
    k = call("take_per_group", fused, at=w.k, groups=c.kv_heads, start=key_start, end=value_start)
    v = call("take_per_group", fused, at=w.v, groups=c.kv_heads, start=value_start, end=group_width)
    return q, k, v


def fused_mlp(w: Scope, x: Value, inner: int) -> Value:
    up, gate = split(linear(w.gate_and_up_proj, x, 2 * inner), 2)
    return linear(w.down_proj, silu(gate) * up, x.width)


def dense_mlp(w: Scope, x: Value, c: Decoder) -> Value:
    if not c.stacked_projections:
        return mlp(w, x, c.inner, c.mlp_bias)
    gated = call("swiglu", linear(w.gate_up_proj, x, 2 * c.inner, c.mlp_bias))
    return linear(w.down_proj, gated, x.width, c.mlp_bias)


def mlp(w: Scope, x: Value, inner: int, bias: bool) -> Value:
    return gated_mlp(w.gate_proj, w.up_proj, w.down_proj, x, inner, bias=bias)


def mixture(w: Scope, x: Value, c: Decoder, experts: Experts) -> Value:
    routed = routed_experts(w.experts, x, linear(w[experts.router], x, experts.total, experts.biased), experts)
    if not experts.shared:
        return routed
    inner = experts.shared * c.inner
    shared = fused_mlp(w.shared_mlp, x, inner) if c.fused_projections else mlp(w.shared_mlp, x, inner, bias=False)
    return routed + shared
