"""The bundled model draws what the prompt says, and its warnings name the rest. samples/sticker measures how often."""

import random

import numpy as np
import pytest

from jiuzhang_cli import ImageRequest, load
from tests.helpers.stickers import QUARTERS, at, colour, same_outline


@pytest.fixture(scope="module")
def sticker():
    return load("sticker")


def drawn(sticker, prompt):
    result = sticker.draw(prompt, seed=1, steps=2)
    assert not result.warnings
    return np.array(result.images[0]).astype(float)


def warnings(sticker, prompt):
    return sticker.pictures.family.job(ImageRequest(prompt=prompt)).settings.warnings


def test_a_cat_has_three_separate_whiskers_on_its_cheek(sticker):
    is_grey = drawn(sticker, "a cat")[47:66, 40, 0] < 200
    assert np.count_nonzero(is_grey[1:] & ~is_grey[:-1]) == 3


@pytest.mark.parametrize("prompt", ["a pond", "池塘", "cái ao"])
def test_a_pond_is_blue_water_in_a_green_bank(sticker, prompt):
    pond = drawn(sticker, prompt)
    assert np.abs(colour(pond[64:72, 56:72]) - (79, 195, 247)).max() < 25
    assert np.abs(colour(pond[113:117, 56:72]) - (124, 179, 66)).max() < 25


@pytest.mark.parametrize("prompt", ["a blue apple", "蓝色的苹果", "một quả táo màu xanh dương"])
def test_a_colour_paints_the_subject(sticker, prompt):
    apple = drawn(sticker, prompt)
    red, _, blue = colour(apple)
    assert blue > 200 and red < 90
    assert same_outline(apple, drawn(sticker, "an apple"))


@pytest.mark.parametrize(
    ("prompt", "places"),
    [
        ("two balloons", ["left", "right"]),
        ("三个气球", ["top", "bottom left", "bottom right"]),
        ("4 balloons", QUARTERS),
    ],
)
def test_a_count_repeats_the_subject(sticker, prompt, places):
    balloon = drawn(sticker, "a balloon")[::2, ::2]
    picture = drawn(sticker, prompt)
    assert all(same_outline(at(picture, place), balloon) for place in places)
    assert picture[..., 3].sum() == pytest.approx(len(places) * balloon[..., 3].sum(), rel=0.15)


@pytest.mark.parametrize(
    ("prompt", "cat_place", "hat_place"),
    [
        ("a green cat wearing a red hat", "bottom", "top"),
        ("a green cat on a red hat", "top", "bottom"),
        ("a red hat next to a green cat", "right", "left"),
        ("戴着红色帽子的绿色的猫", "bottom", "top"),
        ("con mèo màu xanh lá và cái mũ màu đỏ", "left", "right"),
    ],
)
def test_two_subjects_keep_their_places_and_colours(sticker, prompt, cat_place, hat_place):
    picture = drawn(sticker, prompt)
    assert same_outline(at(picture, cat_place), drawn(sticker, "cat")[::2, ::2])
    assert same_outline(at(picture, hat_place), drawn(sticker, "hat")[::2, ::2])
    assert colour(at(picture, cat_place)).argmax() == 1
    assert colour(at(picture, hat_place)).argmax() == 0


def test_a_background_is_plain_and_opaque(sticker):
    picture = drawn(sticker, "a dog on a yellow background")
    assert np.percentile(picture[..., 3], 1) > 245
    assert np.abs(picture[:, :6, :3] - (255, 242, 128)).mean() < 8


@pytest.mark.parametrize(
    ("prompt", "reason", "named"),
    [
        ("An Astronaut riding a horse", "does not know", "'Astronaut'"),
        ("a teal, striped whale", "does not know", "'teal', 'striped'"),
        ("一只猫在桌子下面", "does not know", "'桌子'"),
        ("a cat, a dog, a fish and a polar fox", "at most two", "'fish', 'fox'"),
        ("two cats and three dogs", "draws alone", "'two', 'three'"),
        ("five ducks", "up to four", "'five'"),
        ("năm con vịt", "up to four", "'năm'"),
        ("a baby elephant", "could not draw", "'baby'"),
        ("a huge wooden house", "could not draw", "'huge wooden'"),
        ("a black and white cat", "could not draw", "'black'"),
        ("a house with a red roof", "could not draw", "'red'"),
        ("a cat sleeping on a sofa", "could not draw", "'sleeping'"),
        ("a cat with no hat", "could not draw", "'no'"),
        ("con mèo không có mũ", "could not draw", "'không'"),
        ("a frog " + "z" * 500, "does not know", f"'{'z' * 40}...'"),
        ("a frog qq\x1b[2Jqq", "does not know", r"'qq\x1b[2Jqq'"),
    ],
)
def test_a_warning_names_what_is_left_out(sticker, prompt, reason, named):
    (warning,) = [warning for warning in warnings(sticker, prompt) if reason in warning]
    assert warning[warning.index("'") : warning.rindex("'") + 1] == named


@pytest.mark.parametrize(
    "prompt",
    [
        "Please draw me a cute little cat!",
        "an orange cat next to an orange",
        "three cats in orange",
        "a cat with no background",
        "con mèo được không",
        "an owl wearing a purple crown on a green background",
        "黄色背景上的两只狗",
        "con thỏ trắng và củ cà rốt",
    ],
)
def test_a_prompt_that_is_drawn_whole_has_no_warning(sticker, prompt):
    assert not warnings(sticker, prompt)


def test_in_any_order_of_words_each_subject_past_the_second_is_named(sticker):
    rng = random.Random(0)
    subjects = ["cat", "dog", "owl", "bus", "key"]
    others = ["red", "two", "nine", "of", "happy", "qqq", "background", "huge", "in", "and", ","]
    for _ in range(40):
        named = rng.sample(subjects, rng.randrange(6))
        prompt = " ".join(f"{' '.join(rng.choices(others, k=3))} a {subject}" for subject in named) or "in"
        text = " ".join(warnings(sticker, prompt))
        assert [subject for subject in named if f"'{subject}'" in text] == named[2:]
        assert ("knew none" in text) == (not named)
