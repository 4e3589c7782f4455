"""Finding the model that a user named."""

import re
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from jiuzhang_cli.checkpoints.comfy.layouts import LAYOUTS
from jiuzhang_cli.checkpoints.gguf.file_names import is_tower_file
from jiuzhang_cli.checkpoints.sources.source import ALIASES, Source, typed_path
from jiuzhang_cli.errors import ModelError, Note, UsageError

if TYPE_CHECKING:
    from jiuzhang_cli.checkpoints.formats.tensor_files import Reader
    from jiuzhang_cli.checkpoints.gguf.source import GgufSource

# A repository, and perhaps the tag of one of its GGUF files, or the path of any one file.
HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?::(?P<tag>[\w.-]+)|(?P<file>(?:/\w[^/\\]*)+))?", re.ASCII)
# A transformer's GGUF file has no vocabulary, so its tensors' names come within this many bytes.
NAMES_END = 1 << 17
# Naming one of these on this machine names its folder.
MAIN_CONFIGS = ("config.json", "model_index.json")
# A folder with any of these is a model of its own, whatever GGUF files lie in it.
MODEL_FILES = ("tokenizer.json", "model_index.json", "*.safetensors", "*.bin")


def locate(model: str, revision: str | None, variant: str | None, note: Note, configs: str | None = None) -> Source:
    """Try `model` as an alias, then as a path, then on the hub. A single file may borrow the model `configs`."""
    path = _local_path(model)
    if path is None:
        return _on_hub(model, revision, variant, note, configs)
    if revision:
        raise UsageError(f"`revision` applies to hub models, and {model} is on this machine.")
    if path.name in MAIN_CONFIGS and path.is_file():
        model = str(Path(model).parent)
        path = path.parent
    if path.is_dir():
        _refuse_configs(model, configs)
        _refuse_folder_of_gguf(model, path)
        return Source(model, path, variant)
    _refuse_json(model)
    _refuse_variant(model, variant)
    if _is_gguf(path):
        from jiuzhang_cli.checkpoints.gguf.source import GgufSource

        folder = Source(str(Path(model).parent), path.parent)
        return _from_gguf(GgufSource(model, folder, path.name), note, configs)
    in_its_folder = Source(str(Path(model).parent), path.parent, checkpoint=path)
    if configs is None and _has_model_config(in_its_folder):
        return in_its_folder
    return _single_file(model, path, note, configs)


def _local_path(model: str) -> Path | None:
    aliased = ALIASES.get(model)
    return aliased if isinstance(aliased, Path) else typed_path(model)


def _has_model_config(folder: Source) -> bool:
    """A picture model's file may lie beside a config.json of some other kind, such as the web UI's settings."""
    return folder.has("config.json") and "model_type" in folder.config("config.json")


def _is_gguf(path: Path) -> bool:
    """Some programs keep GGUF files under names with no extension."""
    with suppress(OSError):  # opening it as a model will say why
        if path.suffix.lower() != ".gguf" and path.is_file():
            with path.open("rb") as file:
                return file.read(4) == b"GGUF"
    return path.suffix.lower() == ".gguf"


def _on_hub(model: str, revision: str | None, variant: str | None, note: Note, configs: str | None) -> Source:
    from jiuzhang_cli.checkpoints.sources.hub import HubSource

    name = HUB_NAME.fullmatch(str(ALIASES.get(model, model)))
    # A missing file in a folder that is here is a slip, and the hub need not hear of it.
    if name is None or ((name["file"] or model.lower().endswith(".gguf")) and Path(model).parent.is_dir()):
        raise ModelError(
            f"There is no model {model!r}. Give a path, a hub id (owner/name) or one of: {', '.join(ALIASES)}."
        )
    file = name["file"] and name["file"].removeprefix("/")
    if file or name["tag"]:
        _refuse_json(model)
        _refuse_variant(model, variant)
    hub = HubSource(model, name["repository"], revision, variant, note, file)
    if file and not file.lower().endswith(".gguf"):
        if configs is None and "/" not in file and _has_model_config(hub):
            return hub
        hub.fetch([file])
        return _single_file(model, hub.need(file), note, configs)
    if not (file or name["tag"]):
        _refuse_configs(model, configs)
        return hub

    from jiuzhang_cli.checkpoints.gguf.source import GgufSource, TaggedGgufSource

    gguf = GgufSource(model, hub, file) if file else TaggedGgufSource(model, hub, name["tag"])
    return _from_gguf(gguf, note, configs)


def _from_gguf(gguf: "GgufSource", note: Note, configs: str | None) -> Source:
    """A picture model's file may name no architecture, so it is known by its tensors."""
    file = gguf.named_weight_files()[0]
    start = gguf.holder.read(file, 0, min(NAMES_END, gguf.holder.size(file)))
    if not any(layout.marker.encode() in start for layout in LAYOUTS):
        _refuse_configs(gguf.name, configs)
        return gguf

    from jiuzhang_cli.checkpoints.formats.gguf_file import read_gguf

    gguf.holder.fetch([file])
    return _single_file(gguf.name, gguf.holder.need(file), note, configs, read_gguf)


def _single_file(model: str, path: Path, note: Note, configs: str | None, read: "Reader | None" = None) -> Source:
    """Either a whole Stable Diffusion model, or a transformer by itself."""
    from jiuzhang_cli.checkpoints.comfy.source import TransformerFile, layout_of, published_model
    from jiuzhang_cli.checkpoints.formats.tensor_files import PICKLE_SUFFIXES, open_tensors
    from jiuzhang_cli.checkpoints.sources.single_file import SingleFile

    stored = None if path.suffix.lower() in PICKLE_SUFFIXES else open_tensors(path, read)  # a pickle is slow to open
    layout = stored and layout_of(stored.tensors)
    if not (stored and layout):
        companion = locate(configs or "sd15", None, None, note)
        return SingleFile(model, path, companion, borrows_configs=configs is not None)
    if configs is None:
        configs = published_model(model, stored.tensors, layout)
        note(
            f"Using the configs and default steps of {configs}. For a base or Turbo file, name its model with `config`."
        )
    return TransformerFile(model, stored, layout, locate(configs, None, None, note))


def _refuse_folder_of_gguf(model: str, folder: Path) -> None:
    if any(file for pattern in MODEL_FILES for file in folder.glob(pattern)):
        return
    if files := sorted(file.name for file in folder.glob("*.gguf") if not is_tower_file(file.name)):
        raise ModelError(f"{model} holds GGUF files. Name one, as in {Path(model, files[0])}.")


def _refuse_json(model: str) -> None:
    """It would be called a damaged weight file, or with random weights be passed over for the config.json beside it."""
    if model.lower().endswith(".json"):
        raise ModelError(f"{model} holds no weights. Name a model's folder or repository, whose config.json is read.")


def _refuse_configs(model: str, configs: str | None) -> None:
    if configs is not None:
        raise UsageError(f"`config` goes with a single-file picture model, and {model} is not one.")


def _refuse_variant(model: str, variant: str | None) -> None:
    if variant:
        raise UsageError(f"`variant` chooses among a model's files, and {model} is one file.")
