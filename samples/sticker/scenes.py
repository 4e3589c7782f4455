"""What a picture can hold, and which combinations are held out from all training."""

import random
import zlib
from dataclasses import dataclass

from colours import COLOURS
from subjects import HALF_SIZE, SIZE

# Each layout's sprites as (top, left, figure), in pixels. Figure 0 is the subject that the prompt names first, or
# the first reference. Only a prompt with references asks for "after".
LAYOUTS = {
    "one": [(0, 0, 0)],
    "two": [(32, 0, 0), (32, 64, 0)],
    "three": [(0, 32, 0), (64, 0, 0), (64, 64, 0)],
    "four": [(0, 0, 0), (0, 64, 0), (64, 0, 0), (64, 64, 0)],
    "beside": [(32, 0, 0), (32, 64, 1)],
    "above": [(0, 32, 0), (64, 32, 1)],
    "below": [(64, 32, 0), (0, 32, 1)],
    "after": [(32, 64, 0), (32, 0, 1)],
}
COUNT_LAYOUTS = ["one", "two", "three", "four"]
PAIR_LAYOUTS = ["beside", "above", "below"]
MIRRORED = {"beside": "after", "above": "below", "below": "above"}
# A reference picture stands where a subject would, and has a negative number.
FIRST_REFERENCE = -1
SECOND_REFERENCE = -2


@dataclass(frozen=True)
class Figure:
    """A subject, in its own colours unless one is given."""

    subject: int
    colour: str | None = None

    @property
    def reference(self) -> int | None:
        """Return the figure's place among the references, or None if it is a subject."""
        return -1 - self.subject if self.subject < 0 else None


@dataclass(frozen=True)
class Placement:
    """One sprite of a picture."""

    figure: Figure
    top: int
    left: int
    size: int


@dataclass(frozen=True)
class Scene:
    """Everything that decides a picture. A pair's layout takes two figures, and a count's layout takes one."""

    layout: str
    figures: tuple[Figure, ...]
    background: str | None = None

    @property
    def references(self) -> int:
        return sum(figure.reference is not None for figure in self.figures)

    def settled(self) -> "Scene":
        """Give the same picture with the first reference as figure 0, so that no network has to swap two figures."""
        if self.references and self.figures[0].reference != 0:
            return Scene(MIRRORED[self.layout], self.figures[::-1], self.background)
        return self

    def placements(self) -> list[Placement]:
        size = SIZE if self.layout == "one" else HALF_SIZE
        return [Placement(self.figures[figure], top, left, size) for top, left, figure in LAYOUTS[self.layout]]


def in_held_out_tenth(name: str) -> bool:
    """Choose a tenth of all names, in a way that looks random and is the same in every process."""
    return zlib.crc32(name.encode()) % 10 == 0


def is_held_out_colour(figure: Figure) -> bool:
    return (
        figure.colour is not None
        and figure.reference is None
        and in_held_out_tenth(f"{figure.subject} {figure.colour}")
    )


def is_held_out_pair(first: int, second: int) -> bool:
    """Tell whether two subjects are never trained together, in either order."""
    return in_held_out_tenth(f"{min(first, second)} {max(first, second)}")


def is_held_out_reference(subject: int) -> bool:
    return in_held_out_tenth(f"reference {subject}")


def is_held_out(figures: tuple[Figure, ...]) -> bool:
    """Tell whether these figures include a held-out colour or pair."""
    if any(is_held_out_colour(figure) for figure in figures):
        return True
    subjects = {figure.subject for figure in figures if figure.reference is None}
    return any(is_held_out_pair(first, second) for first in subjects for second in subjects if first < second)


def random_colour(rng: random.Random, chance: float) -> str | None:
    return rng.choice(COLOURS) if rng.random() < chance else None


def training_figure(rng: random.Random, subject: int, tint_chance: float) -> Figure:
    """Make a figure of the subject, sometimes in a colour that is not held out for it."""
    figure = Figure(subject, random_colour(rng, tint_chance))
    return Figure(subject) if is_held_out_colour(figure) else figure
