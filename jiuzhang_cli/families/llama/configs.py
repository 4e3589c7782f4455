"""How Llama's and Mistral's configs vary the shared decoder. The defaults are those of transformers' config classes."""

from dataclasses import replace

from jiuzhang_cli.models.config import Config, sliding_windows
from jiuzhang_cli.models.decoder import USUAL_SIZES, Decoder
from jiuzhang_cli.models.text import refuse_windows

MISTRAL = USUAL_SIZES | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}


def llama(config: Config) -> Decoder:
    decoder = Decoder.read(config.over(**USUAL_SIZES))
    refuse_windows(config, decoder.context)
    return decoder


def mistral(config: Config) -> Decoder:
    config = config.over(**MISTRAL)
    decoder = Decoder.read(config)
    windows = sliding_windows(config, decoder.layers, first_sliding_layer=0)
    return replace(decoder, windows=windows, qkv_bias=False, output_bias=False, mlp_bias=False)
