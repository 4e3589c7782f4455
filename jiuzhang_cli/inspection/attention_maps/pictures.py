"""The denoiser's attention in the prompt's guidance branch, as each word's and each reference's heat on the picture."""

import string
import unicodedata
from collections import Counter
from collections.abc import Sequence
from math import log, prod
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from jiuzhang_cli.attention.layout import Layout
from jiuzhang_cli.engine.plan import Plan, Step
from jiuzhang_cli.engine.scheduler import Event
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.images.drawing import Drawing
from jiuzhang_cli.images.family import PromptKeys
from jiuzhang_cli.inspection.attention_maps.subject import Shares
from jiuzhang_cli.inspection.attention_maps.weights import Attention

if TYPE_CHECKING:
    from matplotlib.figure import SubFigure

CLIP_WORD_END = "</w>"
UNFINISHED_CHARACTER = "\ufffd"


class Word(NamedTuple):
    text: str
    keys: list[int]


def words_of(prompt: PromptKeys) -> list[Word]:
    """Group a prompt's tokens into words. Spaces, punctuation and control tokens are no words.

    In a script without spaces, each token is one.
    """

    def spelled(keys: list[int]) -> str:
        return prompt.tokenizer.decode([prompt.ids[key] for key in keys]).replace(CLIP_WORD_END, " ")

    groups: list[list[int]] = []
    for key in prompt.ids:
        if not spelled([key]):
            continue
        if groups and _is_one_word(spelled(groups[-1]), spelled([*groups[-1], key])):
            groups[-1].append(key)
        else:
            groups.append([key])
    words = [Word(spelled(keys).strip(), keys) for keys in groups]
    return [word for word in words if word.text.strip(string.punctuation + string.whitespace)]


def _is_one_word(before: str, after: str) -> bool:
    """Tell whether the token that turns `before` into `after` goes on with the same word."""
    if before.endswith(UNFINISHED_CHARACTER):
        return True
    joint = after[len(before) - 1 : len(before) + 1]
    return len(joint) == 2 and all(_is_spaced_letter(character) for character in joint)


def _is_spaced_letter(character: str) -> bool:
    """Tell whether this is a letter of a script that puts spaces between words.

    An unfinished character counts, as it is most often the start of an accented letter.
    """
    is_letter = character.isalnum() or character in ("'", UNFINISHED_CHARACTER)
    return is_letter and unicodedata.east_asian_width(character) != "W"


TARGET = "target"


class PictureSubject:
    """A denoiser's attention: within one sequence under a `layout`, or with none, a UNet's cross-attention."""

    advice = "Pick fewer layers with `ponds`, choose a smaller `size`, or ask for a plot."
    # `start` sets these.
    layout: Layout | None
    segments: dict[str, np.ndarray]  # each one's positions among the keys
    sources: list[Word]  # the words and the references, each of which gets a map
    shares: Shares

    def __init__(self, drawing: Drawing, by_head: bool) -> None:
        if len(drawing.seeds) > 1:
            raise UsageError("`attention` follows one picture, so it cannot go with `count`.")
        self.drawing = drawing
        self.by_head = by_head
        self.head_heat: dict[str, np.ndarray] = {}  # by layer: [heads, tokens, sources], summed over the steps
        # By the count of the picture's tokens, which differs among a UNet's layers. Each is [tokens, sources].
        self.heat: dict[int, np.ndarray] = {}
        self.rows_added = 0.0  # in whole pictures
        self.first_runs: dict[str, int] = {}  # each stage's first iteration since the sampler last ran

    def start(self, event: Event) -> Plan | None:
        """Take the sequence's layout at the denoiser's first step, and give its plan.

        Only then is the layout known, as a model may first reason or choose a size.
        """
        if not event.stage.plan.traits.is_main_denoiser:
            return None
        self.layout = self.drawing.layout
        prompt = self.drawing.prompt_keys
        words = words_of(prompt) if prompt else []
        if self.layout:
            self.segments = _named_segments(self.layout)
        else:
            assert prompt, "a denoiser with no layout must say what its keys are"
            in_words = np.array([key for word in words for key in word.keys], dtype=int)
            self.segments = {"other text": np.setdiff1d(list(prompt.ids), in_words), "words": in_words}
        references = [Word(name, keys.tolist()) for name, keys in self.segments.items() if name.startswith("img")]
        self.sources = [*words, *references]
        self.shares = Shares(self.segments)
        return next(plan for plan in self.drawing.plans if plan.traits.is_main_denoiser and plan.traits.in_loop)

    def is_labelled(self, plan: Plan, step: Step) -> bool:
        """Tell whether a step's keys include the prompt's. A block that refines the picture alone lacks them."""
        queries, keys = (plan.pond[name] for name in step.reads[:2])
        if self.layout and self.layout.is_joint:
            return keys.shape[1] == self.layout.length
        is_cross_attention = len(queries.shape) != len(keys.shape)  # from a grid of pixels to a row of tokens
        return bool(self.layout) or is_cross_attention

    def most_tokens(self, plan: Plan, step: Step) -> tuple[int, int]:
        if self.layout and not self.layout.is_joint:
            return self.layout.length, self.layout.length
        queries, keys = (prod(plan.pond[name].shape[1:-1]) for name in step.reads[:2])
        return queries, keys

    def follows(self, event: Event) -> bool:
        """Tell whether the event is of the prompt's branch. Where branches run in turn, that is the first."""
        stage = event.stage
        if not stage.plan.traits.is_main_denoiser:  # such as the sampler, after which the first branch runs again
            self.first_runs.clear()
            return False
        return self.first_runs.setdefault(stage.name, event.iteration) == event.iteration

    def add(self, layer: str, attention: Attention, start: int, weights: np.ndarray) -> None:
        segments = self.segments if self.layout else {TARGET: np.arange(attention.query_count)}
        for name, positions in segments.items():
            is_here = (start <= positions) & (positions < start + weights.shape[1])
            if not is_here.any():
                continue
            rows = weights[:, positions[is_here] - start]
            self.shares.add(layer, name, rows.mean(axis=0))
            if name == TARGET:
                self._add_heat(layer, is_here, rows)

    def _add_heat(self, layer: str, is_here: np.ndarray, rows: np.ndarray) -> None:
        """Add what the picture's tokens give to each word and reference.

        `rows` is [heads, queries, keys], and `is_here` marks those queries among the picture's tokens.
        """
        by_source = np.zeros((*rows.shape[:2], len(self.sources)), np.float32)
        for index, source in enumerate(self.sources):
            by_source[..., index] = rows[..., source.keys].sum(axis=-1)
        heat = self.heat.setdefault(len(is_here), np.zeros((len(is_here), len(self.sources)), np.float32))
        heat[is_here] += by_source.mean(axis=0)
        self.rows_added += is_here.mean()
        if self.by_head:
            if layer not in self.head_heat:
                self.head_heat[layer] = np.zeros((len(rows), *heat.shape), np.float32)
            self.head_heat[layer][:, is_here] += by_source

    def head_maps(self) -> dict[str, np.ndarray]:
        """Give each layer's [heads, sources, height, width], as the mean over the steps."""
        (size,) = self.drawing.result().sizes
        steps = self.rows_added / len(self.head_heat)
        return {
            layer: heat.transpose(0, 2, 1).reshape(len(heat), len(self.sources), *_grid(heat.shape[1], size)) / steps
            for layer, heat in self.head_heat.items()
        }

    def maps(self) -> np.ndarray:
        """Give the mean share of attention that each place gives each source, as [sources, height, width].

        The grid is the finest that any layer has.
        """
        (size,) = self.drawing.result().sizes
        grids = {tokens: _grid(tokens, size) for tokens in self.heat}
        finest = grids[max(grids)]
        total = torch.zeros(len(self.sources), *finest)
        if not self.sources:
            return total.numpy()
        for tokens, heat in self.heat.items():
            maps = torch.from_numpy(heat).T.reshape(1, -1, *grids[tokens])
            total += F.interpolate(maps, finest, mode="bilinear")[0]
        return (total / self.rows_added).numpy()

    def numbers(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        if not self.heat:
            return {}, {}
        return {"heat": self.maps()}, {"heat": [source._asdict() for source in self.sources]}

    def draw(self, figure: "SubFigure", results: Sequence[Any]) -> float:
        from jiuzhang_cli.inspection.attention_maps.plot import draw_heat_on_picture, draw_picture_heads

        names = [source.text for source in self.sources]
        whole = "the words and references" if any(name.startswith("img") for name in self.segments) else "the words"
        if self.by_head:
            return draw_picture_heads(figure, names, whole, self.head_maps())
        return draw_heat_on_picture(figure, results[0], names, whole, self.maps())


def _named_segments(layout: Layout) -> dict[str, np.ndarray]:
    """Give each segment's positions, by name. Where a name comes again, as `text` does, it is numbered."""
    totals = Counter(map(layout.name, layout.segments))
    met = Counter[str]()
    segments = {}
    for segment in layout.segments:
        name = layout.name(segment)
        met[name] += 1
        segments[f"{name} {met[name]}" if totals[name] > 1 else name] = np.arange(segment.start, segment.end)
    return segments


def _grid(tokens: int, size: tuple[int, int]) -> tuple[int, int]:
    """Find the height and width that hold this many tokens, in the shape nearest to the picture's."""
    width, height = size
    grids = [(rows, tokens // rows) for rows in range(1, tokens + 1) if tokens % rows == 0]
    return min(grids, key=lambda grid: abs(log(grid[0] * width / (grid[1] * height))))
