"""Qwen3-VL's language model, used for its features."""

from dataclasses import dataclass, replace

from jiuzhang_cli.engine.builder import Builder
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.models.config import Config
from jiuzhang_cli.models.decoder import Decoder, block, rotary
from jiuzhang_cli.models.layers import embedding
from jiuzhang_cli.models.qwen_image.sequence import TokenSequence
from jiuzhang_cli.models.rotary import rope_section


@dataclass(frozen=True)
class TextEncoder:
    decoder: Decoder
    axes: tuple[int, ...]  # of the three position axes, the one that turns each frequency

    # The features are the last layer's output, before the final norm.
    unread = ("lm_head.weight", "model.language_model.norm.weight")

    @classmethod
    def read(cls, config: Config) -> "TextEncoder":
        config.insist(model_type="qwen3_vl", quantization_config=None)
        text = config.part("text_config")
        decoder, rope = replace(Decoder.read(text), qk_norm="before_rope"), rope_section(text)
        rope.insist(mrope_interleaved=True)
        shares = rope.items("mrope_section", int, (24, 20, 20))
        if len(shares) != 3:
            raise rope.fault("mrope_section must hold three numbers")
        return cls(decoder, tuple(i % 3 if i // 3 < shares[i % 3] else 0 for i in range(len(decoder.frequencies))))

    def plan(self, sequence: TokenSequence, deepstack: int) -> Plan:
        """The vision tower's features stand in for each picture's slots.

        Its `deepstack` earlier features, zero at the text, are added after as many of the first layers.
        """
        c = self.decoder
        plan = Builder("text_encoder", "text_encoder", c.dtype)
        w = plan.root.model.language_model
        x = embedding(w.embed_tokens, plan.input("ids", 1, sequence.text_tokens, dtype="int64"), c.vocabulary, c.width)
        if sequence.grids:
            x = sequence.interleaved(w.sequence, x, plan.input("images", 1, sequence.image_tokens, c.width))
        angles = rotary(w, plan.input("positions", 1, len(sequence), 3, dtype="int64"), c, self.axes)
        for layer in range(c.layers):
            x = block(w.layers[layer], x, angles, None, c, layer)
            if layer < deepstack:
                x = x + plan.input(f"deepstack.{layer}", 1, len(sequence), c.width)
        return plan.finish(features=x)
