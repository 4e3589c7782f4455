"""Writing results: files that are whole or absent and never replace an input, and streams of whole lines."""

import io
import json
import os
import re
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from jiuzhang_cli.errors import ReaderGone, RunError, UsageError
from jiuzhang_cli.text_input import STDIN

PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def expanded(path: str) -> Path:
    """Replace a leading ~. One for an unknown user stays, where `Path.expanduser` would raise."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def is_file(path: Path) -> bool:
    """Tell whether this is a file. `Path.is_file` would raise for too long a name, or a folder that may not be read."""
    return os.path.isfile(path)  # noqa: PTH113


def is_stream(path: Path) -> bool:
    """Tell whether this is a stream, such as /dev/stdout or a named pipe, which is added to and never replaced."""
    is_descriptor = str(path.absolute()).startswith(("/dev/std", "/dev/fd/", "/proc/self/fd/"))
    try:
        mode = path.stat().st_mode
    except (OSError, ValueError):
        return False
    return not stat.S_ISDIR(mode) and (is_descriptor or not stat.S_ISREG(mode))


def numbered(output: Path, count: int | None) -> list[Path]:
    """List a run's outputs. With a count, out.png stands for out-0.png, out-1.png and so on."""
    return [output.with_stem(f"{output.stem}-{index}") for index in range(count)] if count else [output]


def check_writable(path: Path) -> None:
    try:
        if path.is_dir():
            raise UsageError(f"{path} is a folder. Name a file.")
        if path.exists() and not os.access(path, os.W_OK):
            raise UsageError(f"Cannot write {path}: it is read-only.")
        if not is_stream(path):
            trial = _scratch_beside(path.resolve())
            trial.touch(exist_ok=False)
            trial.unlink()
    except FileNotFoundError as error:
        raise UsageError(
            f"Cannot write {path}: no file can be made in {path.parent}. Does that folder exist?"
        ) from error
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from error


def check_outputs(
    outputs: Iterable[Path | None], inputs: Iterable[Path | None] = (), optional: Path | None = None
) -> None:
    """Refuse an output that cannot be written, or that is the same file as an input or another output.

    Links and other spellings of a path count as the same file. Among the inputs, `-` is whatever stdin was opened on.
    The `optional` output need not be writable.
    """
    written: dict[object, Path] = {}
    for path in filter(None, outputs):
        if path is not optional:
            check_writable(path)
        if is_stream(path):
            continue
        if _identity(path) in written:
            raise UsageError(f"Two outputs have the same file name, {path}. Give each its own.")
        written[_identity(path)] = path
    if not written:
        return
    for path in filter(None, inputs):
        if output := written.get(_stdin_identity() if path == STDIN else _identity(path)):
            raise UsageError(f"{output} is also an input, which writing it would replace. Name another file.")


def _stdin_identity() -> object:
    if sys.stdin is None or sys.stdin.closed:
        return None
    status = os.fstat(sys.stdin.fileno())
    return status.st_dev, status.st_ino


def _identity(path: Path) -> object:
    """Give a value that is equal for two names of one file, whether or not it exists yet."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


@contextmanager
def whole_file(path: Path, alone: bool = False) -> Iterator[BinaryIO]:
    """Open a scratch file that takes the path's place only if the block ends well.

    A writer that is `alone` with the path always uses one scratch name, so that a retry clears what a kill left.
    """
    try:
        if is_stream(path):
            with path.open("ab") as file:
                yield file
            return
        target = path.resolve()
        scratch = target.with_name(f".{target.name}.part") if alone else _scratch_beside(target)
        try:
            scratch.unlink(missing_ok=True)
            with scratch.open("xb") as file:
                if target.exists():
                    scratch.chmod(target.stat().st_mode)
                yield file
                file.flush()
                os.fsync(file.fileno())
            scratch.replace(target)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise _failed(path, error) from error


def write_whole(path: Path, content: bytes, alone: bool = False) -> None:
    """Write a file that is whole or absent. `alone` says that no other process writes to this path."""
    with whole_file(path, alone) as file:
        file.write(content)


class LineStream(io.FileIO):
    """A file that is written with one system call a line, so that a killed run leaves whole lines."""

    def __init__(self, path: Path, mode: str = "w") -> None:
        self.path = path
        try:
            super().__init__(path, "a" if is_stream(path) else mode)
        except OSError as error:
            raise _failed(path, error) from error

    def write_line(self, line: str) -> None:
        data = f"{line}\n".encode(errors="backslashreplace")
        written = 0
        try:
            while written < len(data):
                written += self.write(data[written:])
        except OSError as error:
            with suppress(OSError):  # take back the part of the line that was written
                self.truncate(self.seek(-written, os.SEEK_END))
            raise _failed(self.path, error) from error


def _scratch_beside(target: Path) -> Path:
    return target.with_name(f".jz-{os.urandom(6).hex()}.part")


def _failed(path: Path, error: OSError) -> Exception:
    if isinstance(error, BrokenPipeError):
        return ReaderGone(path)
    return RunError(f"Cannot write {path}: {error.strerror}.")


# What a terminal obeys, what some readers take for a line's end, and the bytes of a file name that is not UTF-8.
UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def json_line(result: dict[str, Any]) -> str:
    """Write a result as one line of JSON, without its end, that any reader or terminal can take safely."""
    return UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", json.dumps(result, ensure_ascii=False))
