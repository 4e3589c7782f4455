"""The Python API: the command's answers, from a model that stays loaded."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image
from tokenizers import Tokenizer

import jiuzhang_cli as api
from jiuzhang_cli.engine.scheduler import Scheduler
from jiuzhang_cli.inspection.benchmarks.contenders.ours import LoneSequence
from tests.helpers import checkpoints
from tests.helpers.engines import logits_after_each

LONG = list(range(10, 110))


@pytest.fixture
def model(llama):
    return api.load(llama)


def test_generate_stream_and_tokenize_agree_with_the_command(jz, llama, model):
    flags = ["-n", 9, "--temperature", 0.8, "--top-k", 40, "--seed", 3, "--system", "Be brief", "--logprobs", 2]
    expected = jz("gen-text", "hi", "-m", llama, "--json", *flags).json
    keywords = {"max_tokens": 9, "temperature": 0.8, "top_k": 40, "seed": 3, "system": "Be brief"}
    result = model.generate("hi", logprobs=2, **keywords)
    found = json.loads(json.dumps({name: getattr(result, name) for name in expected}))
    assert found | {"timings": None} == expected | {"timings": None}
    assert "".join(model.stream("hi", **keywords)) == result.text
    assert model.generate(api.TextRequest(prompt="hi", **keywords), max_tokens=2).token_ids == result.token_ids[:2]
    assert model.tokenize("a pond") == Tokenizer.from_file(str(llama / "tokenizer.json")).encode("a pond").ids


def test_draw_gives_the_commands_pictures(jz):
    assert jz("gen-image", "a red apple", "--seed", 1, "--count", 2, "-o", "a.png").code == 0
    result = api.load("sticker").draw("a red apple", seed=1, count=2)
    assert result.seeds == [1, 2]
    for index, picture in enumerate(result.images):
        saved = Image.open(f"a-{index}.png")
        assert np.array_equal(picture, saved) and picture.info["parameters"] == saved.info["parameters"]


def test_nothing_is_printed(llama, capfd):
    api.load(llama, random_weights=True).generate("hi", max_tokens=2)
    assert "knew none" in api.load("sticker").draw("xyzzy", steps=1).warnings[0]
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("keywords", "field"),
    [
        ({"temperature": -1}, "temperature"),
        ({"top_p": float("nan")}, "top_p"),
        ({"max_tokens": 1.5}, "max_tokens"),
        ({"max_tokens": True}, "max_tokens"),
        ({"stop": [""]}, "stop"),
        ({"raw": True, "system": "x"}, "raw"),
        ({"schema": {"const": object()}}, "schema"),
        ({"max_token": 3}, None),
    ],
)
def test_a_bad_request_is_refused_at_the_call_with_its_field(model, keywords, field):
    for call in (model.generate, model.stream):
        with pytest.raises(api.UsageError) as refusal:
            call("hi", **keywords)
        assert refusal.value.field == field and "--" not in str(refusal.value)


def test_bad_options_and_models_are_refused_at_the_load(llama, model, tmp_path):
    with pytest.raises(api.UsageError, match="`backend` must be one of tuned, reference"):
        api.load(llama, backend="refrence")
    with pytest.raises(api.ModelError):
        api.load(tmp_path)
    with pytest.raises(api.ModelError):
        model.draw("a frog")
    with pytest.raises(api.RunError, match="`max_memory`"):
        api.load(llama, max_memory="1kB").generate("hi")


def test_a_model_keeps_its_plans_and_prompts_between_calls(llama, model, monkeypatch):
    expected = api.load(llama).generate(ids=[*LONG, 7, 8, 9], max_tokens=4, logprobs=2)
    model.generate(ids=[*LONG, 5, 6], max_tokens=4)
    monkeypatch.setattr(Scheduler, "load", None)
    model.generate("something else", max_tokens=4)
    again = model.generate(ids=[*LONG, 7, 8, 9], max_tokens=4, logprobs=2)
    assert again.shared_tokens == len(LONG) and again.logprobs == expected.logprobs


def test_models_and_threads_do_not_disturb_each_other(llama, tmp_path):
    other = checkpoints.llama(tmp_path, kind="qwen3", hidden_size=64)
    models = [api.load(llama, threads=2), api.load(other, threads=1), api.load(other, quant="q8")]
    jobs = [(model, LONG[: 3 + 17 * n]) for n in range(6) for model in models]

    def answer(job):
        return job[0].generate(ids=job[1], max_tokens=20, ignore_eos=True, logprobs=1).logprobs

    alone = list(map(answer, jobs))
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(answer, jobs * 2)) == alone * 2


def test_streams_interleave_and_a_dropped_one_frees_its_slot(model):
    prompts = ["a", "b", "c", "d", "e"]
    alone = [model.generate(prompt, max_tokens=12).text for prompt in prompts]
    streams = [model.stream(prompt, max_tokens=12) for prompt in prompts]
    firsts = [next(stream) for stream in streams]
    assert [first + "".join(stream) for first, stream in zip(firsts, streams, strict=True)] == alone
    next(model.stream("a", ignore_eos=True))
    model.stream("b", ignore_eos=True)
    model.generate("c", max_tokens=1)
    assert not model._engine.tickets


def test_weights_overwritten_under_a_loaded_model_are_noticed(own_llama):
    model = api.load(own_llama)
    model.generate("hi", max_tokens=1)
    with (own_llama / "model.safetensors").open("r+b") as file:
        file.seek(-2, 2)
        file.write(b"\1\1")
    with pytest.raises(api.ModelError, match="overwritten"):
        model.generate("hi", max_tokens=1)


def test_logits_after_each_token_are_those_of_each_prefix(model):
    positions = [0, 3, 4, 5, 40, 99]
    expected = [LoneSequence(model.text, at + 1, at + 1).feed(LONG[: at + 1]) for at in positions]
    assert np.array_equal(logits_after_each(model.text, LONG)[positions], expected)


@pytest.mark.parametrize("arguments", [[None], ["sticker", {"threads": 1}]], ids=str)
def test_a_load_of_the_wrong_types_is_a_usage_error(arguments):
    with pytest.raises(api.UsageError, match="name or path"):
        api.load(*arguments)
