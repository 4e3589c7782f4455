"""The routed experts of a layer, in each of the ways that checkpoints store them."""

from collections.abc import Collection
from typing import NamedTuple

from jiuzhang_cli.engine.builder import Scope, Value, call
from jiuzhang_cli.engine.plan import Attribute
from jiuzhang_cli.machines.experts import Activation, Fused
from jiuzhang_cli.models.config import Config

MOST_EXPERTS = 1024


class ExpertStorage(NamedTuple):
    """Where the matrices are, under the scope of the experts."""

    names: tuple[str, ...]  # of the gate and up matrices, or of their fused one, and then of the down matrix
    fused: Fused | None = None
    stacked: bool = False  # one tensor for all the experts, stored as [experts, rows, columns]


SEPARATE = ExpertStorage(("gate_proj", "up_proj", "down_proj"))
# As GGUF has them.
STACKED = ExpertStorage(("gate_proj", "up_proj", "down_proj"), stacked=True)
# As transformers holds them in memory.
STACKED_AND_FUSED = ExpertStorage(("gate_up_proj", "down_proj"), "gate_up", stacked=True)


class Experts(NamedTuple):
    """One layer's mixture of experts."""

    total: int
    chosen: int  # for each token
    inner: int  # the width inside one expert
    shared: int  # experts that every token passes through
    renormalise: bool = True  # whether the shares of the chosen experts add up to one
    activation: Activation = "silu"
    storage: ExpertStorage = SEPARATE
    router: str = "gate"  # the path of its matrix, under the mixture's
    biased: bool = False  # whether the router and the experts' matrices have biases
    limit: float = 0.0  # of the clamped activation
    gain: float = 0.0


def read_experts(config: Config) -> Experts:
    """Read the experts' sizes from the keys that most configs use."""
    experts = Experts(
        total=config.size("num_experts", most=MOST_EXPERTS),
        chosen=config.size("num_experts_per_tok"),
        inner=config.size("moe_intermediate_size"),
        shared=0,
    )
    if experts.chosen > experts.total:
        raise config.fault("num_experts_per_tok must be at most num_experts")
    return experts


def experts_by_layer(config: Config, layers: int) -> tuple[Experts | None, ...]:
    """Read each layer's experts, or None for a layer that the config leaves dense."""
    config = config.with_aliases(num_local_experts="num_experts")
    experts = read_experts(config)._replace(renormalise=config.get("norm_topk_prob", bool, False))
    interval = config.size("decoder_sparse_step", 1)
    dense_layers = config.items("mlp_only_layers", int, ())
    are_sparse = [(layer + 1) % interval == 0 and layer not in dense_layers for layer in range(layers)]
    return tuple(experts if is_sparse else None for is_sparse in are_sparse)


def expert_storage(stored_names: Collection[str]) -> ExpertStorage:
    """Return the way that a checkpoint with these tensors stores its experts."""
    for storage in (STACKED, STACKED_AND_FUSED):
        ending = f".experts.{storage.names[0]}"
        if any(name.endswith(ending) for name in stored_names):
            return storage
    return SEPARATE


def routed_experts(w: Scope, x: Value, scores: Value, experts: Experts, scales: Value | None = None) -> Value:
    """Mix the chosen experts' results. `scores` are the router's logits, and `scales` a factor for each share."""
    storage = experts.storage
    widening = [(2 * experts.inner, x.width)] if storage.fused else [(experts.inner, x.width)] * 2
    sizes = dict(zip(storage.names, [*widening, (x.width, experts.inner)], strict=True))
    if storage.stacked:
        matrices = [w[name](experts.total * rows, columns) for name, (rows, columns) in sizes.items()]
    else:
        matrices = [w[index][name].weight(*size) for index in range(experts.total) for name, size in sizes.items()]
    biases = [w[f"{name}_bias"](experts.total * rows) for name, (rows, _) in sizes.items() if experts.biased]
    unusual: dict[str, Attribute] = {"biased": True} if experts.biased else {}
    if experts.activation == "clamped":
        unusual |= {"limit": experts.limit, "gain": experts.gain}
    return call(
        "mixture_of_experts",
        x,
        scores,
        *([] if scales is None else [scales]),
        *biases,
        *matrices,
        at=w,
        top=experts.chosen,
        renormalise=experts.renormalise,
        scaled=scales is not None,
        fused=storage.fused,
        activation=experts.activation,
        **unusual,
    )
