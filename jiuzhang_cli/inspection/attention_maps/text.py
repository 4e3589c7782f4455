"""The attention of a prompt and its answer, as one matrix over their tokens."""

from collections.abc import Sequence
from math import ceil
from typing import TYPE_CHECKING, Any

import numpy as np

from jiuzhang_cli.engine.plan import Plan, Step
from jiuzhang_cli.engine.scheduler import Event
from jiuzhang_cli.inspection.attention_maps.subject import Shares
from jiuzhang_cli.inspection.attention_maps.weights import Attention
from jiuzhang_cli.models.text import REREAD
from jiuzhang_cli.text.answer import Answer
from jiuzhang_cli.text.model import TextModel

if TYPE_CHECKING:
    from matplotlib.figure import SubFigure

MOST_CELLS = 1024  # along a side of the heat map
MOST_HEAD_CELLS = 64  # and of each head's


class HeatMap:
    """Sums over square blocks of tokens, which double in size as the text grows, so that memory stays flat."""

    def __init__(self, cells: int) -> None:
        self.cells = cells
        self.sums = np.zeros((cells, cells))
        self.scale = 1  # tokens along a block's side
        self.length = 0

    def add(self, start: int, weights: np.ndarray) -> None:
        queries, keys = weights.shape
        self.length = max(self.length, keys)
        while self.length > self.scale * self.cells:
            half = self.cells // 2
            self.sums = np.pad(self.sums.reshape(half, 2, half, 2).sum(axis=(1, 3)), (0, half))
            self.scale *= 2
        by_block = np.add.reduceat(weights, np.arange(0, keys, self.scale), axis=1)
        rows = np.arange(start, start + queries) // self.scale
        np.add.at(self.sums[:, : by_block.shape[1]], rows, by_block)

    def mean(self) -> np.ndarray:
        """Give the mean map, in which each row sums to one."""
        side = ceil(self.length / self.scale)
        sums = self.sums[:side, :side]
        return np.asarray(sums / sums.sum(axis=1, keepdims=True))


class TextSubject:
    """The first token is a segment of its own, since most heads park their spare attention there."""

    advice = "Pick fewer layers with `ponds`, lower `max_tokens`, or ask for a plot."

    def __init__(self, model: TextModel, answer: Answer, by_head: bool) -> None:
        self.by_head = by_head
        self.model = model
        self.answer = answer
        self.prompt_length = len(answer.prompt_ids)
        self.heat_map = HeatMap(MOST_CELLS)
        self.head_maps: dict[str, list[HeatMap]] = {}  # by layer
        first, prompt, generated = np.split(np.arange(answer.positions), [1, self.prompt_length])
        self.shares = Shares({"first token": first, "prompt": prompt, "answer": generated})

    def start(self, event: Event) -> Plan | None:
        return event.stage.plan if self.follows(event) else None

    def is_labelled(self, plan: Plan, step: Step) -> bool:
        return True

    def most_tokens(self, plan: Plan, step: Step) -> tuple[int, int]:
        return self.answer.positions, self.answer.positions

    def follows(self, event: Event) -> bool:
        """Say whether a run reads new tokens of the text. Those that are read again have their rows already."""
        return event.stage.plan.traits.by_token and event.stage.name != REREAD

    def add(self, layer: str, attention: Attention, start: int, weights: np.ndarray) -> None:
        mean = weights.mean(axis=0)
        self.heat_map.add(start, mean)
        self.shares.add(layer, "prompt" if start < self.prompt_length else "answer", mean)
        if self.by_head:
            if layer not in self.head_maps:
                self.head_maps[layer] = [HeatMap(MOST_HEAD_CELLS) for _ in weights]
            for heat_map, head in zip(self.head_maps[layer], weights, strict=True):
                heat_map.add(start, head)

    def numbers(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        return {}, {"token_ids": self._ids(), "tokens": self._tokens()}

    def draw(self, figure: "SubFigure", results: Sequence[Any]) -> float:
        from jiuzhang_cli.inspection.attention_maps.plot import draw_heat_map, draw_text_heads

        if self.by_head:
            maps = {layer: np.array([head.mean() for head in heads]) for layer, heads in self.head_maps.items()}
            return draw_text_heads(figure, maps, self._tokens())
        return draw_heat_map(figure, self.heat_map.mean(), self.heat_map.scale, self._tokens(), self.prompt_length)

    def _ids(self) -> list[int]:
        """List the tokens that were read. The answer's last is never fed back, so it is no query or key."""
        return [*self.answer.prompt_ids, *self.answer.token_ids[:-1]]

    def _tokens(self) -> list[str]:
        if not self.model.has_tokenizer:
            return [str(token) for token in self._ids()]
        return [self.model.tokenizer.decode([token], skip_special_tokens=False) for token in self._ids()]
