"""Every head's weights, gathered into one matrix for each layer and saved as a safetensors file."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save

from jiuzhang_cli.files import write_whole
from jiuzhang_cli.inspection.attention_maps.weights import Slab


class KeptLayer:
    """A query that is met several times, as at each denoising step, gets the mean of its weights."""

    def __init__(self, heads: int, most_queries: int, most_keys: int) -> None:
        self.sums = np.zeros((heads, most_queries, most_keys), np.float32)
        self.visits = np.zeros(most_queries, np.float32)
        self.queries = 0
        self.keys = 0

    def add(self, slab: Slab) -> None:
        _, queries, keys = slab.weights.shape
        rows = slice(slab.start, slab.start + queries)
        self.sums[:, rows, :keys] += slab.weights.cpu().numpy()
        self.visits[rows] += 1
        self.queries = max(self.queries, rows.stop)
        self.keys = max(self.keys, keys)

    def mean(self) -> np.ndarray:
        visits = self.visits[: self.queries, None].clip(min=1)
        return np.asarray(self.sums[:, : self.queries, : self.keys] / visits)


def save_numbers(path: Path, arrays: Mapping[str, np.ndarray], labels: Mapping[str, Any]) -> None:
    """Save arrays as a safetensors file. The labels go into its metadata, each as JSON."""
    metadata = {name: json.dumps(value) for name, value in labels.items()}
    write_whole(path, save(dict(arrays), metadata))
