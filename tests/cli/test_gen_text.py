"""gen-text as scripts use it."""

import json
from pathlib import Path

import pytest
from tokenizers import Tokenizer, processors

from tests.helpers.checkpoints import edit_json


@pytest.fixture
def gen(jz, llama):
    return lambda *arguments, model=llama, **options: jz("gen-text", "-m", model, "-n", 12, *arguments, **options)


def prompt_of(outcome, folder):
    return Tokenizer.from_file(str(folder / "tokenizer.json")).decode(outcome.json["prompt_ids"], False)


def test_stdout_the_file_and_the_json_hold_the_same_text(gen):
    streamed, result = gen("hi"), gen("hi", "--json").json
    assert streamed.text.removesuffix("\n") == result["text"].removesuffix("\n") != ""
    assert "cut at 12 tokens" in streamed.stderr and gen("hi", "-q").stderr == ""
    assert gen("hi", "-o", "answer.txt").text == "" and Path("answer.txt").read_bytes() == streamed.stdout
    assert {"model", "text", "prompt_ids", "token_ids", "finish_reason", "seed", "timings"} <= set(result)


def test_the_template_gets_system_text_variables_and_users_text_as_text(gen, llama):
    outcome = gen("{{ 7*7 }} [b]池[/b]", "--system", "Be {brief}", "--template-arg", "hurry=true", "--json")
    turns = "<|im_start|>system\nBe {brief}<|im_end|>\n<|im_start|>user\n{{ 7*7 }} [b]池[/b]<|im_end|>\n"
    assert prompt_of(outcome, llama) == turns + "<|im_start|>assistant\nQuick: "
    assert prompt_of(gen("hi", "--template-arg", "hurry=False", "--json"), llama).endswith("assistant\n")


@pytest.mark.parametrize("saved", [b"one\ntwo", b"one\ntwo\n", b"\xef\xbb\xbfone\r\ntwo\r\n\r\n"])
def test_stdin_reads_as_the_argument_does(gen, saved):
    assert gen("--json", stdin=saved).json["prompt_ids"] == gen("one\ntwo", "--json").json["prompt_ids"]


@pytest.mark.parametrize("content", ["h\ni", [{"type": "text", "text": "h"}, {"type": "text", "text": "i"}]])
def test_messages_read_as_the_prompt_does(gen, content):
    text = json.dumps({"messages": [{"role": "user", "content": content}]}, indent=1)
    Path("chat.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert gen("--messages", "chat.json", "--json").json["prompt_ids"] == gen("h\ni", "--json").json["prompt_ids"]


def test_only_raw_text_gets_the_tokenizers_bos_and_nothing_is_truncated(gen, own_llama):
    tokenizer = Tokenizer.from_file(str(own_llama / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)])
    tokenizer.enable_truncation(3)
    tokenizer.save(str(own_llama / "tokenizer.json"))
    raw, chat = (gen("x y z w", "--json", *more, model=own_llama).json["prompt_ids"] for more in (["--raw"], []))
    assert raw[0] == 0 and len(raw) > 3 and 0 not in chat


def test_a_seed_fixes_the_text_and_is_reported(gen):
    first = gen("hi", "--temperature", 2, "--json").json
    assert gen("hi", "--temperature", 2, "--json", "--seed", first["seed"]).json["token_ids"] == first["token_ids"]
    assert gen("hi", "--temperature", 2, "--json", "--seed", first["seed"] + 1).json["token_ids"] != first["token_ids"]
    assert "Seed: 5" in gen("hi", "--top-k", 4, "--seed", 5).stderr


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_every_eos_ends_the_answer(gen, own_llama, file):
    ids = gen("hi", "--json").json["token_ids"]
    edit_json(own_llama / file, eos_token_id=[2, ids[3]])
    result = gen("hi", "--json", model=own_llama).json
    assert (result["token_ids"], result["finish_reason"]) == (ids[: ids.index(ids[3]) + 1], "eos")
    assert gen("hi", "--json", "--ignore-eos", model=own_llama).json["token_ids"] == ids


def test_a_stop_string_ends_the_answer(gen):
    text = gen("hi", "--json").json["text"]
    stop = next(text[i : i + 2] for i in range(2, len(text)) if text[i : i + 2].isprintable())
    result = gen("hi", "--json", f"--stop={stop}", "--stop", "never").json
    assert (result["text"], result["finish_reason"]) == (text.partition(stop)[0], "stop")


def test_the_context_bounds_the_answer_and_the_prompt(gen, own_llama):
    edit_json(own_llama / "config.json", max_position_embeddings=8)
    result = gen("--ids", "9,9,9,9,9", "--json", "-n", 10**12, model=own_llama).json
    assert (len(result["token_ids"]), result["finish_reason"]) == (3, "context")
    gen("--ids", "9," * 11, model=own_llama).refuses(2, "11 tokens", "context is 8")


def test_a_config_alone_runs_on_random_weights_and_says_so(gen, llama, tmp_path):
    (tmp_path / "config.json").write_bytes((llama / "config.json").read_bytes())
    outcome = gen("--ids", "1,2,3", "--random-weights", "--ignore-eos", model=tmp_path)
    assert len(outcome.text.split(",")) == 12 and "random" in outcome.stderr
    assert gen("--ids", "1", "--random-weights", "--json", model=tmp_path).json["random_weights"]
    gen("--ids", "1", model=tmp_path).refuses(3, "model.safetensors")


def test_the_model_can_come_from_the_environment_or_be_a_file(jz, gen, llama, monkeypatch):
    expected = gen("hi").text
    assert gen("hi", model=llama / "model.safetensors").text == expected
    monkeypatch.setenv("JZ_TEXT_MODEL", str(llama))
    assert jz("gen-text", "hi", "-n", 12).text == expected
