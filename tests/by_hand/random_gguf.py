"""Writes a GGUF file of random blocks, for `jz bench text -m FILE.gguf --against llama.cpp`.

python -m tests.by_hand.random_gguf Q4_K_M|Q8_0|mixed|TYPE|gpt-oss FILE.gguf

The first four are the 1B shape. In `mixed`, the layers' matrices take the IQ1 to IQ3 types in turn, as in Unsloth's
smallest files. TYPE is one of those, such as IQ2_XS, for all of them.
The last is a sixth of gpt-oss-20b: 4 layers, and that share of its vocabulary.
"""

import json
import sys

import gguf
import numpy as np

from jiuzhang_cli.machines.blocks import GGUF_BLOCKS
from tests.helpers.processes import SAMPLES

SHAPE = SAMPLES / "llama-1b-shape/config.json"
RARE_TYPES = ("IQ3_S", "IQ2_XS", "IQ3_XXS", "IQ1_M", "IQ2_S", "IQ2_XXS", "IQ1_S")


def random_blocks(type_name, rows, columns):
    """Repeat some rows of random bits. Their scales give weights of about 0.02."""
    block = GGUF_BLOCKS[type_name]
    blocks = np.random.default_rng(rows).integers(0, 256, (257, columns // block.columns, block.nbytes), np.uint8)
    if type_name == "MXFP4":
        blocks[..., 0] = 120
    elif type_name == "IQ1_M":
        blocks[..., -1] = blocks[..., -1] & 0x0F | 0x10  # the top of its scale
    else:
        scale = {"Q8_0": 3e-4, "Q4_K": 8e-5, "Q6_K": 1.5e-5}.get(type_name, 2e-4)
        for start, value in ((block.scale, scale), (block.offset, 7.5 * scale)):
            if start is not None:
                blocks[..., start : start + 2] = np.array([value], np.float16).view(np.uint8)
    return np.resize(blocks, (rows, blocks[0].size))


def make(mix, path):
    """Q4_K_M has Q6_K for the embedding, and for the values and the way down in half of the layers."""
    config = json.loads(SHAPE.read_text())
    width, inner, layers = config["hidden_size"], config["intermediate_size"], config["num_hidden_layers"]
    keys = width * config["num_key_value_heads"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(width)
    writer.add_block_count(layers)
    writer.add_feed_forward_length(inner)
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(1e-5)
    add_byte_vocabulary(writer, config["vocab_size"])

    def add_matrix(name, rows, columns, is_finer=False):
        type_name = mix if mix == "Q8_0" else "Q6_K" if is_finer else "Q4_K"
        if mix == "mixed" and name.startswith("blk."):
            type_name = RARE_TYPES[len(writer.tensors[0]) % len(RARE_TYPES)]
        elif mix in RARE_TYPES and name.startswith("blk."):
            type_name = mix
        blocks = random_blocks(type_name, rows, columns)
        writer.add_tensor(f"{name}.weight", blocks, raw_dtype=gguf.GGMLQuantizationType[type_name])

    add_matrix("token_embd", config["vocab_size"], width, is_finer=True)
    writer.add_tensor("output_norm.weight", np.ones(width, np.float32))
    for layer in range(layers):
        is_finer = layer < layers // 8 or layer >= 7 * layers // 8 or (layer - layers // 8) % 3 == 2
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.ones(width, np.float32))
        for name, rows in {"attn_q": width, "attn_k": keys, "attn_output": width, "ffn_gate": inner}.items():
            add_matrix(f"blk.{layer}.{name}", rows, width)
        add_matrix(f"blk.{layer}.ffn_up", inner, width)
        add_matrix(f"blk.{layer}.attn_v", keys, width, is_finer)
        add_matrix(f"blk.{layer}.ffn_down", width, inner, is_finer)
    finish(writer)


def make_gpt_oss(path, layers=4, vocabulary=201088 // 6 // 64 * 64):
    """Use the types of the usual file: MXFP4 for the experts, and Q8_0 for the other large matrices."""
    width, heads, key_heads, head_width, experts = 2880, 64, 8, 64, 32
    writer = gguf.GGUFWriter(path, "gpt-oss")
    writer.add_context_length(131072)
    writer.add_embedding_length(width)
    writer.add_block_count(layers)
    writer.add_feed_forward_length(width)
    writer.add_expert_feed_forward_length(width)
    writer.add_expert_count(experts)
    writer.add_expert_used_count(4)
    writer.add_head_count(heads)
    writer.add_head_count_kv(key_heads)
    writer.add_key_length(head_width)
    writer.add_value_length(head_width)
    writer.add_sliding_window(128)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(150000.0)
    writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
    writer.add_rope_scaling_factor(32.0)
    writer.add_rope_scaling_orig_ctx_len(4096)
    add_byte_vocabulary(writer, vocabulary)
    random = np.random.default_rng(0)

    def add_floats(name, *shape, mean=0.0):
        writer.add_tensor(name, random.normal(mean, 0.02, shape).astype(np.float32))

    def add_matrix(name, type_name, *rows, columns=width):
        blocks = random_blocks(type_name, np.prod(rows), columns)
        blocks = blocks[random.permutation(len(blocks))].reshape(*rows, -1)
        writer.add_tensor(f"{name}.weight", blocks, raw_dtype=gguf.GGMLQuantizationType[type_name])
        if name.startswith("blk"):
            add_floats(f"{name}.bias", *rows)

    for name in ("token_embd", "output"):
        add_matrix(name, "Q8_0", vocabulary)
    add_floats("output_norm.weight", width, mean=1.0)
    for block in (f"blk.{layer}" for layer in range(layers)):
        for name, size in {"attn_norm": width, "post_attention_norm": width, "attn_sinks": heads}.items():
            add_floats(f"{block}.{name}.weight", size, mean=1.0)
        for name, count in {"attn_q": heads, "attn_k": key_heads, "attn_v": key_heads}.items():
            add_matrix(f"{block}.{name}", "Q8_0", count * head_width)
        add_matrix(f"{block}.attn_output", "Q8_0", width, columns=heads * head_width)
        add_floats(f"{block}.ffn_gate_inp.weight", experts, width)
        add_floats(f"{block}.ffn_gate_inp.bias", experts)
        for name in ("gate", "up", "down"):
            add_matrix(f"{block}.ffn_{name}_exps", "MXFP4", experts, width)
    finish(writer)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_byte_vocabulary(writer, size):
    """Add the bytes, and then merges of two and of three signs, so that reading takes as long as a real one's."""
    printable = [chr(code) for code in [*range(33, 127), *range(161, 173), *range(174, 256)]]
    tokens = printable + [chr(256 + index) for index in range(256 - len(printable))]
    pairs = [(first, second) for first in printable[:94] for second in printable[:94]]
    pairs += [(first + second, third) for first, second in pairs[: size // 94] for third in printable[:94]]
    del pairs[size - len(tokens) - 1 :]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*tokens, *map("".join, pairs), "<|endoftext|>"])
    writer.add_token_types([gguf.TokenType.NORMAL] * (size - 1) + [gguf.TokenType.CONTROL])
    writer.add_token_merges(list(map(" ".join, pairs)))
    writer.add_bos_token_id(size - 1)
    writer.add_eos_token_id(size - 1)


if __name__ == "__main__":
    kind, file = sys.argv[1:]
    if kind not in ("Q4_K_M", "Q8_0", "mixed", *RARE_TYPES, "gpt-oss"):
        sys.exit(__doc__)
    make_gpt_oss(file) if kind == "gpt-oss" else make(kind, file)
