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
from jiuzhang_cli.engine import builder
from jiuzhang_cli.engine.builder import Builder, call
from jiuzhang_cli.engine.plan import PlanError
from jiuzhang_cli.text.capacity import Capacity
from jiuzhang_cli.text.engine import TextEngine
from jiuzhang_cli.text.request import TextRequest
from tests.helpers import checkpoints
from tests.helpers.gemma_checkpoints import gemma
from tests.helpers.text_parity import BACKENDS

# With runs of at most 64 tokens, each of these models has rings of 128 places.
CHUNK = 64
PLACES = 128
TOKENS = random.Random(0).choices(range(7, checkpoints.VOCABULARY), k=400)


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    monkeypatch.setattr("jiuzhang_cli.text.capacity.PREFILL_CHUNK", CHUNK)


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    return checkpoints.llama(tmp_path_factory.mktemp("mistral"), **checkpoints.FAMILIES["mistral"])


@pytest.fixture(scope="module")
def gemma4(tmp_path_factory):
    return gemma(tmp_path_factory.mktemp("gemma"), "gemma 4 e2b")


def decoding_of(folder, keeps_every_token=False, **options):
    capacity = Capacity(400, 400, checks_drafts=True, keeps_every_token=keeps_every_token)
    return jiuzhang_cli.load(folder, **options).text.load(capacity)


def test_its_memory_does_not_follow_the_length(mistral):
    model = jiuzhang_cli.load(mistral).text
    sizes = [model.load(Capacity(9, positions)).caches.nbytes for positions in (64, PLACES, 300, 1200)]
    assert 2 * sizes[0] == sizes[1] == sizes[2] == sizes[3]


@pytest.mark.parametrize(
    ("family", "options"),
    [("mistral", {}), ("mistral", {"backend": "reference"}), ("gemma4", {}), ("gemma4", {"quant": "q8"})],
    ids=str,
)
def test_a_ring_gives_the_bits_of_a_whole_cache(request, family, options):
    def logits(decoding):
        rows = [decoding.prefill(TOKENS[:230]).copy()]
        rows += [decoding.advance(token)[0].copy() for token in TOKENS[230:252]]
        rows += list(decoding.look_ahead(TOKENS[:8], 0).copy())  # across the end of the ring
        decoding.lengths[0] = 253
        return np.stack([*rows, *(decoding.advance(token)[0].copy() for token in TOKENS[253:290])])

    ring, whole = (decoding_of(request.getfixturevalue(family), keeps, **options) for keeps in (False, True))
    assert ring.caches.nbytes < whole.caches.nbytes
    assert np.array_equal(logits(ring), logits(whole))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("tried", [5, 150])
def test_tokens_that_are_only_tried_leave_no_mark(mistral, backend, tried):
    decoding = decoding_of(mistral, backend=backend)
    decoding.prefill(TOKENS[:200])
    outcomes = []
    for count in (1, tried, 1):
        with decoding.trying(0, count):
            outcomes.append([row.copy() for row in decoding.logits_after(TOKENS[:count], 0)][0])
    assert np.array_equal(outcomes[0], outcomes[2])


def test_a_rewind_goes_just_as_far_as_the_window_is_held(mistral):
    decoding = decoding_of(mistral)
    expected = decoding.prefill(TOKENS[:300]).copy()
    furthest = 300 - PLACES + 39
    with pytest.raises(PlanError, match="overwritten"):
        decoding.prefill(TOKENS[:300], known=furthest - 1)
    assert np.array_equal(decoding.prefill(TOKENS[:300], known=furthest), expected)
    assert np.array_equal(decoding.prefill(TOKENS[:300], known=0), expected)


def test_a_ring_is_read_only_through_its_window():
    plan = Builder("text", "text", tokens=1, positions=900, rows=1, slots=1, longest_run=8)
    rows = plan.input("rows", "rows", 2, dtype="int64")
    ring = plan.cache(plan.root.keys, 1, 4, window=20)
    mixed = call("cached_attention", plan.input("q", "rows", "tokens", 4), ring, ring, rows, window=21)
    with pytest.raises(PlanError, match="window of 20"):
        plan.finish(mixed=mixed)


@pytest.mark.parametrize("family", ["mistral", "gemma4"])
def test_prefixes_are_shared_while_the_ring_holds_their_window(request, family):
    model = jiuzhang_cli.load(request.getfixturevalue(family))
    engine = TextEngine(model.text, "model", most_slots=2, fewest_positions=512)

    def shared(*prompts):
        """The prompts run together."""
        requests = [TextRequest(ids=tuple(ids), max_tokens=4, ignore_eos=True, logprobs=2) for ids in prompts]
        tickets = [engine.submit(request) for request in requests]
        while not engine.is_idle:
            engine.step()
        for ticket, request in zip(tickets, requests, strict=True):
            alone = TextEngine(model.text, "model", exact_sizes=True)
            expected = alone.submit(request)
            while not alone.is_idle:
                alone.step()
            assert ticket.result.logprobs == expected.result.logprobs
        return [ticket.shared_tokens for ticket in tickets]

    assert shared(TOKENS[:100], TOKENS[:9] + TOKENS[:70]) == [0, 9]
    assert shared(TOKENS[:300], TOKENS[:290] + [5] * 30) == [100, 290]
    assert shared(TOKENS[:100] + [5] * 30) == [0]


def test_lookahead_and_a_prompt_cache_change_nothing(jz, gemma4, reckless):
    command = ["gen-text", "-m", gemma4, "-n", 150, "--ignore-eos", "--logprobs", 1, "--json", "--ids"]
    expected = jz(*command, str(TOKENS[:200]), "--no-lookahead").json["logprobs"]
    assert jz(*command, str(TOKENS[:200])).json["logprobs"] == expected
    assert jz(*command, str(TOKENS), "--prompt-cache", "cache").code == 0
    cached = jz(*command, str(TOKENS[:200]), "--prompt-cache", "cache").json
    assert (cached["shared_tokens"], cached["logprobs"]) == (198, expected)


def test_attention_maps_follow_a_ring(jz, mistral):
    assert jz("trace", "--attention", "a.safetensors", "gen-text", "-m", mistral, "--ids", TOKENS, "-n", 1).code == 0
    oracle = transformers.AutoModelForCausalLM.from_pretrained(
        mistral, dtype=torch.float32, attn_implementation="eager"
    )
    with torch.no_grad():
        expected = oracle(torch.tensor([TOKENS]), output_attentions=True).attentions[1][0].numpy()
    assert np.abs(load_file("a.safetensors")["model.layers.1.self_attn"] - expected).max() < 1e-5


def test_a_trace_shows_the_level_stop_and_agrees_with_one_of_whole_caches(jz, mistral, monkeypatch):
    command = ["gen-text", "-m", mistral, "--ids", TOKENS[:200], "-n", 2]
    assert jz("trace", "--stats", "--log", "ring.jsonl", *command).code == 0
    monkeypatch.setattr(builder, "ring_places", lambda window, longest_run: 1 << 20)
    assert jz("trace", "--stats", "--log", "whole.jsonl", *command).code == 0
    records = map(json.loads, Path("ring.jsonl").read_text().splitlines())
    writes = [write for record in records for write in record.get("writes", ()) if write["role"] == "cache"][::4]
    assert [(write["shape"][2], write["dropped"]) for write in writes] == [
        (64, 0),
        (128, 0),
        (128, 64),
        (128, 72),
        (128, 73),
    ]
    assert writes[-1]["level"] == writes[-1]["capacity"]
    assert jz("trace", "diff", "ring.jsonl", "whole.jsonl", "--json").json["largest_error"] == 0
