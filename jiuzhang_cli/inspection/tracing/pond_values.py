"""The values that are in use in a pond, as the plan had them before any rows were shared."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from jiuzhang_cli.engine.buffers import Buffer
from jiuzhang_cli.engine.plan import Spec
from jiuzhang_cli.engine.scheduler import Event

if TYPE_CHECKING:
    from torch import Tensor


def filled_tensor(event: Event, name: str) -> "Tensor":
    """Give the values in use as a tensor, in the pond's own type and on its device."""
    import torch

    tensor: Tensor = _filled(event, name, Buffer.torch, torch.cat)
    return tensor


def filled_array(event: Event, name: str) -> np.ndarray:
    """Give the values in use as an array. Torch is needed only for a GPU's ponds, which are cut before the copy."""
    if not event.stage.stream.weight_cache.device.is_host:
        return Buffer.of(filled_tensor(event, name)).numpy()
    pond = event.stage.plan.pond[name]
    if pond.role == "cache" and pond.dtype == "bfloat16":  # cut first, so that only the part in use is converted
        bits = _filled(event, name, _as_bits, np.concatenate)
        return Buffer.of(bits).view(Spec(bits.shape, pond.dtype)).numpy()
    array: np.ndarray = _filled(event, name, Buffer.numpy, np.concatenate)
    return array


def _as_bits(buffer: Buffer) -> np.ndarray:
    """View 16-bit values as integers, since NumPy has no bfloat16."""
    return buffer.view(Spec(buffer.shape, "int16")).numpy()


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
