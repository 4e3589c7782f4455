"""Reading the Hugging Face cache without its client, whose import takes longer than a short answer does.

A model's folder in the cache holds:
    refs/BRANCH            the commit that a branch or tag stood for when it was last fetched
    snapshots/COMMIT/FILE  a file that has been downloaded
    .no_exist/COMMIT/FILE  an empty marker, for a file that the commit is known to lack
    trees/COMMIT.json      the names of all of a commit's files, left by a download of the whole repository
"""

import json
import os
import re
from contextlib import suppress
from pathlib import Path

from jiuzhang_cli.errors import ModelError
from jiuzhang_cli.files import is_file

COMMIT = "[0-9a-f]{40}|[0-9a-f]{64}"
TREE_FORMAT = 1


def cache_root() -> Path:
    user_cache = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    home = _expanded(os.environ.get("HF_HOME", f"{user_cache}/huggingface"))
    default_root = os.environ.get("HUGGINGFACE_HUB_CACHE", str(Path(home, "hub")))
    return Path(_expanded(os.environ.get("HF_HUB_CACHE", default_root)))


def is_offline_mode() -> bool:
    setting = os.environ.get("HF_HUB_OFFLINE") or os.environ.get("TRANSFORMERS_OFFLINE", "")
    return setting.upper() in ("1", "ON", "YES", "TRUE")


def cached_repositories() -> list[str]:
    """List the ids of the models that have a folder in the cache."""
    with suppress(OSError):
        names = [folder.name.removeprefix("models--") for folder in cache_root().glob("models--*")]
        return sorted((name.replace("--", "/") for name in names), key=str.lower)
    return []


def _expanded(path: str) -> str:
    return os.path.expandvars(os.path.expanduser(path))  # noqa: PTH111 (Path's would raise for an unknown user)


class HubCache:
    """What the cache knows of one model."""

    def __init__(self, repository: str) -> None:
        self.root = cache_root().absolute()
        self.folder = self.root / f"models--{repository.replace('/', '--')}"
        self._trees: dict[str, set[str] | None] = {}

    def commit_of(self, revision: str) -> str:
        """Look up the commit that a branch or tag is cached as. Any other revision is taken for a commit already."""
        ref = self.folder / "refs" / revision
        if not is_file(ref):
            return revision
        try:
            return ref.read_text(errors="replace")
        except OSError as error:
            raise ModelError(f"Cannot read {ref}: {error.strerror}.") from error

    def newest_commit(self) -> str | None:
        with suppress(OSError, ValueError):
            return max((self.folder / "snapshots").iterdir(), key=os.path.getmtime).name
        return None

    def path(self, commit: str, file: str) -> Path | None:
        path = self.folder / "snapshots" / commit / file
        return path if is_file(path) else None

    def files(self, commit: str) -> list[Path]:
        snapshot = self.folder / "snapshots" / commit
        return [Path(folder, name) for folder, _, names in os.walk(snapshot) for name in names]

    def names(self, commit: str) -> list[str]:
        """List the files that have been downloaded, as the repository spells them."""
        snapshot = self.folder / "snapshots" / commit
        return [path.relative_to(snapshot).as_posix() for path in self.files(commit) if is_file(path)]

    def is_known_absent(self, commit: str, file: str) -> bool:
        if is_file(self._marker(commit, file)):
            return True
        if commit not in self._trees:
            self._trees[commit] = self._read_tree(commit)
        tree = self._trees[commit]
        return tree is not None and file not in tree

    def remember_absent(self, commit: str, file: str) -> None:
        """Leave the marker that the client leaves after a 404, so that later runs need not ask."""
        if not re.fullmatch(COMMIT, commit):
            return
        marker = self._marker(commit, file)
        with suppress(OSError):  # the cache may be read-only
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()

    def _marker(self, commit: str, file: str) -> Path:
        return self.folder / ".no_exist" / commit / file

    def _read_tree(self, commit: str) -> set[str] | None:
        try:
            tree = json.loads((self.folder / "trees" / f"{commit}.json").read_bytes())
            return set(tree["files"]) if tree["format_version"] == TREE_FORMAT else None
        except (OSError, ValueError, KeyError, TypeError):
            return None
