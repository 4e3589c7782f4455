"""Saving a plot, with any text that a user gave."""

import io
import warnings
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.font_manager import get_font_names

# Matplotlib's own font has no Chinese.
FALLBACK_FONTS = ("Noto Sans CJK SC", "Noto Sans CJK JP", "PingFang SC", "Hiragino Sans GB", "WenQuanYi Zen Hei")


def literal_text() -> dict[str, Any]:
    """Settings for a label that is not ours."""
    return {"parse_math": False, "family": ["DejaVu Sans", *sorted(set(FALLBACK_FONTS) & set(get_font_names()))]}


def saved(figure: Figure, format: str, dpi: int) -> bytes:
    # Publishers refuse the default Type 3 fonts, and an SVG's viewer may have glyphs that this machine lacks.
    with rc_context({"pdf.fonttype": 42, "svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(buffer := io.BytesIO(), format=format, dpi=dpi)
    return buffer.getvalue()
