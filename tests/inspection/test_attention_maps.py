"""jz trace --attention."""

import json
import re
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
import transformers
from diffusers.models.attention_processor import Attention
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.numpy import load_file

from jiuzhang_cli import Model, Options
from jiuzhang_cli.engine.machine import MACHINES
from jiuzhang_cli.images.request import ImageRequest
from jiuzhang_cli.inspection.attention_maps import observer, plot, text, weights
from jiuzhang_cli.inspection.attention_maps.pictures import words_of
from jiuzhang_cli.machines.attention import split_heads
from tests.helpers import checkpoints, hunyuan_checkpoints
from tests.helpers.traces import labels

EDIT = ["gen-image", "a red apple", "--image", "a.png", "--image-size", 64, "--seed", 1]


@pytest.mark.parametrize(
    ("family", "backend"), [("llama", "tuned"), ("llama", "reference"), ("qwen2, window", "tuned"), ("gpt2", "tuned")]
)
def test_text_weights_equal_transformers_eager_ones(jz, tmp_path, monkeypatch, family, backend):
    monkeypatch.setattr("jiuzhang_cli.text.sizing.CHUNK_TOKENS", 32)
    monkeypatch.setattr(weights, "SLAB_SCORES", 2000)
    model = checkpoints.llama(tmp_path / "model", **checkpoints.FAMILIES[family])
    run = ["gen-text", "--raw", "ab " * 20, "-m", model, "-n", 70, "--ignore-eos", "--backend", backend, "--json"]
    assert jz("trace", "--attention", "a.safetensors", *run, "-o", "traced.json").code == 0
    result = jz(*run).json
    assert json.loads(Path("traced.json").read_text())["token_ids"] == result["token_ids"]
    ids = result["prompt_ids"] + result["token_ids"][:-1]
    oracle = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        expected = [layer[0].numpy() for layer in oracle(torch.tensor([ids]), output_attentions=True).attentions]
    found = load_file("a.safetensors")
    names = labels("a.safetensors")
    assert names["token_ids"] == ids
    prompt = len(result["prompt_ids"])
    for layer, shares, theirs in zip(names["shares"]["layers"], found["shares"], expected, strict=True):
        assert np.abs(found[layer] - theirs).max() < 1e-5
        assert np.array_equal(found[layer] == 0, theirs == 0)
        from_answer = theirs[:, prompt:].mean(axis=(0, 1))
        assert shares[1] == pytest.approx([part.sum() for part in np.split(from_answer, [1, prompt])], abs=1e-5)


def test_a_unets_weights_and_heat_equal_diffusers(jz, sd, monkeypatch):
    pipeline = diffusers.StableDiffusionPipeline.from_pretrained(sd, safety_checker=None)
    pipeline.scheduler = diffusers.EulerDiscreteScheduler.from_config(pipeline.scheduler.config)
    pipeline.unet.set_default_attn_processor()
    names = {module: name for name, module in pipeline.unet.named_modules()}
    seen = {}
    scores = Attention.get_attention_scores

    def spy(module, *arguments):
        both_branches = scores(module, *arguments)
        seen.setdefault(names.get(module), []).append(both_branches[module.heads :].numpy())
        return both_branches

    monkeypatch.setattr(Attention, "get_attention_scores", spy)
    pipeline("a pond", width=64, height=32, num_inference_steps=2, generator=torch.Generator().manual_seed(1))
    run = ["gen-image", "a pond", "-m", sd, "--size", "64x32", "--steps", 2, "--seed", 1, "--sampler", "euler"]
    assert jz("trace", "--attention", "a.safetensors", "--ponds", "attn?", *run).code == 0
    found = load_file("a.safetensors")
    assert found.keys() - {"heat", "shares"} == seen.keys() - {None}
    assert all(np.abs(found[name] - np.mean(seen[name], axis=0)).max() < 1e-4 for name in seen.keys() - {None})

    layer = "down_blocks.0.attentions.0.transformer_blocks.0.attn2"
    assert jz("trace", "--attention", "a.safetensors", "--ponds", layer, *run).code == 0
    heat = load_file("a.safetensors")["heat"]
    words = labels("a.safetensors")["heat"]
    assert [word["text"] for word in words] == ["a", "pond"] and heat.shape[2] == 2 * heat.shape[1]
    expected = np.mean(seen[layer], axis=(0, 1))[:, words[1]["keys"]].sum(axis=1)
    assert np.abs(heat[1].ravel() - expected).max() < 1e-4


def test_a_block_causal_picture_follows_its_mask_with_or_without_the_prefix_cache(jz, qwen):
    Image.new("RGB", (72, 56), "teal").save("a.png")
    run = [*EDIT, "-m", qwen, "--steps", 2, "--guidance", 2, "--negative", "something else", "--backend", "reference"]
    assert jz("trace", "--attention", "cached.safetensors", *run).code == 0
    assert jz("trace", "--attention", "whole.safetensors", *run, "--no-prefix-cache").code == 0
    assert jz("mask", "-m", qwen, "--prompt", *EDIT[1:6], "-o", "mask.npy").code == 0
    cached = load_file("cached.safetensors")
    whole = load_file("whole.safetensors")
    assert cached.keys() == whole.keys() and all(np.abs(cached[name] - whole[name]).max() < 1e-4 for name in whole)
    layer = whole["transformer_blocks.0.attn"]
    assert np.array_equal((layer != 0).any(axis=0), np.load("mask.npy")) and np.allclose(layer.sum(axis=2), 1)
    names = labels("whole.safetensors")
    assert [source["text"] for source in names["heat"]] == ["a", "red", "apple", "img0"]
    assert names["shares"]["keys"] == ["text 1", "img0", "text 2", "target"]
    assert whole["heat"][3].mean() == pytest.approx(whole["shares"][:, 3, 1].mean(), abs=1e-5)


def test_a_decoder_that_reasons_and_reads_pictures(jz, tmp_path):
    Image.new("RGB", (72, 56), "teal").save("a.png")
    model = hunyuan_checkpoints.hunyuan_image(tmp_path / "model").folder
    request = ["a pond", "-m", model, "--image", "a.png", "--seed", 1]
    trace = ["trace", "--attention", "a.safetensors", "--ponds", "layers.0"]
    assert jz(*trace, "gen-image", *request, "--steps", 1, "--size", "128x384", "--reason", "recaption").code == 0
    found = load_file("a.safetensors")
    names = labels("a.safetensors")
    assert [source["text"] for source in names["heat"]][:2] == ["a", "pond"] and found["heat"].shape[1:] == (24, 8)
    assert np.allclose(found["model.layers.0.self_attn"].sum(axis=2), 1, atol=1e-5)
    assert jz(*trace, "gen-text", *request, "-n", 2, "--ignore-eos").code == 0
    layer = load_file("a.safetensors")["model.layers.0.self_attn"]
    assert layer.shape[1] == len(labels("a.safetensors")["tokens"]) and np.allclose(layer.sum(axis=2), 1, atol=1e-5)
    assert np.triu(layer, 1).any()


@pytest.mark.parametrize(
    ("machine", "options"),
    [
        ("attention", {"head_width": 4, "segments": None}),
        ("attention", {"head_width": 4, "segments": ((0, 1, -1, False), (2, 5, 0, True))}),
        ("cached_attention", {"window": 3}),
        ("cached_image_attention", {}),
        ("prefixed_attention", {}),
        ("prefixed_attention", {"text": 2}),
    ],
)
def test_the_weights_mix_the_values_as_each_machine_does(machine, options):
    attending = {name for name, found in MACHINES.items() if found.kind == "attention"}
    assert weights.READERS.keys() == attending - {"packed_attention"}  # an encoder is refused
    torch.manual_seed(0)
    q = torch.randn(1, 6, 16)
    k, v = torch.randn(2, 1, 6, 8)
    keys, values = torch.randn(2, 2, 2, 12, 4)
    cache = (keys, values, torch.tensor([[1, 9 if machine == "prefixed_attention" else 3, 9]]))
    reads, all_values = {
        "attention": ((q, k, v), split_heads(v, 4)[0]),
        "cached_attention": ((q, *cache), values[1, :, :9]),
        "cached_image_attention": ((q, *cache), values[1, :, :9]),
        "prefixed_attention": ((q, k, v, *cache), torch.cat([values[1, :, :9], split_heads(v, 4)[0]], dim=1)),
    }[machine]
    (slab,) = weights.READERS[machine](*reads, **options).slabs()
    expected = split_heads(MACHINES[machine].compute(*reads, **options), 4)[0]
    assert torch.allclose(slab.weights @ all_values.repeat_interleave(2, dim=0), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("prompt", "words"),
    [
        ("user, the assistant's café!", ["user", "the", "assistant's", "café"]),
        ("  两只猫 cats", ["两", "只", "猫", "cats"]),
        ("?!", []),
    ],
)
def test_words_are_the_users_own(qwen, prompt, words):
    drawing = Model(str(qwen), Options(), dry=True).pictures.prepare(ImageRequest(prompt=prompt, size=(32, 32)))
    assert [word.text for word in words_of(drawing.prompt_keys)] == words


@given(st.lists(st.integers(1, 9), min_size=1, max_size=6))
def test_a_long_texts_heat_map_sums_blocks(chunks):
    length = sum(chunks)
    whole = np.tril(np.random.default_rng(length).random((length, length)))
    heat_map = text.HeatMap(8)
    for end, count in zip(np.cumsum(chunks), chunks, strict=True):
        heat_map.add(end - count, whole[end - count : end, :end])
    starts = np.arange(0, length, heat_map.scale)
    blocks = np.add.reduceat(np.add.reduceat(whole, starts, axis=0), starts, axis=1)
    assert len(starts) <= 8 and np.allclose(heat_map.mean(), blocks / blocks.sum(axis=1, keepdims=True))


def test_plots_hold_the_users_text_as_text_and_change_no_picture(jz, llama, qwen):
    assert jz("trace", "--attention", "a.svg", "gen-text", "$\\x{$ <b>\n", "-m", llama, "-n", 2).code == 0
    assert all(label in Path("a.svg").read_text() for label in ("&lt;|im_start|&gt;", ">$<", "from answer"))
    Image.new("RGB", (72, 56), "teal").save("a.png")
    run = [*EDIT, "-m", qwen, "--steps", 1]
    assert jz("trace", "--attention", "a.svg", "--ponds", "transformer_blocks.1", *run, "-o", "traced.png").code == 0
    assert all(label in Path("a.svg").read_text() for label in (">apple ", ">img0 ", "transformer_blocks.1.attn"))
    assert jz(*run, "-o", "plain.png").code == 0
    assert Path("traced.png").read_bytes() == Path("plain.png").read_bytes()


def test_refusals(jz, llama, sd, monkeypatch):
    answer = ["gen-text", "hi", "-m", llama, "-n", 1]
    picture = ["gen-image", "a pond", "-m", sd, "--steps", 1]
    jz("trace", "--attention", "a.gif", *answer).refuses(2, ".safetensors")
    jz("trace", "--attention", "a.png", "--dry-run", *answer).refuses(2, "dry run")
    jz("trace", "--attention", "a.png", "--plot", "a.png", *answer).refuses(2, "same file")
    jz("trace", "--attention", llama / "model.safetensors", *answer).refuses(2, "also an input")
    jz("trace", "--attention", "a.png", "--ponds", "mlp", *answer).refuses(2, "mlp", "model.layers.0.self_attn")
    jz("trace", "--attention", "a.png", "--ponds", "attn1", *picture).refuses(2, "attn1", "attn2")
    jz("trace", "--attention", "a.png", *picture, "--count", 2).refuses(2, "--count")
    choices = ["--choice", "yes indeed", "--choice", "no way", "-n", 20]
    jz("trace", "--attention", "a.png", *answer, *choices).refuses(2, "--attention", "--choice")
    monkeypatch.setattr(observer, "MOST_KEPT_BYTES", 1000)
    jz("trace", "--attention", "a.safetensors", *answer).refuses(2, "limit", "--ponds")
    assert not list(Path().iterdir())


def test_each_heads_tile_holds_that_heads_weights(jz, llama, qwen, monkeypatch):
    drawn = []
    monkeypatch.setattr(plot, "draw_text_heads", lambda figure, maps, tokens: drawn.append(maps) or 1)
    monkeypatch.setattr(plot, "draw_picture_heads", lambda figure, names, whole, maps: drawn.append(maps) or 1)
    for run in (["gen-text", "hi", "-m", llama, "-n", 3], ["gen-image", "a pond", "-m", qwen, "--steps", 2]):
        assert jz("trace", "--attention", "a.png", "--heads", *run, "--seed", 1).code == 0
        assert jz("trace", "--attention", "a.safetensors", *run, "--seed", 1).code == 0
        saved = load_file("a.safetensors")
        names = labels("a.safetensors")
        maps = drawn.pop()
        assert list(maps) == names["shares"]["layers"]
        for layer, heads in maps.items():
            if "heat" in names:
                heads = heads[:, 1].reshape(len(heads), -1)
                saved[layer] = saved[layer][:, -heads.shape[1] :, names["heat"][1]["keys"]].sum(axis=2)
            assert np.allclose(heads, saved[layer], atol=1e-5)


def test_plots_by_head_and_a_pictures_scales(jz, llama, qwen):
    def labels_of(*arguments):
        assert jz("trace", "--attention", "a.svg", *arguments).code == 0
        return " ".join(re.findall(r">([^<>]+)</text>", Path("a.svg").read_text()))

    answer = ["gen-text", "--raw", "$x$", "-m", llama, "-n", 1]
    assert "each head of 2 layers" in labels_of("--heads", *answer)
    assert "head 3" in labels_of("--heads", "--ponds", "layers.1", *answer)
    picture = ["gen-image", "a pond", "-m", qwen, "--steps", 1, "--seed", 1]
    assert "pond" in labels_of("--heads", "--ponds", "transformer_blocks.1", *picture)
    assert "that the words get" in labels_of("--heads", *picture)
    assert jz("trace", "--attention", "a.safetensors", *picture).code == 0
    share = load_file("a.safetensors")["heat"].sum(axis=0).mean()
    text = labels_of(*picture)
    assert f"the words get {share:.1%} of the attention" in text and "×1" in text
    assert "the words get 0.0%" in labels_of("gen-image", "?!", *picture[2:])
