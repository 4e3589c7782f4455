"""Text checkpoints as transformers reads them: its result, or a refusal that names the key."""

import json
import math
import random

import numpy as np
import pytest
import torch
import transformers
from diffusers.models.embeddings import get_timestep_embedding
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from jiuzhang_cli.errors import ModelError
from jiuzhang_cli.models.config import Config
from jiuzhang_cli.models.layers import timestep_frequencies
from jiuzhang_cli.models.text import Sizes, text_architecture
from tests.helpers import checkpoints, tokenizer_files
from tests.helpers.checkpoints import edit_json, edit_weights
from tests.helpers.tokenizer_files import byte_level, llama_2, write_json

IDS = list(range(20, 44))
KINDS = ["llama", "mistral", "qwen2", "qwen3", "hunyuan_v1_dense", "hunyuan_v1_moe", "gpt2"]
ABSENT = object()


def generate(jz, folder, *prompt):
    options = ["-n", 3, "--ignore-eos", "--logprobs", 3, "--json", "--backend", "reference"]
    return jz("gen-text", "-m", folder, *(prompt or ["--ids", ",".join(map(str, IDS))]), *options)


def reference_logprobs(folder, ids):
    """For three greedy tokens, through the cache as `generate` uses it."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model.generation_config.eos_token_id = None
    settings = {"max_new_tokens": 3, "do_sample": False}
    output = model.generate(torch.tensor([ids]), output_logits=True, return_dict_in_generate=True, **settings)
    return torch.cat(output.logits).log_softmax(-1).topk(3)


def assert_agrees(result, expected):
    found = torch.tensor(result["logprobs"])
    assert found[..., 0].long().tolist() == expected.indices.tolist()
    torch.testing.assert_close(found[..., 1], expected.values, rtol=0, atol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_every_family_survives_save_pretrained(jz, tmp_path, kind):
    style, tokenizer_class = {
        "llama": (llama_2, "LlamaTokenizer"),
        "mistral": (llama_2, "LlamaTokenizer"),
        "qwen2": (byte_level, "Qwen2Tokenizer"),
        "qwen3": (byte_level, "Qwen2Tokenizer"),
        "gpt2": (byte_level, "GPT2Tokenizer"),
    }.get(kind, (byte_level, "PreTrainedTokenizerFast"))
    published = checkpoints.llama(tmp_path / "published", kind=kind, vocab_size=400, intermediate_size=152)
    tokenizer_files.write(published, style, tokenizer_class=tokenizer_class, extra_special_tokens=["<|im_end|>"])
    saved = tmp_path / "saved"
    transformers.AutoModelForCausalLM.from_pretrained(published).save_pretrained(saved)
    transformers.AutoTokenizer.from_pretrained(published).save_pretrained(saved)

    tokenizer = transformers.AutoTokenizer.from_pretrained(saved)
    text = "Why do  1234 ponds freeze?"
    chat = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
    for prompt, ids in [([text], chat.input_ids), ([text, "--raw"], tokenizer(text).input_ids)]:
        result = generate(jz, saved, *prompt).json
        assert result["prompt_ids"] == ids
        assert_agrees(result, reference_logprobs(saved, ids))


def scaled(kind, **settings):
    return {"rope_type": kind, "factor": 4.0, **settings}


ROPES = [
    {},
    {"rope_theta": 300.0},
    {"type": "linear", "factor": 2.0},
    scaled("dynamic"),
    scaled("dynamic", alpha=50.0),
    scaled("llama3", low_freq_factor=1.0, high_freq_factor=4.0),
    scaled("llama3", low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32),
    scaled("yarn"),
    scaled("yarn", factor=None, original_max_position_embeddings=32, truncate=None),
    scaled("yarn", attention_factor=1.3, beta_fast=4, mscale=2.0),
    scaled("longrope", short_factor=[2.0] * 4, long_factor=[3.0] * 4, original_max_position_embeddings=32),
    {"rope_type": "default", "partial_rotary_factor": 0.5},
]
# Every key that any of the families' config classes has, or that transformers' masks and caches read from any config.
# Each is tried on every family, since a family must also ignore what transformers ignores for it.
VARIATIONS = {
    "num_key_value_heads": [1, 4, None, ABSENT],
    "head_dim": [4, 16, None, ABSENT],
    "hidden_act": ["silu", "gelu"],
    "rms_norm_eps": [0.1],
    "max_position_embeddings": [64, ABSENT],
    "original_max_position_embeddings": [16],
    "tie_word_embeddings": [True, False],
    "attention_bias": [True],
    "mlp_bias": [True],
    "attention_dropout": [0.5],
    "pretraining_tp": [2],
    "rope_theta": [100, 5e5],
    "rope_scaling": [*ROPES, None],
    "rope_parameters": ROPES,
    "partial_rotary_factor": [1.0, 0.5],
    "sliding_window": [5, 5, 9999, None],
    "use_sliding_window": [True],
    "max_window_layers": [0, 1],
    "layer_types": [["full_attention", "sliding_attention"], ["full_attention"] * 2, None],
    "attention_chunk_size": [5],
    "is_causal": [False, True],
    "num_experts": [1, 4],
    "num_local_experts": [3],
    "moe_topk": [2, [1, 2]],
    "num_experts_per_tok": [2],
    "n_inner": [40, None],
    "n_head": [2],
    "activation_function": ["gelu_new", "relu"],
    "layer_norm_epsilon": [0.1],
    "scale_attn_weights": [False],
    "scale_attn_by_inverse_layer_idx": [True],
    "reorder_and_upcast_attn": [True],
}


def random_config(rng):
    config = {"model_type": rng.choice(KINDS), "vocab_size": 64, "hidden_size": 32, "intermediate_size": 48}
    config |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
    config |= {"max_position_embeddings": 128, "bos_token_id": 1, "eos_token_id": 2}
    keys = rng.sample(list(VARIATIONS), 4) + [rng.choice(["rope_scaling", "rope_parameters", "sliding_window"])]
    config |= {key: rng.choice(VARIATIONS[key]) for key in keys}
    return {key: value for key, value in config.items() if value is not ABSENT}, keys


def compare_random_config(jz, folder, seed):
    """Whether both could run the checkpoint. If they could, they agree."""
    config, varied = random_config(random.Random(seed))
    write_json(folder / "config.json", config)
    torch.manual_seed(seed)
    try:
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
        checkpoints.randomised(model).save_pretrained(folder)
        write_json(folder / "config.json", config)  # as written, not as transformers has filled it in
        expected = reference_logprobs(folder, IDS)
    except Exception:
        return False
    outcome = generate(jz, folder)
    if outcome.code:
        outcome.refuses(3, "config.json")
        assert any(key in outcome.stderr for key in [*varied, "rope_type", "partial_rotary_factor"]), config
        return False
    try:
        assert_agrees(outcome.json, expected)
    except AssertionError as error:
        raise AssertionError(f"{seed}: {config}") from error
    return True


def test_varied_configs_agree_with_transformers_or_are_refused_by_key(jz, tmp_path):
    compared = sum(compare_random_config(jz, tmp_path / str(seed), seed) for seed in range(70))
    assert compared > 25


@pytest.mark.parametrize("kind", KINDS)
def test_absent_keys_take_transformers_defaults(kind):
    ours = text_architecture(Config({"model_type": kind}, "config.json"))
    theirs = transformers.AutoConfig.for_model(kind)
    assert (ours.vocabulary, ours.context) == (theirs.vocab_size, theirs.max_position_embeddings)
    assert (ours.width, ours.layers) == (theirs.hidden_size, theirs.num_hidden_layers)
    assert (ours.heads, ours.tied) == (theirs.num_attention_heads, theirs.tie_word_embeddings)
    if kind != "gpt2":
        assert (ours.inner, ours.eps) == (theirs.intermediate_size, theirs.rms_norm_eps)
        assert ours.kv_heads == theirs.num_key_value_heads


@pytest.mark.parametrize("stored", ["a different head", "only the head", "no wrapper"])
@pytest.mark.parametrize(
    ("kind", "table"), [("llama", "model.embed_tokens.weight"), ("gpt2", "transformer.wte.weight")]
)
def test_a_tied_checkpoint_follows_what_it_stores(jz, tmp_path, kind, table, stored):
    def change(weights):
        if stored == "a different head":
            weights["lm_head.weight"] = weights[table].flip(0).contiguous()
        elif stored == "only the head":
            weights["lm_head.weight"] = weights.pop(table)
        else:
            for name in list(weights):
                weights[name.partition(".")[2]] = weights.pop(name)

    folder = checkpoints.llama(tmp_path / "model", kind=kind, tie_word_embeddings=True)
    edit_weights(folder / "model.safetensors", change)
    assert_agrees(generate(jz, folder).json, reference_logprobs(folder, IDS))


@pytest.mark.parametrize(
    ("key", "value"), [("sliding_window", 5), ("is_causal", False), ("transformers_weights", "other.safetensors")]
)
def test_a_key_that_transformers_applies_to_any_architecture_is_refused(jz, own_llama, key, value):
    edit_json(own_llama / "config.json", **{key: value})
    generate(jz, own_llama).refuses(3, key)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_plan_gives_logits_for_as_many_last_tokens_as_asked(kind):
    architecture = text_architecture(Config({"model_type": kind, "num_hidden_layers": 1}, "config.json"))
    for count in (1, 3):
        (logits,) = architecture.plan(Sizes(8, 8, rows=2, logit_tokens=count)).having("output")
        assert logits.shape == (1, count, architecture.vocabulary)


def last_bits_apart(ours, theirs):
    return np.abs(np.array(ours, np.float32).view(np.int32) - theirs.numpy().view(np.int32))


@pytest.mark.parametrize("rope", [ROPES[0], ROPES[2], ROPES[5], ROPES[7], ROPES[8]])
def test_rope_frequencies_have_torchs_bits(rope):
    """Torch's power function is itself a bit off now and then, differently on each CPU. All the rest is exact."""
    for theta in (1e4, 1e5, 5e5, 1e6):
        for width in (64, 80, 128):
            config = {"rope_theta": theta, "head_dim": width, "rope_scaling": rope}
            ours = text_architecture(Config({"model_type": "llama", **config}, "config.json"))
            theirs = LlamaRotaryEmbedding(transformers.LlamaConfig(**json.loads(json.dumps(config))))
            exponents = torch.arange(0, width, 2).float() / width
            is_well_rounded = (theta**exponents == (theta ** exponents.double()).float()).numpy()
            apart = last_bits_apart(ours.frequencies, theirs.inv_freq)
            assert is_well_rounded.mean() > 0.9
            assert not apart[is_well_rounded].any()
            assert apart.max() <= 3
            assert math.isclose(ours.rope_scale, theirs.attention_scaling)


def test_timestep_frequencies_have_torchs_bits():
    tiny = 2.0**-40  # the sine of so small an angle is the angle
    theirs = get_timestep_embedding(torch.tensor([tiny]), 320, downscale_freq_shift=0)[0, :160] / tiny
    apart = last_bits_apart(timestep_frequencies(160), theirs)
    assert apart.max() <= 1
    assert apart.mean() < 0.05


def test_a_config_refuses_keys_that_it_is_not_told_of():
    known = {"honoured": ["top_k"], "harmless": ["use_cache"], "neutral": {"num_beams": 1}}
    Config({"top_k": 3, "use_cache": False, "num_beams": 1, "_note": "x", "unset": None}, "file").refuse_unknown(
        **known
    )
    for key, value in [("num_beams", 2), ("typical_p", 0.5), ("flag", False)]:
        with pytest.raises(ModelError, match=f"file: {key} = {value}"):
            Config({key: value}, "file").refuse_unknown(**known)
