"""GGUF files of the small Qwen checkpoints, laid out as llama.cpp's converter does it."""

import re

import gguf
import torch
import transformers
from safetensors.torch import load_file

from tests.helpers import gguf_files
from tests.helpers.gguf_files import Type

ARCHITECTURES = {
    "qwen3_5": gguf.MODEL_ARCH.QWEN35,
    "qwen3_5_moe": gguf.MODEL_ARCH.QWEN35MOE,
    "qwen3_vl": gguf.MODEL_ARCH.QWEN3VL,
    "qwen3_vl_moe": gguf.MODEL_ARCH.QWEN3VLMOE,
}
HEAD_NAMES = {"fc": "eh_proj", "pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm"}
HEAD_NAMES |= {"norm": "shared_head_norm"}
# Newer converters join these, in dense models.
JOINED = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}


def settings_of(c):
    settings = {
        "block_count": c.num_hidden_layers,
        "context_length": c.max_position_embeddings,
        "embedding_length": c.hidden_size,
        "feed_forward_length": getattr(c, "intermediate_size", None),
        "attention.head_count": c.num_attention_heads,
        "attention.head_count_kv": c.num_key_value_heads,
        "attention.key_length": c.head_dim,
        "attention.layer_norm_rms_epsilon": c.rms_norm_eps,
        "rope.freq_base": c.rope_parameters["rope_theta"],
        "rope.dimension_sections": [*c.rope_parameters["mrope_section"], 0],
    }
    if "moe" in c.model_type:
        settings |= {"expert_count": c.num_experts, "expert_used_count": c.num_experts_per_tok}
        settings["expert_feed_forward_length"] = c.moe_intermediate_size
    if "vl" in c.model_type:
        return settings | {"n_deepstack_layers": 2}
    if "moe" in c.model_type:
        settings["expert_shared_feed_forward_length"] = c.shared_expert_intermediate_size
    return settings | {
        "block_count": c.num_hidden_layers + 1,
        "nextn_predict_layers": 1,
        "ssm.conv_kernel": c.linear_conv_kernel_dim,
        "ssm.state_size": c.linear_key_head_dim,
        "ssm.group_count": c.linear_num_key_heads,
        "ssm.time_step_rank": c.linear_num_value_heads,
        "ssm.inner_size": c.linear_num_value_heads * c.linear_value_head_dim,
        "attention.recurrent_layers": [kind == "linear_attention" for kind in c.layer_types] + [False],
        "rope.dimension_count": c.head_dim // 4,
    }


def as_converted(name, tensor, c):
    """One of Qwen3.5's tensors: the key heads take turns among the value heads, and some values are changed."""

    def in_turns(rows):
        groups = rows.unflatten(0, (c.linear_num_key_heads, c.linear_num_value_heads // c.linear_num_key_heads, -1))
        return groups.transpose(0, 1).flatten(0, 2)

    if re.search("in_proj_qkv|conv1d", name):
        keys_end = 2 * c.linear_num_key_heads * c.linear_key_head_dim
        return torch.cat([tensor[:keys_end], in_turns(tensor[keys_end:])]).squeeze(1)
    if "A_log" in name:
        return -in_turns(tensor).exp()
    if re.search("in_proj|dt_bias", name):
        return in_turns(tensor)
    if "out_proj" in name:
        return in_turns(tensor.T).T
    return tensor + 1 if name.endswith("norm.weight") and "linear_attn" not in name else tensor


def as_last_block(name, c):
    """Rename the head that drafts as one more layer, as the converter does."""
    for own, converted in HEAD_NAMES.items():
        name = name.replace(f"mtp.{own}.", f"blk.{c.num_hidden_layers}.nextn.{converted}.")
    return name.replace("mtp.layers.0", f"model.layers.{c.num_hidden_layers}")


def convert(folder, target, matrix_type=Type.F32, replaced=None):
    config = transformers.AutoConfig.from_pretrained(folder)
    text = config.text_config
    architecture = ARCHITECTURES[config.model_type]
    names = gguf.get_tensor_name_map(architecture, text.num_hidden_layers + 1)
    stored = load_file(folder / "model.safetensors")
    stored = {as_last_block(name, text): tensor.float() for name, tensor in stored.items()}
    for name in [name for name in stored if name.endswith("gate_up_proj")]:
        halves = stored.pop(name).chunk(2, dim=1)
        stored[name.replace("gate_up_proj", "gate_proj.weight")] = halves[0]
        stored[name.replace("gate_up_proj", "up_proj.weight")] = halves[1]
        stored[name.replace("gate_up_proj", "down_proj.weight")] = stored.pop(name.replace("gate_up", "down"))
    tensors = {}
    for name, tensor in stored.items():
        if re.search(r"visual|experts\.[1-9]", name):
            continue
        if ".experts.0." in name:
            tensor = torch.stack([stored[name.replace("experts.0", f"experts.{n}")] for n in range(text.num_experts)])
        elif "vl" not in config.model_type:
            tensor = as_converted(name, tensor, text)
        name = name.replace("language_model.", "").replace("experts.0", "experts").replace("dt_bias", "dt_proj.bias")
        tensors[names.get_name(name, try_suffixes=(".weight", ".bias")) or name] = tensor
    if config.model_type == "qwen3_5":
        for joined, parts in JOINED.items():
            tensors[f"blk.0.{joined}.weight"] = torch.cat([tensors.pop(f"blk.0.{part}.weight") for part in parts])
    if config.model_type == "qwen3_5_moe":  # as the converter's --fuse-gate-up-exps leaves them
        for gate in [name for name in tensors if "gate_exps" in name]:
            halves = [tensors.pop(gate), tensors.pop(gate.replace("gate", "up"))]
            tensors[gate.replace("gate", "gate_up")] = torch.cat(halves, dim=1)
    prefix = gguf.MODEL_ARCH_NAMES[architecture]
    keys = {f"{prefix}.{key}": value for key, value in settings_of(text).items()} | gguf_files.vocabulary(folder)
    arrays = replaced or {name: tensor.numpy() for name, tensor in tensors.items()}
    return gguf_files.write(target, prefix, keys, arrays, matrix_type)
