"""What llama.cpp's converter does to a model, so that it can be undone.

A GGUF file is presented as the checkpoint that it was made from: the same config keys, tensor names and order of rows.
So one plan serves both, and their traces line up. A family names its `Conversion`s in its descriptor.
"""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from math import prod
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from jiuzhang_cli.checkpoints.formats.stored import StoredTensor, Tensors
from jiuzhang_cli.checkpoints.gguf.reading import Entry
from jiuzhang_cli.families.registry import GGUF_ARCHITECTURES, resolve
from jiuzhang_cli.models.config import Config

# The key of the metadata that says how an embedding model pools its tokens.
POOLING = "pooling_type"

# Takes a tensor by its original name, and the original config. Gives the tensor or tensors that it was made from.
Restore = Callable[[str, StoredTensor, Config], Tensors]


class Tower(Protocol):
    """A file that holds a vision tower, presented as the configs and the tensors that it was made from."""

    projector: ClassVar[str]  # the `clip.projector_type` of such files

    def __init__(self, metadata: Config) -> None: ...

    def config(self) -> Config: ...

    def preprocessor_config(self) -> Config: ...

    def original_tensors(self, stored: Tensors) -> Tensors: ...


class Conversion(NamedTuple):
    """How the files of one `general.architecture` differ from their originals.

    In `names`, `{}` stands for a layer's number, and `.weight` and `.bias` are left out.
    """

    fixed: Mapping[str, Any]  # the config's keys that are the same in every such file
    keys: Mapping[str, str]  # from a key of the metadata, less the architecture's name, to the config's
    names: Mapping[str, str]  # from a tensor's name in the file to the original
    restore: Mapping[str, Restore] = {}  # by the name in the file, for tensors that the converter changed
    switches: Mapping[str, str] = {}  # keys of the config, each true if the file has the tensor beside it
    derive: Callable[[Config], dict[str, Any]] | None = None  # gives the keys that are not copies of the metadata's
    derived_from: tuple[str, ...] = ()  # the keys of the metadata that only `derive` reads
    optional_keys: Mapping[str, str] = {}  # as `keys`, for those that a file may lack
    # Gives changes to the finished config, for what also depends on the file's tensors.
    finish: Callable[[Config, Mapping[str, Entry]], dict[str, Any]] | None = None
    also_made_from: tuple[str, ...] = ()  # other model types than the one in `fixed`
    tower: type[Tower] | None = None  # reads the file of its vision tower
    may_rank: bool = False  # whether a file may hold a ranker's head
    swallowing_marks: tuple[str, ...] = ()  # the added tokens that take the whitespace after them
    has_reference: bool = True  # whether transformers can read such a file, for `--against`

    def is_made_from(self, model_type: str) -> bool:
        """Say whether a model of this type becomes such a file, with or without its towers."""
        sources = (self.fixed["model_type"], *self.also_made_from)
        return model_type.removesuffix("_text") in (source.removesuffix("_text") for source in sources)

    def config_of(self, settings: Config, tensor_names: Collection[str]) -> dict[str, Any]:
        keys = {**self.keys, **self.optional_keys}
        copied = {key: settings.values[stored] for stored, key in keys.items() if stored in settings}
        switched = {key: name in tensor_names for key, name in self.switches.items()}
        derived = self.derive(settings) if self.derive else {}
        return {**self.fixed, **copied, **switched, **derived}

    def original_tensors(self, stored_name: str, tensor: StoredTensor, config: Config) -> Tensors:
        """Restore the tensor or tensors that a stored one was made from.

        A name that the table lacks is kept, for the check against the plan to report. Of any blocks that draft, only
        the first is used.
        """
        module = stored_name.removesuffix(".weight").removesuffix(".bias")
        pattern = LAYER_NUMBER.sub("{}", module)
        layers = LAYER_NUMBER.findall(module)
        drafting_layers = config.items("drafting_layers", int, ())
        is_drafting = bool(layers) and int(layers[0]) in drafting_layers
        if pattern not in self.names or (is_drafting and int(layers[0]) != drafting_layers[0]):
            return {} if is_drafting else {stored_name: tensor}
        original = self.names[pattern]
        if is_drafting:
            original = original.replace("model.layers.{}", "mtp.layers.0")
        name = original.format(*layers) + stored_name.removeprefix(module)
        return self.restore[pattern](name, tensor, config) if pattern in self.restore else {name: tensor}


def halves_apart(name: str, tensor: StoredTensor, config: Config) -> Tensors:
    """Restore the order of a head's rows. RoPE pairs its two halves, and the converter makes each pair neighbours."""
    head_width = config.size("head_dim", config.size("hidden_size") // config.size("num_attention_heads"))
    rows = tensor.spec.shape[0]
    if head_width % 2 or rows % head_width:  # the check against the plan will refuse it
        return {name: tensor}
    order = np.arange(rows).reshape(-1, head_width // 2, 2).swapaxes(1, 2).reshape(-1)
    return {name: replace(tensor.with_rows(order), cast_from_bytes=tensor.spec.nbytes)}


def stack_of_experts(name: str, tensor: StoredTensor, config: Config) -> Tensors:
    """Give the stacked experts as plans take them: as one tall matrix, under a name with no `.weight`."""
    *outer_axes, columns = tensor.spec.shape
    tall = tensor if tensor.spec.is_packed else tensor.reshaped((prod(outer_axes), columns))
    return {name.removesuffix(".weight"): tall}


def in_layers(layers: str, **names: str) -> dict[str, str]:
    """Make entries of `names` for tensors that each block has, given the path of the original's layers."""
    return {f"blk.{{}}.{stored}": f"{layers}.{{}}.{name}" for stored, name in names.items()}


LAYER_NUMBER = re.compile(r"(?<=^blk\.)\d{1,9}(?=\.)")
DECODER_KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
DECODER_NAMES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"} | in_layers(
    "model.layers",
    attn_norm="input_layernorm",
    attn_q="self_attn.q_proj",
    attn_k="self_attn.k_proj",
    attn_v="self_attn.v_proj",
    attn_output="self_attn.o_proj",
    ffn_norm="post_attention_layernorm",
    ffn_gate="mlp.gate_proj",
    ffn_up="mlp.up_proj",
    ffn_down="mlp.down_proj",
)
BIASES = {"attention_bias": "blk.0.attn_q.bias", "mlp_bias": "blk.0.ffn_up.bias"}

QK_NORM_NAMES = DECODER_NAMES | in_layers(
    "model.layers", attn_q_norm="self_attn.q_norm", attn_k_norm="self_attn.k_norm"
)
EXPERT_NAMES = in_layers(
    "model.layers",
    ffn_gate_exps="mlp.experts.gate_proj",
    ffn_up_exps="mlp.experts.up_proj",
    ffn_gate_up_exps="mlp.experts.gate_up_proj",
    ffn_down_exps="mlp.experts.down_proj",
)


def keys_under(metadata: Config, prefix: str) -> Config:
    """Return the keys that start with `prefix` and a dot, with that start removed."""
    start = f"{prefix}."
    values = {key.removeprefix(start): value for key, value in metadata.values.items() if key.startswith(start)}
    return Config(values, metadata.origin)


def conversion_named(architecture: str) -> Conversion | None:
    """Find the conversion for a `general.architecture`, if a family declares one."""
    return resolve(GGUF_ARCHITECTURES[architecture]) if architecture in GGUF_ARCHITECTURES else None
