"""Each key of a generation config gives transformers' tokens, or is refused by name."""

import json

import pytest
import torch
import transformers

from tests.helpers.checkpoints import edit_json

PROMPT = [9, 10, 11, 9, 10]
TOKENS = 24


@pytest.fixture
def gen(jz, own_llama):
    return lambda *more: jz("gen-text", "-m", own_llama, "--ids", str(PROMPT), "-n", TOKENS, "--json", *more)


def reference_tokens(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model.generate(torch.tensor([PROMPT]), max_new_tokens=TOKENS)[0, len(PROMPT) :].tolist()


# Each gives settings that change the `usual` answer.
SETTINGS = {
    "no_repeat_ngram_size": lambda usual: {"no_repeat_ngram_size": 1},
    "repeated pairs": lambda usual: {"no_repeat_ngram_size": 2, "repetition_penalty": 0.2},
    "suppress_tokens": lambda usual: {"suppress_tokens": usual[1:3]},
    "begin_suppress_tokens": lambda usual: {"begin_suppress_tokens": usual[:2]},
    "bad_words_ids": lambda usual: {"bad_words_ids": [usual[2:5], [usual[7]], [2]]},
    "min_length": lambda usual: {"eos_token_id": usual[2], "min_length": len(PROMPT) + 3},
    "min_length just met": lambda usual: {"eos_token_id": usual[2], "min_length": len(PROMPT) + 2},
    "min_new_tokens": lambda usual: {"eos_token_id": usual[2], "min_new_tokens": 3},
}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_gives_transformers_tokens(gen, own_llama, name):
    usual = gen().json["token_ids"]
    edit_json(own_llama / "generation_config.json", **SETTINGS[name](usual))
    assert gen().json["token_ids"] == reference_tokens(own_llama) != usual


def test_an_old_checkpoints_settings_are_in_its_config(gen, own_llama):
    usual = gen().json["token_ids"]
    (own_llama / "generation_config.json").unlink()
    edit_json(own_llama / "config.json", suppress_tokens=usual[:1])
    assert gen().json["token_ids"] == reference_tokens(own_llama) != usual
    edit_json(own_llama / "config.json", num_beams=4)
    gen().refuses(3, "num_beams")


@pytest.mark.parametrize(
    "settings",
    [{"num_beams": 4}, {"typical_p": 0.5, "do_sample": True}, {"forced_eos_token_id": 2}, {"a_new_idea": True}],
    ids=lambda settings: next(iter(settings)),
)
def test_a_setting_that_is_not_implemented_is_named(gen, own_llama, settings):
    edit_json(own_llama / "generation_config.json", **settings)
    gen().refuses(3, next(iter(settings)))


def test_every_default_of_transformers_and_an_unused_filter_change_nothing(gen, own_llama):
    usual = gen().json["token_ids"]
    defaults = (
        transformers.GenerationConfig().to_dict() | transformers.GenerationConfig._get_default_generation_params()
    )
    (own_llama / "generation_config.json").write_text(json.dumps(defaults | {"typical_p": 0.5}))
    assert gen().json["token_ids"] == usual


def test_a_stop_string_may_spell_a_control_token(gen, own_llama):
    """Only the end token and one letter are allowed, and a high temperature makes the answer use both."""
    letter = json.loads((own_llama / "tokenizer.json").read_text())["model"]["vocab"]["a"]
    others = [token for token in range(320) if token not in (2, letter)]
    edit_json(own_llama / "generation_config.json", suppress_tokens=others, begin_suppress_tokens=[2])
    options = ["--ignore-eos", "--temperature", 50, "--seed", 0]
    tokens = gen(*options).json["token_ids"]
    for stop, letters in [("<|im_end|>", tokens.index(2)), ("a<|im_end|>", tokens.index(2) - 1)]:
        result = gen(*options, "--stop", stop).json
        assert (result["finish_reason"], result["text"]) == ("stop", "a" * letters)
        assert result["token_ids"] == tokens[: tokens.index(2) + 1]
    for stop in ("im_end", "b<|im_end|>"):
        assert gen(*options, "--stop", stop).json["text"] == "a" * tokens.count(letter)
