"""BERT and RoBERTa: learned positions, a norm after each sublayer, and perhaps a head that scores a pair of texts."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from jiuzhang_cli.engine.builder import Scope, Value, call, named
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.models.attention_rules import AttentionRule
from jiuzhang_cli.models.config import MOST_LAYERS, Config, stored_dtype
from jiuzhang_cli.models.encoder import Pack, Packed, encoder_plan, is_classifier, shared_inputs
from jiuzhang_cli.models.layers import embedding, gelu, layer_norm, linear, plain_mlp, tanh_gelu
from jiuzhang_cli.models.storage import Storage

ACTIVATIONS = {"gelu": gelu, "gelu_new": tanh_gelu, "gelu_pytorch_tanh": tanh_gelu}
# Lists of indexes that old files hold, and the heads that the model was first trained with.
UNREAD = ("embeddings.position_ids", "embeddings.token_type_ids", "pooler.*", "cls.*", "lm_head.*")
OLD_SPELLINGS = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


@dataclass(frozen=True)
class Bert:
    vocabulary: int
    places: int  # in the table of positions
    token_types: int
    width: int
    inner: int  # the width inside the MLP
    layers: int
    heads: int
    eps: float
    activation: str
    dtype: str
    storage: Storage
    head: tuple[str, str] | None  # of a ranker: where its two layers are stored
    padding_id: int | None = None  # of RoBERTa, whose positions start just after this number
    is_causal = False
    expects_prompt = False
    centres_before_cutting = False

    @classmethod
    def read(cls, config: Config) -> "Bert":
        config.insist(position_embedding_type="absolute", is_decoder=False, add_cross_attention=False)
        config.insist(quantization_config=None, is_causal=False, pruned_heads={})
        width = config.size("hidden_size", 768)
        heads = config.size("num_attention_heads", 12)
        if width % heads:
            raise config.fault(f"num_attention_heads is {heads}, which does not divide a width of {width}")
        activation = config.get("hidden_act", str, "gelu")
        if activation not in ACTIVATIONS:
            raise config.unsupported("hidden_act")
        return cls(
            vocabulary=config.size("vocab_size", 30522),
            places=config.size("max_position_embeddings", 512),
            token_types=config.size("type_vocab_size", 2),
            width=width,
            inner=config.size("intermediate_size", 3072),
            layers=config.size("num_hidden_layers", 12, MOST_LAYERS),
            heads=heads,
            eps=config.positive("layer_norm_eps", 1e-12),
            activation=activation,
            dtype=stored_dtype(config),
            storage=Storage(UNREAD, prefix="bert."),
            head=("pooler.dense", "classifier") if is_classifier(config) else None,
        )

    @classmethod
    def read_roberta(cls, config: Config) -> "Bert":
        bert = cls.read(config)
        padding_id = config.get("pad_token_id", int, 1)
        if not 0 <= padding_id < bert.places - 1:
            raise config.fault(f"pad_token_id is {padding_id}, which leaves no room for positions")
        head = bert.head and ("classifier.dense", "classifier.out_proj")
        return replace(bert, storage=Storage(UNREAD, prefix="roberta."), head=head, padding_id=padding_id)

    @property
    def context(self) -> int:
        return self.places if self.padding_id is None else self.places - self.padding_id - 1

    def for_tensors(self, names: Collection[str]) -> "Bert":
        renamed = {
            name: self.storage.plan_name(name).removesuffix(old) + new
            for name in names
            for old, new in OLD_SPELLINGS.items()
            if name.endswith(old)
        }
        return replace(self, storage=self.storage._replace(renamed=renamed))

    def plan(self, tokens: int) -> Plan:
        plan, ids, positions = encoder_plan(tokens, self.dtype)
        types = plan.input("types", 1, "tokens", dtype="int64")
        places = plan.input("places", 1, "tokens", dtype="int64")
        w = plan.root
        x = embedding(w.embeddings.word_embeddings, ids, self.vocabulary, self.width)
        x = x + embedding(w.embeddings.token_type_embeddings, types, self.token_types, self.width)
        x = x + embedding(w.embeddings.position_embeddings, places, self.places, self.width)
        x = layer_norm(w.embeddings.LayerNorm, x, self.eps)
        for layer in range(self.layers):
            x = block(w.encoder.layer[layer], x, Packed(positions), self)
        if self.head is None:
            return plan.finish(states=x)
        first_tokens = call("take_tokens", x, plan.input("starts", "texts", dtype="int64"), at=w.first_token)
        hidden, last = self.head
        return plan.finish(scores=linear(w[last], tanh(linear(w[hidden], first_tokens, self.width, True)), 1, True))

    def inputs(self, pack: Pack) -> dict[str, np.ndarray]:
        inputs = shared_inputs(pack) | {"types": pack.types, "places": self._places(pack)}
        return inputs | {"starts": pack.starts} if self.head else inputs

    def _places(self, pack: Pack) -> np.ndarray:
        """Find each token's row in the table of positions. RoBERTa does not count a padding token that is typed."""
        if self.padding_id is None:
            return pack.positions
        is_counted = pack.ids != self.padding_id
        counts = [np.cumsum(text) for text in np.split(is_counted[0], pack.starts[1:])]
        places: np.ndarray = np.concatenate(counts) * is_counted + self.padding_id
        return places


def block(w: Scope, x: Value, attend: AttentionRule, c: Bert) -> Value:
    x = x + named("attention_out", attention(w.attention, x, attend, c))
    x = layer_norm(w.attention.output.LayerNorm, x, c.eps)
    x = x + named("mlp_out", mlp(w, x, c))
    return named("residual", layer_norm(w.output.LayerNorm, x, c.eps))


def attention(w: Scope, x: Value, attend: AttentionRule, c: Bert) -> Value:
    q, k, v = (linear(w.self[name], x, c.width, bias=True) for name in ("query", "key", "value"))
    head_width = c.width // c.heads
    mixed = named("heads", attend(w.self, q, k, v, head_width), head_width=head_width)
    return linear(w.output.dense, mixed, c.width, bias=True)


def mlp(w: Scope, x: Value, c: Bert) -> Value:
    return plain_mlp(w.intermediate.dense, w.output.dense, x, c.inner, c.width, ACTIVATIONS[c.activation])


def tanh(x: Value) -> Value:
    """Take the tanh as a soft cap of one, for which the CPU has a kernel."""
    return call("soft_cap", x, cap=1.0)
