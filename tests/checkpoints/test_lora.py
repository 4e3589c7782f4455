"""LoRA files in each key style, against diffusers' `load_lora_weights`."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import LoraConfig
from safetensors.torch import save_file

from tests.helpers.sd_checkpoints import assert_draws, folder_pipeline, our_picture, renamed, write_lora

FILE = "a.safetensors"
# From PEFT's names to those that diffusers wrote before it used PEFT.
OLDER_NAMES = {
    "v_proj.lora_A": "to_v_lora.down",
    "v_proj.lora_B": "to_v_lora.up",
    "out_proj.lora_A": "to_out_lora.down",
    "out_proj.lora_B": "to_out_lora.up",
    "fc1.lora_A": "fc1.lora_linear_layer.down",
    "fc1.lora_B": "fc1.lora_linear_layer.up",
    "to_k.lora_A": "processor.to_k_lora.down",
    "to_k.lora_B": "processor.to_k_lora.up",
    "to_out.0.lora_A": "processor.to_out_lora.down",
    "to_out.0.lora_B": "processor.to_out_lora.up",
    "lora_A": "lora.down",
    "lora_B": "lora.up",
}


def assert_agrees(jz, sd, files, strengths=(0.7, -0.4)):
    pipeline = folder_pipeline(sd)
    options = []
    for index, file in enumerate(files):
        pipeline.load_lora_weights(".", weight_name=file, adapter_name=f"lora{index}")
        options += ["--lora", f"{file}:{strengths[index]}"]
    pipeline.set_adapters([f"lora{index}" for index in range(len(files))], list(strengths[: len(files)]))
    assert any("lora" in name for name in pipeline.text_encoder.state_dict())
    picture = our_picture(jz, sd, *options)
    assert_draws(pipeline, picture)
    return picture


@pytest.mark.parametrize("styles", [["kohya"], ["peft"], ["peft with alpha"], ["kohya", "peft"]])
def test_each_style(jz, sd, styles):
    files = [f"a:{index}.safetensors" for index in range(len(styles))]
    for seed, (file, style) in enumerate(zip(files, styles, strict=True)):
        write_lora(sd, file, style, seed)
    assert np.abs(assert_agrees(jz, sd, files) - our_picture(jz, sd)).max() > 20


def test_the_names_of_older_diffusers(jz, sd):
    save_file(renamed(write_lora(sd, "usual.safetensors", "peft"), OLDER_NAMES), FILE)
    assert_agrees(jz, sd, [FILE])


@pytest.mark.parametrize(
    "settings",
    [{"lora_alpha": None}, {"use_rslora": True, "alpha_pattern": {r"attn\d\.to_k": 6, "^encoder.layers.1.mlp.fc1": 5}}],
)
def test_peft_settings_set_the_scale(jz, sd, settings):
    write_lora(sd, FILE, "peft with alpha", **settings)
    assert_agrees(jz, sd, [FILE])


def test_the_config_that_peft_saves_beside_an_adapter(jz, sd):
    tensors = write_lora(sd, FILE, "peft with alpha", lora_alpha=3)
    save_file(renamed(tensors, {"unet.": "base_model.model.", "text_encoder.": ""}), "adapter_model.safetensors")
    LoraConfig(r=4, lora_alpha=3, lora_dropout=0.1, target_modules=["to_k"]).save_pretrained(".")
    assert (our_picture(jz, sd, "--lora", "adapter_model.safetensors") == our_picture(jz, sd, "--lora", FILE)).all()
    Path("adapter_config.json").write_text(json.dumps({"init_lora_weights": "olora"}))
    jz("gen-image", "x", "-m", sd, "--lora", "adapter_model.safetensors").refuses(3, "init_lora_weights")


@pytest.mark.parametrize(
    "settings",
    [
        {"init_lora_weights": "pissa"},
        {"use_dora": True},
        {"a_later_feature": {"on": True}},
        {"alpha_pattern": {"(.*)*x": 1}},
        {"alpha_pattern": {"(": 1}},
    ],
)
def test_settings_that_cannot_be_honoured_are_refused_by_name(jz, sd, settings):
    write_lora(sd, FILE, "peft with alpha", **settings)
    jz("gen-image", "x", "-m", sd, "--lora", FILE).refuses(3, *settings)


def test_bad_files(jz, sd):
    tensors = write_lora(sd, FILE, "kohya")
    key = "lora_unet_mid_block_resnets_0_conv1"
    up = f"{key}.lora_up.weight"
    jz("gen-image", "x", "-m", sd, "--lora", f"{FILE}:nan").refuses(2, "number")
    jz("gen-image", "x", "-m", sd, "--lora", "absent.safetensors").refuses(2, "absent")
    for changed, word in [
        (tensors | {"lora_unet_nowhere.lora_up.weight": torch.zeros(1, 1)}, "lora_unet_nowhere"),
        (tensors | {f"{key}.dora_scale": torch.zeros(1)}, "dora_scale"),
        (tensors | {up: torch.zeros(5, 4)}, "another model"),
        (tensors | {up: tensors[up].to(torch.int8)}, "int8"),
        (tensors | {"unet.mid_block.resnets.0.conv1.lora_B.weight": tensors[up] * 2}, "twice"),
        ({name: tensor for name, tensor in tensors.items() if name != up}, "incomplete"),
        ({}, "no tensors"),
    ]:
        save_file(changed, "b.safetensors")
        jz("gen-image", "x", "-m", sd, "--lora", "b.safetensors").refuses(3, word)
