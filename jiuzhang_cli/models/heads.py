"""What the heads that draft have in common. A head guesses a model's next tokens from that model's hidden state.

A head's plan, of the stage `draft`, takes `states` and gives the `state` for its next guess. It stops short of the
vocabulary, which would be most of its cost. One of the small plans here then scores a part of that.
"""

from collections.abc import Collection
from typing import NamedTuple, Protocol, runtime_checkable

from jiuzhang_cli.engine.builder import Builder, call
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.models.layers import DECODER
from jiuzhang_cli.models.storage import Storage
from jiuzhang_cli.models.text import Sizes, TextArchitecture

# An assistant's list of each centroid's token ids. No plan reads it: it picks the `ids` for `list_scorer`.
ORDERING = "masked_embedding.token_ordering"

# The rows of a matrix from each start to each end.
Spans = tuple[tuple[int, int], ...]


@runtime_checkable
class TakesHead(Protocol):
    """An architecture whose plan also gives its `hidden` state, for sizes that have a head."""

    @property
    def ships_head(self) -> bool:
        """Say whether the checkpoint itself holds a head."""

    def head_plans(self, sizes: Sizes) -> list[Plan]:
        """List the plans for a head that read this checkpoint's weights."""


def head_builder(stage: str, dtype: str, **limits: int) -> Builder:
    return Builder(stage, "text", dtype, traits=DECODER, **limits)


def spans_scorer(matrix: str, vocabulary: int, width: int, dtype: str, spans: Spans = ()) -> Plan:
    """Make the plan that gives the logits of the ids in the `spans`, or else of all."""
    plan = head_builder("draft_logits", dtype)
    x = plan.input("normed", 1, 1, width)
    weight = plan.root[matrix](vocabulary, width)
    return plan.finish(logits=call("partial_linear", x, weight, spans=spans or ((0, vocabulary),)))


def with_spans(scorer: Plan, spans: Spans) -> Plan:
    """Give the same scorer for other ids."""
    (matrix,) = scorer.having("weight")
    vocabulary, width = matrix.shape
    return spans_scorer(matrix.name, vocabulary, width, matrix.dtype, spans)


def list_scorer(matrix: str, vocabulary: int, width: int, dtype: str, count: int) -> Plan:
    """Make the plan that gives the logits of a list of so many `ids`."""
    plan = head_builder("draft_logits", dtype)
    x = plan.input("normed", 1, 1, width)
    ids = plan.input("ids", count, dtype="int64")
    rows = call("embedding", ids, plan.root[matrix](vocabulary, width), at=plan.root.candidates)
    return plan.finish(logits=call("linear", x, rows))


class Centroids(NamedTuple):
    """A vocabulary's clusters, all of one size. Only the tokens of those that score best get logits."""

    total: int
    chosen: int


class Assistant(Protocol):
    """A head that is a checkpoint of its own, and attends to the caches of the model that it drafts for."""

    @property
    def centroids(self) -> Centroids | None: ...

    @property
    def storage(self) -> Storage: ...

    def for_tensors(self, names: Collection[str]) -> "Assistant": ...

    def misfit(self, target: TextArchitecture) -> str | None:
        """Say how the target differs from the model that this was made for, if it does."""

    def plans(self, target: TextArchitecture, sizes: Sizes) -> list[Plan]:
        """List the plan for one guess, and its scorer. The `sizes` are the target's."""
