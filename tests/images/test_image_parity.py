"""gen-image against diffusers in float32, from the same seed."""

import diffusers
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from jiuzhang_cli.checkpoints.sources.source import ALIASES
from jiuzhang_cli.families.qwen_image.oracle import QwenImageOracle
from jiuzhang_cli.images.schedules.flow import flow_sigmas
from jiuzhang_cli.models.config import Config
from tests.helpers.checkpoints import edit_json


def assert_same_picture(jz, folder, prompt, options, **settings):
    expected = np.array(
        QwenImageOracle().load(folder)(prompt, generator=torch.Generator().manual_seed(11), **settings).images[0]
    )
    assert expected.std() > 10
    for backend in ("tuned", "reference"):
        assert jz("gen-image", prompt, "-m", folder, "--seed", 11, "-o", "out.png", "--backend", backend, *options).text
        assert np.abs(np.array(Image.open("out.png")).astype(int) - expected).max() <= 2


@pytest.mark.parametrize(
    ("width", "height", "guidance", "negative"),
    [(96, 64, 1, None), (32, 160, 1, None), (64, 96, 4, "a much longer negative prompt, 模糊"), (96, 32, 2.5, None)],
)
def test_the_published_layout(jz, qwen, width, height, guidance, negative):
    options = [
        "--size",
        f"{width}x{height}",
        "--steps",
        4,
        "--guidance",
        guidance,
        *(["--negative", negative] if negative else []),
    ]
    guided = {"true_cfg_scale": guidance, "negative_prompt": negative or ""} if guidance > 1 else {}
    assert_same_picture(
        jz, qwen, "a {red} apple 苹果", options, width=width, height=height, num_inference_steps=4, **guided
    )


def test_a_stored_schedule_is_used_until_steps_replaces_it(jz, own_qwen):
    edit_json(own_qwen / "model_index.json", sample_sigmas=[1.0, 0.9, 0.3])
    assert_same_picture(jz, own_qwen, "a pond", ["--size", "64x32"], width=64, height=32)
    assert_same_picture(jz, own_qwen, "a pond", ["--size", "64x32", "--steps", 2], width=64, height=32, sigmas=[1, 0.5])


@pytest.mark.parametrize("prompt", ["a red apple", "Please draw me a cute Cat!", "请画一只可爱的小猫！", "xyzzy"])
def test_the_bundled_model(jz, prompt):
    assert_same_picture(jz, ALIASES["sticker"], prompt, [], width=128, height=128)


def test_the_bundled_model_with_guidance(jz):
    guided = {"true_cfg_scale": 2.0, "negative_prompt": ""}
    assert_same_picture(jz, ALIASES["sticker"], "a fox", ["--guidance", 2], width=128, height=128, **guided)


@given(
    st.integers(1, 60),
    st.integers(4, 20000),
    st.booleans(),
    st.sampled_from([None, 0.02]),
    st.sampled_from(["exponential", "linear"]),
)
def test_schedules(steps, tokens, dynamic, terminal, shift_type):
    reference = diffusers.FlowMatchEulerDiscreteScheduler(
        shift=3.0, use_dynamic_shifting=dynamic, shift_terminal=terminal, time_shift_type=shift_type
    )
    base = np.linspace(1, 1 / steps, steps).tolist()
    sigmas = flow_sigmas(Config(dict(reference.config), "test"), base, tokens)
    if steps == 1:  # the reference divides 0 by 0
        assert sigmas == pytest.approx([1, 0])
    else:
        reference.set_timesteps(sigmas=base, mu=0.5 + 0.65 * (tokens - 256) / 3840)
        np.testing.assert_allclose(sigmas, reference.sigmas, atol=2e-5)
