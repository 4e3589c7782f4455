"""A transformer in a single file, presented as if it lay in a diffusers folder."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from jiuzhang_cli.checkpoints.changes import WatchedFile
from jiuzhang_cli.checkpoints.comfy.layouts import LAYOUTS, PREFIX, QWEN_IMAGE, TransformerLayout
from jiuzhang_cli.checkpoints.comfy.transformer_tensors import transformer_tensors
from jiuzhang_cli.checkpoints.formats.stored import TensorFile, Tensors
from jiuzhang_cli.checkpoints.sources.identity import sha256_of
from jiuzhang_cli.checkpoints.sources.source import Source, Unreachable
from jiuzhang_cli.checkpoints.weight_files import TRANSFORMER
from jiuzhang_cli.errors import ModelError
from jiuzhang_cli.models.config import Config

KLEIN_BY_WIDTH = {3072: "klein", 4096: "black-forest-labs/FLUX.2-klein-9B"}


def layout_of(tensors: Tensors) -> TransformerLayout | None:
    """None if they are not those of a known transformer."""
    return next((layout for layout in LAYOUTS if {layout.marker, PREFIX + layout.marker} & tensors.keys()), None)


def published_model(name: str, tensors: Tensors, layout: TransformerLayout) -> str:
    """The one whose configs a file takes, unless the user names another."""
    if layout is QWEN_IMAGE:
        return "qwen-image"
    modulation = tensors.get(layout.marker) or tensors[PREFIX + layout.marker]
    for width, model in KLEIN_BY_WIDTH.items():
        if modulation.spec.shape[:1] == (3 * width,):
            return model
    raise ModelError(f"{name} is a FLUX.2 model, but not klein 4B or 9B. If it is a klein, give its `config`.")


class TransformerFile(Source):
    """`companion`, a model in the diffusers layout, supplies all else: configs, tokenizer, text encoder and VAE."""

    def __init__(self, name: str, stored: TensorFile, layout: TransformerLayout, companion: Source) -> None:
        super().__init__(name, companion.folder)
        self.path = stored.file.location
        self.companion = companion
        self._transformer = stored._replace(tensors=transformer_tensors(stored, layout))
        try:
            pipeline = companion.config("model_index.json").get("_class_name", str)
        except Unreachable as error:
            raise Unreachable(
                f"{name} needs the configs and tokenizer of {companion.name}, which are not cached and cannot be "
                "downloaded now. Run it once when online, or pass `config` with a diffusers-layout folder."
            ) from error
        if pipeline != layout.pipeline:
            raise ModelError(f"{name} needs a {layout.pipeline} as its `config`, and {companion.name} is not one.")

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
