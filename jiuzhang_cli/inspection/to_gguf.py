"""Write a Llama folder as an F16 GGUF, so that llama.cpp is timed on the same weights. Arguments: FOLDER OUT.gguf"""

import sys
from pathlib import Path

import gguf

from jiuzhang_cli.checkpoints.source import Source
from jiuzhang_cli.checkpoints.weights import StoredWeights, manifest, read_parts
from jiuzhang_cli.models.decoder import Decoder


def convert(folder: Path, target: Path) -> None:
    source = Source(str(folder), folder)
    c = Decoder.read(source.config("config.json"))
    out = gguf.GGUFWriter(target, "llama")
    out.add_context_length(c.context)
    out.add_embedding_length(c.width)
    out.add_block_count(c.layers)
    out.add_feed_forward_length(c.inner)
    out.add_head_count(c.heads)
    out.add_head_count_kv(c.kv_heads)
    out.add_key_length(c.head_width)
    out.add_value_length(c.head_width)
    out.add_layer_norm_rms_eps(c.eps)
    out.add_rope_freq_base(c.frequencies[1] ** (-c.head_width / 2))
    out.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    # The benchmark feeds token ids, so the file needs no vocabulary.
    out.add_tokenizer_model("none")
    out.add_vocab_size(c.vocabulary)

    weights = StoredWeights("text", source.name, *read_parts(source, ["model"]))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, c.layers)
    for name, spec in manifest([c.plan(1, 1)]).items():
        weight = weights.tensor(name, "float16" if len(spec.shape) == 2 else "float32")
        if "q_proj" in name or "k_proj" in name:  # ggml rotates neighbours, where transformers rotates halves
            weight = weight.unflatten(0, (-1, 2, c.head_width // 2)).transpose(1, 2).flatten(0, 2)
        out.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), weight.numpy())
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


if __name__ == "__main__":
    convert(Path(sys.argv[1]), Path(sys.argv[2]))
