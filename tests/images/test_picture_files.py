"""Reading users' pictures, and the settings that ours record."""

import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.images.request import ImageRequest
from jiuzhang_cli.multimodal.reading import load_picture
from tests.helpers.pictures import grey_inks_profile, linear_grey_profile, picture
from tests.helpers.processes import ROOT, pixels

STORED = ROOT / "tests/stored/pictures"
P3 = STORED / "display-p3.jpg"
P3_AS_SRGB = STORED / "display-p3-as-srgb.png"


def loaded(tmp_path, stored, name, **options):
    stored.save(tmp_path / name, **options)
    result = load_picture(tmp_path / name)
    assert result.mode == "RGBA"
    return np.array(result).astype(int)


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.webp", "a.tiff"])
def test_exif_rotation(tmp_path, name):
    upright, exif = picture(60, 40, "RGB"), Image.Exif()
    exif[0x0112] = 6
    result = loaded(tmp_path, upright.transpose(Image.Transpose.ROTATE_90), name, exif=exif)
    assert np.abs(result[..., :3] - np.array(upright)).mean() < 6


@pytest.mark.parametrize(("name", "order"), [("a.png", "<u2"), ("a.tiff", "<u2"), ("a.tiff", ">u2")])
def test_16_bit_grey_is_scaled(tmp_path, name, order):
    stored = Image.fromarray(np.array([[0, 257, 32896, 65535]], dtype=order))
    assert loaded(tmp_path, stored, name)[0].tolist() == [[grey] * 3 + [255] for grey in (0, 1, 128, 255)]


def test_palettes_keep_their_transparency(tmp_path):
    stored = Image.fromarray(np.array([[0, 1]], dtype=np.uint8))
    stored.putpalette([255, 0, 0, 0, 0, 255])
    assert loaded(tmp_path, stored, "a.png", transparency=1)[0].tolist() == [[255, 0, 0, 255], [0, 0, 255, 0]]


def test_cmyk(tmp_path):
    red = loaded(tmp_path, Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "a.jpg")
    assert np.abs(red - (255, 0, 0, 255)).max() <= 2


@pytest.mark.parametrize("side", [10_000, 100_000])
def test_a_bomb_is_refused_from_its_header(tmp_path, side):
    Image.new("L", (1, 1)).save(buffer := io.BytesIO(), "PNG")
    data = buffer.getvalue()
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    (tmp_path / "a.png").write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    with pytest.raises(UsageError, match="pixels"):
        load_picture(tmp_path / "a.png")


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"])
@pytest.mark.parametrize("share", [0, 0.02, 0.6])
def test_a_file_cut_short(tmp_path, format, share):
    picture(90, 90, "RGB").save(buffer := io.BytesIO(), format)
    Path(tmp_path, "a").write_bytes(buffer.getvalue()[: int(buffer.tell() * share)])
    with pytest.raises(UsageError):
        load_picture(tmp_path / "a")


@pytest.mark.parametrize(("model", "options"), [("sd", ["--init"]), ("qwen", ["--image-size", 32, "--image"])])
def test_every_picture_option_applies_a_colour_profile(jz, request, model, options):
    command = ["gen-image", "x", "-m", request.getfixturevalue(model), "--size", "32x32", "--steps", 2, "--seed", 1]
    assert jz(*command, *options, P3, "-o", "tagged.png").code == 0
    assert jz(*command, *options, P3_AS_SRGB, "-o", "converted.png").code == 0
    assert np.abs(pixels("tagged.png") - pixels("converted.png")).max() <= 2


@pytest.mark.parametrize("name", ["a.png", "a.webp", "a.tiff"])
def test_a_profile_changes_the_colours_and_not_the_alpha(tmp_path, name):
    tagged = Image.open(P3)
    translucent = tagged.convert("RGBA")
    translucent.putalpha(100)
    result = loaded(tmp_path, translucent, name, icc_profile=tagged.info["icc_profile"], lossless=True)
    assert np.abs(result[..., :3] - pixels(P3_AS_SRGB)[..., :3]).max() <= 1 and (result[..., 3] == 100).all()


@pytest.mark.parametrize(
    ("mode", "colour", "alpha"), [("L", 128, 255), ("LA", (128, 9), 9), ("I;16", 32896, 255), ("RGB", (128,) * 3, 255)]
)
def test_a_grey_profile(tmp_path, mode, colour, alpha):
    result = loaded(tmp_path, Image.new(mode, (2, 2), colour), "a.png", icc_profile=linear_grey_profile())
    half_the_light = 188
    assert np.abs(result - (half_the_light, half_the_light, half_the_light, alpha)).max() <= 1


def test_a_cmyk_profile(tmp_path):
    result = loaded(tmp_path, Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "a.tiff", icc_profile=grey_inks_profile())
    lightness_60 = 145
    assert np.abs(result - (lightness_60, lightness_60, lightness_60, 255)).max() <= 2


@pytest.mark.parametrize(
    ("profile", "word"),
    [
        (b"not a profile", "damaged"),
        (Image.open(P3).info["icc_profile"][:200], "damaged"),
        (grey_inks_profile(), "CMYK"),
        (linear_grey_profile(), "GRAY"),
    ],
    ids=["rubbish", "cut short", "for inks", "for grey"],
)
def test_a_profile_that_cannot_be_applied_is_refused(jz, sd, profile, word):
    picture(16, 16, "RGB").save("a.jpg", icc_profile=profile)
    jz("gen-image", "x", "-m", sd, "--init", "a.jpg", "--steps", 2).refuses(2, "a.jpg", "profile", word)


def test_a_profile_that_lacks_one_of_its_pieces_is_refused(tmp_path):
    piece_1_of_2 = P3.read_bytes().replace(b"ICC_PROFILE\0\1\1", b"ICC_PROFILE\0\1\2")
    (tmp_path / "a.jpg").write_bytes(piece_1_of_2)
    with pytest.raises(UsageError, match="damaged"):
        load_picture(tmp_path / "a.jpg")


def test_a_callers_picture_is_treated_as_its_file_is(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    picture(30, 20, "RGB").save(tmp_path / "turned.jpg", exif=exif)
    Image.new("I;16", (2, 2), 32896).save(tmp_path / "deep.png")
    files = [P3, tmp_path / "turned.jpg", tmp_path / "deep.png"]
    read_once = ImageRequest(image=[Image.open(file) for file in files]).with_pictures_read(None)
    for request in (read_once, read_once.with_pictures_read(None)):
        for file, given in zip(files, request.image, strict=True):
            assert np.array_equal(given, load_picture(file))


def test_a_callers_picture_that_cannot_be_read_is_a_usage_error():
    with Image.open(P3) as closed:
        pass
    for given in (closed, Image.new("RGB", (0, 4)), Image.new("F", (4, 4))):
        with pytest.raises(UsageError, match="Cannot read the picture"):
            ImageRequest(init=given).with_pictures_read(None)


@pytest.mark.parametrize(
    ("sampler", "recorded"),
    [
        ("ddim", "DDIM"),
        ("euler", "Euler"),
        ("euler-a", "Euler a"),
        ("dpmpp-2m", "DPM++ 2M, Schedule type: Uniform"),
        ("dpmpp-2m-karras", "DPM++ 2M Karras"),
        ("lcm", "LCM"),
    ],
)
def test_a_png_names_its_sampler_as_the_web_ui_does(jz, sd, sampler, recorded):
    command = ["gen-image", "x", "-m", sd, "--size", "8x8", "--steps", 1, "--sampler", sampler, "-o", "a.png", "--json"]
    assert jz(*command).json["sampler"] == sampler
    assert f"Sampler: {recorded}, CFG scale" in Image.open("a.png").text["parameters"]


def test_a_png_from_the_first_release_still_reads(jz, qwen):
    old = STORED / "first-release.png"
    assert "Sampler: euler," in Image.open(old).text["parameters"]
    edit = ["gen-image", "x", "-m", qwen, "--image", old, "--image-size", 32, "--size", "128x128", "--steps", 1]
    assert "made with seed 7" in jz(*edit, "--seed", 7, "--json").json["warnings"][0]
