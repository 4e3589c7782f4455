"""A whole Stable Diffusion model in one file, presented as if it were a diffusers folder."""

import shlex
from collections.abc import Iterable
from pathlib import Path

from jiuzhang_cli.checkpoints.formats.stored import TensorFile
from jiuzhang_cli.checkpoints.sources.identity import sha256_of
from jiuzhang_cli.checkpoints.sources.locate import locate
from jiuzhang_cli.checkpoints.sources.single_file import SingleFile
from jiuzhang_cli.checkpoints.sources.source import Alias, Source, Unreachable
from jiuzhang_cli.errors import Note
from jiuzhang_cli.families.stable_diffusion.inferred_configs import InferredConfigs
from jiuzhang_cli.families.stable_diffusion.original_layout import split_parts
from jiuzhang_cli.models.config import Config

VOCABULARY_FILES = ("tokenizer/vocab.json", "tokenizer/merges.txt")


def _of_first_tokenizer(file: str) -> str:
    """Name the first tokenizer's copy of a file, since SDXL's two have the same vocabulary."""
    return file.replace("tokenizer_2/", "tokenizer/")


def open_file(name: str, stored: TensorFile, configs: str | None, note: Note) -> Source:
    companion = locate(configs or Alias("sd15"), None, None, note)
    return WholeModelFile(name, stored, companion, borrows_configs=configs is not None)


class WholeModelFile(SingleFile):
    """The file holds only weights. `companion`, a model in the diffusers layout, supplies CLIP's vocabulary.

    With `borrows_configs` it supplies every config and tokenizer file too. Otherwise those are inferred.
    """

    def __init__(self, name: str, stored: TensorFile, companion: Source, borrows_configs: bool) -> None:
        super().__init__(name, stored, companion, stored.file.location.parent)
        self.borrows_configs = borrows_configs
        self.stored = stored
        self.parts = split_parts(self.stored.tensors, name)
        self.inferred = InferredConfigs(self.stored, self.parts, name).by_file

    def find(self, file: str) -> Path | None:
        if self.borrows_configs and file != "model_index.json":
            return self.companion.find(file)
        if _of_first_tokenizer(file) in VOCABULARY_FILES:
            return self._vocabulary_file(_of_first_tokenizer(file))
        return self.path if file in self.inferred else None

    def content(self, file: str) -> bytes:
        if self.borrows_configs:
            return self.companion.content(file)
        self.need(file)
        return self.companion.content(_of_first_tokenizer(file))

    def check_unchanged(self) -> None:
        self.stored.file.check_unchanged()

    def config(self, file: str, optional: bool = False) -> Config:
        if self.borrows_configs:
            return self.companion.config(file, optional)
        if file in self.inferred:
            return Config(self.inferred[file](), self.name)
        return super().config(file, optional)

    def identity(self, weight_files: Iterable[str]) -> str:
        borrowed = self.companion.identity(()) if self.borrows_configs else ""
        return sha256_of(self.stored.file.chunks()) + borrowed

    def files(self, weight_files: Iterable[str]) -> list[Path]:
        return [self.path, *self.companion.files(())]

    def embedded_part(self, stem: str) -> TensorFile:
        folder = stem.partition("/")[0]
        return self.stored._replace(tensors=getattr(self.parts, folder, {}))

    def _vocabulary_file(self, file: str) -> Path:
        try:
            return self.companion.need(file)
        except Unreachable as error:
            raise Unreachable(
                f"{self.name} needs CLIP's vocabulary, which is not cached and cannot be downloaded now. "
                f"Run `jz pull {shlex.quote(self.name)}` when online, or pass `config` with a diffusers-layout folder."
            ) from error
