"""HunyuanImage against data from its publisher's code. JZ_HUNYUAN_GOLDEN names its folder."""

import json
import os
import re
from collections import defaultdict
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

from jiuzhang_cli.checkpoints.parts import Part
from jiuzhang_cli.checkpoints.weight_files import TEXT
from jiuzhang_cli.checkpoints.weights import manifest
from jiuzhang_cli.engine.buffers import Buffer
from jiuzhang_cli.engine.scheduler import Scheduler
from jiuzhang_cli.families.hunyuan_image.pipeline import HunyuanImage
from jiuzhang_cli.families.hunyuan_image.sequence import buckets, nearest_bucket
from jiuzhang_cli.images.request import ImageRequest
from jiuzhang_cli.model import Model
from jiuzhang_cli.models.text import Sizes
from jiuzhang_cli.multimodal.runner import Runner, plans_of
from jiuzhang_cli.runtime.loading import unchanged
from jiuzhang_cli.runtime.options import Options

pytestmark = pytest.mark.skipif("JZ_HUNYUAN_GOLDEN" not in os.environ, reason="JZ_HUNYUAN_GOLDEN is not set")
GOLDEN = Path(os.environ.get("JZ_HUNYUAN_GOLDEN", "")).absolute()
TEXT_CASES = ["base-text", "instruct-text", "instruct-text-image"]
PICTURE_CASES = [
    *("base-square", "base-wide", "instruct-tall", "distil-square", "instruct-auto-size", "instruct-think"),
    *("distil-recaption", "instruct-edit-one", "distil-edit", "instruct-edit-two"),
]
REASONS = {"image": "none", "recaption": "recaption", "think_recaption": "think"}
both_backends = pytest.mark.parametrize("backend", ["reference", "tuned"])


def read_case(name):
    folder = GOLDEN / "cases" / name
    return json.loads((folder / "case.json").read_text(encoding="utf-8")), load_file(folder / "tensors.safetensors")


def assert_close(ours, theirs):
    assert ours.shape == theirs.shape and np.abs(ours - theirs).max() <= 2e-4


def channels_last(planes):
    return np.moveaxis(planes, -3, -1)


@pytest.fixture
def runs(monkeypatch):
    """By stage, the inputs and outputs of each run."""
    seen = defaultdict(list)
    run = Scheduler.run

    def recorded(self, stage, **inputs):
        ponds = {name: Buffer.of(values).numpy().copy() for name, values in inputs.items()}
        outputs = run(self, stage, **inputs)
        ponds |= {name: buffer.numpy().copy() for name, buffer in outputs.items()}
        seen[stage.name].append(ponds)
        if stage.plan.stage == "text":
            seen["text"].append(ponds)
        return outputs

    monkeypatch.setattr(Scheduler, "run", recorded)
    return seen


def shared_arguments(case, backend):
    arguments = [case["prompt"], "-m", GOLDEN / "checkpoints" / case["checkpoint"], "--backend", backend, "--json"]
    arguments += ["--seed", case.get("seed", 0)]
    arguments += ["--system", case["system_prompt"]] if "system_prompt" in case else []
    return arguments + [word for name in case.get("images", ()) for word in ("--image", GOLDEN / name)]


def check_references(runs, case, golden):
    for index in range(len(case.get("images", ()))):
        assert_close(runs["vae_encode"][index]["latents"][0], channels_last(golden[f"cond{index}.latents"]))
        assert_close(runs["vision"][index]["features"][0], golden[f"cond{index}.vit_embeddings"])


def check_text_stage(runs, golden):
    """Check the tokens that were fed, their positions, and the logits from the end of the prompt on."""
    prompt = golden["text.token_ids"][0]
    fed = np.concatenate([run["ids"][0] for run in runs["text"]])
    assert fed.tolist() == [*prompt, *golden["text.generated_ids"][:-1]]
    positions = np.concatenate([run["positions"][0] for run in runs["text"]])
    assert np.array_equal(positions[: len(prompt)], golden["text.positions"])
    logits = [run["logits"][0, -1] for run in [runs["prefill"][-1], *runs["decode"]]]
    assert_close(np.stack(logits), golden["text.logits"])


def test_every_case_is_run():
    assert {folder.name for folder in (GOLDEN / "cases").iterdir()} == {*TEXT_CASES, *PICTURE_CASES, "vae"}


@both_backends
@pytest.mark.parametrize("name", TEXT_CASES)
def test_text(jz, runs, name, backend):
    case, golden = read_case(name)
    options = ["-n", case["max_new_tokens"], "--temperature", 0, "--no-lookahead"]
    result = jz("gen-text", *shared_arguments(case, backend), *options).json
    assert result["token_ids"] == golden["text.generated_ids"].tolist()
    check_references(runs, case, golden)
    check_text_stage(runs, golden)


@both_backends
@pytest.mark.parametrize("name", PICTURE_CASES)
def test_pictures(jz, runs, monkeypatch, name, backend):
    case, golden = read_case(name)
    wanted = case["result"]
    jobs = []
    condition = HunyuanImage.condition
    monkeypatch.setattr(
        HunyuanImage, "condition", lambda self, runner, job: jobs.append((self, job)) or condition(self, runner, job)
    )
    monkeypatch.setattr("jiuzhang_cli.text.model.TextModel.can_look_ahead", False)
    reason = REASONS[case["bot_task"]]
    size = "auto" if case["size"] == "auto" else f"{wanted['width']}x{wanted['height']}"
    options = ["--size", size, "--steps", case["steps"], "--guidance", case["guidance"], "--reason", reason]
    options += [] if reason == "none" else ["--temperature", 0]
    result = jz("gen-image", *shared_arguments(case, backend), *options, "-o", "out.png").json
    ((family, job),) = jobs

    assert (result["images"][0]["width"], result["images"][0]["height"]) == (wanted["width"], wanted["height"])
    assert result.get("reasoning") == wanted.get("reasoning_text")
    if case["size"] != "auto":
        asked = (case["size"]["width"], case["size"]["height"])
        assert nearest_bucket(asked, family.template.buckets) == job.settings.size
    check_references(runs, case, golden)
    if "text.logits" in golden:
        check_text_stage(runs, golden)

    prefixes = np.concatenate([run["ids"] for run in runs["prefix"]])
    assert np.array_equal(prefixes, golden["token_ids"][:, : prefixes.shape[1]])
    steps = runs["denoise"]
    positions = np.concatenate([runs["prefix"][0]["positions"][0], steps[0]["positions"][0]])
    length = len(positions)
    assert job.sequence.ids == golden["token_ids"][0, :length].tolist()
    assert np.array_equal(positions, golden["positions"][:length])
    assert np.array_equal(family.attention_layout(job).rows(0, length), golden["mask"][:length, :length])
    for ours, theirs in {"timestep": "timesteps", "timestep_r": "timesteps_r", "guidance": "guidance_value"}.items():
        if theirs in golden:
            assert_close(np.array([step[ours].item() for step in steps])[: len(golden[theirs])], golden[theirs])

    assert np.array_equal(steps[0]["latents"], channels_last(golden["noise"]))
    assert_close(np.stack([step["velocity"] for step in steps[:2]]), channels_last(golden["predictions"]))
    assert_close(runs["vae_decode"][0]["latents"], channels_last(golden["final_latents"]))
    pixels, wanted_pixels = (
        np.array(Image.open(file), int) for file in ("out.png", GOLDEN / "cases" / name / "image.png")
    )
    errors = np.abs(pixels - wanted_pixels)
    assert errors.max() <= 1 and errors.mean() < 0.01


@both_backends
def test_the_vae(backend):
    _, golden = read_case("vae")
    model = Model(str(GOLDEN / "checkpoints/base"), Options(backend=backend))
    vae = replace(model.pictures.family.vae, scaling=1.0)
    encoder = vae.encode_plan(32, 48)
    decoder = vae.decode_plan(2, 3)
    runner = Runner(model.source, model.session)
    runner.arrange([Part(TEXT, [encoder, decoder], ["*"])], unchanged, "", may_keep=False)

    def drawn(noise):
        draw = np.full((1, 2, 3, vae.channels), noise, np.float32)
        return runner.results(encoder, image=channels_last(golden["encoder_input"]), draw=draw)["latents"].numpy()

    assert_close(drawn(0), channels_last(golden["posterior_mean"]))
    assert_close(drawn(1) - drawn(0), channels_last(golden["posterior_std"]))
    image = runner.run(decoder, latents=channels_last(golden["decoder_input"]))["image"]
    assert_close(image.numpy(), channels_last(golden["decoder_output"]))


def test_the_buckets():
    tables = json.loads((GOLDEN / "tables.json").read_text())
    for base, sizes in tables["buckets_height_width"].items():
        assert buckets(int(base), with_extras=True) == [(width, height) for height, width in sizes]
    for example, (kind, with_extras) in product(tables["snapping"], [("instruct", True), ("base", False)]):
        choices = buckets(1024, with_extras)
        assert nearest_bucket((example["width"], example["height"]), choices) == choices[example[f"index_{kind}"]]


def expanded(name):
    """`layers.{0..31}` stands for 32 names."""
    match = re.search(r"\{0\.\.(\d+)\}", name)
    if not match:
        return [name]
    return [each for index in range(int(match[1]) + 1) for each in expanded(name.replace(match[0], str(index), 1))]


def test_the_published_configs_weights_are_the_published_tensors():
    lines = [line.split() for line in (GOLDEN / "full-size-tensors.txt").read_text().splitlines()]
    published = {name: tuple(map(int, shape.split("x"))) for names, shape in lines for name in expanded(names)}
    assert len(published) == 5169
    model = Model(str(GOLDEN.parents[1] / "configs/HunyuanImage-3.0-Instruct-Distil"), Options(), dry=True)
    family = model.pictures.family
    edit = family.job(ImageRequest(prompt="a", image=Image.new("RGB", (64, 64))))
    planned = manifest([*plans_of(family.parts(edit)), family.backbone.plan(Sizes(1, 1))])
    read = {name: shape for name, shape in published.items() if not name.startswith("vision_model.head.")}
    assert {name: spec.shape for name, spec in planned.items()} == read
