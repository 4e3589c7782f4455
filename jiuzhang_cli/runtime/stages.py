"""What the text and picture loops both do around a stage: time it, and refuse what is not finite."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

from jiuzhang_cli.engine.device import Device
from jiuzhang_cli.errors import RunError


def not_finite(stage: str) -> RunError:
    return RunError(
        f"The {stage} stage produced NaN or infinity. Damaged weights, a 16-bit `dtype` or too large an `edit` can do "
        "that. Run the same command under `jz trace --stats` to find the first such step."
    )


class Timings(dict[str, float]):
    """Seconds by stage, each up to the moment when the device has finished it."""

    def __init__(self, device: Device) -> None:
        self.device = device

    @contextmanager
    def of(self, stage: str) -> Iterator[None]:
        start = perf_counter()
        yield
        self.device.synchronize()
        self[stage] = self.get(stage, 0.0) + perf_counter() - start
