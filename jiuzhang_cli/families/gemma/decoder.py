"""Gemma's decoder. Each sublayer is normed on its way in and out, and most layers attend through a sliding window.

`w` is a scope in the checkpoint, `x` the hidden states and `c` the configuration.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from jiuzhang_cli.engine.builder import Scope, Value, call, named
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.models.experts import Experts, expert_storage, routed_experts
from jiuzhang_cli.models.heads import head_builder
from jiuzhang_cli.models.layers import (
    Cache,
    appended,
    embedding,
    gated_mlp,
    kv_cache,
    linear,
    rms_norm,
    sinusoids,
    split,
    tanh_gelu,
    times,
)
from jiuzhang_cli.models.rotary import Rotary
from jiuzhang_cli.models.storage import HEAD, Storage, resolve_tying, unnested
from jiuzhang_cli.models.text import CacheRows, Sizes, text_plan, wanted_tokens

# Where a multimodal checkpoint has its decoder. Gemma 3 was published with the first spelling.
TOWERS = (
    "*vision_tower.*",
    "*audio_tower.*",
    "*multi_modal_projector.*",
    "model.embed_vision.*",
    "model.embed_audio.*",
)
STORAGE = Storage(unread=(HEAD, *TOWERS, "model.vision_embedder.*"))


class Heads(NamedTuple):
    """The attention of one kind of layer."""

    kind: str  # as in the config's layer_types
    width: int
    kv_heads: int
    window: int | None
    rotary: Rotary
    score_scale: float  # the factor on each product of a query and a key
    has_value_matrix: bool = True  # otherwise the values start as the keys do


class Angles(NamedTuple):
    """RoPE's tables for one kind of layer."""

    queries: Value
    keys: Value


@dataclass(frozen=True)
class Gemma:
    vocabulary: int
    context: int
    width: int
    inners: tuple[int, ...]  # by layer: the width inside the MLP
    heads: int
    layers: tuple[Heads, ...]
    eps: float
    bias: bool  # of attention's matrices
    logit_cap: float | None
    tied: bool  # whether the embedding table is also the output head
    dtype: str
    norm_offset: float = 0.0  # what a norm adds to its stored weights
    norms_values: bool = False
    scales_layers: bool = False  # whether each layer's output has a factor of its own
    sharing_layers: int = 0  # so many last layers have no cache, and read that of the last layer of their kind with one
    layer_input_width: int = 0  # of the embedding that each layer has for itself
    layer_input_vocabulary: int = 0
    experts: Experts | None = None  # in every layer, beside its MLP
    storage: Storage = STORAGE
    ships_head = False  # its assistant is a checkpoint of its own

    @property
    def first_sharing_layer(self) -> int:
        return len(self.layers) - self.sharing_layers

    def for_tensors(self, names: Collection[str]) -> "Gemma":
        renamed = {name: unnested(name) for name in names}
        # Some checkpoints still ship the matrices for keys and values of the layers that share another's.
        spare = [f"*.{layer}.self_attn.[kv]_*" for layer in range(self.first_sharing_layer, len(self.layers))]
        storage = STORAGE._replace(renamed=renamed, unread=(*STORAGE.unread, *spare))
        tied, storage = resolve_tying(self.tied, storage, names, "model.embed_tokens.weight")
        experts = self.experts and self.experts._replace(storage=expert_storage(names))
        return replace(self, tied=tied, storage=storage, experts=experts)

    def plan(self, sizes: Sizes) -> Plan:
        plan, inputs = text_plan(sizes, self.dtype, position_axes=1)
        w = plan.root.model
        x = times(embedding(w.embed_tokens, inputs.ids, self.vocabulary, self.width), self.width**0.5)
        own_inputs = layer_inputs(w, inputs.ids, x, self) if self.layer_input_width else []
        angles = {heads: rotary(w.rotary_emb, inputs.positions, heads) for heads in dict.fromkeys(self.layers)}
        caches: dict[str, Cache] = {}
        for layer in range(self.first_sharing_layer):
            own_input = own_inputs[layer] if own_inputs else None
            x = block(w.layers[layer], x, own_input, angles[self.layers[layer]], inputs.cache_rows, caches, self, layer)

        # The other layers leave nothing for later tokens, so they run only on the tokens whose logits are wanted.
        @cache
        def last(value: Value) -> Value:
            return call("take_tokens", value, inputs.wanted, at=plan.root[value.path]["take"])

        x = wanted_tokens(w, x, inputs)
        wanted_rows = inputs.cache_rows.for_wanted_tokens()
        for layer in range(self.first_sharing_layer, len(self.layers)):
            own_input = last(own_inputs[layer]) if own_inputs else None
            turns = angles[self.layers[layer]]
            turns = turns._replace(queries=last(turns.queries))
            x = block(w.layers[layer], x, own_input, turns, wanted_rows, caches, self, layer)

        head = (w.embed_tokens if self.tied else plan.root.lm_head).weight(self.vocabulary, self.width)
        logits = call("linear", norm(w.norm, x, self), head, at=plan.root.lm_head)
        outputs = {"logits": call("soft_cap", logits, cap=self.logit_cap) if self.logit_cap else logits}
        if sizes.has_head:
            outputs["hidden"] = norm(w.norm, x, self)
        return plan.finish(**outputs)

    def head_plans(self, sizes: Sizes) -> list[Plan]:
        """List the plan that embeds a token for an assistant, which has no such table of its own."""
        plan = head_builder("draft_embedding", self.dtype)
        ids = plan.input("ids", 1, 1, dtype="int64")
        looked_up = embedding(plan.root.model.embed_tokens, ids, self.vocabulary, self.width)
        return [plan.finish(embedded=times(looked_up, self.width**0.5))]


def norm(w: Scope, x: Value, c: Gemma, width: int | None = None) -> Value:
    return rms_norm(w, x, c.eps, width, c.norm_offset)


def rotary(w: Scope, positions: Value, heads: Heads) -> Angles:
    """Compute the angles of the keys and of the queries.

    Attention divides its scores by the root of a head's width. The queries' table turns that into Gemma's scale.
    """
    frequencies, scale = heads.rotary
    for_keys = sinusoids(w[heads.kind], positions, frequencies, scale=scale)
    gain = heads.score_scale * heads.width**0.5
    if gain == 1:
        return Angles(queries=for_keys, keys=for_keys)
    return Angles(queries=sinusoids(w[heads.kind].queries, positions, frequencies, scale=scale * gain), keys=for_keys)


def layer_inputs(w: Scope, ids: Value, x: Value, c: Gemma) -> list[Value]:
    """Make each layer's own small embedding of the tokens: partly looked up, and partly projected from the main one."""
    width = len(c.layers) * c.layer_input_width
    looked_up = embedding(w.embed_tokens_per_layer, ids, c.layer_input_vocabulary, width)
    looked_up = times(looked_up, c.layer_input_width**0.5)
    projected = times(linear(w.per_layer_model_projection, x, width), c.width**-0.5)
    projected = norm(w.per_layer_projection_norm, projected, c, c.layer_input_width)
    return split(times(projected + looked_up, 0.5**0.5), len(c.layers))


def block(
    w: Scope,
    x: Value,
    own_input: Value | None,
    angles: Angles,
    cache_rows: CacheRows,
    caches: dict[str, Cache],
    c: Gemma,
    layer: int,
) -> Value:
    """Run one layer. `caches` has the newest cache of each kind of layer, and a layer with its own puts that there."""
    heads = c.layers[layer]
    normed = norm(w.input_layernorm, x, c)
    if layer < c.first_sharing_layer:
        caches[heads.kind] = keys_and_values(w.self_attn, normed, angles.keys, cache_rows, heads, c)
    cache = caches[heads.kind]._replace(rows=cache_rows.keys(heads.window).rows)
    attended = attention(w.self_attn, normed, angles.queries, cache, heads, c)
    x = x + named("attention_out", norm(w.post_attention_layernorm, attended, c))

    fed = mlp(w.mlp, norm(w.pre_feedforward_layernorm, x, c), c.inners[layer])
    if c.experts:
        fed = norm(w.post_feedforward_layernorm_1, fed, c) + mixture(w, x, c.experts, c)
    x = x + named("mlp_out", norm(w.post_feedforward_layernorm, fed, c))

    if own_input:
        gated = tanh_gelu(linear(w.per_layer_input_gate, x, own_input.width)) * own_input
        x = x + norm(w.post_per_layer_input_norm, linear(w.per_layer_projection, gated, c.width), c)
    return named("residual", x * w.layer_scalar(1) if c.scales_layers else x)


def keys_and_values(w: Scope, x: Value, angles: Value, cache_rows: CacheRows, heads: Heads, c: Gemma) -> Cache:
    k = linear(w.k_proj, x, heads.kv_heads * heads.width, c.bias)
    v = linear(w.v_proj, x, k.width, c.bias) if heads.has_value_matrix else k
    k = call("rope", norm(w.k_norm, k, c, heads.width), angles, pairing="halves")
    if c.norms_values:
        v = call("bare_rms_norm", v, at=w.v_norm, width=heads.width, eps=c.eps)
    return appended(kv_cache(w, cache_rows.keys(heads.window), heads.kv_heads, heads.width), k, v)


def attention(w: Scope, x: Value, angles: Value, cached: Cache, heads: Heads, c: Gemma) -> Value:
    q = linear(w.q_proj, x, c.heads * heads.width, c.bias)
    q = call("rope", norm(w.q_norm, q, c, heads.width), angles, pairing="halves")
    mixed = call("cached_attention", q, *cached, at=w, window=heads.window)
    return linear(w.o_proj, named("heads", mixed, head_width=heads.width), c.width, c.bias)


def mlp(w: Scope, x: Value, inner: int) -> Value:
    return gated_mlp(w.gate_proj, w.up_proj, w.down_proj, x, inner, tanh_gelu)


def mixture(w: Scope, x: Value, experts: Experts, c: Gemma) -> Value:
    """Run the routed experts. They and the router each norm the residual stream in their own way."""
    normed = call("rms_norm", x, w.router.scale(c.width), at=w.router.scaled, eps=c.eps)
    scores = linear(w.router.proj, times(normed, c.width**-0.5), experts.total)
    scales = w.router.per_expert_scale(experts.total)
    routed = routed_experts(w.experts, norm(w.pre_feedforward_layernorm_2, x, c), scores, experts, scales)
    return norm(w.post_feedforward_layernorm_2, routed, c)
