"""Quantised matrices, which any machine that takes a weight matrix accepts in its place.

One is bytes shaped [blocks, groups, bytes]. A block is 16 rows, interleaved so that a vector holds one column of them,
and a group is 64 columns for q8, 32 for q4. Each group starts with its rows' 16 scales in bfloat16:

    q8   scales, then int8 [column, row]                            value = scale * q
    q4   scales, offsets, then uint32 [8 columns, row] of nibbles   value = scale * q + offset
"""

import torch
from torch import Tensor

from jiuzhang_cli.engine.machine import require
from jiuzhang_cli.engine.plan import Spec

BLOCK_ROWS = 16
Q8_GROUP, Q4_GROUP = 64, 32
Q8_BYTES, Q4_BYTES = BLOCK_ROWS * (2 + Q8_GROUP), BLOCK_ROWS * (4 + Q4_GROUP // 2)
GROUP_BYTES = {"q8": Q8_BYTES, "q4": Q4_BYTES}
GROUP_COLUMNS = {Q8_BYTES: Q8_GROUP, Q4_BYTES: Q4_GROUP}


def packed_spec(matrix: Spec, scheme: str) -> Spec | None:
    """None for a shape that the format cannot hold."""
    columns = GROUP_COLUMNS[GROUP_BYTES[scheme]]
    if len(matrix.shape) != 2 or matrix.shape[0] % BLOCK_ROWS or matrix.shape[1] % columns:
        return None
    return Spec((matrix.shape[0] // BLOCK_ROWS, matrix.shape[1] // columns, GROUP_BYTES[scheme]), "uint8")


def matrix_size(weight: Spec | Tensor) -> tuple[int, int]:
    """Rows and columns. A plain weight's later axes count as one, so a 1x1 convolution is a matrix too."""
    if weight.dtype not in ("uint8", torch.uint8):
        return weight.shape[0], torch.Size(weight.shape[1:]).numel()
    require(len(weight.shape) == 3 and weight.shape[2] in GROUP_COLUMNS, "that is not a quantised matrix")
    return weight.shape[0] * BLOCK_ROWS, weight.shape[1] * GROUP_COLUMNS[weight.shape[2]]


def widened(weight: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """The plain matrix."""
    if weight.dtype != torch.uint8:
        return weight.flatten(1).to(dtype)

    def per_row(index: int) -> Tensor:
        return weight[:, :, None, 32 * index : 32 * index + 32].view(torch.bfloat16).float()

    if weight.shape[2] == Q8_BYTES:
        values = weight[..., 32:].view(torch.int8).unflatten(2, (Q8_GROUP, BLOCK_ROWS)) * per_row(0)
    else:
        words = weight[..., 64:].view(torch.int32).unflatten(2, (Q4_GROUP // 8, 1, BLOCK_ROWS))
        nibbles = (words >> torch.arange(0, 32, 4, device=weight.device)[:, None]) & 15
        values = nibbles.flatten(2, 3) * per_row(0) + per_row(1)
    return torch.reshape(values.permute(0, 3, 1, 2), matrix_size(weight)).to(dtype)
