"""Stable Diffusion against diffusers in float32, from the same seed."""

import shutil
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file, save_file

from jiuzhang_cli.backends.cpu import backend as tuned
from jiuzhang_cli.backends.cpu.kernels import products
from jiuzhang_cli.checkpoints.sources.source import Source
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.families.stable_diffusion.clip_tokenizer import ClipTokenizer
from jiuzhang_cli.families.stable_diffusion.oracle import StableDiffusionOracle
from jiuzhang_cli.images.schedules.diffusion import Schedule
from jiuzhang_cli.images.schedules.diffusion_samplers import METHODS, SAMPLERS, updates_of
from jiuzhang_cli.machines.norms import group_norm
from jiuzhang_cli.model import Model
from jiuzhang_cli.models.config import Config
from jiuzhang_cli.runtime.options import Options
from tests.helpers.checkpoints import edit_json
from tests.helpers.sd_checkpoints import (
    PROMPT,
    SCHEDULER,
    assert_close,
    drawn,
    reference,
    stable_diffusion,
    weight_file,
)

# Karras sigmas are tried on the others in test_scheduler_configs.py.
TRIED_SAMPLERS = [*METHODS, "dpmpp-2m-karras", "euler-karras"]


@pytest.fixture(autouse=True)
def compiled_kernels(monkeypatch):
    """Force the kernels that full-size models run on, which these are too light to choose."""
    monkeypatch.setattr(tuned, "HEAVY_FLOPS", 0)


@pytest.fixture(scope="session")
def sd2(tmp_path_factory):
    return stable_diffusion(tmp_path_factory.mktemp("sd2"), version=2)


@pytest.fixture
def own_sd(sd, tmp_path):
    return shutil.copytree(sd, tmp_path / "my sd")


def photograph(width, height):
    blots = np.random.default_rng(0).integers(0, 256, (5, 5, 3), dtype=np.uint8)
    Image.fromarray(blots).resize((width, height)).save("init.png")
    return Image.open("init.png")


@pytest.mark.parametrize(
    ("model", "sampler"),
    [*(("sd", name) for name in TRIED_SAMPLERS), *(("sd2", name) for name in ("ddim", "euler-a", "unipc", "lcm"))],
)
def test_each_sampler_from_noise_and_from_a_picture(jz, request, model, sampler):
    folder = request.getfixturevalue(model)
    pipeline = StableDiffusionOracle().load(folder)
    assert_close(drawn(jz, folder, "--sampler", sampler, "--steps", 6), reference(pipeline, sampler, steps=6))
    editor = diffusers.StableDiffusionImg2ImgPipeline(**pipeline.components, requires_safety_checker=False)
    expected = reference(editor, sampler, steps=7, image=photograph(45, 70), strength=0.6)
    assert_close(
        drawn(jz, folder, "--sampler", sampler, "--steps", 7, "--init", "init.png", "--strength", 0.6), expected
    )


@pytest.mark.parametrize("backend", ["tuned", "reference"])
@pytest.mark.parametrize(
    ("options", "settings"),
    [
        (["--size", "72x56", "--negative", "fog"], {"width": 72, "height": 56, "negative_prompt": "fog"}),
        (["--size", "8x104", "--guidance", 1], {"width": 8, "height": 104, "guidance_scale": 1}),
    ],
)
def test_odd_sizes_negatives_and_no_guidance(jz, sd, backend, options, settings):
    assert_close(drawn(jz, sd, "--backend", backend, *options), reference(StableDiffusionOracle().load(sd), **settings))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("sampler", "changes"),
    [
        ("ddim", {"beta_schedule": "linear", "set_alpha_to_one": True, "steps_offset": 0, "clip_sample": True}),
        *(
            (sampler, {"timestep_spacing": spacing})
            for sampler in ("ddim", "euler", "dpmpp-2m")
            for spacing in ("leading", "trailing")
        ),
        ("ddim", {"timestep_spacing": "linspace"}),
    ],
)
def test_the_schedulers_config_is_followed(jz, own_sd, sampler, changes):
    edit_json(own_sd / "scheduler/scheduler_config.json", **changes)
    assert_close(drawn(jz, own_sd, "--sampler", sampler), reference(StableDiffusionOracle().load(own_sd), sampler))


@pytest.mark.parametrize("spacing", [None, "leading", "trailing"])
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_every_step_count_runs_or_is_refused(sampler, spacing):
    base = Schedule.read(Config(SCHEDULER | {"timestep_spacing": spacing}, "test"), 1, 0)
    for steps in (*range(1, 52), *range(52, 1001, 97), 998, 999, 1000):
        try:
            updates = updates_of(sampler, Schedule(base.config, base.sigmas, steps, 0))
        except UsageError:
            assert steps > (50 if sampler.startswith("lcm") else 998)
            continue
        table = np.array([[*level, *mix, *(carry or mix)] for level, mix, carry in updates])
        assert len(updates) == steps and np.isfinite(table).all() and 0 <= table[:, 0].min() <= table[:, 0].max() <= 999


@pytest.mark.parametrize("kind", ["linear", "scaled_linear"])
def test_the_noise_levels_are_diffusers_to_the_last_bit(kind):
    alpha_bars = diffusers.DDIMScheduler(1000, 0.00085, 0.012, kind).alphas_cumprod.double()
    sigmas = Schedule.read(Config(SCHEDULER | {"beta_schedule": kind}, "test"), 1, 0).sigmas
    np.testing.assert_allclose(sigmas, ((1 - alpha_bars) / alpha_bars).sqrt(), rtol=1e-12)


def test_a_distilled_unet_with_no_mid_block(jz, tmp_path):
    blocks = {"down_block_types": ("CrossAttnDownBlock2D",) * 3, "up_block_types": ("CrossAttnUpBlock2D",) * 3}
    folder = stable_diffusion(tmp_path / "tiny", mid_block_type=None, layers_per_block=1, **blocks)
    assert_close(drawn(jz, folder), reference(StableDiffusionOracle().load(folder)))


def test_a_long_prompt_is_encoded_in_chunks(jz, sd):
    pipeline, prompt = StableDiffusionOracle().load(sd), "x y " * 50

    @torch.no_grad()
    def embedded(*texts):
        return pipeline.text_encoder(pipeline.tokenizer(texts, padding="max_length", return_tensors="pt").input_ids)[
            0
        ].flatten(0, 1)[None]

    chunks = {"prompt_embeds": embedded(prompt[:150], prompt[150:]), "negative_prompt_embeds": embedded("fog", "")}
    assert_close(drawn(jz, sd, "--negative", "fog", prompt=prompt), reference(pipeline, prompt=None, **chunks))
    jz("gen-image", "x " * 1300, "-m", sd).refuses(2, "1300 tokens", "1200")


@pytest.fixture(scope="module")
def tokenizers(sd, sd2):
    return [
        (ClipTokenizer(Source("sd", f), 999), transformers.CLIPTokenizer.from_pretrained(f / "tokenizer"))
        for f in (sd, sd2)
    ]


@given(
    st.lists(
        st.sampled_from([*"aZ9 \t\n!.éİß池🐸\u0301\u3000\u200d", "light", "'S", "'re", "<|endoftext|>"]), max_size=12
    ).map("".join)
)
def test_token_ids_equal_transformers(tokenizers, text):
    for ours, theirs in tokenizers:
        assert ours.padded(ours.encode(text, 75)) == theirs(text, padding="max_length").input_ids


@pytest.mark.parametrize("is_torch_narrow", [False, True])
def test_products_on_either_kind_of_processor(jz, sd, monkeypatch, is_torch_narrow):
    monkeypatch.setattr(products, "is_torch_narrow", lambda: is_torch_narrow)
    monkeypatch.setattr(products, "MOST_ROWS", 100)
    assert_close(drawn(jz, sd), reference(StableDiffusionOracle().load(sd)))


@pytest.mark.parametrize(
    ("options", "word"),
    [
        (["--size", "500x516"], "504x520"),
        (["--sampler", "heun"], "euler-a"),
        (["--steps", 1000], "fewer"),
        (["--sampler", "lcm", "--steps", 51], "50"),
        (["--sampler", "unipc-karras", "--spacing", "trailing"], "--spacing"),
        (["--clip-skip", 3], "at most 2"),
        (["--strength", 0.5], "--init"),
        (["--init", "init.png", "--strength", 0.01], "none of"),
        (["--guidance", 1, "--negative", "fog"], "--guidance"),
        (["--image", "init.png"], "qwen-image"),
        (["--no-prefix-cache"], "qwen-image"),
        (["--config", "sd15"], "single-file"),
    ],
)
def test_bad_options(jz, sd, options, word):
    photograph(64, 64)
    jz("gen-image", "x", "-m", sd, *options).refuses(2, word)


def test_other_models_refuse_these_options(jz, qwen, sd):
    jz("gen-image", "x", "-m", qwen, "--prediction-type", "epsilon").refuses(2, "--prediction-type", "sd15")
    jz("mask", "-m", sd, "--prompt", "x").refuses(3, "UNet")


@pytest.mark.parametrize(
    ("file", "changes", "word"),
    [
        ("model_index.json", {"_class_name": "StableDiffusion3Pipeline"}, "StableDiffusion3"),
        ("unet/config.json", {"in_channels": 5}, "in_channels"),
        ("unet/config.json", {"addition_embed_type": "text_time"}, "addition_embed_type"),
        ("unet/config.json", {"mid_block_type": None}, "unknown"),
        ("unet/config.json", {"attention_head_dim": 5}, "heads"),
        ("vae/config.json", {"layers_per_block": 2}, "missing"),
        ("text_encoder/config.json", {"intermediate_size": 50}, "misshapen"),
        ("scheduler/scheduler_config.json", {"rescale_betas_zero_snr": True}, "zero_snr"),
        ("scheduler/scheduler_config.json", {"prediction_type": "sample"}, "sample"),
    ],
)
def test_unsupported_or_damaged_models(jz, own_sd, file, changes, word):
    edit_json(own_sd / file, **changes)
    jz("gen-image", "x", "-m", own_sd).refuses(3, word)


@pytest.mark.parametrize(
    ("part", "name", "stage"),
    [
        ("text_encoder", "text_model.encoder.layers.0.self_attn.k_proj.weight", "text encoder"),
        ("unet", "mid_block.attentions.0.transformer_blocks.0.attn2.to_k.weight", "denoise"),
        ("unet", "up_blocks.1.upsamplers.0.conv.weight", "denoise"),
        ("vae", "decoder.up_blocks.3.resnets.0.conv1.weight", "VAE"),
    ],
)
def test_nan_names_its_stage_and_writes_nothing(jz, own_sd, part, name, stage):
    weights = {key: tensor.clone() for key, tensor in load_file(weight_file(own_sd, part)).items()}
    weights[name].view(-1)[0] = torch.nan
    save_file(weights, weight_file(own_sd, part))
    jz("gen-image", "x", "-m", own_sd, "--steps", 1, "-o", "out.png").refuses(4, stage)
    assert not list(Path().iterdir())


def test_cross_attention_keys_are_hoisted_and_the_first_layers_shared(sd):
    events = []

    def observe(event):
        events.append((event.step.write, event.buffers[event.step.write].shape))

    Model(str(sd), Options(), observer=observe).draw(PROMPT, steps=3)
    block = "down_blocks.0.attentions.0.transformer_blocks.0"
    assert [shape[0] for name, shape in events if name == f"{block}.attn2.to_k"] == [2]
    assert [shape[0] for name, shape in events if name.removesuffix(".shared") == f"{block}.attn1"] == [1, 1, 1]


@pytest.mark.parametrize("side", [1, 2])
def test_a_group_norm_keeps_a_small_variance_beside_a_large_mean(side):
    """A UNet's lowest level is one pixel in a 64x64 picture."""
    x = 3 + 0.01 * torch.randn(2, side, side, 64, generator=torch.Generator().manual_seed(0))
    exact = torch.nn.functional.group_norm(x.double().permute(0, 3, 1, 2), 32).permute(0, 2, 3, 1)
    found = group_norm(x, torch.ones(64), torch.zeros(64), groups=32, eps=1e-5)
    torch.testing.assert_close(found, exact.float(), rtol=0, atol=2e-4)
