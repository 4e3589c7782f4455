"""nomic-bert: BERT with RoPE in place of learned positions, a gated MLP, and no biases in its products."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from jiuzhang_cli.checkpoints.gguf.conversion import in_layers
from jiuzhang_cli.engine.builder import Scope, Value, call, named
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.families.bert import formats
from jiuzhang_cli.families.bert.encoder import UNREAD
from jiuzhang_cli.models.attention_rules import AttentionRule
from jiuzhang_cli.models.config import MOST_LAYERS, Config, stored_dtype
from jiuzhang_cli.models.encoder import Pack, Packed, encoder_plan, is_classifier, shared_inputs
from jiuzhang_cli.models.layers import embedding, gated_mlp, layer_norm, linear, sinusoids, split
from jiuzhang_cli.models.rotary import Rotary, read_rotary
from jiuzhang_cli.models.storage import Storage

# The publisher's spelling of each of transformers' keys.
PUBLISHED_KEYS = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_layer": "num_hidden_layers",
    "n_inner": "intermediate_size",
    "layer_norm_epsilon": "layer_norm_eps",
    "rotary_emb_base": "rope_theta",
}


@dataclass(frozen=True)
class NomicBert:
    vocabulary: int
    context: int
    token_types: int
    width: int
    inner: int  # the width inside the MLP
    layers: int
    heads: int
    eps: float
    rotary: Rotary
    dtype: str
    storage = Storage((*UNREAD, "*.rotary_emb.inv_freq"), prefix="bert.")
    is_causal = False
    expects_prompt = True
    centres_before_cutting = True

    @classmethod
    def read(cls, config: Config) -> "NomicBert":
        """Read a config. The context is the length that it was trained to, though `n_positions` claims more."""
        config = config.with_aliases(**PUBLISHED_KEYS).over(rope_theta=1000)
        config.insist(activation_function="swiglu", hidden_act="silu", causal=False, quantization_config=None)
        config.insist(qkv_proj_bias=False, mlp_fc1_bias=False, mlp_fc2_bias=False, moe_every_n_layers=0)
        config.insist(prenorm=False, parallel_block=False, use_rms_norm=False, scale_attn_weights=True)
        config.insist(rotary_emb_fraction=1, rotary_emb_interleaved=False, rotary_emb_scale_base=None)
        if is_classifier(config):
            raise config.unsupported("architectures")
        width = config.size("hidden_size", 768)
        heads = config.size("num_attention_heads", 12)
        if width % (2 * heads):
            raise config.fault(f"a width of {width} does not make {heads} heads of an even width")
        config.insist(head_dim=width // heads)
        context = config.size("max_trained_positions", config.size("max_position_embeddings", 2048))
        return cls(
            vocabulary=config.size("vocab_size", 30528),
            context=context,
            token_types=config.size("type_vocab_size", 2),
            width=width,
            inner=config.size("intermediate_size", 3072),
            layers=config.size("num_hidden_layers", 12, MOST_LAYERS),
            heads=heads,
            eps=config.positive("layer_norm_eps", 1e-12),
            rotary=read_rotary(config, width // heads, context),
            dtype=stored_dtype(config),
        )

    def for_tensors(self, names: Collection[str]) -> "NomicBert":
        return self

    def plan(self, tokens: int) -> Plan:
        plan, ids, positions = encoder_plan(tokens, self.dtype)
        types = plan.input("types", 1, "tokens", dtype="int64")
        w = plan.root
        x = embedding(w.embeddings.word_embeddings, ids, self.vocabulary, self.width)
        x = x + embedding(w.embeddings.token_type_embeddings, types, self.token_types, self.width)
        x = layer_norm(w.emb_ln, x, self.eps)
        angles = sinusoids(w.rotary_emb, positions, self.rotary.frequencies, scale=self.rotary.scale)
        for layer in range(self.layers):
            x = block(w.encoder.layers[layer], x, angles, Packed(positions), self)
        return plan.finish(states=x)

    def inputs(self, pack: Pack) -> dict[str, np.ndarray]:
        return shared_inputs(pack) | {"types": pack.types}


def block(w: Scope, x: Value, angles: Value, attend: AttentionRule, c: NomicBert) -> Value:
    x = x + named("attention_out", attention(w.attn, x, angles, attend, c))
    x = layer_norm(w.norm1, x, c.eps)
    x = x + named("mlp_out", gated_mlp(w.mlp.fc12, w.mlp.fc11, w.mlp.fc2, x, c.inner))
    return named("residual", layer_norm(w.norm2, x, c.eps))


def attention(w: Scope, x: Value, angles: Value, attend: AttentionRule, c: NomicBert) -> Value:
    q, k, v = split(linear(w.Wqkv, x, 3 * c.width), 3)
    q = call("rope", q, angles, pairing="halves")
    k = call("rope", k, angles, pairing="halves")
    head_width = c.width // c.heads
    mixed = named("heads", attend(w, q, k, v, head_width), head_width=head_width)
    return linear(w.out_proj, mixed, c.width)


GGUF_NAMES = {
    **formats.TABLE_NAMES,
    "token_embd_norm": "emb_ln",
    **in_layers(
        "encoder.layers",
        attn_qkv="attn.Wqkv",
        attn_output="attn.out_proj",
        attn_output_norm="norm1",
        ffn_up="mlp.fc11",
        ffn_gate="mlp.fc12",
        ffn_down="mlp.fc2",
        layer_output_norm="norm2",
    ),
}
GGUF = formats.GGUF._replace(fixed={"model_type": "nomic_bert"}, names=GGUF_NAMES, may_rank=False)

# How transformers renames the publisher's layers as it loads them. It splits Wqkv in three.
RENAMED_ON_LOADING = {
    "encoder.layers": "layers",
    "emb_ln": "embeddings.LayerNorm",
    "attn.Wqkv": None,
    "attn.out_proj": "self_attn.o_proj",
    "fc11": "up_proj",
    "fc12": "gate_proj",
    "fc2": "down_proj",
    "norm1": "post_attention_layernorm",
    "norm2": "post_mlp_layernorm",
}
