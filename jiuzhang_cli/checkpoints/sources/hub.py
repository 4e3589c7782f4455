"""Models on the Hugging Face hub. A cached model runs with no network, and all its files come from one commit."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from jiuzhang_cli.checkpoints.gguf.file_names import by_tag, gguf_models
from jiuzhang_cli.checkpoints.sources.hub_cache import HubCache, is_offline_mode
from jiuzhang_cli.checkpoints.sources.source import ALIASES, Source, Unreachable
from jiuzhang_cli.errors import ModelError, Note
from jiuzhang_cli.units import format_bytes

if TYPE_CHECKING:
    from jiuzhang_cli.checkpoints.sources.hub_client import HubClient, Listing

# A cached commit that holds any of these has been used as a model, or for its vocabulary. So has one with a GGUF file.
ENTRY_FILES = ("config.json", "model_index.json", "tokenizer/vocab.json")
# A repository of GGUF files is found to lack one of these. Some have a config.json.
FIRST_NEEDED = ("config.json", "model_index.json", "tokenizer.json")


class HubSource(Source):
    """The cache answers first. The hub is asked only about a file that the cache knows nothing of."""

    def __init__(
        self,
        name: str,
        repository: str,
        revision: str | None,
        variant: str | None,
        note: Note,
        file: str | None = None,
    ) -> None:
        """Name a repository, and the `file` in it that the user chose, if any."""
        super().__init__(name, Path(), variant)
        self._named = [file] if file else []
        self.repository = repository
        self.revision = revision or "main"
        self.note = note
        self.cache = HubCache(repository)
        # Set by the cache or by the first download. Every later file comes from the same commit.
        self.commit = self._cached_commit()
        self.offline = is_offline_mode()
        self._refetched: set[str] | None = None

    def distrust_cache(self) -> None:
        """Download every file anew, from the revision's latest commit."""
        self.commit = None
        self._refetched = set()
        self._held.clear()

    def find(self, file: str) -> Path | None:
        if not self.has(file):
            return None
        return self._cached(file) or self._download(file, is_large=False)

    def has(self, file: str) -> bool:
        if self.holds(file):
            return True
        if self._is_known_absent(file):
            return False
        try:
            listing = self._listing
        except Unreachable:
            if self.commit is None:
                raise
            # Another program may have filled the cache, and left no record of the files that the model lacks.
            self.offline = True
            return False
        if file not in listing.files:
            self.cache.remember_absent(listing.commit, file)
        return file in listing.files

    def holds(self, file: str) -> bool:
        return self._cached(file) is not None

    def refuse_if_unsure_of(self, file: str) -> None:
        if not self.has(file) and self.offline and not self._is_known_absent(file):
            raise self.lacks(file)

    def fetch(self, files: Sequence[str]) -> None:
        missing = [file for file in files if not self.holds(file)]
        if not missing:
            return
        size = sum(map(self.size, missing))
        self.note(f"Downloading {format_bytes(size)} from {self.repository}.")
        for file in missing:
            self._download(file, is_large=True)

    def size(self, file: str) -> int:
        if self.holds(file):
            return super().size(file)
        if not self.has(file):
            raise self.lacks(file)
        return self._client.size(self._wanted_revision, file)

    def read(self, file: str, start: int, count: int) -> bytes:
        if self.holds(file):
            return super().read(file, start, count)
        return self._client.read(self._wanted_revision, file, start, count)

    def named_weight_files(self) -> list[str]:
        return self._named

    def local_files(self) -> list[str]:
        return [file for file in self.cache.names(self.commit) if self.holds(file)] if self.commit else []

    def listed_files(self) -> set[str]:
        return self._listing.files

    def lacks(self, file: str) -> ModelError:
        if self.offline and not self._is_known_absent(file):
            return self._not_cached(f"{self.repository if self._named else self.name}/{file}")
        if file in FIRST_NEEDED and gguf_models(self._known_files()):
            return ModelError(f"{self.repository} holds GGUF files. {self.gguf_choices()}")
        if file in self._named:
            return ModelError(f"{self.repository} has no {file}.")
        return super().lacks(file)

    def gguf_choices(self) -> str:
        """Say how to name one of the repository's GGUF models: by its tag, or else by its file."""
        files = self._known_files()
        if tags := list(by_tag(files)):
            return f"Choose as in {self.repository}:{tags[0]}, from {', '.join(tags)}."
        if models := gguf_models(files):
            return f"Choose as in {self.repository}/{models[0]}, from {', '.join(models)}."
        return f"Name a file, as in {self.repository}/FILE."

    def identity(self, weight_files: Iterable[str]) -> str:
        return "/".join([f"{self.repository}@{self.pinned_commit}", *self._named])

    def files(self, weight_files: Iterable[str]) -> list[Path]:
        return self.cache.files(self.commit) if self.commit else []

    @property
    def pinned_commit(self) -> str:
        """Return the commit that the files come from, or will come from."""
        return self.commit or self._listing.commit

    @property
    def _wanted_revision(self) -> str:
        return self.commit or self.revision

    @cached_property
    def _client(self) -> "HubClient":
        from jiuzhang_cli.checkpoints.sources.hub_client import HubClient

        return HubClient(self.repository, self.cache.root, self.note)

    @cached_property
    def _listing(self) -> "Listing":
        if self.offline:
            raise self._not_cached(self.repository if self.name in ALIASES else self.name)
        return self._client.listing(self._wanted_revision)

    def _known_files(self) -> Iterable[str]:
        """List all the files if the hub can be reached, and otherwise those in the cache."""
        try:
            return self.listed_files()
        except Unreachable:
            return self.local_files()

    def _cached_commit(self) -> str | None:
        commit = self.cache.commit_of(self.revision)
        if any(self.cache.path(commit, file) for file in (*ENTRY_FILES, *self._named)):
            return commit
        return commit if any(name.lower().endswith(".gguf") for name in self.cache.names(commit)) else None

    def _cached(self, file: str) -> Path | None:
        if self.commit is None or (self._refetched is not None and file not in self._refetched):
            return None
        return self.cache.path(self.commit, file)

    def _is_known_absent(self, file: str) -> bool:
        if self.commit is None or self._refetched is not None:
            return False
        return self.cache.is_known_absent(self.commit, file)

    def _download(self, file: str, is_large: bool) -> Path:
        path = self._client.download(self._wanted_revision, file, self._refetched is not None, is_large)
        snapshot = path.parents[file.count("/")]
        self.commit = snapshot.name
        if self._refetched is not None:
            self._refetched.add(file)
        return path

    def _not_cached(self, what: str) -> Unreachable:
        reason = "HF_HUB_OFFLINE is set" if is_offline_mode() else "the hub cannot be reached"
        if self._refetched is not None:
            return Unreachable(f"{what} cannot be fetched anew, as {reason}.")
        pull = f"jz pull {self.name}"
        if self.revision != "main":
            what += f" at revision {self.revision}"
            pull += f" --revision {self.revision}"
        return Unreachable(f"{what} is not in the cache, and {reason}. Run `{pull}` when online.")
