"""How each family's config varies the one decoder. The defaults are those of transformers' config classes."""

from dataclasses import replace

from jiuzhang_cli.models.config import Config
from jiuzhang_cli.models.decoder import Decoder
from jiuzhang_cli.models.experts import MOST_EXPERTS, Experts, experts_by_layer
from jiuzhang_cli.models.layer_kinds import FULL, SLIDING, layer_kinds
from jiuzhang_cli.models.rotary import rope_frequencies, rope_kind, rope_section, rope_theta
from jiuzhang_cli.models.text import refuse_windows

LLAMA = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}
MISTRAL = LLAMA | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}
QWEN = LLAMA | {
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
HUNYUAN = {**LLAMA, "vocab_size": 290943, "rms_norm_eps": 1e-5}


def llama(config: Config) -> Decoder:
    decoder = Decoder.read(config.over(**LLAMA))
    refuse_windows(config, decoder.context)
    return decoder


def mistral(config: Config) -> Decoder:
    config = config.over(**MISTRAL)
    decoder = Decoder.read(config)
    windows = _windows(config, decoder.layers, first_sliding_layer=0)
    return replace(decoder, windows=windows, qkv_bias=False, output_bias=False, mlp_bias=False)


def qwen2(config: Config) -> Decoder:
    return replace(_qwen(config), qkv_bias=True, output_bias=False)


def qwen3(config: Config) -> Decoder:
    return replace(_qwen(config.over(head_dim=128)), qk_norm="before_rope")


def qwen3_moe(config: Config) -> Decoder:
    """Where it has a sliding window, every layer does."""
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
    return replace(decoder, windows=_windows(config, decoder.layers, first_sliding_layer))


def _windows(config: Config, layers: int, first_sliding_layer: int) -> tuple[int | None, ...]:
    window = config.size("sliding_window") if "sliding_window" in config else None
    usual = tuple(SLIDING if layer >= first_sliding_layer else FULL for layer in range(layers))
    return tuple(window if kind == SLIDING else None for kind in layer_kinds(config, usual, SLIDING))


def hunyuan_dense(config: Config) -> Decoder:
    config.insist(use_cla=False, use_mla=False, use_qk_norm=True, use_rotary_pos_emb=True, norm_type="rms")
    config.insist(add_classification_head=False, position_embedding_xdrope=False, vit_type=None)
    if "head_dim" not in config:
        config = config.with_aliases(attention_head_dim="head_dim")
    decoder = Decoder.read(config.over(**HUNYUAN))
    refuse_windows(config, decoder.context)
    return replace(decoder, frequencies=_hunyuan_frequencies(config, decoder), qk_norm="after_rope", mlp_bias=False)


def _hunyuan_frequencies(config: Config, decoder: Decoder) -> tuple[float, ...]:
    """Hunyuan's "dynamic" RoPE with an `alpha` is static, despite its name: it only raises the base."""
    rope = rope_section(config)
    width = decoder.head_width
    if rope_kind(rope) != "dynamic" or not rope.get("alpha", float, 0.0) or width == 2:
        return decoder.frequencies
    return rope_frequencies(rope_theta(config) * rope.positive("alpha") ** (width / (width - 2)), width)


def hunyuan_moe(config: Config) -> Decoder:
    config = config.with_aliases(num_experts_per_tok="moe_topk", num_local_experts="num_experts")
    config.insist(use_mixed_mlp_moe=True, norm_topk_prob=True, routed_scaling_factor=1, moe_layer_num_skipped=0)
    config.insist(moe_drop_tokens=False, group_limited_greedy=False)
    decoder = hunyuan_dense(config)
    experts = tuple(_hunyuan_experts(config, layer, decoder.inner) for layer in range(decoder.layers))
    return replace(decoder, experts=experts)


def _hunyuan_experts(config: Config, layer: int, dense_inner: int) -> Experts:
    experts = Experts(
        total=_layer_size(config, "num_experts", layer, 1),
        chosen=_layer_size(config, "moe_topk", layer, 1),
        inner=_layer_size(config, "moe_intermediate_size", layer, dense_inner),
        shared=_layer_size(config, "num_shared_expert", layer, 1),
        router="gate.wg",
    )
    if not experts.chosen <= experts.total <= MOST_EXPERTS:
        raise config.fault(f"moe_topk must be at most num_experts, and that at most {MOST_EXPERTS}")
    return experts


def _layer_size(config: Config, key: str, layer: int, default: int) -> int:
    """From a key that holds one number for all the layers, or one for each."""
    values = config.items(key, int, (default,))
    index = 0 if len(values) == 1 else layer
    if index >= len(values) or values[index] < 1:
        raise config.fault(f"{key} must hold a positive number for each layer")
    return values[index]


def hunyuan(config: Config) -> Decoder:
    """Hunyuan as first published, whose model_type does not say whether it has experts."""
    has_experts = any(count > 1 for count in config.items("num_experts", int, ()))
    return hunyuan_moe(config) if has_experts else hunyuan_dense(config)
