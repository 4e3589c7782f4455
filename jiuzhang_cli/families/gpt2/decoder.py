"""GPT-2: learned positions, layer norms with biases, and one product for q, k and v."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from jiuzhang_cli.engine.builder import Scope, Value, call, named
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.models.attention_rules import AttentionRule, Cached
from jiuzhang_cli.models.config import MOST_LAYERS, Config, stored_dtype
from jiuzhang_cli.models.layers import embedding, layer_norm, linear, plain_mlp, split, tanh_gelu
from jiuzhang_cli.models.storage import HEAD, Storage, resolve_tying
from jiuzhang_cli.models.text import Sizes, refuse_shared_switches, refuse_windows, text_plan, wanted_tokens

STORAGE = Storage(
    unread=("*.attn.bias", "*.attn.masked_bias", HEAD),
    transposed=("*.c_*.weight",),
    prefix="transformer.",
)


@dataclass(frozen=True)
class Gpt2:
    vocabulary: int
    context: int
    width: int
    inner: int  # the width inside the MLP
    layers: int
    heads: int
    eps: float
    tied: bool  # whether the embedding table is also the output head
    dtype: str
    storage: Storage = STORAGE

    @classmethod
    def read(cls, config: Config) -> "Gpt2":
        config = config.with_aliases(hidden_size="n_embd", max_position_embeddings="n_positions")
        config = config.with_aliases(num_attention_heads="n_head", num_hidden_layers="n_layer")
        config.insist(activation_function="gelu_new", add_cross_attention=False)
        config.insist(scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False)
        width = config.size("n_embd", 768)
        heads = config.size("n_head", 12)
        if width % heads:
            raise config.fault(f"n_head is {heads}, which does not divide a width of {width}")
        context = config.size("n_positions", 1024)
        refuse_shared_switches(config)
        refuse_windows(config, context)
        return cls(
            vocabulary=config.size("vocab_size", 50257),
            context=context,
            width=width,
            inner=config.size("n_inner", 4 * width),
            layers=config.size("n_layer", 12, MOST_LAYERS),
            heads=heads,
            eps=config.positive("layer_norm_epsilon", 1e-5),
            tied=config.get("tie_word_embeddings", bool, True),
            dtype=stored_dtype(config),
            storage=STORAGE if config.get("transposed_matrices", bool, True) else STORAGE._replace(transposed=()),
        )

    def for_tensors(self, names: Collection[str]) -> "Gpt2":
        tied, storage = resolve_tying(self.tied, self.storage, names, "wte.weight")
        return replace(self, tied=tied, storage=storage)

    def plan(self, sizes: Sizes) -> Plan:
        plan, inputs = text_plan(sizes, self.dtype)
        w = plan.root
        x = embedding(w.wte, inputs.ids, self.vocabulary, self.width)
        x = x + embedding(w.wpe, inputs.positions, self.context, self.width)
        for layer in range(self.layers):
            x = block(w.h[layer], x, Cached(inputs.cache_rows), self)
        x = layer_norm(w.ln_f, wanted_tokens(w, x, inputs), self.eps)
        head = w.wte if self.tied else w.lm_head
        return plan.finish(logits=call("linear", x, head.weight(self.vocabulary, self.width)))


def block(w: Scope, x: Value, attend: AttentionRule, c: Gpt2) -> Value:
    x = x + named("attention_out", attention(w.attn, layer_norm(w.ln_1, x, c.eps), attend, c))
    x = x + named("mlp_out", mlp(w.mlp, layer_norm(w.ln_2, x, c.eps), c))
    return named("residual", x)


def attention(w: Scope, x: Value, attend: AttentionRule, c: Gpt2) -> Value:
    q, k, v = split(linear(w.c_attn, x, 3 * c.width, bias=True), 3)
    head_width = c.width // c.heads
    mixed = named("heads", attend(w, q, k, v, head_width), head_width=head_width)
    return linear(w.c_proj, mixed, c.width, bias=True)


def mlp(w: Scope, x: Value, c: Gpt2) -> Value:
    return plain_mlp(w.c_fc, w.c_proj, x, c.inner, c.width, tanh_gelu)
