"""--mask, against diffusers' inpainting pipelines in float32."""

import diffusers
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.nn.functional import max_pool2d

import jiuzhang_cli
from jiuzhang_cli.images.inpainting import Mask
from tests.helpers.pictures import picture
from tests.helpers.processes import INPUTS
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
    """Give diffusers' pipeline, made to redraw a latent cell if any of its pixels is. It looks only at the first."""
    if (folder / "text_encoder_2").exists():
        pipeline = diffusers.StableDiffusionXLInpaintPipeline(**xl_pipeline(folder).components)
    else:
        parts = folder_pipeline(folder).components
        pipeline = diffusers.StableDiffusionInpaintPipeline(**parts, requires_safety_checker=False)
    prepare = pipeline.prepare_mask_latents
    pipeline.prepare_mask_latents = lambda mask, *rest: prepare(max_pool2d(mask, pipeline.vae_scale_factor), *rest)
    return pipeline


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
    Image.new("L", (64, 48)).save("mask.png")
    jz("gen-image", "a", "-m", sd, *MASKED).refuses(2, "no white")
    Image.new("RGBA", (64, 48), (255, 255, 255, 0)).save("mask.png")
    jz("gen-image", "a", "-m", sd, *MASKED).refuses(2, "wholly transparent")
    Image.new("L", (48, 64), 255).save("mask.png")
    jz("gen-image", "a", "-m", sd, *MASKED).refuses(2, "48x64", "64x48")


def redrawn_by(mask, init, size=None):
    request = jiuzhang_cli.ImageRequest(init=init, mask=mask).with_pictures_read(None)
    return Mask.of(request).redrawn(size or request.init_picture.size)


def test_a_hole_is_redrawn_as_white_is(jz, sd):
    is_hole = np.array(Image.open(INPUTS / "mask-with-hole.png"))[..., 3] == 0
    Image.fromarray(is_hole).save("white.png")
    ours = drawn(jz, sd, "--init", INPUTS / "init.png", "--mask", INPUTS / "mask-with-hole.png")
    assert (ours == drawn(jz, sd, "--init", INPUTS / "init.png", "--mask", "white.png")).all()
    assert ((ours != np.array(Image.open(INPUTS / "init.png"))).any(axis=-1) == is_hole).all()


@pytest.mark.parametrize(
    ("shown", "clear", "meaning"),
    [
        ("init", "inside", "clear"),
        ("init", "corner", "clear"),
        ("init", "outside", "clear"),
        ("init as JPEG", "corner", "clear"),
        ("another picture", "inside", "clear"),
        ("black", "inside", "clear"),
        ("white", "outside", "shown"),
        ("white", "corner", "shown"),
        ("lightgrey", "outside", "shown"),
        ("white", "inside", "transparent"),
        ("black", "outside", "transparent"),
        ("red", "outside", "transparent"),
        ("another picture", "corner", "transparent"),
        ("init", "nowhere", "no hole"),
    ],
)
def test_what_transparency_in_a_mask_means(tmp_path, shown, clear, meaning):
    init = picture(64, 48, "RGB")
    init.save(tmp_path / "init.jpg")
    pictures = {"init": init, "init as JPEG": Image.open(tmp_path / "init.jpg")}
    pictures["another picture"] = picture(64, 48, "RGB", seed=1)
    mask = (pictures.get(shown) or Image.new("RGB", init.size, shown)).convert("RGBA")
    rows, columns = np.indices((48, 64))
    inside = (abs(rows - 20) < 9) & (abs(columns - 30) < 11)
    is_clear = {"inside": inside, "outside": ~inside, "corner": rows + columns < 30, "nowhere": rows < 0}[clear]
    mask.putalpha(Image.fromarray(~is_clear).convert("L"))
    if meaning in ("clear", "shown"):
        assert (redrawn_by(mask, init) == (is_clear if meaning == "clear" else ~is_clear)).all()
    else:
        with pytest.raises(jiuzhang_cli.UsageError, match=meaning):
            redrawn_by(mask, init)


def test_white_strokes_over_white_and_one_file_as_both_picture_and_mask():
    strokes = Image.new("RGBA", (8, 8), "white").crop((-4, -4, 28, 28))
    assert redrawn_by(strokes, Image.new("RGB", (32, 32), "white")).sum() == 64
    assert redrawn_by(INPUTS / "mask-with-hole.png", INPUTS / "mask-with-hole.png").sum() == 576


@pytest.mark.parametrize("hole", [(40, 40, 64, 64), (30, 30, 54, 54)], ids=["corner", "inside"])
@pytest.mark.parametrize("ink", ["black", "orange"])
def test_a_hole_in_a_drawing_on_white_paper_is_redrawn(hole, ink):
    drawing = Image.new("RGB", (64, 64), "white")
    drawing.paste(ink, (5, 10, 55, 11))
    mask = drawing.convert("RGBA")
    mask.paste((0, 0, 0, 0), hole)
    assert (redrawn_by(mask, drawing) == (np.array(mask)[..., 3] == 0)).all()


@pytest.mark.parametrize("model", ["sd", "inpainting"])
def test_a_thin_stroke_reaches_the_sampler(jz, request, model):
    folder = request.getfixturevalue(model)
    init, mask = (Image.open(INPUTS / name) for name in ("init.png", "mask-thin-stroke.png"))
    expected = reference(inpainter(folder), image=init, mask_image=mask, width=64, height=64)
    is_white = np.array(mask) > 0
    assert_close(drawn(jz, folder, "--init", init.filename, "--mask", mask.filename)[is_white], expected[is_white])


@given(st.integers(16, 200), st.integers(8, 64), st.data())
def test_no_white_pixel_is_lost_at_any_scale(side, drawn_side, data):
    place = data.draw(st.tuples(*[st.integers(0, side - 1)] * 2))
    mask = Image.new("L", (side, side))
    mask.putpixel(place, 255)
    found = np.argwhere(redrawn_by(mask, picture(16, 16, "RGB"), (drawn_side, drawn_side)))[:, ::-1]
    scale = drawn_side / side
    assert len(found) and np.abs(found + 0.5 - (np.array(place) + 0.5) * scale).max() <= max(scale, 1)
