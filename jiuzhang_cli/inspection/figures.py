"""What all plots share: their file formats, their colours, and labels that hold a user's text."""

import io
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.files import PLOT_SUFFIXES, write_whole

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE = "#0072B2"
ORANGE = "#E69F00"
GREEN = "#009E73"
PURPLE = "#CC79A7"
SKY_BLUE = "#56B4E9"
VERMILION = "#D55E00"
GREY = "#BBBBBB"
SERIES_COLOURS = (BLUE, ORANGE, GREEN, PURPLE, SKY_BLUE)  # without vermilion, which some plots keep for faults
LEGEND_AT_RIGHT: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False, "fontsize": 8}
# Matplotlib's own font has no Chinese.
FALLBACK_FONTS = ("Noto Sans CJK SC", "Noto Sans CJK JP", "PingFang SC", "Hiragino Sans GB", "WenQuanYi Zen Hei")


def check_plot_name(path: Path | None) -> None:
    if path and path.suffix.lower() not in PLOT_SUFFIXES:
        raise UsageError(f"End the name for `plot` in {', '.join(PLOT_SUFFIXES)}.")


def literal_text() -> dict[str, Any]:
    """Give Matplotlib's settings for a label that is not ours, and so may hold dollar signs or Chinese."""
    from matplotlib.font_manager import get_font_names

    installed = sorted(set(FALLBACK_FONTS) & set(get_font_names()))
    return {"parse_math": False, "family": ["DejaVu Sans", *installed]}


def save_figure(figure: "Figure", path: Path, dpi: int) -> None:
    """Write the figure in the format that the path's suffix names."""
    from matplotlib import rc_context

    content = io.BytesIO()
    # Publishers refuse the default Type 3 fonts, and an SVG's viewer may have glyphs that this machine lacks.
    with rc_context({"pdf.fonttype": 42, "svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(content, format=path.suffix[1:].lower(), dpi=dpi)
    write_whole(path, content.getvalue())
