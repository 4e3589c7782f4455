"""An engine that keeps its answers, as a chat's does, on states that forget."""

import random

import numpy as np
import pytest

import jiuzhang_cli
from jiuzhang_cli import TextRequest
from jiuzhang_cli.text.engine import TextEngine
from tests.helpers import checkpoints, qwen_checkpoints

FOLDERS = {
    "ring": lambda folder: checkpoints.llama(folder, **checkpoints.FAMILIES["mistral"]),
    "recurrent": lambda folder: qwen_checkpoints.qwen(folder, "qwen3_5"),
}


def answered(engine, request, most_steps=None):
    """The ticket, which is cancelled if it has not finished after so many steps."""
    ticket = engine.submit(request)
    for _ in range(most_steps or request.max_tokens):
        engine.step()
    engine.cancel(ticket)
    return ticket


@pytest.mark.parametrize("state", FOLDERS)
def test_turns_that_are_stopped_undone_or_retyped_are_answered_as_afresh(tmp_path, monkeypatch, reckless, state):
    monkeypatch.setattr("jiuzhang_cli.text.capacity.PREFILL_CHUNK", 64)  # so that a ring wraps soon
    model = jiuzhang_cli.load(FOLDERS[state](tmp_path)).text
    engine = TextEngine(model, "model", 1 if model.can_rewind else 2, fewest_positions=1024, keeps_answers=True)
    fresh_engine = TextEngine(model, "fresh", fewest_positions=1024)
    chance = random.Random(2)
    histories = [chance.choices(range(20, 40), k=260)]
    kept_answers = 0
    for _ in range(12):
        history = chance.choice(histories[-2:] + histories[-1:] * 3)
        prompt = history[: len(history) - chance.choice([0, 0, 0, 1, 5])] + chance.choices(range(20, 40), k=3)
        request = TextRequest(ids=prompt, max_tokens=chance.choice([1, 33]), ignore_eos=True, logprobs=1)
        ticket = answered(engine, request, most_steps=chance.choice([None, None, 3]))
        fresh_engine.release()
        fresh = answered(fresh_engine, request).answer
        written = len(ticket.answer.token_ids)
        assert ticket.answer.token_ids == fresh.token_ids[:written]
        np.testing.assert_allclose(ticket.answer.token_logprobs, fresh.token_logprobs[:written], atol=1e-3)
        kept_answers += ticket.shared_tokens == len(history) - 1
        histories.append(prompt + ticket.answer.token_ids)
    assert kept_answers
