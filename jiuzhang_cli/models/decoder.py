"""The Llama-style decoder: one definition for prefill, decode and the text encoders of image models."""

from dataclasses import dataclass

from jiuzhang_cli.engine.builder import Builder, Scope, Value, call
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.models.config import MOST_LAYERS, Config, stored_dtype
from jiuzhang_cli.models.layers import appended, kv_cache, linear, rms_norm, rope_frequencies, swiglu


@dataclass(frozen=True)
class Decoder:
    vocabulary: int
    width: int
    inner: int
    layers: int
    heads: int
    kv_heads: int
    head_width: int
    context: int
    eps: float
    frequencies: tuple[float, ...]
    qk_norm: bool
    attention_bias: bool
    mlp_bias: bool
    tied: bool
    dtype: str

    @classmethod
    def read(cls, config: Config, qk_norm: bool = False) -> "Decoder":
        config.insist(hidden_act="silu", partial_rotary_factor=1, rope_interleaved=False, quantization_config=None)
        width, heads = config.size("hidden_size"), config.size("num_attention_heads")
        kv_heads, head_width = config.size("num_key_value_heads", heads), config.size("head_dim", width // heads, 4096)
        if heads % kv_heads or head_width % 2:
            raise config.fault(f"{heads} heads of width {head_width} cannot share {kv_heads} rotary key heads")
        rope = rope_section(config)
        rope.insist(rope_type="default", type="default", partial_rotary_factor=1)
        return cls(
            vocabulary=config.size("vocab_size"),
            width=width,
            inner=config.size("intermediate_size"),
            layers=config.size("num_hidden_layers", most=MOST_LAYERS),
            heads=heads,
            kv_heads=kv_heads,
            head_width=head_width,
            context=config.size("max_position_embeddings", 2048),
            eps=config.positive("rms_norm_eps", 1e-6),
            frequencies=rope_frequencies(rope.positive("rope_theta", config.positive("rope_theta", 1e4)), head_width),
            qk_norm=qk_norm,
            attention_bias=config.get("attention_bias", bool, False),
            mlp_bias=config.get("mlp_bias", bool, False),
            tied=config.get("tie_word_embeddings", bool, False),
            dtype=stored_dtype(config),
        )

    @property
    def unread(self) -> tuple[str, ...]:
        """Shipped tensors that the plan knowingly leaves alone."""
        return ("*.rotary_emb.inv_freq", *(["lm_head.weight"] if self.tied else []))

    def plan(self, tokens: int, positions: int, rows: int = 1) -> Plan:
        """Takes up to `tokens` new tokens in each of `rows` caches, and gives the logits after the last."""
        plan = Builder("text", "text", self.dtype, rows=rows, tokens=tokens, slots=rows, positions=positions)
        w, cache_rows = plan.root, plan.input("rows", "rows", 2, dtype="int64")
        x = embed(w.model, plan.input("ids", "rows", "tokens", dtype="int64"), self)
        angles = rotary(w.model, plan.input("positions", "rows", "tokens", 1, dtype="int64"), self)
        for layer in range(self.layers):
            x = block(w.model.layers[layer], x, angles, cache_rows, self)
        x = rms_norm(w.model.norm, call("take", x, at=w.model.last_token, axis=1, start=-1, end=None), self.eps)
        head = w.model.embed_tokens if self.tied else w.lm_head
        return plan.finish(logits=call("linear", x, head.weight(self.vocabulary, self.width)))


def rope_section(config: Config) -> Config:
    return config.section("rope_scaling" if "rope_scaling" in config else "rope_parameters")


def embed(w: Scope, ids: Value, c: Decoder) -> Value:
    return call("embedding", ids, w.embed_tokens.weight(c.vocabulary, c.width), at=w.embed_tokens)


def rotary(w: Scope, positions: Value, c: Decoder, axes: tuple[int, ...] = ()) -> Value:
    return call(
        "sinusoids", positions, at=w.rotary_emb, frequencies=c.frequencies, axes=axes or (0,) * len(c.frequencies)
    )


def block(w: Scope, x: Value, angles: Value, cache_rows: Value | None, c: Decoder) -> Value:
    x = x + attention(w.self_attn, rms_norm(w.input_layernorm, x, c.eps), angles, cache_rows, c)
    return x + mlp(w.mlp, rms_norm(w.post_attention_layernorm, x, c.eps), c)


def attention(w: Scope, x: Value, angles: Value, cache_rows: Value | None, c: Decoder) -> Value:
    q = linear(w.q_proj, x, c.heads * c.head_width, c.attention_bias)
    k = linear(w.k_proj, x, c.kv_heads * c.head_width, c.attention_bias)
    v = linear(w.v_proj, x, c.kv_heads * c.head_width, c.attention_bias)
    if c.qk_norm:
        q, k = rms_norm(w.q_norm, q, c.eps, c.head_width), rms_norm(w.k_norm, k, c.eps, c.head_width)
    q, k = call("rope", q, angles, pairing="halves"), call("rope", k, angles, pairing="halves")
    if cache_rows is None:
        mixed = call("attention", q, k, v, at=w, head_width=c.head_width, segments=())
    else:
        mixed = call("cached_attention", q, *appended(kv_cache(w, cache_rows, c.kv_heads, c.head_width), k, v), at=w)
    return linear(w.o_proj, mixed, c.width, c.attention_bias)


def mlp(w: Scope, x: Value, c: Decoder) -> Value:
    return swiglu(w.gate_proj, w.up_proj, w.down_proj, x, c.inner, c.mlp_bias)
