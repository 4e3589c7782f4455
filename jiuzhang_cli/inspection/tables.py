"""Plain columns, which read the same in a terminal and in a CI log."""

from collections.abc import Sequence
from textwrap import fill

WIDTH = 80  # of prose
GAP = "  "


def table(rows: Sequence[Sequence[str]], left: int, width: int | None = None) -> str:
    """Lay out rows in columns. The first `left` columns are aligned left, and the others right.

    To keep within a `width`, a long first cell gets a line to itself, so that no cell is ever broken.
    """
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    if width:
        room = width - sum(len(GAP) + other for other in widths[1:])
        widths[0] = max((len(row[0]) for row in rows if len(row[0]) <= room), default=0)
    lines = []
    for row in rows:
        if len(row[0]) > widths[0] and any(row[1:]):
            lines.append(row[0] + "\n")
            row = ["", *row[1:]]
        cells = [cell.ljust(widths[i]) if i < left else cell.rjust(widths[i]) for i, cell in enumerate(row)]
        lines.append(GAP.join(cells).rstrip() + "\n")
    return "".join(lines)


def shortened(name: str, width: int) -> str:
    """Fit a dotted name to a width by leaving out its first parts, as the last ones say most."""
    if len(name) <= width:
        return name
    ending = name[len(name) - width + 2 :]
    return "..." + (ending.partition(".")[2] or ending[1:])


def wrapped(text: str, indent: int = 0) -> str:
    """Wrap a paragraph to the usual width. Lines after the first have the `indent`."""
    return fill(text, WIDTH, subsequent_indent=" " * indent, break_long_words=False, break_on_hyphens=False) + "\n"
