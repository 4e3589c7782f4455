"""How Gemma 3 and 4 are spelled: in GGUF files, as tokens, and when they call a tool."""

from collections.abc import Mapping
from typing import Any

from tokenizers import normalizers

from jiuzhang_cli.checkpoints.formats.stored import StoredTensor, Tensors
from jiuzhang_cli.checkpoints.gguf.conversion import (
    DECODER_KEYS,
    QK_NORM_NAMES,
    Conversion,
    in_layers,
    stack_of_experts,
)
from jiuzhang_cli.checkpoints.gguf.reading import Entry
from jiuzhang_cli.checkpoints.tokenizers.rules import (
    SENTENCEPIECE_BPE,
    SPACE_MARK,
    TokenizerClass,
    sentencepiece_decoder,
)
from jiuzhang_cli.models.config import FULL, MOST_LAYERS, SLIDING, Config
from jiuzhang_cli.text.tools.formats import CallFormat

GEMMA3_OPTIONAL_KEYS = {
    "attention.sliding_window": "sliding_window",
    "attention.sliding_window_pattern": "sliding_window_pattern",
    "final_logit_softcapping": "final_logit_softcapping",
    "rope.freq_base_swa": "rope_local_base_freq",
}
GEMMA4_OPTIONAL_KEYS = GEMMA3_OPTIONAL_KEYS | {
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attention.key_length_swa": "sliding_head_dim",
    "attention.value_length_swa": "sliding_value_dim",
    "rope.dimension_count_swa": "sliding_rotary_dim",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "expert_count": "num_experts",
    "expert_used_count": "top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
}
GEMMA3_NAMES = QK_NORM_NAMES | in_layers(
    "model.layers",
    post_attention_norm="post_attention_layernorm",
    ffn_norm="pre_feedforward_layernorm",
    post_ffw_norm="post_feedforward_layernorm",
)
LAYER_INPUT_NAMES = {
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
} | in_layers(
    "model.layers", inp_gate="per_layer_input_gate", proj="per_layer_projection", post_norm="post_per_layer_input_norm"
)
MIXTURE_NAMES = in_layers(
    "model.layers",
    ffn_gate_inp="router.proj",
    pre_ffw_norm_2="pre_feedforward_layernorm_2",
    post_ffw_norm_1="post_feedforward_layernorm_1",
    post_ffw_norm_2="post_feedforward_layernorm_2",
    **{"ffn_gate_inp.scale": "router.scale", "ffn_down_exps.scale": "router.per_expert_scale"},
)
EXPERT_NAMES = in_layers(
    "model.layers", **{f"ffn_{matrix}_exps": f"experts.{matrix}_proj" for matrix in ("gate", "up", "gate_up", "down")}
)
SCALAR_NAMES = in_layers("model.layers", layer_output_scale="layer_scalar")

# The file does not say that the 27B model scales its scores differently. llama.cpp knows it by its depth.
LAYERS_OF_27B = 62
# The converter stops a frequency by dividing it by far more than this.
STOPPING_DIVISOR = 1e20


def gemma3_settings(config: Config, entries: Mapping[str, Entry]) -> dict[str, Any]:
    head_width = config.size("head_dim")
    if config.size("num_hidden_layers") == LAYERS_OF_27B:
        head_width = config.size("hidden_size") // config.size("num_attention_heads")
    settings = {"query_pre_attn_scalar": head_width, "rope_parameters": {FULL: config.values["rope_parameters"]}}
    if not config.get("sliding_window", int, 0):
        return settings | {"sliding_window_pattern": 1}
    if isinstance(config.values.get("sliding_window_pattern"), list):
        return settings | {"layer_types": _kinds(config), "sliding_window_pattern": None}
    return settings


def gemma4_settings(config: Config, entries: Mapping[str, Entry]) -> dict[str, Any]:
    kinds = _kinds(config)
    first_full = kinds.index(FULL) if FULL in kinds else 0
    sliding_width = config.size("sliding_head_dim")
    config.insist(sliding_value_dim=sliding_width, sliding_rotary_dim=sliding_width)
    widths = {SLIDING: sliding_width, FULL: config.size("head_dim")}
    layers = zip(kinds, _by_layer(config, "num_key_value_heads", int), strict=True)
    sizes = [{"head_dim": widths[kind], "num_key_value_heads": kv_heads} for kind, kv_heads in layers]
    inners = _by_layer(config, "intermediate_size", int)
    layer_inputs = entries.get("per_layer_token_embd.weight")
    sliding_rope = {"rope_theta": config.positive("rope_local_base_freq", 1e4)}
    return {
        "layer_types": kinds,
        "per_layer_config": {str(layer): own for layer, own in enumerate(sizes)},
        "intermediate_size": inners[0],
        "use_double_wide_mlp": inners[-1] != inners[0],
        "attention_k_eq_v": f"blk.{first_full}.attn_v.weight" not in entries,
        "enable_moe_block": "blk.0.ffn_gate_inp.weight" in entries,
        "vocab_size_per_layer_input": layer_inputs.spec.shape[0] if layer_inputs else None,
        "rope_parameters": {SLIDING: sliding_rope, FULL: _proportional(config.section("rope_parameters"))},
    }


def _proportional(rope: Config) -> dict[str, Any]:
    """Read which frequencies turn. The converter stores that as a divisor for each."""
    divisors = rope.items("divisors", float, ())
    turning = divisors.count(1.0)
    if (
        rope.get("rope_type", str) != "default"
        or not turning
        or min(divisors[turning:], default=1e30) < STOPPING_DIVISOR
    ):
        raise rope.fault("rope_freqs.weight should keep the first frequencies, and stop the rest")
    share = (turning + 0.5) / len(divisors) if turning < len(divisors) else 1.0  # it is rounded down again
    return {"rope_type": "proportional", "rope_theta": rope.positive("rope_theta"), "partial_rotary_factor": share}


def _kinds(config: Config) -> list[str]:
    return [SLIDING if slides else FULL for slides in _by_layer(config, "sliding_window_pattern", bool)]


def _by_layer(config: Config, key: str, kind: type) -> tuple[Any, ...]:
    """Read a key that holds one value for all the layers, or one for each."""
    layers = config.size("num_hidden_layers", most=MOST_LAYERS)
    values: tuple[Any, ...] = config.items(key, kind)
    if len(values) not in (1, layers):
        raise config.fault(f"{key} must hold a value for each layer")
    return values * (layers // len(values))


def bare_scalar(name: str, tensor: StoredTensor, config: Config) -> Tensors:
    return {name.removesuffix(".weight"): tensor}


# The converter adds the one that Gemma 3's norms would add to their weights.
GEMMA3_GGUF = Conversion(
    {"model_type": "gemma3_text", "norms_hold_their_offset": True},
    DECODER_KEYS,
    GEMMA3_NAMES,
    optional_keys=GEMMA3_OPTIONAL_KEYS,
    finish=gemma3_settings,
)
GEMMA4_GGUF = Conversion(
    {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0},
    DECODER_KEYS | {"attention.sliding_window": "sliding_window"},
    GEMMA3_NAMES | LAYER_INPUT_NAMES | MIXTURE_NAMES | EXPERT_NAMES | SCALAR_NAMES,
    restore={**dict.fromkeys(EXPERT_NAMES, stack_of_experts), **dict.fromkeys(SCALAR_NAMES, bare_scalar)},
    optional_keys=GEMMA4_OPTIONAL_KEYS,
    finish=gemma4_settings,
    also_made_from=("gemma4_unified",),
)
# The converter leaves out an assistant's centroids.
ASSISTANT_GGUF = GEMMA4_GGUF._replace(
    fixed={"model_type": "gemma4_assistant"},
    keys={**GEMMA4_GGUF.keys, "embedding_length_out": "backbone_hidden_size"},
    names=GEMMA3_NAMES | SCALAR_NAMES | {f"nextn.{name}": name for name in ("pre_projection", "post_projection")},
    derived_from=("nextn_predict_layers",),
    also_made_from=(),
)


def _text_rules(backend: Any, options: Config) -> None:
    """Mark the spaces. None is added, and a text is not cut into words."""
    backend.normalizer = normalizers.Replace(" ", SPACE_MARK)
    backend.decoder = sentencepiece_decoder(stripped_spaces=0)


TOKENS = {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")}
TOKENIZER = TokenizerClass(_text_rules, SENTENCEPIECE_BPE, TOKENS, has_unknown_token=True)

CALLS = CallFormat(
    opening="<|tool_call>",
    before_name=("call:",),
    before_arguments=("",),
    spelling="bare keys",
    closing=("<tool_call|>",),
    next_opening="<|tool_call>",
    has_text_beside_calls=False,  # they put it after the results, and then end the turn that is to go on
)
