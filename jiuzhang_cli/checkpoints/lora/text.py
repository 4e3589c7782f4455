"""A text model's LoRA, as PEFT saves it or as llama.cpp's converter does, read into one form."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from jiuzhang_cli.checkpoints.changes import WatchedFile
from jiuzhang_cli.checkpoints.formats.stored import StoredTensor, Tensors
from jiuzhang_cli.checkpoints.formats.tensor_files import open_tensors
from jiuzhang_cli.checkpoints.gguf.conversion import conversion_named
from jiuzhang_cli.checkpoints.gguf.reading import read_gguf, read_header, unpacked
from jiuzhang_cli.checkpoints.lora.keys import Role
from jiuzhang_cli.checkpoints.lora.settings import LoraSettings
from jiuzhang_cli.checkpoints.weights import listed
from jiuzhang_cli.engine.buffers import Buffer
from jiuzhang_cli.engine.plan import Spec
from jiuzhang_cli.errors import ModelError
from jiuzhang_cli.machines.packing import matrix_size
from jiuzhang_cli.models.config import Config
from jiuzhang_cli.models.delta_net import DeltaNet

PEFT_KEY = re.compile(
    r"""
    (?:base_model\.model\.)? (?P<layer>.+?)
    (?:
        \.lora_(?P<matrix>A|B) (?:\.default)? \.weight
        | \.lora_embedding_(?P<table>A|B) (?:\.default)?
        | (?P<base>\.base_layer)? \.(?P<whole>weight|bias)
    )
    """,
    re.VERBOSE,
)
ROLES: dict[str, Role] = {"A": "down", "B": "up"}
# These settings only say which tensors are saved whole, which the file shows too.
WHOLE_TENSOR_SETTINGS = ("modules_to_save", "bias")
# What stands before a layer's name depends on the class that wrapped the decoder.
WRAPPERS = re.compile(r"^((model|language_model|transformer)\.)+")


def bare_name(name: str) -> str:
    """Spell a layer's or a tensor's name in the one way that suits adapters and plans alike."""
    return WRAPPERS.sub("", name)


@dataclass
class TextLora:
    """The updates that one file holds.

    Its keys are bare names. An embedding counts as a product with a one-hot vector, so its `down` is wide.
    """

    file: WatchedFile
    pairs: dict[str, dict[Role, StoredTensor]] = field(default_factory=lambda: defaultdict(dict))  # by layer
    scales: dict[str, float] = field(default_factory=dict)  # by layer, before the user's weight
    replacements: Tensors = field(default_factory=dict)  # tensors that were trained whole
    copies: Tensors = field(default_factory=dict)  # of the base model's tensors, which PEFT loads over those


def read_text_lora(path: Path, model: Config) -> TextLora:
    """Read a LoRA, laid out for the `model` with this config. A GGUF adapter suits a model's folder, and vice versa."""
    decoder = model.section("text_config") if "text_config" in model else model
    file = WatchedFile(path)
    if path.suffix.lower() == ".gguf" or file.read(0, 4) == b"GGUF":
        lora, layout = _read_gguf(file, model.get("model_type", str), decoder)
    else:
        lora, layout = _read_peft(file), Config({}, str(path))
    if not (lora.pairs or lora.replacements):
        raise ModelError(f"{path} is not a LoRA: it holds no tensors.")
    _match_norms(lora, layout, decoder)
    _match_head_order(lora, layout, decoder)
    return lora


def _read_peft(file: WatchedFile) -> TextLora:
    stored = open_tensors(file)
    settings = LoraSettings(file.path, stored.metadata, "text", WHOLE_TENSOR_SETTINGS)
    lora = TextLora(file)
    keys = {name: PEFT_KEY.fullmatch(name) for name in stored.tensors}
    if unknown := [name for name, key in keys.items() if key is None]:
        raise ModelError(f"{file.path} is not a LoRA for a text model. These keys are unknown: {listed(unknown)}.")
    if not settings.config.values:
        raise ModelError(f"{file.path} does not give its scale. Name PEFT's folder, which has adapter_config.json.")
    for key in filter(None, keys.values()):
        tensor = stored.tensors[key.string].in_working_type()
        layer = bare_name(key["layer"])
        if key["whole"]:
            is_copy = key["base"] and key["whole"] == "weight"
            (lora.copies if is_copy else lora.replacements)[f"{layer}.{key['whole']}"] = tensor
            continue
        role = ROLES[key["matrix"] or key["table"]]
        if role in lora.pairs[layer]:
            raise ModelError(f"{file.path} updates {layer} twice, the second time as {key.string}.")
        lora.pairs[layer][role] = tensor
        if role == "down":
            lora.scales[layer] = settings.scale(key["layer"], _rank(tensor))
    return lora


def _read_gguf(file: WatchedFile, model_type: str, decoder: Config) -> tuple[TextLora, Config]:
    """Undo what the converter did to each tensor. Also give the keys of a config that say what cannot be undone."""
    stored = open_tensors(file, read_gguf)
    metadata = Config(read_header(file.read, file.size, str(file.path)).metadata, str(file.path))
    if metadata.get("general.type", str, "model") != "adapter":
        raise ModelError(f"{file.path} is not a LoRA. If it is a whole model, give it as `model`.")
    metadata.insist(**{"adapter.type": "lora", "adapter.alora.invocation_tokens": []})
    architecture = metadata.get("general.architecture", str)
    conversion = conversion_named(architecture)
    if conversion is None or not conversion.is_made_from(model_type):
        raise ModelError(f"{file.path} was made for another model: {architecture[:40]}, and not {model_type}.")
    alpha = metadata.get("adapter.lora.alpha", float, 0.0)

    lora = TextLora(file)
    tensors = {name: _plain(tensor) for name, tensor in stored.tensors.items()}
    for name, tensor in tensors.items():
        weight, _, ending = name.rpartition(".")
        if ending not in ("lora_a", "lora_b"):
            lora.replacements |= _by_bare_name(conversion.original_tensors(name, tensor, decoder))
            continue
        down, up = tensors.get(f"{weight}.lora_a"), tensors.get(f"{weight}.lora_b")
        if "_exps." in name:
            raise experts_refusal(file.path, weight)
        if not (down and up and len(down.spec.shape) == len(up.spec.shape) == 2):
            raise ModelError(f"{file.path} has an incomplete or misshapen update for {weight}.")
        if weight.endswith("token_embd.weight"):
            down = down.transposed()
        # The converter reorders and joins only a matrix's rows, which are those of `up`.
        for original, rows in _by_bare_name(conversion.original_tensors(weight, up, decoder)).items():
            layer = original.removesuffix(".weight")
            lora.pairs[layer] = {"down": down, "up": rows}
            lora.scales[layer] = alpha / _rank(down) if alpha else 1.0
    return lora, Config(conversion.fixed, str(file.path))


def experts_refusal(path: Path, layer: str) -> ModelError:
    return ModelError(f"{path} updates routed experts, such as {layer}, which is not supported. Merge it instead.")


def _rank(down: StoredTensor) -> int:
    """Give 1 for a tensor that has no rows, which the check against the model then refuses."""
    return max((1, *down.spec.shape[:1]))


def _plain(tensor: StoredTensor) -> StoredTensor:
    """Unpack a quantised tensor, since a product with one would round its input."""
    return unpacked(tensor, matrix_size(tensor.spec)) if tensor.spec.is_packed else tensor.in_working_type()


def _by_bare_name(tensors: Tensors) -> Tensors:
    return {bare_name(name): tensor for name, tensor in tensors.items()}


def scaled(tensor: StoredTensor, factor: float, offset: float = 0.0) -> StoredTensor:
    """Give the tensor in float32, times a factor and plus an offset."""

    def convert(stored: Buffer, _: Spec) -> Buffer:
        return Buffer.of(stored.numpy().astype(np.float32) * np.float32(factor) + np.float32(offset))

    return tensor.decoded(convert, Spec(tensor.spec.shape), tensor.spec.nbytes)


def _match_norms(lora: TextLora, layout: Config, decoder: Config) -> None:
    """Add or take away the one that some models' norms hold in GGUF files."""
    ours, theirs = (config.get("norms_hold_their_offset", bool, False) for config in (layout, decoder))
    for name, tensor in lora.replacements.items():
        if ours != theirs and name.endswith("norm.weight"):
            lora.replacements[name] = scaled(tensor, 1.0, theirs - ours)


def _match_head_order(lora: TextLora, layout: Config, decoder: Config) -> None:
    """Put a DeltaNet's value heads in the model's order. In GGUF files, the key heads take turns among them."""
    ours, theirs = (config.get("tiled_value_heads", bool, False) for config in (layout, decoder))
    if ours == theirs:
        return
    sizes = DeltaNet.read(decoder).sizes
    heads = np.arange(sizes.heads).reshape(sizes.key_heads, -1).T.reshape(-1)
    if ours:
        heads = heads.argsort()
    channels = np.arange(sizes.value_channels).reshape(sizes.heads, -1)[heads].reshape(-1)
    keys_end = sizes.channels - sizes.value_channels
    orders = {
        "in_proj_qkv": np.concatenate([np.arange(keys_end), keys_end + channels]),
        "in_proj_z": channels,
        "in_proj_a": heads,
        "in_proj_b": heads,
    }
    for layer, pair in lora.pairs.items():
        name = layer.partition(".linear_attn.")[2]
        # A tensor that is missing or of another size is left for the check against the model.
        if name in orders and "up" in pair and pair["up"].spec.shape[:1] == orders[name].shape:
            pair["up"] = pair["up"].with_rows(orders[name])
        if name == "out_proj" and "down" in pair and pair["down"].spec.shape[1:] == channels.shape:
            pair["down"] = pair["down"].transposed().with_rows(channels).transposed()
