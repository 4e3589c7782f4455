"""`jz mask` as a Python call, which also takes masks that are in no file."""

from typing import Any

from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.inspection.masks.examining import examine_described
from jiuzhang_cli.inspection.masks.options import MaskOptions
from jiuzhang_cli.inspection.masks.report import Report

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
