"""A text model or an encoder in GGUF files, presented as if it were the folder that it was made from."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from jiuzhang_cli.checkpoints.formats.nvfp4 import SCALE_SUFFIXES, with_matrix_scales
from jiuzhang_cli.checkpoints.formats.stored import StoredTensor, TensorFile, Tensors
from jiuzhang_cli.checkpoints.formats.tensor_files import open_tensors
from jiuzhang_cli.checkpoints.gguf import configs
from jiuzhang_cli.checkpoints.gguf.conversion import LAYER_NUMBER, Conversion, Tower, keys_under
from jiuzhang_cli.checkpoints.gguf.file_names import by_tag, is_tower_file, pieces_of
from jiuzhang_cli.checkpoints.gguf.reading import Entry, Header, read_gguf, read_header
from jiuzhang_cli.checkpoints.gguf.vocabulary import Vocabulary
from jiuzhang_cli.checkpoints.sources.hub import HubSource
from jiuzhang_cli.checkpoints.sources.identity import sha256_of
from jiuzhang_cli.checkpoints.sources.source import MODULES, Source
from jiuzhang_cli.checkpoints.tokenizers.tokenizer import Tokenizer
from jiuzhang_cli.engine.buffers import Buffer
from jiuzhang_cli.engine.plan import Spec
from jiuzhang_cli.errors import ModelError
from jiuzhang_cli.models.config import WIDEST_HEAD, Config

CONFIG_FILES = ("config.json", "generation_config.json", "tokenizer_config.json")
POOLING_FILE = f"{configs.POOLING_FOLDER}/config.json"


class GgufSource(Source):
    """A model in GGUF files. `holder` is the folder or repository that has them, and `file` is any one of them.

    Headers are read where they lie, so a model on the hub is checked and sized before it is downloaded.
    """

    def __init__(self, name: str, holder: Source, file: str) -> None:
        super().__init__(name, holder.folder)
        self.holder = holder
        self.file = file

    def hold_model(self) -> None:
        """Open each file that the model may need. One that cannot be read is reported by whatever needs it."""
        for file in self._local_weights():
            with suppress(ModelError):
                self.holder.held(file)

    def check_unchanged(self) -> None:
        """Check the pieces. A tower in the same folder may be another model's, and is checked once it is used."""
        self.holder.check_held(self._pieces)

    def named_weight_files(self) -> list[str]:
        return self._pieces

    def find(self, file: str) -> Path | None:
        """Find a file. What would be a small file of its own is found in the first piece."""
        if self._is_weights(file):
            return self.holder.find(file)
        if not self.has(file):
            return None
        first = self._pieces[0]
        return self.holder.find(first) if self.holder.holds(first) else Path(first)

    def has(self, file: str) -> bool:
        if file == "tokenizer.json":
            return self._vocabulary.exists
        if file in (MODULES, POOLING_FILE):
            return configs.pooling_of(self._metadata) is not None
        return file in CONFIG_FILES or self._is_weights(file)

    def holds(self, file: str) -> bool:
        return self.holder.holds(file) if self._is_weights(file) else self.has(file)

    def fetch(self, files: Sequence[str]) -> None:
        self.holder.fetch(files)

    def distrust_cache(self) -> None:
        self.holder.distrust_cache()

    def lacks(self, file: str) -> ModelError:
        if file == "tokenizer.json":
            return ModelError(f"{self.name} holds no vocabulary. Give the prompt as `ids`.")
        return super().lacks(file)

    def config(self, file: str, optional: bool = False) -> Config:
        makers: dict[str, Callable[[], Mapping[str, Any]]] = {
            "config.json": lambda: self._config.values,
            "generation_config.json": lambda: configs.generation_config(self._metadata, self._vocabulary.ending_ids()),
            "tokenizer_config.json": lambda: configs.tokenizer_config(self._metadata),
            POOLING_FILE: lambda: {"pooling_mode": configs.pooling_of(self._metadata)},
            "preprocessor_config.json": lambda: self._tower.preprocessor_config().values,
        }
        return Config(makers[file](), self.name) if file in makers else super().config(file, optional)

    def configs(self, file: str) -> list[Config]:
        return (
            [Config(module, self.name) for module in configs.MODULE_LIST] if file == MODULES else super().configs(file)
        )

    @property
    def conversion(self) -> Conversion:
        return configs.conversion_of(self._metadata)

    def embedded_tokenizer(self) -> Tokenizer:
        return self._vocabulary.tokenizer()

    def vision_tower(self) -> tuple[Config, str]:
        return self._tower.config(), self._tower_file

    def open(self, file: str) -> TensorFile:
        if file not in self._pieces:
            stored = open_tensors(self.holder.held(file), read_gguf)
            return stored._replace(tensors=self._tower.original_tensors(stored.tensors))
        stored = self._open_piece(file)
        return stored._replace(tensors=self._as_original(self._with_own_scales(stored.tensors)))

    def stated_specs(self) -> Mapping[str, Spec]:
        return self._stated_specs

    def identity(self, weight_files: Iterable[str]) -> str:
        if isinstance(self.holder, HubSource):
            return f"{self.holder.repository}@{self.holder.pinned_commit}/{self._pieces[0]}"
        digests = [sha256_of(self.holder.held(file).chunks()) for file in [*self._pieces, *self.tower_files()]]
        return sha256_of([repr(digests).encode()])

    def loaded_bytes(self, weight_files: Iterable[str]) -> Iterator[tuple[str, Iterable[bytes]]]:
        for file in self._local_weights():
            yield file, self.holder.held(file).chunks()

    def tower_files(self) -> list[str]:
        """List the file of the model's vision tower, if it has one that `image` could use."""
        if not self.conversion.tower:  # any towers in its folder are other models'
            return []
        if self._tower_headers:  # a hub that cannot be reached raises here, and is not taken to have none
            with suppress(ModelError):
                return [self._tower_file]
        return []

    def files(self, weight_files: Iterable[str]) -> list[Path]:
        return [self.holder.need(file) for file in self._local_weights()]

    def _local_weights(self) -> list[str]:
        return list(filter(self.holder.holds, [*self._pieces, *self._local_towers()]))

    @cached_property
    def _pieces(self) -> list[str]:
        return pieces_of(self.file)

    def _is_weights(self, file: str) -> bool:
        return file in self._pieces or (is_tower_file(file) and file == self._tower_file)

    def _local_towers(self) -> list[str]:
        return sorted(filter(is_tower_file, self.holder.local_files()))

    @cached_property
    def _tower_headers(self) -> dict[str, Header]:
        """Read the headers of the files that may hold its tower. The hub is asked only if none is cached."""
        holder = self.holder
        files = self._local_towers()
        if not files and isinstance(holder, HubSource):
            files = [file for file in holder.listed_files() if is_tower_file(file)]
        return {file: read_header(partial(holder.read, file), holder.size(file), file) for file in files}

    @cached_property
    def _tower_file(self) -> str:
        return _chosen_tower(self._tower_headers, self._metadata, self._config.size("hidden_size"))

    @cached_property
    def _tower(self) -> Tower:
        metadata = Config(self._tower_headers[self._tower_file].metadata, self._tower_file)
        tower = self.conversion.tower
        assert tower, "or no file would have been chosen"
        return tower(metadata)

    @cached_property
    def _headers(self) -> dict[str, Header]:
        headers = {}
        for number, file in enumerate(self._pieces):
            origin = self.name if len(self._pieces) == 1 else f"{self.holder.name}/{file}"
            headers[file] = read_header(partial(self.holder.read, file), self.holder.size(file), origin)
            split = keys_under(Config(headers[file].metadata, origin), "split")
            count = split.get("count", int, 1) or 1  # merging the pieces leaves a count of 0
            if (split.get("no", int, 0), count) != (number, len(self._pieces)):
                raise split.fault(
                    f"this is piece {split.get('no', int, 0) + 1} of {count}, which its name does not say. "
                    "The names of pieces end as in -00001-of-00003.gguf, and that of a whole file does not"
                )
        return headers

    @cached_property
    def _metadata(self) -> Config:
        return Config(self._headers[self._pieces[0]].metadata, self.name)

    @cached_property
    def _entries(self) -> dict[str, Entry]:
        return {name: entry for header in self._headers.values() for name, entry in header.entries.items()}

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self._metadata)

    @cached_property
    def _config(self) -> Config:
        return Config(configs.model_config(self._metadata, self._entries, self._rope_lists()), self.name)

    @cached_property
    def _stated_specs(self) -> dict[str, Spec]:
        unread = {name: StoredTensor(entry.spec, partial(Buffer, entry.spec)) for name, entry in self._entries.items()}
        return {name: tensor.spec for name, tensor in self._as_original(unread).items()}

    def _rope_lists(self) -> dict[str, list[float]]:
        lists = {}
        for file, header in self._headers.items():
            for name in header.entries.keys() & configs.ROPE_TENSORS:
                entry = header.entries[name]
                if entry.spec.dtype != "float32" or entry.spec.level > WIDEST_HEAD:
                    raise self._metadata.fault(f"{name} should hold an F32 for each pair of a head")
                stored = self.holder.read(file, entry.start, entry.spec.nbytes)
                lists[configs.ROPE_TENSORS[name]] = np.frombuffer(stored, "<f4", len(stored) // 4).tolist()
        return lists

    def _open_piece(self, file: str) -> TensorFile:
        return open_tensors(self.holder.held(file), partial(read_gguf, header=self._headers[file]))

    def _with_own_scales(self, piece: Tensors) -> Tensors:
        """Give a piece the scales of its own NVFP4 matrices and no others, as a split may fall between the two."""
        tensors = dict(piece)
        opened = cache(self._open_piece)
        for file, header in self._headers.items():
            for name in filter(lambda name: name.endswith(SCALE_SUFFIXES), header.entries):
                matrix = name.rpartition(".")[0] + ".weight"
                if matrix not in self._entries or self._entries[matrix].spec.format != "NVFP4":
                    continue
                if matrix not in piece:
                    tensors.pop(name, None)
                elif name not in piece:
                    tensors[name] = opened(file).tensors[name]
        return tensors

    def _as_original(self, stored: Tensors) -> Tensors:
        conversion = self.conversion
        tensors: Tensors = {}
        known = {name for name in stored if LAYER_NUMBER.sub("{}", name) in conversion.names}
        for name, tensor in with_matrix_scales(stored, known).items():
            if name not in configs.ROPE_TENSORS:
                tensors |= conversion.original_tensors(name, tensor, self._config)
        return tensors


class TaggedGgufSource(GgufSource):
    """The model in a repository whose file's name has a tag, such as Q4_K_M."""

    def __init__(self, name: str, hub: HubSource, tag: str) -> None:
        super().__init__(name, hub, "")
        self.hub = hub
        self.tag = tag.upper()

    @cached_property
    def _pieces(self) -> list[str]:
        cached = by_tag(self.hub.local_files()).get(self.tag, [])
        if len(cached) == 1:
            return pieces_of(cached[0])
        offered = by_tag(self.hub.listed_files())
        found = offered.get(self.tag, [])
        repository = self.hub.repository
        if len(found) > 1:
            raise ModelError(f"{repository} has several {self.tag} files. Name one, as in {repository}/{found[0]}.")
        if not found:
            others = f"It has {', '.join(offered)}." if offered else self.hub.gguf_choices()
            newer = " That is at the cached commit: `jz pull --force` looks at the latest." if self.hub.commit else ""
            raise ModelError(f"{repository} has no GGUF file with {self.tag} in its name. {others}{newer}")
        return pieces_of(found[0])


def _chosen_tower(headers: Mapping[str, Header], model: Config, model_width: int) -> str:
    """Choose the file that has the tower of the `model` that has this metadata.

    Several may hold the same tower in different types. Then the smallest that is not quantised is taken.
    """
    tower = configs.conversion_of(model).tower
    fitting = {
        file: header
        for file, header in headers.items()
        if tower
        and header.metadata.get("clip.projector_type") == tower.projector
        and header.metadata.get("clip.vision.projection_dim") == model_width
    }
    if not fitting:
        raise ModelError(
            f"{model.origin} has no vision tower, which `image` needs. "
            "Put the model's own mmproj file beside it, with mmproj in its name."
        )
    names = {file: str(header.metadata.get("general.name")) for file, header in fitting.items()}
    files = [file for file in fitting if names[file] == model.values.get("general.name")] or list(fitting)
    if len({names[file] for file in files}) > 1:
        raise model.fault(f"its tower could be any of {', '.join(sorted(files))}. Leave only its own beside it")

    def is_quantised(file: str) -> bool:
        return any(entry.spec.is_packed for entry in fitting[file].entries.values())

    return min(files, key=lambda file: (is_quantised(file), fitting[file].file_bytes, file))
