"""How Phi's config varies the shared decoder. The defaults are those of transformers' config class."""

from dataclasses import replace

from jiuzhang_cli.models.config import Config
from jiuzhang_cli.models.decoder import Decoder
from jiuzhang_cli.models.rotary import read_long_rope, rope_kind, rope_section, rope_theta

DEFAULTS = {
    "vocab_size": 32064,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}
# The first checkpoints called LongRoPE by the other two names.
LONG_ROPE_NAMES = ("longrope", "su", "yarn")


def phi3(config: Config) -> Decoder:
    config = config.over(**DEFAULTS)
    config.insist(layer_types=None)
    rope = rope_section(config)
    kind = rope_kind(rope)
    if kind not in ("default", *LONG_ROPE_NAMES):
        raise rope.fault(f"RoPE scaling with rope_type {kind[:40]!r} is not supported")
    rotated = rope.positive("partial_rotary_factor", config.positive("partial_rotary_factor", 1.0))
    unscaled = {"rope_theta": rope_theta(config), "partial_rotary_factor": rotated}
    decoder = Decoder.read(config.with_values(rope_scaling=unscaled), rotated)
    decoder = replace(decoder, stacked_projections=True, qkv_bias=False, output_bias=False, mlp_bias=False)
    window = config.size("sliding_window", decoder.context)
    if window < decoder.context:
        decoder = replace(decoder, windows=(window,) * decoder.layers)
    rope.insist(divisors=None)
    if kind == "default":
        rope.insist(attention_factor=1)
        return decoder
    short, long = read_long_rope(config, 2 * len(decoder.frequencies), decoder.context)
    return replace(decoder, frequencies=short.frequencies, rope_scale=short.scale, long_rope=long)
