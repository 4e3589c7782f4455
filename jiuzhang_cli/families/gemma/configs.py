"""Reading the configs of Gemma 3 and 4, alone or inside a multimodal one. The defaults are those of transformers."""

from dataclasses import replace

from jiuzhang_cli.families.gemma.decoder import Gemma, Heads
from jiuzhang_cli.models.config import FULL, MOST_LAYERS, SLIDING, WIDEST_HEAD, Config, periodic_kinds, stored_dtype
from jiuzhang_cli.models.experts import MOST_EXPERTS, STACKED_AND_FUSED, Experts
from jiuzhang_cli.models.rotary import Rotary, read_rotary, rope_kind
from jiuzhang_cli.models.text import refuse_shared_switches

SHARED = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
}
GEMMA3 = SHARED | {"vocab_size": 262208, "num_hidden_layers": 26, "sliding_window": 4096}
GEMMA4 = SHARED | {"vocab_size": 262144, "num_hidden_layers": 30, "sliding_window": 512}
GEMMA4_ROPE = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}
# One layer in so many sees every token.
FULL_INTERVAL = 6


def gemma3(config: Config) -> Gemma:
    text = _text_section(config).over(**GEMMA3)
    refuse_shared_switches(text)
    text.insist(attn_logit_softcapping=None, use_bidirectional_attention=False)
    if "text_config" in config:  # transformers applies it only to a lone decoder
        text.insist(final_logit_softcapping=None)
    stated = text.section("rope_parameters")
    full = stated.section(FULL).with_values(**text.section("rope_scaling").values)
    ropes = {
        FULL: full.over(rope_theta=text.positive("rope_theta", 1e6)),
        SLIDING: stated.section(SLIDING).over(rope_theta=text.positive("rope_local_base_freq", 1e4)),
    }
    score_scale = text.positive("query_pre_attn_scalar", 256) ** -0.5
    kinds = _kinds(text, text.size("sliding_window_pattern", FULL_INTERVAL))
    heads = {kind: _heads(text, kind, ropes[kind], score_scale) for kind in set(kinds)}
    gemma = _gemma(text, tuple(heads[kind] for kind in kinds))
    return replace(gemma, norm_offset=0.0 if text.get("norms_hold_their_offset", bool, False) else 1.0)


def gemma4(config: Config) -> Gemma:
    return _gemma4(_text_section(config).over(**GEMMA4, hidden_size_per_layer_input=256))


def gemma4_unified(config: Config) -> Gemma:
    """Read the config of the 12B model, whose decoder has neither experts nor an embedding for each layer."""
    text = _text_section(config).over(**GEMMA4 | {"max_position_embeddings": 262144, "sliding_window": 1024})
    text.insist(hidden_size_per_layer_input=0, enable_moe_block=False)
    return _gemma4(text)


def _gemma4(text: Config) -> Gemma:
    text.insist(quantization_config=None, is_causal=True, attention_chunk_size=None, transformers_weights=None)
    text.insist(use_bidirectional_attention="vision")  # which changes nothing in a prompt without pictures
    kinds = (*_kinds(text, FULL_INTERVAL)[:-1], FULL)  # the last layer sees every token, whatever is listed
    ropes = Config(text.get("rope_parameters", dict, GEMMA4_ROPE), text.origin)
    heads = {kind: _heads(_sizes_of(text, kinds, kind), kind, ropes.section(kind), 1.0) for kind in set(kinds)}
    heads[FULL] = heads[FULL]._replace(has_value_matrix=not text.get("attention_k_eq_v", bool, False))
    gemma = _gemma(text, tuple(heads[kind] for kind in kinds))

    sharing = text.get("num_kv_shared_layers", int, 0)
    cached = len(kinds) - sharing
    if not 0 < cached <= len(kinds) or set(kinds[:cached]) != set(kinds):
        raise text.fault("num_kv_shared_layers must leave a layer of each kind with keys and values of its own")
    widening = 2 if text.get("use_double_wide_mlp", bool, False) else 1
    inners = (*gemma.inners[:cached], *(widening * inner for inner in gemma.inners[cached:]))
    experts = _experts(text) if text.get("enable_moe_block", bool, False) else None
    gemma = replace(
        gemma, inners=inners, experts=experts, sharing_layers=sharing, norms_values=True, scales_layers=True
    )
    if not text.get("hidden_size_per_layer_input", int, 0):
        return gemma
    vocabulary = text.size("vocab_size_per_layer_input", 262144)
    if vocabulary < gemma.vocabulary:
        raise text.fault("vocab_size_per_layer_input must be at least vocab_size")
    return replace(gemma, layer_input_width=text.size("hidden_size_per_layer_input"), layer_input_vocabulary=vocabulary)


def _text_section(config: Config) -> Config:
    """Return the decoder's settings. In a multimodal config, the whole model's word on tying counts."""
    if "text_config" not in config:
        return config
    refuse_shared_switches(config)
    tied = config.get("tie_word_embeddings", bool, True)
    return config.part("text_config").with_values(tie_word_embeddings=tied)


def _gemma(text: Config, layers: tuple[Heads, ...]) -> Gemma:
    text.insist(hidden_activation="gelu_pytorch_tanh")
    return Gemma(
        vocabulary=text.size("vocab_size"),
        context=text.size("max_position_embeddings"),
        width=text.size("hidden_size"),
        inners=(text.size("intermediate_size"),) * len(layers),
        heads=text.size("num_attention_heads"),
        layers=layers,
        eps=text.positive("rms_norm_eps", 1e-6),
        bias=text.get("attention_bias", bool, False),
        logit_cap=text.positive("final_logit_softcapping") if "final_logit_softcapping" in text else None,
        tied=text.get("tie_word_embeddings", bool, True),
        dtype=stored_dtype(text),
    )


def _kinds(text: Config, full_interval: int) -> tuple[str, ...]:
    layers = text.size("num_hidden_layers", most=MOST_LAYERS)
    return periodic_kinds(text, layers, full_interval, SLIDING)


def _sizes_of(text: Config, kinds: tuple[str, ...], kind: str) -> Config:
    """Return the config as layers of one kind see it.

    Google publishes what differs; transformers saves each layer's.
    """
    if "per_layer_config" in text.values:
        listed = text.section("per_layer_config").values
        by_layer = Config({number.lstrip("0") or "0": own for number, own in listed.items()}, text.origin)
        own, *others = [by_layer.section(str(layer)) for layer in range(len(kinds)) if kinds[layer] == kind]
        if any(other != own for other in others):
            raise text.fault(f"per_layer_config must say the same of every {kind} layer")
        own.refuse_unknown(("head_dim", "num_key_value_heads"))
        return own.over(**text.values)
    if kind == SLIDING:
        return text
    text = text.over(global_head_dim=512).with_aliases(global_head_dim="head_dim")
    has_own_count = text.get("attention_k_eq_v", bool, False)
    return text.with_aliases(num_global_key_value_heads="num_key_value_heads") if has_own_count else text


def _heads(text: Config, kind: str, rope: Config, score_scale: float) -> Heads:
    width = text.size("head_dim", most=WIDEST_HEAD)
    kv_heads = text.size("num_key_value_heads")
    if text.size("num_attention_heads") % kv_heads:
        raise text.fault(f"a {kind} layer has {kv_heads} key heads, which does not divide num_attention_heads")
    if width % 2:
        raise text.fault(f"a {kind} layer's heads are {width} wide, and rotary heads need an even width")
    window = text.size("sliding_window") if kind == SLIDING else None
    return Heads(kind, width, kv_heads, window, _rotary(rope, width, text.size("max_position_embeddings")), score_scale)


def _rotary(rope: Config, width: int, context: int) -> Rotary:
    """Read RoPE's frequencies. Proportional RoPE has those of a whole head, but stops all except the fastest."""
    theta = rope.positive("rope_theta")
    if rope_kind(rope) != "proportional":
        return read_rotary(Config({"rope_parameters": dict(rope.values)}, rope.origin), width, context)
    share = rope.positive("partial_rotary_factor", 1.0)
    if share > 1:
        raise rope.unsupported("partial_rotary_factor")
    linear = {"rope_type": "linear", "rope_theta": theta, "factor": rope.positive("factor", 1.0)}
    frequencies = _rotary(Config(linear, rope.origin), width, context).frequencies
    turning = int(share * width // 2)
    return Rotary(frequencies[:turning] + (0.0,) * (width // 2 - turning))


def _experts(text: Config) -> Experts:
    total = text.size("num_experts", most=MOST_EXPERTS)
    chosen = text.size("top_k_experts", most=total)
    inner = text.size("moe_intermediate_size")
    return Experts(total, chosen, inner, shared=0, activation="tanh_gelu", storage=STACKED_AND_FUSED)
