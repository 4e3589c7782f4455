"""One engine for every request: a result depends only on its request, nobody waits long, and no page leaks."""

import random
import sys

import pytest

import jiuzhang_cli
from jiuzhang_cli import TextRequest, system
from jiuzhang_cli.errors import Shortfall
from jiuzhang_cli.models.text import Sizes
from jiuzhang_cli.text import engine as engine_module
from jiuzhang_cli.text.conversation import Conversation
from jiuzhang_cli.text.engine import Pace, TextEngine
from jiuzhang_cli.text.events import Finished, Started, Token
from jiuzhang_cli.text.pages import KeyShelf
from jiuzhang_cli.text.sizing import shared_sizes
from tests.helpers import checkpoints, qwen_checkpoints
from tests.helpers.engines import check_pages, finished, lone_ticket, said
from tests.helpers.gemma_checkpoints import gemma
from tests.helpers.head_checkpoints import qwen_with_head
from tests.helpers.long_checkpoints import phi

ANSWER = {"max_tokens": 3, "ignore_eos": True, "logprobs": 2}
KINDS = ["plain", "window", "recurrent"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    new = tmp_path_factory.mktemp
    plain = checkpoints.llama(new("plain"), hidden_size=192)
    switching = phi(new("switching"))
    windows = gemma(new("gemma"), "gemma 4 e2b")
    return {
        "plain": jiuzhang_cli.load(plain).text,
        "quantised": jiuzhang_cli.load(plain, quant="q8").text,
        "window": jiuzhang_cli.load(checkpoints.llama(new("window"), **checkpoints.FAMILIES["mistral"])).text,
        "both": jiuzhang_cli.load(windows).text,
        "switching": jiuzhang_cli.load(switching, draft=str(switching)).text,
        "drafted": jiuzhang_cli.load(plain, draft=str(plain)).text,
        "headed": jiuzhang_cli.load(qwen_with_head(new("headed"), "qwen3_5")).text,
        "recurrent": jiuzhang_cli.load(qwen_checkpoints.qwen(new("hybrid"), "qwen3_5_moe")).text,
    }


def ids(count, seed):
    return tuple(random.Random(seed).choices(range(20, 60), k=count))


def roomy(model, answers=4, **options):
    return TextEngine(model, "model", shared_sizes(model, answers), **options)


def shared_tokens(engine, *prompts):
    """Run the prompts together, check that each has the bits that it has alone, and give what each shared."""
    requests = [prompt if isinstance(prompt, TextRequest) else TextRequest(ids=prompt, **ANSWER) for prompt in prompts]
    results = finished(engine, *requests)
    for request, result in zip(requests, results, strict=True):
        assert result.logprobs == lone_ticket(engine.model, request).result().logprobs
    return [result.shared_tokens for result in results]


def random_request(chance, texts):
    parent = chance.choice(texts[-5:])
    kept = chance.choice([len(parent), len(parent) - chance.randrange(10), chance.randrange(len(parent))])
    prompt = (parent[: max(kept, 1)] + ids(chance.choice([0, 1, 9, 70]), chance.random()))[:300]
    if chance.random() < 0.15:
        return TextRequest(ids=prompt, choice=("a", "a pond", "no ice at all"))
    sampling = chance.choice([{}, {"temperature": 1.5, "top_k": 3, "seed": 1}])
    return TextRequest(ids=prompt, max_tokens=chance.choice([1, 5, 40, 75]), ignore_eos=True, logprobs=2, **sampling)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", [*KINDS, "quantised", "both", "switching"])
def test_any_schedule_gives_the_bits_of_lone_runs_and_leaks_no_page(models, reckless, monkeypatch, kind, seed):
    chance = random.Random(f"{kind} {seed}")
    sizes = Sizes(
        tokens=70, positions=384, rows=4, logit_tokens=12, pages=7 + seed, windows=1 + seed, states=3 + 3 * seed
    )
    engine = TextEngine(models[kind], "model", sizes)
    sent_back = []
    make_room = engine._make_room

    def noting_who_is_sent_back(feeds):
        before = engine.running
        make_room(feeds)
        sent_back.extend(set(before) - set(engine.running))

    monkeypatch.setattr(engine, "_make_room", noting_who_is_sent_back)
    texts = [ids(150, seed)]
    growing = [TextRequest(ids=ids(55, n), max_tokens=80, ignore_eos=True, logprobs=2) for n in range(4)]
    asked = {engine.submit(request): (request, False) for request in growing}
    while len(asked) < 20 or engine.tickets:
        if len(asked) < 20 and chance.random() < 0.2:
            request = random_request(chance, texts)
            scores = not request.choice and chance.random() < 0.1
            asked[engine.submit(request, scores)] = request, scores
            texts.append(request.ids)
        if engine.tickets and chance.random() < 0.01:
            chance.choice(engine.tickets).cancel()
        news = engine.step()
        texts += [(*e.result.prompt_ids, *e.result.token_ids) for _, e in news if isinstance(e, Finished)]
        if engine.decoding.is_loaded:
            check_pages(engine)
    for ticket, (request, scores) in asked.items():
        alone = said(lone_ticket(engine.model, request, scores))
        assert said(ticket) == (alone[: len(ticket.events)] if ticket.is_cancelled else alone)
    assert not any(shelf.holders for shelf in engine.decoding.pool.shelves.values())
    assert any(ticket.shared_tokens for ticket in asked)
    assert sent_back or seed


@pytest.mark.parametrize("kind", [*KINDS, "drafted", "headed"])
def test_an_interrupt_anywhere_in_a_step_costs_no_other_request_anything(models, reckless, kind):
    engine = roomy(models[kind])
    requests = [TextRequest(ids=ids(length, 1), max_tokens=33, ignore_eos=True, logprobs=1) for length in (3, 70)]
    expected = [said(lone_ticket(engine.model, request)) for request in requests]
    finished(engine, *requests)
    chance = random.Random(0)

    def interrupt_at(line):
        def trace(frame, event, argument):
            nonlocal line
            if "jiuzhang_cli/text/" not in frame.f_code.co_filename:
                return None
            line -= event == "line"
            if line == 0:
                raise KeyboardInterrupt
            return trace

        return trace

    interrupts = 0
    for _ in range(4):
        tickets = [engine.submit(request) for request in requests]
        left = 25
        while engine.tickets:
            sys.settrace(interrupt_at(chance.randrange(1, 1500)) if left else None)
            try:
                engine.step()
            except KeyboardInterrupt:
                interrupts += 1
                left -= 1
            finally:
                sys.settrace(None)
        assert [said(ticket) for ticket in tickets] == expected
        engine.step()
        check_pages(engine)
    assert interrupts > 50


def test_a_generous_limit_waits_for_nobody_and_costs_no_prefix(models):
    engine = roomy(models["plain"])
    assert shared_tokens(engine, ids(200, 1)) == [0]
    running = engine.submit(TextRequest(ids=ids(9, 2), max_tokens=99, ignore_eos=True))
    engine.step()
    generous = engine.submit(TextRequest(ids=(5, 6), max_tokens=4096, ignore_eos=True))
    assert [ticket for ticket, event in engine.step() if isinstance(event, Token)] == [running, generous]
    engine.cancel_all()
    assert shared_tokens(engine, ids(200, 1)) == [199]


@pytest.mark.parametrize(
    "long", [{"ids": ids(1000, 1)}, {"ids": (5,), "choice": [f"no {n}" for n in range(99)]}], ids=len
)
def test_a_long_request_holds_up_others_for_one_chunk_and_is_cancelled_between_chunks(models, long):
    engine = TextEngine(models["plain"], "model", Sizes(64, 1100, rows=3, logit_tokens=8, pages=30))
    stream = engine.submit(TextRequest(ids=(7,), max_tokens=99, ignore_eos=True))
    slow = engine.submit(TextRequest(**long))
    for _ in range(3):
        engine.step()
    short = engine.submit(TextRequest(ids=(8, 9), max_tokens=1))
    for _ in range(2):
        engine.step()
    assert short.is_finished and len(stream.answer.token_ids) == 5 and not slow.is_finished
    slow.cancel()
    engine.step()
    assert engine.tickets == [stream]


def test_a_paced_chunk_follows_the_time_that_the_last_one_took():
    pace = Pace(0.2)
    pace.note(0, 0.01)
    found = []
    for seconds_a_token in (0.0005, 0.0005, 0.0005, 0.002, 0.1):
        pace.note(pace.tokens, pace.tokens * seconds_a_token)
        found.append(pace.tokens)
    assert found == [128, 256, 384, 96, 32]
    with_slow_weights = Pace(0.2)
    with_slow_weights.note(64, 10)
    assert with_slow_weights.tokens == 128


def test_prompts_that_arrive_together_read_their_common_start_once(models):
    engine = TextEngine(models["plain"], "model", Sizes(64, 512, rows=4, logit_tokens=4, pages=32))
    read = [330 - shared for shared in shared_tokens(engine, *(ids(320, 1) + (n,) * 10 for n in range(4)))]
    assert sum(read) <= 320 + 4 * 10 + 64


@pytest.mark.parametrize("kind", KINDS)
def test_an_answer_stays_cached_for_the_next_turn(models, kind):
    engine = roomy(models[kind], answers=1)
    (first,) = finished(engine, TextRequest(ids=ids(100, 1), max_tokens=40, ignore_eos=True))
    assert shared_tokens(engine, (*first.prompt_ids, *first.token_ids, *ids(9, 2))) == [139]


def test_the_last_four_prompts_are_kept_although_they_open_alike(models):
    engine = roomy(models["plain"])
    prompts = [(5,) * 20 + (token,) * 80 for token in range(10, 14)]
    assert [shared_tokens(engine, prompt)[0] for prompt in prompts * 2] == [0, 20, 20, 20, 99, 99, 99, 99]


@pytest.mark.parametrize("kind", KINDS)
def test_many_choices_cost_no_prefix(models, kind):
    engine = roomy(models[kind])
    shared_tokens(engine, ids(200, 1))
    kept = shared_tokens(engine, ids(200, 1))
    finished(engine, TextRequest(ids=(5, 6), choice=[f"{n} no" for n in range(60)]))
    assert shared_tokens(engine, ids(200, 1)) == kept != [0]


def test_idle_pages_do_not_pile_up(models):
    engine = roomy(models["plain"], answers=2)
    finished(engine, *(TextRequest(ids=ids(100, seed), max_tokens=1) for seed in range(30)))
    (shelf,) = engine.decoding.pool.shelves.values()
    assert shelf.touched == 3 * 2 < shelf.levels.count


def test_a_recurrent_state_is_kept_near_a_prompts_end_and_where_prompts_part(models):
    engine = roomy(models["recurrent"])
    first = ids(400, 1)
    prompts = [first, first[:-4] + ids(9, 2), first[:300] + ids(9, 3), first[:130] + ids(9, 4), first[:135] + ids(9, 5)]
    assert [shared_tokens(engine, prompt)[0] for prompt in prompts] == [0, 384, 256, 0, 128]


def test_keys_are_not_searched_where_no_state_was_kept(models, monkeypatch):
    engine = roomy(models["recurrent"])
    shared_tokens(engine, ids(600, 1))
    searched = []
    monkeypatch.setattr(KeyShelf, "needed_at", lambda shelf, length, matches: searched.append(length))
    pool = engine.decoding.pool
    assert pool.catch_up(pool.open(), ids(600, 1)[:400]) == 400 and not searched


def test_a_prefix_with_a_picture_is_shared_only_with_the_same_picture(models, tmp_path):
    engine = roomy(models["recurrent"])
    pictures = [qwen_checkpoints.noise_picture(tmp_path / f"{width}.png", width, 64) for width in (64, 65)]
    same, other = (TextRequest(prompt="Why? " * 100, image=(picture,), **ANSWER) for picture in pictures)
    bookmark = (len(engine.model.prompt_ids(same)) - 8) // 64 * 64
    assert [shared_tokens(engine, request) for request in (same, same, other)] == [[0], [bookmark], [0]]


def test_a_nan_fails_its_request_alone_and_is_never_shared(own_llama):
    def spoil(weights):
        weights["model.embed_tokens.weight"][77] = float("nan")

    checkpoints.edit_weights(own_llama / "model.safetensors", spoil)
    engine = roomy(jiuzhang_cli.load(own_llama).text)
    bad = engine.submit(TextRequest(ids=(*ids(100, 1), 77, 5), **ANSWER))
    assert shared_tokens(engine, ids(100, 1), (*ids(100, 1), 6, 6, 6)) == [0, 64]
    with pytest.raises(jiuzhang_cli.RunError, match="NaN"):
        bad.result()


def test_a_text_that_outgrows_the_pool_has_the_memory_to_itself_for_a_while(models):
    engine = TextEngine(models["plain"], "model", Sizes(64, 128, rows=3, logit_tokens=3, pages=4))
    lengths = [(20, 9), (129, 1), (20, 9), (100, 50), (20, 9)]
    shared_tokens(engine, *(TextRequest(ids=ids(n, 1), max_tokens=m, ignore_eos=True, logprobs=1) for n, m in lengths))
    shared_tokens(engine, ids(9, 2))
    assert engine.sizes == engine.usual_sizes


@pytest.mark.parametrize("kind", KINDS)
def test_a_short_answer_to_a_prompt_that_outgrows_the_pool_ends(models, kind):
    engine = TextEngine(models[kind], "model", Sizes(64, 128, rows=3, logit_tokens=3, pages=4, states=4))
    ticket = engine.submit(TextRequest(ids=ids(200, 1), **ANSWER))
    for _ in range(10):
        engine.step()
    assert ticket.is_finished and ticket.result().finish_reason == "length"


def test_where_nobody_may_wait_such_a_text_fails_alone(models):
    engine = TextEngine(models["plain"], "model", Sizes(64, 128, rows=3, logit_tokens=3, pages=2), pace=Pace(1))
    long_prompt, long_answer, short = (
        engine.submit(TextRequest(ids=ids(prompt, 1), max_tokens=answer, ignore_eos=True))
        for prompt, answer in [(129, 1), (100, 50), (100, 29)]
    )
    finished(engine)
    assert short.result().finish_reason == "length" and isinstance(long_answer.events[0], Started)
    for ticket in (long_prompt, long_answer):
        with pytest.raises(Shortfall, match="only 128 tokens"):
            ticket.result()


def test_a_text_that_fits_no_pool_costs_no_prefix(models, monkeypatch):
    engine = TextEngine(models["plain"], "model", Sizes(64, 128, rows=3, logit_tokens=3, pages=4))
    shared_tokens(engine, ids(100, 1))
    monkeypatch.setattr(engine.model, "fit", lambda sizes: None)
    with pytest.raises(Shortfall):
        finished(engine, TextRequest(ids=ids(200, 2), max_tokens=1))
    assert shared_tokens(engine, ids(100, 1)) == [99]


@pytest.mark.skipif(sys.platform != "linux", reason="the kernel's own figure for resident memory is read")
def test_a_pool_takes_memory_only_for_its_tokens(tmp_path):
    folder = checkpoints.llama(tmp_path / "model", num_hidden_layers=12, max_position_embeddings=1 << 17)
    model = jiuzhang_cli.load(folder)
    model.generate(ids=[5, 6, 7], max_tokens=2)  # which loads the weights and the kernels
    before = system.resident_bytes()
    engine = roomy(model.text, answers=16)
    finished(engine, *(TextRequest(ids=(5, n), max_tokens=3) for n in range(16)))
    assert engine.decoding.caches.nbytes > 200_000_000
    assert system.resident_bytes() - before < 30_000_000


@pytest.mark.parametrize("kind", KINDS)
def test_a_chat_does_not_read_its_earlier_turns_again(models, monkeypatch, kind):
    results = []
    result = engine_module.Ticket.result
    monkeypatch.setattr(engine_module.Ticket, "result", lambda ticket: results.append(result(ticket)) or results[-1])
    conversation = Conversation(models[kind], "model", TextRequest(system="Ponds. " * 60, max_tokens=4))
    for question in ("Why?", "And then?"):
        conversation.ask(question, lambda text: None)
    assert results[1].shared_tokens >= (len(results[0].prompt_ids) - 8) // 64 * 64 > 0
