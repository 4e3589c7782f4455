"""How large an engine's plan and its pool of pages are. They are sized once, before it takes any request."""

from collections import Counter

from jiuzhang_cli.engine.states import PAGE_TOKENS
from jiuzhang_cli.models.text import Sizes
from jiuzhang_cli.text.answer import Answer
from jiuzhang_cli.text.lookahead import DRAFT_ROWS
from jiuzhang_cli.text.model import TextModel

# A run has at most this many tokens, so scratch memory does not grow with a prompt.
CHUNK_TOKENS = 512
SHORTEST_CHUNK = 16
MOST_LOGIT_TOKENS = 64
# Past this many answers at once, a step is bound by arithmetic, and more of them only take memory.
MOST_ANSWERS = 16
# Weights are streamed rather than leave the pool smaller than this.
FEWEST_POSITIONS = 2048
# Each answer has room for this many windows and recurrent states: its own, and some that later prompts may start from.
KEPT_FOR_EACH = 4
# If this does not fit in memory, no request does.
SMALLEST_SIZES = Sizes(tokens=1, positions=1)


def lone_sizes(answer: Answer, keeps_prompt: bool = False) -> Sizes:
    """Size an engine that will write this one answer. With `keeps_prompt`, it forgets no part of the prompt."""
    logit_tokens = DRAFT_ROWS if answer.looks_ahead or answer.choices or answer.scores_prompt else 1
    spare_states = (DRAFT_ROWS if answer.looks_ahead else bool(answer.choices)) + keeps_prompt * 2 * KEPT_FOR_EACH
    return Sizes(
        tokens=max(min(answer.longest_reading, CHUNK_TOKENS), logit_tokens),
        positions=answer.positions,
        logit_tokens=logit_tokens,
        windows=None if keeps_prompt else 1,
        states=1 + spare_states,
    )


def shared_sizes(model: TextModel, answers: int) -> Sizes:
    """Size an engine for any requests, up to so many at once, as generously as the memory budget allows.

    The pool takes half of the spare memory, so that other work finds room too. It takes more where one whole context
    needs that, unless another model shares the budget and no room has been set aside for that one.
    A draft that nobody asked for is no such model: it gets only what is left. So a head has room set aside only if it
    was named, or if the pool can then still hold a whole context.
    """
    if model.has_head:
        sizes = _shared_sizes(model, answers, has_head=True)
        if model.draft or (sizes.positions == model.architecture.context and model.stays_resident(sizes)):
            return sizes._replace(has_head=False)  # the engine decides that as it loads
    return _shared_sizes(model, answers, has_head=False)


def _shared_sizes(model: TextModel, answers: int, has_head: bool) -> Sizes:
    context = model.architecture.context
    logit_tokens = min(answers * DRAFT_ROWS, MOST_LOGIT_TOKENS)
    least = Sizes(CHUNK_TOKENS, context, answers, logit_tokens, pages=1, windows=1, states=2, has_head=has_head)
    headroom = model.headroom(least)
    while headroom.streamed < 0 and least.tokens > SHORTEST_CHUNK:
        rows = -(-least.rows // 2)
        least = least._replace(tokens=least.tokens // 2, rows=rows, logit_tokens=max(least.logit_tokens // 2, rows))
        headroom = model.headroom(least)

    cost = Counter[str]()  # of one more page, and of one more of each window and state
    for pond in headroom.caches:
        is_recurrent = pond.state_kind == "recurrent"
        cost["kept" if pond.window or is_recurrent else "page"] += pond.spec.nbytes // (
            pond.shape[0] if is_recurrent else 1
        )
    whole = -(-context // PAGE_TOKENS)
    stays_resident = headroom.resident >= cost["page"] * (min(FEWEST_POSITIONS // PAGE_TOKENS, whole) - 1)
    spare = max(headroom.resident if stays_resident else headroom.streamed // 2, 0)
    kept = min(KEPT_FOR_EACH * least.rows, spare // 4 // max(cost["kept"], 1))
    fitting = 1 + (spare - kept * cost["kept"]) // max(cost["page"], 1)
    is_shared = len(model.session.weights.budget.equals) > 1 and not model.session.options.max_memory
    has_neighbour = model.session.options.draft not in ("auto", "none") or is_shared
    wished = fitting // 2 if has_neighbour else max(fitting // 2, whole)
    pages = min(max(wished, FEWEST_POSITIONS // PAGE_TOKENS), fitting, (least.rows + 1) * whole)
    while True:  # some backends' temporaries grow with the pool too
        sizes = least._replace(
            positions=min(pages * PAGE_TOKENS, context), pages=pages, windows=1 + kept, states=2 + kept
        )
        if (model.stays_resident(sizes) if stays_resident else model.fit(sizes)) or (pages, kept) == (1, 0):
            return sizes
        pages = max(3 * pages // 4, 1)
        kept = 3 * kept // 4
