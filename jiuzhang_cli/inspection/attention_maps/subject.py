"""What differs between the attention of a text and that of a picture."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from jiuzhang_cli.engine.plan import Plan, Step
from jiuzhang_cli.engine.scheduler import Event
from jiuzhang_cli.inspection.attention_maps.shares import Shares
from jiuzhang_cli.inspection.attention_maps.weights import Attention

if TYPE_CHECKING:
    from matplotlib.figure import SubFigure


class Subject(Protocol):
    shares: Shares
    by_head: bool  # whether it draws each head, and not their mean
    advice: str  # on asking for fewer numbers

    def start(self, event: Event) -> Plan | None:
        """Give the plan whose attention steps may be picked, or None if the part that is shown has not begun."""

    def is_labelled(self, plan: Plan, step: Step) -> bool:
        """Tell whether the step's keys are tokens of the prompt, or include them."""

    def most_tokens(self, plan: Plan, step: Step) -> tuple[int, int]:
        """Count the queries and the keys that the step's layer can come to have."""

    def follows(self, event: Event) -> bool:
        """Tell whether the event belongs to the sequence that is shown. This is asked of every event."""

    def add(self, layer: str, attention: Attention, start: int, weights: np.ndarray) -> None:
        """Take [heads, queries, keys] for some queries, of which the first is at `start`."""

    def numbers(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """Give the subject's own arrays and labels for a file."""

    def draw(self, figure: "SubFigure", results: Sequence[Any]) -> float:
        """Draw the subject, and give the height that it needs in inches. `results` are token ids or pictures."""
