"""What a worker process asks of the engine that it holds."""

from abc import ABC, abstractmethod
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from jiuzhang_cli.engine.device import Device
from jiuzhang_cli.engine.scheduler import Event
from jiuzhang_cli.errors import Note
from jiuzhang_cli.inspection.benchmarks.results import Figures
from jiuzhang_cli.inspection.benchmarks.workload import BATCH_SIZE, BATCH_STEPS, Workload, milliseconds
from jiuzhang_cli.inspection.tracing.recorder import cost_of


class Work(NamedTuple):
    flops: float
    bytes: float


class WorkCounter:
    """An observer that adds up a run's costs by stage."""

    def __init__(self) -> None:
        self.flops = Counter[str]()
        self.bytes = Counter[str]()

    def __call__(self, event: Event) -> None:
        cost = cost_of(event)
        self.flops[event.stage.name] += cost.flops
        self.bytes[event.stage.name] += cost.bytes

    def of(self, stage: str, parts: int = 1) -> Work:
        """Return the work of one of the stage's equal `parts`, such as a token or a denoising step."""
        return Work(self.flops[stage] / parts, self.bytes[stage] / parts)


class Contender:
    """One engine that a benchmark measures.

    Making one gets it ready. Our main contender then also has a settled `workload`, `conditions` and `work`.
    """

    counts_memory = True

    def __init__(self, workload: Workload, note: Note) -> None:
        self.workload = workload
        self.note = note
        self.device = Device()  # whose memory is reported
        self.conditions: dict[str, Any] = {}  # for the report, beside the workload's own
        self.work: dict[str, Work] = {}  # by figure

    def measure(self) -> Figures:
        """Do one run, and return its samples."""
        return {}

    def warm_up(self) -> None:
        """Do one run that does not count. Quality is not a time, so it needs none."""
        if self.workload.kind != "quality":
            self.measure()

    def whole_command(self) -> None:
        """Do what a user's script would do in place of our whole command. Only some entries have one."""
        raise NotImplementedError

    def memory_figures(self) -> Figures:
        return {"peak memory": [self.device.peak_bytes() / 1e6]} if self.counts_memory else {}


class TextContender(Contender, ABC):
    """A text engine under test. Every one is timed by this class's procedure."""

    @abstractmethod
    def cached_tokens(self) -> int: ...

    @abstractmethod
    def rewind(self, length: int) -> None:
        """Cut the cache to this many tokens."""

    @abstractmethod
    def feed(self, ids: list[int]) -> None:
        """Run the model on more tokens, and return once their logits are ready."""

    def return_to_context(self) -> None:
        """Leave just the workload's context in the cache."""
        context = self.workload.context
        if self.workload.can_rewind and self.cached_tokens():
            self.rewind(context)
            return
        self.rewind(0)
        if context:
            self.fill_context()

    def fill_context(self) -> None:
        """Put the workload's context into an empty cache."""
        self.feed(self.workload.token_ids(self.workload.context))

    def measure(self) -> Figures:
        workload = self.workload
        figures = {}
        if not workload.context:
            self.rewind(0)
            prompt = workload.token_ids(workload.prefill_tokens)
            figures["prefill"] = [milliseconds(self.feed, prompt) / len(prompt)]
        self.return_to_context()
        figures["decode"] = [milliseconds(self.feed, [token]) for token in workload.token_ids(workload.decode_tokens)]
        return figures


class BatchContender(Contender, ABC):
    """Sequences that decode together. Their time is given for each token of each sequence."""

    counts_memory = False

    @abstractmethod
    def empty(self) -> None: ...

    @abstractmethod
    def advance(self, tokens: list[int], position: int) -> np.ndarray:
        """Feed one more token to each sequence, and return a row of logits for each."""

    def measure(self) -> Figures:
        self.empty()
        steps = min(BATCH_STEPS, self.workload.decode_tokens)
        return {"decode": [milliseconds(self._step, position) / BATCH_SIZE for position in range(steps)]}

    def warm_up(self) -> None:
        self._step(0)

    def _step(self, position: int) -> None:
        self.advance(self.workload.token_ids(position + BATCH_SIZE)[position:], position).argmax(1)
