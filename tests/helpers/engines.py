"""Driving the text engine and its decoder by hand."""

import numpy as np

from jiuzhang_cli.models.text import Sizes
from jiuzhang_cli.text.beginning import begin_answer
from jiuzhang_cli.text.decoding import Decoding
from jiuzhang_cli.text.engine import TextEngine
from jiuzhang_cli.text.sizing import lone_sizes


def logits_after_each(model, ids):
    decoding = Decoding(model, Sizes(len(ids), len(ids), logit_tokens=len(ids)))
    return np.stack([row.copy() for row in decoding.read(decoding.pool.open(), ids, wanted=len(ids))])


def finished(engine, *requests):
    """The results of requests that run together."""
    tickets = [engine.submit(request) for request in requests]
    while engine.tickets:
        engine.step()
    return [ticket.result() for ticket in tickets]


def lone_ticket(model, request, scores_prompt=False):
    """The request's ticket after it has run as the command runs it."""
    answer = begin_answer(model, request, scores_prompt)
    engine = TextEngine(model, "model", lone_sizes(answer), bookmarks=False)
    ticket = engine.enqueue(answer)
    list(engine.events(ticket))
    return ticket
