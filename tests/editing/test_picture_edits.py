"""Edits to pictures, against forward hooks in diffusers."""

import json
from contextlib import ExitStack
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from jiuzhang_cli import ImageRequest, UsageError, load
from jiuzhang_cli.checkpoints.sources.source import ALIASES
from jiuzhang_cli.families.klein.oracle import KleinOracle
from jiuzhang_cli.families.qwen_image.oracle import QwenImageOracle
from jiuzhang_cli.images.saving import encoded
from tests.helpers import hunyuan_checkpoints, sd_checkpoints
from tests.helpers.hooks import hooked

PROMPT = "a red apple"
SMALL = {"size": "64x64", "steps": 3, "seed": 3}


@pytest.fixture(scope="module")
def sticker():
    return load("sticker")


def pixels(result):
    return np.array(result.images[0]).astype(int)


def in_calls(calls, change):
    """Make a change in only some of a module's calls."""
    counter = count()
    return lambda x: change(x) if next(counter) in calls else None


def assert_draws_alike(model, pipeline, edit, hooks, last_block, ours, theirs):
    """Compare the pixels, and the last block's values in every iteration."""
    name, block, on_input = last_block
    seen = []
    pipeline.set_progress_bar_config(disable=True)
    with ExitStack() as stack:
        for hook in [*hooks, (block, seen.append, on_input)]:
            stack.enter_context(hooked(*hook))
        expected = np.array(pipeline(prompt=PROMPT, generator=torch.manual_seed(3), **theirs).images[0])
    result = model.trace(PROMPT, keep=name, edit=edit, **ours)
    assert np.abs(pixels(result) - expected).max() <= 2 < np.abs(pixels(model.draw(PROMPT, **ours)) - expected).max()
    found = result.ponds[name].reshape(len(seen), len(seen[0]), -1, seen[0].shape[-1])
    for values, reference in zip(found, seen, strict=True):
        # diffusers puts the prompt's branch last, and its first call has the prefix too.
        reference = reference.flip(0)[:, -values.shape[1] :].numpy()
        assert np.abs(values - reference).max() <= 1e-3 * np.abs(reference).max()


def test_the_sticker_equals_hooks(sticker):
    pipeline = QwenImageOracle().load(ALIASES["sticker"])
    blocks = pipeline.transformer.transformer_blocks
    head = blocks[0].attn.to_q.out_features // blocks[0].attn.heads
    vector = torch.linspace(-1, 1, blocks[0].attn.to_q.out_features)
    prefix = sticker.trace(PROMPT, keep="layers.0.residual", steps=1).ponds["prefix/layers.0.residual"].shape[2]
    calls = count()

    def across_the_prompts_end(x):
        (x[:, prefix - 1 : prefix + 20] if next(calls) == 0 else x[:, :20]).add_(vector)

    edit = [
        "layers.1.heads[head=1] = 0",
        "layers.0.mlp_out[iteration=0:2] *= 0.5",
        "layers.1.attention_out[iteration=1] *= 2",
        {f"layers.0.residual[token=-1:{prefix + 20}] +=": vector},
        "text_encoder/layers.0.mlp_out *= 1.5",
    ]
    hooks = [
        (blocks[1].attn.to_out[0], lambda x: x[..., head : 2 * head].zero_(), True),
        (blocks[0].img_mlp, in_calls({0, 1}, lambda x: x.mul_(0.5))),
        (blocks[1].attn, in_calls({1}, lambda x: x.mul_(2))),
        (blocks[0], across_the_prompts_end),
        (pipeline.text_encoder.model.language_model.layers[0].mlp, lambda x: x.mul_(1.5)),
    ]
    last = (f"layers.{len(blocks) - 1}.residual", blocks[-1], False)
    theirs = {"width": 128, "height": 128, "sigmas": [1, 2 / 3, 1 / 3]}
    assert_draws_alike(sticker, pipeline, edit, hooks, last, {"steps": 3, "seed": 3}, theirs)


def test_a_unet_equals_hooks(sd):
    pipeline = sd_checkpoints.folder_pipeline(sd)
    pipeline.scheduler = sd_checkpoints.scheduler_for("ddim", pipeline.scheduler.config)
    unet = pipeline.unet
    parts = [*unet.down_blocks, unet.mid_block, *unet.up_blocks]
    blocks = [block for part in parts for each in getattr(part, "attentions", ()) for block in each.transformer_blocks]
    head = blocks[0].attn1.to_q.out_features // blocks[0].attn1.heads
    rows = torch.randn(10, blocks[0].attn1.to_q.out_features, generator=torch.manual_seed(0))
    edit = [
        "layers.0.heads[head=1] = 0",
        "layers.1.cross_attention_out *= 2",
        "layers.2.mlp_out[iteration=1:] += 0.5",
        {"layers.0.residual[token=3:13]": rows, "mid_block.resnets.0.conv1": np.tanh},
    ]
    hooks = [
        (blocks[0].attn1.to_out[0], lambda x: x[..., head : 2 * head].zero_(), True),
        (blocks[1].attn2, lambda x: x.mul_(2)),
        (blocks[2].ff, in_calls({1, 2}, lambda x: x.add_(0.5))),
        (blocks[0], lambda x: x[:, 3:13].copy_(rows)),
        (unet.mid_block.resnets[0].conv1, torch.tanh_),
    ]
    last = (f"layers.{len(blocks) - 1}.residual", blocks[-1], False)
    theirs = {"width": 64, "height": 64, "num_inference_steps": 3}
    assert_draws_alike(load(sd), pipeline, edit, hooks, last, SMALL | {"sampler": "ddim"}, theirs)


def test_klein_equals_hooks(klein):
    """The tokens that are edited first lie on both sides of the place where the text's stream ends."""
    pipeline = KleinOracle().load(klein)
    doubles, singles = pipeline.transformer.transformer_blocks, pipeline.transformer.single_transformer_blocks
    width = singles[0].attn.to_out.out_features
    edit = ["layers.0.mlp_out[token=-200:520] *= 3", f"layers.{len(doubles)}.attention_out *= -1"]
    hooks = [
        (doubles[0].ff_context, lambda x: x[:, -200:].mul_(3)),
        (doubles[0].ff, lambda x: x[:, :8].mul_(3)),
        (singles[0].attn.to_out, lambda x: x[..., :width].neg_(), True),
    ]
    last = (f"layers.{len(doubles) + len(singles) - 1}.residual", singles[-1], False)
    theirs = {"width": 64, "height": 64, "num_inference_steps": 3}
    assert_draws_alike(load(klein), pipeline, edit, hooks, last, SMALL, theirs)


@pytest.mark.parametrize(("family", "more"), [("qwen", {}), ("qwen", {"no_prefix_cache": True}), ("sd", {})], ids=str)
def test_an_edit_that_changes_nothing_gives_the_traces_bits(request, family, more):
    model = load(request.getfixturevalue(family))
    settings = SMALL | {"guidance": 3, "negative": "a pond, and not a fruit"} | more
    places = ["layers.0.heads", "layers.*.mlp_out", "layers.1.residual"]
    plain = model.trace(PROMPT, keep=[*places, "next_latents"], **settings)
    latents = plain.ponds.pop("sampler/next_latents")
    for edit in [[f"{place} *= 1" for place in places], plain.ponds, dict.fromkeys(places, lambda x: x)]:
        edited = model.trace(PROMPT, keep="next_latents", edit=edit, **settings)
        assert np.array_equal(edited.ponds["sampler/next_latents"], latents)
    assert model.draw(PROMPT, **settings).ponds is None


def test_each_guidance_branch_counts_from_its_own_prompts_end(qwen):
    shapes = []
    settings = SMALL | {"steps": 1, "guidance": 3, "negative": PROMPT + "!!"}
    model = load(qwen)
    prefix = model.trace(PROMPT, keep="prefix/layers.0.heads", **settings).ponds["prefix/layers.0.heads"].shape[2]
    edit = [
        "prefix/layers.0.heads[token=-1] = 7",
        {f"denoise/layers.0.heads[token=:{prefix + 1}]": lambda x: shapes.append(x.shape)},
    ]
    heads = model.trace(PROMPT, keep="layers.0.heads", edit=edit, **settings).ponds["prefix/layers.0.heads"]
    assert np.argwhere((heads[0] == 7).all(axis=-1)).tolist() == [[0, prefix - 3], [1, prefix - 1]]
    assert shapes == [(1, 3, 96), (1, 1, 96)]


def test_a_model_that_reasons_first_is_edited_too(tmp_path):
    model = load(hunyuan_checkpoints.hunyuan_image(tmp_path).folder)
    request = ImageRequest(prompt=PROMPT, size="128x384", steps=1, seed=1, edit="layers.1.heads[head=0] = 0")
    ponds = model.trace(request, keep="layers.1.heads").ponds
    for heads in (ponds["layers.1.heads"], ponds["prefix/layers.1.heads"]):
        assert not heads[..., :16].any() and heads[..., 16:].all()


def test_edits_never_reach_another_picture(sticker):
    settings = {"steps": 2, "seed": 1}
    plain = pixels(sticker.draw(PROMPT, **settings))
    edit = ["prefix/layers.0.residual *= 0.2", "layers.1.residual[iteration=1] *= 0.5"]
    both = sticker.draw(PROMPT, edit=edit, steps=2, seed=0, count=2)
    assert np.array_equal(pixels(sticker.draw(PROMPT, **settings)), plain)
    assert np.array_equal(pixels(sticker.draw(PROMPT, edit=edit, **settings)), both.images[1])
    assert not np.array_equal(both.images[1], plain)


def test_a_function_sees_the_prefix_each_time_that_its_request_is_drawn(sticker):
    factors = [0.2, 1]
    request = ImageRequest(
        prompt=PROMPT, steps=1, seed=1, edit={"prefix/layers.0.residual *=": lambda _: factors.pop()}
    )
    assert not np.array_equal(pixels(sticker.draw(request)), pixels(sticker.draw(request)))
    assert not factors


def test_a_dump_carries_one_picture_into_another_and_the_edit_is_recorded(jz, qwen, tmp_path):
    flags = ["-m", qwen, "--size", "64x64", "--steps", 2, "--seed", 1, "--guidance", 2]
    dump = tmp_path / "cwd/pond.safetensors"
    assert jz(
        "trace", "--dump", "layers.2.residual", "--dump-file", dump, "gen-image", "a pond", *flags, "-o", "a.png"
    ).text
    drawing = ["gen-image", PROMPT, *flags, "-o", "b.png", "--json", "--edit"]
    assert jz(*drawing, f"denoise/layers.2.residual = {dump}:1").json["edits"] == [
        f"denoise/layers.2.residual = {dump}:1"
    ]
    first, second = Image.open("a.png"), Image.open("b.png")
    assert np.array_equal(first, second)
    assert json.dumps(json.dumps(["denoise/layers.2.residual = pond.safetensors:1"])) in second.info["parameters"]
    assert jz("gen-image", "--from", "b.png", "-m", qwen, "-o", "c.png").text
    assert np.array_equal(Image.open("c.png"), first)
    jz(*drawing, f"denoise/layers.2.residual = {dump}", "--steps", 3).refuses(2, "2 iterations")
    jz(*drawing, f"denoise/layers.2.residual = {dump}", "--size", "96x64").refuses(2, "rows")
    jz(*drawing, f"denoise/layers.2.residual = {dump}", "--guidance", 1).refuses(2, "2 guidance branches")


def test_a_picture_with_an_array_is_not_remade_without_it(jz, sticker):
    picture = sticker.draw(PROMPT, steps=1, edit={"layers.0.residual": np.tanh}).images[0]
    Path("a.png").write_bytes(encoded(picture, "PNG"))
    jz("gen-image", "--from", "a.png").refuses(2, "--edit", "does not hold")


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        ("layers.99.residual = 0", "the layers are 0 to"),
        ("unet/layers.0.residual = 0", "no stage unet"),
        ("layers.0.residual[iteration=2] = 0", "0 to 1"),
        ("prefix/layers.0.residual[iteration=1] = 0", "no such token"),
        ("layers.0.residual[token=9999] = 0", "no such token"),
        ("layers.0.heads[head=99] = 0", "the heads"),
        ({"layers.0.residual": np.ones(7)}, "channels"),
    ],
)
def test_a_bad_edit_is_refused_before_the_run(sticker, edit, words):
    with pytest.raises(UsageError, match=words):
        sticker.pictures.prepare(ImageRequest(prompt=PROMPT, steps=2, edit=edit))
