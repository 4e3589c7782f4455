"""Stable Diffusion in one file of the original layout, against diffusers' `from_single_file`."""

from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from jiuzhang_cli.checkpoints.sources.source import ALIASES
from tests.helpers.sd_checkpoints import assert_draws, our_picture, renamed, single_file, stable_diffusion

FILE = "whole model.safetensors"
V_PREDICTION = ("--prediction-type", "v_prediction")


@pytest.fixture(scope="module")
def sd2(tmp_path_factory):
    return stable_diffusion(tmp_path_factory.mktemp("sd2"), version=2)


@pytest.fixture(autouse=True)
def local_vocabulary(monkeypatch, sd):
    monkeypatch.setitem(ALIASES, "sd15", sd)


def file_pipeline(configs):
    unchecked = {"safety_checker": None, "feature_extractor": None}
    return diffusers.StableDiffusionPipeline.from_single_file(
        FILE, config=str(configs), local_files_only=True, dtype=torch.float32, **unchecked
    )


@pytest.mark.parametrize("version", [1, 2])
def test_with_borrowed_and_with_inferred_configs(jz, sd, sd2, version):
    folder = sd if version == 1 else sd2
    tensors = single_file(folder, version)
    save_file(tensors, FILE)
    pictures = [our_picture(jz, FILE, "--config", folder)]
    if version == 2:
        jz("gen-image", "x", "-m", FILE).refuses(2, "--prediction-type")
        save_file(tensors | {"v_pred": torch.zeros(0)}, FILE)
    assert_draws(file_pipeline(folder), *pictures, our_picture(jz, FILE))


def test_sd2_with_its_unused_text_layer_already_dropped(jz, sd2):
    save_file({name: tensor for name, tensor in single_file(sd2, 2).items() if "resblocks.23." not in name}, FILE)
    assert_draws(file_pipeline(sd2), our_picture(jz, FILE, *V_PREDICTION))


def test_sd_turbos_prefix(jz, sd2):
    tensors = renamed(single_file(sd2, 2), {"cond_stage_model.": "conditioner.embedders.0."})
    save_file(tensors | {"denoiser.sigmas": torch.rand(1000)}, FILE)
    assert_draws(file_pipeline(sd2), our_picture(jz, FILE, *V_PREDICTION))


def test_the_vaes_other_prefix_and_one_dimensional_attention(jz, sd):
    tensors = renamed(single_file(sd, 1), {"first_stage_model.": "vae."})
    tensors |= {name: tensor[..., 0] for name, tensor in tensors.items() if "attn_1" in name and tensor.ndim == 4}
    save_file(tensors, FILE)
    assert_draws(file_pipeline(sd), our_picture(jz, FILE))


def test_sd2_whose_text_encoder_has_transformers_names_is_known_by_its_width(jz, sd):
    embedding = "cond_stage_model.transformer.text_model.embeddings.token_embedding.weight"
    tensors = single_file(sd, 1)
    tensors[embedding] = torch.zeros(len(tensors[embedding]), 1024)
    tensors |= {name: torch.zeros(len(tensor), 1024) for name, tensor in tensors.items() if "attn2.to_k" in name}
    # SD 2's heads are 64 wide, so the first block must be too.
    tensors["model.diffusion_model.input_blocks.1.0.in_layers.2.weight"] = torch.zeros(64, 32, 3, 3)
    save_file(tensors, FILE)
    jz("gen-image", "x", "-m", FILE).refuses(2, "SD 2", "--prediction-type")


def test_unusual_types_and_what_training_leaves_in_the_vae(jz, sd):
    types = [torch.float64, torch.float8_e4m3fn, torch.float8_e5m2]
    tensors = single_file(sd, 1)
    for index, (name, tensor) in enumerate(tensors.items()):
        if tensor.is_floating_point():
            tensors[name] = tensor.to(types[index % 3])
    tensors["first_stage_model.model_ema.decay"] = torch.tensor(0.9)
    tensors["first_stage_model.loss.discriminator.main.0.weight"] = torch.zeros(4, 3, 4, 4)
    save_file(tensors, FILE)
    assert_draws(file_pipeline(sd), our_picture(jz, FILE))


def test_a_ckpt_with_numpy_values_beside_its_weights(jz, sd):
    tensors = single_file(sd, 1)
    save_file(tensors, FILE)
    training = {"global_step": np.int64(1), "best": np.float64(0.25), "losses": np.ones(3, np.float32)}
    torch.save({"state_dict": {"state_dict": tensors}, **training}, "model.ckpt")
    assert_draws(file_pipeline(sd), our_picture(jz, "model.ckpt"))


def test_offline_with_no_vocabulary_the_mend_is_named(jz, sd, monkeypatch, tmp_path):
    monkeypatch.setitem(ALIASES, "sd15", "some/model")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    save_file(single_file(sd, 1), FILE)
    jz("gen-image", "x", "-m", FILE).refuses(3, "vocabulary", "jz pull", "--config")


def test_files_that_cannot_run(jz, sd):
    tensors = single_file(sd, 1)
    first = "model.diffusion_model.input_blocks.0.0.weight"
    refiner = ("conditioner.embedders.0.model.ln_final.bias", "model.diffusion_model.label_emb.0.0.weight")
    for changed, word in [
        (tensors | {"conditioner.embedders.1.model.ln_final.bias": torch.zeros(1)}, "not a whole"),
        (tensors | {name: torch.zeros(1) for name in refiner}, "SDXL refiner"),
        (tensors | {first: torch.zeros(32, 5, 3, 3)}, "in_channels"),
        (tensors | {first: torch.zeros(32)}, "misshapen"),
        (tensors | {"model.diffusion_model.extra": torch.zeros(1)}, "extra"),
        (tensors | {"ztsnr": torch.zeros(0)}, "zero terminal SNR"),
        ({name: tensor for name, tensor in tensors.items() if "cond_stage" not in name}, "not a whole"),
        ({"x": torch.zeros(1)}, "not a whole"),
        ({"x": torch.zeros(1)}, "Stable Diffusion, Qwen-Image"),
    ]:
        save_file(changed, FILE)
        jz("gen-image", "x", "-m", FILE, "--size", "64x64").refuses(3, word)


def test_another_programs_config_beside_the_file_changes_nothing(jz, sd):
    save_file(single_file(sd, 1), FILE)
    alone = our_picture(jz, FILE)
    Path("config.json").write_text('{"samples_format": "png"}')
    assert np.array_equal(our_picture(jz, FILE), alone)
