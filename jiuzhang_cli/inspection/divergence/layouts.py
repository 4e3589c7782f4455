"""The ways in which a module's tensor may hold a pond's values.

A log keeps only statistics, which cannot be rearranged later. So a recording describes each tensor in several ways.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate, pairwise, permutations
from typing import Any

from torch import Tensor, nn

from jiuzhang_cli.engine.buffers import tensor_values
from jiuzhang_cli.inspection.tracing.log_format import holds_rows
from jiuzhang_cli.inspection.tracing.log_reading import TraceLog
from jiuzhang_cli.inspection.tracing.statistics import row_statistics, statistics

# Other code pads a sequence to a round length.
PADDED_MULTIPLE = 32

CHANNELS_FIRST = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.GroupNorm)


class Spans:
    """Where jz may cut a sequence that other code computes whole.

    jz reads a long prompt in chunks, runs a picture's prefix apart from its target, and takes logits for a last token
    only. It also leaves out padding that nothing reads.
    """

    def __init__(self, like: TraceLog | None) -> None:
        """Learn where jz cuts from `like`, a trace of the same request, if there is one."""
        self.histories = _length_histories(like) if like else set()
        self.seen: set[int] = set()  # the lengths of this pass so far
        self._known: dict[int, set[tuple[int, int]]] = {}

    def start_pass(self) -> None:
        self.seen.clear()

    def of(self, length: int) -> list[tuple[int, int]]:
        """List the start and end of each part that a sequence of this length may have been computed in."""
        if length not in self._known:
            self._known[length] = self._from_histories(length)
        spans = {(length - 1, length), *self._known[length]}
        for first in self.seen:
            if first > 1 and length - first > 1 and length - first in self.seen:  # it joins two earlier sequences
                spans |= {(0, first), (first, length)}
        self.seen.add(length)
        return sorted(spans - {(0, length)})

    def _from_histories(self, length: int) -> set[tuple[int, int]]:
        spans = set()
        for history in self.histories:
            cuts = [0, *accumulate(history)]
            if length in cuts:
                for start, end in pairwise(cuts[: cuts.index(length) + 1]):
                    spans |= {(start, end), (end - 1, end)}
            if length % PADDED_MULTIPLE == 0:
                spans.update(_unpadded_spans(history, length))
            for first, second in permutations(set(history), 2):
                if first + second == length:
                    spans |= {(0, first), (first, length)}
        return spans


def _unpadded_spans(history: tuple[int, ...], length: int) -> Iterator[tuple[int, int]]:
    """Yield where each run's tokens lie if they were padded, whether in a row of their own or after the runs before."""
    start = 0
    for tokens in history:
        for first in {0, start}:
            if tokens > 1 and first + tokens < length:
                yield first, first + tokens
        start += tokens + -tokens % PADDED_MULTIPLE


def _length_histories(log: TraceLog) -> set[tuple[int, ...]]:
    """Collect, for each pond of tokens, how many it held in each run."""
    lengths = defaultdict(list)
    for step in log.steps:
        if len(step.values.shape) == 3:
            lengths[step.domain, step.pond].append(step.values.shape[1])
    return {tuple(history) for history in lengths.values() if history[0] > 1}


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
