"""Writes the 1B shape as a GGUF file of random blocks, for `jz bench text -m FILE.gguf --against llama.cpp`.

python -m tests.by_hand.random_gguf Q4_K_M|Q8_0 FILE.gguf
"""

import json
import sys

import gguf
import numpy as np

from jiuzhang_cli.machines.blocks import GGUF_BLOCKS
from tests.helpers.processes import SAMPLES

SHAPE = SAMPLES / "llama-1b-shape/config.json"


def random_blocks(type_name, rows, columns):
    """Some rows of random bits, repeated. Their scales give weights of about 0.02."""
    block = GGUF_BLOCKS[type_name]
    blocks = np.random.default_rng(rows).integers(0, 256, (257, columns // block.columns, block.nbytes), np.uint8)
    scale = {"Q8_0": 3e-4, "Q4_K": 8e-5, "Q6_K": 1.5e-5}[type_name]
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
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_byte_vocabulary(writer, size):
    """The bytes, and then merges of two and of three signs, so that it takes as long to read as a real one."""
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
    make(*sys.argv[1:])
