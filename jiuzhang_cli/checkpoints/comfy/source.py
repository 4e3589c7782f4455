"""A transformer in a single file, presented as if it lay in a diffusers folder."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from jiuzhang_cli.checkpoints.changes import WatchedFile
from jiuzhang_cli.checkpoints.comfy.layouts import TransformerLayout, transformer_tensors
from jiuzhang_cli.checkpoints.formats.stored import TensorFile, Tensors
from jiuzhang_cli.checkpoints.sources.identity import sha256_of
from jiuzhang_cli.checkpoints.sources.locate import locate
from jiuzhang_cli.checkpoints.sources.single_file import Layout, SingleFile
from jiuzhang_cli.checkpoints.sources.source import Alias, Source, Unreachable
from jiuzhang_cli.checkpoints.weight_files import TRANSFORMER
from jiuzhang_cli.errors import ModelError, Note
from jiuzhang_cli.models.config import Config


class TransformerFiles(NamedTuple):
    """How the single files of one family are laid out: its transformer's, its text encoder's and its VAE's."""

    pipeline: str  # diffusers' class for the family
    published_model: Callable[[str, Tensors], str]  # from a file's name and tensors, the model whose configs it takes
    transformer: TransformerLayout
    text_encoder: Layout
    vae: Layout

    def open(self, name: str, stored: TensorFile, configs: str | None, note: Note) -> Source:
        """Open a transformer's file, beside the model `configs` or else the published one."""
        if configs is None:
            configs = Alias(self.published_model(name, stored.tensors))
            note(
                f"Using the configs and default steps of {configs}. "
                "For a base or Turbo file, name its model with `config`."
            )
        return TransformerFile(name, stored, self, locate(configs, None, None, note))


class TransformerFile(SingleFile):
    """A transformer alone. Its companion supplies all else: configs, tokenizer, text encoder and VAE."""

    def __init__(self, name: str, stored: TensorFile, files: TransformerFiles, companion: Source) -> None:
        super().__init__(name, stored, companion, companion.folder)
        self._transformer = stored._replace(tensors=transformer_tensors(stored, files.transformer))
        try:
            pipeline = companion.config("model_index.json").get("_class_name", str)
        except Unreachable as error:
            raise Unreachable(
                f"{name} needs the configs and tokenizer of {companion.name}, which are not cached and cannot be "
                "downloaded now. Run it once when online, or pass `config` with a diffusers-layout folder."
            ) from error
        if pipeline != files.pipeline:
            raise ModelError(f"{name} needs a {files.pipeline} as its `config`, and {companion.name} is not one.")

    def embedded_part(self, stem: str) -> TensorFile | None:
        return self._transformer if stem == TRANSFORMER else None

    def find(self, file: str) -> Path | None:
        return self.companion.find(file)

    def has(self, file: str) -> bool:
        return self.companion.has(file)

    def holds(self, file: str) -> bool:
        return self.companion.holds(file)

    def content(self, file: str) -> bytes:
        return self.companion.content(file)

    def held(self, file: str) -> WatchedFile:
        if not self.has(file):
            raise self.lacks(file)
        return self.companion.held(file)

    def check_unchanged(self) -> None:
        self._transformer.file.check_unchanged()  # a request may replace any other part

    def fetch(self, files: Sequence[str]) -> None:
        self.companion.fetch(files)

    def distrust_cache(self) -> None:
        self.companion.distrust_cache()

    def lacks(self, file: str) -> ModelError:
        error = self.companion.lacks(file)
        part = file.partition("/")[0]
        if part in ("text_encoder", "vae") and file.endswith(".safetensors"):
            return type(error)(f"{error} Or name a file with `{part}`.")
        return error

    def config(self, file: str, optional: bool = False) -> Config:
        return self.companion.config(file, optional)

    def identity(self, weight_files: Iterable[str]) -> str:
        return sha256_of(self._transformer.file.chunks()) + self.companion.identity(weight_files)

    def files(self, weight_files: Iterable[str]) -> list[Path]:
        return [self.path, *self.companion.files(weight_files)]
