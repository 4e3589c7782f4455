"""What every kind of source offers, and the names by which a user asks for one."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from io import BytesIO, TextIOWrapper
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jiuzhang_cli.checkpoints.changes import WatchedFile, reading
from jiuzhang_cli.checkpoints.sources.identity import always_counted, can_change_results, sha256_of, sometimes_counted
from jiuzhang_cli.engine.plan import Spec
from jiuzhang_cli.errors import ModelError, Note, UsageError, ignore_note
from jiuzhang_cli.families.registry import ENCODERS, PUBLISHED, TEXT_ARCHITECTURES
from jiuzhang_cli.files import expanded
from jiuzhang_cli.models.config import Config, stored_dtype

if TYPE_CHECKING:
    from jiuzhang_cli.checkpoints.formats.stored import TensorFile
    from jiuzhang_cli.checkpoints.tokenizers.tokenizer import Tokenizer

# The list of an embedding model's steps, as sentence-transformers saves it.
MODULES = "modules.json"
# Each stands for a hub id or a bundled folder.
ALIASES = {alias: model.source for alias, model in PUBLISHED.items()}
# The alias of the small model that guesses ahead for each of these.
DRAFTS = {alias: model.draft for alias, model in PUBLISHED.items() if model.draft}


class Alias(str):
    """A name that `jz` chose, and no user typed. It means the alias even where a folder has the same name."""


def typed_path(model: str) -> Path | None:
    """Find the file or folder that a model's name stands for. Return None for an alias, or if there is none."""
    if not model or model in ALIASES:
        return None
    path = expanded(model)
    with reading(model):
        return path if path.exists() else None


def public_name(model: str) -> str:
    """Return the name that others may be told. Of a local path, that is only the last part.

    A link keeps its own name, since one into the hub's cache leads to a file that is named by its hash.
    """
    is_surely_path = model.startswith(("/", ".", "~"))  # even if the model has been moved since it was loaded
    path = expanded(model) if is_surely_path else typed_path(model)
    return Path(os.path.normpath(path.absolute())).name if path else model


class Unreachable(ModelError):
    """A file is not on this machine, and cannot be downloaded just now."""


class Source:
    """A model's files, each known by its path within the model, such as `unet/config.json`.

    `name` is what the user called the model. `checkpoint` is set if they named one weight file in the folder.
    A weight file is opened once, so it stays what it first was.
    """

    def __init__(self, name: str, folder: Path, variant: str | None = None, checkpoint: Path | None = None) -> None:
        self.name = name
        self.folder = folder
        self.variant = variant
        self.checkpoint = checkpoint
        self.note: Note = ignore_note  # tells the user of a download, its own or that of a network that goes with it
        self._held: dict[str, WatchedFile] = {}

    def find(self, file: str) -> Path | None:
        """Return a small file's path, after downloading it if need be, or None if the model has no such file."""
        path = self.folder / file
        with reading(f"{self.name}/{file}"):
            return path if path.is_file() else None

    def has(self, file: str) -> bool:
        """Say whether the model has the file, without downloading it."""
        return self.find(file) is not None

    def holds(self, file: str) -> bool:
        """Say whether the file is on this machine already."""
        return self.has(file)

    def refuse_if_unsure_of(self, file: str) -> None:
        """Raise ModelError if there is no telling whether the model has the file. A folder always tells."""

    def fetch(self, files: Sequence[str]) -> None:
        """Bring large files to this machine. A folder's are here already."""

    def distrust_cache(self) -> None:
        """Download every file anew."""
        raise UsageError(f"`force` cannot take effect: {self.name} is not on the hub.")

    def need(self, file: str) -> Path:
        """Find a small file that the model must have."""
        path = self.find(file)
        if path is None:
            raise self.lacks(file)
        return path

    def lacks(self, file: str) -> ModelError:
        """Make the error for a missing file."""
        if file in ("config.json", "model_index.json") and self.has("adapter_config.json"):
            return self.is_adapter()
        doubt = "it has that `variant`" if f".{self.variant}." in file else "the model is complete"
        return ModelError(f"{self.name} has no {file}. Check that {doubt}.")

    def is_adapter(self) -> ModelError:
        """Make the error for a PEFT adapter that is given as the model."""
        base = self.config("adapter_config.json").values.get("base_model_name_or_path")
        named = f", {base!r}," if isinstance(base, str) and 0 < len(base) <= 200 else ""
        return ModelError(
            f"{self.name} is a PEFT adapter. Give its base model{named} as `model`, and the adapter's folder as `lora`."
        )

    def content(self, file: str) -> bytes:
        """Give the whole of a small file."""
        with reading(f"{self.name}/{file}"):
            return self.need(file).read_bytes()

    def held(self, file: str) -> WatchedFile:
        """Give a weight file, which stays open for as long as this source lives."""
        if file not in self._held:
            self._held[file] = self._watched(file)
        return self._held[file]

    def _watched(self, file: str) -> WatchedFile:
        return WatchedFile(self.need(file))

    def check_unchanged(self) -> None:
        """Raise ModelError if a weight file that is held has been written to."""
        self.check_held(list(self._held))

    def check_held(self, files: Iterable[str]) -> None:
        for file in files:
            if file in self._held:
                self._held[file].check_unchanged()

    def size(self, file: str) -> int:
        """Give a weight file's size in bytes, without downloading it."""
        return self.held(file).size

    def read(self, file: str, start: int, count: int) -> bytes:
        """Give some of a weight file's bytes, without downloading the rest."""
        return self.held(file).read(start, count)

    def open(self, file: str) -> "TensorFile":
        """Give a weight file's tensors, which are not yet read."""
        from jiuzhang_cli.checkpoints.formats.tensor_files import open_tensors

        return open_tensors(self.held(file))

    def text(self, file: str) -> str:
        """Give a small file as text, with each kind of line end read as a newline."""
        try:
            return TextIOWrapper(BytesIO(self.content(file)), "utf-8-sig").read()
        except UnicodeError as error:
            raise ModelError(f"Cannot read {self.name}/{file}: {error}.") from error

    def config(self, file: str, optional: bool = False) -> Config:
        """Read a JSON file. An `optional` one that is absent reads as empty."""
        origin = f"{self.name}/{file}"
        if optional and not self.find(file):
            return Config({}, origin)
        values = self._json(file)
        if not isinstance(values, dict):
            raise ModelError(f"{origin} should hold a JSON object.")
        return Config(values, origin)

    def configs(self, file: str) -> list[Config]:
        """Read a JSON file that lists objects."""
        origin = f"{self.name}/{file}"
        values = self._json(file)
        if not isinstance(values, list) or not all(isinstance(value, dict) for value in values):
            raise ModelError(f"{origin} should hold a list of JSON objects.")
        return [Config(value, origin) for value in values]

    def _json(self, file: str) -> Any:
        try:
            return json.loads(self.text(file))
        except (ValueError, RecursionError) as error:
            raise ModelError(f"{self.name}/{file} is not valid JSON ({error}). Fetch it again.") from error

    def is_encoder(self) -> bool:
        """Say whether this is an embedding model or a ranker. The hub is not asked about what may be a text model.

        A text model may list modules too, as some rerankers do. It stays a text model unless we can embed with it.
        """
        if not self.is_text_model():
            return False
        kind = self.config("config.json").get("model_type", str, "")
        if kind not in TEXT_ARCHITECTURES:
            return kind in ENCODERS or self.has(MODULES)
        return kind in ENCODERS and self.holds(MODULES) and self._lists_a_pooling()

    def _lists_a_pooling(self) -> bool:
        return any(module.get("type", str, "").endswith(".Pooling") for module in self.configs(MODULES))

    def is_text_model(self) -> bool:
        return not self.find("model_index.json") and self.find("config.json") is not None

    def local_files(self) -> list[str]:
        """List the files on this machine that may be part of the model."""
        return []

    def small_files(self) -> list[str]:
        """List the model's configs and tokenizer files on this machine, but not others beside them, such as results."""
        files = self.local_files()
        return [*always_counted(files), *sometimes_counted(files)]

    def identity(self, weight_files: Iterable[str]) -> str:
        """Give a string that changes whenever the model does, and not when its folder is moved or renamed."""
        digests = [(file, sha256_of(chunks)) for file, chunks in self.loaded_bytes(weight_files)]
        return sha256_of([repr(digests).encode()])

    def loaded_bytes(self, weight_files: Iterable[str]) -> Iterator[tuple[str, Iterable[bytes]]]:
        """Give the name and the bytes of each file that results depend on, as it was loaded."""
        files = self.local_files()
        for file in always_counted(files):
            yield file, [self.content(file)]
        for file in filter(self.holds, dict.fromkeys(weight_files)):
            yield file, self.held(file).chunks()
        for file in sometimes_counted(files):
            if can_change_results(file, files, self.content):
                yield file, [self.content(file)]

    def files(self, weight_files: Iterable[str]) -> list[Path]:
        """List the files on this machine that the model consists of."""
        return [self.need(file) for file in [*self.small_files(), *filter(self.holds, weight_files)]]

    def named_weight_files(self) -> list[str]:
        """List the weight files that the user chose, if any. Otherwise they are found by their usual names."""
        return [self.checkpoint.name] if self.checkpoint else []

    def stated_specs(self) -> Mapping[str, Spec]:
        """Return each weight's spec by its name in the plan, if this source knows those without its weight files."""
        return {}

    def vision_tower(self) -> tuple[Config, str]:
        """Return the config of a text model's vision tower, and the stem of the part that holds its weights."""
        config = self.config("config.json")
        decoders_type = stored_dtype(config.part("text_config"))  # some configs state no other
        return config.over(dtype=decoders_type).part("vision_config"), "model"

    def embedded_tokenizer(self) -> "Tokenizer | None":
        """Return the tokenizer, if this source does not keep it in files of its own."""
        return None

    def embedded_part(self, stem: str) -> "TensorFile | None":
        """Return a part's tensors, if this source does not keep the part in files of its own."""
        return None
