"""Writing a trace log: a header, then one line for each step.

The last step's line also has `end`, with the count of steps and the run's results. That shows the log to be whole,
and leaves every line after the header a step.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from jiuzhang_cli.files import LineStream
from jiuzhang_cli.inspection.tracing.log_format import FORMAT, Record
from jiuzhang_cli.inspection.tracing.statistics import statistics, statistics_of_each, with_statistics

if TYPE_CHECKING:
    from PIL.Image import Image

# Ponds of one shape are measured together, as many as the processor's cache holds. Their lines wait for that.
MEASURED_BYTES = 1 << 19
MOST_WAITING_STEPS = 2000
MOST_WAITING_BYTES = 8 << 20


class LogWriter:
    """Writes a log as the run goes. It always holds the latest record back, as that may be the last.

    Records with statistics wait to be measured together, so a process that is killed outright loses those.
    """

    def __init__(self, path: Path, model: str, conditions: dict[str, Any]) -> None:
        self.stream = LineStream(path)
        self.steps = 0
        self._waiting: list[Record] = []
        self._unmeasured: dict[tuple[int, ...], list[tuple[Record, np.ndarray]]] = defaultdict(list)  # by shape
        self._waiting_bytes = 0  # of the ponds whose lines wait
        header = {"format": FORMAT, "model": model, "conditions": conditions, "marks_end": True}
        self.stream.write_line(json.dumps(header))

    def add(self, record: Record, values: np.ndarray | None = None) -> None:
        """Log a step, with the statistics of the values that it wrote, if those are given."""
        record = record.copy()
        is_enough_to_measure = values is not None and self._set_aside(record, values)
        self._waiting.append(record)
        self.steps += 1
        if values is None or self._waiting_bytes >= MOST_WAITING_BYTES or len(self._waiting) >= MOST_WAITING_STEPS:
            self._write_waiting(held_back=1)
        elif is_enough_to_measure:
            self._measure(values.shape)

    def mark_end(self, results: Sequence[Any]) -> None:
        """End the log with the run's token ids or pictures. A dry run has none."""
        self._waiting[-1]["end"] = {"steps": self.steps, **_described(results)}
        self._write_waiting()

    def close(self) -> None:
        """Write what is left, so that a failed run leaves all the steps that it took, and no `end`."""
        with self.stream:
            self._write_waiting()

    def _write_waiting(self, held_back: int = 0) -> None:
        for shape in list(self._unmeasured):
            self._measure(shape)
        self._waiting_bytes = 0
        # Nothing waits during the writes. If they are interrupted, `close` then adds no step after those that are lost.
        records, self._waiting = self._waiting, []
        count = len(records) - held_back
        for record in records[:count]:
            self.stream.write_line(msgspec.json.format(msgspec.json.encode(record), indent=0).decode())
        self._waiting = records[count:]

    def _set_aside(self, record: Record, values: np.ndarray) -> bool:
        """Put values with others of their shape. Say whether those must be measured now, which spares these a copy."""
        same_shape = self._unmeasured[values.shape]
        is_enough = (len(same_shape) + 1) * values.nbytes >= MEASURED_BYTES
        same_shape.append((record, values if is_enough else values.copy()))
        self._waiting_bytes += values.nbytes
        return is_enough

    def _measure(self, shape: tuple[int, ...]) -> None:
        """Put their statistics into the records whose values have this shape."""
        same_shape = self._unmeasured[shape]
        arrays = [values for _, values in same_shape]
        measured = statistics_of_each(np.array(arrays) if len(arrays) > 1 else arrays[0][None])
        for (record, values), stats in zip(same_shape, measured, strict=True):
            record.update(with_statistics(record, values, stats))
        del self._unmeasured[shape]


def _described(results: Sequence[Any]) -> dict[str, Any]:
    if not results:
        return {}
    if isinstance(results[0], int):
        return {"token_ids": list(results)}
    return {"pictures": [_described_picture(picture) for picture in results]}


def _described_picture(picture: "Image") -> dict[str, Any]:
    """Give a digest, which shows that two pictures are equal, and statistics, which show how far apart they are."""
    from hashlib import sha256

    pixels = np.array(picture)
    return {
        "shape": pixels.shape,
        "sha256": sha256(pixels.tobytes()).hexdigest(),
        "stats": statistics(pixels),
    }
