"""FLUX.2 klein against diffusers in float32, from the same seed."""

import shutil

import diffusers
import numpy as np
import pytest
import torch
from diffusers.pipelines.flux2.image_processor import Flux2ImageProcessor
from diffusers.pipelines.flux2.pipeline_flux2_klein import compute_empirical_mu
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.numpy import load_file
from safetensors.torch import save_file

from jiuzhang_cli.families.klein.oracle import KleinOracle
from jiuzhang_cli.families.klein.pipeline import fitted_mu
from jiuzhang_cli.families.klein.sequence import fitted
from jiuzhang_cli.multimodal.pixels import on_white
from tests.helpers import comfy_files
from tests.helpers.checkpoints import edit_json, randomised
from tests.helpers.pictures import picture
from tests.helpers.sd_checkpoints import original_vae, weight_file
from tests.helpers.traces import assert_agrees, labels

PROMPT = "a {red} apple 苹果"


@pytest.fixture
def own_klein(klein, tmp_path):
    return shutil.copytree(klein, tmp_path / "my klein")


def assert_same_picture(jz, folder, options, backends=("tuned",), negative=None, **settings):
    pipeline = KleinOracle().load(folder)
    if negative:
        settings["negative_prompt_embeds"] = pipeline.encode_prompt(negative)[0]
    expected = np.array(pipeline(prompt=PROMPT, generator=torch.Generator().manual_seed(11), **settings).images[0])
    assert expected.std() > 10
    for backend in backends:
        assert jz("gen-image", PROMPT, "-m", folder, "--seed", 11, "-o", "out.png", "--backend", backend, *options).text
        assert np.abs(np.array(Image.open("out.png")).astype(int) - expected).max() <= 2


def test_a_distilled_model_takes_four_steps(jz, klein):
    settings = {"width": 80, "height": 48, "num_inference_steps": 4}
    assert_same_picture(jz, klein, ["--size", "80x48"], ("tuned", "reference"), **settings)


def test_references_are_cropped_and_the_last_sets_the_size(jz, klein):
    references = [picture(101, 70, "RGB"), picture(64, 87, seed=1)]
    references[0].save("a.png")
    references[1].save("b.png")
    options = ["--image", "a.png", "--image", "b.png", "--steps", 2]
    settings = {"image": list(map(on_white, references)), "width": 64, "height": 80, "num_inference_steps": 2}
    assert_same_picture(jz, klein, options, **settings)


@pytest.mark.parametrize("negative", [None, "blurry, 模糊"])
def test_a_base_model_is_guided(jz, own_klein, negative):
    edit_json(own_klein / "model_index.json", is_distilled=False)
    options = ["--size", "32x64", "--steps", 2, *(["--negative", negative] if negative else [])]
    assert_same_picture(jz, own_klein, options, negative=negative, width=32, height=64, num_inference_steps=2)


@given(st.integers(1, 20000), st.integers(1, 1000))
def test_the_shift(tokens, steps):
    assert fitted_mu(tokens, steps) == pytest.approx(compute_empirical_mu(tokens, steps))


@given(st.integers(64, 300), st.integers(64, 300), st.integers(64, 200))
def test_references_are_sized_as_diffusers_sizes_them(width, height, side):
    reference = picture(width, height, "RGB")
    processor = Flux2ImageProcessor()
    shrunk = processor._resize_if_exceeds_area(reference, side * side)
    expected = processor.resize(shrunk, shrunk.height // 16 * 16, shrunk.width // 16 * 16, "crop")
    assert np.array_equal(fitted(reference, side, 16), expected)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["a", "--guidance", 4], ["--guidance", "distilled"]),
        (["a", "--negative", "b"], ["--negative", "distilled"]),
        (["a", "--size", "70x64"], ["64x64"]),
        (["a", "--sampler", "ddim"], ["euler"]),
        (["a", "--no-prefix-cache"], ["--no-prefix-cache"]),
        (["a", "--image", "thin.png"], ["63x100", "at least 64"]),
        (["z " * 300], ["512", "Shorten"]),
    ],
)
def test_what_cannot_take_effect_is_refused(jz, klein, options, words):
    picture(63, 100).save("thin.png")
    jz("gen-image", *options, "-m", klein).refuses(2, *words)


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("transformer/config.json", "patch_size", 2),
        ("transformer/config.json", "mlp_ratio", 1e-9),
        ("transformer/config.json", "axes_dims_rope", [16, 16]),
        ("text_encoder/config.json", "num_hidden_layers", 27),
        ("tokenizer/tokenizer_config.json", "padding_side", "left"),
        ("vae/config.json", "patch_size", [1, 1]),
    ],
)
def test_unsupported_configs_are_refused(jz, own_klein, file, key, value):
    edit_json(own_klein / file, **{key: value})
    jz("gen-image", "a", "-m", own_klein).refuses(3, file, key)


def test_the_mask_is_open(jz, klein):
    picture(64, 64).save("a.png")
    request = ["mask", "-m", klein, "--prompt", "a red apple", "--image", "a.png", "--size", "32x48"]
    report = jz(*request, "--json").json
    assert [segment["name"] for segment in report["segments"]] == ["text", "filler", "target", "img0"]
    assert report["length"] == 512 + 6 + 16
    assert (report["allowed_cells"], report["prefix_length"]) == (534**2, 0)
    assert "sees 534 of 534 keys" in jz(*request, "--row", 0).text


def test_attention_maps_label_the_words_and_references(jz, klein):
    picture(64, 64).save("a.png")
    request = ["gen-image", "a red apple", "-m", klein, "--image", "a.png", "--size", "32x48", "--steps", 1]
    assert jz("trace", "--attention", "maps.safetensors", *request).text
    assert [source["text"] for source in labels("maps.safetensors")["heat"]] == ["a", "red", "apple", "img0"]
    assert load_file("maps.safetensors")["heat"].shape == (4, 3, 2)


def test_a_trace_agrees_with_diffusers(jz, klein):
    picture(64, 64).save("a.png")
    request = ["gen-image", "a red apple", "-m", klein, "--image", "a.png", "--size", "32x48", "--steps", 1]
    summary = jz("trace", "--against", "diffusers", "--json", *request).json
    assert summary["first_difference"] is None
    assert {"single_transformer_blocks.1", "transformer_blocks.0"} <= {layer["layer"] for layer in summary["layers"]}


def test_16_bit_arithmetic_stays_close(jz, klein):
    request = ["gen-image", "a red apple", "-m", klein, "--size", "32x32", "--steps", 1, "--seed", 1]
    assert jz(*request, "-o", "exact.png").text and jz(*request, "--dtype", "bfloat16", "-o", "narrow.png").text
    assert 0 < np.abs(np.array(Image.open("exact.png"), int) - Image.open("narrow.png")).mean() < 4


def test_a_vae_file_has_its_own_widths(jz, in_process, klein, own_klein):
    """The publisher's full_encoder_small_decoder.safetensors has a narrower decoder than the model's config states."""
    config = diffusers.AutoencoderKLFlux2.load_config(klein / "vae")
    narrow = diffusers.AutoencoderKLFlux2.from_config(config, decoder_block_out_channels=(4, 8, 12, 12))
    randomised(narrow).save_pretrained(own_klein / "vae")
    publishers_names = {"^quant": "encoder.quant", "^post": "decoder.post"}
    save_file(comfy_files.renamed(original_vae(narrow.state_dict()), publishers_names), "small.safetensors")
    (reference := picture(64, 64, "RGB")).save("a.png")
    options = ["--image", "a.png", "--steps", 1]
    assert_same_picture(jz, own_klein, options, image=reference, num_inference_steps=1)
    command = ["gen-image", PROMPT, "--seed", 11, *options, "-o", "file.png"]
    small = ["-m", klein, "--vae", "small.safetensors"]
    assert jz(*command, *small).text
    assert np.array_equal(Image.open("file.png"), Image.open("out.png"))
    assert jz(*command, "-m", own_klein, "--vae", weight_file(klein, "vae")).text
    assert_agrees(jz, "diffusers", "gen-image", "a", "--steps", 1, "--size", "32x32", *small)


@pytest.mark.parametrize(
    "name",
    ["flux-2-klein-9b-kv-fp8.safetensors", "FLUX.2-klein-9b-kv", "models--a--FLUX.2-klein-9b-kv/snapshots/0123"],
)
def test_the_kv_variant_draws_but_is_refused_a_reference(jz, klein, name):
    command = ["gen-image", PROMPT, "-m", name, "--steps", 1, "--size", "32x32"]
    if name.endswith(".safetensors"):
        save_file(comfy_files.klein_transformer(comfy_files.tensors_in(klein / "transformer")), name)
        command += ["--config", klein]
    else:
        shutil.copytree(klein, name)
    picture(64, 64).save("a.png")
    assert jz(*command).text
    jz(*command, "--image", "a.png").refuses(3, "KV variant", "--image")
