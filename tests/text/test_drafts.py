"""Whatever guesses ahead, and however well, every token and log-probability stays the same."""

import json
import random
from pathlib import Path

import pytest

import jiuzhang_cli
from jiuzhang_cli import TextRequest
from jiuzhang_cli.checkpoints.sources.source import ALIASES
from jiuzhang_cli.models.text import Sizes
from jiuzhang_cli.text import drafting
from jiuzhang_cli.text.engine import TextEngine
from jiuzhang_cli.text.lookahead import Guess
from jiuzhang_cli.text.sizing import shared_sizes
from tests.helpers import checkpoints, qwen_checkpoints
from tests.helpers.engines import (
    check_pages,
    finished,
    lone_ticket,
    plain_runs,
    requests_of_every_way,
    run_together,
    steered_requests,
)

KINDS = ["plain", "window", "recurrent"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    new = tmp_path_factory.mktemp
    return {
        "plain": checkpoints.llama(new("plain")),
        "window": checkpoints.llama(new("window"), **checkpoints.FAMILIES["mistral"]),
        "recurrent": qwen_checkpoints.qwen(new("hybrid"), "qwen3_5_moe"),
    }


@pytest.fixture
def faithful(reckless, monkeypatch):
    """Have a draft model make every guess, unrounded, so that one which drafts for itself is always right."""
    monkeypatch.setattr("jiuzhang_cli.text.model.packed_specs", lambda *_: {})
    monkeypatch.setattr("jiuzhang_cli.text.lookahead.WINNING_HIT_RATE", 2)


@pytest.mark.parametrize("drafter", ["lookup", "itself", "another"])
@pytest.mark.parametrize("kind", KINDS)
def test_each_drafter_leaves_the_bits_as_they_were_and_leaks_no_page(folders, faithful, kind, drafter):
    draft = {"lookup": "none", "itself": folders[kind], "another": folders[KINDS[KINDS.index(kind) - 1]]}[drafter]
    model = jiuzhang_cli.load(folders[kind], draft=str(draft)).text
    requests = [*requests_of_every_way(random.Random(f"{kind} {drafter}"))]
    results = run_together(model, requests, plain_runs(model, requests))
    assert 0 < sum(result.accepted for result in results) <= sum(result.drafted for result in results)
    if drafter == "itself":  # so it must have drawn the answer's random numbers, and kept to its schema
        assert all(result.accepted >= result.drafted - 1 > 0 for result in results)  # an ending is not fed back
    else:
        assert any(result.accepted < result.drafted for result in results)


@pytest.mark.parametrize("kind", ["plain", "recurrent"])
def test_a_draft_model_follows_penalties_and_biases_and_keeps_the_bits_under_edits(folders, faithful, kind):
    model = jiuzhang_cli.load(folders[kind], draft=str(folders[kind])).text
    requests = steered_requests(random.Random(kind))
    *steered, edited = run_together(model, requests, plain_runs(model, requests))
    assert all(result.accepted >= result.drafted - 1 > 0 for result in steered)
    assert 0 < edited.accepted < edited.drafted  # the draft is not edited


@pytest.mark.parametrize("right_share", [0, 0.7, 1])
@pytest.mark.parametrize("kind", KINDS)
def test_forced_right_and_wrong_guesses_leave_the_bits_as_they_were(folders, reckless, monkeypatch, kind, right_share):
    chance = random.Random(f"{kind} {right_share}")
    model = jiuzhang_cli.load(folders[kind]).text
    requests = [*requests_of_every_way(chance)]
    plain = plain_runs(model, requests)
    truths = {(*ticket.answer.prompt_ids,): ticket.answer.ids for ticket in plain}

    class Forced(drafting.Lookup):
        def chance(self):
            return 1

        def propose(self):
            for token in truths[(*self.ids[: self.known],)][len(self.ids) : -1]:
                yield Guess(token if chance.random() < right_share else token ^ 1, 1)

    monkeypatch.setattr(drafting, "Lookup", Forced)
    results = run_together(model, requests, plain)
    share = sum(result.accepted for result in results) / sum(result.drafted for result in results)
    assert share == right_share if right_share in (0, 1) else 0 < share < right_share


@pytest.mark.parametrize("kind", KINDS)
def test_a_draft_model_takes_back_its_wrong_guesses(folders, faithful, monkeypatch, kind):
    """A model that drafts for itself is wrong only where it is made to be, so long as its cache stays true."""
    model = jiuzhang_cli.load(folders[kind], draft=str(folders[kind])).text
    request = TextRequest(ids=(5, 6, 7), max_tokens=150, ignore_eos=True, logprobs=1)
    (plain,) = plain_runs(model, [request])
    chance = random.Random(0)
    first_guesses = []

    class Misled(drafting.Foresight):
        def __init__(self, answer):
            super().__init__(answer)
            self.truth = [plain.answer.ids[len(answer.ids)]]

        def choose(self, logits):
            token, confidence = super().choose(logits)
            if self.truth:
                first_guesses.append(token == self.truth.pop())
            return token ^ (chance.random() < 0.3), confidence

    monkeypatch.setattr(drafting, "Foresight", Misled)
    (result,) = run_together(model, [request], [plain])
    assert 0 < result.accepted < result.drafted
    assert len(first_guesses) > 20 and all(first_guesses)


def test_a_draft_follows_a_text_that_outgrows_the_pool(folders, reckless):
    model = jiuzhang_cli.load(folders["plain"], draft=str(folders["plain"])).text
    engine = TextEngine(model, "model", Sizes(64, 128, rows=2, logit_tokens=8, pages=2))
    for length in (3, 200, 3):
        request = TextRequest(ids=tuple(range(20, 20 + length)), max_tokens=40, ignore_eos=True, logprobs=1)
        (result,) = finished(engine, request)
        assert result.logprobs == plain_runs(model, [request])[0].result().logprobs
        assert result.accepted > 25
        check_pages(engine)


def test_a_draft_that_was_slow_for_a_moment_is_tried_again(folders):
    model = jiuzhang_cli.load(folders["plain"], draft=str(folders["plain"])).text
    lookahead = TextEngine(model, "model", Sizes(8, 64, logit_tokens=8)).lookahead
    lookahead.load()
    usual = lookahead.model.cost
    for _ in range(5):
        lookahead.model.note_guess(0.5)
        lookahead.costs.note_pass(1, 0.05, 1, 0)
    assert lookahead.model.cost == pytest.approx(10)
    for _ in range(1000):  # at that cost it makes no guess, so nothing times it again
        lookahead.costs.note_pass(1, 0.05, 1, 0)
    assert lookahead.model.cost == usual


def test_a_draft_that_cannot_guess_is_soon_left_alone(folders):
    model = jiuzhang_cli.load(folders["plain"], draft=str(folders["window"]))
    assert model.generate(ids=[5, 6], max_tokens=300, ignore_eos=True, temperature=5, top_k=2, seed=0).drafted < 40


def test_a_model_that_streams_its_weights_leaves_room_for_its_draft(reckless, tmp_path):
    large = checkpoints.llama(tmp_path / "large", num_hidden_layers=24, intermediate_size=8192)
    small = checkpoints.llama(tmp_path / "small", intermediate_size=8190)
    model = jiuzhang_cli.load(large, draft=str(small)).text
    budget = model.session.weights.budget
    budget.total = budget.starting_bytes + model.session.device.reserve_bytes + 80_000_000
    ticket = lone_ticket(model, TextRequest(ids=(5, 6, 7), max_tokens=32, ignore_eos=True))
    assert model.session.weights.cache.residency.way == "streamed"
    assert ticket.result().drafted and all(budget.claims)


def test_another_vocabulary_is_refused(jz, folders, tmp_path):
    larger = checkpoints.llama(tmp_path / "larger", vocab_size=400)
    reordered = checkpoints.llama(tmp_path / "reordered")
    tokenizer = json.loads((reordered / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (reordered / "tokenizer.json").write_text(json.dumps(tokenizer))
    for other in (larger, reordered):
        refusal = jz("gen-text", "Hi", "-m", folders["plain"], "--draft", other)
        assert refusal.code == 2 and "another vocabulary" in refusal.stderr


def test_the_trace_and_the_json_show_drafts(jz, folders, reckless):
    command = ["gen-text", "--ids", "1,2,3", "-n", 40, "--ignore-eos", "-m", folders["plain"], "--json"]
    report = jz("trace", "--json", *command, "--draft", folders["plain"], "-o", "answer.json").json
    assert {"draft", "lookahead"} <= {stage["name"] for stage in report["stages"]}
    drafted = json.loads(Path("answer.json").read_text())
    plain = jz(*command, "--draft", folders["plain"], "--no-lookahead").json
    assert drafted["token_ids"] == plain["token_ids"]
    assert drafted["drafted"] >= drafted["accepted"] > 25
    assert plain["drafted"] == plain["accepted"] == 0


def test_a_drafts_files_are_guarded_like_the_models(jz, folders, tmp_path):
    weights = checkpoints.llama(tmp_path / "draft") / "model.safetensors"
    before = weights.read_bytes()
    refusal = jz("gen-text", "Hi", "-m", folders["plain"], "--draft", weights.parent, "-o", weights)
    assert refusal.code == 2 and weights.read_bytes() == before
    model = jiuzhang_cli.load(folders["plain"], draft=str(weights.parent))
    model.generate("Hi", max_tokens=40)
    weights.write_bytes(before[:100])
    with pytest.raises(jiuzhang_cli.ModelError, match="model.safetensors"):
        model.generate("Hi", max_tokens=40)


@pytest.fixture
def aliases(folders, monkeypatch):
    monkeypatch.setitem(ALIASES, "smollm2-1.7b", folders["plain"])
    monkeypatch.setitem(ALIASES, "smollm2", folders["plain"])


def test_an_aliass_draft_does_not_shorten_the_context_that_a_server_can_hold(aliases, monkeypatch, tmp_path):
    long = checkpoints.llama(tmp_path / "long", num_hidden_layers=12, max_position_embeddings=8192)
    monkeypatch.setitem(ALIASES, "smollm2-1.7b", long)

    def positions(draft):
        model = jiuzhang_cli.load("smollm2-1.7b", draft=draft).text
        budget = model.session.weights.budget
        budget.total = budget.starting_bytes + model.session.device.reserve_bytes + 30_000_000
        return shared_sizes(model, 1).positions

    assert 2048 < positions("auto") == positions("none") < 8192


def test_an_alias_brings_its_draft_unless_told_not_to(jz, aliases, reckless):
    command = ["gen-text", "--ids", "1,2,3", "-n", 40, "--ignore-eos", "-m", "smollm2-1.7b", "--json"]
    auto, none = jz(*command).json, jz(*command, "--draft", "none").json
    assert auto["token_ids"] == none["token_ids"] and auto["accepted"] > 25 > none["accepted"]


@pytest.mark.parametrize("draft", ["auto", "smollm2"])
def test_a_dry_run_counts_a_drafts_weights_and_caches(jz, aliases, reckless, draft):
    def memory(*trace_flags, draft=draft):
        command = ["gen-text", "--ids", "1,2,3", "-n", 40, "--ignore-eos", "-m", "smollm2-1.7b", "--draft", draft]
        report = jz("trace", "--json", *trace_flags, *command).json
        return report["weight_bytes"], report["cache_bytes"]

    weights, caches = memory("--dry-run")
    plain_weights, plain_caches = memory("--dry-run", draft="none")
    assert (weights, caches) == memory()
    assert weights > plain_weights and caches > plain_caches


def test_an_aliass_damaged_draft_costs_an_answer_only_a_note_and_fails_a_pull(jz, aliases, monkeypatch, tmp_path):
    assert jz("pull", "smollm2-1.7b").code == 0
    damaged = checkpoints.llama(tmp_path / "damaged")
    (damaged / "model.safetensors").write_bytes(b"cut short")
    monkeypatch.setitem(ALIASES, "smollm2", damaged)
    answered = jz("gen-text", "Hi", "-n", 40, "-m", "smollm2-1.7b")
    assert answered.code == 0 and "without a draft" in answered.stderr
    assert jz("pull", "smollm2-1.7b").code == 3
    assert jz("gen-text", "Hi", "-n", 40, "-m", "smollm2-1.7b", "--draft", damaged).code == 3


def test_an_aliass_draft_that_fails_as_it_runs_costs_only_a_note(jz, aliases, reckless, monkeypatch):
    run_stage = drafting.Decoding.run_stage

    def failing(self, stage, name, feeds, given):
        logits = run_stage(self, stage, name, feeds, given)
        if name == "draft" and feeds[0].sequence.length > 12:
            raise jiuzhang_cli.RunError("The draft broke.")
        return logits

    monkeypatch.setattr(drafting.Decoding, "run_stage", failing)
    command = ["gen-text", "--ids", "1,2,3", "-n", 40, "--ignore-eos", "-m", "smollm2-1.7b", "--logprobs", 1, "--json"]
    answered = jz(*command)
    assert answered.json["logprobs"] == jz(*command, "--no-lookahead").json["logprobs"]
    assert answered.stderr.count("without a draft model. The draft broke.") == 1
    named = jz(*command, "--draft", "smollm2")
    assert named.code and "The draft broke." in named.stderr


def test_an_aliass_draft_is_not_loaded_for_a_prompt_that_it_would_sit_out(aliases):
    engine = TextEngine(jiuzhang_cli.load("smollm2-1.7b").text, "model", Sizes(64, 512, logit_tokens=8))
    finished(engine, TextRequest(ids=(5,) * 400, max_tokens=32, ignore_eos=True))
    assert not engine.lookahead.model.is_loaded
    finished(engine, TextRequest(ids=(6,) * 4, max_tokens=32, ignore_eos=True))
    assert engine.lookahead.model.is_loaded


@pytest.mark.parametrize("way", [["-n", 8], ["-n", 40, "--no-lookahead"], ["--choice", "yes", "--choice", "no"]])
def test_an_answer_that_guesses_nothing_does_not_look_for_the_aliass_draft(jz, aliases, monkeypatch, way):
    opened = []
    open_draft = jiuzhang_cli.text.model._opened
    monkeypatch.setattr("jiuzhang_cli.text.model._opened", lambda *given: opened.append(given) or open_draft(*given))
    assert jz("gen-text", "Hi", "-m", "smollm2-1.7b", *way).code == 0
    assert not opened


def test_a_chat_says_the_same_with_a_draft(jz, folders, reckless):
    command = ["chat", "-m", folders["plain"], "--draft", folders["plain"], "-n", 40, "--temperature", 1, "--seed", 1]
    drafted = jz(*command, stdin=b"Why?\nAnd then?\n").text
    assert drafted.strip() and drafted == jz(*command, "--no-lookahead", stdin=b"Why?\nAnd then?\n").text


def test_a_draft_may_be_a_path_even_one_that_is_spelt_like_a_keyword(folders, reckless, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("none").symlink_to(folders["plain"])
    assert jiuzhang_cli.load(folders["plain"], draft=Path("none")).text.draft
    with pytest.raises(jiuzhang_cli.UsageError, match="`draft`"):
        jiuzhang_cli.load(folders["plain"], draft=True)


def test_a_draft_that_does_not_fit_gives_no_advice_about_quant(folders, tmp_path):
    packable = checkpoints.llama(tmp_path / "draft", hidden_size=192, intermediate_size=256, num_hidden_layers=1)
    model = jiuzhang_cli.load(folders["plain"], draft=packable).text
    assert model.draft.session.options.quant == "q8"
    model.session.weights.budget.total = 1
    with pytest.raises(jiuzhang_cli.JzError, match="Use a smaller `draft`, or `draft=none`.$"):
        lone_ticket(model, TextRequest(ids=(5, 6), max_tokens=32))
