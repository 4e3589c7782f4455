"""From the options to a report: finding the layout, and running the checks on it."""

from dataclasses import replace
from typing import Any

import numpy as np

from jiuzhang_cli.attention.checks import run_checks
from jiuzhang_cli.attention.layout import Layout
from jiuzhang_cli.attention.rule import TEXT
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.inspection.masks.array_files import read_layout
from jiuzhang_cli.inspection.masks.compare import compare
from jiuzhang_cli.inspection.masks.dense import check_dense
from jiuzhang_cli.inspection.masks.inference import best_fit
from jiuzhang_cli.inspection.masks.options import MaskOptions
from jiuzhang_cli.inspection.masks.report import Explained, ModelFacts, Report, explain_row

COMMAND_ONLY = ("prompt", "layer", "format", "output")


def mask(segments: str | None = None, **keywords: Any) -> Report:
    """Check a layout or a mask. The keywords are the command's flags, with `from_` for `--from`.

    `against` and `from_` take a file's name, an array, a tensor, a flex-attention `mask_mod` or a `BlockMask`. A
    `mask_mod` in `from_` needs a `length`.
    """
    for name in COMMAND_ONLY:
        if name in keywords:
            raise UsageError(f"`{name}` is an option of the command alone.")
    return examine_described(MaskOptions.from_keywords({"segments": segments} | keywords))


def examine_described(options: MaskOptions) -> Report:
    """Examine a layout that the options describe or a given mask implies, and that no model makes."""
    if options.from_ is None:
        return examine(_described_layout(options), options)
    return _examine_given(options.from_.cells(options.length), options)


def _examine_given(masks: np.ndarray, options: MaskOptions) -> Report:
    """Infer a mask's layout and examine it, with one more check: that it explains every cell."""
    layout, explained = _inferred(masks, options.window)
    report = examine(layout, options)
    comparison = compare(layout, explained.cells)
    detail = "every cell follows the rule for this layout" if comparison.check.ok else comparison.check.detail
    checks = [*report.checks, replace(comparison.check, name="explained", detail=detail)]
    row = report.row
    if row and comparison.wrong is not None and (wrong_keys := np.count_nonzero(comparison.wrong[options.row])):
        row += f"That is by the inferred layout. The mask itself differs from it at {wrong_keys:,} of these keys.\n"
    return replace(report, checks=checks, comparison=comparison, row=row, explained=explained)


def _inferred(masks: np.ndarray, window: int | None) -> tuple[Layout, Explained]:
    """Infer the layout of the mask to show.

    Masks along leading axes may each have a layout. The first that none explains is shown, or else the first.
    """
    indices = list(np.ndindex(masks.shape[:-2]))
    shown = indices[0]
    fit = best_fit(masks[shown], window)
    differing = [index for index in indices[1:] if not np.array_equal(masks[index], masks[shown])]
    for index in () if fit.wrong_cells else differing:
        if (other := best_fit(masks[index], window)).wrong_cells:
            shown = index
            fit = other
            break
    remark = f"The {len(indices)} masks are not all alike. This is the one at {list(shown)}." if differing else None
    return fit.layout, Explained(masks[shown], remark)


def _described_layout(options: MaskOptions) -> Layout:
    """Make the layout that `segments` or `image_ids` gives, with any `window`."""
    if options.image_ids:
        layout = read_layout(options.image_ids, options.key_valid)
    else:
        layout = Layout.parse(options.segments or "")
    if options.window is None:
        return layout
    if layout.documents or not all(segment.valid and segment.image_id == TEXT for segment in layout.segments):
        raise UsageError("`window` needs plain text: there is no sliding window over images, padding or documents.")
    return Layout.causal(layout.length, options.window)


def examine(layout: Layout, options: MaskOptions, model: ModelFacts | None = None) -> Report:
    """Run the checks, after refusing a layout that is too long for what the options ask."""
    if options.against:
        check_dense(layout.length, "`against`")
    if options.format == "bits":
        check_dense(layout.length, "`format=bits`")
    if options.saves_array:
        check_dense(layout.length, str(options.output))
    row = None if options.row is None else explain_row(layout, options.row)
    checks = run_checks(layout, options.expect_padding)
    comparison = None
    if options.against:
        comparison = compare(layout, options.against.cells(layout.length))
        checks.append(comparison.check)
    return Report(layout, checks, model, comparison, row)
