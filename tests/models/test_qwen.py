"""Qwen3.5, Qwen3-VL and Qwen3-MoE against transformers, with and without pictures."""

import json
import shutil

import pytest
import torch
import transformers
from PIL import Image

import jiuzhang_cli
from jiuzhang_cli.checkpoints.weights import manifest
from jiuzhang_cli.inspection.benchmarks.contenders.ours import LoneSequence
from jiuzhang_cli.models.config import Config
from jiuzhang_cli.models.text import Sizes, text_architecture
from tests.helpers import checkpoints, qwen_checkpoints
from tests.helpers.checkpoints import VISION_IDS, edit_json, edit_weights
from tests.helpers.imports import HEAVY, modules_after
from tests.helpers.qwen_checkpoints import KINDS, assert_agrees, expected_prompt, noise_picture, oracle

BACKENDS = ["tuned", "reference"]
ANSWER = ["-n", 5, "--ignore-eos", "--logprobs", 5, "--json"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {kind: qwen_checkpoints.qwen(tmp_path_factory.mktemp(kind), kind) for kind in KINDS}


@pytest.fixture
def hybrid(folders):
    return folders["qwen3_5"]


@pytest.fixture
def own_hybrid(hybrid, tmp_path):
    return shutil.copytree(hybrid, tmp_path / "own")


def some_ids(length):
    return torch.randint(7, checkpoints.VOCABULARY, (length,), generator=torch.Generator().manual_seed(length)).tolist()


def answer_to(jz, folder, ids, *options):
    return jz("gen-text", "-m", folder, "--ids", ",".join(map(str, ids)), *ANSWER, *options)


def edit_text_config(folder, **changes):
    text = json.loads((folder / "config.json").read_text())["text_config"]
    edit_json(folder / "config.json", text_config=text | changes)


@pytest.mark.parametrize("kind", KINDS)
def test_log_probabilities_through_prefill_and_decode(jz, folders, kind):
    model = oracle(folders[kind])
    for length in (1, 2, 70, 515):
        for backend in BACKENDS:
            assert_agrees(answer_to(jz, folders[kind], some_ids(length), "--backend", backend).json, model)


@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_5_moe"])
def test_the_decoder_saved_by_itself(jz, folders, tmp_path, kind):
    """The experts are then stacked, as they are in the published files."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folders[kind], dtype=torch.float32)
    model.save_pretrained(tmp_path / "text", save_original_format=False)
    assert json.loads((tmp_path / "text/config.json").read_text())["model_type"] == f"{kind}_text"
    assert_agrees(answer_to(jz, tmp_path / "text", some_ids(30)).json, model)


def test_experts_that_are_stored_transposed_as_qwen3_vls_are(jz, folders, tmp_path, small_scale):
    def transpose(weights):
        weights.update({name: stack.mT.contiguous() for name, stack in weights.items() if ".experts." in name})

    folder = shutil.copytree(folders["qwen3_vl_moe"], tmp_path / "published")
    edit_weights(folder / "model.safetensors", transpose)
    model = oracle(folders["qwen3_vl_moe"])
    assert_agrees(answer_to(jz, folder, some_ids(9)).json, model)
    streamed = answer_to(jz, folder, some_ids(9), "--max-memory", "600KB")
    assert "streamed" in streamed.stderr
    assert_agrees(streamed.json, model)


@pytest.mark.parametrize(
    "changes",
    [
        {"layer_types": None, "full_attention_interval": 3, "linear_conv_kernel_dim": 2, "attention_bias": True},
        {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}},
        {"rope_parameters": {"rope_theta": 50.0}, "partial_rotary_factor": 0.5, "linear_num_value_heads": 2},
    ],
)
def test_other_settings_of_qwen3_5(jz, tmp_path, changes):
    folder = qwen_checkpoints.qwen(tmp_path / "model", "qwen3_5", **changes)
    edit_text_config(folder, **changes)
    assert_agrees(answer_to(jz, folder, some_ids(40)).json, oracle(folder))


@pytest.mark.parametrize(
    "changes",
    [{"norm_topk_prob": False, "mlp_only_layers": [0]}, {"decoder_sparse_step": 2}]
    + [{"use_sliding_window": True, "sliding_window": 9}],
)
def test_other_settings_of_qwen3_moe(jz, tmp_path, changes):
    folder = checkpoints.llama(tmp_path / "model", **checkpoints.FAMILIES["qwen3 moe"] | changes)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert_agrees(answer_to(jz, folder, some_ids(40)).json, model)


@pytest.mark.parametrize(
    ("key", "value"),
    [("attn_output_gate", False), ("hidden_act", "gelu"), ("linear_num_key_heads", 3), ("layer_types", ["mamba"] * 4)],
)
def test_a_setting_that_is_not_implemented_is_refused(jz, own_hybrid, key, value):
    edit_text_config(own_hybrid, **{key: value})
    answer_to(jz, own_hybrid, [9]).refuses(3, key)


@pytest.mark.parametrize("kind", ["qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text"])
def test_default_sizes_give_the_weights_that_transformers_has(kind):
    settings = {"num_hidden_layers": 4, **({"num_experts": 9} if "moe" in kind else {})}
    plan = text_architecture(Config({"model_type": kind, **settings}, "config.json")).plan(Sizes(1, 1))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **settings))
    assert sum(spec.level for spec in manifest([plan]).values()) == model.num_parameters()


def test_combining_marks_are_letters_and_the_nested_eos_ends_an_answer(own_hybrid):
    edit_json(own_hybrid / "tokenizer_config.json", tokenizer_class="Qwen2Tokenizer")  # as published
    (own_hybrid / "generation_config.json").unlink()
    text = "नमस्ते q̇e ponds"
    ours = jiuzhang_cli.load(own_hybrid).text
    theirs = transformers.AutoTokenizer.from_pretrained(own_hybrid)
    assert ours.tokenizer.encode(text) == theirs(text).input_ids
    words = theirs.backend_tokenizer.pre_tokenizer.pre_tokenize_str(text)
    assert ours.tokenizer._backend.pre_tokenizer.pre_tokenize_str(text) == words and len(words) == 3
    assert ours.eos_ids == {0, 2}


@pytest.mark.parametrize("kind", ["qwen3_5_moe", "qwen3_vl"])
def test_every_layer_agrees_with_transformers(jz, folders, kind):
    run = jz("trace", "--against", "transformers", "gen-text", "-m", folders[kind], "--ids", "9,8,7,6", "-n", 3)
    assert run.code == 0, run.stdout.decode() + run.stderr


class TestRecurrentState:
    def test_a_batch_has_the_bits_of_lone_runs(self, jz, folders, tmp_path):
        """Prompts share a start, so that a slot which kept its state would show."""
        folder = folders["qwen3_5_moe"]
        prompts = [some_ids(80)[:length] for length in (80, 60, 3, 80, 1, 47)]
        rows = tmp_path / "rows.jsonl"
        rows.write_text("".join(json.dumps({"ids": ids, "max_tokens": 5}) + "\n" for ids in prompts))
        batch = jz("gen-text", "-m", folder, "--batch", rows, "--ignore-eos", "--logprobs", 5)
        results = {len(row["prompt_ids"]): row for row in map(json.loads, batch.text.splitlines())}
        for ids in prompts:
            assert results[len(ids)]["logprobs"] == answer_to(jz, folder, ids).json["logprobs"]

    def test_it_stays_in_float32_when_the_rest_does_not(self, hybrid):
        states = LoneSequence(jiuzhang_cli.load(hybrid, dtype="bfloat16").text, 4, 8).decoding.caches.states.values()
        assert {(state.pond.state_kind, state.pond.dtype) for state in states} == {
            ("recurrent", "float32"),
            ("appended", "bfloat16"),
        }

    def test_streamed_weights_give_the_same_bits(self, jz, hybrid, small_scale):
        resident = answer_to(jz, hybrid, some_ids(9))
        streamed = answer_to(jz, hybrid, some_ids(9), "--max-memory", "400KB")
        assert "streamed" in streamed.stderr
        assert streamed.json["logprobs"] == resident.json["logprobs"]

    def test_a_trace_counts_it_apart_from_the_caches(self, jz, hybrid):
        text = jz("trace", "--dry-run", "gen-text", "-m", hybrid, "--ids", "9,8,7", "-n", 2).text
        assert "4 caches after iteration 0: 3 positions each" in text and "4 recurrent states" in text

    def test_a_mask_is_that_of_the_layers_that_attend(self, jz, hybrid):
        assert jz("mask", "-m", hybrid, "--prompt", "Why?").code == 0
        jz("mask", "-m", hybrid, "--prompt", "Why?", "--layer", 3).refuses(2, "--layer")

    def test_it_runs_without_torch(self, folders):
        assert not HEAVY & modules_after("gen-text", "-m", folders["qwen3_5_moe"], "Why?", "-n", 2)


class TestPictures:
    @pytest.mark.parametrize("kind", KINDS)
    def test_two_pictures_agree_with_transformers(self, jz, folders, tmp_path, kind):
        """One has too few pixels, and the other too many."""
        files = [noise_picture(tmp_path / "small.png", 50, 21), noise_picture(tmp_path / "large.png", 150, 330)]
        model = oracle(folders[kind])
        ids, inputs = expected_prompt(folders[kind], "What differs?", files)
        for backend in BACKENDS:
            pictures = ["--image", files[0], "--image", files[1], "--backend", backend]
            result = jz("gen-text", "What differs?", "-m", folders[kind], *pictures, *ANSWER).json
            assert result["prompt_ids"] == ids
            assert_agrees(result, model, **inputs)

    def test_a_placeholder_that_the_user_spells_stays_text(self, jz, hybrid, tmp_path):
        picture = noise_picture(tmp_path / "picture.png", 64, 64)
        ids = jz("gen-text", "<|image_pad|>", "-m", hybrid, "--image", picture, *ANSWER).json["prompt_ids"]
        assert ids.count(VISION_IDS["image_token_id"]) == 4

    def test_what_cannot_take_a_picture_is_refused(self, jz, own_hybrid, tmp_path):
        picture = noise_picture(tmp_path / "picture.png", 64, 64)
        Image.new("RGB", (402, 2)).save(tmp_path / "strip.png")
        jz("gen-text", "Why?", "-m", own_hybrid, "--image", tmp_path / "strip.png").refuses(2, "402x2")
        edit_weights(own_hybrid / "model.safetensors", lambda weights: weights.pop("model.visual.pos_embed.weight"))
        jz("gen-text", "Why?", "-m", own_hybrid, "--image", picture).refuses(3, "pos_embed")
        (own_hybrid / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
        jz("gen-text", "Why?", "-m", own_hybrid, "--image", picture).refuses(3, "<|image_pad|>")
