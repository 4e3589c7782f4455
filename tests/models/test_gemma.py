"""Gemma 3 and 4 against transformers in float32, from folders and from GGUF files."""

import json
import shutil
from functools import cache
from pathlib import Path

import pytest
import torch
import transformers
from gguf import GGMLQuantizationType as Type

from tests.helpers.checkpoints import edit_json, edit_weights
from tests.helpers.gemma_checkpoints import CONFIGS, FULL, SLIDING, as_gguf, gemma
from tests.helpers.imports import HEAVY, modules_after
from tests.helpers.text_parity import BACKENDS, answer, assert_as_transformers, oracle, random_ids
from tests.helpers.traces import assert_agrees

E2B = "gemma 4 e2b"
MOE = "gemma 4 26b"


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda name: gemma(tmp_path_factory.mktemp("gemma"), name))


@pytest.mark.parametrize("name", CONFIGS)
def test_log_probabilities_through_prefill_past_the_window_and_decode(jz, folder_of, name):
    model = oracle(folder_of(name))
    for length in (1, 21, 60, 700):
        for backend in BACKENDS:
            assert_as_transformers(answer(jz, folder_of(name), random_ids(length), "--backend", backend), model)


@pytest.mark.parametrize("name", ["gemma 3 1b", MOE])
def test_a_config_that_transformers_saved(jz, folder_of, tmp_path, name):
    resaved = gemma(tmp_path / "model", name, is_resaved=True)
    assert answer(jz, resaved, random_ids(40))["logprobs"] == answer(jz, folder_of(name), random_ids(40))["logprobs"]


def test_heads_of_the_real_widths(jz, tmp_path):
    folder = gemma(tmp_path / "model", MOE, head_dim=256, global_head_dim=512)
    assert_as_transformers(answer(jz, folder, random_ids(300)), oracle(folder), 3e-4)


def test_matrices_that_sharing_layers_do_not_use_may_be_shipped(jz, folder_of, tmp_path):
    folder = shutil.copytree(folder_of(E2B), tmp_path / "model")
    spare = "model.language_model.layers.{}.self_attn.v_proj.weight"
    edit_weights(folder / "model.safetensors", lambda weights: weights.update({spare.format(4): torch.ones(96, 64)}))
    assert answer(jz, folder, [5, 6])["logprobs"] == answer(jz, folder_of(E2B), [5, 6])["logprobs"]
    edit_weights(folder / "model.safetensors", lambda weights: weights.update({spare.format(5): torch.ones(96, 64)}))
    jz("gen-text", "hi", "-m", folder).refuses(3, "unknown", "layers.5")


@pytest.mark.parametrize("name", ["gemma 3 4b", E2B, MOE])
def test_every_layer_agrees_with_transformers(jz, in_process, folder_of, name):
    ids = ",".join(map(str, random_ids(45)))
    found = assert_agrees(jz, "transformers", "gen-text", "-m", folder_of(name), "--ids", ids, "-n", 2, "--ignore-eos")
    assert found["layers"][-1]["layer"] == "logits" and found["layers"][-1]["compared"] == 2


def test_scoring_reads_every_token_through_the_sharing_layers(jz, folder_of):
    text = "Why do ponds freeze from the top?" * 9
    ids = transformers.AutoTokenizer.from_pretrained(folder_of(E2B))(text, return_tensors="pt").input_ids
    with torch.no_grad():
        loss = oracle(folder_of(E2B))(ids, labels=ids).loss
    found = jz("score", "-m", folder_of(E2B), "--json", stdin=text.encode()).json
    assert found["perplexity"] == pytest.approx(loss.exp().item(), rel=1e-4)


@pytest.mark.parametrize("name", ["gemma 3 4b", "gemma 3 1b", E2B, MOE])
def test_a_gguf_file_answers_as_its_original(jz, tmp_path, name):
    """A file of Gemma 3 keeps neither the scale of its scores nor which layers have a window."""
    changes = {"query_pre_attn_scalar": 16, "sliding_window_pattern": 6} if "gemma 3" in name else {}
    if name == MOE:  # rounding would tip a near tie between two experts, and random ones are nothing alike
        changes = {"top_k_experts": 6}
    folder = gemma(tmp_path / "model", name, **changes)
    model = oracle(folder)
    assert_as_transformers(answer(jz, as_gguf(folder, Path("f32.gguf")), random_ids(60)), model)
    assert_as_transformers(answer(jz, as_gguf(folder, Path("q8.gguf"), Type.Q8_0), random_ids(60)), model, 0.3)


def test_a_gguf_setting_that_is_not_implemented_is_refused(jz, folder_of):
    file = as_gguf(folder_of(E2B), Path("model.gguf"), metadata={"rope.dimension_count_swa": 8})
    jz("gen-text", "hi", "-m", file).refuses(3, "sliding_rotary_dim")


@pytest.mark.parametrize("name", ["gemma 3 4b", E2B, MOE])
def test_it_needs_neither_torch_nor_numba(jz, folder_of, name):
    Path("rows.txt").write_text("hi\n" + "a longer prompt " * 20 + "\n")
    command = ["gen-text", "-m", folder_of(name), "--batch", "rows.txt", "-n", 3]
    assert jz(*command).code == 0  # which compiles any kernel that is not cached yet
    assert not modules_after(*command) & HEAVY


@pytest.mark.parametrize(
    ("name", "changes", "word"),
    [
        ("gemma 3 1b", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma 3 1b", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma 3 4b", {"hidden_activation": "silu"}, "hidden_activation"),
        (E2B, {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        (E2B, {"num_kv_shared_layers": 4}, "num_kv_shared_layers"),
        (E2B, {"vocab_size_per_layer_input": 9}, "vocab_size_per_layer_input"),
        (E2B, {"layer_types": [SLIDING, FULL]}, "layer_types"),
        (E2B, {"per_layer_config": {"1": {"head_dim": 48}}}, "per_layer_config"),
        (MOE, {"per_layer_config": {"2": {"sliding_window": 4}}}, "sliding_window"),
        (MOE, {"top_k_experts": 7}, "top_k_experts"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(jz, tmp_path, name, changes, word):
    config = CONFIGS[name]
    (tmp_path / "config.json").write_text(json.dumps(config))
    nested = {"text_config": config["text_config"] | changes} if "text_config" in config else changes
    edit_json(tmp_path / "config.json", **nested)
    jz("trace", "--dry-run", "gen-text", "--ids", 1, "-m", tmp_path).refuses(3, word)
