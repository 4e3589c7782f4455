"""What the text and picture sides hand each other: prompts with pictures in them, and text that follows a script."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from jiuzhang_cli.checkpoints.parts import Part
from jiuzhang_cli.engine.buffers import Array

if TYPE_CHECKING:
    from PIL.Image import Image

    from jiuzhang_cli.multimodal.runner import Runner

# What a spliced plan takes beside a text plan's inputs, such as the two that `models.text.spliced` declares.
SpliceInputs = Mapping[str, Array]


class Splice(NamedTuple):
    """A run of a prompt's tokens whose embeddings come from a picture.

    It runs whole, on the architecture's spliced plan, which decides whether its tokens see each other.
    """

    start: int
    positions: np.ndarray  # of each token, shaped [tokens, axes]
    next_position: int  # of the text that follows, which need not be its index
    content: Hashable  # two splices after the same tokens have the same embeddings if this is the same

    @property
    def end(self) -> int:
        return self.start + len(self.positions)


@dataclass(frozen=True)
class PicturePlans:
    """What some pictures need beside the text's plans. Equal ones take the same memory."""

    shapes: Hashable  # all that the parts' plans depend on
    splice_lengths: frozenset[int]
    parts: Sequence[Part] = field(compare=False)  # the encoders, in the order that they run


class Pictures(NamedTuple):
    """The pictures in one prompt. Text follows the last of their splices."""

    splices: Sequence[Splice]
    plans: PicturePlans
    encode: Callable[["Runner"], Sequence[SpliceInputs]]  # one for each splice
    originals: Sequence["Image"] = ()  # as they were read, for a reference library to prepare in its own way


class Prompt(NamedTuple):
    ids: list[int]  # with a placeholder for each of a picture's tokens
    pictures: Pictures | None = None


class Script(Protocol):
    """Steers an answer: it dictates some tokens, leaves the others to the sampler, and says when to end."""

    @property
    def most_tokens(self) -> int: ...

    @property
    def is_complete(self) -> bool: ...

    def dictated(self, logits: np.ndarray) -> int | None:
        """Return the token that must come next, if any."""

    def take(self, token: int) -> None:
        """Note a token that was written, dictated or not."""


# Continues a prompt on the checkpoint's text side until the script is complete, at any temperature and with a seed.
# The last argument is called after each token.
Writer = Callable[[Prompt, Script, float | None, int, Callable[[], None]], None]
