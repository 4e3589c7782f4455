"""The values that are in use in a pond, as the plan had them before any rows were shared."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from jiuzhang_cli.engine.buffers import Buffer
from jiuzhang_cli.engine.scheduler import Event

if TYPE_CHECKING:
    from torch import Tensor


def filled_tensor(event: Event, name: str) -> "Tensor":
    """Give the values in use as a tensor, in the pond's own type and on its device."""
    import torch

    tensor: Tensor = _filled(event, name, Buffer.torch, torch.cat)
    return tensor


def filled_array(event: Event, name: str) -> np.ndarray:
    """Give the values in use as an array.

    A GPU's pond or a bfloat16 cache must be copied, so Torch cuts it first. Only a run on Torch has either.
    """
    pond = event.stage.plan.pond[name]
    if not event.stage.stream.weight_cache.device.is_host or (pond.role, pond.dtype) == ("cache", "bfloat16"):
        return Buffer.of(filled_tensor(event, name)).numpy()
    array: np.ndarray = _filled(event, name, Buffer.numpy, np.concatenate)
    return array


def _filled(event: Event, name: str, values_of: Callable[[Buffer], Any], join: Callable[[list[Any], int], Any]) -> Any:
    stage = event.stage
    pond = stage.plan.pond[name]
    if name in stage.stream.ponds:
        return values_of(stage.stream.fetch(pond))
    if pond.role == "cache":
        _, buffer, pages = stage.caches.states[name]
        return join(pages.filled(values_of(buffer)), pages.joining_axis)
    values = values_of(event.buffers[name])
    return join([values] * pond.copies, 0) if pond.copies > 1 else values
