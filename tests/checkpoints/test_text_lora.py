"""LoRAs for text models, against PEFT in float32."""

import json
import re
import shutil
from pathlib import Path

import gguf
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import jiuzhang_cli
from jiuzhang_cli.errors import ModelError, UsageError
from jiuzhang_cli.inspection.benchmarks.baseline import Baseline
from jiuzhang_cli.inspection.benchmarks.contenders import ours
from tests.helpers import checkpoints, gemma_checkpoints, gguf_files, head_checkpoints, qwen_checkpoints, qwen_gguf
from tests.helpers.gguf_files import Type
from tests.helpers.qwen_checkpoints import assert_agrees
from tests.helpers.text_parity import BACKENDS, oracle

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's, on tied and transposed layers

IDS = [7 * index % checkpoints.VOCABULARY for index in range(1, 40)]
ANSWER = ["-n", 4, "--ignore-eos", "--logprobs", 5, "--json"]
TIED = {"tie_word_embeddings": True}
TABLES = ["embed_tokens", "lm_head", "v_proj"]
# The arguments of `checkpoints.llama`, and PEFT's settings.
CASES = {
    "all layers": ({}, {}),
    "rslora and patterns": (
        {"kind": "qwen2"},
        {"use_rslora": True, "rank_pattern": {"v_proj": 1, r"1\.mlp.up_proj": 9}, "alpha_pattern": {"k_proj": 20}},
    ),
    "tables": ({}, {"target_modules": TABLES}),
    "tied tables": (TIED, {"target_modules": TABLES}),
    "tied embedding alone": (TIED, {"target_modules": ["embed_tokens"]}),
    "tables kept tied": (TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "tied head and norms saved": (TIED, {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "tied embedding saved": (TIED, {"modules_to_save": ["embed_tokens"]}),
    "saved and kept tied": (TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "fan_in_fan_out and biases": ({"kind": "gpt2"}, {"fan_in_fan_out": True, "bias": "all"}),
    "attention beside experts": (checkpoints.FAMILIES["qwen3 moe"], {"target_modules": ["q_proj", "o_proj"]}),
}


@torch.no_grad()
def adapted(base, folder, spread=0.1, seed=0, **settings):
    """Give PEFT's model with a random adapter, which is saved in the folder."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 5, "lora_alpha": 7, "target_modules": "all-linear"} | settings)
    model = peft.get_peft_model(base, config).eval()
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            weight.add_(torch.randn_like(weight) * (0.1 if "lora_A" in name else spread))
    model.save_pretrained(folder)
    return model


def as_gguf(folder, target, architecture, change_up, change_down=lambda name, down: down, **keys):
    """Write an adapter as llama.cpp's converter does, which changes the rows or columns that it would in the model."""
    names = gguf.get_tensor_name_map(architecture, 4)
    tensors = {}
    for key, tensor in load_file(folder / "adapter_model.safetensors").items():
        if parts := re.fullmatch(r"base_model.model.(.+)\.lora_(?:embedding_)?([AB])(?:\.weight)?", key):
            layer = parts[1].replace("language_model.", "")
            tensor = change_up(layer, tensor) if parts[2] == "B" else change_down(layer, tensor)
            tensor = tensor.T if key.endswith("embedding_A") else tensor
            tensors[f"{names.get_name(layer)}.weight.lora_{parts[2].lower()}"] = tensor.numpy()
    alpha = json.loads((folder / "adapter_config.json").read_text())["lora_alpha"]
    metadata = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": float(alpha)} | keys
    return gguf_files.write(target, gguf.MODEL_ARCH_NAMES[architecture], metadata, tensors)


def llama_gguf(folder, target, **keys):
    def halves_together(layer, up):
        return up.unflatten(0, (-1, 2, 10)).transpose(1, 2).flatten(0, 2) if re.search("[qk]_proj", layer) else up

    return as_gguf(folder, target, gguf.MODEL_ARCH.LLAMA, halves_together, **keys)


def answer(jz, model, *options):
    return jz("gen-text", "-m", model, "--ids", ",".join(map(str, IDS)), *ANSWER, *options)


@pytest.fixture(scope="module")
def lora(llama, tmp_path_factory):
    """Give an adapter's folder, and PEFT's model."""
    folder = tmp_path_factory.mktemp("lora")
    return folder, adapted(oracle(llama), folder)


@pytest.mark.parametrize("case", CASES)
def test_log_probabilities_are_pefts(jz, tmp_path, case):
    changes, settings = CASES[case]
    base = checkpoints.llama(tmp_path / "base", **changes)
    expected = adapted(oracle(base), tmp_path / "lora", **settings)
    for backend in BACKENDS:
        assert_agrees(answer(jz, base, "--lora", tmp_path / "lora", "--backend", backend).json, expected)
    with pytest.raises(AssertionError):
        assert_agrees(answer(jz, base).json, expected, tolerance=1e-2)


@pytest.mark.parametrize("name", ["gemma 3 4b", "gemma 4 e2b"])
def test_gemma_as_a_folder_and_as_gguf(jz, tmp_path, name):
    """Gemma 3's adapter also has its tower's layers, and norms that GGUF stores with one added."""
    as_gguf_assumes = {"query_pre_attn_scalar": 16, "sliding_window_pattern": 6} if "3" in name else {}
    base = gemma_checkpoints.gemma(tmp_path / "base", name, **as_gguf_assumes)
    targets = (
        r".*language_model.*(_proj|embed_tokens)|.*tower.*self_attn\.q_proj" if "3" in name else r".*language.*_proj"
    )
    saved = ["pre_feedforward_layernorm"] if "3" in name else None
    expected = adapted(oracle(base), tmp_path / "lora", target_modules=targets, modules_to_save=saved)
    for model in (base, gemma_checkpoints.as_gguf(base, tmp_path / "base.gguf")):
        assert_agrees(answer(jz, model, "--lora", tmp_path / "lora").json, expected, tolerance=1e-3)


def test_either_kind_of_adapter_suits_either_kind_of_llama(jz, llama, tmp_path):
    expected = adapted(oracle(llama), tmp_path / "lora", target_modules=[*TABLES, "q_proj", "k_proj", "down_proj"])
    for model in (llama, gguf_files.convert(llama, tmp_path / "base.gguf")):
        for adapter in (tmp_path / "lora", llama_gguf(tmp_path / "lora", tmp_path / "lora.gguf")):
            assert_agrees(answer(jz, model, "--lora", adapter).json, expected)


def test_a_delta_nets_heads_are_put_in_the_models_order(jz, tmp_path):
    base = qwen_checkpoints.qwen(tmp_path / "base", "qwen3_5", linear_num_value_heads=6)
    expected = adapted(qwen_checkpoints.oracle(base), tmp_path / "lora", target_modules=r".*language_model.*proj.*")
    config = transformers.AutoConfig.from_pretrained(base).text_config

    def converted(word):
        return lambda name, tensor: qwen_gguf.as_converted(name, tensor, config) if word in name else tensor

    changes = converted("in_proj"), converted("out_proj")
    file = as_gguf(tmp_path / "lora", tmp_path / "lora.gguf", gguf.MODEL_ARCH.QWEN35, *changes)
    for model in (base, qwen_gguf.convert(base, tmp_path / "base.gguf")):
        for adapter in (tmp_path / "lora", file):
            assert_agrees(answer(jz, model, "--lora", adapter).json, expected, tolerance=1e-3)


def test_a_vision_tower_is_adapted_too(jz, tmp_path):
    base = qwen_checkpoints.qwen(tmp_path / "base", "qwen3_vl")
    expected = adapted(qwen_checkpoints.oracle(base), tmp_path / "lora", target_modules=["qkv", "linear_fc1", "q_proj"])
    picture = qwen_checkpoints.noise_picture(tmp_path / "noise.png", 64, 96)
    _, inputs = qwen_checkpoints.expected_prompt(base, "What?", [picture])
    result = jz("gen-text", "What?", "-m", base, "--image", picture, "--lora", tmp_path / "lora", *ANSWER).json
    assert_agrees(result, expected, tolerance=1e-3, **inputs)
    assert_agrees(answer(jz, base, "--lora", tmp_path / "lora").json, expected)


def test_an_update_below_the_rounding_of_a_quantised_model_survives(jz, tmp_path):
    base = checkpoints.llama(tmp_path / "base", hidden_size=192, intermediate_size=256, head_dim=32)
    file = gguf_files.convert(base, tmp_path / "base.gguf", Type.Q4_0)
    rounded = oracle(base)
    for weight in rounded.parameters():
        if weight.ndim == 2:
            weight.data = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.data.numpy(), Type.Q4_0), Type.Q4_0))
    expected = adapted(rounded, tmp_path / "lora", spread=0.004, r=32, lora_alpha=16)  # a twentieth of a 4-bit step
    assert_agrees(answer(jz, file, "--lora", tmp_path / "lora", "--backend", "reference").json, expected)
    with pytest.raises(AssertionError):
        assert_agrees(answer(jz, file, "--backend", "reference").json, expected, tolerance=1e-2)

    # The tuned kernels round the inputs of the model's own matrices, and of no others.
    for model, options in ((file, {}), (base, {"quant": "q4"})):
        plain, with_lora = (jiuzhang_cli.load(model, lora=loras, **options) for loras in ([], tmp_path / "lora"))
        results = [each.generate(ids=IDS, max_tokens=1, logprobs=5) for each in (plain, with_lora)]
        assert results[0].logprobs != results[1].logprobs
        before, after = (
            {pond.name: pond.spec for pond in each._engine.decoding.stage.plan.having("weight") if pond.spec.is_packed}
            for each in (plain, with_lora)
        )
        assert before and before == after


def test_weights_and_several_adapters(llama, lora, tmp_path):
    folder, _ = lora
    adapted(oracle(llama), tmp_path / "other", seed=1, r=2, target_modules=TABLES)
    expected = peft.PeftModel.from_pretrained(oracle(llama), folder)
    expected.load_adapter(tmp_path / "other", "other")
    expected.base_model.set_adapter(["default", "other"])
    for layer in expected.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.set_scale("default", 0.5)
            layer.set_scale("other", -2)
    model = jiuzhang_cli.load(llama, lora=[f"{folder}:0.5", (tmp_path / "other" / "adapter_model.safetensors", -2)])
    assert_agrees(model.generate(ids=IDS, max_tokens=4, logprobs=5).as_json(), expected)
    idle, plain = (jiuzhang_cli.load(llama, lora=loras).generate(ids=IDS, max_tokens=4) for loras in ((folder, 0), []))
    assert idle.token_ids == plain.token_ids


def test_sixteen_bits_and_streaming(jz, llama, lora, small_scale):
    folder, expected = lora
    assert_agrees(answer(jz, llama, "--lora", folder, "--dtype", "bfloat16").json, expected, tolerance=0.2)
    refusal = answer(jz, llama, "--lora", folder, "--max-memory", "1KB").stderr
    least = float(re.search(r"at least ([\d.]+) KB", refusal, re.IGNORECASE)[1])
    streamed = answer(jz, llama, "--lora", folder, "--max-memory", f"{least + 2}KB")
    assert "streamed" in streamed.stderr
    assert_agrees(streamed.json, expected)


@pytest.fixture
def guessing(monkeypatch):
    """Every guess is checked, however poor."""
    for name in ("lookahead.LEAST_HIT_RATE", "lookahead.Costs.rate", "drafting.READING_SHARE"):
        monkeypatch.setattr(f"jiuzhang_cli.text.{name}", 0)


def test_a_draft_changes_nothing_and_is_not_adapted(llama, lora, tmp_path, guessing):
    draft = checkpoints.llama(tmp_path / "draft", hidden_size=48, num_hidden_layers=1)
    request = {"ids": IDS, "max_tokens": 40, "ignore_eos": True, "logprobs": 2}
    drafted = jiuzhang_cli.load(llama, lora=lora[0], draft=str(draft))
    alone = jiuzhang_cli.load(llama, lora=lora[0]).generate(**request, no_lookahead=True)
    result = drafted.generate(**request)
    assert result.drafted and result.logprobs == alone.logprobs
    assert drafted.text.draft.loras is None


def test_a_checkpoints_own_head_changes_nothing(tmp_path, guessing, monkeypatch):
    monkeypatch.setattr("jiuzhang_cli.text.heads.HeadDrafter.chance", lambda _: 1)
    base = head_checkpoints.qwen_with_head(tmp_path / "base", "qwen3_5")
    expected = adapted(qwen_checkpoints.oracle(base), tmp_path / "lora", target_modules=TABLES)
    model = jiuzhang_cli.load(base, lora=tmp_path / "lora")
    request = {"ids": IDS, "max_tokens": 40, "ignore_eos": True, "logprobs": 5}
    drafted = model.generate(**request)
    assert drafted.drafted and drafted.logprobs == model.generate(**request, no_lookahead=True).logprobs
    assert_agrees(drafted.as_json(), expected, tolerance=1e-3)


def test_a_prompt_cache_serves_only_the_same_adapter(jz, llama, lora, tmp_path):
    folder = shutil.copytree(lora[0], tmp_path / "lora")

    def shared(*options):
        cached = jz("gen-text", "pond " * 60, "-m", llama, *ANSWER, "--prompt-cache", "cache", *options).json
        assert cached["logprobs"] == jz("gen-text", "pond " * 60, "-m", llama, *ANSWER, *options).json["logprobs"]
        return cached["shared_tokens"]

    assert [shared(), shared("--lora", folder)] == [0, 0]
    assert shared("--lora", lora[0]) > 0
    checkpoints.edit_json(folder / "adapter_config.json", lora_alpha=9)
    assert [shared("--lora", folder), shared("--lora", f"{folder}:2")] == [0, 0]
    checkpoints.edit_weights(folder / "adapter_model.safetensors", lambda weights: next(iter(weights.values())).neg_())
    assert shared("--lora", f"{folder}:2") == 0


def test_a_batch_resumes_only_with_the_same_adapter(jz, llama, lora, tmp_path):
    folder = shutil.copytree(lora[0], tmp_path / "lora")
    Path("rows.txt").write_text("a pond\n")
    batch = ["gen-text", "-m", llama, "--batch", "rows.txt", "-o", "out.jsonl", "--resume", *ANSWER]
    assert jz(*batch, "--lora", lora[0]).code == 0
    assert_agrees(json.loads(Path("out.jsonl").read_text()), lora[1])
    assert jz(*batch, "--lora", folder).code == 0
    jz(*batch).refuses(2, "--lora changed")
    jz(*batch, "--lora", f"{folder}:2").refuses(2, "--lora changed")
    checkpoints.edit_json(folder / "adapter_config.json", lora_alpha=9)
    jz(*batch, "--lora", folder).refuses(2, "--lora changed")


def test_a_baseline_serves_only_the_same_adapter(llama, lora, tmp_path):
    def conditions(adapter):
        model = jiuzhang_cli.load(llama, lora=adapter).text
        return ours.text_conditions(model, ours.LoneSequence(model, 1, 4).decoding)

    plain, with_it, doubled = map(conditions, [(), lora[0], f"{lora[0]}:2"])
    Baseline("old", with_it, {}).check_conditions(conditions(shutil.copytree(lora[0], tmp_path / "moved")))
    for then, now in ((plain, with_it), (with_it, plain), (with_it, doubled)):
        with pytest.raises(UsageError, match="its lora is"):
            Baseline("old", then, {}).check_conditions(now)


def test_a_loaded_adapter_is_the_file_that_was_opened(llama, lora, tmp_path):
    for name in ("renamed", "written"):
        shutil.copytree(lora[0], tmp_path / name)
    renamed, written = (jiuzhang_cli.load(llama, lora=tmp_path / name) for name in ("renamed", "written"))
    shutil.rmtree(tmp_path / "renamed")
    assert_agrees(renamed.generate(ids=IDS, max_tokens=2, logprobs=5).as_json(), lora[1])
    (tmp_path / "written" / "adapter_model.safetensors").write_bytes(b"")
    with pytest.raises(ModelError, match="overwritten"):
        written.generate(ids=IDS)


@pytest.mark.parametrize(
    "setting",
    [
        {"use_dora": True},
        {"peft_type": "IA3", "feedforward_modules": ["down_proj"]},
        {"init_lora_weights": "pissa"},
        {"lora_bias": True},
        {"alora_invocation_tokens": [1]},
        {"trainable_token_indices": [1]},
        {"target_parameters": ["mlp.experts.down_proj"]},
        {"layer_replication": [[0, 2]]},
    ],
)
def test_other_kinds_of_adapter_are_refused_by_name(jz, llama, lora, tmp_path, setting):
    folder = shutil.copytree(lora[0], tmp_path / "lora")
    checkpoints.edit_json(folder / "adapter_config.json", **setting)
    answer(jz, llama, "--lora", folder).refuses(3, next(iter(setting)), "not supported")


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        ({"model.layers.2.mlp.up_proj.lora_A.weight": (5, 72)}, "match nothing: layers.2.mlp.up_proj"),
        ({"model.layers.0.mlp.up_proj.lora_A.weight": (5, 70)}, "another model"),
        ({"model.layers.0.mlp.up_proj.lora_B.weight": (150, 4)}, "another model"),
        ({"lm_head.lora_A.weight": (5, 72)}, "incomplete"),
        ({"lm_head.weight": (324, 72)}, "changes the vocabulary"),
        ({"score.weight": (2, 72)}, "match nothing: score"),
        ({"model.layers.0.mlp.experts.0.up_proj.lora_A.weight": (5, 72)}, "routed experts"),
        ({"model.layers.0.mlp.up_proj.weight": (150, 72)}, "whole"),
        ({"model.layers.0.mlp.up_proj.lora_magnitude_vector": (150,)}, "lora_magnitude_vector"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(jz, llama, lora, tmp_path, tensors, words):
    folder = shutil.copytree(lora[0], tmp_path / "lora")
    added = {f"base_model.model.{name}": torch.ones(shape) for name, shape in tensors.items()}
    checkpoints.edit_weights(folder / "adapter_model.safetensors", lambda weights: weights.update(added))
    answer(jz, llama, "--lora", folder).refuses(3, words)


def test_slips_are_named(jz, llama, lora, sd, tmp_path):
    folder, _ = lora
    file = llama_gguf(folder, tmp_path / "lora.gguf")
    for model in (folder, folder / "adapter_model.safetensors", file):
        answer(jz, model).refuses(3, "base model", "--lora")
    answer(jz, llama, "--lora", llama).refuses(2, "adapter_model.safetensors")
    answer(jz, llama, "--lora", f"{folder}:half").refuses(2, "number")
    answer(jz, llama, "--lora", gguf_files.convert(llama, tmp_path / "base.gguf")).refuses(3, "not a LoRA", "-m")
    answer(jz, llama, "--lora", shutil.copy(folder / "adapter_model.safetensors", tmp_path)).refuses(3, "its scale")
    answer(jz, checkpoints.llama(tmp_path / "qwen", kind="qwen2"), "--lora", file).refuses(3, "llama, and not qwen2")
    activated = llama_gguf(folder, tmp_path / "alora.gguf", **{"adapter.alora.invocation_tokens": [1, 2]})
    answer(jz, llama, "--lora", activated).refuses(3, "alora")
    answer(jz, llama, "--lora", folder, "-o", folder / "adapter_config.json").refuses(2, "also an input")
    adapted(oracle(llama), tmp_path / "saved", modules_to_save=["lm_head"])
    answer(jz, llama, "--lora", f"{tmp_path}/saved:0.5").refuses(2, "lm_head", "no weight")
    answer(jz, llama, *["--lora", tmp_path / "saved"] * 2).refuses(2, "Two LoRAs")
    with pytest.raises(UsageError, match="draw"):
        jiuzhang_cli.load(sd, lora=folder)
