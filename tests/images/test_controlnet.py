"""ControlNets, against diffusers' pipelines in float32."""

import json
import shutil
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import jiuzhang_cli
from jiuzhang_cli.families.stable_diffusion.oracle import StableDiffusionOracle
from tests.helpers import sd_checkpoints
from tests.helpers.budgets import tightest
from tests.helpers.checkpoints import edit_json
from tests.helpers.mock_hub import fill_cache
from tests.helpers.pictures import picture
from tests.helpers.sd_checkpoints import PROMPT, assert_close, drawn, original_controlnet, reference
from tests.helpers.tool_calls import HUB_CONFIGS
from tests.helpers.traces import assert_agrees

WEIGHTS = "diffusion_pytorch_model.safetensors"
HINT = picture(70, 50, "RGB", seed=4)  # which is drawn at 64x48
PLAIN_BLOCKS = {"down_block_types": ["DownBlock2D"] * 3, "mid_block_type": "UNetMidBlock2D"}


@pytest.fixture(scope="module")
def control(sd, tmp_path_factory):
    return sd_checkpoints.controlnet(tmp_path_factory.mktemp("control"), sd)


@pytest.fixture(scope="module")
def sdxl(tmp_path_factory):
    return sd_checkpoints.stable_diffusion_xl(tmp_path_factory.mktemp("sdxl"))


@pytest.fixture(scope="module")
def control_xl(sdxl, tmp_path_factory):
    return sd_checkpoints.controlnet(tmp_path_factory.mktemp("control-xl"), sdxl)


def controlled(control):
    HINT.save("hint.png")
    return ["--control", control, "--control-image", "hint.png"]


def pipeline_for(base, control, task=diffusers.AutoPipelineForText2Image):
    network = diffusers.ControlNetModel.from_pretrained(control)
    return task.from_pipe(StableDiffusionOracle().load(base), controlnet=network)


def quick(jz, base, control, *options):
    return drawn(jz, base, *controlled(control), "--steps", 1, "--guidance", 1, *options)


def test_it_is_diffusers_on_both_backends_and_with_a_lora(jz, sd, control):
    pipeline = pipeline_for(sd, control)
    expected = reference(pipeline, image=HINT, steps=2)
    for backend in ("tuned", "reference"):
        assert_close(drawn(jz, sd, *controlled(control), "--steps", 2, "--backend", backend), expected)
    assert np.abs(reference(pipeline, image=HINT.rotate(180), steps=2).astype(int) - expected).max() > 20

    sd_checkpoints.write_lora(sd, "style.safetensors", "kohya")
    pipeline.load_lora_weights(".", weight_name="style.safetensors")
    expected = reference(pipeline, image=HINT, steps=1, guidance_scale=1, controlnet_conditioning_scale=0.6)
    assert_close(quick(jz, sd, control, "--lora", "style.safetensors", "--control-weight", 0.6), expected)


def test_sdxl_is_diffusers_from_a_folder_and_from_an_original_file(jz, sdxl, control_xl):
    expected = reference(pipeline_for(sdxl, control_xl), None, image=HINT, steps=2)
    save_file(original_controlnet(control_xl, prefix=""), "depth.safetensors")
    for control in (control_xl, "depth.safetensors"):
        assert_close(drawn(jz, sdxl, *controlled(control), "--steps", 2), expected)


@pytest.mark.parametrize(("is_masked", "in_channels"), [(False, 4), (True, 4), (True, 9)])
def test_it_goes_with_init_and_a_mask(jz, sd, control, tmp_path, is_masked, in_channels):
    task = diffusers.AutoPipelineForInpainting if is_masked else diffusers.AutoPipelineForImage2Image
    base = sd if in_channels == 4 else sd_checkpoints.stable_diffusion(tmp_path / "inpainting", in_channels=9)
    init = picture(48, 64, "RGB")
    init.save("init.png")
    settings = {"image": init, "control_image": HINT, "width": 48, "height": 64, "controlnet_conditioning_scale": 1.0}
    options = ["--init", "init.png", "--strength", 0.5, "--sampler", "euler-a"]
    is_white = np.ones((64, 48), bool)
    if is_masked:
        is_white[:24] = False
        Image.fromarray(is_white).save("mask.png")
        settings["mask_image"] = Image.open("mask.png")
        options += ["--mask", "mask.png"]
    expected = reference(pipeline_for(base, control, task), "euler-a", strength=0.5, **settings)
    assert_close(drawn(jz, base, *controlled(control), *options)[is_white], expected[is_white])


@pytest.mark.parametrize(
    ("changes", "file"),
    [
        ({"global_pool_conditions": True}, "control_v11e_sd15_shuffle.safetensors"),
        (PLAIN_BLOCKS, "plain.safetensors"),
        ({"down_block_types": ["DownBlock2D"] * 3, "transformer_layers_per_block": 0}, "small.safetensors"),
        ({"transformer_layers_per_block": [0, 1, 2]}, "mid.safetensors"),
        ({"controlnet_conditioning_channel_order": "bgr"}, None),
    ],
)
def test_other_kinds(jz, sd, tmp_path, changes, file):
    folder = sd_checkpoints.controlnet(tmp_path / "other", sd, **changes)
    expected = reference(pipeline_for(sd, folder), image=HINT, steps=1)
    for control in [folder, shutil.copy(folder / WEIGHTS, file)] if file else [folder]:
        assert_close(drawn(jz, sd, *controlled(control), "--steps", 1), expected)


def test_every_kind_of_file_gives_the_same_picture(jz, sd, control, tmp_path, monkeypatch):
    expected = quick(jz, sd, control)
    base = {"model.diffusion_model.out.0.weight": torch.ones(32), "betas": torch.ones(9)}  # as the first ones had it
    torch.save(original_controlnet(control) | base, "canny.pth")
    Path("halves").mkdir()
    shutil.copy(control / "config.json", "halves")
    shutil.copy(control / WEIGHTS, "halves/diffusion_pytorch_model.fp16.safetensors")
    files = {file.name: file.read_bytes() for file in [*control.iterdir(), Path("canny.pth")]}
    fill_cache(tmp_path / "hub", files)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for name in ("canny.pth", control / WEIGHTS, "halves", "some/model", "some/model/canny.pth"):
        assert (quick(jz, sd, name) == expected).all()
    assert jz("pull", "some/model").code == 0
    assert jz("gen-image", "--from", "out.png", "-m", sd, "--control-image", "hint.png", "-o", "again.png").text
    assert (np.array(Image.open("again.png")) == expected).all()


def test_it_is_recorded_and_is_a_keyword_and_a_batch_key(jz, sd, control):
    shutil.copytree(control, "edges")
    expected = quick(jz, sd, "edges", "--control-weight", 0.5)
    assert "Control model: edges, Control weight: 0.5" in Image.open("out.png").info["parameters"]
    jz("gen-image", "--from", "out.png", "-m", sd).refuses(2, "--control-image")
    assert jz("gen-image", "--from", "out.png", "-m", sd, "--control-image", "hint.png", "-o", "again.png").text
    assert (np.array(Image.open("again.png")) == expected).all()

    model = jiuzhang_cli.load(sd)
    keywords = {"seed": 3, "steps": 1, "guidance": 1, "size": "64x48"}
    hinted = keywords | {"control": Path("edges"), "control_image": HINT}
    assert (np.array(model.draw(PROMPT, **hinted, control_weight=0.5).images[0]) == expected).all()
    unweighted, plain = (model.draw(PROMPT, **each).images[0] for each in (hinted | {"control_weight": 0}, keywords))
    assert_close(np.array(unweighted).astype(int), np.array(plain))

    Path("rows.jsonl").write_text(json.dumps({"prompt": PROMPT, "control_weight": 0.5, **keywords}))
    batch = ["gen-image", "--batch", "rows.jsonl", "-m", sd, *controlled("edges"), "-o", "pictures"]
    assert jz(*batch).text and (np.array(Image.open("pictures/00000.png")) == expected).all()
    edit_json(Path("edges/config.json"), global_pool_conditions=True)
    jz(*batch, "--resume").refuses(2, "--control")


def test_a_batch_notices_what_changes_how_a_file_is_run(jz, sd, control):
    def batch(name, *options):
        settings = ["--control", name, "--control-image", "hint.png", "--steps", 1, "--guidance", 1, *options]
        return jz("gen-image", "--batch", "rows.jsonl", "-m", sd, "-o", "pictures", *settings)

    HINT.save("hint.png")
    Path("rows.jsonl").write_text(json.dumps({"prompt": "a"}))
    file = Path(shutil.copytree(control, "first"), WEIGHTS)
    assert batch(file).code == 0
    file = file.parent.rename("moved") / WEIGHTS
    assert batch(file, "--resume").code == 0
    batch(shutil.copy(file, "moved/shuffle.safetensors"), "--resume").refuses(2, "--control")
    HINT.rotate(180).save("hint.png")
    batch(file, "--resume").refuses(2, "--control-image")
    HINT.save("hint.png")
    edit_json(Path("moved/config.json"), global_pool_conditions=True)
    batch(file, "--resume").refuses(2, "--control")


@pytest.mark.parametrize(("name", "words"), [("Shuffle", "averages its outputs"), ("styles", "put 'shuffle' in")])
def test_a_note_says_whether_a_lone_file_pools(jz, sd, control, name, words):
    file = shutil.copy(control / WEIGHTS, f"{name}.safetensors")
    outcome = jz("trace", "--dry-run", "gen-image", "a", "-m", sd, *controlled(file), "--steps", 1)
    assert outcome.code == 0 and words in " ".join(outcome.stderr.split())


def test_every_layer_agrees_and_the_hint_is_shrunk_once(jz, in_process, sd, control):
    save_file(original_controlnet(control), "canny.safetensors")
    command = ["gen-image", "a", "-m", sd, *controlled("canny.safetensors"), "--seed", 1]
    assert_agrees(jz, "diffusers", *command, "--steps", 1)
    assert jz("trace", "--dry-run", "--log", "log.jsonl", *command, "--steps", 3, "--count", 2).code == 0
    steps = [json.loads(line) for line in Path("log.jsonl").read_text().splitlines()]
    starts = [step["stage"] for step in steps if step.get("step") == 0]
    assert starts.count("control_hint") == 1


def test_an_edit_means_the_unet_unless_it_names_the_stage(sd, control):
    model = jiuzhang_cli.load(sd)
    keywords = {"control": control, "control_image": HINT, "seed": 1, "steps": 1, "guidance": 1}
    keep = ["layers.0.residual", "control/layers.0.residual"]
    ponds = model.trace("a", keep=keep, edit="layers.0.residual = 0", **keywords).ponds
    assert not ponds["layers.0.residual"].any() and ponds["control/layers.0.residual"].any()
    silenced = model.draw("a", edit="control/residuals.*[iteration=0:1] = 0", **keywords).images[0]
    assert_close(np.array(silenced).astype(int), np.array(model.draw("a", control_weight=0, **keywords).images[0]))


def test_the_budget_holds_both_networks_together(jz, sd, control, small_scale):
    command = ["gen-image", PROMPT, "-m", sd, *controlled(control), "--steps", 2, "--seed", 3, "-o", "tight.png"]
    expected = drawn(jz, sd, *controlled(control), "--steps", 2)
    limit = tightest(jz, *command)
    summary = jz("trace", "--json", *command, *limit).json
    assert summary["residency"] == "streamed" and summary["peak_bytes"] <= int(limit[1].removesuffix("B"))
    assert_close(np.array(Image.open("tight.png")).astype(int), expected)


def test_quant_packs_its_matrices_too(jz, sd, control):
    def weight_bytes(*options):
        return jz("trace", "--dry-run", "--json", "gen-image", "a", "-m", sd, *options).json["weight_bytes"]

    added = [weight_bytes(*controlled(control), *quant) - weight_bytes(*quant) for quant in ([], ["--quant", "q8"])]
    assert 0 < added[1] < added[0]


def test_what_is_not_supported_is_refused_by_name(jz, sd, sdxl, klein, control, control_xl):
    def attempt(base, name):
        return jz("gen-image", "a", "-m", base, *controlled(name))

    attempt(klein, control).refuses(2, "does not take --control", "sd15")
    attempt(sd, control_xl).refuses(3, "another base model", "192, not 128")
    attempt(sdxl, shutil.copy(control / WEIGHTS, "canny.safetensors")).refuses(3, "another base model")
    attempt(sd, shutil.copy(control_xl / WEIGHTS, "xl.safetensors")).refuses(3, "another base model")
    attempt(sd, sd).refuses(3, "whole model")
    attempt(sd, sd / "vae").refuses(3, "AutoencoderKL is not a ControlNet")
    attempt(sd, shutil.copy(sd / "unet" / WEIGHTS, "unet.safetensors")).refuses(3, "not a ControlNet")
    attempt(sd, "./absent.safetensors").refuses(3, "There is no")
    jz("gen-image", "a", "-m", control).refuses(3, "is a ControlNet", "--control")
    jz("gen-image", "a", "-m", sd, "--control", control).refuses(2, "--control-image")
    jz("gen-image", "a", "-m", sd, "--control-weight", 1).refuses(2, "without --control")

    Path("union").mkdir()  # which has no weights to read
    edit_json(Path(shutil.copy(control / "config.json", "union")), num_control_type=6)
    attempt(sd, "union").refuses(3, "union ControlNet")
    save_file(load_file(control / WEIGHTS) | {"task_embedding": torch.ones(6, 32)}, "all.safetensors")
    attempt(sd, "all.safetensors").refuses(3, "union ControlNet")


@pytest.mark.skipif(not HUB_CONFIGS, reason="JZ_HUB_CONFIGS is not set")
@pytest.mark.parametrize(
    ("base", "name"),
    [
        ("stable-diffusion-v1-5", "controlnet-sd15-depth-anything"),
        ("stable-diffusion-xl-base-1.0", "controlnet-sdxl-EDITED"),
    ],
)
def test_the_published_configs_need_the_weights_that_diffusers_builds(jz, base, name):
    folder = Path(HUB_CONFIGS, name)
    with torch.device("meta"):
        network = diffusers.ControlNetModel.from_config(diffusers.ControlNetModel.load_config(folder))
    command = ["trace", "--dry-run", "--json", "gen-image", "a", "-m", Path(HUB_CONFIGS, base), "--steps", 1]
    plain, steered = (jz(*command, *options).json for options in ([], [*controlled(folder), "--size", "512x512"]))
    assert steered["weight_bytes"] - plain["weight_bytes"] == sum(weight.nbytes for weight in network.parameters())
