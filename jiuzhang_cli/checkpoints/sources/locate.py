"""Finding the model that a user named."""

import re
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from jiuzhang_cli.checkpoints.changes import WatchedFile
from jiuzhang_cli.checkpoints.gguf.file_names import gguf_models
from jiuzhang_cli.checkpoints.sources.folder import Folder
from jiuzhang_cli.checkpoints.sources.source import ALIASES, Alias, Source, typed_path
from jiuzhang_cli.checkpoints.weight_files import DIFFUSERS_NAME, weight_files
from jiuzhang_cli.errors import ModelError, Note, UsageError
from jiuzhang_cli.families.registry import FAMILIES, FILE_KINDS, resolve

if TYPE_CHECKING:
    from jiuzhang_cli.checkpoints.gguf.source import GgufSource

# A repository, and perhaps the tag of one of its GGUF files, or the path of any one file.
HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?::(?P<tag>[\w.-]+)|(?P<file>(?:/\w[^/\\]*)+))?", re.ASCII)
# A transformer's GGUF file has no vocabulary, so its tensors' names come within this many bytes.
NAMES_END = 1 << 17
# Naming one of these on this machine names its folder.
MAIN_CONFIGS = ("config.json", "model_index.json")
# A folder with any of these is a model of its own, whatever GGUF files lie in it.
MODEL_FILES = ("tokenizer.json", "model_index.json", "*.safetensors", "*.bin")
SIGNS_OF_A_MODEL = (*MAIN_CONFIGS, *MODEL_FILES, "*.gguf", "*.ckpt", "*/*.safetensors")


def locate(model: str, revision: str | None, variant: str | None, note: Note, configs: str | None = None) -> Source:
    """Try `model` as an alias, then as a path, then on the hub. A single file may borrow the model `configs`."""
    source = _located(model, revision, variant, note, configs)
    source.note = note
    return source


def locate_network(name: str, variant: str | None, note: Note) -> Source:
    """Find one of diffusers' networks that is published by itself: a folder or a file, here or on the hub.

    It need not have the model's `variant`, and may have only 16-bit files.
    """
    from jiuzhang_cli.checkpoints.sources.hub import HubSource

    path = typed_path(name)
    if path and path.name == "config.json":
        path = path.parent
    _refuse_json(str(path or name))
    source: Source
    if path and path.is_dir():
        source = Folder(name, path)
    elif path:
        source = Folder(name, path.parent, checkpoint=path)
    else:
        parts = HUB_NAME.fullmatch(name)
        if parts is None or parts["tag"] or _is_missing_file(name):
            raise ModelError(f"There is no {name!r}. Give a folder, a file, a hub id (owner/name) or owner/name/FILE.")
        source = HubSource(name, parts["repository"], None, None, note, parts["file"] and parts["file"][1:])
    if not source.named_weight_files():
        source.variant = _variant_of(source, [variant, None, "fp16"])
    return source


def _variant_of(source: Source, choices: list[str | None]) -> str | None:
    """Return the first of these variants whose files the source has, and prefer one that needs no download."""
    for exists in (source.holds, source.has):
        for choice in choices:
            source.variant = choice
            if all(map(exists, weight_files(source, DIFFUSERS_NAME))):
                return choice
    return None


def _located(model: str, revision: str | None, variant: str | None, note: Note, configs: str | None) -> Source:
    _refuse_two_meanings(model)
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
        folder = Folder(model, path, variant)
        folder.hold_model()
        return folder
    _refuse_json(model)
    _refuse_variant(model, variant)
    if not path.is_file():
        raise ModelError(f"{model} is neither a file nor a folder.")
    folder = Folder(str(Path(model).parent), path.parent, checkpoint=path)
    file = folder.hold_named(path.name)
    if path.stem == "adapter_model" and not _is_gguf(file) and folder.has("adapter_config.json"):
        raise folder.is_adapter()
    if _is_gguf(file):
        from jiuzhang_cli.checkpoints.gguf.source import GgufSource

        gguf = GgufSource(model, folder, path.name)
        gguf.hold_model()
        return _from_gguf(gguf, note, configs)
    if configs is None and _has_model_config(folder):
        folder.hold_model()
        return folder
    return _single_file(model, file, note, configs)


def _refuse_two_meanings(model: str) -> None:
    """Refuse an alias that also names a model in the current folder. A folder of results is no second meaning."""
    if model not in ALIASES or isinstance(model, Alias):
        return
    here = Path(model)
    with suppress(OSError):
        holds_model = any(file for pattern in SIGNS_OF_A_MODEL for file in here.glob(pattern))
        if holds_model and here.resolve() != Path(ALIASES[model]).resolve():
            raise UsageError(
                f"{model} is both an alias and a model here. "
                f"Write ./{model} for the one here, or {ALIASES[model]} for the alias."
            )


def _local_path(model: str) -> Path | None:
    aliased = ALIASES.get(model)
    return aliased if isinstance(aliased, Path) else typed_path(model)


def _is_missing_file(name: str) -> bool:
    """Say whether a name is of a file in a folder that is here. That is a slip, and the hub need not hear of it."""
    is_file_name = name.count("/") > 1 or name.lower().endswith((".gguf", ".safetensors", ".pth"))
    return is_file_name and Path(name).parent.is_dir()


def _has_model_config(folder: Source) -> bool:
    """Say whether the folder's config.json is a model's, and not the web UI's settings or some other kind."""
    return folder.has("config.json") and "model_type" in folder.config("config.json")


def _is_gguf(file: WatchedFile) -> bool:
    """Go by the first bytes too, since some programs keep GGUF files under names with no extension."""
    return file.path.suffix.lower() == ".gguf" or file.read(0, 4) == b"GGUF"


def _on_hub(model: str, revision: str | None, variant: str | None, note: Note, configs: str | None) -> Source:
    from jiuzhang_cli.checkpoints.sources.hub import HubSource

    name = HUB_NAME.fullmatch(str(ALIASES.get(model, model)))
    if name is None or _is_missing_file(model):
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
        return _single_file(model, hub.held(file), note, configs)
    if not (file or name["tag"]):
        _refuse_configs(model, configs)
        return hub

    from jiuzhang_cli.checkpoints.gguf.source import GgufSource, TaggedGgufSource

    gguf = GgufSource(model, hub, file) if file else TaggedGgufSource(model, hub, name["tag"])
    return _from_gguf(gguf, note, configs)


def _from_gguf(gguf: "GgufSource", note: Note, configs: str | None) -> Source:
    """Tell a text model's file from a picture model's. The second may name no architecture, so go by its tensors."""
    file = gguf.named_weight_files()[0]
    start = gguf.holder.read(file, 0, min(NAMES_END, gguf.holder.size(file)))
    if not any(kind.marker.encode() in start for kind in FILE_KINDS if "gguf" in kind.formats):
        _refuse_configs(gguf.name, configs)
        return gguf
    gguf.holder.fetch([file])
    return _single_file(gguf.name, gguf.holder.held(file), note, configs, is_gguf=True)


def _single_file(model: str, file: WatchedFile, note: Note, configs: str | None, is_gguf: bool = False) -> Source:
    """Have a picture model's file opened by the family whose marker is among its tensors."""
    from jiuzhang_cli.checkpoints.formats.spellings import COMFY_PREFIX
    from jiuzhang_cli.checkpoints.formats.tensor_files import PICKLE_SUFFIXES, open_tensors
    from jiuzhang_cli.checkpoints.gguf.reading import read_gguf

    stored = open_tensors(file, read_gguf if is_gguf else None)
    file_format = "gguf" if is_gguf else "pickle" if file.path.suffix.lower() in PICKLE_SUFFIXES else "safetensors"
    for kind in FILE_KINDS:
        if file_format in kind.formats and {kind.marker, COMFY_PREFIX + kind.marker} & stored.tensors.keys():
            source: Source = resolve(kind.open)(model, stored, configs, note)
            return source
    known = [kind.title for kind in FAMILIES.values() if kind.single_file and file_format in kind.single_file.formats]
    raise ModelError(
        f"{model} is not a whole model or a transformer of a known family ({', '.join(known)}). "
        "For any other model, name its folder; for a LoRA, use `lora`, and for a ControlNet `control`."
    )


def _refuse_folder_of_gguf(model: str, folder: Path) -> None:
    if any(file for pattern in MODEL_FILES for file in folder.glob(pattern)):
        return
    if files := gguf_models(file.name for file in folder.glob("*.gguf")):
        raise ModelError(f"{model} holds GGUF files. Name one, as in {Path(model, files[0])}.")


def _refuse_json(model: str) -> None:
    """Refuse a JSON file that is given as the model. It would otherwise be reported as damaged weights."""
    if model.lower().endswith(".json"):
        raise ModelError(f"{model} holds no weights. Name a model's folder or repository, whose config.json is read.")


def _refuse_configs(model: str, configs: str | None) -> None:
    if configs is not None:
        raise UsageError(f"`config` goes with a single-file picture model, and {model} is not one.")


def _refuse_variant(model: str, variant: str | None) -> None:
    if variant:
        raise UsageError(f"`variant` chooses among a model's files, and {model} is one file.")
