"""--init, --strength and --mask for flow models, against diffusers in float32."""

import diffusers
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import jiuzhang_cli
from jiuzhang_cli.families.klein.oracle import KleinOracle
from jiuzhang_cli.families.qwen_image.oracle import QwenImageOracle
from jiuzhang_cli.families.z_image.oracle import ZImageOracle
from jiuzhang_cli.images.oracle import start_from
from jiuzhang_cli.images.schedules.flow import skipped_steps
from jiuzhang_cli.multimodal.pixels import vae_input
from tests.helpers import z_image_checkpoints
from tests.helpers.pictures import picture
from tests.helpers.sd_checkpoints import PROMPT, assert_close, drawn, reference

INIT = ("--init", "init.png")
MASKED = (*INIT, "--mask", "mask.png")


@pytest.fixture(scope="module")
def z_image(tmp_path_factory):
    return z_image_checkpoints.z_image(tmp_path_factory.mktemp("z-image"))


def write_pictures(mode="RGB", size=(96, 64)):
    """Write a picture, and a mask that follows every model's cells."""
    init = picture(*size, mode)
    is_white = np.zeros(size[::-1], bool)
    is_white[16:48, 32:80] = True
    init.save("init.png")
    Image.fromarray(is_white).save("mask.png")
    return init, is_white


def assert_inpainted(ours, expected, init, is_white):
    assert_close(ours[is_white], expected[is_white])
    assert (ours[~is_white] == np.array(init)[~is_white]).all()


def test_z_image_is_diffusers_img2img_and_inpainting(jz, z_image):
    init, is_white = write_pictures()
    pipeline = ZImageOracle().load(z_image)
    variation = diffusers.ZImageImg2ImgPipeline(**pipeline.components)
    assert_close(drawn(jz, z_image, *INIT, "--guidance", 1), reference(variation, None, image=init, guidance_scale=0))
    inpainter = diffusers.ZImageInpaintPipeline(**pipeline.components)
    expected = reference(inpainter, None, image=init, mask_image=Image.open("mask.png"), strength=0.7, guidance_scale=2)
    assert_inpainted(drawn(jz, z_image, *MASKED, "--strength", 0.7, "--guidance", 3), expected, init, is_white)


@pytest.mark.parametrize(("strength", "has_reference"), [(1, False), (0.5, True)])
def test_klein_is_diffusers_inpainting(jz, klein, strength, has_reference):
    init, is_white = write_pictures()
    other = picture(70, 64, "RGB", seed=2) if has_reference else None
    if other:
        other.save("other.png")
    inpainter = diffusers.Flux2KleinInpaintPipeline(**KleinOracle().load(klein).components, is_distilled=True)
    pictures = {"image": init, "mask_image": Image.open("mask.png"), "image_reference": other}
    expected = reference(inpainter, None, **pictures, strength=strength, guidance_scale=1)
    ours = drawn(jz, klein, *MASKED, "--strength", strength, *(["--image", "other.png"] if other else []))
    assert_inpainted(ours, expected, init, is_white)


def test_klein_starts_from_a_picture_as_diffusers_parts_do(jz, klein):
    init, _ = write_pictures()
    pipeline = KleinOracle().load(klein)
    pixels = pipeline.image_processor.preprocess(init)
    start_from(pipeline, lambda: pipeline._encode_vae_image(pixels, None), 0.6, None)
    settings = {"width": 96, "height": 64, "num_inference_steps": 4, "generator": torch.manual_seed(3)}
    assert_close(drawn(jz, klein, *INIT), np.array(pipeline(prompt=PROMPT, **settings).images[0]))


@pytest.mark.parametrize(("options", "backend"), [(INIT, "tuned"), (MASKED, "reference")])
def test_qwen_image_sees_transparency_as_diffusers_parts_do(jz, qwen, options, backend):
    init, is_white = write_pictures("RGBA")
    pipeline = QwenImageOracle().load(qwen)
    pixels = torch.from_numpy(vae_input(init)).permute(0, 3, 1, 2)[:, :, None]
    cells = is_white[::16, ::16] if options == MASKED else None
    start_from(pipeline, lambda: pipeline._encode_vae_image(pixels, None), 0.5, cells)
    expected = reference(pipeline, None, width=96, height=64, true_cfg_scale=2, negative_prompt="")
    ours = drawn(jz, qwen, *options, "--strength", 0.5, "--guidance", 2, "--backend", backend)
    assert_inpainted(ours, expected, init, is_white | (options == INIT))


@pytest.mark.parametrize(
    ("model", "options"), [("qwen", MASKED), ("klein", INIT), ("klein", MASKED), ("z_image", MASKED)]
)
def test_it_dry_runs_and_every_layer_agrees(jz, in_process, request, model, options):
    write_pictures(size=(70, 67))
    command = ["gen-image", "a", "-m", request.getfixturevalue(model), *options, "--strength", 0.5, "--steps", 2]
    assert jz("trace", "--dry-run", *command).code == 0
    found = jz("trace", "--against", "diffusers", "--json", *command, "--seed", 1, "--guidance", 1).json
    assert found["first_difference"] is None and 0 < found["largest_error"] < 5e-4
    assert any(layer["layer"].startswith("encoder.") and layer["part"] == "vae" for layer in found["layers"])


@given(st.integers(1, 60), st.floats(0.001, 1))
def test_the_steps_that_run_are_diffusers(steps, strength):
    pipeline = diffusers.ZImageImg2ImgPipeline.__new__(diffusers.ZImageImg2ImgPipeline)
    pipeline.__dict__["scheduler"] = diffusers.FlowMatchEulerDiscreteScheduler()
    assert steps - skipped_steps(strength, steps) == pipeline.get_timesteps(steps, strength, "cpu")[1]


def test_a_masked_picture_keeps_its_size_and_is_remade(jz, klein):
    init, is_white = write_pictures(size=(99, 70))
    first = drawn(jz, klein, *MASKED)
    assert (first[~is_white] == np.array(init)[~is_white]).all()
    recorded = Image.open("out.png").info["parameters"]
    assert "Size: 99x70" in recorded and "Denoising strength: 1," in recorded
    assert jz("gen-image", "--from", "out.png", "-m", klein, *MASKED, "-o", "again.png").text
    assert (np.array(Image.open("again.png")) == first).all()


def test_a_strength_that_would_ignore_the_picture_is_refused(jz, klein):
    write_pictures()
    jz("gen-image", "a", "-m", klein, *INIT, "--strength", 0.8).refuses(2, "--init", "--strength 0.8", "pure noise")
    assert (drawn(jz, klein, *INIT, "--strength", 1) == drawn(jz, klein, "--size", "96x64")).all()


def test_the_sticker_model_redraws_a_part_and_takes_no_strength(jz):
    sticker = jiuzhang_cli.load("sticker")
    green, red = (sticker.draw(f"two {colour} frogs", seed=1).images[0] for colour in ("green", "red"))
    is_right = np.tile(np.arange(128) >= 64, (128, 1))
    mixed = np.array(sticker.draw("two red frogs", seed=1, init=green, mask=Image.fromarray(is_right)).images[0])
    assert (mixed[~is_right] == np.array(green)[~is_right]).all()
    seen = mixed[..., :3] * (mixed[..., 3:] / 255) - np.array(red)[..., :3] * (np.array(red)[..., 3:] / 255)
    assert np.abs(seen[is_right]).mean() < 1

    write_pictures(size=(128, 128))
    jz("gen-image", "a frog", *INIT).refuses(2, "--init with no --mask", "--image")
    jz("gen-image", "a frog", *MASKED, "--strength", 0.5).refuses(2, "--strength", "high noise")
    write_pictures()
    jz("gen-image", "a frog", *MASKED).refuses(2, "128x128", "96x64")
