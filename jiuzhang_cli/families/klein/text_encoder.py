"""Qwen3, used for the hidden states of three of its layers."""

from dataclasses import dataclass

from jiuzhang_cli.attention.rule import TEXT, Segment
from jiuzhang_cli.engine.builder import Builder, call
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.families.qwen.configs import qwen3
from jiuzhang_cli.models.attention_rules import Segmented
from jiuzhang_cli.models.config import Config
from jiuzhang_cli.models.decoder import Decoder, block, rotary
from jiuzhang_cli.models.layers import embedding

# Every prompt is padded to this length. The transformer reads the padding's features too.
TOKENS = 512
# The features are the hidden states after this many layers, side by side.
FEATURE_DEPTHS = (9, 18, 27)
DEPTH = FEATURE_DEPTHS[-1]


@dataclass(frozen=True)
class TextEncoder:
    decoder: Decoder

    @classmethod
    def read(cls, config: Config) -> "TextEncoder":
        config.insist(model_type="qwen3", use_sliding_window=False)
        decoder = qwen3(config)
        if decoder.layers <= DEPTH:
            raise config.fault(f"num_hidden_layers must be above {DEPTH}")
        return cls(decoder)

    @property
    def feature_width(self) -> int:
        return len(FEATURE_DEPTHS) * self.decoder.width

    @property
    def unread(self) -> tuple[str, ...]:
        later_layers = [f"model.layers.{layer}.*" for layer in range(DEPTH, self.decoder.layers)]
        return (*later_layers, "model.norm.weight", "lm_head.weight")

    def plan(self, prompt_tokens: int) -> Plan:
        """Plan the encoding of a padded prompt. The padding sees the prompt's tokens, and not itself."""
        c = self.decoder
        plan = Builder("text_encoder", "text_encoder", c.dtype)
        w = plan.root.model
        padding = [Segment(prompt_tokens, TOKENS, TEXT, valid=False)] if prompt_tokens < TOKENS else []
        x = embedding(w.embed_tokens, plan.input("ids", 1, TOKENS, dtype="int64"), c.vocabulary, c.width)
        angles = rotary(w, plan.input("positions", 1, TOKENS, 1, dtype="int64"), c)
        features = []
        for layer in range(DEPTH):
            x = block(w.layers[layer], x, angles, Segmented(padding), c, layer)
            if layer + 1 in FEATURE_DEPTHS:
                features.append(x)
        return plan.finish(features=call("concat", *features, axis=-1))
