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

# Ponds are measured together, about a decoding step's worth at a time.
MOST_WAITING_STEPS = 400
MOST_WAITING_BYTES = 1 << 20


class LogWriter:
    """Writes a log as the run goes. It always holds the latest record back, as that may be the last.

    Records with statistics wait to be measured together, so a process that is killed outright loses those.
    """

    def __init__(self, path: Path, model: str, conditions: dict[str, Any]) -> None:
        self.stream = LineStream(path)
        self.steps = 0
        self._waiting: list[Record] = []
        self._unmeasured: dict[tuple[int, ...], list[tuple[Record, np.ndarray]]] = defaultdict(list)  # by shape
        self._unmeasured_bytes = 0
        header = {"format": FORMAT, "model": model, "conditions": conditions, "marks_end": True}
        self.stream.write_line(json.dumps(header))

    def add(self, record: Record, values: np.ndarray | None = None) -> None:
        """Log a step, with the statistics of the values that it wrote, if those are given."""
        record = record.copy()
        can_wait = False
        if values is not None:
            self._unmeasured_bytes += values.nbytes
            can_wait = self._unmeasured_bytes < MOST_WAITING_BYTES and len(self._waiting) < MOST_WAITING_STEPS
            self._unmeasured[values.shape].append((record, values.copy() if can_wait else values))
        self._waiting.append(record)
        self.steps += 1
        if not can_wait:
            self._write_waiting(held_back=1)

    def mark_end(self, results: Sequence[Any]) -> None:
        """End the log with the run's token ids or pictures. A dry run has none."""
        self._waiting[-1]["end"] = {"steps": self.steps, **_described(results)}
        self._write_waiting()

    def close(self) -> None:
        """Write what is left, so that a failed run leaves all the steps that it took, and no `end`."""
        with self.stream:
            self._write_waiting()

    def _write_waiting(self, held_back: int = 0) -> None:
        self._measure()
        # Nothing waits during the writes. If they are interrupted, `close` then adds no step after those that are lost.
        records, self._waiting = self._waiting, []
        count = len(records) - held_back
        for record in records[:count]:
            self.stream.write_line(msgspec.json.format(msgspec.json.encode(record), indent=0).decode())
        self._waiting = records[count:]

    def _measure(self) -> None:
        """Put their statistics into the waiting records."""
        for same_shape in self._unmeasured.values():
            arrays = [values for _, values in same_shape]
            measured = statistics_of_each(np.array(arrays) if len(arrays) > 1 else arrays[0][None])
            for (record, values), stats in zip(same_shape, measured, strict=True):
                record.update(with_statistics(record, values, stats))
        self._unmeasured.clear()
        self._unmeasured_bytes = 0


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
