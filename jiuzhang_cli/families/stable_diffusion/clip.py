"""CLIP's text encoder."""

from dataclasses import dataclass
from functools import partial

from jiuzhang_cli.engine.builder import Builder, call
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.models.attention_rules import Segmented
from jiuzhang_cli.models.config import MOST_LAYERS, Config, stored_dtype
from jiuzhang_cli.models.layers import Activation, embedding, gelu, layer_norm, linear
from jiuzhang_cli.models.picture_layers import ClipBlock, clip_block
from jiuzhang_cli.models.text import refuse_shared_switches

CONTEXT = 77
# The published configs give this id, which is wrong. transformers then takes the highest id for the end.
WRONG_END_TOKEN = 2
ACTIVATIONS: dict[str, Activation] = {"quick_gelu": partial(call, "quick_gelu"), "gelu": gelu}


@dataclass(frozen=True)
class Clip:
    vocabulary: int
    width: int
    layers: int
    block: ClipBlock
    dtype: str
    domain: str
    norms_features: bool  # SDXL takes a layer's output as it is
    pooled_width: int | None  # SDXL's second encoder also sums a prompt up in one vector
    end_token: int

    unread = ("text_model.embeddings.position_ids",)

    @classmethod
    def read(cls, config: Config, norms_features: bool = True, is_second: bool = False) -> "Clip":
        refuse_shared_switches(config)
        config.insist(model_type="clip_text_model", max_position_embeddings=CONTEXT)
        # With `use_attention_mask`, diffusers would hide the padding from the encoder.
        config.insist(use_attention_mask=False)
        width = config.size("hidden_size", 512)
        heads = config.size("num_attention_heads", 8)
        activation = config.get("hidden_act", str, "quick_gelu")
        if activation not in ACTIVATIONS:
            raise config.unsupported("hidden_act")
        if width % heads:
            raise config.fault(f"num_attention_heads is {heads}, which does not divide a hidden_size of {width}")
        block = ClipBlock(
            inner=config.size("intermediate_size", 2048),
            head_width=width // heads,
            activation=ACTIVATIONS[activation],
            eps=config.positive("layer_norm_eps", 1e-5),
        )
        return cls(
            vocabulary=config.size("vocab_size", 49408),
            width=width,
            layers=config.size("num_hidden_layers", 12, MOST_LAYERS),
            block=block,
            dtype=stored_dtype(config),
            domain="text_encoder_2" if is_second else "text_encoder",
            norms_features=norms_features,
            pooled_width=config.size("projection_dim", 512) if is_second else None,
            end_token=config.get("eos_token_id", int, 49407),
        )

    def plan(self, chunks: int, clip_skip: int = 1, has_weights: bool = False) -> Plan:
        """Build the plan of one prompt's features, from layer `clip_skip` from the end.

        Its chunks are encoded apart.
        """
        plan = Builder(self.domain, self.domain, self.dtype)
        w = plan.root.text_model
        ids = plan.input("ids", chunks, CONTEXT, dtype="int64")
        x = embedding(w.embeddings.token_embedding, ids, self.vocabulary, self.width)
        x = x + w.embeddings.position_embedding.weight(CONTEXT, self.width)
        by_layer = []
        for layer in range(self.layers):
            x = clip_block(w.encoder.layers[layer], x, Segmented(), self.block)
            by_layer.append(x)
        features = by_layer[-clip_skip]
        last = layer_norm(w.final_layer_norm, features if self.norms_features else x, self.block.eps)
        if self.norms_features:
            features = last
        if has_weights:
            weights = plan.input("weights", chunks, CONTEXT, 1)
            # Only the last norm gives features a steady mean. Restoring one that is near zero would scale them wildly.
            features = call("emphasis", features, weights) if self.norms_features else features * weights
        return plan.finish(features=features, last=last) if self.pooled_width else plan.finish(features=features)

    def pooling_plan(self) -> Plan:
        """Build the plan from the `last` output of a prompt's end token to the vector that stands for the prompt."""
        assert self.pooled_width
        plan = Builder("text_pooling", self.domain, self.dtype)
        end = plan.input("end", 1, 1, self.width)
        return plan.finish(pooled=linear(plan.root.text_projection, end, self.pooled_width))

    def end_of(self, ids: list[int]) -> int:
        """Find the place in a chunk that transformers pools."""
        wanted = max(ids) if self.end_token == WRONG_END_TOKEN else self.end_token
        return ids.index(wanted) if wanted in ids else 0
