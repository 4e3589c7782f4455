"""How each family's config varies the one decoder."""

from dataclasses import replace

from jiuzhang_cli.models.config import Config
from jiuzhang_cli.models.decoder import Decoder, Experts


def mistral(config: Config) -> Decoder:
    decoder = Decoder.read(config.over(num_key_value_heads=8, max_position_embeddings=131072))
    return replace(decoder, windows=windows(config, decoder.layers, first_sliding=0))


def qwen2(config: Config) -> Decoder:
    return replace(qwen(config), qkv_bias=True, output_bias=False)


def qwen3(config: Config) -> Decoder:
    return replace(qwen(config.over(head_dim=128)), qk_norm="before_rope")


def qwen(config: Config) -> Decoder:
    decoder = Decoder.read(config.over(max_position_embeddings=32768))
    if not config.get("use_sliding_window", bool, False):
        return decoder
    return replace(decoder, windows=windows(config, decoder.layers, config.get("max_window_layers", int, 28)))


def windows(config: Config, layers: int, first_sliding: int) -> tuple[int | None, ...]:
    """A null window is none, but an absent one is transformers' default."""
    window = config.size("sliding_window", 4096) if config.values.get("sliding_window", 1) is not None else None
    usual = tuple("sliding_attention" if layer >= first_sliding else "full_attention" for layer in range(layers))
    kinds = config.items("layer_types", str, usual)
    if len(kinds) != layers or not set(kinds) <= {"sliding_attention", "full_attention"}:
        raise config.fault("layer_types must name full_attention or sliding_attention for each layer")
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)


def hunyuan(config: Config) -> Decoder:
    """Dense or a mixture of experts. The first release names neither in its model_type."""
    config.insist(use_cla=False, use_mla=False, use_qk_norm=True, use_rotary_pos_emb=True, norm_type="rms")
    config.insist(add_classification_head=False, position_embedding_xdrope=False, vit_type=None)
    decoder = Decoder.read(config.over(rms_norm_eps=1e-5, head_dim=config.values.get("attention_head_dim")))
    decoder = replace(decoder, qk_norm="after_rope")
    if config.values["model_type"] == "hunyuan_v1_dense" or max(config.items("num_experts", int, (1,)), default=1) <= 1:
        return decoder
    config.insist(use_mixed_mlp_moe=True, norm_topk_prob=True, routed_scaling_factor=1, moe_layer_num_skipped=0)
    config.insist(moe_drop_tokens=False, group_limited_greedy=False)

    def per_layer(key: str, default: int) -> tuple[int, ...]:
        values = config.items(key, int, (default,))
        values *= decoder.layers if len(values) == 1 else 1
        if len(values) < decoder.layers or min(values) < 1:
            raise config.fault(f"{key} must hold a positive number for each layer")
        return values

    counts, chosen = per_layer("num_experts", 1), per_layer("moe_topk", 1)
    if max(counts) > 1024 or any(top > count for top, count in zip(chosen, counts, strict=False)):
        raise config.fault("moe_topk must be at most num_experts, and that at most 1024")
    sizes = per_layer("moe_intermediate_size", decoder.inner), per_layer("num_shared_expert", 1)
    return replace(decoder, experts=tuple(map(Experts, counts, chosen, *sizes)))
