"""A GGUF file's metadata, as the configs of the checkpoint that it was made from."""

from collections.abc import Mapping
from typing import Any

from jiuzhang_cli.checkpoints.gguf.conversion import POOLING, Conversion, conversion_named, keys_under
from jiuzhang_cli.checkpoints.gguf.reading import Entry
from jiuzhang_cli.families.registry import GGUF_ARCHITECTURES
from jiuzhang_cli.models.config import Config

EMBEDDING = "token_embd.weight"
HEAD = "output.weight"
# Some kinds of RoPE scaling are stored as these tensors, which say what each of RoPE's frequencies is divided by.
ROPE_TENSORS = {
    "rope_freqs.weight": "divisors",
    "rope_factors_short.weight": "short_factor",
    "rope_factors_long.weight": "long_factor",
}

ROPE_KEYS = {
    "rope.freq_base": "rope_theta",
    "rope.scale_linear": "factor",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
}
HONOURED = (*ROPE_KEYS, "rope.scaling.type", "attention.key_length", "vocab_size")
# These are notes, repeat what the tensors' shapes say, or were once written into some files and never read.
HARMLESS = (
    *("rope.scaling.finetuned", "tensor_data_layout", "use_parallel_residual"),
    *("attention.value_length", "expert_shared_feed_forward_length"),
)
# Features that are not implemented, each with the value at which it is off.
NEUTRAL = {
    "attention.causal": True,
    "expert_count": 0,
    "expert_used_count": 0,
    "pooling_type": 0,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
}
SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
HARMLESS_SAMPLING = ("sequence", "penalty_last_n", "xtc_threshold", "mirostat_tau", "mirostat_eta")
NEUTRAL_SAMPLING = {"xtc_probability": 0, "mirostat": 0}

# By llama.cpp's numbers. 0 is none, and 4 is a ranker's head.
POOLINGS = {1: "mean", 2: "cls", 3: "lasttoken"}
RANKING = 4
POOLING_FOLDER = "1_Pooling"
# A file does not say whether its vectors are normalised. llama.cpp normalises them.
MODULE_LIST = [
    {"type": f"sentence_transformers.models.{kind}", "path": path}
    for kind, path in (("Transformer", ""), ("Pooling", POOLING_FOLDER), ("Normalize", "2_Normalize"))
]

RopeLists = Mapping[str, list[float]]  # the values of the ROPE_TENSORS that a file has, by their keys in a config


def conversion_of(metadata: Config) -> Conversion:
    if metadata.values.get("general.type") == "adapter":
        raise metadata.fault("this is an adapter. Give its base model as `model`, and this file as `lora`")
    metadata.insist(**{"general.type": "model"})
    name = metadata.get("general.architecture", str)
    conversion = conversion_named(name)
    if conversion is None:
        supported = ", ".join(GGUF_ARCHITECTURES)
        raise metadata.fault(f"the GGUF architecture {name[:40]!r} is not supported. Supported: {supported}")
    return conversion


def model_config(metadata: Config, entries: Mapping[str, Entry], rope_lists: RopeLists) -> dict[str, Any]:
    """Make what config.json would hold. A setting that is not understood is refused, as it could change the answer."""
    conversion = conversion_of(metadata)
    settings = keys_under(metadata, metadata.get("general.architecture", str))
    heads = settings.size("attention.head_count")
    head_width = settings.size("attention.key_length", settings.size("embedding_length") // heads)
    settings = settings.over(**{"attention.head_count_kv": heads})
    neutral = NEUTRAL | {"rope.dimension_count": head_width, "attention.head_count_kv": heads}
    known = [*HONOURED, *conversion.keys, *conversion.optional_keys, *conversion.derived_from]
    settings.refuse_unknown(known, HARMLESS, neutral)
    # The original's defaults would be wrong here, as the converter leaves nothing to them.
    if missing := [key for key in conversion.keys if key not in settings]:
        raise settings.fault(f"{missing[0]} is missing")
    config = conversion.config_of(settings, entries)
    config |= {
        "vocab_size": _vocabulary_size(metadata, settings, entries),
        "head_dim": head_width,
        "tie_word_embeddings": HEAD not in entries,
        "rope_parameters": _rope(settings, rope_lists) | config.get("rope_parameters", {}),
        "dtype": "float16",
    }
    return config | conversion.finish(Config(config, metadata.origin), entries) if conversion.finish else config


def _vocabulary_size(metadata: Config, settings: Config, entries: Mapping[str, Entry]) -> int:
    if EMBEDDING in entries:
        return entries[EMBEDDING].spec.shape[0]
    return settings.size("vocab_size", len(metadata.get("tokenizer.ggml.tokens", list, [])))


def _rope(settings: Config, lists: RopeLists) -> dict[str, Any]:
    """Read RoPE's settings. To llama.cpp, a factor of 0 is no scaling, and a factor with no type is linear."""
    rope = {key: settings.values[stored] for stored, key in ROPE_KEYS.items() if stored in settings}
    kind = settings.get("rope.scaling.type", str, "linear")
    if lists.keys() - {"divisors"}:
        kind = "longrope"
    is_scaled = kind != "none" and (kind != "linear" or rope.get("factor"))
    return rope | {"rope_type": kind if is_scaled else "default", **lists}


def generation_config(metadata: Config, ending_ids: list[int]) -> dict[str, Any]:
    """Make what generation_config.json would hold. With no `do_sample`, a file samples if it names a temperature."""
    sampling = keys_under(metadata, "general.sampling")
    sampling.refuse_unknown(SAMPLING_KEYS, HARMLESS_SAMPLING, NEUTRAL_SAMPLING)
    config = {key: sampling.values[stored] for stored, key in SAMPLING_KEYS.items() if stored in sampling}
    suppressed = metadata.values.get("tokenizer.ggml.suppress_tokens")
    return config | {"do_sample": "temp" in sampling, "eos_token_id": ending_ids, "suppress_tokens": suppressed}


def tokenizer_config(metadata: Config) -> dict[str, Any]:
    """Collect the chat templates. The tokenizer itself is built from the metadata."""
    keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    return {"chat_template": {name: metadata.get(key, str) for name, key in keys.items() if key in metadata}}


def pooling_of(metadata: Config) -> str | None:
    """Name the pooling that the file asks for, if it is an embedding model that asks for one."""
    architecture = metadata.get("general.architecture", str, "")
    key = f"{architecture}.{POOLING}"
    number = metadata.get(key, int, 0)
    conversion = conversion_named(architecture)
    if conversion is None or POOLING not in conversion.derived_from:
        return None
    if number == 0 or (number == RANKING and conversion.may_rank):
        return None
    if number not in POOLINGS:
        raise metadata.unsupported(key)
    return POOLINGS[number]
