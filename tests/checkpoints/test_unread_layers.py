"""A text encoder's file may store the layers that no picture needs in a format that jz lacks."""

import pytest
import torch
from safetensors.torch import save_file

from jiuzhang_cli.families.klein.text_encoder import DEPTH
from tests.helpers import comfy_files as comfy


@pytest.fixture
def draw_with_mxfp8_in(jz, klein):
    def draw(layer):
        tensors = comfy.tensors_in(klein / "text_encoder")
        if layer is not None:
            name = f"model.layers.{layer}.mlp.up_proj"
            rows, columns = tensors[f"{name}.weight"].shape
            tensors |= {
                f"{name}.weight": torch.zeros(rows, columns).to(torch.float8_e4m3fn),
                f"{name}.weight_scale": torch.ones(rows, 1, dtype=torch.uint8),
                f"{name}.comfy_quant": comfy.described(format="mxfp8"),
            }
        save_file(tensors, "fp8mixed.safetensors")
        request = ["a", "--size", "32x32", "--steps", 1, "--seed", 1, "-o", "-"]
        return jz("gen-image", *request, "-m", klein, "--text-encoder", "fp8mixed.safetensors")

    return draw


def test_a_layer_past_the_last_one_that_is_read_is_ignored(draw_with_mxfp8_in):
    outcome = draw_with_mxfp8_in(DEPTH)
    assert outcome.code == 0 and outcome.stdout == draw_with_mxfp8_in(None).stdout, outcome.stderr


def test_a_layer_that_is_read_is_refused_with_the_cause(draw_with_mxfp8_in):
    draw_with_mxfp8_in(DEPTH - 1).refuses(3, f"layers.{DEPTH - 1}.mlp.up_proj", "mxfp8", "mix such layers with fp8")
