"""gpt-oss against transformers in float32, from folders and from GGUF files."""

import json
import random
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from gguf import GGMLQuantizationType as Type
from safetensors.numpy import load_file

import jiuzhang_cli
from tests.helpers import engines
from tests.helpers.budgets import tightest
from tests.helpers.checkpoints import edit_json, edit_weights
from tests.helpers.gpt_oss_checkpoints import CONFIG, MXFP4, as_gguf, gpt_oss, reference
from tests.helpers.text_parity import BACKENDS, answer, assert_as_transformers, random_ids
from tests.helpers.tool_calls import HUB_CONFIGS
from tests.helpers.traces import assert_agrees

EXPERTS = "model.layers.1.mlp.experts"


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    return gpt_oss(tmp_path_factory.mktemp("gpt-oss") / "packed")


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return gpt_oss(tmp_path_factory.mktemp("gpt-oss") / "plain", is_packed=False)


def test_log_probabilities_past_the_window_and_yarns_original_length(jz, plain, packed):
    for length in (1, 21, 300):
        for folder, backend in [*((plain, backend) for backend in BACKENDS), (packed, "reference")]:
            assert_as_transformers(answer(jz, folder, random_ids(length), "--backend", backend), reference(folder))


def test_a_gguf_file_answers_as_its_original(jz, plain, packed):
    ids = random_ids(200)
    assert_as_transformers(answer(jz, as_gguf(plain, Path("f32.gguf"), Type.F32), ids), reference(plain))
    file = as_gguf(packed, Path("mxfp4.gguf"))
    assert_as_transformers(answer(jz, file, ids, "--backend", "reference"), reference(packed))
    assert answer(jz, file, ids)["logprobs"] == answer(jz, packed, ids)["logprobs"]


@pytest.mark.parametrize("options", [[], ["--quant", "q8"]])
def test_the_integer_kernels_stay_near(jz, tmp_path, options):
    """Every expert is chosen, since rounding would tip a near tie between two, and random ones are nothing alike."""
    folder = gpt_oss(tmp_path / "model", num_experts_per_tok=6)
    assert_as_transformers(answer(jz, folder, random_ids(200), *options), reference(folder), 0.1)


@torch.no_grad()
def test_rounding_changes_an_expert_only_at_a_near_tie_and_the_experts_results_little(packed):
    """The reference is made to take the experts that jz took, so that what remains is the rounding alone."""
    ids = random_ids(200)
    keep = ["logits", "layers.*.mlp.router", "layers.*.mlp_out"]
    ponds = jiuzhang_cli.load(packed).trace(ids=ids, max_tokens=1, keep=keep).ponds
    ours = {name.removeprefix("model."): torch.tensor(rows[0]) for name, rows in ponds.items()}

    def take_our_experts(layer, module, inputs, output):
        scores = output[0]
        chosen = ours[f"layers.{layer}.mlp.router"].topk(3).indices
        shortfall = scores.topk(3).values.sum(-1) - scores.gather(1, chosen).sum(-1)
        assert shortfall.max() < 0.05 and (shortfall > 1e-5).sum() <= 4
        return scores, scores.gather(1, chosen).softmax(-1), chosen

    def compare_results(layer, module, inputs, output):
        expected = output[0][0]
        error = (ours[f"layers.{layer}.mlp_out"] - expected).norm(dim=-1) / expected.norm(dim=-1)
        assert error.max() < 0.05 and error.median() < 0.02

    model = reference(packed)
    for number, layer in enumerate(model.model.layers):
        layer.mlp.router.register_forward_hook(partial(take_our_experts, number))
        layer.mlp.register_forward_hook(partial(compare_results, number))
    torch.testing.assert_close(ours["logits"], model(torch.tensor([ids])).logits[0], rtol=0, atol=0.08)


def test_transformers_is_no_reference_for_a_gguf_file(jz, in_process, packed):
    command = ["gen-text", "-m", as_gguf(packed, Path("mxfp4.gguf")), "--ids", 1]
    jz("trace", "--against", "transformers", *command).refuses(2, "gpt_oss", "folder")


@pytest.mark.parametrize("kind", ["plain", "packed"])
def test_every_layer_agrees_with_transformers(jz, in_process, request, kind):
    command = ["gen-text", "-m", request.getfixturevalue(kind), "--ids", ",".join(map(str, random_ids(45))), "-n", 2]
    found = assert_agrees(jz, "transformers", *command, *["--backend", "reference"] * (kind == "packed"))
    assert found["layers"][-1]["layer"] == "logits" and found["layers"][-1]["compared"] == 2


def test_an_answer_has_the_same_bits_under_any_schedule(packed):
    model = jiuzhang_cli.load(packed).text
    requests = list(engines.requests_of_every_way(random.Random(0)))
    engines.run_together(model, requests, engines.plain_runs(model, requests))


@pytest.mark.parametrize("kind", ["plain", "packed"])
def test_streamed_experts_change_nothing(jz, small_scale, request, kind):
    command = ["gen-text", "-m", request.getfixturevalue(kind), "--ids", "7,8,9", "-n", 3, "--logprobs", 3, "--json"]
    capped = jz(*command, *tightest(jz, *command))
    assert "streamed" in capped.stderr and capped.json["logprobs"] == jz(*command).json["logprobs"]


def test_attention_maps_leave_the_sinks_their_share(jz, plain):
    ids = random_ids(40)
    command = ["gen-text", "-m", plain, "--ids", ",".join(map(str, ids)), "-n", 1]
    assert jz("trace", "--attention", "maps.safetensors", *command).code == 0
    with torch.no_grad():
        expected = reference(plain)(torch.tensor([ids]), output_attentions=True).attentions[0][0]
    assert expected.sum(-1).min() < 0.5
    np.testing.assert_allclose(load_file("maps.safetensors")["model.layers.0.self_attn"], expected, atol=1e-5)


def test_random_weights_are_packed_as_the_config_says(jz, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"quantization_config": MXFP4}))
    logprobs = answer(jz, tmp_path, [5, 6], "--random-weights", "--backend", "reference")["token_logprobs"]
    assert min(logprobs) > -6 and max(logprobs) < -2


@pytest.mark.skipif(not HUB_CONFIGS, reason="JZ_HUB_CONFIGS is not set")
def test_the_published_config_has_the_references_weight_bytes(jz):
    folder = Path(HUB_CONFIGS, "gpt-oss-20b")
    config = transformers.AutoConfig.from_pretrained(folder)
    del config.quantization_config
    with torch.device("meta"):
        weights = dict(transformers.AutoModelForCausalLM.from_config(config).named_parameters())
    config.save_pretrained("unquantised")
    experts = sum(weight.numel() for weight in weights.values() if weight.ndim == 3)
    others = sum(weight.numel() for weight in weights.values()) - experts
    for model, expected in [(folder, 2 * others + experts * 17 // 32), ("unquantised", 2 * (others + experts))]:
        command = ["gen-text", "-m", model, "--ids", "1,2", "-n", 2, "--backend", "reference"]
        assert jz("trace", "--dry-run", "--json", *command).json["weight_bytes"] == expected


@pytest.mark.parametrize(
    ("change", "word"),
    [
        (lambda weights: weights.pop(f"{EXPERTS}.down_proj_scales"), "down_proj"),
        (lambda weights: weights.update({f"{EXPERTS}.down_proj_scales": torch.ones(6, 64, 2).byte()}), "down_proj"),
        (lambda weights: weights.update({f"{EXPERTS}.gate_up_proj_bias": torch.ones(6, 191)}), "gate_up_proj_bias"),
        (lambda weights: weights.pop("model.layers.0.self_attn.sinks"), "sinks"),
    ],
)
def test_damaged_weights_are_refused_by_name(jz, packed, tmp_path, change, word):
    folder = shutil.copytree(packed, tmp_path / "model")
    edit_weights(folder / "model.safetensors", change)
    jz("gen-text", "hi", "-m", folder).refuses(3, word)


@pytest.mark.parametrize(
    "changes",
    [{"quantization_config": {"quant_method": "awq"}}, {"swiglu_limit": 0}, {"hidden_size": 72}, {"layer_types": []}],
)
def test_a_config_that_cannot_be_honoured_is_refused(jz, packed, tmp_path, changes):
    edit_json(shutil.copy(packed / "config.json", tmp_path / "config.json"), **changes)
    jz("trace", "--dry-run", "gen-text", "--ids", 1, "-m", tmp_path).refuses(3, *changes)
