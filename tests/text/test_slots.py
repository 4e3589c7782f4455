"""What an engine's caches keep, and the memory that they take."""

import sys

import pytest

import jiuzhang_cli
from jiuzhang_cli import system
from jiuzhang_cli.text.engine import TextEngine
from tests.helpers import checkpoints


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux gives NumPy huge pages")
def test_a_generous_limit_on_an_answer_takes_no_memory_until_it_is_used(tmp_path):
    folder = checkpoints.llama(tmp_path / "model", num_hidden_layers=12, max_position_embeddings=1 << 18)
    model = jiuzhang_cli.load(folder)
    model.generate(ids=[5, 6, 7], max_tokens=2)  # which loads the weights and the kernels
    before = system.resident_bytes()
    engine = TextEngine(model.text, "model", exact_sizes=True)
    engine.submit(jiuzhang_cli.TextRequest(ids=[5, 6, 7], max_tokens=200_000, ignore_eos=True))
    engine.step()
    assert engine.slots.decoding.caches.nbytes > 200_000_000
    assert system.resident_bytes() - before < 30_000_000


def test_the_last_four_prompts_are_kept_although_they_open_alike(llama):
    model = jiuzhang_cli.load(llama)
    prompts = [[5] * 20 + [token] * 80 for token in range(10, 14)]
    first, again = ([model.generate(ids=prompt, max_tokens=2, logprobs=2) for prompt in prompts] for _ in range(2))
    assert [result.shared_tokens for result in first] == [0, 20, 20, 20]
    assert [result.shared_tokens for result in again] == [98] * 4
    assert [result.logprobs for result in again] == [result.logprobs for result in first]
