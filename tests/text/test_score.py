"""`jz score` and `--choice` against transformers."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import jiuzhang_cli
from jiuzhang_cli.checkpoints.tokenizers import tokenizer as tokenizing
from jiuzhang_cli.text.choices import shares
from tests.helpers import checkpoints
from tests.helpers.processes import results

TEXT = "Why do ponds freeze from the top? Ice floats, and 水 is densest at 4 °C.\n" * 9


def reference_logprobs(folder, ids):
    """Give a row for the token after each of the ids."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].double().log_softmax(-1).numpy()


def chosen(rows, ids):
    return rows[np.arange(len(ids)), ids]


def ids_of(folder, text):
    return transformers.AutoTokenizer.from_pretrained(folder)(text).input_ids


@pytest.mark.parametrize("backend", ["tuned", "reference"])
def test_each_tokens_logprob_is_transformers(jz, llama, backend):
    ids = ids_of(llama, TEXT)
    expected = chosen(reference_logprobs(llama, ids), ids[1:])
    found = jz("score", "-m", llama, "--json", "--backend", backend, stdin=TEXT.encode()).json
    assert (found["token_ids"], found["tokens"], found["windows"]) == (ids, len(ids) - 1, 1) and len(ids) > 300
    np.testing.assert_allclose(found["token_logprobs"], expected, atol=1e-4)
    assert found["perplexity"] == pytest.approx(np.exp(-expected.mean()), rel=1e-5)


def test_a_long_text_is_scored_in_the_stated_windows(llama):
    ids = ids_of(llama, TEXT)
    expected = []
    for start in range(0, len(ids) - 30, 70):
        window = ids[start : start + 100]
        expected += list(chosen(reference_logprobs(llama, window), window[1:]))[29 if start else 0 :]
    found = jiuzhang_cli.load(llama).score(TEXT, window=100, overlap=30)
    np.testing.assert_allclose(found.token_logprobs, expected, atol=1e-4)
    assert found.windows == len(range(0, len(ids) - 30, 70))


def test_a_reference_adds_kl_and_thresholds_gate(jz, llama, own_llama):
    checkpoints.edit_weights(own_llama / "model.safetensors", lambda weights: weights["model.norm.weight"][:9].zero_())
    ids = ids_of(llama, TEXT)
    exact, changed = (reference_logprobs(folder, ids[:-1]) for folder in (llama, own_llama))
    Path("text.txt").write_text(TEXT)
    command = ["score", "text.txt", "-m", own_llama, "--reference", llama]
    found = jz(*command, "--json").json
    assert found["kl"] == pytest.approx((np.exp(exact) * (exact - changed)).sum(1).mean(), rel=1e-4)
    assert found["top1_agreement"] == pytest.approx(np.mean(exact.argmax(1) == changed.argmax(1)))
    for flag, value in [("--max-kl", found["kl"]), ("--max-perplexity", found["perplexity"])]:
        assert jz(*command, flag, value * 1.01).code == 0
        failed = jz(*command, flag, value * 0.99)
        assert failed.code == 1 and flag in failed.stderr and b"Perplexity" in failed.stdout


@pytest.mark.parametrize(
    ("arguments", "text", "word"),
    [
        ([], "a", "two tokens"),
        (["--max-kl", 1], TEXT, "--reference"),
        (["--window", 10**6], TEXT, "context"),
        (["--window", 8, "--overlap", 8], TEXT, "--overlap"),
        (["--colour"], TEXT, "terminal"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_refusals(jz, llama, arguments, text, word):
    jz("score", "-m", llama, *arguments, stdin=text.encode()).refuses(2, word)


def test_a_nan_fails_the_gate(jz, own_llama):
    checkpoints.edit_weights(own_llama / "model.safetensors", lambda w: w["model.norm.weight"].fill_(float("nan")))
    jz("score", "-m", own_llama, "--max-perplexity", 1e9, stdin=TEXT.encode()).refuses(4, "NaN")


def test_a_text_tokenised_in_pieces_has_the_ids_of_the_whole(llama, monkeypatch):
    monkeypatch.setattr(tokenizing, "PIECE", 50)
    monkeypatch.setattr(tokenizing, "MARGIN", 40)
    tokenizer = jiuzhang_cli.load(llama).text.tokenizer
    parts = ["ponds", "freeze", " ", "  ", "\n", "'s", "水", "，", "123", "<|im_end|>", "x" * 120, "é"]
    for seed in range(40):
        text = "".join(random.Random(seed).choices(parts, k=150))
        pieces = list(tokenizing.ids_in_pieces(tokenizer, text))
        assert sum(pieces, []) == tokenizer.encode(text) and len(pieces) > 3


CHOICES = ["ponds", "freeze from the top, or so they say", "a red apple", "<|im_end|>"]


@pytest.mark.parametrize("options", [[], ["--no-lookahead"], ["--backend", "reference"]], ids=str)
def test_choice_probabilities_are_transformers(jz, own_llama, options):
    checkpoints.edit_weights(own_llama / "model.safetensors", lambda w: w["lm_head.weight"].mul_(0.3))
    flags = [f"--choice={text}" for text in CHOICES]
    found = jz("gen-text", "Why?", "-m", own_llama, *flags, *options, "--json").json
    tokenizer = transformers.AutoTokenizer.from_pretrained(own_llama)
    prompt = found["prompt_ids"]
    logprobs = []
    for text in CHOICES:
        ids = tokenizer(text, split_special_tokens=True).input_ids
        logprobs.append(chosen(reference_logprobs(own_llama, prompt + ids)[len(prompt) - 1 :], ids).sum())
    expected = torch.tensor(logprobs).softmax(0).numpy()
    np.testing.assert_allclose([choice["probability"] for choice in found["choices"]], expected, rtol=1e-3)
    assert [choice["text"] for choice in found["choices"]] == CHOICES
    assert (found["text"], found["finish_reason"]) == (CHOICES[expected.argmax()], "stop")
    assert jz("gen-text", "Why?", "-m", own_llama, *flags, *options).text == found["text"] + "\n"


def test_a_choice_that_starts_a_longer_one_does_not_count_its_chance():
    found = shares([(1,), (1, 2), (1, 2, 3), (4,)], np.log([0.5, 0.4, 0.1, 0.3]))
    assert found == pytest.approx(np.array([0.1, 0.3, 0.1, 0.3]) / 0.8)


def test_choices_in_a_batch_are_as_alone_and_disturb_no_other_row(jz, llama):
    rows = [{"prompt": "ponds" * n, "max_tokens": 40} | ({"choice": CHOICES} if n % 2 else {}) for n in range(1, 7)]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    found = results(jz("gen-text", "-m", llama, "--batch", "rows.jsonl").text)
    model = jiuzhang_cli.load(llama)
    alone = [model.generate(**row) for row in rows]
    assert [(row["text"], row.get("choices")) for row in found] == [(row.text, row.choices) for row in alone]


@pytest.mark.parametrize(
    ("arguments", "word"),
    [
        ([], "from 2"),
        (["--choice", "yes"], "same"),
        (["--choice", ""], "no tokens"),
        (["--choice", "no", "--temperature", 1], "--temperature"),
        (["--choice", "no", "--stop", "n"], "--stop"),
        (["--choice", "not on any account", "-n", 2], "-n"),
    ],
    ids=str,
)
def test_choices_that_cannot_work_are_refused(jz, llama, arguments, word):
    jz("gen-text", "Why?", "-m", llama, "--choice", "yes", *arguments).refuses(2, word)


def test_a_schema_may_be_typed_in_place(jz, llama):
    schema = ["--schema", '{"enum": ["pond", "lake"]}']
    assert json.loads(jz("gen-text", "Why?", "-m", llama, *schema).text) in ("pond", "lake")
    jz("gen-text", "Why?", "-m", llama, "--schema", "{enum: 1}").refuses(2, "--schema", "not valid JSON")
    Path("rows.txt").write_text("Why?\n")
    batch = ["gen-text", "-m", llama, "--batch", "rows.txt", "-o", "out.jsonl", "--resume"]
    assert jz(*batch, *schema).code == jz(*batch, *schema).code == 0
    jz(*batch, "--schema", '{"enum": ["sea"]}').refuses(2, "--schema changed")


def test_a_shortfall_names_an_option_that_scoring_has(jz, llama):
    jz("score", "-m", llama, "--max-memory", "1M", stdin=TEXT.encode()).refuses(4, "Lower --window")
