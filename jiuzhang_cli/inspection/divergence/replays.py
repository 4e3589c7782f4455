"""What a reference's process is told: where the weights are, and the work that jz did with them."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from PIL.Image import Image

from jiuzhang_cli.embeddings.reading import Tokens
from jiuzhang_cli.images.request import ImageRequest
from jiuzhang_cli.images.settings import Settings


class Files(NamedTuple):
    folder: Path  # of the configs
    variant: str | None
    weights: Sequence[Path] = ()  # if the folder does not name them: one file, or the pieces of a GGUF model


class Logs(NamedTuple):
    ours: Path
    theirs: Path  # the recording to write
    # If there are any, nothing is recorded. These tensors, each a stage and a name, are saved beside the recording.
    wanted: frozenset[tuple[str, str]] = frozenset()


def values_file(folder: Path, stage: str, iteration: int, step: int, layout: int) -> Path:
    return folder / f"{stage}-{iteration}-{step}-{layout}.npy"


class TextRun(NamedTuple):
    ids: list[int]
    start: int  # how many tokens come before them
    known: int  # how many the whole text has by then, read or not


class TextReplay(NamedTuple):
    cached: list[int]  # the tokens that jz held before its first run
    runs: list[TextRun]
    pictures: Sequence[Image] = ()  # the prompt's


class EncoderReplay(NamedTuple):
    texts: Sequence[Tokens]  # one for each run
    ranks: bool


class ImageReplay(NamedTuple):
    request: ImageRequest  # with its pictures read
    settings: Settings
    seeds: range
