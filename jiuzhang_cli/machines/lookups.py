"""Machines that read a table of embeddings: by id, or as a square grid of learned positions."""

from __future__ import annotations

from math import isqrt
from operator import itemgetter
from typing import TYPE_CHECKING

from jiuzhang_cli.engine.buffers import Buffer
from jiuzhang_cli.engine.machine import machine, per_element, require
from jiuzhang_cli.engine.plan import Spec
from jiuzhang_cli.machines.packing import FORMATS, Matrix, matrix_size, rearranged, widened

if TYPE_CHECKING:
    from torch import Tensor


def embedding_rule(ids: Spec, table: Spec) -> Spec:
    require(ids.dtype == "int64", "it takes integer ids")
    _, width = matrix_size(table)
    return Spec((*ids.shape, width))


def embedding_traffic(out: Spec, ids: Spec, table: Spec) -> int:
    entries, _ = matrix_size(table)
    return out.nbytes + ids.level * table.nbytes // entries


def embedding_temporaries(out: Spec, ids: Spec, table: Spec) -> int:
    """Count the bytes that a look-up takes. From a packed table, each id unpacks a whole strip."""
    return 4 * out.level * (48 if table.is_packed else 2)


@machine(
    embedding_rule, traffic=embedding_traffic, kind="lookup", takes_quantised=True, temporaries=embedding_temporaries
)
def embedding(ids: Tensor, table: Matrix) -> Tensor:
    import torch
    import torch.nn.functional as F

    if not isinstance(table, Buffer):
        return F.embedding(ids, table).float()
    block_rows = FORMATS[table.spec.format].rows
    blocks = widened(rearranged(table, itemgetter(ids.flatten() // block_rows)))
    block_starts = block_rows * torch.arange(ids.numel(), device=ids.device).view_as(ids)
    return F.embedding(block_starts + ids % block_rows, blocks)


def take_tokens_rule(x: Spec, indexes: Spec) -> Spec:
    require(len(x.shape) == 3 and x.shape[0] == 1, "it takes [1, tokens, channels]")
    require(indexes.dtype == "int64" and len(indexes.shape) == 1, "it takes a list of integer indexes")
    return Spec((1, indexes.level, x.shape[2]))


@machine(take_tokens_rule, traffic=lambda out, *_: 2 * out.nbytes, action="copy", kind="move")
def take_tokens(x: Tensor, indexes: Tensor) -> Tensor:
    return x.index_select(1, indexes)


def grid_sample_rule(places: Spec, table: Spec) -> Spec:
    require(len(places.shape) == 3 and places.shape[2] == 2, "each place needs a row and a column")
    entries, width = matrix_size(table)
    require(isqrt(entries) ** 2 == entries, "the table is not a square grid")
    return Spec((*places.shape[:2], width))


@machine(grid_sample_rule, per_element(8), kind="lookup", takes_quantised=True)
def grid_sample(places: Tensor, table: Matrix) -> Tensor:
    """Look up fractional (row, column) places in a square grid of embeddings, blending the four around each."""
    entries, _ = matrix_size(table)
    side = isqrt(entries)
    before = places.floor().long().clamp(0, side - 1)
    after = places.ceil().long().clamp(0, side - 1)
    down, right = (places - before).split(1, dim=-1)

    def along_row(row: Tensor) -> Tensor:
        left_value = embedding(row * side + before[..., 1], table)
        right_value = embedding(row * side + after[..., 1], table)
        return left_value.lerp(right_value, right)

    return along_row(before[..., 0]).lerp(along_row(after[..., 0]), down)


def stretch_table_rule(table: Spec, *, height: int, width: int, tokens: int) -> Spec:
    require(len(table.shape) == 2 and isqrt(table.shape[0]) ** 2 == table.shape[0], "the table is not a square grid")
    require(0 < height * width <= tokens, "the grid has more places than there are tokens")
    return Spec((1, tokens, table.shape[1]))


@machine(stretch_table_rule, per_element(8))
def stretch_table(table: Tensor, *, height: int, width: int, tokens: int) -> Tensor:
    """Resize a square grid of embeddings, as a picture is resized. The tokens past the grid get its first entry."""
    import torch
    import torch.nn.functional as F

    side = isqrt(len(table))
    planes = table.float().T.reshape(1, -1, side, side)
    grid = F.interpolate(planes, (height, width), mode="bilinear", antialias=True).flatten(2).transpose(1, 2)
    padding = grid[:, :1].expand(-1, tokens - height * width, -1)
    return torch.cat([grid, padding], dim=1)
