"""How much a decoder's plans have room for, and the sizes of the plans that give them that room."""

from collections.abc import Sequence
from typing import NamedTuple

from jiuzhang_cli.models.text import Sizes
from jiuzhang_cli.multimodal.prompts import PicturePlans
from jiuzhang_cli.text.lookahead import DRAFT_ROWS

# A prompt is read this many tokens at a time, so scratch memory does not grow with it.
PREFILL_CHUNK = 512
# Scoring holds a row of logits for each token of a chunk.
SCORE_CHUNK = 256


class Capacity(NamedTuple):
    """What a set of plans has room for."""

    prompt_tokens: int
    positions: int  # in each cache slot
    slots: int = 1
    any_prompt: bool = False  # whether shorter prompts must run exactly as they would alone
    checks_drafts: bool = False
    scores: bool = False  # whether a text can be read with logits for all its tokens
    pictures: PicturePlans | None = None  # a prompt may have pictures of just these shapes
    has_long_answer: bool = False  # whether most of the room is for an answer, which may end long before it is full
    keeps_every_token: bool = False  # even in the cache of a sliding window, which is otherwise a ring


# If this does not fit in memory, no request does.
SMALLEST_CAPACITY = Capacity(prompt_tokens=1, positions=1)


class PlanSizes(NamedTuple):
    """The plans that share one set of caches, by what each is for."""

    main: list[Sizes]  # the first decodes, and a prompt goes to the first that takes it whole
    draft: Sizes | None
    score: Sizes | None
    spliced: list[Sizes]  # one of just each picture's length, so that its kernels do not depend on the others

    @property
    def every(self) -> list[Sizes]:
        return [*self.main, *filter(None, [self.draft, self.score]), *self.spliced]


def plan_sizes(capacity: Capacity, kernel_change_tokens: Sequence[int]) -> PlanSizes:
    """A backend may choose its kernels by a plan's size, and changes them past each of `kernel_change_tokens`.

    One main plan serves a lone request. Otherwise one decodes, and each set of kernels has its own for prompts, so that
    a short prompt gives the same bits as it would alone.
    """
    splice_lengths = sorted(capacity.pictures.splice_lengths) if capacity.pictures else []
    prompt_tokens = min(capacity.prompt_tokens, PREFILL_CHUNK)
    score_tokens = min(capacity.positions, SCORE_CHUNK) if capacity.scores else 0
    longest_run = None if capacity.keeps_every_token else max(PREFILL_CHUNK, score_tokens, *splice_lengths)
    one_token = Sizes(tokens=1, positions=capacity.positions, slots=capacity.slots, longest_run=longest_run)

    if capacity.slots == 1 and not capacity.any_prompt:
        main = [one_token._replace(tokens=prompt_tokens)]
    else:
        lengths = [length for length in kernel_change_tokens if length < prompt_tokens] + [prompt_tokens]
        main = [one_token._replace(rows=capacity.slots), *(one_token._replace(tokens=length) for length in lengths)]
    return PlanSizes(
        main=main,
        draft=one_token._replace(rows=DRAFT_ROWS) if capacity.checks_drafts else None,
        score=one_token._replace(tokens=score_tokens, logit_tokens=score_tokens) if capacity.scores else None,
        spliced=[one_token._replace(tokens=length, is_spliced=True) for length in splice_lengths],
    )
