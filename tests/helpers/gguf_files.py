"""GGUF files of the small test checkpoints, written by the `gguf` package as llama.cpp's converter lays them out."""

import json
import re

import gguf
import numpy as np
import torch
import transformers
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file

ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE,
    "hunyuan_v1_dense": gguf.MODEL_ARCH.HUNYUAN_DENSE,
    "hunyuan_v1_moe": gguf.MODEL_ARCH.HUNYUAN_MOE,
    "gpt2": gguf.MODEL_ARCH.GPT2,
}
EXACT = ("ffn_gate_inp", "ffn_gate_inp_shexp", "position_embd", "ssm_conv1d")


def convert(folder, target, matrix_type=Type.F32, pieces=1, metadata=None, change=None):
    """Write a folder as GGUF, and give the first file.

    `metadata` adds keys, or removes those that it sets to None. `change` edits the tensors.
    """
    config = transformers.AutoConfig.from_pretrained(folder)
    architecture = gguf.MODEL_ARCH_NAMES[ARCHITECTURES[config.model_type]]
    tensors = _tensors(folder, config)
    if change:
        change(tensors)
    keys = {f"{architecture}.{key}": value for key, value in _settings(config).items()} | vocabulary(folder)
    return write(target, architecture, keys | (metadata or {}), tensors, matrix_type, pieces)


def write(target, architecture, metadata, tensors=(), matrix_type=Type.F32, pieces=1):
    tensors = dict(tensors)
    writer = gguf.GGUFWriter(target, architecture, split_max_tensors=-(-len(tensors) // pieces) if pieces > 1 else 0)
    for key, value in metadata.items():
        if isinstance(value, list):
            writer.add_array(key, value)
        elif value is not None:
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for name, values in tensors.items():
        if isinstance(values, tuple):  # bytes, and their type
            writer.add_tensor(name, values[0], raw_dtype=values[1])
            continue
        stays_exact = values.ndim == 1 or name.removesuffix(".weight").endswith(EXACT)
        stored_type = Type.F32 if stays_exact else matrix_type(name) if callable(matrix_type) else matrix_type
        writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(values), stored_type), raw_dtype=stored_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(target)[0]


def vocabulary(folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"] | {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    controls = {token["id"] for token in tokenizer["added_tokens"]}
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": sorted(ids, key=ids.get),
        "tokenizer.ggml.token_type": [3 if index in controls else 1 for index in range(len(ids))],
        "tokenizer.ggml.merges": [" ".join(merge) for merge in tokenizer["model"]["merges"]],
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.chat_template": (folder / "chat_template.jinja").read_text(),
    }


def _settings(config):
    settings = {
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "block_count": config.num_hidden_layers,
        "attention.head_count": config.num_attention_heads,
    }
    if config.model_type == "gpt2":
        return settings | {"feed_forward_length": config.n_inner, "attention.layer_norm_epsilon": 1e-5}
    settings |= {
        "feed_forward_length": config.intermediate_size,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
    }
    if config.model_type == "hunyuan_v1_moe":
        settings |= {"expert_count": config.num_experts, "expert_used_count": config.moe_topk}
        settings |= {"expert_feed_forward_length": config.intermediate_size, "expert_shared_count": 1}
    if config.model_type == "qwen3_moe":
        settings |= {"expert_count": config.num_experts, "expert_used_count": config.num_experts_per_tok}
        settings |= {"expert_feed_forward_length": config.moe_intermediate_size}
    return settings | _rope_settings(config.rope_parameters, config.head_dim)


def _rope_settings(rope, width):
    if "alpha" in rope:
        base = rope["rope_theta"] * rope["alpha"] ** (width / (width - 2))
        return {"rope.freq_base": base, "rope.scaling.type": "none", "rope.scaling.factor": 1.0}
    settings = {"rope.freq_base": rope["rope_theta"], "rope.dimension_count": width}
    if rope["rope_type"] in ("linear", "yarn"):
        settings |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
        settings["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    return settings


def _tensors(folder, config):
    """Give the tensors under the names in the `gguf` package's own table."""
    architecture = ARCHITECTURES[config.model_type]
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    stored = {name: tensor.float() for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}
    tensors = {}
    for name, tensor in stored.items():
        if architecture == gguf.MODEL_ARCH.LLAMA and re.search("[qk]_proj", name):
            tensor = tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        elif re.search(r"\.c_\w+\.weight", name):
            tensor = tensor.T
        elif ".experts.0." in name:
            tensor = torch.stack([stored[name.replace("experts.0", f"experts.{n}")] for n in range(config.num_experts)])
            name = name.replace("experts.0", "experts")
        elif ".experts." in name:
            continue
        tensors[names.get_name(name, try_suffixes=(".weight", ".bias"))] = tensor.numpy()
    if config.model_type == "llama" and config.rope_parameters["rope_type"] == "llama3":
        scaled = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(config).inv_freq
        plain = config.rope_parameters["rope_theta"] ** (-torch.arange(0, config.head_dim, 2) / config.head_dim)
        tensors["rope_freqs.weight"] = (plain / scaled).numpy()
    return tensors
