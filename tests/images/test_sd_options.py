"""Stable Diffusion's options, each against diffusers in float32 from the same seed."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import jiuzhang_cli
from tests.helpers.sd_checkpoints import (
    PROMPT,
    assert_close,
    assert_draws,
    drawn,
    folder_pipeline,
    original_vae,
    our_picture,
    reference,
    weight_file,
)
from tests.helpers.traces import assert_agrees


@pytest.fixture
def other_vae(sd, tmp_path):
    """Copy the model, with another VAE."""
    folder = shutil.copytree(sd, tmp_path / "other")
    weights = {name: tensor.flip(0) for name, tensor in load_file(weight_file(sd, "vae")).items()}
    save_file(weights, weight_file(folder, "vae"), {"format": "pt"})
    return folder


def test_a_vae_in_each_layout_replaces_the_models_own(jz, sd, other_vae):
    original = original_vae(load_file(weight_file(other_vae, "vae")))
    save_file(original | {"model_ema.decay": torch.tensor(1.0)}, "alone.safetensors")
    torch.save({"state_dict": {f"first_stage_model.{name}": tensor for name, tensor in original.items()}}, "in.ckpt")
    files = (weight_file(other_vae, "vae"), "alone.safetensors", "in.ckpt")
    assert_draws(folder_pipeline(other_vae), *(our_picture(jz, sd, "--vae", file) for file in files))


def test_a_vae_serves_only_the_request_that_names_it(sd, other_vae):
    model = jiuzhang_cli.load(sd, backend="reference")
    files = (None, weight_file(other_vae, "vae"), None)
    own, other, again = (np.array(model.draw("a", steps=1, seed=1, vae=file).images[0]) for file in files)
    assert (own == again).all() and (own != other).any()


def test_a_wrong_vae_is_refused(jz, sd):
    jz("gen-image", "x", "-m", sd, "--vae", "gone.safetensors").refuses(2, "--vae", "gone.safetensors")
    jz("gen-image", "x", "-m", sd, "--vae", weight_file(sd, "unet")).refuses(3, "unet/diffusion", "missing")


def test_clip_skip_2_reads_the_last_layer_but_one(jz, sd):
    pipeline = folder_pipeline(sd)
    encoder = pipeline.text_encoder
    ids = pipeline.tokenizer([PROMPT, ""], padding="max_length", return_tensors="pt").input_ids
    prompt, negative = encoder.final_layer_norm(encoder(ids, output_hidden_states=True).hidden_states[-2]).split(1)
    expected = reference(pipeline, prompt=None, prompt_embeds=prompt, negative_prompt_embeds=negative)
    assert_close(drawn(jz, sd, "--clip-skip", 2), expected)


def test_against_repeats_these_options_or_names_them(jz, in_process, sd, other_vae):
    options = ["-m", sd, "--steps", 1, "--seed", 1, "--guidance", 1]
    assert_agrees(jz, "diffusers", "gen-image", "a", *options, "--clip-skip", 2, "--vae", weight_file(other_vae, "vae"))
    jz("trace", "--against", "diffusers", "gen-image", "(a:1.2)", *options).refuses(2, "weights", "--prompt-syntax")
