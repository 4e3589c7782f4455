"""What the names of GGUF files say: which are the pieces of one model, and how each is quantised."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

PIECE = re.compile(r"-\d{5}-of-(?P<count>\d{5})(?=\.gguf$)", re.IGNORECASE)
# As in Model-1B-Q4_K_M.gguf. A publisher may offer a mix of its own beside that, as UD-Q4_K_M.
TAG = re.compile(r"(?:^|[-._/])(?P<tag>(?:UD-)?(?:[IT]?Q\d\w*|B?FP?\d\d|MXFP4\w*))\.gguf$", re.IGNORECASE)
# As in model-1B_q4_0-it.gguf. Other words follow it, so only the usual spellings count.
INNER_TAG = re.compile(
    r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d(?:_(?:\d|K|NL|X{0,2}[SML]))*|B?FP?(?:16|32)|MXFP4(?:_MOE)?)(?![a-z0-9])",
    re.IGNORECASE,
)
# Draft heads, and the statistics that a model was quantised with, are published as GGUF files beside it.
SIDE_FILE = re.compile(r"(?<![a-z0-9])(?:mtp|dflash|eagle3|dspark|imatrix)(?![a-z0-9])", re.IGNORECASE)


def pieces_of(file: str) -> list[str]:
    """List all the files of the model that this one belongs to."""
    match = PIECE.search(file)
    if match is None or not int(match["count"]):
        return [file]
    count = match["count"]
    return [PIECE.sub(f"-{number:05}-of-{count}", file) for number in range(1, int(count) + 1)]


def is_tower_file(file: str) -> bool:
    name = PurePosixPath(file).name.lower()
    return "mmproj" in name and name.endswith(".gguf")


def gguf_models(files: Iterable[str]) -> list[str]:
    """List the first file of each model among these, leaving out vision towers, draft heads and the like."""
    models = []
    for file in sorted(files):
        name = PurePosixPath(file).name
        is_first = not PIECE.search(name) or "-00001-of-" in name
        is_statistics = name.lower().endswith("imatrix.gguf") and not _tag_of(name)
        is_side_file = is_tower_file(name) or SIDE_FILE.match(name) or is_statistics
        if name.lower().endswith(".gguf") and is_first and not is_side_file:
            models.append(file)
    return models


def by_tag(files: Iterable[str]) -> dict[str, list[str]]:
    """Group the models by their tags, in capitals. Where several share a tag, keep those with the plainest names."""
    found: dict[str, list[str]] = {}
    for file in gguf_models(files):
        if tag := _tag_of(PIECE.sub("", file)):
            found.setdefault(tag.upper(), []).append(file)
    return {tag: _plainest(tagged) for tag, tagged in found.items()}


def _tag_of(file: str) -> str | None:
    if at_end := TAG.search(file):
        return at_end["tag"]
    inner: list[str] = INNER_TAG.findall(file)
    return inner[-1] if inner else None


def _plainest(files: list[str]) -> list[str]:
    """Prefer a name that mentions no draft head, and then one that ends with its tag.

    Inside a name, such a word may mark either a draft head or a whole model that has one.
    """
    doubts = {file: (bool(SIDE_FILE.search(file)), not TAG.search(PIECE.sub("", file))) for file in files}
    fewest = min(doubts.values())
    return [file for file in files if doubts[file] == fewest]
