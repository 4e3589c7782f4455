"""Prefixes that are shared although the model's state cannot be rewound."""

import random
from unittest.mock import Mock

import pytest

import jiuzhang_cli
from jiuzhang_cli import TextRequest
from jiuzhang_cli.errors import RunError
from jiuzhang_cli.text.conversation import Conversation
from jiuzhang_cli.text.engine import TextEngine
from tests.helpers import checkpoints, qwen_checkpoints

ANSWER = {"max_tokens": 3, "ignore_eos": True, "logprobs": 2}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return jiuzhang_cli.load(qwen_checkpoints.qwen(tmp_path_factory.mktemp("hybrid"), "qwen3_5")).text


def ids(count, seed):
    return tuple(random.Random(seed).choices(range(20, checkpoints.VOCABULARY), k=count))


def finished(engine, requests):
    tickets = [engine.submit(request) for request in requests]
    while not engine.is_idle:
        engine.step()
    return [ticket.result for ticket in tickets]


def shared_tokens(engine, *requests):
    """The requests run together, and each must have the bits that it has alone."""
    results = finished(engine, requests)
    for request, result in zip(requests, results, strict=True):
        (alone,) = finished(TextEngine(engine.model, "alone", exact_sizes=True), [request])
        assert result.logprobs == alone.logprobs
    return [result.shared_tokens for result in results]


def in_turn(model, slots, prompts):
    engine = TextEngine(model, "model", slots, fewest_positions=1024)
    return [shared_tokens(engine, TextRequest(ids=prompt, **ANSWER))[0] for prompt in prompts]


def test_a_next_turn_goes_on_from_near_the_end_of_the_last_prompt(model):
    first = ids(300, 1)
    second = first[:-4] + ids(100, 2)
    third = second[:-4] + ids(20, 3)
    assert in_turn(model, 2, [first, second, second, third]) == [0, 292, 388, 388]
    assert in_turn(model, 1, [first, second]) == [0, 0]


def test_instructions_are_kept_once_two_prompts_have_shared_them(model):
    instructions = ids(100, 1)
    prompts = [instructions + ending for ending in (ids(20, 2), ids(30, 3), ids(30, 3)[:3] + ids(15, 4), ids(12, 5))]
    assert in_turn(model, 4, prompts) == [0, 0, 100, 100]


def test_a_bookmark_after_a_picture_stands_in_for_it(model, tmp_path):
    engine = TextEngine(model, "model", 2, fewest_positions=1024)
    pictures = [qwen_checkpoints.noise_picture(tmp_path / f"{width}.png", width, 64) for width in (64, 65)]
    same, other = (TextRequest(prompt="Why? " * 100, image=(picture,), **ANSWER) for picture in pictures)
    length = len(model.prompt_ids(same))
    assert [shared_tokens(engine, request) for request in (same, same, other)] == [[0], [length - 8], [0]]


@pytest.mark.parametrize("seed", range(2))
def test_prompts_that_branch_at_random_have_the_bits_of_lone_runs(model, seed):
    chance = random.Random(seed)
    engine = TextEngine(model, "model", 4, fewest_positions=1024)
    prompts = [ids(270, seed)]
    shared = []
    for _ in range(6):
        for _ in range(3):
            parent = chance.choice(prompts[-4:])
            kept = chance.choice([len(parent), len(parent) - chance.randrange(10), chance.randrange(len(parent))])
            prompts.append(parent[: max(kept, 1)] + ids(chance.choice([0, 1, 9, 70]), chance.random()))
        together = prompts[-chance.randint(1, 3) :]
        shared += shared_tokens(engine, *(TextRequest(ids=prompt, **ANSWER) for prompt in together))
    assert any(shared)


def test_a_request_that_fails_leaves_no_bookmark(model):
    engine = TextEngine(model, "model", 2, fewest_positions=1024)
    ticket = engine.submit(TextRequest(ids=ids(300, 1), **ANSWER))
    ticket.answer.sampler.choose = Mock(side_effect=RunError("NaN"))
    engine.step()
    assert ticket.error and not any(
        state.buffer.numpy().any() for state in engine.slots.decoding.caches.states.values()
    )


def test_a_chat_does_not_read_its_earlier_turns_again(model):
    conversation = Conversation(model, "model", TextRequest(system="Ponds. " * 60, max_tokens=4))
    tickets = []
    submit = conversation.engine.submit
    conversation.engine.submit = lambda request: tickets.append(submit(request)) or tickets[-1]
    for question in ("Why?", "And then?"):
        conversation.ask(question, lambda text: None)
    assert tickets[1].shared_tokens >= len(tickets[0].answer.prompt_ids) - 8
