"""Jiuzhang: a glass-box inference engine for text and image models.

The names below are the public API. Each is imported when it is first used, so that `jz --help` loads no engine.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"

if TYPE_CHECKING:
    from jiuzhang_cli.errors import JzError, ModelError, RunError, UsageError
    from jiuzhang_cli.images.request import ImageRequest
    from jiuzhang_cli.images.result import ImageResult
    from jiuzhang_cli.inspection.divergence.recording import record
    from jiuzhang_cli.inspection.masks.examining import mask
    from jiuzhang_cli.model import Model, load
    from jiuzhang_cli.runtime.options import Options
    from jiuzhang_cli.text.events import CallArguments, CallBegun, Finished, Reasoning, Text, TextResult, ToolCall
    from jiuzhang_cli.text.request import TextRequest

__all__ = [
    "ImageRequest",
    "ImageResult",
    "JzError",
    "Model",
    "ModelError",
    "Options",
    "RunError",
    "TextRequest",
    "CallArguments",
    "CallBegun",
    "Finished",
    "Reasoning",
    "Text",
    "TextResult",
    "ToolCall",
    "UsageError",
    "load",
    "mask",
    "record",
]

_MODULES = {
    "errors": ("JzError", "ModelError", "RunError", "UsageError"),
    "images.request": ("ImageRequest",),
    "images.result": ("ImageResult",),
    "inspection.divergence.recording": ("record",),
    "inspection.masks.examining": ("mask",),
    "model": ("Model", "load"),
    "runtime.options": ("Options",),
    "text.request": ("TextRequest",),
    "text.events": ("CallArguments", "CallBegun", "Finished", "Reasoning", "Text", "TextResult", "ToolCall"),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
