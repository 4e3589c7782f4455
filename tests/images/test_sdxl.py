"""SDXL against diffusers in float32, from the same seed."""

import shutil

import diffusers
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from jiuzhang_cli.backends.cpu import backend as tuned
from jiuzhang_cli.checkpoints.sources.source import ALIASES
from tests.helpers.checkpoints import edit_json
from tests.helpers.pictures import picture
from tests.helpers.sd_checkpoints import (
    assert_close,
    drawn,
    original_unet,
    reference,
    single_xl_file,
    stable_diffusion_xl,
    weight_file,
    weighted_features,
    xl_pipeline,
)
from tests.helpers.traces import assert_agrees

SCHEDULER = "scheduler/scheduler_config.json"
PLAIN = ("--backend", "reference")
LORA_LAYERS = {
    "unet": [
        "down_blocks.1.attentions.1.proj_in",
        "down_blocks.2.attentions.0.transformer_blocks.1.attn2.to_k",
        "mid_block.attentions.0.transformer_blocks.1.ff.net.0.proj",
        "up_blocks.1.attentions.2.transformer_blocks.0.attn1.to_out.0",
        "up_blocks.2.resnets.0.time_emb_proj",
    ],
    # The first encoder's last layer changes nothing, and real files update it all the same.
    "text_encoder": [f"text_model.encoder.layers.{layer}.self_attn.out_proj" for layer in (0, 2)],
    "text_encoder_2": [f"text_model.encoder.layers.{layer}.self_attn.out_proj" for layer in (1, 2)],
}


@pytest.fixture(scope="module")
def sdxl(tmp_path_factory):
    return stable_diffusion_xl(tmp_path_factory.mktemp("sdxl"))


@pytest.fixture
def own(sdxl, tmp_path):
    return shutil.copytree(sdxl, tmp_path / "own")


def test_defaults_and_an_odd_size_with_a_negative(jz, sdxl, monkeypatch):
    monkeypatch.setattr(tuned, "HEAVY_FLOPS", 0)
    pipeline = xl_pipeline(sdxl)
    assert_close(drawn(jz, sdxl), reference(pipeline, None))
    expected = reference(pipeline, None, width=72, height=40, negative_prompt="fog!")
    assert_close(drawn(jz, sdxl, "--size", "72x40", "--negative", "fog!"), expected)


def test_an_empty_negative_is_encoded_and_an_absent_one_as_the_index_says(jz, own):
    expected = reference(xl_pipeline(own), None, negative_prompt="")
    assert_close(drawn(jz, own, "--negative", "", *PLAIN), expected)
    edit_json(own / "model_index.json", force_zeros_for_empty_prompt=False)
    edit_json(own / SCHEDULER, steps_offset=0)
    assert_close(drawn(jz, own, *PLAIN), reference(xl_pipeline(own), None))


def test_turbo_by_name_and_lightning_by_its_spacing(jz, sdxl, own, monkeypatch):
    edit_json(own / SCHEDULER, timestep_spacing="trailing")
    expected = reference(xl_pipeline(own), None, guidance_scale=0)
    assert_close(drawn(jz, sdxl, "--spacing", "trailing", "--guidance", 0, *PLAIN), expected)
    edit_json(own / "model_index.json", scheduler=["diffusers", "EulerAncestralDiscreteScheduler"])
    monkeypatch.setitem(ALIASES, "sdxl-turbo", own)
    expected = reference(xl_pipeline(own), None, steps=1, guidance_scale=0)
    assert_close(drawn(jz, "sdxl-turbo", "--steps", 1, *PLAIN), expected)
    downloaded = own.rename(own.with_name("sdxl-turbo"))
    assert_close(drawn(jz, downloaded, "--steps", 1, *PLAIN), expected)


def test_from_a_picture(jz, sdxl):
    (init := picture(64, 48, "RGB")).save("init.png")
    editor = diffusers.StableDiffusionXLImg2ImgPipeline(**xl_pipeline(sdxl).components)
    ours = drawn(jz, sdxl, "--init", "init.png", "--strength", 0.6, *PLAIN)
    assert_close(ours, reference(editor, None, image=init, strength=0.6))


def test_weights_chunks_and_clip_skip(jz, sdxl):
    pipeline = xl_pipeline(sdxl)
    chunks = [[("a", 1), ("light", 1.3)], [("dusk", 1)]]
    pairs = ((pipeline.tokenizer, pipeline.text_encoder), (pipeline.tokenizer_2, pipeline.text_encoder_2))
    with torch.no_grad():
        features = [
            weighted_features(
                tokenizer, lambda ids, e=encoder: e(ids, output_hidden_states=True).hidden_states[-3], chunks, False
            )
            for tokenizer, encoder in pairs
        ]
        pooled = pipeline.encode_prompt("a light")[2]
    expected = reference(
        pipeline, None, prompt=None, prompt_embeds=torch.cat(features, -1), pooled_prompt_embeds=pooled
    )
    assert_close(drawn(jz, sdxl, "--clip-skip", 3, prompt="a (light:1.3) BREAK dusk"), expected)
    assert "Emphasis: No norm" in Image.open("out.png").info["parameters"]


def test_a_single_file_with_borrowed_and_with_inferred_configs(jz, sdxl, sd, monkeypatch):
    monkeypatch.setitem(ALIASES, "sd15", sd)
    tensors = single_xl_file(sdxl)
    tensors["conditioner.embedders.1.model.transformer.text_model.embeddings.position_ids"] = torch.arange(77)[None]
    save_file(tensors, "xl.safetensors")
    pipeline = diffusers.StableDiffusionXLPipeline.from_single_file(
        "xl.safetensors", config=str(sdxl), local_files_only=True, dtype=torch.float32
    )
    expected = reference(pipeline, None)
    assert_close(drawn(jz, "xl.safetensors", "--config", sdxl, *PLAIN), expected)
    assert_close(drawn(jz, "xl.safetensors", "--size", "64x64", *PLAIN), expected)
    save_file(tensors | {"edm_mean": torch.zeros(1)}, "xl.safetensors")
    jz("gen-image", "x", "-m", "xl.safetensors").refuses(3, "EDM")


def write_xl_lora(folder, file, style):
    torch.manual_seed(0)
    tensors = {}
    for part, layers in LORA_LAYERS.items():
        weights = load_file(weight_file(folder, part))
        for layer in layers:
            outputs, inputs = weights[f"{layer}.weight"].shape
            down, up = torch.randn(4, inputs) / inputs**0.5, torch.randn(outputs, 4)
            if style == "peft":
                tensors |= {f"{part}.{layer}.lora_A.weight": down, f"{part}.{layer}.lora_B.weight": up}
                continue
            (original,) = original_unet({f"{layer}.": None}, attending_first=True)
            prefix = {"unet": "unet", "text_encoder": "te1", "text_encoder_2": "te2"}[part]
            key = f"lora_{prefix}_{original.removesuffix('.').replace('.', '_')}"
            tensors |= {f"{key}.lora_down.weight": down, f"{key}.lora_up.weight": up, f"{key}.alpha": torch.tensor(2.0)}
    save_file(tensors, file)


@pytest.mark.parametrize("style", ["kohya", "peft"])
def test_a_lora_for_the_unet_and_both_encoders(jz, sdxl, style):
    write_xl_lora(sdxl, "style.safetensors", style)
    pipeline = xl_pipeline(sdxl)
    pipeline.load_lora_weights(".", weight_name="style.safetensors", adapter_name="style")
    pipeline.set_adapters(["style"], [0.7])
    assert_close(drawn(jz, sdxl, "--lora", "style.safetensors:0.7", *PLAIN), reference(pipeline, None))


def test_configs_alone_are_sized_as_the_reference_weighs(jz, sdxl):
    shutil.copytree(sdxl, "configs", ignore=shutil.ignore_patterns("*.safetensors", "vocab.json", "merges.txt"))
    picture(64, 64).save("init.png")  # so that the VAE's encoder counts too
    command = ["gen-image", "a pond", "-m", "configs", "--init", "init.png", *PLAIN]  # tuned drops CLIP's unread layer
    stored = sum(tensor.nbytes for file in sdxl.glob("*/*.safetensors") for tensor in load_file(file).values())
    assert jz("trace", "--dry-run", "--json", *command).json["weight_bytes"] == stored
    jz(*command).refuses(3, "tokenizer")


def test_every_layer_agrees(jz, in_process, sdxl):
    options = ["--steps", 1, "--seed", 1, "--negative", "fog", "--clip-skip", 3, "--spacing", "trailing"]
    assert_agrees(jz, "diffusers", "gen-image", "a fox", "-m", sdxl, *options)


@pytest.mark.parametrize(
    ("file", "changes", "word"),
    [
        ("model_index.json", {"text_encoder": [None, None]}, "refiner"),
        ("unet/config.json", {"projection_class_embeddings_input_dim": 99}, "widths"),
        ("unet/config.json", {"transformer_layers_per_block": [1, 2]}, "transformer_layers_per_block"),
        ("unet/config.json", {"addition_embed_type": "text"}, "addition_embed_type"),
        (SCHEDULER, {"clip_sample": True}, "clip_sample"),
    ],
)
def test_unsupported_or_damaged_models(jz, own, file, changes, word):
    edit_json(own / file, **changes)
    jz("gen-image", "x", "-m", own, "--sampler", "ddim").refuses(3, word)
