"""What the lens and patching share: reading a prompt with ponds kept, and running later layers again from them."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from jiuzhang_cli.editing.language import Edit, Place
from jiuzhang_cli.engine.changes import start_from
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.engine.scheduler import Stage
from jiuzhang_cli.errors import PastContext, UsageError
from jiuzhang_cli.models.text import Sizes
from jiuzhang_cli.text.beginning import END_TOKENS
from jiuzhang_cli.text.choices import continuing_ids
from jiuzhang_cli.text.decoding import Decoding
from jiuzhang_cli.text.editing import SequenceEdits, wanted_ponds
from jiuzhang_cli.text.model import TextModel
from jiuzhang_cli.text.request import TextRequest
from jiuzhang_cli.text.sampling import check_finite

MEMORY_ADVICE = "Shorten the prompt, or try a smaller model."
# Every layer's values are held for each token, and a sweep's work grows with the square of their count.
MOST_PROMPT_TOKENS = 2048


class Probe:
    """A decoder with pages of its own. It loads nothing until it reads."""

    def __init__(self, model: TextModel, sizes: Sizes) -> None:
        self.model = model
        self.decoding = Decoding(model, sizes, MEMORY_ADVICE)

    @cached_property
    def plan(self) -> Plan:
        """Give the decoder's plan, with no pond kept."""
        return self.model.parts(self.decoding.sizes, None, MEMORY_ADVICE)[-1].plans[0]

    @cached_property
    def wanted(self) -> set[str]:
        return wanted_ponds(self.plan)

    def read(self, ids: Sequence[int], watching: SequenceEdits) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Give each kept pond as [tokens, channels], and the last token's logits. The pages stay in the pool."""
        self.decoding.use_editor(watching.editor)
        sequence = self.decoding.open(len(ids))
        for row in self.decoding.read(sequence, ids, len(ids) if watching.needs_every_logit else 1, edits=watching):
            check_finite(row)
        self.decoding.pool.close(sequence)
        return {name: values[0] for name, values in watching.ponds().items()}, row.copy()

    def load_from(self, plan: Plan, pond: str | None) -> Stage:
        """Load a variant of the plan that starts at this pond, if any. It shares the decoder's weights and pages."""
        if pond is not None:
            plan = start_from(plan, pond, (None, "wanted" if pond in wanted_ponds(plan) else "tokens", None))
        return self.model.session.load(plan, self.decoding.stage.stream.weights, self.decoding.caches)


def watching(model: TextModel, ids: Sequence[int], kinds: Iterable[str], edits: tuple[Edit, ...] = ()) -> SequenceEdits:
    """Prepare to keep these kinds of pond from every layer."""
    places = [Place(f"layers.*.{kind}") for kind in kinds]
    return SequenceEdits(model.architecture, edits, len(ids), len(ids), places)


def prompt_ids(model: TextModel, prompt: str, raw: bool) -> list[int]:
    ids = model.prompt_ids(TextRequest(prompt=prompt, raw=raw))
    most = min(model.architecture.context, MOST_PROMPT_TOKENS)
    if not ids:
        raise UsageError("The prompt has no tokens.")
    if len(ids) > most:
        raise PastContext(f"The prompt is {len(ids):,} tokens, and at most {most:,} can be examined. Shorten it.")
    return [_known(model, token) for token in ids]


def one_token(model: TextModel, option: str, text: str, prompt: Sequence[int], raw: bool) -> int:
    """Find the token that this text would be after the prompt."""
    continued = model.tokenizer.decode(list(prompt[-END_TOKENS:]), skip_special_tokens=False) if raw else ""
    ids = continuing_ids(text, model.tokenizer, continued)
    if len(ids) != 1:
        parts = ", ".join(repr(piece) for piece in pieces_of(model, ids[:4]).values())
        spaced = len(continuing_ids(f" {text}", model.tokenizer, continued)) == 1 and text.strip()
        advice = f"With a space before it, {' ' + text!r} is one." if spaced else "Give its first."
        found = f"{len(ids)} tokens: {parts}{', ...' * (len(ids) > 4)}. {advice}" if ids else "none."
        raise UsageError(f"`{option}` takes one token, and {text[:40]!r} is {found}")
    return _known(model, ids[0])


def pieces_of(model: TextModel, ids: Iterable[int]) -> dict[int, str]:
    """Give each token's text. It is decoded after another, since some tokenizers drop the space that starts a text."""
    decode = model.tokenizer.decode
    lead = model.tokenizer.encode("a", add_special_tokens=False)
    start = len(decode(lead, skip_special_tokens=False))
    return {token: decode([*lead, token], skip_special_tokens=False)[start:] for token in dict.fromkeys(ids)}


def _known(model: TextModel, token: int) -> int:
    if token >= model.architecture.vocabulary:
        raise UsageError(f"Token id {token} is outside the model's vocabulary of {model.architecture.vocabulary}.")
    return token
