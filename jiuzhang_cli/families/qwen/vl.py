"""Qwen3-VL's language model: Qwen3's decoder, with positions on three axes and a picture's features spliced in."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Self

from jiuzhang_cli.engine.builder import Scope, Value, call
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.models.attention_rules import Cached
from jiuzhang_cli.models.config import Config
from jiuzhang_cli.models.decoder import AroundDecoder, Decoder, block, rotary
from jiuzhang_cli.models.experts import experts_by_layer
from jiuzhang_cli.models.layers import embedding, rms_norm
from jiuzhang_cli.models.rotary import rope_section
from jiuzhang_cli.models.storage import Storage
from jiuzhang_cli.models.text import (
    CacheRows,
    Sizes,
    refuse_shared_switches,
    refuse_windows,
    spliced,
    text_plan,
    wanted_tokens,
)

# Where transformers' Qwen3VLTextConfig differs from the shared decoder's defaults.
DEFAULTS = {"head_dim": 128, "rope_theta": 500_000.0, "max_position_embeddings": 128_000}
MOE_DEFAULTS = {
    "rope_theta": 500_000.0,
    "max_position_embeddings": 128_000,
    "num_key_value_heads": 16,
    "num_experts": 60,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1408,
}
POSITION_AXES = 3
# Checkpoints with a tower keep the decoder here. The plan has it under `model.`, as GGUF and text-only ones do.
NESTED = "model.language_model."
# The tower is a part of its own, and the head that predicts several tokens is for drafts.
OTHER_NETWORKS = ("model.visual.", "mtp.")


@dataclass(frozen=True)
class Qwen3Vl(AroundDecoder):
    axes: tuple[int, ...]  # for each RoPE frequency, the position axis that turns it
    deepstack: int = 0  # after this many of the first layers, earlier features of the tower are added to a picture

    @classmethod
    def read(cls, config: Config) -> "Qwen3Vl":
        has_experts = config.get("model_type", str, "") == "qwen3_vl_moe"
        text = text_section(config).over(**(MOE_DEFAULTS if has_experts else DEFAULTS))
        decoder = replace(Decoder.read(text), qk_norm="before_rope", mlp_bias=False)
        if has_experts:
            text.insist(norm_topk_prob=True)
            experts = experts_by_layer(text.over(norm_topk_prob=True), decoder.layers)
            decoder = replace(decoder, experts=experts)
        refuse_windows(text, decoder.context)
        deepstack = config.section("vision_config").items("deepstack_visual_indexes", int, (8, 16, 24))
        return cls(decoder, interleaved_axes(text, decoder, (24, 20, 20)), min(len(deepstack), decoder.layers))

    @property
    def storage(self) -> Storage:
        storage = self.decoder.storage
        return storage._replace(unread=(*storage.unread, *(f"{prefix}*" for prefix in OTHER_NETWORKS)))

    def for_tensors(self, names: Collection[str]) -> Self:
        renamed = {name: name.replace(NESTED, "model.") for name in names if name.startswith(NESTED)}
        decoder = replace(self.decoder, storage=self.decoder.storage._replace(renamed=renamed))
        own_names = [name for name in names if not name.startswith(OTHER_NETWORKS)]
        return replace(self, decoder=decoder.for_tensors(own_names))

    def plan(self, sizes: Sizes) -> Plan:
        """Build the plan. Text has the same position on every axis, so only a picture's plan has more than one."""
        c = self.decoder
        plan, inputs = text_plan(sizes, c.dtype, position_axes=POSITION_AXES if sizes.is_spliced else 1)
        w = plan.root
        x = embedding(w.model.embed_tokens, inputs.ids, c.vocabulary, c.width)
        if sizes.is_spliced:
            x = spliced(w.model, x)
        angles = rotary(w.model, inputs.positions, c, self.axes if sizes.is_spliced else ())
        for layer in range(c.layers):
            x = self.block(w.model.layers[layer], x, angles, inputs.cache_rows, layer)
            if sizes.is_spliced and layer < self.deepstack:
                x = x + plan.input(f"deepstack.{layer}", *x.shape)
        for_head = self.outputs_for_head(w.model, x) if sizes.has_head and not sizes.is_spliced else {}
        x = self.norm(w.model.norm, wanted_tokens(w.model, x, inputs))
        head = w.model.embed_tokens if c.tied else w.lm_head
        return plan.finish(logits=call("linear", x, head.weight(c.vocabulary, c.width)), **for_head)

    def outputs_for_head(self, w: Scope, x: Value) -> dict[str, Value]:
        return {}

    def block(self, w: Scope, x: Value, angles: Value, cache_rows: CacheRows, layer: int) -> Value:
        return block(w, x, angles, Cached(cache_rows), self.decoder, layer)

    def norm(self, w: Scope, x: Value) -> Value:
        return rms_norm(w, x, self.decoder.eps)


def text_section(config: Config) -> Config:
    """Return the decoder's settings. Its head is tied if either they or the whole model's say so."""
    refuse_shared_switches(config)
    if "text_config" not in config:
        return config
    text = config.part("text_config")
    tied = any(section.get("tie_word_embeddings", bool, False) for section in (config, text))
    return text.with_values(tie_word_embeddings=tied)


def interleaved_axes(config: Config, decoder: Decoder, usual_shares: tuple[int, ...]) -> tuple[int, ...]:
    """Assign each RoPE frequency an axis. The axes take turns until each has had its share; the first gets the rest."""
    rope = rope_section(config)
    rope.insist(mrope_interleaved=True)
    shares = rope.items("mrope_section", int, usual_shares)
    if len(shares) != POSITION_AXES:
        raise rope.fault("mrope_section must hold three numbers")
    axes = []
    for index in range(len(decoder.frequencies)):
        turn, axis = divmod(index, POSITION_AXES)
        axes.append(axis if turn < shares[axis] else 0)
    return tuple(axes)
