"""Z-Image against diffusers in float32, from the same seed."""

import json
import os
import shutil
from pathlib import Path

import diffusers
import gguf
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.numpy import load_file
from safetensors.torch import save_file

from jiuzhang_cli import load
from jiuzhang_cli.families.z_image.oracle import ZImageOracle
from tests.helpers import comfy_files as comfy
from tests.helpers.checkpoints import edit_json, edit_weights
from tests.helpers.hooks import hooked
from tests.helpers.sd_checkpoints import original_vae
from tests.helpers.traces import assert_agrees, labels
from tests.helpers.z_image_checkpoints import as_single_file, z_image

PROMPT = "a red apple"
LONG = "blurry, 模糊, " * 3  # which is padded to another length
SMALL = {"width": 48, "height": 32, "num_inference_steps": 2, "guidance_scale": 0.0}
DRAWING = ("gen-image", PROMPT, "--size", "48x32", "--steps", 2, "--seed", 5)
HUB_CONFIGS = os.environ.get("JZ_HUB_CONFIGS")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return z_image(tmp_path_factory.mktemp("z-image"))


@pytest.fixture
def own_folder(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "my z-image")


@pytest.fixture
def pipeline(folder):
    return ZImageOracle().load(folder)


@pytest.fixture
def tensors(folder):
    return comfy.tensors_in(folder / "transformer")


def drawn_by(pipeline, **settings):
    pixels = np.array(pipeline(prompt=PROMPT, generator=torch.Generator().manual_seed(5), **SMALL | settings).images[0])
    assert pixels.std() > 10
    return pixels.astype(int)


def drawn(jz, *options, command=DRAWING):
    assert jz(*command, "-o", "out.png", *options).text
    return np.array(Image.open("out.png")).astype(int)


def give_diffusers(pipeline, folder, tensors):
    """Have it read a transformer as a single file, by its own table of names."""
    pipeline.transformer = diffusers.ZImageTransformer2DModel.from_single_file(
        dict(tensors), config=str(folder), subfolder="transformer", dtype=torch.float32
    )


@pytest.mark.parametrize(("width", "height"), [(80, 48), (64, 128)])  # the second needs no padding
def test_the_defaults_are_turbos(jz, folder, pipeline, width, height):
    expected = drawn_by(pipeline, width=width, height=height, num_inference_steps=8)
    command = ["gen-image", PROMPT, "-m", folder, "--seed", 5, "--size", f"{width}x{height}"]
    for backend in ("tuned", "reference"):
        assert np.abs(drawn(jz, "--backend", backend, command=command) - expected).max() <= 2


@pytest.mark.parametrize("negative", [None, LONG])
def test_guidance_counts_from_one(jz, folder, pipeline, negative):
    found = drawn(jz, "-m", folder, "--guidance", 4, *(["--negative", negative] if negative else []))
    assert np.abs(found - drawn_by(pipeline, guidance_scale=3.0, negative_prompt=negative)).max() <= 2


def test_a_folder_with_a_whole_language_model_and_a_dynamic_shift(jz, own_folder):
    def with_head(weights):
        for name in list(weights):
            weights[f"model.{name}"] = weights.pop(name)
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()

    edit_weights(own_folder / "text_encoder/model.safetensors", with_head)
    edit_json(own_folder / "scheduler/scheduler_config.json", use_dynamic_shifting=True)
    assert np.abs(drawn(jz, "-m", own_folder) - drawn_by(ZImageOracle().load(own_folder))).max() <= 2


@pytest.mark.parametrize("kind", ["16-bit", "fp8", "scaled fp8", "int8"])
def test_comfyuis_three_files(jz, folder, pipeline, tensors, kind):
    stored = meant = as_single_file(tensors) | {"norm_final.weight": torch.ones(288)}
    if kind != "16-bit":
        tokens = {name: stored[name] for name in stored if kind != "fp8" and name.endswith("token")}
        stored, meant = comfy.quantised({name: stored[name] for name in stored if name not in tokens}, kind)
        stored, meant = stored | tokens, meant | tokens
    prefix = "model.diffusion_model." if kind in ("16-bit", "int8") else ""
    save_file({prefix + name: tensor for name, tensor in stored.items()}, "model.safetensors")
    save_file(comfy.renamed(comfy.tensors_in(folder / "text_encoder"), {"^": "model."}), "qwen.safetensors")
    save_file(original_vae(comfy.tensors_in(folder / "vae")), "ae.safetensors")
    shutil.copytree(folder, "configs", ignore=shutil.ignore_patterns("*.safetensors"))
    give_diffusers(pipeline, folder, meant)
    files = ["-m", "model.safetensors", "--text-encoder", "qwen.safetensors", "--vae", "ae.safetensors"]
    assert np.abs(drawn(jz, *files, "--config", "configs") - drawn_by(pipeline)).max() <= 2


def test_gguf_files_may_hold_a_token_as_a_vector(jz, folder, pipeline, tensors, in_process):
    stored = as_single_file(tensors)
    meant = comfy.write_gguf("model.gguf", stored | {"x_pad_token": stored["x_pad_token"][0]})
    give_diffusers(pipeline, folder, meant | {"x_pad_token": meant["x_pad_token"][None]})
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 3)
    encoder = comfy.tensors_in(folder / "text_encoder")
    in_gguf = {names.get_name(f"model.{name}", try_suffixes=(".weight",)): name for name in encoder}
    meant_encoder = comfy.write_gguf("encoder.gguf", {name: encoder[in_gguf[name]] for name in in_gguf})
    pipeline.text_encoder.load_state_dict({in_gguf[name]: values for name, values in meant_encoder.items()})
    files = ["-m", "model.gguf", "--text-encoder", "encoder.gguf", "--config", folder]
    assert np.abs(drawn(jz, *files) - drawn_by(pipeline)).max() <= 2
    assert_agrees(jz, "diffusers", *DRAWING, *files)


@pytest.mark.parametrize("style", ["diffusers", "ai-toolkit", "kohya"])
def test_loras_that_diffusers_loads(jz, folder, pipeline, tensors, style):
    blocks = r"(layers|refiner)\."
    if style == "diffusers":
        comfy.lora_for(tensors, "weight", spell=lambda layer: f"transformer.{layer}")
    elif style == "ai-toolkit":
        comfy.lora_for(tensors, blocks)
    else:  # with a fused q, k and v
        comfy.lora_for(as_single_file(tensors), blocks, "lora_down", "lora_up", comfy.kohya_name, alpha=6.0)
    pipeline.load_lora_weights(".", weight_name="style.safetensors", adapter_name="style")
    pipeline.set_adapters("style", 0.5)
    assert np.abs(drawn(jz, "-m", folder, "--lora", "style.safetensors:0.5") - drawn_by(pipeline)).max() <= 2


def test_a_lora_under_comfyuis_names_equals_the_merged_file(jz, folder, pipeline, tensors):
    give_diffusers(pipeline, folder, comfy.lora_for(as_single_file(tensors), "weight"))
    assert np.abs(drawn(jz, "-m", folder, "--lora", "style.safetensors:0.5") - drawn_by(pipeline)).max() <= 2


def test_edits_equal_hooks(folder, pipeline):
    """Layer 0 is the first main block. The prompt's tokens follow the picture's 32."""
    edits = ["layers.0.mlp_out[token=32:] *= 9", "layers.1.heads[head=2] = 0", "context_refiner.0.ffn_norm2 *= -1"]
    model = pipeline.transformer
    with (
        hooked(model.layers[0].ffn_norm2, lambda x: x[:, 32:].mul_(9)),
        hooked(model.layers[1].attention.to_out[0], lambda x: x[..., 64:96].zero_(), True),
        hooked(model.context_refiner[0].ffn_norm2, lambda x: x.neg_()),
    ):
        expected = drawn_by(pipeline)
    (found,) = load(folder).draw(PROMPT, edit=edits, size="48x32", steps=2, seed=5).images
    assert np.abs(np.array(found) - expected).max() <= 2 < np.abs(drawn_by(pipeline) - expected).max()


def test_a_guided_trace_agrees_with_diffusers(jz, folder, in_process):
    found = assert_agrees(jz, "diffusers", *DRAWING, "-m", folder, "--guidance", 3, "--negative", LONG)
    assert {"context_refiner.0", "noise_refiner.0", "layers.1"} <= {layer["layer"] for layer in found["layers"]}
    assert found["left_out"]["no_such_call"] == 0


def test_the_mask_is_open_and_has_the_picture_first(jz, folder):
    report = jz("mask", "-m", folder, "--prompt", PROMPT, "--size", "48x32", "--json").json
    assert [segment["name"] for segment in report["segments"]] == ["target", "filler", "text", "filler"]
    assert (report["length"], report["allowed_cells"], report["prefix_length"]) == (64, 64**2, 0)


def test_attention_maps_label_the_words_in_the_main_blocks(jz, folder):
    guided = ["--guidance", 3, "--negative", LONG]
    assert jz("trace", "--attention", "maps.safetensors", *DRAWING, "-m", folder, *guided).text
    maps = load_file("maps.safetensors")
    words = labels("maps.safetensors")["heat"]
    assert [word["text"] for word in words] == ["a", "red", "apple"]
    assert maps.keys() == {"heat", "shares", "layers.0.attention", "layers.1.attention"}
    on_apple = [maps[f"layers.{layer}.attention"][:, :6, words[2]["keys"]].sum(-1).mean(0) for layer in (0, 1)]
    np.testing.assert_allclose(maps["heat"][2], np.mean(on_apple, axis=0).reshape(2, 3), atol=1e-6)
    assert jz("trace", "--attention", "own.safetensors", "--ponds", "noise_refiner.*", *DRAWING, "-m", folder).text
    assert load_file("own.safetensors")["noise_refiner.0.attention"].shape == (9, 32, 32)


def test_lossy_arithmetic_stays_close(jz, folder):
    exact = drawn(jz, "-m", folder)
    for options in (["--quant", "q8"], ["--dtype", "bfloat16"]):
        assert 0 < np.abs(drawn(jz, "-m", folder, *options) - exact).mean() < 3


def test_float16_gives_way_to_bfloat16_where_it_would_overflow(jz, own_folder):
    """The norm after the MLP undoes this scale, so the picture is as before."""
    exact = drawn(jz, "-m", own_folder)
    file = own_folder / "transformer/diffusion_pytorch_model.safetensors"
    edit_weights(file, lambda weights: weights["layers.0.feed_forward.w2.weight"].mul_(2**18))
    assert np.abs(drawn(jz, "-m", own_folder, "--dtype", "float16") - exact).mean() < 3


def test_streaming_changes_nothing(jz, folder, small_scale):
    whole = drawn(jz, "-m", folder)
    streamed = jz(*DRAWING, "-m", folder, "-o", "streamed.png", "--max-memory", "24MB")
    assert streamed.text and "streamed" in streamed.stderr
    assert np.array_equal(Image.open("streamed.png"), whole)


def test_a_batchs_row_owes_nothing_to_the_prompts_before_it(jz, folder, pipeline):
    """The first prompt has the same padded length as the last, and so the same plans."""
    rows = [{"prompt": prompt, "seed": 5, "output": f"{index}.png"} for index, prompt in enumerate(["a", LONG, PROMPT])]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert (
        jz("gen-image", "--batch", "rows.jsonl", "-o", "out", "-m", folder, "--size", "48x32", "--steps", 2).code == 0
    )
    assert np.abs(np.array(Image.open("out/2.png")) - drawn_by(pipeline)).max() <= 2


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["a", "--negative", "b"], ["--negative", "above 1"]),
        (["a", "--size", "72x64"], ["multiples of 16"]),
        (["a", "--sampler", "ddim"], ["euler"]),
        (["a", "--image-size", 64], ["--image-size"]),
        (["z " * 300], ["512", "Shorten"]),
    ],
)
def test_what_cannot_take_effect_is_refused(jz, folder, options, words):
    jz("gen-image", *options, "-m", folder).refuses(2, *words)


@pytest.mark.parametrize(
    ("part", "key", "value"),
    [
        ("transformer", "all_patch_size", [4]),
        ("transformer", "n_heads", 7),
        ("transformer", "n_kv_heads", 3),
        ("transformer", "qk_norm", False),
        ("transformer", "siglip_feat_dim", 16),
        ("transformer", "axes_dims", [16, 16]),
        ("text_encoder", "num_hidden_layers", 1),
        ("vae", "shift_factor", "far"),
    ],
)
def test_unsupported_configs_are_refused(jz, own_folder, part, key, value):
    edit_json(own_folder / part / "config.json", **{key: value})
    jz("gen-image", "a", "-m", own_folder).refuses(3, f"{part}/config.json", key)


@pytest.mark.skipif(not HUB_CONFIGS, reason="JZ_HUB_CONFIGS is not set")
def test_the_published_configs_need_the_weights_that_the_libraries_build(jz):
    published = Path(HUB_CONFIGS, "Z-Image-Turbo")
    with torch.device("meta"):
        encoder = transformers.Qwen3Model(transformers.AutoConfig.from_pretrained(published / "text_encoder"))
        transformer, vae = (
            kind.from_config(kind.load_config(published / part))
            for kind, part in [(diffusers.ZImageTransformer2DModel, "transformer"), (diffusers.AutoencoderKL, "vae")]
        )
    read = [encoder.bfloat16().embed_tokens, encoder.layers[:-1], transformer, vae.decoder]
    expected = sum(weight.nbytes for module in read for weight in module.parameters())
    command = ["gen-image", PROMPT, "-m", published, "--backend", "reference"]  # which widens no norm's weight
    assert jz("trace", "--dry-run", "--json", *command).json["weight_bytes"] == expected
