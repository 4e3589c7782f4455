"""How a single file, and the LoRAs that were trained on one, name and join a transformer's layers."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jiuzhang_cli.checkpoints.comfy.quantisation import Weight, weights_of
from jiuzhang_cli.checkpoints.formats.spellings import COMFY_PREFIX
from jiuzhang_cli.checkpoints.formats.stored import StoredTensor, TensorFile, Tensors
from jiuzhang_cli.checkpoints.lora.keys import KEY, LoraKey, flat_name, role_of
from jiuzhang_cli.checkpoints.weights import refuse_unusable
from jiuzhang_cli.errors import ModelError

LORA_PREFIX = re.compile(r"^(?:transformer|diffusion_model|model\.diffusion_model)\.")


class Destination(NamedTuple):
    """Where a stored layer's rows go in the diffusers layout."""

    layers: tuple[str, ...]  # each takes an equal share, in order
    swaps_halves: bool = False


class TransformerLayout(NamedTuple):
    # By a pattern for the stored name, in which a dot also matches kohya's underscore. `{}` takes the block's number.
    destinations: Mapping[str, Destination]
    # Learned tokens, which belong to no layer. Each is a matrix of one row, which a GGUF file may store as a vector.
    tokens: tuple[str, ...] = ()

    def destination(self, layer: str) -> Destination:
        """Find where a stored layer goes. One that the table lacks keeps its name."""
        for pattern, destination in self.destinations.items():
            if match := re.fullmatch(pattern, layer):
                return destination._replace(layers=tuple(name.format(*match.groups()) for name in destination.layers))
        return Destination((layer,))


def destinations(stored: str, planned: str, names: Mapping[str, str]) -> dict[str, Destination]:
    """Pair the names under a `stored` prefix with those under a `planned` one. Joined layers have spaces between."""
    return {stored + old: Destination(tuple(planned + name for name in new.split())) for old, new in names.items()}


def transformer_tensors(stored: TensorFile, layout: TransformerLayout) -> Tensors:
    weights = weights_of(stored)
    refuse_unusable(weight.values for weight in weights.values())  # every layer is read, so nothing need be downloaded
    tensors: Tensors = {}
    for stored_name, weight in weights.items():
        layer, dot, kind = stored_name.removeprefix(COMFY_PREFIX).rpartition(".")
        kind = "weight" if kind == "scale" else kind  # the publisher's word for a norm's
        for planned_layer, tensor in _shared_out(weight, layer, layout.destination(layer)).items():
            name = f"{planned_layer}{dot}{kind}"
            if name in tensors:
                raise ModelError(f"{stored.file.path}: {name} is stored twice, the second time as {stored_name}.")
            tensors[name] = tensor
    return with_tokens_as_rows(layout, tensors)


def with_tokens_as_rows(layout: TransformerLayout, tensors: Tensors) -> Tensors:
    """Turn each learned token that is stored as a vector into the matrix of one row that it stands for."""
    tokens = {name: tensor.in_working_type() for name, tensor in tensors.items() if name.endswith(layout.tokens)}
    vectors = {name: token for name, token in tokens.items() if len(token.spec.shape) == 1}
    return tensors | {name: vector.reshaped((1, *vector.spec.shape)) for name, vector in vectors.items()}


def lora_parts(layout: TransformerLayout, name: str, tensor: StoredTensor) -> dict[LoraKey, StoredTensor]:
    """Find the layers that one tensor of a LoRA updates. Joined layers share out the rows of `up` or `diff`."""
    match = KEY.fullmatch(name)
    if match is None or match["text_encoder"] is not None:
        return {}
    layer = LORA_PREFIX.sub("", match["layer"])
    destination = layout.destination(layer)
    role = role_of(match)
    by_layer = dict.fromkeys(destination.layers, tensor)
    if role in ("up", "diff"):
        by_layer = _shared_out(Weight(tensor), layer, destination)
    return {LoraKey("transformer", flat_name(planned), role): part for planned, part in by_layer.items()}


def _shared_out(weight: Weight, layer: str, destination: Destination) -> Tensors:
    """Share a weight's rows among the layers of its destination.

    A weight whose rows do not divide keeps its name, and the check against the plans then reports it.
    """
    rows = weight.values.spec.shape[0] if weight.values.spec.shape else 1
    shares = len(destination.layers)
    if rows % (2 if destination.swaps_halves else shares):
        return {layer: weight.restored()}
    tensors = [share.restored() for share in weight.split(shares)]
    if destination.swaps_halves:
        tensors = [tensor.in_working_type().with_rows(np.roll(np.arange(rows), rows // 2)) for tensor in tensors]
    return dict(zip(destination.layers, tensors, strict=True))
