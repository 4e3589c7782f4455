"""The cache behind a sliding window stops growing, and that changes no bit of any answer."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file

import jiuzhang_cli
from jiuzhang_cli.engine.builder import Builder, call
from jiuzhang_cli.engine.plan import PlanError
from jiuzhang_cli.inspection.benchmarks.contenders.ours import LoneSequence
from jiuzhang_cli.models.text import CacheRows, Sizes
from jiuzhang_cli.text.decoding import Decoding
from jiuzhang_cli.text.engine import TextEngine
from jiuzhang_cli.text.request import TextRequest
from tests.helpers import checkpoints
from tests.helpers.engines import finished, lone_ticket
from tests.helpers.gemma_checkpoints import gemma

# With runs of at most 64 tokens, each of these models has windows of three pages.
CHUNK = 64
PLACES = 192
TOKENS = random.Random(0).choices(range(7, checkpoints.VOCABULARY), k=400)


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    monkeypatch.setattr("jiuzhang_cli.text.sizing.CHUNK_TOKENS", CHUNK)


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    return checkpoints.llama(tmp_path_factory.mktemp("mistral"), **checkpoints.FAMILIES["mistral"])


@pytest.fixture(scope="module")
def gemma4(tmp_path_factory):
    return gemma(tmp_path_factory.mktemp("gemma"), "gemma 4 e2b")


def test_its_memory_does_not_follow_the_length(mistral):
    model = jiuzhang_cli.load(mistral).text
    sizes = [LoneSequence(model, CHUNK, positions).decoding.caches.nbytes for positions in (64, PLACES, 300, 1200)]
    assert 3 * sizes[0] == sizes[1] == sizes[2] == sizes[3]


@pytest.mark.parametrize(
    ("family", "options"),
    [("mistral", {}), ("mistral", {"backend": "reference"}), ("gemma4", {}), ("gemma4", {"quant": "q8"})],
    ids=str,
)
def test_a_window_gives_the_bits_of_a_whole_cache(request, family, options):
    def logits(decoding):
        sequence = decoding.pool.open()
        pieces = [TOKENS[:230], *([token] for token in TOKENS[230:252]), TOKENS[252:260], TOKENS[260:]]
        return np.stack([row.copy() for piece in pieces for row in decoding.read(sequence, piece)])

    model = jiuzhang_cli.load(request.getfixturevalue(family), **options).text
    window, whole = (Decoding(model, Sizes(CHUNK, 400, windows=windows)) for windows in (1, None))
    assert np.array_equal(logits(window), logits(whole))
    assert window.caches.nbytes < whole.caches.nbytes


def test_a_cache_that_drops_pages_is_read_only_through_its_window():
    plan = Builder("text", "text", tokens=1, rows=1)
    rows = plan.input("rows", "rows", 4, dtype="int64")
    keys = plan.state(plan.root.keys, "appended", 2, 1, 64, 4, window=20)
    mixed = call("cached_attention", plan.input("q", 1, "tokens", 4), keys, keys, rows, window=21)
    with pytest.raises(PlanError, match="window of 20"):
        plan.finish(mixed=mixed)


@pytest.mark.parametrize("family", ["mistral", "gemma4"])
def test_prefixes_are_shared_while_the_pool_holds_their_window(request, family):
    model = jiuzhang_cli.load(request.getfixturevalue(family)).text
    engine = TextEngine(model, "model", Sizes(CHUNK, 512, pages=16, windows=1))

    def shared(ids):
        request = TextRequest(ids=tuple(ids), max_tokens=4, ignore_eos=True, logprobs=2)
        (result,) = finished(engine, request)
        assert result.logprobs == lone_ticket(model, request).result().logprobs
        return result.shared_tokens

    prompts = [TOKENS[:100], TOKENS[:300], TOKENS[:290] + [5] * 30, TOKENS[:100] + [5] * 30]
    assert list(map(shared, prompts)) == [0, 100, 290, 0]


def test_lookahead_and_a_prompt_cache_change_nothing(jz, gemma4, reckless):
    command = ["gen-text", "-m", gemma4, "-n", 150, "--ignore-eos", "--logprobs", 1, "--json", "--ids"]
    expected = jz(*command, str(TOKENS[:200]), "--no-lookahead").json["logprobs"]
    assert jz(*command, str(TOKENS[:200])).json["logprobs"] == expected
    assert jz(*command, str(TOKENS), "--prompt-cache", "cache").code == 0
    cached = jz(*command, str(TOKENS[:200]), "--prompt-cache", "cache").json
    assert (cached["shared_tokens"], cached["logprobs"]) == (199, expected)


def test_attention_maps_follow_a_window(jz, mistral):
    assert jz("trace", "--attention", "a.safetensors", "gen-text", "-m", mistral, "--ids", TOKENS, "-n", 1).code == 0
    oracle = transformers.AutoModelForCausalLM.from_pretrained(
        mistral, dtype=torch.float32, attn_implementation="eager"
    )
    with torch.no_grad():
        expected = oracle(torch.tensor([TOKENS]), output_attentions=True).attentions[1][0].numpy()
    assert np.abs(load_file("a.safetensors")["model.layers.1.self_attn"] - expected).max() < 1e-5


def test_a_trace_shows_the_level_stop_and_agrees_with_one_of_whole_caches(jz, mistral, monkeypatch):
    command = ["gen-text", "-m", mistral, "--ids", TOKENS[:260], "-n", 2]
    assert jz("trace", "--stats", "--log", "window.jsonl", *command).code == 0
    keys = CacheRows.keys
    monkeypatch.setattr(CacheRows, "keys", lambda rows, window=None: keys(rows))
    assert jz("trace", "--stats", "--log", "whole.jsonl", *command).code == 0
    records = map(json.loads, Path("window.jsonl").read_text().splitlines())
    writes = [write for record in records for write in record.get("writes", ()) if write["role"] == "cache"][::4]
    assert [(write["shape"][2], write["dropped"]) for write in writes] == [
        (64, 0),
        (128, 0),
        (192, 0),
        (192, 64),
        (132, 128),
        (133, 128),
    ]
    assert writes[2]["level"] == writes[2]["capacity"]
    assert jz("trace", "diff", "window.jsonl", "whole.jsonl", "--json").json["largest_error"] == 0
    shifted = Path("window.jsonl").read_text().replace('"dropped": 128', '"dropped": 127').replace(", 133,", ", 134,")
    assert ", 134," in shifted
    Path("shifted.jsonl").write_text(shifted)
    assert jz("trace", "diff", "window.jsonl", "shifted.jsonl").code == 0
