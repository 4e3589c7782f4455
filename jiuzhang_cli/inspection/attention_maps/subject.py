"""What the attention of a text and that of a picture each supply, and the shares by segment that both count."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from jiuzhang_cli.engine.plan import Plan, Step
from jiuzhang_cli.engine.scheduler import Event
from jiuzhang_cli.inspection.attention_maps.weights import Attention

if TYPE_CHECKING:
    from matplotlib.figure import SubFigure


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


class Subject(Protocol):
    shares: Shares
    by_head: bool  # whether it draws each head, and not their mean
    advice: str  # on asking for fewer numbers

    def start(self, event: Event) -> Plan | None:
        """Give the plan whose attention steps may be picked, or None if the part that is shown has not begun."""

    def is_labelled(self, plan: Plan, step: Step) -> bool:
        """Tell whether the step's keys are tokens of the prompt, or include them."""

    def most_tokens(self, plan: Plan, step: Step) -> tuple[int, int]:
        """Count the queries and the keys that the step's layer can come to have."""

    def follows(self, event: Event) -> bool:
        """Tell whether the event belongs to the sequence that is shown. This is asked of every event."""

    def add(self, layer: str, attention: Attention, start: int, weights: np.ndarray) -> None:
        """Take [heads, queries, keys] for some queries, of which the first is at `start`."""

    def numbers(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """Give the subject's own arrays and labels for a file."""

    def draw(self, figure: "SubFigure", results: Sequence[Any]) -> float:
        """Draw the subject, and give the height that it needs in inches. `results` are token ids or pictures."""
