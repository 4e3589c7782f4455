"""Noticing that a weight file was overwritten while it is in use.

Weights are memory-mapped, so writing to their file changes a running model. Replacing the file by a rename does not:
the mapping keeps the old one.
"""

import ctypes
import errno
import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from jiuzhang_cli.errors import ModelError, RunError

CHUNK_BYTES = 1 << 18

_watched: "weakref.WeakSet[WatchedFile]" = weakref.WeakSet()
# The C library holds only a handler's address, so the handler itself is kept alive here.
_handlers: list[object] = []


@contextmanager
def reading(name: str | Path) -> Iterator[None]:
    """Turn a failure to read one of a model's files into a ModelError, unless memory is at fault."""
    try:
        yield
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise RunError(f"There is no memory to map {name} into. Raise any limit on it (ulimit -v).") from error
        raise ModelError(f"Cannot read {name}: {error.strerror or error}.") from error


class WatchedFile:
    """An open file that can tell whether it has been written to since.

    `path` is for messages. It may lead elsewhere by now, so every read goes through the descriptor.
    """

    def __init__(self, path: Path, location: Path | None = None) -> None:
        """Open the file at `location`, or else at `path`."""
        self.path = path
        self.location = (location or path).absolute()
        with reading(path):
            self.descriptor = os.open(self.location, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self._status = os.fstat(self.descriptor)
        self._is_overwritten = False
        self.size = self._status.st_size
        _watched.add(self)

    def read(self, start: int, count: int) -> bytes:
        with reading(self.path):
            content = os.pread(self.descriptor, count, start)
        self.check_unchanged()
        return content

    def chunks(self) -> Iterator[bytes]:
        for start in range(0, self.size, CHUNK_BYTES):
            yield self.read(start, CHUNK_BYTES)

    def descriptor_path(self) -> str:
        """Give a path to this very file, for a library that takes only paths."""
        os.lseek(self.descriptor, 0, os.SEEK_SET)  # on macOS, whoever opens that path shares this position
        return f"/dev/fd/{self.descriptor}"

    def check_unchanged(self) -> None:
        """Raise ModelError from the first time that a write is seen."""
        try:
            status = os.fstat(self.descriptor)
        except OSError as error:  # a network file system does not keep a replaced file for those who have it open
            raise ModelError(f"{self.path} was lost while its weights were in use: {error.strerror}.") from error
        if self._is_overwritten or self._was_written(self._status, status):
            self._is_overwritten = True
            raise ModelError(
                f"{self.path} was overwritten while its weights were in use. "
                "Run again. To swap weights safely, write the new file under another name and rename it."
            )
        self._status = status

    def _was_written(self, before: os.stat_result, now: os.stat_result) -> bool:
        if (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
            return True
        if now.st_ctime_ns == before.st_ctime_ns:
            return False
        # A writer can put the modification time back, as `cp -p` may, but not the change time.
        # That also moves with a file's links, permissions and name, which are harmless.
        return _attributes(now) == _attributes(before) and self._is_in_place(now)

    def _is_in_place(self, status: os.stat_result) -> bool:
        try:
            return os.path.samestat(status, self.location.stat())
        except OSError:
            return False


def _attributes(status: os.stat_result) -> tuple[int, ...]:
    return status.st_nlink, status.st_mode, status.st_uid, status.st_gid


def on_truncated_weights(exit_with: Callable[[ModelError], NoReturn]) -> None:
    """Have `exit_with` end the process, by `os._exit`, when a read finds that a weight file has been cut short.

    `cp new old` empties `old` before it fills it, and reading a mapped page past a file's end raises SIGBUS. Python's
    own signal handlers run only after the interrupted read has finished, which this one never does. So the handler is a
    C callback, run by the thread that faulted. It needs the interpreter's lock, which Torch and the kernels release
    while their threads work. A SIGBUS with any other cause still kills the process.
    """
    first_to_fault = threading.Lock()
    set_handler = ctypes.CDLL(None).signal
    set_handler.argtypes = (ctypes.c_int, ctypes.c_void_p)

    def handle(number: int) -> None:
        with first_to_fault:
            try:
                for file in list(_watched):
                    file.check_unchanged()
            except ModelError as error:
                exit_with(error)
            finally:
                set_handler(number, int(signal.SIG_DFL))
                signal.raise_signal(number)

    handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(handle)
    _handlers.append(handler)
    set_handler(signal.SIGBUS, handler)
