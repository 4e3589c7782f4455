"""`--prompt-cache` saves time, and never changes an answer or costs a file."""

import errno
import os
import random
from pathlib import Path

import pytest

from jiuzhang_cli.text import prompt_cache
from tests.helpers import checkpoints, qwen_checkpoints

DOCUMENT = list(range(10, 310))
CACHE = Path("document.cache")


@pytest.fixture
def shared(jz, own_llama):
    """Check that the answer has the bits of one with no cache, and give how many tokens came from the cache."""

    def run(ids, *options):
        command = ["gen-text", "-m", own_llama, "--ids", str(ids), "-n", 3, "--logprobs", 2, "--json", *options]
        found = jz(*command, "--prompt-cache", CACHE).json
        assert found["logprobs"] == jz(*command).json["logprobs"]
        return found["shared_tokens"]

    return run


def test_the_longest_shared_prefix_is_reused(shared):
    prompts = [DOCUMENT + [7, 8, 9], DOCUMENT + [7, 9, 9, 9], DOCUMENT + [7, 9, 9, 9], DOCUMENT[:128], DOCUMENT * 2]
    prompts += [DOCUMENT[:70] + [9] * 30, DOCUMENT[:20], DOCUMENT[:30], DOCUMENT, [5], [5]]
    assert [shared(prompt) for prompt in prompts] == [0, 301, 303, 127, 300, 70, 19, 29, 70, 0, 0]


def test_another_model_version_or_backend_rebuilds_it(shared, own_llama, monkeypatch):
    changes = [
        lambda: checkpoints.edit_weights(
            own_llama / "model.safetensors", lambda w: w["model.embed_tokens.weight"].neg_()
        ),
        lambda: checkpoints.edit_json(own_llama / "config.json", rms_norm_eps=0.01),
        lambda: monkeypatch.setattr(prompt_cache, "__version__", "99"),
    ]
    shared(DOCUMENT)
    for change in changes:
        change()
        assert [shared(DOCUMENT), shared(DOCUMENT)] == [0, 299]
    assert shared(DOCUMENT, "--backend", "reference") == 0


def test_damage_costs_only_what_follows_it(shared):
    shared(DOCUMENT)
    whole = CACHE.read_bytes()
    places = [len(prompt_cache.HEADING) + n for n in (0, 2, 10, 25)] + random.Random(0).sample(range(99, len(whole)), 4)
    for at in places:
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 64]) + whole[at + 1 :]):
            CACHE.write_bytes(damaged)
            assert shared(DOCUMENT) < 299
            assert CACHE.read_bytes() == whole


def test_a_recurrent_state_serves_later_questions(shared, tmp_path):
    model = ["-m", qwen_checkpoints.qwen(tmp_path / "hybrid", "qwen3_5")]
    questions = [[7] * 40, [7] * 40, [8] * 30, [9] * 30]
    assert [shared(DOCUMENT + question, *model) for question in questions] == [0, 320, 192, 256]


def test_only_its_owner_may_read_it(shared):
    shared(DOCUMENT)
    assert CACHE.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EACCES])
def test_a_file_that_cannot_be_written_costs_no_answer(jz, shared, own_llama, monkeypatch, code):
    shared(DOCUMENT[:100])
    opened = os.open

    def only_for_reading(path, flags, *arguments):
        if Path(path) == CACHE and flags != os.O_RDONLY:
            raise OSError(code, os.strerror(code))
        return opened(path, flags, *arguments)

    monkeypatch.setattr(os, "open", only_for_reading)
    monkeypatch.setattr(os, "access", lambda path, mode: Path(path) != CACHE)
    outcome = jz("gen-text", "-m", own_llama, "--ids", DOCUMENT, "-n", 3, "--json", "--prompt-cache", CACHE)
    assert outcome.json["shared_tokens"] == 100 and f"was not updated: {os.strerror(code)}" in outcome.stderr


def test_another_file_is_never_overwritten(jz, llama):
    command = ["gen-text", "hi", "-m", llama, "-n", 1, "--prompt-cache"]
    for content in (b"My notes", prompt_cache.HEADING[:5]):
        Path("notes.txt").write_bytes(content)
        jz(*command, "notes.txt").refuses(2, "not a prompt cache")
        assert Path("notes.txt").read_bytes() == content
    jz(*command, "same", "-o", "same").refuses(2, "same")
    jz(*command, "absent/cache").refuses(2, "absent")
    jz("gen-text", "--batch", "notes.txt", "-m", llama, "--prompt-cache", CACHE).refuses(2, "--prompt-cache")
