"""The lens and the sweep as maps, with a row for each layer."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter

from jiuzhang_cli.inspection.figures import literal_text, save_figure
from jiuzhang_cli.inspection.probes.view import (
    MOST_LENS_COLUMNS,
    changes_of,
    decimals_for,
    first_column,
    measure_of,
    shown,
)
from jiuzhang_cli.text.lens import LensResult
from jiuzhang_cli.text.patching import PatchResult

MOST_LABELS = 64
# In inches.
LENS_CELL = (0.68, 0.24)
PATCH_CELL = (0.42, 0.3)
MARGINS = (2.0, 1.7)
NARROWEST = 6.5
WIDEST = 20
FAINTEST_CHANCE = 1e-5
# A change gets its number written in if it is this share of the largest.
NUMBERED_SHARE = 0.1


def save_lens_plot(result: LensResult, path: Path, title: str) -> None:
    """Draw each layer's likeliest token at each position, or else the rank of the token that is followed."""
    first = max(len(result.tokens) - MOST_LENS_COLUMNS, 0)
    tokens = [shown(result.pieces[token], 9) for token in result.tokens[first:]]
    figure, axes = _map(len(result.layers), len(tokens), LENS_CELL)
    if result.follow:
        followed = shown(result.pieces[result.follow["token_id"]])
        chances = np.exp(np.array(result.follow["logprobs"])[:, -len(tokens) :]).clip(FAINTEST_CHANCE)
        cells = [[f"{rank:,}" for rank in row[-len(tokens) :]] for row in result.follow["ranks"]]
        image = axes.imshow(chances, cmap="Blues", norm=LogNorm(FAINTEST_CHANCE, 1), origin="lower", aspect="auto")
        bar = figure.colorbar(image, format=FuncFormatter(lambda chance, _: f"{100 * chance:g}%"), aspect=30)
        bar.set_label(f"chance of {followed}", **literal_text())
        subject = f"the rank of {followed} as the next token"
    else:
        chances = np.exp([[pairs[0][1] for pairs in row[-len(tokens) :]] for row in result.layers])
        cells = [[shown(result.pieces[pairs[0][0]], 9) for pairs in row[-len(tokens) :]] for row in result.layers]
        image = axes.imshow(chances, cmap="Blues", vmin=0, vmax=1, origin="lower", aspect="auto")
        figure.colorbar(image, format=PercentFormatter(1), label="its chance", aspect=30)
        subject = "the likeliest next token"
    font = literal_text()
    for (layer, column), depth in np.ndenumerate(image.norm(chances)):
        colour = "white" if depth > 0.6 else "black"
        axes.text(column, layer, cells[layer][column], ha="center", va="center", fontsize=7.5, color=colour, **font)
    _label_columns(axes, tokens, f"after this token (the last {len(tokens)})" if first else "after this token")
    axes.set_title(f"{title}\n{subject}, layer by layer", fontsize=10, **font)
    save_figure(figure, path, dpi=130)


def save_patch_plot(result: PatchResult, path: Path, title: str) -> None:
    first = first_column(result)
    effects = changes_of(result)
    changes = np.full((len(result.effects), max(map(len, result.effects))), np.nan)
    for layer, column, change in effects:
        changes[layer, column] = change
    changes = changes[:, first:]
    largest = float(np.nanmax(np.abs(changes))) or 1.0
    figure, axes = _map(*changes.shape, PATCH_CELL)
    image = axes.imshow(changes, cmap="RdBu", vmin=-largest, vmax=largest, origin="lower", aspect="auto")
    figure.colorbar(image, label="change", aspect=30)
    decimals = decimals_for(effects)
    if changes.shape[1] * PATCH_CELL[0] < WIDEST and decimals <= 3:
        for layer, column in np.argwhere(np.abs(changes) >= NUMBERED_SHARE * largest):
            change = changes[layer, column]
            colour = "white" if abs(change) > 0.6 * largest else "black"
            text = f"{change:+.{max(decimals - 1, 0)}f}"
            axes.text(column, layer, text, ha="center", va="center", fontsize=7, color=colour)
    if result.over == "heads":
        _label_columns(axes, [str(head) for head in range(changes.shape[1])], "head", rotation=0)
    else:
        pairs = zip(result.tokens[first:], result.from_tokens[first:], strict=True)
        labels = [" → ".join(shown(result.pieces[token]) for token in dict.fromkeys(pair)) for pair in pairs]
        _label_columns(axes, labels, f"token, from position {first}" if first else "token")
    values = f"{result.base:.{decimals}f} unpatched, {result.source:.{decimals}f} in the other run"
    axes.set_title(f"{title}: patching {result.over}\n{measure_of(result)}\n{values}", fontsize=10, **literal_text())
    save_figure(figure, path, dpi=130)


def _map(layers: int, columns: int, cell: tuple[float, float]) -> tuple[Figure, Axes]:
    width = min(max(MARGINS[0] + columns * cell[0], NARROWEST), WIDEST + MARGINS[0])
    figure = Figure(figsize=(width, MARGINS[1] + max(layers, 6) * cell[1]), layout="constrained")
    axes = figure.add_subplot()
    axes.set_ylabel("layer")
    axes.yaxis.set_major_locator(MaxNLocator(nbins=MOST_LABELS, integer=True))
    axes.tick_params(length=0, labelsize=8)
    return figure, axes


def _label_columns(axes: Axes, labels: Sequence[str], name: str, rotation: int = 45) -> None:
    places = range(0, len(labels), -(-len(labels) // MOST_LABELS))
    slant: dict[str, Any] = {"rotation": rotation, "ha": "right", "rotation_mode": "anchor"} if rotation else {}
    axes.set_xticks(places, [labels[place] for place in places], **slant, **literal_text())
    axes.set_xlabel(name)
