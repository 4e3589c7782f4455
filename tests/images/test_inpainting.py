"""--mask, against diffusers' inpainting pipelines in float32."""

import diffusers
import numpy as np
import pytest
from PIL import Image

import jiuzhang_cli
from tests.helpers.pictures import picture
from tests.helpers.sd_checkpoints import (
    assert_close,
    drawn,
    folder_pipeline,
    reference,
    stable_diffusion,
    stable_diffusion_xl,
    xl_pipeline,
)
from tests.helpers.traces import assert_agrees

MASKED = ("--init", "init.png", "--mask", "mask.png")


@pytest.fixture(scope="module")
def inpainting(tmp_path_factory):
    return stable_diffusion(tmp_path_factory.mktemp("inpainting"), in_channels=9)


@pytest.fixture(scope="module")
def inpainting_xl(tmp_path_factory):
    return stable_diffusion_xl(tmp_path_factory.mktemp("inpainting-xl"), in_channels=9)


def write_pictures(width=64, height=48, mode="RGB"):
    init = picture(width, height, mode)
    is_white = np.zeros((height, width), bool)
    is_white[5:37, 13:50] = True
    init.save("init.png")
    Image.fromarray(is_white).save("mask.png")
    return init, is_white


def inpainter(folder):
    if (folder / "text_encoder_2").exists():
        return diffusers.StableDiffusionXLInpaintPipeline(**xl_pipeline(folder).components)
    return diffusers.StableDiffusionInpaintPipeline(**folder_pipeline(folder).components, requires_safety_checker=False)


@pytest.mark.parametrize(
    ("model", "sampler", "strength"),
    [
        ("sd", "euler-a", 1),
        ("sd", "unipc", 0.9),
        ("sd", "ddim", 0.6),
        ("inpainting", "euler-a", 1),
        ("inpainting", "dpmpp-2m", 0.8),
        ("inpainting_xl", "euler", 0.8),
    ],
)
def test_white_is_redrawn_as_diffusers_draws_it_and_the_rest_is_kept(jz, request, model, sampler, strength):
    folder = request.getfixturevalue(model)
    init, is_white = write_pictures()
    pictures = {"image": init, "mask_image": Image.open("mask.png"), "width": 64, "height": 48}
    expected = reference(inpainter(folder), sampler, steps=5, strength=strength, guidance_scale=5, **pictures)
    ours = drawn(jz, folder, *MASKED, "--sampler", sampler, "--steps", 5, "--strength", strength, "--guidance", 5)
    assert_close(ours[is_white], expected[is_white])
    assert (ours[~is_white] == np.array(init)[~is_white]).all()


def test_with_no_mask_an_inpainting_unet_draws_everything(jz, inpainting):
    write_pictures(64, 64)
    Image.new("L", (64, 64), 255).save("mask.png")
    ours = drawn(jz, inpainting)
    assert (ours == drawn(jz, inpainting, *MASKED)).all()

    # The VAE is given a flat picture, whose variance Torch's channels-last group norm loses. diffusers is then 3/255
    # from its own result in float64, unless its input is laid out channels first.
    pipeline = inpainter(inpainting)
    pipeline.vae.encoder.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
    pictures = {"image": Image.open("init.png"), "mask_image": Image.open("mask.png")}
    assert np.abs(ours - reference(pipeline, **pictures)).max() <= 1


@pytest.mark.parametrize("model", ["sd", "inpainting"])
def test_a_size_off_the_grid_and_transparency_are_kept_for_every_seed(request, model):
    init, is_white = write_pictures(67, 45, "RGBA")
    loaded = jiuzhang_cli.load(request.getfixturevalue(model), backend="reference")
    keywords = {"init": init, "mask": Image.fromarray(is_white), "steps": 2}
    first, second = map(np.array, loaded.draw("a", seed=1, count=2, **keywords).images)
    assert (second[~is_white] == np.array(init)[~is_white]).all() and (second[is_white][:, 3] == 255).all()
    assert (first != second).any() and (second == np.array(loaded.draw("a", seed=2, **keywords).images[0])).all()


def test_it_dry_runs_and_every_layer_agrees(jz, in_process, sd, inpainting):
    write_pictures()
    command = ["gen-image", "a", *MASKED, "--steps", 1, "--seed", 1, "--guidance", 1]
    assert jz("trace", "--dry-run", *command, "-m", sd).code == 0
    assert_agrees(jz, "diffusers", *command, "-m", inpainting, "--sampler", "dpmpp-sde-karras")


def test_masks_that_cannot_be_meant(jz, sd):
    write_pictures()
    jz("gen-image", "a", "-m", sd, "--mask", "mask.png").refuses(2, "--mask", "--init")
    jz("gen-image", "a", "-m", sd, *MASKED, "-o", "mask.png").refuses(2, "mask.png")
    Image.new("RGBA", (64, 48), (255, 255, 255, 0)).save("mask.png")
    jz("gen-image", "a", "-m", sd, *MASKED).refuses(2, "no white")
    Image.new("L", (48, 64), 255).save("mask.png")
    jz("gen-image", "a", "-m", sd, *MASKED).refuses(2, "48x64", "64x48")
