"""Writing a trace log: a header, then one line for each step.

The last step's line also has `end`, with the count of steps and the run's results. That shows the log to be whole,
and leaves every line after the header a step.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from jiuzhang_cli.files import LineStream
from jiuzhang_cli.inspection.tracing.log_format import FORMAT

if TYPE_CHECKING:
    from PIL.Image import Image


class LogWriter:
    """It holds each record back until the next one comes, as only then is it known not to be the last."""

    def __init__(self, path: Path, model: str, conditions: dict[str, Any]) -> None:
        self.stream = LineStream(path)
        self.steps = 0
        self.held: dict[str, Any] | None = None
        header = {"format": FORMAT, "model": model, "conditions": conditions, "marks_end": True}
        self.stream.write_line(json.dumps(header))

    def __call__(self, record: dict[str, Any], event: object) -> None:
        self._write_held()
        self.held = record
        self.steps += 1

    def mark_end(self, results: Sequence[Any]) -> None:
        """`results` are the token ids or the pictures. A dry run has none."""
        assert self.held
        self.held = self.held | {"end": {"steps": self.steps, **_described(results)}}
        self._write_held()

    def close(self) -> None:
        """A run that failed leaves all the steps that it took, and no `end`."""
        with self.stream:
            self._write_held()

    def _write_held(self) -> None:
        record = self.held
        self.held = None
        if record:
            self.stream.write_line(msgspec.json.format(msgspec.json.encode(record), indent=0).decode())


def _described(results: Sequence[Any]) -> dict[str, Any]:
    if not results:
        return {}
    if isinstance(results[0], int):
        return {"token_ids": list(results)}
    return {"pictures": [_described_picture(picture) for picture in results]}


def _described_picture(picture: "Image") -> dict[str, Any]:
    """The digest shows that two pictures are equal. Where they are not, the statistics show by how much."""
    from hashlib import sha256

    import numpy as np

    from jiuzhang_cli.inspection.tracing.statistics import statistics

    pixels = np.array(picture)
    return {
        "shape": pixels.shape,
        "sha256": sha256(pixels.tobytes()).hexdigest(),
        "stats": statistics(pixels),
    }
