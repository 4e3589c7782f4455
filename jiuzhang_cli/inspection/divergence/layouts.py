"""The ways in which a module's tensor may hold a pond's values.

A log keeps only statistics, which cannot be rearranged later. So a recording describes each tensor in several ways.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from jiuzhang_cli.engine.buffers import tensor_values
from jiuzhang_cli.inspection.divergence.spans import Spans
from jiuzhang_cli.inspection.tracing.log_format import holds_rows
from jiuzhang_cli.inspection.tracing.statistics import row_statistics, statistics

CHANNELS_FIRST = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.GroupNorm)


def described(tensor: Tensor, module: nn.Module, spans: Spans) -> dict[str, Any]:
    """Describe a tensor as a log does a pond, in the likeliest layout, with the other `views` of it."""
    likeliest, *others = layouts(tensor, module)
    views = list(_token_views(likeliest, spans))
    for layout, other in enumerate(others, 1):
        views += [view | {"layout": layout} for view in (_whole(other), *_token_views(other, spans))]
    fields = {"dtype": str(tensor.dtype).removeprefix("torch."), "level": tensor.numel(), "capacity": tensor.numel()}
    return _whole(likeliest) | fields | {"views": views}


def layouts(tensor: Tensor, module: nn.Module) -> list[Tensor]:
    """List the arrangements of a tensor that may match a pond, which has channels last and heads side by side."""
    if tensor.ndim >= 3 and isinstance(module, CHANNELS_FIRST):
        return [tensor.movedim(1, -1)]
    if tensor.ndim <= 3:
        return [tensor]
    channels_last = tensor.movedim(1, -1)
    if tensor.ndim > 4:
        return [tensor, channels_last]
    heads_after_tokens = tensor.transpose(1, 2)
    return [tensor, channels_last, heads_after_tokens]


def _whole(tensor: Tensor) -> dict[str, Any]:
    values = tensor_values(tensor)
    return {"shape": list(tensor.shape), "stats": statistics(values), **row_statistics(values)}


def _token_views(tensor: Tensor, spans: Spans) -> Iterator[dict[str, Any]]:
    """Describe each run of tokens that jz may have computed by itself."""
    for row, tokens in enumerate(tensor if holds_rows(tensor.shape) else [tensor]):
        for start, end in spans.of(len(tokens)):
            part = tokens[start:end]
            stats = statistics(tensor_values(part))
            yield {"row": row, "tokens": [start, end], "shape": list(part.shape), "stats": stats}
