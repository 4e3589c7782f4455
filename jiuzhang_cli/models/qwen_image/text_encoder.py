"""Qwen3-VL's language model, used for its features."""

from dataclasses import dataclass

from jiuzhang_cli.engine.builder import Builder
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.models.config import Config
from jiuzhang_cli.models.decoder import Decoder, block, embed, rotary


@dataclass(frozen=True)
class TextEncoder:
    decoder: Decoder

    # The features are the last layer's output, before the final norm.
    unread = ("lm_head.weight", "model.language_model.norm.weight", "model.visual.*")

    @classmethod
    def read(cls, config: Config) -> "TextEncoder":
        config.insist(model_type="qwen3_vl", quantization_config=None)
        return cls(Decoder.read(config.section("text_config"), qk_norm=True))

    def plan(self, tokens: int) -> Plan:
        """For text alone the three rotary axes agree, so one stands for them."""
        c = self.decoder
        plan = Builder("text_encoder", "text_encoder", c.dtype, tokens=tokens)
        w = plan.root.model.language_model
        x = embed(w, plan.input("ids", 1, "tokens", dtype="int64"), c)
        angles = rotary(w, plan.input("positions", 1, "tokens", 1, dtype="int64"), c)
        for layer in range(c.layers):
            x = block(w.layers[layer], x, angles, None, c)
        return plan.finish(features=x)
