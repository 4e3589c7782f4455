"""ComfyUI's quantised layers, which keep their few bits and their exact values in memory.

A layer is an 8-bit `weight` and a `weight_scale`, for the whole matrix or for each row. JSON describes it, in a
`comfy_quant` tensor or in the file's metadata. With `convrot`, the stored matrix is W R, and R is its own inverse.
An NVFP4 layer has 4 bits, a `weight_scale` for each 16 of them, and a `weight_scale_2` for the whole matrix.
"""

import json
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jiuzhang_cli.checkpoints.formats import nvfp4
from jiuzhang_cli.checkpoints.formats.spellings import COMFY_PREFIX
from jiuzhang_cli.checkpoints.formats.stored import StoredTensor, TensorFile, Tensors
from jiuzhang_cli.checkpoints.gguf.reading import unpacked
from jiuzhang_cli.engine.buffers import Buffer
from jiuzhang_cli.engine.plan import FLOATS, Spec
from jiuzhang_cli.errors import ModelError
from jiuzhang_cli.machines.blocks import ROTATED_GROUPS, SCALED_BLOCKS
from jiuzhang_cli.machines.packing import matrix_size, packed_spec
from jiuzhang_cli.machines.unpacking import unrotated
from jiuzhang_cli.models.config import Config

METADATA_KEY = "_quantization_metadata"
FORMATS = {"int8": "int8_tensorwise", "float8_e4m3fn": "float8_e4m3fn", "float8_e5m2": "float8_e5m2"}  # by stored type
SCALES = ("weight_scale", "scale_weight")  # the second is older
# Names that end so serve to round the activations too, mark a file as quantised, or choose ComfyUI's attention kernel.
UNUSED = (".input_scale", ".scale_input", ".scaled_fp8", ".comfy_attention.config")
USUAL_GROUP = 256
BLOCK_NAMES = {"int8": "scaled_int8", "float8_e4m3fn": "scaled_fp8"}  # by stored type


class Weight(NamedTuple):
    """A stored tensor, and what it takes to restore it if it is quantised."""

    values: StoredTensor
    scale: StoredTensor | None = None
    group: int = 0  # how many columns were rotated together, if any were
    group_scales: StoredTensor | None = None  # of an NVFP4 matrix, row by row

    def split(self, count: int) -> list["Weight"]:
        """Split the rows into equal shares. Each is read and restored without the others."""
        has_row_scales = self.scale is not None and self.scale.spec.level > 1
        scales = self.scale.pieces(count) if self.scale and has_row_scales else [self.scale] * count
        group_scales = self.group_scales.pieces(count) if self.group_scales else [None] * count
        shares = zip(self.values.pieces(count), scales, group_scales, strict=True)
        return [Weight(values, scale, self.group, by_group) for values, scale, by_group in shares]

    def restored(self) -> StoredTensor:
        """Combine the values with their scale: in blocks, or else in float32, since 16 bits would round them."""
        spec = self.values.spec
        if self.scale and self.group_scales:
            return nvfp4.from_pairs(self.values, self.group_scales, self.scale)
        if self.scale is not None:
            name = BLOCK_NAMES.get(spec.dtype, "") + (f"_convrot{self.group}" if self.group else "")
            if name in SCALED_BLOCKS and (packed := packed_spec(spec, name)):
                return self.values.decoded(partial(_in_blocks, self.scale), packed, spec.level)
            return self.values.decoded(partial(_in_float32, self.scale, self.group), Spec(spec.shape), spec.level)
        if spec.is_packed and spec.shape[0] == 1:  # some GGUF files quantise even a norm's vector
            return unpacked(self.values, matrix_size(spec)[1:])
        return self.values


def weights_of(stored: TensorFile) -> dict[str, Weight]:
    """Return the file's tensors, with each scale and description folded into its weight."""
    origin = str(stored.file.path)
    tensors = {name: tensor for name, tensor in stored.tensors.items() if not f".{name}".endswith(UNUSED)}
    in_metadata = _parsed(stored.metadata.get(METADATA_KEY, "{}"), origin).section("layers")
    descriptions = {layer.removeprefix(COMFY_PREFIX): in_metadata.section(layer).values for layer in in_metadata.values}
    weights = {}
    for layer in [name.removesuffix(".weight") for name in tensors if name.endswith(".weight")]:
        description = Config(descriptions.get(layer.removeprefix(COMFY_PREFIX), {}), f"{origin}, {layer}")
        if embedded := tensors.pop(f"{layer}.comfy_quant", None):
            description = _parsed(embedded.buffer().owner.tobytes(), description.origin)
        values = tensors[f"{layer}.weight"]
        try:
            weights[f"{layer}.weight"] = _taken(tensors, layer, description)
        except ModelError as error:  # a text encoder's last layers are never read
            weights[f"{layer}.weight"] = Weight(replace(values, refusal=str(error)))
    return weights | {name: Weight(tensor) for name, tensor in tensors.items()}


def restored_tensors(stored: TensorFile) -> Tensors:
    return {name: weight.restored() for name, weight in weights_of(stored).items()}


def _parsed(text: str | bytes, origin: str) -> Config:
    try:
        values: dict[str, Any] = dict(json.loads(text))
    except (ValueError, TypeError, RecursionError) as error:
        raise ModelError(f"{origin} has a damaged description of its quantisation.") from error
    return Config(values, origin)


def _taken(tensors: Tensors, layer: str, description: Config) -> Weight:
    """Take a layer's weight and scale out of `tensors`, and check them against the description."""
    values = tensors.pop(f"{layer}.weight")
    scale = next((tensors.pop(f"{layer}.{name}") for name in SCALES if f"{layer}.{name}" in tensors), None)
    if scale is None and not description.values:
        return Weight(values)
    dtype = values.spec.dtype
    stated = description.get("format", str, FORMATS.get(dtype, dtype))
    if stated == "nvfp4":
        return _nvfp4_weight(values, scale, tensors.pop(f"{layer}.weight_scale_2", None), description)
    if stated not in FORMATS.values():
        raise description.fault(
            f"this layer is stored as {stated[:40]!r}, which is not supported. Some files mix such layers with fp8 "
            "ones, and have 'mixed' in their names. Use a file that is 16-bit, fp8, int8, NVFP4 or GGUF"
        )
    if FORMATS.get(dtype) != stated or len(values.spec.shape) != 2:
        raise description.fault(f"the weight is not a matrix of {stated}")
    if dtype == "int8" and not description.values:
        raise description.fault("nothing says whether this int8 weight was rotated")
    description.refuse_unknown(
        honoured=("format", "convrot", "convrot_groupsize"),
        harmless=("full_precision_matrix_mult", "orig_dtype", "per_row"),
    )
    rows, columns = values.spec.shape
    group = description.size("convrot_groupsize", USUAL_GROUP) if description.get("convrot", bool, False) else 0
    if group and (group not in ROTATED_GROUPS or columns % group):
        raise description.fault(f"convrot_groupsize must be a power of 4 that divides {columns}")
    if scale is None and dtype != "int8" and not group:
        return Weight(values)
    if (
        scale is None
        or scale.spec.dtype not in FLOATS
        or scale.spec.shape not in ((), (1,), (1, 1), (rows,), (rows, 1))
    ):
        raise description.fault("weight_scale must hold one number, or one for each row")
    return Weight(values, scale, group)


def _nvfp4_weight(
    values: StoredTensor, tiled_scales: StoredTensor | None, scale: StoredTensor | None, description: Config
) -> Weight:
    description.refuse_unknown(
        honoured=("format", "group_size"), harmless=("full_precision_matrix_mult", "orig_dtype", "orig_shape")
    )
    if description.size("group_size", nvfp4.GROUP) != nvfp4.GROUP:
        raise description.fault(f"group_size must be {nvfp4.GROUP} for nvfp4")
    if values.spec.dtype != "uint8" or len(values.spec.shape) != 2 or not values.spec.level:
        raise description.fault("the weight is not a matrix of nvfp4")
    rows, pairs = values.spec.shape
    shape = nvfp4.tiled_scales_shape(rows, 2 * pairs)
    if tiled_scales is None or tiled_scales.spec not in (Spec(shape, "float8_e4m3fn"), Spec(shape, "uint8")):
        raise description.fault(f"weight_scale must be {list(shape)} 8-bit floats for this nvfp4 weight")
    if scale is None or scale.spec.dtype not in FLOATS or scale.spec.level != 1:
        raise description.fault("weight_scale_2 must hold one number")
    return Weight(values, scale, group_scales=nvfp4.scales_by_row(tiled_scales, rows))


def _row_scales(scale: StoredTensor) -> np.ndarray:
    return scale.buffer().numpy().astype(np.float32).reshape(-1, 1)


def _in_blocks(scale: StoredTensor, stored: Buffer, spec: Spec) -> Buffer:
    """Lay out the file's own bytes as blocks, with the row's scale before each."""
    rows, blocks_in_row, _ = spec.shape
    scale_bytes = _row_scales(scale).view(np.uint8)[:, None]
    scales = np.broadcast_to(scale_bytes, (rows, blocks_in_row, scale_bytes.shape[-1]))
    blocks = np.concatenate([scales, stored.owner.reshape(rows, blocks_in_row, -1)], axis=-1)
    return Buffer(spec, blocks.reshape(-1))


def _in_float32(scale: StoredTensor, group: int, stored: Buffer, spec: Spec) -> Buffer:
    import torch

    values = stored.view(Spec(spec.shape, "uint8")).torch().view(getattr(torch, stored.dtype))
    return Buffer.of(unrotated(values.float(), group).mul_(torch.from_numpy(_row_scales(scale))))
