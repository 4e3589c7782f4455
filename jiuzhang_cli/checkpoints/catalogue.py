"""What is known of each alias, and of the other models in the hub's cache, without asking the hub."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from jiuzhang_cli.checkpoints.gguf.file_names import by_tag, gguf_models, pieces_of
from jiuzhang_cli.checkpoints.sources.hub import HubSource
from jiuzhang_cli.checkpoints.sources.hub_cache import HubCache, cached_repositories
from jiuzhang_cli.checkpoints.sources.locate import locate
from jiuzhang_cli.checkpoints.sources.source import ALIASES, Alias, Source
from jiuzhang_cli.checkpoints.weight_files import (
    STEMS,
    TEXT,
    is_at_hand,
)
from jiuzhang_cli.errors import ModelError, ignore_note
from jiuzhang_cli.families.registry import PUBLISHED, TEXT_ARCHITECTURES
from jiuzhang_cli.models.encoder import is_classifier


class Cached(NamedTuple):
    model: str  # as `-m` takes it
    kind: str
    nbytes: int  # of the files that are there
    is_whole: bool | None  # None where it is not known which files it needs
    variants: list[str]  # those that are whole
    revision: str | None  # its commit, if the main branch is not cached


VARIANTS = ("fp16",)
VOCABULARIES = ("tokenizer.json", "processor/tokenizer.json", "tokenizer/tokenizer.json", "tokenizer/vocab.json")


def is_cached(alias: str, variant: str | None = None) -> bool:
    """Say whether the model's vocabulary and all its weights are on this machine."""
    source = locate(Alias(alias), None, variant, ignore_note)
    if isinstance(source, HubSource):
        source.offline = True
    return _is_whole(source, _stems_in(PUBLISHED[alias].parts) or [TEXT])


def _stems_in(folders: Collection[str]) -> list[str]:
    return [stem for stem in STEMS if stem.partition("/")[0] in folders]


def _is_whole(source: Source, stems: Sequence[str]) -> bool:
    with suppress(ModelError):  # an index of shards may be damaged
        return any(map(source.holds, VOCABULARIES)) and all(is_at_hand(source, stem) for stem in stems)
    return False


def other_cached_models() -> Iterator[Cached]:
    """Yield what the hub's cache holds beside the aliases, whichever program put it there."""
    for repository in cached_repositories():
        if repository not in ALIASES.values():
            with suppress(ModelError, OSError):  # another program may be deleting it
                yield from _cached_in(repository)


def _cached_in(repository: str) -> Iterator[Cached]:
    """Yield each of a repository's GGUF models, and the model that its other files make."""
    cache = HubCache(repository)
    commit = cache.commit_of("main")
    revision = None if cache.names(commit) else cache.newest_commit()
    commit = revision or commit
    sizes = {name: path.stat().st_size for name in cache.names(commit) if (path := cache.path(commit, name))}
    tags = {files[0]: tag for tag, files in by_tag(sizes).items() if len(files) == 1}
    models = gguf_models(sizes)
    for file in models:
        name = f"{repository}:{tags[file]}" if file in tags else f"{repository}/{file}"
        pieces = [sizes.get(piece, 0) for piece in pieces_of(file)]
        yield Cached(name, "gguf", sum(pieces), all(pieces), [], revision)
    if not sizes or (models and not any(name.endswith((".safetensors", ".bin")) for name in sizes)):
        return

    def source(variant: str | None) -> HubSource:
        offline = HubSource(repository, repository, commit, variant, ignore_note)
        offline.commit, offline.offline = commit, True
        return offline

    kind, stems = _kind(source(None))
    is_whole = _is_whole(source(None), stems) if stems else None
    variants = [variant for variant in VARIANTS if stems and _is_whole(source(variant), stems)]
    nbytes = sum(size for name, size in sizes.items() if not name.lower().endswith(".gguf"))
    yield Cached(repository, kind, nbytes, is_whole, variants, revision)


def _kind(source: Source) -> tuple[str, Sequence[str]]:
    """Tell a model's kind from its main config, and give the stems of the parts that it needs, if those are known."""
    with suppress(ModelError):
        if source.holds("model_index.json"):
            index = source.config("model_index.json")
            parts = {name for name, entry in index.values.items() if isinstance(entry, list) and all(entry)}
            parts |= {file.partition("/")[0] for file in source.local_files()}
            return "image", _stems_in(parts)
        if source.holds("adapter_config.json"):
            return "lora", ()
        if source.is_encoder():
            return "rank" if is_classifier(source.config("config.json")) else "embedding", [TEXT]
        if source.config("config.json").get("model_type", str) in TEXT_ARCHITECTURES:
            return "text", [TEXT]
    return "other", ()
