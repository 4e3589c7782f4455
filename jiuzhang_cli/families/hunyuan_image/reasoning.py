"""What the model writes before it draws: its thoughts, a fuller caption, and the shape that it wants."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from jiuzhang_cli.families.hunyuan_image.template import Template
from jiuzhang_cli.units import Size

# For each value of `reason`, the tags of the sections that are written.
SECTIONS = {"none": (), "recaption": ("recaption",), "think": ("think", "recaption")}
# The generation config's words for them.
BOT_TASKS = {"image": "none", "recaption": "recaption", "think_recaption": "think"}


class Reasoning:
    """A `Script` that opens each section, lets the model write and close it, and then may ask for a ratio.

    A section is closed for the model once all of them together have `limit` tokens, and any later one is left out.
    """

    def __init__(self, template: Template, tags: Sequence[str], limit: int, chooses_size: bool) -> None:
        self.template = template
        self.limit = limit
        self.chooses_size = chooses_size
        self.sections: dict[str, list[int]] = {}  # by tag, the tokens written so far
        self.size: Size | None = None  # that the model chose
        self.was_cut = False
        self._unfinished = deque(tags)
        self._forced = deque[int]()
        self.most_tokens = limit + 2 * len(tags) + len(template.before_ratio()) + 1
        self.opening = self._next_opening()  # which ends the prompt

    @property
    def is_complete(self) -> bool:
        return not self._unfinished and (self.size is not None or not self.chooses_size)

    def dictated(self, logits: np.ndarray) -> int | None:
        if self._forced:
            return self._forced[0]
        if self._unfinished:
            return self._closing_tag if self._is_full else None
        return max(self._ratios(), key=lambda token: logits[token])

    def take(self, token: int) -> None:
        if self._forced:
            self._forced.popleft()
        elif not self._unfinished:
            self.size = self._ratios()[token]
        elif token != self._closing_tag:
            self.sections[self._unfinished[0]].append(token)
        else:
            self._unfinished.popleft()
            if self._is_full:
                self.was_cut = True
                self._unfinished.clear()
            self._forced += self._next_opening()

    @property
    def _closing_tag(self) -> int:
        return self.template.vocabulary.token(f"/{self._unfinished[0]}")

    @property
    def _is_full(self) -> bool:
        return sum(map(len, self.sections.values())) >= self.limit

    def _next_opening(self) -> list[int]:
        """Return the tokens that start the next section, or else those that ask for the ratio."""
        if not self._unfinished:
            return self.template.before_ratio()
        self.sections[self._unfinished[0]] = []
        return [self.template.vocabulary.token(self._unfinished[0])]

    def _ratios(self) -> dict[int, Size]:
        return {self.template.ratio_token(size): size for size in self.template.buckets}
