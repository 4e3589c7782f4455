"""Small checkpoints of Phi and Ministral 3, whose rules for long texts start after `TRAINED` tokens."""

import json
import math

import gguf
import numpy as np
import torch
import transformers
from safetensors.torch import load_file

from tests.helpers import checkpoints, gguf_files

TRAINED = 100
# What sets each kind of Phi apart. The first is like Phi-4-mini, and the last like Phi-3-mini-4k.
PHIS = {
    "partly rotated": {"partial_rotary_factor": 0.6, "tie_word_embeddings": True, "sliding_window": 5000},
    "wholly rotated": {"num_key_value_heads": 6},
    "windowed": {"sliding_window": 40, "rope_scaling": None},
}
FP8 = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None, "dequantize": False}
FP8 |= {"modules_to_not_convert": ["model.vision_tower", "model.multi_modal_projector", "lm_head"]}


def phi(folder, kind="partly rotated", **changes):
    """Write the config with the older keys that Microsoft's have."""
    rotated = PHIS[kind].get("partial_rotary_factor", 1.0)
    pairs = int(20 * rotated) // 2
    factors = {"short_factor": [1 + n / 20 for n in range(pairs)], "long_factor": [1.1 + 3 * n for n in range(pairs)]}
    settings = {"original_max_position_embeddings": TRAINED, "rope_scaling": {"type": "longrope", **factors}}
    settings |= {"hidden_size": 120, "rope_theta": 5e4} | PHIS[kind] | changes
    checkpoints.llama(folder, kind="phi3", **settings)
    config = json.loads((folder / "config.json").read_text()) | settings
    del config["rope_parameters"], config["head_dim"]
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def ministral(folder, fp8=False, width=72, inner=150):
    """Write a checkpoint with a vision tower, as Mistral's have."""
    torch.manual_seed(0)
    rope = {"rope_type": "yarn", "rope_theta": 5e4, "factor": 12.0, "original_max_position_embeddings": TRAINED}
    rope |= {"mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 32.0, "beta_slow": 1.0, "llama_4_scaling_beta": 0.1}
    text = {"model_type": "ministral3", "vocab_size": checkpoints.VOCABULARY, "max_position_embeddings": 1200}
    text |= {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": 2, "rope_parameters": rope}
    text |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 16, "tie_word_embeddings": not fp8}
    vision = {"model_type": "pixtral", "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "head_dim": 8, "image_size": 28, "patch_size": 14}
    config = transformers.Mistral3Config(text_config=text, vision_config=vision, tie_word_embeddings=not fp8)
    checkpoints.randomised(transformers.Mistral3ForConditionalGeneration(config)).bfloat16().save_pretrained(folder)
    checkpoints.write_tokenizer(folder)
    if fp8:
        checkpoints.edit_weights(folder / "model.safetensors", _to_fp8)
        checkpoints.edit_json(folder / "config.json", quantization_config=FP8)
    return folder


def _to_fp8(weights):
    for name, weight in list(weights.items()):
        if "language_model" in name and name.endswith("_proj.weight"):
            scale = (weight.abs().max() / 440).bfloat16()
            weights[name] = (weight.float() / scale).to(torch.float8_e4m3fn)
            weights[f"{name}_scale_inv"] = scale
            weights[name.replace(".weight", ".activation_scale")] = torch.tensor(0.02).bfloat16()


def reference(folder):
    """Load transformers' model in float32, with any FP8 weights widened."""
    config = transformers.AutoConfig.from_pretrained(folder)
    if hasattr(config, "quantization_config"):
        config.quantization_config["dequantize"] = True
    return auto_class(config).from_pretrained(folder, config=config, dtype=torch.float32)


def auto_class(config):
    has_tower = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM


def as_gguf(folder, target):
    """Write a file of float32 weights, with the keys and the order of rows that llama.cpp's converter gives."""
    config = transformers.AutoConfig.from_pretrained(folder).get_text_config()
    rope = config.rope_parameters
    keys = {
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "block_count": config.num_hidden_layers,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": rope["rope_theta"],
        "rope.scaling.original_context_length": TRAINED,
    }
    tensors = {}
    if config.model_type == "phi3":
        architecture = gguf.MODEL_ARCH.PHI3
        keys["rope.dimension_count"] = int(20 * rope["partial_rotary_factor"])
        keys["attention.sliding_window"] = config.sliding_window or 0
        if "long_factor" in rope:
            keys["rope.scaling.attn_factor"] = math.sqrt(1 + math.log(1200 / TRAINED) / math.log(TRAINED))
            tensors = {f"rope_factors_{kind}.weight": np.float32(rope[f"{kind}_factor"]) for kind in ("long", "short")}
    else:
        architecture = gguf.MODEL_ARCH.MISTRAL3
        keys |= {"attention.key_length": 16, "rope.scaling.type": "yarn", "rope.scaling.factor": rope["factor"]}
        keys |= {"rope.scaling.yarn_log_multiplier": 1.0, "attention.temperature_scale": rope["llama_4_scaling_beta"]}
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, weight in load_file(folder / "model.safetensors").items():
        if name.endswith((".q_proj.weight", ".k_proj.weight")) and "vision" not in name:
            weight = weight.unflatten(0, (-1, 2, 8)).transpose(1, 2).flatten(0, 2)
        if stored := names.get_name(name.removeprefix("language_model."), try_suffixes=(".weight",)):
            tensors[stored] = weight.float().numpy()
    name = gguf.MODEL_ARCH_NAMES[architecture]
    metadata = {f"{name}.{key}": value for key, value in keys.items()} | gguf_files.vocabulary(folder)
    return gguf_files.write(target, name, metadata, tensors)
