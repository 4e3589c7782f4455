"""Output files that are whole or absent."""

import os
import secrets
import shutil
from pathlib import Path

from jiuzhang_cli.errors import RunError, UsageError


def _is_stream(path: Path) -> bool:
    """Such as /dev/null or a named pipe, which must be written to and never replaced."""
    return path.exists() and not path.is_file() and not path.is_dir()


def _scratch_beside(target: Path) -> Path:
    return target.with_name(f".jz-{secrets.token_hex(6)}.part")


def check_writable(path: Path) -> None:
    try:
        if path.is_dir():
            raise UsageError(f"{path} is a folder. Give -o a file name.")
        if path.exists() and not os.access(path, os.W_OK):
            raise UsageError(f"Cannot write {path}: it is read-only.")
        if not _is_stream(path):
            trial = _scratch_beside(path.resolve())
            trial.touch(exist_ok=False)
            trial.unlink()
    except FileNotFoundError as error:
        raise UsageError(
            f"Cannot write {path}: no file can be made in {path.parent}. Does that folder exist?"
        ) from error
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from error


def write_whole(path: Path, content: bytes) -> None:
    try:
        if _is_stream(path):
            path.write_bytes(content)
            return
        target = path.resolve()
        scratch = _scratch_beside(target)
        try:
            with scratch.open("xb") as file:
                if target.exists():
                    shutil.copymode(target, scratch)
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            scratch.replace(target)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error.strerror}.") from error
