"""How Qwen2's and Qwen3's configs vary the shared decoder. The defaults are those of transformers' config classes."""

from dataclasses import replace

from jiuzhang_cli.models.config import Config, sliding_windows
from jiuzhang_cli.models.decoder import USUAL_SIZES, Decoder
from jiuzhang_cli.models.encoder import CausalEncoder, is_classifier
from jiuzhang_cli.models.experts import experts_by_layer

QWEN = USUAL_SIZES | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
}
QWEN_MOE = QWEN | {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}


def qwen2(config: Config) -> Decoder:
    return replace(_qwen(config), qkv_bias=True, output_bias=False)


def qwen3(config: Config) -> Decoder:
    return replace(_qwen(config.over(head_dim=128)), qk_norm="before_rope")


def qwen3_moe(config: Config) -> Decoder:
    """Read Qwen3-MoE's config. Where it has a sliding window, every layer does."""
    config = config.over(**QWEN_MOE)
    config.insist(layer_types=None)
    decoder = _qwen(config.with_values(max_window_layers=0))
    return replace(decoder, qk_norm="before_rope", experts=experts_by_layer(config, decoder.layers))


def _qwen(config: Config) -> Decoder:
    config = config.over(**QWEN)
    decoder = replace(Decoder.read(config), mlp_bias=False)
    if not config.get("use_sliding_window", bool, False):
        return decoder
    first_sliding_layer = config.get("max_window_layers", int, 28)
    return replace(decoder, windows=sliding_windows(config, decoder.layers, first_sliding_layer))


def qwen3_encoder(config: Config) -> CausalEncoder:
    config.insist(use_sliding_window=False)
    if is_classifier(config):
        raise config.unsupported("architectures")
    return CausalEncoder(qwen3(config))
