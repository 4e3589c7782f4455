"""The thread that steps the server's text engine."""

import asyncio

import pytest

import jiuzhang_cli
from jiuzhang_cli.errors import JzError, ModelError, Shortfall, ignore_note
from jiuzhang_cli.server import text_worker
from jiuzhang_cli.server.job import Job
from jiuzhang_cli.server.refusals import error_body, status_of
from jiuzhang_cli.server.text_worker import TextWorker
from jiuzhang_cli.text.openai.calls import CHAT, COMPLETION, read_call


def test_requests_that_changed_weights_fail_are_not_kept(own_llama):
    worker = TextWorker(jiuzhang_cli.load(own_llama), 9, ignore_note)
    worker.start()
    (own_llama / "model.safetensors").touch()

    async def ask():
        job = Job(read_call(COMPLETION, {"prompt": [5, 6]}))
        worker.add(job)
        await job.finish()

    for _ in range(5):
        with pytest.raises(ModelError):
            asyncio.run(ask())
    assert len(worker.engine.tickets) <= 1  # the last may not have been dropped yet


def test_the_reply_that_holds_most_logprobs_is_the_one_to_fail(llama, monkeypatch):
    monkeypatch.setattr(text_worker, "MOST_LOGPROBS", 100)
    worker = TextWorker(jiuzhang_cli.load(llama), 9, ignore_note)
    worker.start()

    async def ask():
        bodies = [{"prompt": [5] * 45, "echo": True, "max_tokens": 0}, {"prompt": [5, 6], "max_tokens": 20}]
        large, small = (Job(read_call(COMPLETION, body | {"logprobs": 1})) for body in bodies)
        for job in (large, small):
            worker.add(job)
            await job.finish()
        return large.error, small.error

    large_error, small_error = asyncio.run(ask())
    assert "too many `logprobs`" in str(large_error) and small_error is None


def test_a_pool_that_holds_less_than_the_context_counts_as_the_context(llama, monkeypatch):
    sizes = text_worker.shared_sizes
    monkeypatch.setattr(text_worker, "shared_sizes", lambda *given: sizes(*given)._replace(positions=128, pages=2))
    worker = TextWorker(jiuzhang_cli.load(llama), 9, ignore_note)
    worker.start()

    async def ask(prompt_tokens, max_tokens):
        job = Job(read_call(COMPLETION, {"prompt": [5] * prompt_tokens, "max_tokens": max_tokens, "ignore_eos": True}))
        worker.add(job)
        try:
            await job.finish()
        except JzError as error:
            return status_of(error), error_body(error)["error"]["code"], "128 tokens" in str(error)
        result = job.tickets[0].result()
        return result.finish_reason, len(result.token_ids)

    assert asyncio.run(ask(129, 1)) == (400, "context_length_exceeded", True)
    assert asyncio.run(ask(120, 50)) == (400, None, True)
    assert asyncio.run(ask(120, -1)) == ("context", 9)
    assert asyncio.run(ask(128, -1)) == ("context", 1)


def test_memory_that_the_server_lacks_is_not_the_clients_fault(llama, monkeypatch):
    worker = TextWorker(jiuzhang_cli.load(llama), 9, ignore_note)
    worker.start()

    def run(feeds, name):
        raise Shortfall("This run needs more memory.")

    async def ask():
        job = Job(read_call(COMPLETION, {"prompt": [5, 6]}))
        worker.add(job)
        await job.finish()

    monkeypatch.setattr(worker.engine.decoding, "run", run)
    with pytest.raises(JzError, match="more memory") as caught:
        asyncio.run(ask())
    assert (status_of(caught.value), error_body(caught.value)["error"]["type"]) == (500, "server_error")


def test_each_prompt_is_tokenised_once_for_all_its_answers(llama, monkeypatch):
    worker = TextWorker(jiuzhang_cli.load(llama), 9, ignore_note)
    worker.start()
    text = worker.model.text
    tokenise = text.prompt
    tokenised = []
    monkeypatch.setattr(text, "prompt", lambda request, *seed: tokenised.append(request.prompt) or tokenise(request))

    async def ask():
        job = Job(read_call(COMPLETION, {"prompt": ["ice", "pond"], "n": 3, "max_tokens": 1}))
        worker.add(job)
        await job.finish()
        return [ticket.answer.prompt_ids for ticket in job.tickets]

    assert asyncio.run(ask()) == [text.tokenizer.encode(prompt) for prompt in ["ice"] * 3 + ["pond"] * 3]
    assert tokenised == ["ice", "pond"]


def test_a_chat_is_checked_once_for_all_its_answers():
    body = {"messages": [{"role": "user", "content": "Why?"}], "n": 3}
    first, *others = read_call(CHAT, body | {"seed": 7}).requests()
    assert [(other.seed, other.messages is first.messages) for other in (first, *others)] == [
        (seed, True) for seed in (7, 8, 9)
    ]
    assert {request.seed for request in read_call(CHAT, body).requests()} == {None}
    with pytest.raises(JzError, match="`seed`"):
        read_call(CHAT, body | {"seed": 2**63}).requests()
