"""CLIP's text encoder."""

from dataclasses import dataclass

from jiuzhang_cli.engine.builder import Builder, Scope, Value, call
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.models.config import MOST_LAYERS, Config, stored_dtype
from jiuzhang_cli.models.layers import embedding, layer_norm, linear

CONTEXT = 77


@dataclass(frozen=True)
class Clip:
    vocabulary: int
    width: int
    inner: int
    layers: int
    heads: int
    activation: str
    eps: float
    dtype: str

    unread = ("text_model.embeddings.position_ids",)

    @classmethod
    def read(cls, config: Config) -> "Clip":
        config.insist(model_type="clip_text_model", max_position_embeddings=CONTEXT, quantization_config=None)
        width, heads = config.size("hidden_size", 512), config.size("num_attention_heads", 8)
        activation = config.get("hidden_act", str, "quick_gelu")
        if activation not in ("quick_gelu", "gelu") or width % heads:
            raise config.fault(f"hidden_act = {activation!r} with {heads} heads over width {width} is not supported")
        return cls(
            vocabulary=config.size("vocab_size", 49408),
            width=width,
            inner=config.size("intermediate_size", 2048),
            layers=config.size("num_hidden_layers", 12, MOST_LAYERS),
            heads=heads,
            activation=activation,
            eps=config.positive("layer_norm_eps", 1e-5),
            dtype=stored_dtype(config),
        )

    def plan(self, chunks: int) -> Plan:
        plan = Builder("text_encoder", "text_encoder", self.dtype)
        w, ids = plan.root.text_model, plan.input("ids", chunks, CONTEXT, dtype="int64")
        x = embedding(w.embeddings.token_embedding, ids, self.vocabulary, self.width)
        x = x + w.embeddings.position_embedding.weight(CONTEXT, self.width)
        for layer in range(self.layers):
            x = block(w.encoder.layers[layer], x, self)
        return plan.finish(features=layer_norm(w.final_layer_norm, x, self.eps))


def block(w: Scope, x: Value, c: Clip) -> Value:
    x = x + attention(w.self_attn, layer_norm(w.layer_norm1, x, c.eps), c)
    return x + mlp(w.mlp, layer_norm(w.layer_norm2, x, c.eps), c)


def attention(w: Scope, x: Value, c: Clip) -> Value:
    q, k, v = (linear(projection, x, c.width, bias=True) for projection in (w.q_proj, w.k_proj, w.v_proj))
    mixed = call("attention", q, k, v, at=w, head_width=c.width // c.heads, segments=())
    return linear(w.out_proj, mixed, c.width, bias=True)


def mlp(w: Scope, x: Value, c: Clip) -> Value:
    x = linear(w.fc1, x, c.inner, bias=True)
    x = call("quick_gelu", x) if c.activation == "quick_gelu" else call("gelu", x, approximate="none")
    return linear(w.fc2, x, c.width, bias=True)
