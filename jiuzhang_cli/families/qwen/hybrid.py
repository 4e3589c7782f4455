"""Qwen3.5, dense or with experts. Qwen3.6 and 3.8 are the same.

It is Qwen3-VL with other blocks: most have a Gated DeltaNet, and the rest attention whose output is gated.
Its multi-token prediction (MTP) head is one more such block, which guesses the token after next.
"""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Self

from jiuzhang_cli.engine.builder import Scope, Value, call, named
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.families.qwen.vl import Qwen3Vl, interleaved_axes, text_section
from jiuzhang_cli.models.attention_rules import Cached
from jiuzhang_cli.models.config import LINEAR, Config, periodic_kinds
from jiuzhang_cli.models.decoder import Decoder, mlp, rotary
from jiuzhang_cli.models.delta_net import TRANSPOSED, DeltaNet, delta_net
from jiuzhang_cli.models.experts import (
    STACKED_AND_FUSED,
    Experts,
    ExpertStorage,
    expert_storage,
    read_experts,
    routed_experts,
)
from jiuzhang_cli.models.heads import head_builder, spans_scorer
from jiuzhang_cli.models.layers import appended, embedding, kv_cache, linear, rms_norm
from jiuzhang_cli.models.rotary import rope_section
from jiuzhang_cli.models.storage import HEAD
from jiuzhang_cli.models.text import CacheRows, Sizes

# Those of transformers' config classes.
DENSE = {
    "vocab_size": 248320,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
}
MOE = DENSE | {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
}
# A run of the MTP head reads at most this many tokens.
HEAD_TOKENS = 256


@dataclass(frozen=True)
class Qwen35(Qwen3Vl):
    delta_net: DeltaNet = field(kw_only=True)
    layer_kinds: tuple[str, ...] = field(kw_only=True)
    ships_head: bool = field(kw_only=True)
    head_experts: ExpertStorage = STACKED_AND_FUSED  # which need not be stored as the decoder's are

    @classmethod
    def read(cls, config: Config) -> "Qwen35":
        has_experts = "moe" in config.get("model_type", str)
        text = text_section(config).over(**(MOE if has_experts else DENSE))
        text.insist(attn_output_gate=True, mlp_only_layers=[], sliding_window=None)
        rotated = rope_section(text).positive("partial_rotary_factor", text.positive("partial_rotary_factor", 0.25))
        decoder = Decoder.read(text, rotated)
        decoder = replace(decoder, storage=decoder.storage._replace(transposed=TRANSPOSED))
        if has_experts:
            experts = read_experts(text)._replace(shared=1, storage=STACKED_AND_FUSED)
            shared_inner = text.size("shared_expert_intermediate_size", 512)
            decoder = replace(decoder, experts=(experts,) * decoder.layers, inner=shared_inner)
        axes = interleaved_axes(text, decoder, (11, 11, 10))
        kinds = periodic_kinds(text, decoder.layers, text.size("full_attention_interval", 4), LINEAR)
        ships_head = text.get("mtp_num_hidden_layers", int, 0) > 0
        ships_head &= not text.get("mtp_use_dedicated_embeddings", bool, False)
        return cls(decoder, axes, delta_net=DeltaNet.read(text), layer_kinds=kinds, ships_head=ships_head)

    def for_tensors(self, names: Collection[str]) -> Self:
        """Go by the files for the head, since transformers saves the config's word of one without its tensors."""
        ships_head = self.ships_head and "mtp.fc.weight" in names
        head_experts = expert_storage([name for name in names if name.startswith("mtp.")])
        return replace(super().for_tensors(names), ships_head=ships_head, head_experts=head_experts)

    def block(self, w: Scope, x: Value, angles: Value, cache_rows: CacheRows, layer: int) -> Value:
        normed = self.norm(w.input_layernorm, x)
        if self.layer_kinds[layer] == LINEAR:
            mixed = delta_net(w.linear_attn, normed, cache_rows, self.delta_net, self.decoder.eps)
        else:
            mixed = self.attention(w.self_attn, normed, angles, cache_rows)
        x = x + named("attention_out", mixed)
        normed = self.norm(w.post_attention_layernorm, x)
        x = x + named("mlp_out", self.feed_forward(w.mlp, normed, self.decoder.layer_experts(layer)))
        return named("residual", x)

    def norm(self, w: Scope, x: Value, width: int | None = None) -> Value:
        return rms_norm(w, x, self.decoder.eps, width, offset=1.0)

    def attention(self, w: Scope, x: Value, angles: Value, cache_rows: CacheRows) -> Value:
        c = self.decoder
        q, gate = self.queries_and_gates(w, x, angles)
        k, v = self.keys_and_values(w, x, angles)
        mixed = Cached(cache_rows)(w, q, k, v, c.head_width)
        gated = named("heads", call("sigmoid_gate", mixed, gate), head_width=c.head_width)
        return linear(w.o_proj, gated, c.width, c.output_bias)

    def queries_and_gates(self, w: Scope, x: Value, angles: Value) -> tuple[Value, Value]:
        """Project the queries and their gates. Each head's gate follows its query, and RoPE turns only its start."""
        c = self.decoder
        width = c.head_width
        queries_and_gates = linear(w.q_proj, x, 2 * c.heads * width, c.qkv_bias)
        q = call("take_per_group", queries_and_gates, at=w.q_proj.q, groups=c.heads, start=0, end=width)
        gate = call("take_per_group", queries_and_gates, at=w.q_proj.gate, groups=c.heads, start=width, end=2 * width)
        return call("rope", self.norm(w.q_norm, q, width), angles, pairing="halves", head_width=width), gate

    def keys_and_values(self, w: Scope, x: Value, angles: Value) -> tuple[Value, Value]:
        c = self.decoder
        width = c.head_width
        k = linear(w.k_proj, x, c.kv_heads * width, c.qkv_bias)
        v = linear(w.v_proj, x, c.kv_heads * width, c.qkv_bias)
        return call("rope", self.norm(w.k_norm, k, width), angles, pairing="halves", head_width=width), v

    def feed_forward(self, w: Scope, x: Value, experts: Experts | None) -> Value:
        c = self.decoder
        if experts is None:
            return mlp(w, x, c.inner, bias=False)
        routed = routed_experts(w.experts, x, linear(w.gate, x, experts.total), experts)
        shared = mlp(w.shared_expert, x, c.inner, bias=False)
        return routed + call("sigmoid_gate", shared, linear(w.shared_expert_gate, x, 1))

    def outputs_for_head(self, w: Scope, x: Value) -> dict[str, Value]:
        """Give the normed state of every token, and not only of those whose logits are wanted."""
        if not self.ships_head:
            return {}
        gains = w.norm.weight(x.width)
        return {"hidden": call("rms_norm", x, gains, at=w.hidden, eps=self.decoder.eps, offset=1.0)}

    def head_plans(self, sizes: Sizes) -> list[Plan]:
        c = self.decoder
        matrix = "model.embed_tokens.weight" if c.tied else HEAD
        if not self.ships_head:
            return []
        scorer = spans_scorer(matrix, c.vocabulary, c.width, c.dtype)
        return [self.head_plan(sizes, guesses=False), self.head_plan(sizes, guesses=True), scorer]

    def head_plan(self, sizes: Sizes, guesses: bool) -> Plan:
        """Take some tokens' `states`, each with the id that came next, and give the state for one more guess.

        Its cache has the pages of the decoder's. All that it keeps of a token is a key and a value, so the rest of the
        block runs only on the last. Unless it `guesses`, it only fills the cache, and needs few of the weights.
        """
        c = self.decoder
        plan = head_builder("draft" if guesses else "draft_prefill", c.dtype, tokens=HEAD_TOKENS, rows=1)
        w = plan.root.mtp
        ids = plan.input("ids", 1, "tokens", dtype="int64")
        states = plan.input("states", 1, "tokens", c.width)
        angles = rotary(w, plan.input("positions", 1, "tokens", 1, dtype="int64"), c)
        embedded = embedding(plan.root.model.embed_tokens, ids, c.vocabulary, c.width)
        halves = self.norm(w.pre_fc_norm_embedding, embedded), self.norm(w.pre_fc_norm_hidden, states)
        x = linear(w.fc, call("concat", *halves, axis=-1), c.width)

        layer = w.layers[0]
        cache_rows = CacheRows(plan, sizes)
        normed = self.norm(layer.input_layernorm, x)
        cache = kv_cache(layer.self_attn, cache_rows.keys(), c.kv_heads, c.head_width)
        k, v = self.keys_and_values(layer.self_attn, normed, angles)
        cache = appended(cache, k, v)
        last_rows = cache_rows.for_wanted_tokens().keys().rows

        def attended(q: Value) -> Value:
            return call("cached_attention", q, cache.keys, cache.values, last_rows, at=layer.self_attn)

        if not guesses:  # a backend lays a cache out for the attention that reads it, so a key stands in as a query
            return plan.finish(state=attended(_last_token(k)))

        x, normed, angles = map(_last_token, (x, normed, angles))
        q, gate = self.queries_and_gates(layer.self_attn, normed, angles)
        mixed = attended(q)
        x = x + linear(layer.self_attn.o_proj, call("sigmoid_gate", mixed, gate), c.width, c.output_bias)
        experts = c.experts[0]._replace(storage=self.head_experts) if c.experts and c.experts[0] else None
        x = x + self.feed_forward(layer.mlp, self.norm(layer.post_attention_layernorm, x), experts)
        return plan.finish(state=self.norm(w.norm, x))


def _last_token(x: Value) -> Value:
    return call("take", x, axis=1, start=-1, end=None)
