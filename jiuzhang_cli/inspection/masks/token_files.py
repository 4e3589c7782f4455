"""A layout from the per-token arrays that someone's pipeline saved."""

from pathlib import Path

import numpy as np

from jiuzhang_cli.attention.layout import Layout
from jiuzhang_cli.attention.rule import TEXT
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.inspection.masks.array_files import read_array

IMAGE_ID_LIMIT = 1 << 31


def read_layout(ids_file: Path, valid_file: Path | None) -> Layout:
    ids = _per_token(ids_file, "image_ids")
    if ids.dtype == bool or not ((ids >= TEXT) & (ids < IMAGE_ID_LIMIT) & (ids == ids.round())).all():
        raise UsageError(f"{ids_file} should hold whole numbers: -1 for text, and 0, 1, ... for the images.")
    valid = _per_token(valid_file, "key_valid") if valid_file else np.ones(len(ids), dtype=bool)
    if not np.isin(valid, (0, 1)).all():
        raise UsageError(f"{valid_file} should hold true or 1 for a real token, and false or 0 for padding.")
    if len(valid) != len(ids):
        raise UsageError(f"{ids_file} has {len(ids)} tokens, and {valid_file} has {len(valid)}.")
    return Layout.from_tokens(ids, valid)


def _per_token(path: Path, name: str) -> np.ndarray:
    """Read one value for each token. A batch is taken only if all its sequences are the same."""
    array = read_array(path, name)
    sequences = array.reshape(-1, array.shape[-1])
    if (sequences[1:] != sequences[0]).any():
        raise UsageError(f"{path} is {list(array.shape)}, with rows that differ. Save one sequence.")
    return np.asarray(sequences[0])
