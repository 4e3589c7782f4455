"""Driving the text engine and its decoder by hand."""

from dataclasses import replace

import numpy as np

from jiuzhang_cli import TextRequest
from jiuzhang_cli.models.text import Sizes
from jiuzhang_cli.text.beginning import begin_answer
from jiuzhang_cli.text.decoding import Decoding
from jiuzhang_cli.text.drafting import ModelDrafter
from jiuzhang_cli.text.engine import TextEngine
from jiuzhang_cli.text.events import Finished
from jiuzhang_cli.text.sizing import lone_sizes

SCHEMA = {"type": "array", "items": {"enum": ["ponds", "freeze", 12.5, None]}, "minItems": 6, "maxItems": 8}
WAYS = [
    {},
    {"temperature": 0.7, "seed": 1},
    {"temperature": 1.5, "top_k": 5, "repetition_penalty": 1.3, "seed": 2},
    {"schema": SCHEMA},
    {"schema": SCHEMA, "temperature": 1, "seed": 3},
]


def logits_after_each(model, ids):
    decoding = Decoding(model, Sizes(len(ids), len(ids), logit_tokens=len(ids)))
    return np.stack([row.copy() for row in decoding.read(decoding.open(len(ids)), ids, wanted=len(ids))])


def finished(engine, *requests):
    """Run requests together, and give their results."""
    tickets = [engine.submit(request) for request in requests]
    while engine.tickets:
        engine.step()
    return [ticket.result() for ticket in tickets]


def lone_ticket(model, request, scores_prompt=False):
    """Run a request as the command does, and give its ticket."""
    answer = begin_answer(model, request, scores_prompt)
    engine = TextEngine(model, "model", lone_sizes(answer), bookmarks=False)
    ticket = engine.enqueue(answer)
    list(engine.events(ticket))
    return ticket


def said(ticket):
    """Its events, with the result cut down to what may not depend on other requests."""
    return [
        (event.result.text, event.result.finish_reason, event.result.choices) if isinstance(event, Finished) else event
        for event in ticket.events
    ]


def requests_of_every_way(chance, shared_tokens=None):
    start = chance.choices(range(20, 60), k=shared_tokens or chance.choice([3, 70]))
    for way in WAYS:
        prompt = (*start, *chance.choices(range(20, 60), k=chance.choice([1, 50, 140])))
        length = {"max_tokens": 120} if "schema" in way else {"max_tokens": 70, "ignore_eos": True}
        yield TextRequest(ids=prompt, logprobs=2, **length, **way)


def steered_requests(chance):
    """Make requests whose next token depends on what the answer already has, or on its position."""
    ways = [
        {"presence_penalty": 1.5, "frequency_penalty": 0.7},
        {"logit_bias": {"30": 4, "319": 3, "31": -100}, "frequency_penalty": 0.3, "temperature": 0.8, "seed": 4},
        {"edit": ["layers.0.residual[token=9:30]*=0.5"], "presence_penalty": 2},
    ]
    prompts = [tuple(chance.choices(range(20, 60), k=7)) for _ in ways]
    common = {"max_tokens": 48, "ignore_eos": True, "logprobs": 2}
    return [TextRequest(ids=prompt, **common, **way) for prompt, way in zip(prompts, ways, strict=True)]


def tickets_in_a_small_pool(model, requests):
    """Run the requests in a pool that is too small for them all, and give their tickets."""
    engine = TextEngine(model, "model", Sizes(70, 384, rows=3, logit_tokens=20, pages=9, windows=3, states=24))
    tickets = [engine.submit(request) for request in requests]
    while engine.tickets:
        engine.step()
        check_pages(engine)
    return tickets


def run_together(model, requests, plain):
    """Run the requests in a small pool, and compare each with its plain run."""
    tickets = tickets_in_a_small_pool(model, requests)
    assert [*map(said, tickets)] == [*map(said, plain)]
    return [ticket.result() for ticket in tickets]


def plain_runs(model, requests):
    return [lone_ticket(model, replace(request, no_lookahead=True)) for request in requests]


def check_pages(engine):
    """Check the engine's pool, and that of any draft model."""
    _check_pool(engine.decoding.pool, [ticket.sequence for ticket in engine.running])
    if engine.lookahead.model and engine.lookahead.model.decoding.is_loaded:
        drafters = [drafter for ticket in engine.tickets for drafter in ticket.drafters]
        sequences = [drafter.sequence for drafter in drafters if isinstance(drafter, ModelDrafter)]
        _check_pool(engine.lookahead.model.decoding.pool, sequences)


def _check_pool(pool, sequences):
    """Every page is free, idle or held, and held just by the sequences that say so."""
    for shelf in pool.shelves.values():
        held = [page for sequence in sequences for page in sequence.held[shelf].values()]
        assert sorted(shelf.holders.elements()) == sorted(held)
        assert sorted([*shelf.free, *shelf.idle, *shelf.holders]) == [*range(shelf.first_page, shelf.touched)]
        assert set(shelf.levels.ends) == {*shelf.idle, *shelf.holders} and shelf.touched <= shelf.levels.count
        assert set(shelf.labels) == {page for pages in shelf.following.values() for page in pages.values()}
