"""How Hunyuan's configs vary the shared decoder. The defaults are those of transformers' config classes."""

from dataclasses import replace

from jiuzhang_cli.models.config import Config
from jiuzhang_cli.models.decoder import USUAL_SIZES, Decoder
from jiuzhang_cli.models.experts import MOST_EXPERTS, Experts
from jiuzhang_cli.models.rotary import rope_frequencies, rope_kind, rope_section, rope_theta
from jiuzhang_cli.models.text import refuse_windows

HUNYUAN = {**USUAL_SIZES, "vocab_size": 290943, "rms_norm_eps": 1e-5}


def hunyuan_dense(config: Config) -> Decoder:
    config.insist(use_cla=False, use_mla=False, use_qk_norm=True, use_rotary_pos_emb=True, norm_type="rms")
    config.insist(add_classification_head=False, position_embedding_xdrope=False, vit_type=None)
    if "head_dim" not in config:
        config = config.with_aliases(attention_head_dim="head_dim")
    decoder = Decoder.read(config.over(**HUNYUAN))
    refuse_windows(config, decoder.context)
    return replace(decoder, frequencies=_hunyuan_frequencies(config, decoder), qk_norm="after_rope", mlp_bias=False)


def _hunyuan_frequencies(config: Config, decoder: Decoder) -> tuple[float, ...]:
    """Compute RoPE's frequencies. Hunyuan's "dynamic" kind with an `alpha` is static: it only raises the base."""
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
    """Read a layer's size from a key that holds one number for all the layers, or one for each."""
    values = config.items(key, int, (default,))
    index = 0 if len(values) == 1 else layer
    if index >= len(values) or values[index] < 1:
        raise config.fault(f"{key} must hold a positive number for each layer")
    return values[index]


def hunyuan(config: Config) -> Decoder:
    """Read Hunyuan's config as first published, whose model_type does not say whether it has experts."""
    has_experts = any(count > 1 for count in config.items("num_experts", int, ()))
    return hunyuan_moe(config) if has_experts else hunyuan_dense(config)
