"""Someone's mask, in any form that they have it in: a file, an array, a flex-attention `mask_mod` or a `BlockMask`."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jiuzhang_cli.engine.buffers import tensor_values
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.inspection.masks.array_files import read_array
from jiuzhang_cli.inspection.masks.dense import allowed_cells, bands, check_dense


@dataclass(frozen=True, eq=False)
class GivenMask:
    value: Any

    @classmethod
    def of(cls, value: Any) -> "GivenMask":
        if isinstance(value, cls):
            return value
        return cls(Path(value) if isinstance(value, str | os.PathLike) else value)

    @property
    def path(self) -> Path | None:
        return self.value if isinstance(self.value, Path) else None

    @property
    def name(self) -> str:
        return str(self.path or "The mask")

    def cells(self, length: int | None) -> np.ndarray:
        """Give True where a query sees a key, as [..., queries, keys]. A `length` of None accepts any square mask."""
        array = self._array(length)
        if length is None:
            if array.ndim < 2 or array.shape[-1] != array.shape[-2]:
                raise UsageError(f"{self.name} is {list(array.shape)}. A layout needs as many queries as keys.")
            length = array.shape[-1]
            check_dense(length, self.name)
        return allowed_cells(array, length, self.name)

    def _array(self, length: int | None) -> np.ndarray:
        value = self.value
        if self.path:
            return read_array(self.path, "mask")
        if hasattr(value, "mask_mod"):
            return _evaluated(value.mask_mod, value.shape, value.kv_indices.device)
        if callable(value):
            if length is None:
                raise UsageError("A `mask_mod` has no size of its own. Give its `length`.")
            return _evaluated(value, (1, 1, length, length), "cpu")
        array = tensor_values(value) if hasattr(value, "detach") else np.asarray(value)
        if array.dtype.kind not in "biuf" or not array.size:
            raise UsageError("A mask is a file's name, an array or a tensor of numbers, a `mask_mod` or a BlockMask.")
        return array


def _evaluated(mask_mod: Callable[..., Any], shape: tuple[int, ...], device: Any) -> np.ndarray:
    """Evaluate a `mask_mod` at every cell, some rows at a time, since it works on whole matrices of indices."""
    from torch.nn.attention.flex_attention import create_mask

    batch, heads, queries, keys = shape
    check_dense(max(queries, keys), "A `mask_mod`")
    cells = np.empty(shape, dtype=bool)

    def rows_from(start: int) -> Callable[..., Any]:
        return lambda row, head, query, key: mask_mod(row, head, query + start, key)

    for start, end in bands(queries):
        try:
            rows = create_mask(rows_from(start), batch, heads, end - start, keys, device)
        except Exception as error:  # it is the caller's own code
            raise UsageError(f"The `mask_mod` failed on {queries} tokens: {error}") from error
        if rows.is_floating_point():
            raise UsageError("A `mask_mod` must give booleans.")
        cells[:, :, start:end] = rows.cpu().numpy()
    return cells
