"""A run in Chrome's trace format, with a track for each stage."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from jiuzhang_cli.engine.scheduler import Event
from jiuzhang_cli.files import whole_file
from jiuzhang_cli.inspection.tracing.log_format import Record

MICROSECONDS = 1e6  # in a second
# Chrome's names for two kinds of entry.
METADATA = "M"
SPAN = "X"
PROCESS = {"ph": METADATA, "name": "process_name", "pid": 1, "args": {"name": "jz"}}


class Timeline:
    def __init__(self, file: BinaryIO, start: float) -> None:
        self.file = file
        self.start = start
        self.tracks: dict[str, int] = {}  # by stage

    def __call__(self, record: Record, event: Event) -> None:
        costs = {key: record[key] for key in ("iteration", "flops", "bytes")}
        span = {
            "ph": SPAN,
            "name": record["machine"],
            "tid": self._track(record["stage"]),
            "ts": MICROSECONDS * (event.started - self.start),
            "dur": MICROSECONDS * record["seconds"],
            "args": costs | record["writes"][0],
        }
        self._add(span)

    def _track(self, stage: str) -> int:
        if stage not in self.tracks:
            self.tracks[stage] = len(self.tracks) + 1
            self._add({"ph": METADATA, "name": "thread_name", "tid": self.tracks[stage], "args": {"name": stage}})
        return self.tracks[stage]

    def _add(self, entry: dict[str, Any]) -> None:
        self.file.write(b",\n" + json.dumps(entry | {"pid": PROCESS["pid"]}).encode())


@contextmanager
def open_timeline(path: Path, start: float) -> Iterator[Timeline]:
    """Open a timeline whose times count from `start`. The file appears only if the block ends well."""
    with whole_file(path) as file:
        file.write(b'{"traceEvents": [\n' + json.dumps(PROCESS).encode())
        yield Timeline(file, start)
        file.write(b"\n]}\n")
