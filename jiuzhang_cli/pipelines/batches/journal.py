"""A batch's results and the settings beside them, which a kill at any moment leaves fit to resume."""

import fcntl
import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.pipelines.files import LineStream, is_stream, write_whole

FORMAT = 1


class Journal:
    """`settings` are what the results depend on. A `seed` of None takes the stored one, or else `fresh_seed`."""

    def __init__(self, path: Path, settings: dict[str, Any], fresh_seed: int, resume: bool, stack: ExitStack) -> None:
        self.path, self.beside = path, path.with_name(f"{path.name}.settings.json")
        self.done, self.failures = bytearray(settings["rows"]), 0
        self.seed = fresh_seed if settings["seed"] is None else settings["seed"]
        if is_stream(path) and resume:
            raise UsageError(f"--resume needs the results in a file, and {path} is not one.")
        self.stream = stack.enter_context(LineStream(path, "a"))
        if is_stream(path):
            return
        try:
            fcntl.flock(self.stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise UsageError(f"Another batch is writing {path}. Wait for it, or name another -o.") from error
        if resume and self.beside.exists():
            self._compare(settings)
            self._recover()
        elif path.stat().st_size and resume:
            raise UsageError(f"{path} cannot be resumed without its settings, {self.beside}. Name another -o.")
        elif path.stat().st_size:
            raise UsageError(f"{path} already holds results. Finish them with --resume, or name another -o.")
        else:
            stored = {"format": FORMAT} | settings | {"seed": self.seed}
            write_whole(self.beside, json.dumps(stored, indent=1).encode() + b"\n", alone=True)

    def _compare(self, settings: dict[str, Any]) -> None:
        try:
            stored = json.loads(self.beside.read_bytes())
            if stored["format"] != FORMAT:
                raise UsageError(
                    f"{self.beside} is in format {stored['format']}, and this jz reads {FORMAT}. Upgrade jz."
                )
            self.seed, before = int(stored["seed"]), {"--seed": stored["seed"], **stored["options"]}
            parts = {"command": "the command", "input": "the input", "model": "the model"}
            changed = [words for key, words in parts.items() if stored[key] != settings[key]]
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise UsageError(f"{self.beside} is damaged, so the batch cannot be resumed. Name another -o.") from error
        now = {"--seed": self.seed if settings["seed"] is None else settings["seed"], **settings["options"]}
        if changed := changed + sorted(name for name in before | now if before.get(name) != now.get(name)):
            other = "name another -o" if self.path.stat().st_size else "start again without --resume"
            raise UsageError(f"Cannot resume {self.path}: {', '.join(changed)} changed. Undo that, or {other}.")

    def _recover(self) -> None:
        """A line without its end was cut by the kill. It goes, and its row runs again."""
        whole = 0
        with self.path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n"):
                    break
                whole += len(line)
                if line.strip():
                    self._count(line, number)
        self.stream.truncate(whole)

    def _count(self, line: bytes, number: int) -> None:
        try:
            result = json.loads(line)
            if result["index"] < 0 or self.done[result["index"]]:
                raise IndexError
        except (ValueError, LookupError, TypeError) as error:
            raise UsageError(
                f"Line {number} of {self.path} is damaged or repeats a row. Delete it, and resume."
            ) from error
        self.done[result["index"]] = 1
        self.failures += "error" in result
