"""gen-image --from, and the settings that each format records."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, PngImagePlugin
from safetensors.torch import save_file

import jiuzhang_cli
from jiuzhang_cli.images.parameters import WEB_UI_SAMPLERS, recorded_in
from jiuzhang_cli.images.remaking import Remake
from jiuzhang_cli.multimodal.reading import load_picture
from tests.helpers.checkpoints import edit_json
from tests.helpers.pictures import picture
from tests.helpers.processes import INPUTS, ROOT, STORED, results
from tests.helpers.sd_checkpoints import SCHEDULER_FILE, single_file, weight_file, write_lora

FIELDS = "Steps: 2, Sampler: {sampler}, CFG scale: 7.5, Seed: 3, Size: 64x64, Model: mine, Version: {version}"


@pytest.fixture(autouse=True)
def mine(sd, jz):
    Path("mine").symlink_to(sd)


def made(jz, output, *arguments):
    outcome = jz("gen-image", *arguments, "-o", output)
    assert outcome.code == 0, outcome.stderr
    return np.array(Image.open(output)).astype(int)


def recording(text, chunk="parameters"):
    chunks = PngImagePlugin.PngInfo()
    chunks.add_text(chunk, text)
    picture(8, 8).save("given.png", pnginfo=chunks)
    return "given.png"


@pytest.mark.parametrize("suffix", ["png", "webp", "jpg"])
@pytest.mark.parametrize("steps", [[], ["--steps", 8]])
def test_each_format_remakes_its_picture(jz, suffix, steps):
    first = made(jz, f"a.{suffix}", ' 一只猫 🐸, "x": 1\nNegative prompt: no\n', *steps)
    assert (made(jz, f"b.{suffix}", "--from", f"a.{suffix}") == first).all()
    assert Path(f"a.{suffix}").read_bytes() == Path(f"b.{suffix}").read_bytes()


def test_a_picture_from_the_first_release(jz):
    stored = ROOT / "tests/stored/pictures/first-release.png"
    # The bundled model has been retrained since, so the same settings now give other pixels.
    expected = made(jz, "b.png", "a red apple", "--steps", 8, "--seed", 7)
    assert np.array_equal(made(jz, "a.png", "--from", stored), expected)
    for file, is_old in [(stored, True), ("b.png", False)]:
        warnings = jz("gen-image", "--from", file, "-o", "c.png", "--json").json["warnings"]
        assert any("another version" in warning for warning in warnings) == is_old


def test_the_first_release_read_weights_as_words(jz):
    given = recording("(a:1.5)\n" + FIELDS.format(sampler="dpmpp-2m-karras", version="jz 0.1.0"))
    options = ["-m", "mine", "--steps", 2, "--seed", 3, "--sampler", "dpmpp-2m-karras", "--prompt-syntax", "plain"]
    assert (made(jz, "a.png", "--from", given) == made(jz, "b.png", "(a:1.5)", *options)).all()


def test_every_setting_of_stable_diffusion_and_overriding_some(jz, sd):
    write_lora(sd, Path("a, b.safetensors"), "kohya")
    shutil.copy(weight_file(sd, "vae"), "my.vae.safetensors")
    picture(40, 32).save("init.png")
    options = ["--negative", "(fog:1.2)", "--steps", 3, "--guidance", 4, "--sampler", "euler-karras", "--clip-skip", 2]
    options += ["--spacing", "trailing", "--lora", "a, b.safetensors:0.5", "--vae", "my.vae.safetensors"]
    options += ["--prediction-type", "v", "--strength", 0.7, "--init", "init.png", "-m", sd]
    first = made(jz, "a.webp", "(a:1.5)", *options)
    jz("gen-image", "--from", "a.webp", "--init", "init.png").refuses(2, sd.name, "-m")
    jz("gen-image", "--from", "a.webp", "-m", sd).refuses(2, "--init")
    again = ["--from", "a.webp", "-m", sd, "--init", "init.png"]
    assert (made(jz, "b.png", *again) == first).all()
    made(jz, "c.png", "a pond", *again, "--guidance", 1, "--seed", 9)
    prompt, negative, fields = recorded_in(load_picture(Path("c.png")))
    assert (prompt, negative, fields["Seed"], fields["Clip skip"]) == ("a pond", None, "9", "2")


def test_numbers_keep_every_digit_and_the_arithmetic_is_recorded(jz, sd):
    """With six digits, this strength would leave none of the three steps."""
    write_lora(sd, Path("style.safetensors"), "kohya")
    picture(16, 16).save("init.png")
    options = ["-m", sd, "--init", "init.png"]
    numbers = ["--steps", 3, "--strength", 0.3333334, "--guidance", 2.3456789, "--lora", "style.safetensors:0.1234567"]
    first = made(jz, "a.png", "a", *options, *numbers, "--dtype", "bfloat16")
    fields = recorded_in(load_picture(Path("a.png"))).fields
    assert (fields["CFG scale"], fields["Lora"]) == ("2.3456789", "style:0.1234567")
    assert (made(jz, "b.png", "--from", "a.png", *options) == first).all()


def test_another_programs_picture_says_what_is_not_applied(jz):
    fields = FIELDS.format(sampler="DPM++ 2M, Schedule type: Karras", version="v1.10.1, ENSD: 31337")
    outcome = jz("gen-image", "--from", recording(f"(a)\nNegative prompt: b\n{fields}"), "--json", "-o", "a.png")
    assert outcome.json["sampler"] == "dpmpp-2m-karras" and "ENSD" in outcome.json["warnings"][-1]
    assert "Prompt syntax: a1111" in Image.open("a.png").info["parameters"]


def test_pictures_that_cannot_be_remade(jz):
    picture(8, 8).save("bare.png")
    jz("gen-image", "--from", "bare.png").refuses(2, "records no settings")
    fields = FIELDS.format(sampler="Heun", version="v1")
    jz("gen-image", "--from", recording(f"a\n{fields}")).refuses(2, "Heun", "--sampler")
    jz("gen-image", "--from", "given.png", "--sampler", "euler", "-o", "given.png").refuses(2, "given.png")
    jz("gen-image", "--from", "given.png", "--batch", "bare.png", "-o", "x").refuses(2, "--from", "--batch")
    elsewhere = FIELDS.format(sampler="Euler", version="jz 0.1.0, VAE: mine/vae/diffusion_pytorch_model.safetensors")
    jz("gen-image", "--from", recording(f"a\n{elsewhere}")).refuses(2, "not here", "--vae")


@pytest.mark.parametrize("model", ["mine", "./sticker"])
def test_a_linked_model_and_one_with_an_aliass_name_are_found_again(jz, sd, model):
    Path("sticker").symlink_to(sd)
    first = made(jz, "a.png", "a", "-m", model, "--steps", 1, "--quant", "q8")
    assert recorded_in(load_picture(Path("a.png"))).fields["Model"] == model
    assert np.array_equal(made(jz, "b.png", "--from", "a.png"), first)
    Path(model).unlink()
    jz("gen-image", "--from", "a.png").refuses(2, "not here")


def test_a_single_files_config_is_recorded(jz, sd):
    save_file(single_file(sd, 1), "whole.safetensors")
    configs = Path(shutil.copytree(sd, "configs", ignore=shutil.ignore_patterns("*.safetensors")))
    edit_json(configs / SCHEDULER_FILE, prediction_type="v_prediction")
    first = made(jz, "a.png", "a", "-m", "whole.safetensors", "--config", configs, "--steps", 1)
    assert np.array_equal(made(jz, "b.png", "--from", "a.png"), first)
    configs.rename("moved")
    jz("gen-image", "--from", "a.png").refuses(2, "configs", "--config")
    assert np.array_equal(made(jz, "c.png", "--from", "a.png", "--config", "moved"), first)


def test_a_flag_drops_the_settings_that_it_leaves_with_no_effect(jz):
    extras = "jz 0.1.0, Timestep spacing: trailing"
    given = recording("a\n" + FIELDS.format(sampler="Euler", version=extras))
    assert jz("gen-image", "--from", given, "--sampler", "unipc-karras", "--json").json["sampler"] == "unipc-karras"
    assert Remake(Path(given), {"sampler": "unipc"}).keywords()["spacing"] == "trailing"
    jz("gen-image", "--from", given, "-m", "sticker").refuses(2, "--spacing", given)
    recording("a\n" + FIELDS.format(sampler="Euler", version="jz 0.1.0, Reason: think, Temperature: 0.5"))
    assert "temperature" not in Remake(Path(given), {"reason": "none"}).keywords()


def test_a_negative_prompt_alone_is_not_taken_for_the_prompt(jz):
    given = recording("Negative prompt: fog\n" + FIELDS.format(sampler="Euler", version="v1.10.1"))
    assert recorded_in(load_picture(Path(given)))[:2] == ("", "fog")
    made(jz, "a.png", "Negative prompt: fog", "--steps", 1)
    assert recorded_in(load_picture(Path("a.png")))[:2] == ("Negative prompt: fog", None)


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp"])
def test_settings_that_version_0_2_stored(jz, suffix):
    options = ["--negative", "fog, rain", "--guidance", 2.5, "--steps", 3, "--seed", 7]
    expected = made(jz, "a.png", '一只青蛙, "a frog" 🐸', *options)
    assert np.array_equal(made(jz, "b.png", "--from", STORED / f"pictures/settings-0.2.{suffix}"), expected)
    assert Image.open("a.png").info == Image.open("b.png").info


@pytest.mark.parametrize(
    ("prompt", "field", "options", "word"),
    [
        ("(a:1.2)", "Prompt syntax: auto", [], "prompt weights"),
        ("a", "Masked: True", ["--init", INPUTS / "init.png", "--mask", INPUTS / "mask-thin-stroke.png"], "masks"),
    ],
)
def test_a_picture_that_was_drawn_by_an_earlier_rule_says_so(jz, prompt, field, options, word):
    given = recording(f"{prompt}\n" + FIELDS.format(sampler="Euler", version=f"jz 0.2.0, {field}"))
    assert word in jz("gen-image", "--from", given, *options, "-o", "a.png", "--json").json["warnings"][-1]
    assert jz("gen-image", "--from", "a.png", *options, "--json").json["warnings"] == []


def test_lines_after_the_settings(jz):
    options = ["--negative", "fog", "--steps", 3, "--sampler", "euler", "--guidance", 6, "--seed", 77, "-m", "mine"]
    expected = made(jz, "a.png", "a mossy gate", *options)
    assert np.array_equal(made(jz, "b.png", "--from", INPUTS / "template-lines.png"), expected)
    fields = FIELDS.format(sampler="Euler", version="v1")
    given = recording(f"Steps: 9, a gate\n{fields}\r\nControlNet 0: on\nTemplate: a\nb: c\nSeed: 5")
    remake = Remake(Path(given), {})
    assert (remake.recorded.prompt, remake.fields["Seed"], remake.fields["Version"]) == ("Steps: 9, a gate", "3", "v1")
    assert remake.warnings[-1].endswith("not applied: ControlNet 0.")


@pytest.mark.parametrize(
    ("chunk", "form"),
    [("prompt", "ComfyUI"), ("workflow", "ComfyUI"), ("invokeai_metadata", "InvokeAI"), ("parameters", "unknown form")],
)
def test_settings_in_another_form_are_named_as_such(jz, chunk, form):
    given = recording('{"3": {"class_type": "KSampler", "inputs": {"steps": 20}}}', chunk)
    jz("gen-image", "--from", given).refuses(2, "records its settings", form)


def test_a_sampler_is_taken_by_the_name_that_a_picture_records(jz):
    made(jz, "a.png", "a", "-m", "mine", "--steps", 2, "--sampler", "DPM++ 2M Karras")
    assert recorded_in(load_picture(Path("a.png"))).fields["Sampler"] == "DPM++ 2M Karras"
    assert jz("gen-image", "a frog", "--steps", 1, "--sampler", "Euler", "--json").json["sampler"] == "euler"
    names = {theirs: ours for ours, theirs in WEB_UI_SAMPLERS.items()}
    names |= {f"{theirs} Karras": f"{ours}-karras" for theirs, ours in names.items()}
    names |= {"euler_ancestral": "euler-a", "dpmpp_2m_sde": "dpmpp-2m-sde", "uni_pc": "unipc"}
    assert {name: jiuzhang_cli.ImageRequest(sampler=name).sampler for name in names} == names
    jz("gen-image", "a", "-m", "mine", "--sampler", "DPM++ 2S a").refuses(2, "no sampler")


def test_a_seed_of_minus_one_is_random(jz):
    quick = ["--steps", 1, "--seed", -1, "--json"]
    first = jz("gen-image", "a frog", *quick, "-o", "a.png").json["images"][0]["seed"]
    again = jz("gen-image", "--from", "a.png", *quick).json["images"][0]["seed"]
    Path("rows.jsonl").write_text('{"prompt": "a frog"}\n{"prompt": "a frog", "seed": -1}\n')
    rows = results(jz("gen-image", "--batch", "rows.jsonl", *quick, "-o", "batch").text)
    seeds = {first, again, *(row["images"][0]["seed"] for row in rows)}
    assert len(seeds) == 4 and min(seeds) >= 0
    jz("gen-image", "a frog", "--seed", -2).refuses(2, "--seed")


@pytest.mark.parametrize("suffix", ["png", "webp", "jpg"])
def test_no_metadata_gives_the_same_pixels_and_records_nothing(jz, suffix):
    quick = ["a secret frog", "--steps", 1, "--seed", 1]
    assert np.array_equal(made(jz, f"a.{suffix}", *quick), made(jz, f"b.{suffix}", *quick, "--no-metadata"))
    assert not Image.open(f"b.{suffix}").getexif()
    for encoding in ("utf-8", "utf-16-be"):
        assert "secret".encode(encoding) not in Path(f"b.{suffix}").read_bytes()
    jz("gen-image", "--from", f"b.{suffix}").refuses(2, "records no settings")


def test_no_metadata_in_a_batch_and_in_python_passes_on_none_from_the_pictures_given(jz, sd):
    Path("rows.jsonl").write_text('{"prompt": "a frog", "no_metadata": true}\n{"prompt": "a frog"}\n')
    assert jz("gen-image", "--batch", "rows.jsonl", "--steps", 1, "-o", "batch").text
    assert [list(Image.open(f"batch/0000{row}.png").info) for row in (0, 1)] == [[], ["parameters"]]
    given = {"init": INPUTS / "template-lines.png", "mask": INPUTS / "mask-thin-stroke.png"}
    assert jiuzhang_cli.load(sd).draw("a", steps=1, no_metadata=True, **given).images[0].info == {}
