"""Text that a picture model writes before it draws, on the same engine as any other answer."""

from collections.abc import Callable
from dataclasses import replace
from itertools import islice

from jiuzhang_cli.multimodal.prompts import Prompt, Script
from jiuzhang_cli.text.beginning import begin_answer
from jiuzhang_cli.text.engine import TextEngine
from jiuzhang_cli.text.events import Token
from jiuzhang_cli.text.model import TextModel
from jiuzhang_cli.text.request import TextRequest
from jiuzhang_cli.text.sizing import lone_sizes

# A dry run has no real token to follow a script with. It sizes the longest answer, and traces a prefill and a decode.
DRY_STEPS = 2


def write(
    model: TextModel,
    prompt: Prompt,
    script: Script,
    temperature: float | None,
    seed: int,
    on_token: Callable[[], None],
    no_lookahead: bool = False,
) -> None:
    """Continue the prompt until the script is complete. The plans and caches are gone when it returns."""
    request = TextRequest(
        ids=tuple(prompt.ids),
        max_tokens=script.most_tokens,
        ignore_eos=True,
        temperature=temperature,
        seed=seed,
        no_lookahead=no_lookahead,
    )
    is_dry = model.session.dry
    answer = replace(begin_answer(model, request), pictures=prompt.pictures, script=None if is_dry else script)
    engine = TextEngine(model, model.source.name, lone_sizes(answer), bookmarks=False)
    ticket = engine.enqueue(answer)
    tokens = (event for event in engine.events(ticket) if isinstance(event, Token))
    for _ in islice(tokens, DRY_STEPS if is_dry else None):
        on_token()
    if ticket.is_finished:
        ticket.result()
