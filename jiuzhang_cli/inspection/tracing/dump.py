"""The values of chosen ponds, gathered as a run goes and saved as one safetensors file."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from jiuzhang_cli.engine.scheduler import Event
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.files import write_whole
from jiuzhang_cli.inspection.tracing.log_format import Record
from jiuzhang_cli.inspection.tracing.pond_values import filled_tensor
from jiuzhang_cli.units import format_bytes

if TYPE_CHECKING:
    from torch import Tensor

MOST_DUMP_BYTES = 2 << 30


class Dump:
    def __init__(self, is_wanted: Callable[[str], bool], path: Path) -> None:
        self.is_wanted = is_wanted
        self.path = path
        self.tensors: dict[str, Tensor] = {}
        self.nbytes = 0

    def __call__(self, record: Record, event: Event) -> None:
        pond = event.step.write
        if not self.is_wanted(pond):
            return
        values = filled_tensor(event, pond)
        self.nbytes += values.nbytes
        if self.nbytes > MOST_DUMP_BYTES:
            raise UsageError(f"`dump` matches more than {format_bytes(MOST_DUMP_BYTES)}. Narrow it.")
        key = f"{record['stage']}/{record['iteration']}/{pond}"
        self.tensors[key] = values.to("cpu", copy=True).contiguous()

    def save(self) -> None:
        """Write the file, unless no pond has matched."""
        if self.tensors:
            from safetensors.torch import save

            write_whole(self.path, save(self.tensors))
