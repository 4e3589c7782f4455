"""Writing a trace log from any PyTorch module, by hooks."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from jiuzhang_cli.engine.buffers import tensor_values
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.files import check_outputs
from jiuzhang_cli.inspection.divergence.layouts import Spans, described, layouts
from jiuzhang_cli.inspection.divergence.replays import Logs, values_file
from jiuzhang_cli.inspection.tracing.log_format import INPUT_SUFFIX, ROOT_OUTPUT
from jiuzhang_cli.inspection.tracing.log_reading import read_log
from jiuzhang_cli.inspection.tracing.log_writing import LogWriter

LONE_STAGE = "module"
# These pass their input on, so recording them would only repeat it.
UNRECORDED = (nn.Dropout, nn.Identity)


@contextmanager
def record(module: Any, path: str | Path, like: str | Path | None = None) -> Iterator[None]:
    """Log what `module` and its submodules compute inside the block, for `jz trace diff`. No result changes.

    `module` is a `torch.nn.Module`, a dictionary of them by name, or a diffusers pipeline. `like` is a log of the same
    request from `jz trace --stats --log`, which shows where jz cuts a long sequence into parts.
    """
    roots = _roots(module)
    like_path = None if like is None else Path(like)
    check_outputs([Path(path)], [like_path])
    spans = Spans(read_log(like_path) if like_path else None)
    conditions = {"recording": True, "stats": True, "torch": torch.__version__}
    with ExitStack() as stack:
        log = stack.enter_context(closing(LogWriter(Path(path), type(module).__name__, conditions)))
        for stage, root in roots.items():
            StageRecorder(stage, log, spans).attach(root, stack)
        yield
        if not log.steps:
            raise UsageError(f"Nothing was recorded in {path}. Call the module inside the block, and not its forward.")
        log.mark_end([])


@contextmanager
def replaying(module: Any, logs: Logs) -> Iterator[None]:
    """Record the block for `--against`, or save the values that are wanted of a block that has been recorded."""
    with ExitStack() as stack:
        if logs.wanted:
            for stage, root in _roots(module).items():
                StageSaver(stage, logs).attach(root, stack)
        else:
            stack.enter_context(record(module, logs.theirs, like=logs.ours))
        yield


def _roots(module: Any) -> dict[str, nn.Module]:
    if isinstance(module, nn.Module):
        return {LONE_STAGE: module}
    parts = getattr(module, "components", module)
    named = parts.items() if isinstance(parts, Mapping) else ()
    roots = {str(name): part for name, part in named if isinstance(part, nn.Module)}
    if not roots:
        kind = type(module).__name__
        raise UsageError(f"record takes a torch.nn.Module, a dictionary of them or a pipeline, not this {kind}.")
    return roots


class StageHooks(ABC):
    """One root module's hooks. Each call into it from outside is an iteration."""

    def __init__(self, stage: str) -> None:
        self.stage = stage
        self.iteration = -1
        self.step = 0
        self.depth = 0

    def attach(self, root: nn.Module, stack: ExitStack) -> None:
        """Put hooks on every submodule, until `stack` is closed."""
        for name, module in root.named_modules():
            if not isinstance(module, UNRECORDED):
                stack.enter_context(module.register_forward_pre_hook(partial(self._before, name), with_kwargs=True))
                stack.enter_context(module.register_forward_hook(partial(self._after, name), always_call=True))

    def _before(self, name: str, module: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        """Record a layer's input.

        It shows what happened between modules, such as attention itself or a residual sum.
        """
        if not self.depth:
            self.iteration += 1
            self.step = 0
        self.depth += 1
        is_layer = hasattr(module, "weight") or next(module.children(), None) is None
        if is_layer:
            self._write(name + INPUT_SUFFIX, module, (arguments, keywords))

    def _after(self, name: str, module: nn.Module, arguments: tuple[Any, ...], output: Any) -> None:
        self.depth -= 1
        self._write(name or ROOT_OUTPUT, module, output)

    def _write(self, pond: str, module: nn.Module, value: Any) -> None:
        tensor = next(_activations(value), None)
        if tensor is not None:
            self.take(pond, module, tensor.detach())
            self.step += 1

    @abstractmethod
    def take(self, pond: str, module: nn.Module, tensor: Tensor) -> None: ...


class StageSaver(StageHooks):
    def __init__(self, stage: str, logs: Logs) -> None:
        super().__init__(stage)
        self.logs = logs

    def take(self, pond: str, module: nn.Module, tensor: Tensor) -> None:
        if (self.stage, pond) in self.logs.wanted:
            for layout, arranged in enumerate(layouts(tensor, module)):
                file = values_file(self.logs.theirs.parent, self.stage, self.iteration, self.step, layout)
                np.save(file, tensor_values(arranged))


class StageRecorder(StageHooks):
    def __init__(self, stage: str, log: LogWriter, spans: Spans) -> None:
        super().__init__(stage)
        self.log = log
        self.spans = spans

    def take(self, pond: str, module: nn.Module, tensor: Tensor) -> None:
        if not self.step:
            self.spans.start_pass()
        role = "output" if pond == ROOT_OUTPUT else "scratch"
        with torch.autocast("cpu", enabled=False):  # the statistics need float32
            written = {"pond": pond, "role": role, **described(tensor, module, self.spans)}
        place = {"stage": self.stage, "domain": self.stage, "iteration": self.iteration, "step": self.step}
        self.log.add(place | {"action": "compute", "machine": type(module).__name__, "reads": [], "writes": [written]})


def _activations(value: Any) -> Iterator[Tensor]:
    """Yield the tensors in a module's arguments or results, but for ids, masks and losses."""
    if isinstance(value, Tensor):
        if value.is_floating_point() and value.ndim and value.numel():
            yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _activations(item)
