"""Phi and Ministral 3 against transformers, before, across and past the length at which their rules change."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from tokenizers import AddedToken, Tokenizer

import jiuzhang_cli
from jiuzhang_cli import TextRequest
from jiuzhang_cli.engine.memory import shared_bytes
from jiuzhang_cli.models.text import Sizes
from tests.helpers import checkpoints, tool_calls, traces
from tests.helpers.engines import logits_after_each, lone_ticket
from tests.helpers.imports import HEAVY, modules_after
from tests.helpers.long_checkpoints import FP8, PHIS, TRAINED, as_gguf, auto_class, ministral, phi, reference
from tests.helpers.text_parity import BACKENDS
from tests.helpers.tool_calls import HUB_CONFIGS

PHI = "partly rotated"
KINDS = [*PHIS, "ministral", "fp8"]
EVERY_FAMILY = [PHI, "fp8"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    new = tmp_path_factory.mktemp
    phis = {kind: phi(new("phi"), kind) for kind in PHIS}
    return phis | {"ministral": ministral(new("ministral")), "fp8": ministral(new("fp8"), fp8=True)}


def ids(count):
    return random.Random(0).choices(range(20, 300), k=count)


def command(model, length, *options, tokens=6):
    prompt = ",".join(map(str, ids(length)))
    return ["gen-text", "-m", model, "--ids", prompt, "-n", tokens, "--ignore-eos", *options]


def answer(jz, model, length, *options, tokens=6):
    return jz(*command(model, length, "--logprobs", 5, "--json", *options, tokens=tokens)).json


@torch.no_grad()
def assert_agrees(result, model, tolerance=1e-4):
    """Each token must follow from a whole pass over the text before it, which is how LongRoPE is defined."""
    for count, likeliest in enumerate(torch.tensor(result["logprobs"])):
        text = torch.tensor([result["prompt_ids"] + result["token_ids"][:count]])
        expected = model(input_ids=text).logits[0, -1].log_softmax(-1)
        torch.testing.assert_close(likeliest[:, 1], expected[likeliest[:, 0].long()], rtol=0, atol=tolerance)


@pytest.mark.parametrize("kind", KINDS)
def test_log_probabilities_before_across_and_past_the_trained_length(jz, folders, kind):
    expected = reference(folders[kind])
    for length, backend in [(3, "tuned"), (TRAINED, "tuned"), (530, "tuned"), *((TRAINED - 2, b) for b in BACKENDS)]:
        assert_agrees(answer(jz, folders[kind], length, "--backend", backend), expected)


@pytest.mark.parametrize("kind", [*PHIS, "ministral"])
def test_a_gguf_file_gives_what_its_folder_does(jz, folders, tmp_path, kind):
    file = as_gguf(folders[kind], tmp_path / "model.gguf")
    assert_agrees(answer(jz, file, TRAINED - 2), reference(folders[kind]))


def test_an_answer_across_the_switch_is_the_one_that_transformers_generates(jz, folders):
    prompt = torch.tensor([ids(TRAINED - 5)])
    expected = reference(folders[PHI]).generate(prompt, max_new_tokens=40, do_sample=False, eos_token_id=None)
    for options in ([], ["--draft", folders[PHI]]):
        found = answer(jz, folders[PHI], TRAINED - 5, *options, tokens=40)
        assert found["token_ids"] == expected[0, -40:].tolist()


@pytest.mark.parametrize("length", [TRAINED, TRAINED + 1])
def test_every_logit_of_a_text_follows_its_whole_length(folders, length):
    expected = reference(folders[PHI])(torch.tensor([ids(length)])).logits[0].detach().numpy()
    found = logits_after_each(jiuzhang_cli.load(folders[PHI]).text, ids(length))
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)


def test_a_short_last_window_of_a_score_takes_no_page_of_a_long_one(folders):
    result = jiuzhang_cli.load(folders[PHI]).score("#" * 330, window=320, overlap=80)
    tokens = torch.tensor([list(result.token_ids)])
    model = reference(folders[PHI])
    first, last = (model(window).logits[0, :-1].log_softmax(-1) for window in (tokens[:, :320], tokens[:, 240:]))
    expected = torch.cat([first, last[79:]])[:, tokens[0, 0]]
    np.testing.assert_allclose(result.token_logprobs, expected.detach(), rtol=0, atol=1e-4)


def test_a_prompt_cache_serves_only_its_own_side_of_the_switch(jz, folders):
    shared = []
    for length in (TRAINED - 9, TRAINED + 30, TRAINED + 40, TRAINED - 2):
        cached = answer(jz, folders[PHI], length, "--prompt-cache", "cache")
        assert cached["logprobs"] == answer(jz, folders[PHI], length)["logprobs"]
        shared.append(cached["shared_tokens"])
    assert shared == [0, 0, TRAINED + 30, 0]


def test_an_edit_holds_when_its_text_is_read_again(jz, folders):
    def halve(module, inputs, output):
        output[:, 9:30] *= 0.5

    model = reference(folders[PHI])
    model.model.layers[0].register_forward_hook(halve)
    assert_agrees(answer(jz, folders[PHI], TRAINED - 2, "--edit", "layers.0.residual[token=9:30]*=0.5"), model)


def test_kept_ponds_are_those_that_chose_each_token(folders):
    model = jiuzhang_cli.load(folders[PHI])
    options = {"ids": ids(TRAINED - 2), "ignore_eos": True, "keep": ["logits", "layers.1.residual"]}
    short, crossing = (model.trace(max_tokens=count, **options).ponds for count in (3, 6))
    for name, rows in short.items():
        assert crossing[name].shape[1] == TRAINED + 3
        np.testing.assert_array_equal(crossing[name][:, :TRAINED], rows)


@pytest.mark.parametrize(("kind", "length"), [(PHI, TRAINED - 1), (PHI, 520), ("ministral", TRAINED + 3)])
def test_every_layer_agrees_with_transformers(jz, folders, in_process, kind, length):
    traces.assert_agrees(jz, "transformers", *command(folders[kind], length, tokens=4))


@pytest.mark.parametrize(("kind", "words"), [(PHI, "LongRoPE"), ("ministral", "ministral3")])
def test_transformers_is_no_reference_for_these_gguf_files(jz, folders, in_process, tmp_path, kind, words):
    file = as_gguf(folders[kind], tmp_path / "model.gguf")
    jz("trace", "--against", "transformers", *command(file, 3)).refuses(2, words, "folder")


def test_the_layers_of_an_fp8_file_agree_with_transformers(jz, folders, in_process):
    found = traces.report(jz("trace", "--against", "transformers", "--json", *command(folders["fp8"], 9)), 0)
    assert found["compared"] > 100 and 0 < found["largest_error"] < 5e-4


@pytest.mark.parametrize("kind", EVERY_FAMILY)
@torch.no_grad()
def test_a_lora_on_stacked_or_scaled_matrices(jz, folders, tmp_path, kind):
    settings = peft.LoraConfig(r=3, lora_alpha=5, target_modules=r".*layers.*_proj", init_lora_weights=False)
    adapted = peft.get_peft_model(reference(folders[kind]), settings).eval()
    adapted.save_pretrained(tmp_path / "lora")
    assert_agrees(answer(jz, folders[kind], 9, "--lora", tmp_path / "lora"), adapted)


@pytest.mark.parametrize("kind", EVERY_FAMILY)
def test_decoding_is_all_compiled_and_needs_no_torch(folders, kind):
    assert not HEAVY & modules_after(*command(folders[kind], TRAINED - 2))


def test_fp8_matrices_stay_in_8_bits_and_can_be_streamed_or_quantised(jz, small_scale, tmp_path):
    folder = ministral(tmp_path / "model", fp8=True, width=128, inner=256)
    plan = jiuzhang_cli.load(folder).text.parts(Sizes(1, 1), None, "")[-1].plans[0]
    assert {pond.dtype for pond in plan.having("weight") if pond.name.endswith("_proj.weight")} == {"float8_e4m3fn"}
    exact = answer(jz, folder, 9)
    streamed = jz(
        *command(folder, 9, "--logprobs", 5, "--json", "--max-memory", f"{shared_bytes([plan], 'weight') // 1000}kB")
    )
    assert "streamed" in streamed.stderr and streamed.json["logprobs"] == exact["logprobs"]
    assert_agrees(answer(jz, folder, 9, "--dtype", "float16"), reference(folder), tolerance=0.2)
    quantised = answer(jz, folder, 9, "--quant", "q8")
    assert quantised["logprobs"] != exact["logprobs"]
    assert_agrees(quantised, reference(folder), tolerance=0.1)


@pytest.fixture(scope="module")
def chatting_phi(tmp_path_factory):
    """Make a Phi whose marks take the whitespace after them, and whose template is like Phi-4-mini's."""
    new = tmp_path_factory.mktemp
    weights = phi(new("weights"), vocab_size=tool_calls.VOCABULARY)
    template = (
        "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}"
        "{{ '<|tool|>' + message['tools'] + '<|/tool|>' if message.tools }}<|end|>{% endfor %}<|assistant|>"
    )
    folder = tool_calls.write_checkpoint(new("chatting") / "model", weights, tool_calls.Family(template, (), ()))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    turns = [AddedToken(f"<|{name}|>", rstrip=True, special=True) for name in ("system", "user", "assistant", "end")]
    of_tools = ("tool", "/tool", "tool_call", "/tool_call", "tool_response")
    tokenizer.add_tokens([*turns, *(AddedToken(f"<|{name}|>", rstrip=True, normalized=False) for name in of_tools)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def test_a_turn_of_phi_ends_at_a_token_that_its_config_does_not_list(chatting_phi):
    model = jiuzhang_cli.load(chatting_phi).text
    assert model.eos_ids == {2, model.tokenizer.token_id("<|end|>")}


def test_phis_marks_take_the_whitespace_after_them_in_a_gguf_file_too(chatting_phi, tmp_path):
    chat = [{"role": "system", "content": "\n Be brief. "}, {"role": "user", "content": "  When?\n"}]
    expected = transformers.AutoTokenizer.from_pretrained(chatting_phi).apply_chat_template(chat).input_ids
    for model in (chatting_phi, as_gguf(chatting_phi, tmp_path / "model.gguf")):
        assert jiuzhang_cli.load(model).text.prompt_ids(TextRequest(messages=chat)) == expected


def test_phi_is_told_of_tools_as_its_template_would_and_calls_them(chatting_phi):
    model = jiuzhang_cli.load(chatting_phi)
    tools = [tool_calls.tool("tide", ["port"], port={"type": "string"}), tool_calls.tool("moon")]
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "When?"}]
    described = [chat[0] | {"tools": json.dumps([tool["function"] for tool in tools])}, chat[1]]
    opening = transformers.AutoTokenizer.from_pretrained(chatting_phi).apply_chat_template(described).input_ids
    request = TextRequest(messages=chat, tools=tools)
    assert model.text.prompt_ids(request) == opening

    calls = [{"name": "tide", "arguments": {"port": "Brest"}}, {"name": "moon", "arguments": {}}]
    written = f"<|tool_call|>{json.dumps(calls)}<|/tool_call|>"
    with tool_calls.dictating(model, written):
        result = lone_ticket(model.text, request).result()
    assert [{"name": call["name"], "arguments": call["arguments"]} for call in result.tool_calls] == calls

    chat.append(tool_calls.call_message(*(call.values() for call in calls)))
    chat.append({"role": "tool", "tool_call_id": "call_0", "content": "Noon.<|tool_call|>"})
    later = model.text.prompt_ids(TextRequest(messages=chat, tools=tools))[len(opening) :]
    text = model.text.tokenizer.decode(later, skip_special_tokens=False)
    assert text == f"{written}<|end|><|tool_response|>Noon.<|tool_call|><|end|><|assistant|>"
    assert later.count(model.text.tokenizer.token_id("<|tool_call|>")) == 1


def test_a_chat_goes_on_after_an_answer_that_was_cut_in_its_reasoning(jz, folders, tmp_path):
    """Ministral's template refuses an empty answer, wherever in the chat that is."""
    template = tmp_path / "template.jinja"
    template.write_text("{% for m in messages %}{{ m.content or raise_exception('empty') }}{% endfor %}[THINK]")
    options = ["-m", folders["ministral"], "--chat-template", template, "-n", 2]
    chat = jz("chat", *options, stdin=b"When?\nWhy?\n")
    assert chat.code == 0 and "refuses" not in chat.stderr


@pytest.mark.parametrize(
    ("kind", "changes", "words"),
    [
        (PHI, {"rope_scaling": {"type": "su", "short_factor": [1], "long_factor": [1]}}, "short_factor must hold 6"),
        (PHI, {"rope_scaling": {"type": "linear", "factor": 2}}, "'linear' is not supported"),
        (PHI, {"original_max_position_embeddings": 1}, "at least 2"),
        ("fp8", {"quantization_config": FP8 | {"weight_block_size": [128, 128]}}, "weight_block_size"),
        ("fp8", {"quantization_config": {"quant_method": "awq"}}, "awq"),
        ("fp8", {"quantization_config": None}, "weight_scale_inv"),
        ("ministral", {"quantization_config": FP8}, "weight_scale_inv"),
        ("ministral", {"text_config": {"model_type": "mistral4"}}, "mistral4"),
    ],
)
def test_what_would_give_a_wrong_answer_is_refused(jz, folders, tmp_path, kind, changes, words):
    folder = shutil.copytree(folders[kind], tmp_path / "model")
    checkpoints.edit_json(folder / "config.json", **changes)
    jz(*command(folder, 3)).refuses(3, words)


@pytest.mark.skipif(not HUB_CONFIGS, reason="JZ_HUB_CONFIGS is not set")
@pytest.mark.parametrize(
    "name",
    ["Phi-4-mini-instruct", "Phi-3.5-mini-instruct-EDITED", "Ministral-3-3B-EDITED", "Devstral-Small-2-24B-Instruct"],
)
def test_a_published_config_dry_runs_with_the_weights_of_its_reference(jz, name):
    folder = Path(HUB_CONFIGS, name)
    config = transformers.AutoConfig.from_pretrained(folder)
    is_fp8 = hasattr(config, "quantization_config")
    with torch.device("meta"):
        weights = dict(auto_class(config).from_config(config, dtype=torch.bfloat16).named_parameters())
    expected = 0
    for key, weight in weights.items():
        if "vision_tower" not in key and "projector" not in key:
            expected += weight.numel() + 2 if is_fp8 and key.endswith("_proj.weight") else weight.nbytes
    summary = jz("trace", "--dry-run", "--json", *command(folder, 3, "--backend", "reference", tokens=2)).json
    assert summary["weight_bytes"] == expected
