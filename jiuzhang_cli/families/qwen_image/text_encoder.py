"""Qwen3-VL's language model, used for its features."""

from dataclasses import dataclass

from jiuzhang_cli.engine.builder import Builder
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.families.qwen.vl import POSITION_AXES, Qwen3Vl
from jiuzhang_cli.models.attention_rules import Segmented
from jiuzhang_cli.models.config import Config
from jiuzhang_cli.models.decoder import Decoder, block, rotary
from jiuzhang_cli.models.layers import embedding
from jiuzhang_cli.models.token_sequence import TokenSequence


@dataclass(frozen=True)
class TextEncoder:
    decoder: Decoder
    axes: tuple[int, ...]  # for each RoPE frequency, the position axis that turns it

    # The features are the last layer's output, before the final norm.
    unread = ("lm_head.weight", "model.language_model.norm.weight")

    @classmethod
    def read(cls, config: Config) -> "TextEncoder":
        config.insist(model_type="qwen3_vl")
        model = Qwen3Vl.read(config)
        return cls(model.decoder, model.axes)

    def plan(self, sequence: TokenSequence, deepstack: int) -> Plan:
        """Plan the encoding of a sequence, in which the vision tower's final features stand in for each picture.

        The tower's `deepstack` earlier features, which are zero at the text, are added after as many of the first
        layers. A plan for text alone also runs any shorter text.
        """
        c = self.decoder
        plan = Builder("text_encoder", "text_encoder", c.dtype, text=sequence.text_tokens, tokens=len(sequence))
        w = plan.root.model.language_model
        ids = plan.input("ids", 1, "text", dtype="int64")
        x = embedding(w.embed_tokens, ids, c.vocabulary, c.width)
        if sequence.grids:
            x = sequence.interleaved(w.sequence, x, plan.input("images", 1, sequence.image_tokens, c.width))
        positions = plan.input("positions", 1, "tokens", POSITION_AXES, dtype="int64")
        angles = rotary(w, positions, c, self.axes)
        for layer in range(c.layers):
            x = block(w.layers[layer], x, angles, Segmented(), c, layer)
            if layer < deepstack:
                x = x + plan.input(f"deepstack.{layer}", 1, len(sequence), c.width)
        return plan.finish(features=x)
