"""One layer's attention on random values, by our segments and with a dense mask."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from jiuzhang_cli.attention.layout import Layout
from jiuzhang_cli.errors import Note, UsageError
from jiuzhang_cli.inspection.benchmarks.contenders import ours
from jiuzhang_cli.inspection.benchmarks.contenders.contender import Contender, Work
from jiuzhang_cli.inspection.benchmarks.results import Figures
from jiuzhang_cli.inspection.benchmarks.workload import Workload, milliseconds
from jiuzhang_cli.inspection.masks.dense import check_dense
from jiuzhang_cli.machines.attention import attention, split_heads
from jiuzhang_cli.runtime.session import Session

HEADS = 4
HEAD_WIDTH = 128
WHOLE = "whole sequence"
CACHED = "target, prefix cached"  # then only the target's queries run

Call = Callable[[], object]


class AttentionContender(Contender, ABC):
    def __init__(self, workload: Workload, note: Note) -> None:
        super().__init__(workload, note)
        self.layout = _checked_layout(workload.segments)
        self.device = Session(workload.options, note).device
        self.device.use_threads()
        arithmetic = "float32" if workload.options.dtype == "auto" else workload.options.dtype
        self.workload = ours.settled(workload, self.device, arithmetic=arithmetic)
        self.conditions = {"device": self.device.description, "heads": f"{HEADS} of {HEAD_WIDTH}"}

        values = torch.randn(3, 1, self.layout.length, HEADS * HEAD_WIDTH, generator=torch.Generator().manual_seed(0))
        q, k, v = values.to(self.device.name, getattr(torch, arithmetic))
        self.calls = self.make_calls(q, k, v)
        # A cell is in two products, with a multiply and an add in each. Queries, keys, values and results move once.
        cells = {WHOLE: self.layout.allowed_cells, CACHED: self.layout.visibility[-1].cells}
        self.work = {name: Work(4 * count * HEADS * HEAD_WIDTH, 4 * q.nbytes) for name, count in cells.items()}

    @abstractmethod
    def make_calls(self, q: Tensor, k: Tensor, v: Tensor) -> dict[str, Call]:
        """Prepare the call that each figure times."""

    def measure(self) -> Figures:
        return {name: [milliseconds(self._finish, call)] for name, call in self.calls.items()}

    def _finish(self, call: Call) -> None:
        call()
        self.device.synchronize()


class BySegments(AttentionContender):
    def make_calls(self, q: Tensor, k: Tensor, v: Tensor) -> dict[str, Call]:
        prefix = self.layout.prefix_length
        seen = torch.from_numpy(self.layout.rows(prefix, prefix + 1)[0]).to(q.device)
        return {
            WHOLE: partial(attention, q, k, v, head_width=HEAD_WIDTH, segments=self.layout.segments),
            CACHED: partial(attention, q[:, prefix:], k[:, seen], v[:, seen], head_width=HEAD_WIDTH, segments=None),
        }


class WithDenseMask(AttentionContender):
    def make_calls(self, q: Tensor, k: Tensor, v: Tensor) -> dict[str, Call]:
        prefix = self.layout.prefix_length
        mask = torch.from_numpy(self.layout.rows(0, self.layout.length)).to(q.device)
        q, k, v = (split_heads(values, HEAD_WIDTH) for values in (q, k, v))
        return {
            WHOLE: partial(F.scaled_dot_product_attention, q, k, v, mask),
            CACHED: partial(F.scaled_dot_product_attention, q[:, :, prefix:], k, v, mask[prefix:]),
        }


def _checked_layout(segments: str) -> Layout:
    layout = Layout.parse(segments)
    check_dense(layout.length, "The dense contender")
    after_prefix = [segment for segment in layout.segments if segment.start >= layout.prefix_length]
    if not after_prefix or not all(map(layout.is_target, after_prefix)):
        raise UsageError("To time the prefix cache, `segments` must end with the target.")
    return layout
