"""Qwen3.5's head and Gemma 4's assistant guess as transformers' do, and leave every answer as it was."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import jiuzhang_cli
from jiuzhang_cli import TextRequest
from jiuzhang_cli.models.text import Sizes
from jiuzhang_cli.text import heads
from jiuzhang_cli.text.engine import TextEngine
from jiuzhang_cli.text.sizing import shared_sizes
from tests.helpers import checkpoints, gemma_checkpoints, head_checkpoints, qwen_checkpoints, qwen_gguf
from tests.helpers.engines import (
    finished,
    lone_ticket,
    plain_runs,
    requests_of_every_way,
    run_together,
    steered_requests,
)
from tests.helpers.gguf_files import Type
from tests.helpers.imports import modules_after

QWENS = ["qwen3_5", "qwen3_5_moe"]
GEMMAS = ["gemma 4 e2b", "gemma 4 26b"]
ANSWER = ["gen-text", "--ids", "11,12,13", "-n", 40, "--ignore-eos", "--logprobs", 1, "--json"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Each model and its `draft`. As in the published ones, only the smaller Gemma's assistant has centroids."""
    new = tmp_path_factory.mktemp
    folders = {kind: (head_checkpoints.qwen_with_head(new("qwen"), kind), "auto") for kind in QWENS}
    for kind in GEMMAS:
        target = gemma_checkpoints.gemma(new("gemma"), kind)
        folders[kind] = target, head_checkpoints.assistant(new("assistant"), target, has_centroids="e2b" in kind)
    return folders


def as_gguf(model, draft, folder, matrix_type=Type.F32):
    if draft == "auto":
        return qwen_gguf.convert(model, folder / "model.gguf", matrix_type), draft
    files = {"model.gguf": model, "assistant.gguf": draft}
    return [gemma_checkpoints.as_gguf(original, folder / name, matrix_type) for name, original in files.items()]


def reference_for(model, draft):
    if draft == "auto":
        return head_checkpoints.mtp_reference(model)
    return head_checkpoints.assistant_reference(draft, model)


@pytest.fixture
def force(reckless, monkeypatch):
    """Make the heads guess the plain runs' tokens at some rate. Give a list that notes each guess."""

    def start(plain, right_share):
        truths = {(*ticket.answer.prompt_ids,): ticket.answer.ids for ticket in plain}
        chance = random.Random(0)
        seen = []

        class Forced(heads.Foresight):
            def __init__(self, answer):
                super().__init__(answer)
                self.truth, self.known, self.guesses = truths[(*answer.prompt_ids,)], len(answer.ids), []

            def choose(self, logits):
                seen.append((self.truth, self.known, [*self.guesses], logits))
                if self.known + len(self.guesses) + 1 >= len(self.truth):
                    return None
                super().choose(logits)
                self.guesses.append(self.truth[self.known + len(self.guesses)] ^ (chance.random() >= right_share))
                return self.guesses[-1], 1

        monkeypatch.setattr(heads, "Foresight", Forced)
        monkeypatch.setattr(heads.HeadDrafter, "chance", lambda self: 1)
        monkeypatch.setattr("jiuzhang_cli.text.lookahead.WINNING_HIT_RATE", 2)
        return seen

    return start


def assert_agree(seen, reference, count=30):
    """Compare a head's logits with transformers', which gives other centroids' tokens one less than the least."""
    assert len(seen) >= count
    for *given, logits in random.Random(0).sample(seen, count):
        expected = reference(*given)
        is_scored = logits != heads.UNSCORED
        found = np.where(is_scored, logits, logits[is_scored].min() - 1)
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("kind", QWENS + GEMMAS)
def test_answers_that_share_and_give_up_pages_keep_their_bits_and_get_transformers_guesses(folders, force, kind):
    folder, draft = folders[kind]
    model = jiuzhang_cli.load(folder, draft=str(draft)).text
    requests = [*requests_of_every_way(random.Random(kind), shared_tokens=70)]
    plain = plain_runs(model, requests)
    seen = force(plain, right_share=0.7)
    results = run_together(model, requests, plain)
    assert 0 < sum(result.accepted for result in results) < sum(result.drafted for result in results)
    assert any(result.shared_tokens for result in results)
    assert_agree(seen, reference_for(folder, draft))


@pytest.mark.parametrize("kind", [QWENS[0], GEMMAS[0]])
def test_a_head_keeps_the_bits_under_penalties_biases_and_edits(folders, force, kind):
    folder, draft = folders[kind]
    model = jiuzhang_cli.load(folder, draft=str(draft)).text
    requests = steered_requests(random.Random(kind))
    plain = plain_runs(model, requests)
    force(plain, right_share=0.7)
    assert all(0 < result.accepted < result.drafted for result in run_together(model, requests, plain))


@pytest.mark.parametrize("right_share", [0, 1])
@pytest.mark.parametrize("kind", [QWENS[0], GEMMAS[0]])
def test_a_quantised_model_keeps_its_bits_with_only_right_or_wrong_guesses(folders, force, tmp_path, kind, right_share):
    """Its caches are in float16, and the assistant, which is not quantised, must read them so."""
    folder, draft = folders[kind]
    file, _ = as_gguf(folder, draft, tmp_path, Type.Q8_0)
    model = jiuzhang_cli.load(file, draft=str(draft)).text
    requests = [*requests_of_every_way(random.Random(kind))][1:4]
    plain = plain_runs(model, requests)
    force(plain, right_share)
    results = run_together(model, requests, plain)
    assert sum(result.accepted for result in results) / sum(result.drafted for result in results) == right_share


@pytest.mark.parametrize(("kind", "backend"), [(QWENS[0], "reference"), (QWENS[1], "tuned"), (GEMMAS[1], "reference")])
def test_gguf_files_guess_as_their_originals(folders, force, tmp_path, kind, backend):
    """The prompt takes the head several runs to read, and the main model's windows drop pages."""
    file, draft = as_gguf(*folders[kind], tmp_path)
    model = jiuzhang_cli.load(file, draft=str(draft), backend=backend).text
    request = TextRequest(ids=tuple(random.Random(0).choices(range(20, 300), k=600)), max_tokens=32, ignore_eos=True)
    seen = force(plain_runs(model, [request]), right_share=0.9)
    assert lone_ticket(model, request).result().accepted
    assert_agree(seen, reference_for(*folders[kind]), count=4)


def test_a_head_scores_the_first_slices_and_those_that_the_text_uses(folders, force, monkeypatch):
    monkeypatch.setattr(heads, "SLICE_IDS", 48)
    monkeypatch.setattr(heads, "FIRST_SLICES", 1)
    assert heads.spans_for([3, 100, 150, 319, *[5] * 100], 320) == ((0, 48), (96, 192), (288, 320))
    assert heads.spans_for([319, *[5] * 300], 320) == ((0, 48),)
    with monkeypatch.context() as patched:
        patched.setattr(heads, "MOST_SLICES", 2)
        assert heads.spans_for([100, 200, 200, 319], 320) == ((0, 48), (192, 240))

    model = jiuzhang_cli.load(folders["qwen3_5"][0]).text
    request = TextRequest(ids=(3, 100, 319), max_tokens=32, ignore_eos=True)
    seen = force(plain_runs(model, [request]), right_share=1)
    lone_ticket(model, request)
    ids, known, guesses, logits = seen[0]
    is_scored = np.isin(np.arange(320) // 48, np.array(ids[:known]) // 48)
    assert not is_scored.all() and (is_scored == (logits != heads.UNSCORED)).all()
    expected = reference_for(*folders["qwen3_5"])(ids, known, guesses)
    np.testing.assert_allclose(logits[is_scored], expected[is_scored], rtol=0, atol=1e-3)


def test_a_prompt_cache_keeps_the_heads_keys_too(jz, folders, force):
    folder, _ = folders["qwen3_5"]
    ids = random.Random(0).choices(range(20, 300), k=150)
    request = TextRequest(ids=tuple(ids), max_tokens=32, ignore_eos=True)
    seen = force(plain_runs(jiuzhang_cli.load(folder).text, [request]), right_share=0.5)
    command = ["gen-text", "-m", folder, "--ids", ",".join(map(str, ids)), "--ignore-eos", "--json"]
    jz(*command, "-n", 1, "--prompt-cache", "cache")
    assert jz(*command, "-n", 32, "--prompt-cache", "cache").json["shared_tokens"] >= 128
    assert_agree(seen, reference_for(*folders["qwen3_5"]), count=5)


def test_a_head_sits_out_a_picture(jz, folders, reckless, tmp_path):
    model = jiuzhang_cli.load(folders["qwen3_5"][0])
    picture = qwen_checkpoints.noise_picture(tmp_path / "picture.png", 90, 60)
    request = {"image": [picture], "max_tokens": 32, "ignore_eos": True, "logprobs": 1}
    assert model.generate("What?", **request).logprobs == model.generate("What?", no_lookahead=True, **request).logprobs


@pytest.mark.parametrize("kind", [QWENS[0], GEMMAS[0]])
def test_a_head_that_cannot_guess_is_soon_left_alone(folders, monkeypatch, kind):
    folder, draft = folders[kind]
    guesses = []
    monkeypatch.setattr(heads.Head, "note_guess", guesses.append)
    monkeypatch.setattr(heads.Timings, "least", lambda *_: 0.0)  # the usual costs, and not this machine's
    jiuzhang_cli.load(folder, draft=str(draft)).generate(
        ids=[5, 6], max_tokens=300, ignore_eos=True, repetition_penalty=9
    )
    assert 0 < len(guesses) < 20


@pytest.mark.parametrize("kind", [QWENS[0], GEMMAS[0]])
def test_a_head_that_starts_badly_is_tried_again_and_then_used(folders, monkeypatch, kind):
    folder, draft = folders[kind]
    model = jiuzhang_cli.load(folder, draft=str(draft)).text
    request = TextRequest(ids=(5, 6), max_tokens=120, ignore_eos=True, repetition_penalty=100)
    truth = plain_runs(model, [request])[0].answer.ids

    class RightFromTheTenth(heads.Foresight):
        def __init__(self, answer):
            self.tokens = iter([token ^ (len(answer.ids) < 10) for token in truth[len(answer.ids) :]])

        def choose(self, logits):
            return next(self.tokens), 0.9

    monkeypatch.setattr(heads, "Foresight", RightFromTheTenth)
    monkeypatch.setattr("jiuzhang_cli.text.lookahead.Timings.least", lambda *_: 0)  # so it goes by the usual costs
    assert 50 < lone_ticket(model, request).result().accepted < 110


@pytest.mark.parametrize(("tokens", "trials"), [(32, 0), (125, 1), (170, 3)])
def test_a_quantised_head_is_loaded_and_tried_only_as_the_answer_can_afford(folders, monkeypatch, tokens, trials):
    guesses = []

    class Wrong(heads.Foresight):
        def choose(self, logits):
            guesses.append(len(engine.tickets[0].answer.token_ids))
            return 5, 0.01  # which the penalty keeps from coming again

    monkeypatch.setattr(heads, "Foresight", Wrong)
    monkeypatch.setattr("jiuzhang_cli.text.lookahead.Timings.least", lambda *_: 0)
    model = jiuzhang_cli.load(folders["qwen3_5"][0], quant="q8").text
    request = TextRequest(ids=(5, 6), max_tokens=tokens, ignore_eos=True, repetition_penalty=100)
    engine = TextEngine(model, "model", Sizes(64, 256, logit_tokens=8, states=9), bookmarks=False)
    finished(engine, request)
    assert len(guesses) == trials and all(written >= 60 for written in guesses)
    assert (engine.head is not None) == bool(trials)


@pytest.mark.parametrize("kind", [QWENS[0], GEMMAS[0]])
def test_a_trace_shows_a_head_and_a_dry_run_counts_it(jz, folders, kind):
    folder, draft = folders[kind]

    def traced(*trace_flags, flags=()):
        command = [*ANSWER, "-m", folder, "--draft", draft, *flags, "-o", "answer.json"]
        report = jz("trace", "--json", *trace_flags, *command).json
        return report, {stage["name"] for stage in report["stages"]}, json.loads(Path("answer.json").read_text())

    report, stages, answer = traced()
    plain_report, plain_stages, plain_answer = traced(flags=["--no-lookahead"])
    assert {"draft", "draft_logits"} <= stages and plain_stages == {"prefill", "decode"}
    assert answer["logprobs"] == plain_answer["logprobs"]
    dry = jz("trace", "--json", "--dry-run", *ANSWER[:-3], "-m", folder, "--draft", draft).json
    assert dry["weight_bytes"] == report["weight_bytes"] > plain_report["weight_bytes"]
    assert dry["cache_bytes"] == report["cache_bytes"]


@pytest.mark.parametrize("kind", [QWENS[0], GEMMAS[0]])
def test_a_head_needs_neither_torch_nor_numba(jz, folders, kind):
    command = [*ANSWER, "-m", folders[kind][0], "--draft", folders[kind][1]]
    assert jz(*command).code == 0  # which compiles any kernel that is not cached yet
    imported = modules_after(*command)
    assert "jiuzhang_cli.text.heads" in imported and not imported & {"torch", "numba"}


def test_a_head_that_nobody_named_gets_only_spare_memory(folders, reckless):
    sizes = Sizes(64, 1200, logit_tokens=8, states=9)
    model = jiuzhang_cli.load(folders["qwen3_5"][0]).text
    budget = model.session.weights.budget
    assert TextEngine(model, "model", sizes).head
    budget.total += 1000 - model.headroom(sizes).resident
    engine = TextEngine(model, "model", sizes)
    finished(engine, TextRequest(ids=(5, 6), max_tokens=32))
    assert not engine.head and model.session.weights.cache.residency.way == "resident"

    budget.total += 2_000_000
    without = jiuzhang_cli.load(folders["qwen3_5"][0], draft="none").text
    without.session.weights.budget = budget
    assert shared_sizes(model, 1).positions == shared_sizes(without, 1).positions


def test_an_assistant_claims_its_weights_and_not_the_caches_that_it_borrows(folders):
    folder, draft = folders["gemma 4 e2b"]
    claims = []
    for positions in (1000, 100_000):
        model = jiuzhang_cli.load(folder, draft=str(draft)).text
        TextEngine(model, "model", Sizes(64, positions))
        claims.append(model.session.weights.budget.claims[1])
    assert 0.9 * (draft / "model.safetensors").stat().st_size < claims[0] <= claims[1] < 2 * claims[0]


@pytest.mark.parametrize("damage", ["absent", "incomplete", "not finite"])
def test_a_missing_or_damaged_head_leaves_the_answer(jz, folders, tmp_path, damage):
    def change(weights):
        if damage == "not finite":
            weights["mtp.fc.weight"].fill_(torch.nan)
            return
        for name in [name for name in weights if name.startswith("mtp." if damage == "absent" else "mtp.norm")]:
            del weights[name]

    folder = shutil.copytree(folders["qwen3_5"][0], tmp_path / "model")
    checkpoints.edit_weights(folder / "model.safetensors", change)
    answered = jz(*ANSWER, "-m", folder)
    assert answered.json["logprobs"] == jz(*ANSWER, "-m", folder, "--no-lookahead").json["logprobs"]
    assert ("mtp.norm.weight" in answered.stderr) == (damage == "incomplete")


def test_an_assistant_that_cannot_serve_is_refused(jz, folders, tmp_path):
    target, assistant = folders["gemma 4 e2b"]
    jz(*ANSWER, "-m", assistant).refuses(3, "an assistant", "--draft")
    jz(*ANSWER, "-m", folders["qwen3_5"][0], "--draft", assistant).refuses(2, "no Gemma 4")
    jz(*ANSWER, "-m", folders["gemma 4 26b"][0], "--draft", assistant).refuses(2, "other sizes")
    damaged = shutil.copytree(assistant, tmp_path / "assistant")
    checkpoints.edit_weights(damaged / "model.safetensors", lambda w: w["masked_embedding.token_ordering"].add_(1))
    jz(*ANSWER, "-m", target, "--draft", damaged).refuses(3, "token_ordering")
