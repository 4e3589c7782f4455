"""Follows a traced run's attention steps, and writes what they attended to."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors.numpy import save

from jiuzhang_cli.engine.changes import UNEDITED
from jiuzhang_cli.engine.machine import MACHINES
from jiuzhang_cli.engine.plan import Plan, Step
from jiuzhang_cli.engine.scheduler import Event
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.files import PLOT_SUFFIXES, write_whole
from jiuzhang_cli.images.drawing import Drawing
from jiuzhang_cli.inspection.attention_maps.pictures import PictureSubject
from jiuzhang_cli.inspection.attention_maps.subject import Subject
from jiuzhang_cli.inspection.attention_maps.text import TextSubject
from jiuzhang_cli.inspection.attention_maps.weights import Slab, attention_of
from jiuzhang_cli.inspection.tracing.log_format import Record
from jiuzhang_cli.inspection.tracing.options import PondGlobs
from jiuzhang_cli.machines.attention import head_width_of
from jiuzhang_cli.model import Model
from jiuzhang_cli.text.answer import Answer
from jiuzhang_cli.units import format_bytes


class KeptLayer:
    """One layer's attention weights. A query that is met several times, as at each denoising step, gets their mean."""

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


MOST_KEPT_BYTES = 2 << 30
MOST_DRAWN_HEADS = 1024


class Layer(NamedTuple):
    is_labelled: bool  # as its subject says
    shape: tuple[int, int, int]  # the most that it can have: heads, queries, keys


def subject_of(model: Model, work: Answer | Drawing, by_head: bool) -> Subject:
    return TextSubject(model.text, work, by_head) if isinstance(work, Answer) else PictureSubject(work, by_head)


def _attends(step: Step) -> bool:
    return MACHINES[step.machine].kind == "attention"


def _layer_name(step: Step) -> str:
    """Give the name that the step's pond has before any pass."""
    return step.write.removesuffix(".shared").partition(UNEDITED)[0]


class AttentionObserver:
    """Gathers the attention of the layers that `globs` picks, by default all that attend to the prompt."""

    def __init__(self, subject: Subject, path: Path, globs: tuple[str, ...]) -> None:
        self.subject = subject
        self.path = path
        self.globs = PondGlobs("ponds", globs)
        self.is_plot = path.suffix.lower() in PLOT_SUFFIXES
        self.layers: dict[str, Layer] = {}
        self.kept: dict[str, KeptLayer] = {}

    def __call__(self, record: Record, event: Event) -> None:
        if not self.layers:
            plan = self.subject.start(event)
            if plan is None:
                return
            self._pick_layers(plan)
        name = _layer_name(event.step)
        if not (self.subject.follows(event) and name in self.layers and _attends(event.step)):
            return
        attention = attention_of(event)
        for slab in attention.slabs():
            if name in self.kept:
                self.kept[name].add(slab)
            if self.layers[name].is_labelled:
                self.subject.add(name, attention, slab.start, slab.weights.cpu().numpy())

    def _pick_layers(self, plan: Plan) -> None:
        """Pick the layers to show, before any attention has run, so that a bad choice is refused early."""
        layers = {_layer_name(step): self._layer(plan, step) for step in filter(_attends, plan.steps)}
        shown = [name for name, layer in layers.items() if layer.is_labelled or not self.is_plot]
        if self.globs.globs:
            self.layers = {name: layers[name] for name in shown if self.globs.match(name)}
        else:
            self.layers = {name: layer for name, layer in layers.items() if layer.is_labelled}
        if not shown:
            raise UsageError("`attention` cannot take effect: no layer of this model attends to the prompt.")
        for glob in self.globs.globs:
            if glob not in self.globs.used:
                raise UsageError(f"`ponds` {glob} picks no layer that `attention` shows. The first is {shown[0]}.")
        if not self.is_plot:
            self._make_room()
        heads = sum(layer.shape[0] for layer in self.layers.values())
        if self.subject.by_head and heads > MOST_DRAWN_HEADS:
            raise UsageError(
                f"`heads` draws at most {MOST_DRAWN_HEADS:,}, not {heads:,}. Pick fewer layers with `ponds`."
            )

    def _layer(self, plan: Plan, step: Step) -> Layer:
        queries = plan.pond[step.reads[0]]
        heads = queries.shape[-1] // head_width_of(plan, step)
        return Layer(self.subject.is_labelled(plan, step), (heads, *self.subject.most_tokens(plan, step)))

    def _make_room(self) -> None:
        nbytes = sum(4 * heads * queries * keys for _, (heads, queries, keys) in self.layers.values())
        if nbytes > MOST_KEPT_BYTES:
            sizes = f"{format_bytes(nbytes)}, and the limit is {format_bytes(MOST_KEPT_BYTES)}"
            raise UsageError(f"The weights for `attention` could take {sizes}. {self.subject.advice}")
        self.kept = {name: KeptLayer(*layer.shape) for name, layer in self.layers.items()}

    def save(self, title: str, results: Sequence[Any]) -> None:
        """Write the plot or the numbers. `results` are the generated token ids, or the pictures."""
        shares = self.subject.shares.table()
        if self.is_plot:
            from jiuzhang_cli.inspection.attention_maps.plot import save_plot

            heads = "each head" if self.subject.by_head else "the mean over the heads"
            layers = shares.layers[0] if len(shares.layers) == 1 else f"{len(shares.layers)} layers"
            title = f"{title}: attention, {heads} of {layers}"
            bars = None if self.subject.by_head else shares
            save_plot(self.path, title, lambda figure: self.subject.draw(figure, results), bars)
            return
        arrays, labels = self.subject.numbers()
        arrays |= {name: self.kept.pop(name).mean() for name in self.layers}
        if shares.layers:
            arrays["shares"] = shares.values
            labels["shares"] = {"layers": shares.layers, "queries": shares.queries, "keys": shares.keys}
        save_numbers(self.path, arrays, labels)
