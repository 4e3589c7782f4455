"""Writing a plain decoder as a GGUF file with no vocabulary, for a benchmark to give llama.cpp our weights."""

import re
from collections.abc import Iterable
from pathlib import Path

import gguf
import numpy as np

from jiuzhang_cli.checkpoints.gguf.conversion import Conversion, conversion_named, halves_apart
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.families.registry import family_of_type
from jiuzhang_cli.models.decoder import Decoder
from jiuzhang_cli.models.text import TextArchitecture

ORIGINAL_LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


def write_gguf(
    target: Path, model_type: str, decoder: TextArchitecture, weights: Iterable[tuple[str, np.ndarray]]
) -> None:
    """Write the weights of a decoder's plan in F16, by running its family's `Conversion` forwards."""
    architecture, conversion = _conversion_for(model_type, decoder)
    assert isinstance(decoder, Decoder)
    writer = gguf.GGUFWriter(target, architecture)
    _add_config(writer, decoder)
    patterns = {original: stored for stored, original in conversion.names.items()}
    for name, weight in weights:
        module, _, kind = name.rpartition(".")
        pattern = patterns[ORIGINAL_LAYER_NUMBER.sub("{}", module)]
        if pattern in conversion.restore:
            weight = _halves_interleaved(weight, decoder.head_width)
        stored_name = f"{pattern.format(*ORIGINAL_LAYER_NUMBER.findall(module))}.{kind}"
        writer.add_tensor(stored_name, weight.astype(np.float16 if weight.ndim == 2 else np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _conversion_for(model_type: str, decoder: TextArchitecture) -> tuple[str, Conversion]:
    """Find the `general.architecture` of a model, and refuse one whose converter does more than is done here."""
    if type(decoder) is Decoder and not any(decoder.experts) and not any(decoder.windows):
        for architecture in family_of_type(model_type).gguf:
            conversion = conversion_named(architecture)
            if conversion and conversion.is_made_from(model_type) and _is_plain(conversion):
                return architecture, conversion
    raise UsageError(f"This {model_type} model cannot be converted for llama.cpp here. Give its GGUF file as `model`.")


def _is_plain(conversion: Conversion) -> bool:
    """Say whether the converter only renames keys and tensors, and at most reorders the rows that RoPE pairs."""
    return not (conversion.derive or conversion.finish) and set(conversion.restore.values()) <= {halves_apart}


def _add_config(writer: gguf.GGUFWriter, decoder: Decoder) -> None:
    writer.add_context_length(decoder.context)
    writer.add_embedding_length(decoder.width)
    writer.add_block_count(decoder.layers)
    writer.add_feed_forward_length(decoder.inner)
    writer.add_head_count(decoder.heads)
    writer.add_head_count_kv(decoder.kv_heads)
    writer.add_key_length(decoder.head_width)
    writer.add_value_length(decoder.head_width)
    writer.add_layer_norm_rms_eps(decoder.eps)
    # Frequency i is the base to the power -2i / head_width.
    writer.add_rope_freq_base(decoder.frequencies[1] ** (-decoder.head_width / 2))
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    # The benchmark feeds token ids, so the file needs no vocabulary.
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(decoder.vocabulary)


def _halves_interleaved(weight: np.ndarray, head_width: int) -> np.ndarray:
    """Make neighbours of the rows that RoPE pairs, which `halves_apart` undoes."""
    halves = weight.reshape(-1, 2, head_width // 2, *weight.shape[1:])
    return halves.swapaxes(1, 2).reshape(weight.shape)
