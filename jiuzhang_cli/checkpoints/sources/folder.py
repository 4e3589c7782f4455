"""Files on this machine, taken as they are when a model is loaded.

Most of a model's files are first needed long after that. By then the program may have changed its folder, a link may
have moved, or other files may have been renamed in. None of that may give one checkpoint's config another's weights.
"""

import os
from contextlib import suppress
from pathlib import Path
from posixpath import dirname, join

from jiuzhang_cli.checkpoints.changes import WatchedFile, reading
from jiuzhang_cli.checkpoints.sources.identity import FOLDERS, TOOL_TEMPLATE
from jiuzhang_cli.checkpoints.sources.source import Source
from jiuzhang_cli.checkpoints.weight_files import STEMS, weight_files
from jiuzhang_cli.errors import ModelError
from jiuzhang_cli.files import is_file


class Folder(Source):
    """A folder that is resolved once. A file that appears in it later is not seen."""

    def __init__(self, name: str, folder: Path, variant: str | None = None, checkpoint: Path | None = None) -> None:
        super().__init__(name, folder.resolve(), variant, checkpoint)
        self._as_typed = folder
        self._listings: dict[str, set[str]] = {}
        self._contents: dict[str, bytes] = {}

    def hold_model(self) -> None:
        """Read the model's small files now, and open its weight files.

        A file that is damaged or missing is reported by whatever needs it, since a run may need only some.
        """
        for file in self.small_files():
            with suppress(ModelError):
                self.content(file)
        for stem in STEMS:
            with suppress(ModelError):
                for file in weight_files(self, stem):
                    self.held(file)

    def find(self, file: str) -> Path | None:
        is_known = file in self._held or file in self._listed(dirname(file))
        return self.folder / file if is_known else None

    def content(self, file: str) -> bytes:
        if file not in self._contents:
            self._contents[file] = super().content(file)
        return self._contents[file]

    def hold_named(self, file: str) -> WatchedFile:
        """Open a file by the user's spelling, which some file systems take in either case."""
        self._held[file] = WatchedFile(self._as_typed / file, self.folder / file)
        return self._held[file]

    def local_files(self) -> list[str]:
        files: list[str] = []
        for folder in FOLDERS:
            part = folder.removeprefix(".")
            with suppress(ModelError):
                files += self._listed(part)
                files += self._listed(join(part, dirname(TOOL_TEMPLATE)))
        return files

    def _watched(self, file: str) -> WatchedFile:
        return WatchedFile(self._as_typed / file, self.need(file))

    def _listed(self, folder: str) -> set[str]:
        if folder not in self._listings:
            names = []
            with reading(join(self.name, folder)), suppress(FileNotFoundError, NotADirectoryError):
                names = [entry.name for entry in os.scandir(self.folder / folder) if _is_file(entry)]
            self._listings[folder] = {join(folder, name) for name in names}
        return self._listings[folder]


def _is_file(entry: os.DirEntry[str]) -> bool:
    """Ask the system only about a link, since a model's file may lie among very many others."""
    return is_file(Path(entry)) if entry.is_symlink() else entry.is_file()
