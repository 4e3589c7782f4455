"""What the embedding task needs of an architecture, and the inputs that all their plans take."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from jiuzhang_cli.engine.builder import Builder, Scope, Value, call
from jiuzhang_cli.engine.plan import Plan, Traits
from jiuzhang_cli.families.registry import ENCODERS
from jiuzhang_cli.models.config import Config
from jiuzhang_cli.models.decoder import AroundDecoder, block, rotary
from jiuzhang_cli.models.layers import embedding, rms_norm
from jiuzhang_cli.models.storage import Storage
from jiuzhang_cli.models.text import read_architecture

ENCODER = Traits(by_token=True, has_language_weights=True)


class Pack(NamedTuple):
    """Some texts end to end, with no padding. Each array is [1, tokens]."""

    ids: np.ndarray
    positions: np.ndarray  # each token's place in its own text, so a text starts at every 0
    types: np.ndarray  # 1 in the second text of a pair, if the tokenizer marks that

    @property
    def starts(self) -> np.ndarray:
        return np.flatnonzero(self.positions == 0)


class Encoder(Protocol):
    @property
    def vocabulary(self) -> int: ...

    @property
    def context(self) -> int: ...

    @property
    def width(self) -> int: ...

    @property
    def is_causal(self) -> bool: ...

    @property
    def expects_prompt(self) -> bool:
        """Say whether all such models were trained with a prompt before each text."""

    @property
    def centres_before_cutting(self) -> bool:
        """Say whether it was trained for its vectors to be shortened after a layer norm."""

    @property
    def token_types(self) -> int:
        """Count the types that it tells apart. With one, it takes no notice of them."""

    @property
    def storage(self) -> Storage: ...

    def for_tensors(self, names: Collection[str]) -> "Encoder":
        """Give the architecture as it reads a checkpoint that stores these tensors."""

    def plan(self, tokens: int) -> Plan:
        """Build a plan whose output is each token's `states` or, for a ranker, each text's `scores`."""

    def inputs(self, pack: Pack) -> dict[str, np.ndarray]: ...


class Packed(NamedTuple):
    """Attention within each text of a pack."""

    positions: Value
    causal: bool = False

    def __call__(self, w: Scope, q: Value, k: Value, v: Value, head_width: int, window: int | None = None) -> Value:
        return call("packed_attention", q, k, v, self.positions, at=w, head_width=head_width, causal=self.causal)


def encoder_plan(tokens: int, dtype: str) -> tuple[Builder, Value, Value]:
    """Make a builder, and declare its ids and positions."""
    plan = Builder("encode", "text", dtype, traits=ENCODER, tokens=tokens, texts=tokens)
    ids = plan.input("ids", 1, "tokens", dtype="int64")
    positions = plan.input("positions", 1, "tokens", 1, dtype="int64")
    return plan, ids, positions


def shared_inputs(pack: Pack) -> dict[str, np.ndarray]:
    return {"ids": pack.ids, "positions": pack.positions[..., None]}


@dataclass(frozen=True)
class CausalEncoder(AroundDecoder):
    """A decoder that is used as an encoder, with no head and no cache."""

    is_causal = True
    expects_prompt = True
    centres_before_cutting = False
    token_types = 1

    def for_tensors(self, names: Collection[str]) -> "CausalEncoder":
        return CausalEncoder(self.decoder.for_tensors(names))

    def plan(self, tokens: int) -> Plan:
        c = self.decoder
        plan, ids, positions = encoder_plan(tokens, c.dtype)
        w = plan.root.model
        x = embedding(w.embed_tokens, ids, c.vocabulary, c.width)
        angles = rotary(w, positions, c)
        for layer in range(c.layers):
            x = block(w.layers[layer], x, angles, Packed(positions, causal=True), c, layer)
        return plan.finish(states=rms_norm(w.norm, x, c.eps))

    def inputs(self, pack: Pack) -> dict[str, np.ndarray]:
        return shared_inputs(pack)


def is_classifier(config: Config) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.items("architectures", str, ()))


def encoder_architecture(config: Config) -> Encoder:
    architecture: Encoder = read_architecture(config, ENCODERS)
    return architecture
