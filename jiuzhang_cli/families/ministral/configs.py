"""How Ministral 3's config varies the shared decoder. The defaults are those of transformers' config classes."""

from dataclasses import replace

from jiuzhang_cli.models.config import Config, sliding_windows
from jiuzhang_cli.models.decoder import Decoder
from jiuzhang_cli.models.rotary import QueryGrowth, rope_section
from jiuzhang_cli.models.storage import HEAD, Storage

DEFAULTS = {
    "vocab_size": 131072,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 34,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
}
DEFAULT_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}
PROJECTIONS = ("self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down")
# An `activation_scale` serves kernels that also round their inputs to 8 bits.
STORAGE = Storage(unread=("*vision_tower.*", "*multi_modal_projector.*", "*.activation_scale", HEAD), is_nested=True)


def with_tower(config: Config) -> Decoder:
    """Read the decoder of a checkpoint that also has a vision tower. The outer config says how it is stored."""
    text = config.part("text_config")
    kind = text.get("model_type", str, "mistral")
    if kind != "ministral3":
        raise config.fault(f"text_config has the model_type {kind[:40]!r}, and only 'ministral3' is supported there")
    tied = config.get("tie_word_embeddings", bool, True)
    return alone(
        text.with_values(tie_word_embeddings=tied, quantization_config=config.values.get("quantization_config"))
    )


def alone(config: Config) -> Decoder:
    config = config.over(**DEFAULTS)
    config.insist(layer_types=None)
    if not rope_section(config).values:
        config = config.with_values(rope_parameters=DEFAULT_ROPE)
    decoder = Decoder.read(config.with_values(quantization_config=None))
    return replace(
        decoder,
        windows=sliding_windows(config, decoder.layers, first_sliding_layer=0),
        query_growth=_query_growth(rope_section(config)),
        qkv_bias=False,
        output_bias=False,
        mlp_bias=False,
        storage=STORAGE._replace(scaled=_in_fp8(config, decoder.layers)),
    )


def _query_growth(rope: Config) -> QueryGrowth | None:
    rate = rope.get("llama_4_scaling_beta", float)
    return QueryGrowth(rate, rope.size("original_max_position_embeddings")) if rate else None


def _in_fp8(config: Config, layers: int) -> frozenset[str]:
    """Name the matrices that are stored in 8-bit floats. Where any are, all those inside the layers are."""
    if "quantization_config" not in config:
        return frozenset()
    settings = config.section("quantization_config")
    if settings.get("quant_method", str) != "fp8":
        raise settings.unsupported("quant_method")
    if settings.values.get("weight_block_size", "the usual") is not None:
        raise settings.fault("FP8 is supported with one scale for each matrix, so weight_block_size must be null")
    return frozenset(f"model.layers.{layer}.{name}_proj.weight" for layer in range(layers) for name in PROJECTIONS)
