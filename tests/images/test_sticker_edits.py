"""The bundled model edits and combines pictures that it has never seen. samples/sticker measures how often."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from safetensors.numpy import load_file

from jiuzhang_cli import ImageRequest, load
from jiuzhang_cli.checkpoints.sources.source import ALIASES
from jiuzhang_cli.families.qwen_image.oracle import QwenImageOracle
from tests.helpers.stickers import QUARTERS, at, colour, same_outline

ORANGE = (240, 130, 20)
TEAL = (0, 140, 140)


def arrow(side=256):
    canvas = Image.new("RGBA", (256, 256))
    corners = [(20, 90), (130, 90), (130, 24), (240, 128), (130, 232), (130, 166), (20, 166)]
    ImageDraw.Draw(canvas).polygon(corners, ORANGE)
    return canvas.resize((side, side), Image.Resampling.LANCZOS)


def ring(side=256):
    canvas = Image.new("RGBA", (256, 256))
    ImageDraw.Draw(canvas).ellipse((16, 16, 240, 240), outline=TEAL, width=48)
    return canvas.resize((side, side), Image.Resampling.LANCZOS)


@pytest.fixture(scope="module")
def sticker():
    return load("sticker")


def edited(sticker, prompt, *references):
    result = sticker.draw(prompt, image=references, seed=1, steps=2)
    assert not result.warnings
    return np.array(result.images[0]).astype(float)


def warnings(sticker, prompt, *references):
    return sticker.pictures.family.job(ImageRequest(prompt=prompt, image=references)).settings.warnings


def shows(picture, reference):
    reference = np.array(reference)
    return same_outline(picture, reference) and np.abs(colour(picture) - colour(reference)).max() < 25


@pytest.mark.parametrize("side", [32, 128, 1000])
def test_a_reference_of_any_size_is_copied(sticker, side):
    assert shows(edited(sticker, "copy it", arrow(side)), arrow(128))


def test_a_wide_opaque_reference_is_kept_whole_between_clear_margins(sticker):
    wide = Image.new("RGB", (600, 300), TEAL)
    wide.paste(ORANGE, (0, 0, 150, 300))
    expected = Image.new("RGBA", (128, 128))
    expected.paste(wide.resize((128, 64)), (0, 32))
    picture = edited(sticker, "copy it", wide)
    assert shows(picture[:, :32], expected.crop((0, 0, 32, 128)))
    assert shows(picture[:, 32:], expected.crop((32, 0, 128, 128)))


@pytest.mark.parametrize(
    "prompt", ["make it blue", "make the arrow blue", "把它变成蓝色", "đổi nó thành màu xanh dương"]
)
def test_a_colour_paints_the_reference(sticker, prompt):
    picture = edited(sticker, prompt, arrow())
    red, _, blue = colour(picture)
    assert blue > 200 and red < 90
    assert same_outline(picture, np.array(arrow(128)))


@pytest.mark.parametrize(
    ("prompt", "places"),
    [
        ("duplicate it", ["left", "right"]),
        ("复制三份", ["top", "bottom left", "bottom right"]),
        ("4 bản sao", QUARTERS),
    ],
)
def test_a_count_repeats_the_reference(sticker, prompt, places):
    picture = edited(sticker, prompt, arrow())
    assert all(shows(at(picture, place), arrow(64)) for place in places)
    assert picture[..., 3].sum() == pytest.approx(len(places) * np.array(arrow(64))[..., 3].sum(), rel=0.15)


def test_a_background_fills_what_was_clear(sticker):
    picture = edited(sticker, "give it a yellow background", ring())
    assert np.abs(picture[56:72, 56:72] - (255, 242, 128, 255)).mean() < 8
    assert np.abs(picture[60:68, 14:26, :3] - TEAL).mean() < 20


@pytest.mark.parametrize(
    ("prompt", "own_place", "crown_place"), [("put a crown on it", "bottom", "top"), ("add a crown", "left", "right")]
)
def test_a_named_subject_joins_the_reference(sticker, prompt, own_place, crown_place):
    picture = edited(sticker, prompt, ring())
    assert shows(at(picture, own_place), ring(64))
    assert same_outline(at(picture, crown_place), edited(sticker, "a crown")[::2, ::2])


@pytest.mark.parametrize(
    ("prompt", "arrow_place", "ring_place"),
    [
        ("put them side by side", "left", "right"),
        ("the second one next to the first one", "right", "left"),
        ("把第一张图放在第二张图上面", "top", "bottom"),
        ("đặt hình thứ hai lên trên hình thứ nhất", "bottom", "top"),
    ],
)
def test_two_references_stand_in_the_prompts_order(sticker, prompt, arrow_place, ring_place):
    picture = edited(sticker, prompt, arrow(), ring())
    assert shows(at(picture, arrow_place), arrow(64))
    assert shows(at(picture, ring_place), ring(64))


def test_one_of_two_references_is_recoloured(sticker):
    picture = edited(sticker, "side by side, and make the second one red", arrow(), ring())
    assert shows(at(picture, "left"), arrow(64))
    red, green, _ = colour(at(picture, "right"))
    assert red > 200 and green < 90


@pytest.mark.parametrize("prompt", ["hello", "make it sparkle", "让它发光"])
def test_with_no_known_instruction_it_copies_and_says_so(sticker, prompt):
    result = sticker.draw(prompt, image=[arrow()], seed=1, steps=2)
    assert "copied the reference" in result.warnings[0]
    assert shows(np.array(result.images[0]), arrow(128))


@pytest.mark.parametrize(
    ("prompt", "count", "expected"),
    [
        ("add a cat and a dog", 1, "at most two subjects, so it left out 'dog'"),
        ("add two cats", 1, "draws alone, so it left out 'two'"),
        ("repeat it nine times", 1, "drew four for 'nine'"),
        ("make it red and blue", 1, "could not draw 'blue'"),
        ("make it huge and blue", 1, "could not draw 'huge'"),
        ("add a hat", 2, "at most two subjects, so it left out 'hat'"),
        ("turn it into a cat", 1, "cannot turn a reference into 'cat'"),
        ("turn it into a red cat", 1, "cannot turn a reference into 'cat'"),
        ("把它变成红色的猫", 1, "cannot turn a reference into '猫'"),
        ("make it the cat", 1, "copied the reference"),
        ("把它变成猫", 1, "cannot turn a reference into '猫'"),
        ("biến nó thành mèo", 1, "cannot turn a reference into 'mèo'"),
        ("make the fish red", 2, "cannot tell which reference is 'fish'"),
        ("zzz", 2, "put the references side by side"),
    ],
)
def test_a_warning_names_what_an_edit_leaves_out(sticker, prompt, count, expected):
    assert expected in " ".join(warnings(sticker, prompt, *[arrow()] * count))


@pytest.mark.parametrize(
    ("prompt", "count"),
    [
        ("three orange copies", 1),
        ("make it orange and add a hat", 1),
        ("make the second orange", 2),
        ("add the cat", 1),
        ("give it the crown", 1),
        ("give the cat a crown", 1),
        ("add an orange hat", 1),
        ("give me three orange copies", 1),
        ("give me the cat three times", 1),
        ("把它变成蓝色再加上帽子", 1),
        ("turn it into blue and add a hat", 1),
        ("我的鱼重复四次", 1),
        ("vẽ con cá này ba lần", 1),
        ("ảnh thứ nhất bên cạnh ảnh thứ hai", 2),
    ],
)
def test_an_edit_that_is_drawn_whole_has_no_warning(sticker, prompt, count):
    assert not warnings(sticker, prompt, *[arrow()] * count)


@pytest.mark.parametrize("prompt", ["add an orange", "add an orange to it", "give it an orange"])
def test_an_orange_to_add_is_said_to_be_read_as_a_colour(sticker, prompt):
    assert warnings(sticker, prompt, arrow()) == ["The model reads 'orange' as a colour, and not as a thing to add."]


@pytest.mark.parametrize("prompt", ["add a blue background", "make it orange"])
def test_painting_an_opaque_reference_is_warned_of(sticker, prompt):
    (warning,) = warnings(sticker, prompt, arrow().convert("RGB"))
    assert "no transparency" in warning


def test_words_for_editing_are_unknown_without_a_reference(sticker):
    assert warnings(sticker, "a cat, duplicate") == ["The model does not know 'duplicate'."]


def test_what_it_was_not_trained_for_is_refused(jz):
    arrow().save("a.png")
    jz("gen-image", "stack them", *["--image", "a.png"] * 3).refuses(2, "up to 2")
    jz("gen-image", "copy it", "--image", "a.png", "--image-size", 256).refuses(2, "--image-size", "128")


@pytest.mark.parametrize("cached", [True, False])
def test_two_references_are_drawn_as_diffusers_draws_them(jz, cached):
    prompt = "put the second on the first, and make the first purple"
    arrow().save("a.png")
    ring(90).save("b.png")
    settings = {"image": [arrow(), ring(90)], "output_resolution": 128, "use_kv_cache": cached}
    pipeline = QwenImageOracle().load(ALIASES["sticker"])
    expected = np.array(pipeline(prompt, generator=torch.Generator().manual_seed(11), **settings).images[0])
    assert shows(at(expected, "top"), ring(64))
    options = [] if cached else ["--no-prefix-cache"]
    assert jz("gen-image", prompt, "--image", "a.png", "--image", "b.png", "--seed", 11, "-o", "out.png", *options).text
    assert np.abs(np.array(Image.open("out.png")).astype(int) - expected).max() <= 2


def test_an_edit_of_references_of_any_shape_agrees_with_diffusers_layer_by_layer(jz, in_process):
    arrow().resize((300, 100)).save("a.png")
    ring(90).save("b.png")
    edit = ["gen-image", "stack them", "--image", "a.png", "--image", "b.png", "--steps", 2, "--seed", 1]
    report = jz("trace", "--against", "diffusers", "--json", *edit).json
    assert report["first_difference"] is None and report["compared"] > 100


def test_the_mask_has_a_block_for_each_reference(jz):
    arrow().save("a.png")
    ring(90).save("b.png")
    edit = ["--prompt", "stack them", "--image", "a.png", "--image", "b.png"]
    report = jz("mask", "-m", "sticker", *edit, "--json").json
    blocks = [(part["name"], part["end"] - part["start"]) for part in report["segments"] if part["kind"] != "text"]
    assert blocks == [("img0", 64), ("img1", 64), ("target", 64)]
    assert report["prefix_length"] == report["length"] - 64


def test_the_picture_attends_to_each_reference_where_it_copies_it(jz):
    arrow().save("a.png")
    ring().save("b.png")
    edit = ["gen-image", "put the second on the first", "--image", "a.png", "--image", "b.png", "--steps", 2]
    assert jz("trace", "--attention", "heat.safetensors", *edit, "-o", "out.png").code == 0
    first, second = load_file("heat.safetensors")["heat"][-2:]
    top = np.s_[:4, 2:6]
    bottom = np.s_[4:, 2:6]
    assert first[bottom].min() > first[top].max()
    assert second[top].min() > second[bottom].max()
