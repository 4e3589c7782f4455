"""Gemma 4's assistant: a few narrow layers that guess ahead for a target model, and attend to that model's caches."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from jiuzhang_cli.engine.builder import Scope, Value, call
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.families.gemma.configs import gemma4
from jiuzhang_cli.families.gemma.decoder import Gemma, Heads, attention, mlp, norm, rotary
from jiuzhang_cli.models.config import Config
from jiuzhang_cli.models.heads import Centroids, head_builder, list_scorer, spans_scorer
from jiuzhang_cli.models.layers import Cache, kv_cache, linear
from jiuzhang_cli.models.storage import HEAD, Storage
from jiuzhang_cli.models.text import CacheRows, Sizes, TextArchitecture


@dataclass(frozen=True)
class Assistant:
    decoder: Gemma
    target_width: int
    centroids: Centroids | None

    @classmethod
    def read(cls, config: Config) -> "Assistant":
        """Read its layers as a Gemma 4's, although none has keys or values of its own."""
        text = config.section("text_config") if "text_config" in config else config
        text.insist(hidden_size_per_layer_input=0, enable_moe_block=False, use_double_wide_mlp=False)
        text = text.with_values(num_kv_shared_layers=0, hidden_size_per_layer_input=0)
        decoder = gemma4(config.with_values(text_config=text.values) if "text_config" in config else text)
        centroids = None
        if config.get("use_ordered_embeddings", bool, False):
            total = config.size("num_centroids", 2048)
            if decoder.vocabulary % total:
                raise config.fault(f"num_centroids is {total}, which does not divide vocab_size")
            centroids = Centroids(total, config.size("centroid_intermediate_top_k", 32, most=total))
        return cls(decoder, config.size("backbone_hidden_size", 1536), centroids)

    @property
    def storage(self) -> Storage:
        return Storage(unread=(HEAD, "model.embed_tokens.weight", "masked_embedding.*"))

    def for_tensors(self, names: Collection[str]) -> "Assistant":
        return replace(self, decoder=replace(self.decoder, tied=self.decoder.tied and HEAD not in names))

    def misfit(self, target: TextArchitecture) -> str | None:
        """Say how the target differs from the model that this was made for, if it does."""
        if not isinstance(target, Gemma) or not target.norms_values:
            return "that is no Gemma 4"
        if target.width != self.target_width:
            return f"its hidden size is {target.width}, not {self.target_width}"
        if target.vocabulary != self.decoder.vocabulary:
            return "it has another vocabulary"
        if not {*map(_cache_form, self.decoder.layers)} <= {*map(_cache_form, target.layers)}:
            return "its attention heads or its window are of other sizes"
        return None

    def plans(self, target: TextArchitecture, sizes: Sizes) -> list[Plan]:
        """List the plan for one guess, and its scorer. The `sizes` are the target's."""
        assert isinstance(target, Gemma)
        c = self.decoder
        matrix = ("model.embed_tokens.weight" if c.tied else HEAD, c.vocabulary, c.width, c.dtype)
        if self.centroids:
            candidates = c.vocabulary // self.centroids.total * self.centroids.chosen
            return [self._guess(target, sizes), list_scorer(*matrix, candidates)]
        return [self._guess(target, sizes), spans_scorer(*matrix)]

    def _guess(self, target: Gemma, sizes: Sizes) -> Plan:
        """Take the target's embedding of a token, and the state that led to that token."""
        c = self.decoder
        plan = head_builder("draft", c.dtype, rows=1)
        w = plan.root
        embedded = plan.input("embedded", 1, 1, self.target_width)
        states = plan.input("states", 1, 1, self.target_width)
        positions = plan.input("positions", 1, 1, 1, dtype="int64")
        angles = {heads: rotary(w.model.rotary_emb, positions, heads).queries for heads in dict.fromkeys(c.layers)}
        x = linear(w.pre_projection, call("concat", embedded, states, axis=-1), c.width)
        for layer, heads in enumerate(c.layers):
            cache = _last_cache(w.model, target, heads, CacheRows(plan, sizes))
            x = _block(w.model.layers[layer], x, angles[heads], cache, c, layer)
        x = norm(w.model.norm, x, c)
        outputs = {"normed": x, "state": linear(w.post_projection, x, self.target_width)}
        if self.centroids:
            outputs["clusters"] = linear(w.masked_embedding.centroids, x, self.centroids.total)
        return plan.finish(**outputs)


def _cache_form(heads: Heads) -> tuple[str, int, int, int | None]:
    return heads.kind, heads.width, heads.kv_heads, heads.window


def _last_cache(w: Scope, target: Gemma, heads: Heads, cache_rows: CacheRows) -> Cache:
    """Declare the cache of the target's last layer of this kind that has one."""
    layer = max(layer for layer in range(target.first_sharing_layer) if target.layers[layer].kind == heads.kind)
    return kv_cache(w.layers[layer].self_attn, cache_rows.keys(heads.window), heads.kv_heads, heads.width)


def _block(w: Scope, x: Value, angles: Value, cache: Cache, c: Gemma, layer: int) -> Value:
    """Run one of the assistant's blocks. Its window is one key longer than the target's, as in transformers."""
    heads = c.layers[layer]
    heads = heads._replace(window=heads.window and heads.window + 1)
    attended = attention(w.self_attn, norm(w.input_layernorm, x, c), angles, cache, heads, c)
    x = x + norm(w.post_attention_layernorm, attended, c)
    fed = mlp(w.mlp, norm(w.pre_feedforward_layernorm, x, c), c.inners[layer])
    return (x + norm(w.post_feedforward_layernorm, fed, c)) * w.layer_scalar(1)
