"""What the names of GGUF files say: which are the pieces of one model, and how each is quantised."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

# These are compiled on first use, since most runs need none of them.
PIECE = r"(?i)-\d{5}-of-(?P<count>\d{5})(?=\.gguf$)"
# As in Model-1B-Q4_K_M.gguf. A publisher may offer a mix of its own beside that, as UD-Q4_K_M.
TAG = r"(?i)(?:^|[-._/])(?P<tag>(?:UD-)?(?:[IT]?Q\d\w*|B?FP?\d\d|MXFP4\w*))\.gguf$"
# As in model-1B_q4_0-it.gguf. Other words follow it, so only the usual spellings count.
INNER_TAG = (
    r"(?i)(?<![a-z0-9])(?:UD-)?"
    r"(?:[IT]?Q\d(?:_(?:\d|K|NL|X{0,2}[SML]))*|B?FP?(?:16|32)|MXFP4(?:_MOE)?)(?![a-z0-9])"
)
# Draft heads, and the statistics that a model was quantised with, are published as GGUF files beside it.
SIDE_FILE = r"(?i)(?<![a-z0-9])(?:mtp|dflash|eagle3|dspark|imatrix)(?![a-z0-9])"


def pieces_of(file: str) -> list[str]:
    """List all the files of the model that this one belongs to."""
    match = re.search(PIECE, file)
    if match is None or not int(match["count"]):
        return [file]
    count = match["count"]
    return [re.sub(PIECE, f"-{number:05}-of-{count}", file) for number in range(1, int(count) + 1)]


def is_tower_file(file: str) -> bool:
    name = PurePosixPath(file).name.lower()
    return "mmproj" in name and name.endswith(".gguf")


def gguf_models(files: Iterable[str]) -> list[str]:
    """List the first file of each model among these, leaving out vision towers, draft heads and the like."""
    models = []
    for file in sorted(files):
        name = PurePosixPath(file).name
        is_first = not re.search(PIECE, name) or "-00001-of-" in name
        is_statistics = name.lower().endswith("imatrix.gguf") and not _tag_of(name)
        is_side_file = is_tower_file(name) or re.match(SIDE_FILE, name) or is_statistics
        if name.lower().endswith(".gguf") and is_first and not is_side_file:
            models.append(file)
    return models


def by_tag(files: Iterable[str]) -> dict[str, list[str]]:
    """Group the models by their tags, in capitals. Where several share a tag, keep those with the plainest names."""
    found: dict[str, list[str]] = {}
    for file in gguf_models(files):
        if tag := _tag_of(re.sub(PIECE, "", file)):
            found.setdefault(tag.upper(), []).append(file)
    return {tag: _plainest(tagged) for tag, tagged in found.items()}


def _tag_of(file: str) -> str | None:
    if at_end := re.search(TAG, file):
        return at_end["tag"]
    inner: list[str] = re.findall(INNER_TAG, file)
    return inner[-1] if inner else None


def _plainest(files: list[str]) -> list[str]:
    """Prefer a name that mentions no draft head, and then one that ends with its tag.

    Inside a name, such a word may mark either a draft head or a whole model that has one.
    """
    doubts = {file: (bool(re.search(SIDE_FILE, file)), not re.search(TAG, re.sub(PIECE, "", file))) for file in files}
    fewest = min(doubts.values())
    return [file for file in files if doubts[file] == fewest]
