"""How each segment of a sequence divides its attention among the segments, layer by layer."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np


class ShareTable(NamedTuple):
    layers: list[str]
    queries: list[str]  # the segments' names
    keys: list[str]
    values: np.ndarray  # [layers, queries, keys]. A row sums to one, or is zero where the layer skipped those queries.


class Shares:
    def __init__(self, key_segments: Mapping[str, np.ndarray]) -> None:
        """Start with no totals. `key_segments` gives each segment's positions among the keys."""
        self.key_segments = key_segments
        self.totals: dict[tuple[str, str], np.ndarray] = defaultdict(lambda: np.zeros(len(key_segments)))

    def add(self, layer: str, query_segment: str, weights: np.ndarray) -> None:
        """Add weights of shape [queries, keys]. Positions past their last key have not been written yet."""
        by_key = weights.sum(axis=0)
        by_segment = [by_key[keys[keys < len(by_key)]].sum() for keys in self.key_segments.values()]
        self.totals[layer, query_segment] += by_segment

    def table(self) -> ShareTable:
        layers = list(dict.fromkeys(layer for layer, _ in self.totals))
        queries = list(dict.fromkeys(segment for _, segment in self.totals))
        values = np.zeros((len(layers), len(queries), len(self.key_segments)), np.float32)
        for (layer, segment), totals in self.totals.items():
            values[layers.index(layer), queries.index(segment)] = totals / (totals.sum() or 1)
        return ShareTable(layers, queries, list(self.key_segments), values)
