"""Recordings of PyTorch modules, and jz trace diff with them."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from jiuzhang_cli import UsageError, record
from jiuzhang_cli.families.qwen_image.oracle import QwenImageOracle
from jiuzhang_cli.families.stable_diffusion.oracle import StableDiffusionOracle
from jiuzhang_cli.inspection.divergence.names import NameMap
from tests.helpers import checkpoints
from tests.helpers.traces import IDS, PROMPT, report


def traced(jz, *command):
    assert jz("trace", "--stats", "--log", "jz.jsonl", *command).text


@pytest.fixture
def port(jz, tmp_path):
    """Copy the reference, to plant a fault in. jz's trace of the same weights is in jz.jsonl."""
    folder = checkpoints.llama(tmp_path / "model", num_hidden_layers=4)
    traced(jz, "gen-text", "-m", folder, *PROMPT, "-n", 1)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def recorded(model, file="port.jsonl"):
    with record(model, file):
        model(torch.tensor([IDS]))
    return file


def diff(jz, code, *arguments):
    return report(jz("trace", "diff", "--json", *arguments), code)


def wrong_epsilon(model):
    model.model.layers[2].post_attention_layernorm.variance_epsilon = 1e-2


def wrong_rope_base(model):
    config = model.config.__class__(**model.config.to_dict() | checkpoints.rope("default", rope_theta=1e4))
    angles = type(model.model.rotary_emb)(config)(torch.zeros(1), torch.arange(len(IDS))[None])
    replace_argument(model.model.layers[1].self_attn, position_embeddings=angles)


def swapped_projections(model):
    attention = model.model.layers[3].self_attn
    attention.k_proj.weight, attention.v_proj.weight = attention.v_proj.weight, attention.k_proj.weight


def mask_that_sees_one_ahead(model):
    mask = torch.full((1, 1, len(IDS), len(IDS)), -torch.inf).triu(2)
    replace_argument(model.model.layers[2].self_attn, attention_mask=mask)


def replace_argument(module, **changes):
    module.register_forward_pre_hook(lambda _, given, keywords: (given, keywords | changes), with_kwargs=True)


@pytest.mark.parametrize(
    ("plant", "pond", "recorded_pond"),
    [
        (wrong_epsilon, "model.layers.2.post_attention_layernorm", "model.layers.2.post_attention_layernorm"),
        (wrong_rope_base, "model.layers.1.self_attn", "model.layers.1.self_attn.o_proj:input"),
        (swapped_projections, "model.layers.3.self_attn.k_proj", "model.layers.3.self_attn.k_proj"),
        (mask_that_sees_one_ahead, "model.layers.2.self_attn", "model.layers.2.self_attn.o_proj:input"),
    ],
)
def test_a_planted_fault_is_traced_to_its_layer(jz, port, plant, pond, recorded_pond):
    diff(jz, 0, "jz.jsonl", recorded(port, "good.jsonl"))
    plant(port)
    recorded(port)
    assert diff(jz, 1, "jz.jsonl", "port.jsonl")["first_difference"]["pond"] == pond
    assert diff(jz, 1, "port.jsonl", "jz.jsonl")["first_difference"]["pond"] == pond
    assert diff(jz, 1, "good.jsonl", "port.jsonl")["first_difference"]["pond"] == recorded_pond


def test_logits_that_are_changed_after_the_last_layer_differ(jz, port):
    port.register_forward_hook(lambda module, given, output: output.logits / 2)
    assert diff(jz, 1, "jz.jsonl", recorded(port))["first_difference"]["pond"] == "logits"
    Path("names.json").write_text('{":output": null}')
    assert diff(jz, 0, "jz.jsonl", "port.jsonl", "--map", "names.json")["layers"][-1]["layer"] == "logits"


def test_a_transposed_kernel_is_traced_from_a_recording_of_the_unet_alone(jz, sd):
    traced(jz, "gen-image", "a fox", "-m", sd, "--size", "64x64", "--steps", 1, "--seed", 1, "--sampler", "ddim")
    pipeline = StableDiffusionOracle().load(sd)

    def record_unet():
        with record(pipeline.unet, "port.jsonl"):
            pipeline("a fox", 64, 64, 1, generator=torch.manual_seed(1))

    record_unet()
    assert diff(jz, 0, "jz.jsonl", "port.jsonl")["left_out"]["part_not_recorded"] > 0
    convolution = pipeline.unet.up_blocks[1].resnets[0].conv1
    convolution.weight.data = convolution.weight.data.transpose(2, 3).contiguous()
    record_unet()
    assert diff(jz, 1, "jz.jsonl", "port.jsonl")["first_difference"]["pond"].startswith("up_blocks.1.resnets.0.conv1")


def test_a_prefix_and_a_target_that_the_reference_runs_together(jz, qwen):
    traced(jz, "gen-image", "a fox", "-m", qwen, "--size", "64x32", "--steps", 2, "--seed", 1)
    pipeline = QwenImageOracle().load(qwen)
    with record(pipeline.transformer, "port.jsonl"):
        pipeline("a fox", width=64, height=32, num_inference_steps=2, generator=torch.manual_seed(1))
    assert diff(jz, 0, "jz.jsonl", "port.jsonl")["left_out"]["no_such_call"] == 0


def test_one_pass_over_a_whole_answer_lines_up_by_like(jz, llama):
    command = ["gen-text", "-m", llama, *PROMPT, "-n", 4, "--ignore-eos"]
    traced(jz, *command)
    ids = IDS + jz(*command, "--json").json["token_ids"][:-1]
    model = transformers.AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32)
    with record(model, "port.jsonl", like="jz.jsonl"):
        model(torch.tensor([ids]))
    assert diff(jz, 0, "jz.jsonl", "port.jsonl")["layers"][-1]["compared"] == 4


def test_other_names_need_a_map(jz, port):
    class Port(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(
                nn.ModuleDict({"attn": layer.self_attn, "ffn": layer.mlp, "ln1": layer.input_layernorm})
                for layer in port.model.layers
            )

        def forward(self, ids):
            return port(ids).logits

    recorded(Port())
    assert "Too little" in diff(jz, 1, "jz.jsonl", "port.jsonl", "--partial")["first_difference"]["detail"]
    names = {"model.layers": "blocks", "self_attn": "attn", "mlp": "ffn", "input_layernorm": "ln1"}
    Path("map.json").write_text(json.dumps(names | {"post_attention_layernorm": None}))
    found = diff(jz, 0, "jz.jsonl", "port.jsonl", "--map", "map.json")
    assert found["compared"] > 25 and found["left_out"]["mapped_out"] == 8

    for text, words in [('{"mpl": "ffn"}', "mpl"), ('["mlp"]', "object"), ('{"mlp": 1}', "object"), ("{", "JSON")]:
        Path("map.json").write_text(text)
        jz("trace", "diff", "jz.jsonl", "port.jsonl", "--map", "map.json").refuses(2, words)
    Path("map.json").write_text("{}")
    jz("trace", "diff", "jz.jsonl", "jz.jsonl", "--map", "map.json").refuses(2, "--map")


@given(
    st.lists(st.sampled_from(["a", "ab", "b", "1", "11", "a+"]), min_size=1, max_size=6),
    st.sampled_from(["", ":input"]),
)
def test_a_map_replaces_only_whole_parts(parts, suffix):
    entries = {"a": "b", "b": "a", "1": "x.y", "a+": "c"}
    expected = ".".join(entries.get(part, part) for part in parts)
    assert NameMap(entries).renamed(".".join(parts) + suffix) == expected + suffix


def test_a_recording_that_is_cut_or_covers_less_work_fails(jz, port, tmp_path):
    lines = Path(recorded(port)).read_bytes().splitlines(keepends=True)
    Path("cut.jsonl").write_bytes(b"".join(lines[:-1]))
    assert "cut short" in diff(jz, 1, "jz.jsonl", "cut.jsonl")["first_difference"]["detail"]
    with record(port, "twice.jsonl"):
        port(torch.tensor([IDS]))
        port(torch.tensor([IDS[:3]]))
    diff(jz, 1, "port.jsonl", "twice.jsonl")
    diff(jz, 1, "twice.jsonl", "port.jsonl")
    traced(jz, "gen-text", "-m", tmp_path / "model", *PROMPT, "-n", 2, "--ignore-eos")
    assert diff(jz, 1, "jz.jsonl", "port.jsonl")["first_difference"]["stage"] == "decode"
    diff(jz, 0, "jz.jsonl", "port.jsonl", "--partial")


def test_recording_changes_no_result_and_leaves_no_hook(jz):
    module = nn.Sequential(nn.Linear(3, 5), nn.ReLU(inplace=True))
    x = torch.randn(2, 3)
    with record(module, "port.jsonl"):
        y = module(x)
    assert torch.equal(y, module(x)) and y.requires_grad
    assert not any(inner._forward_hooks or inner._forward_pre_hooks for inner in module.modules())
    with pytest.raises(UsageError, match="Nothing was recorded"), record(module, "port.jsonl"):
        pass
    with pytest.raises(UsageError, match="torch.nn.Module"), record(x, "port.jsonl"):
        pass
    with pytest.raises(RuntimeError), record(module, "failed.jsonl"):
        module(torch.randn(2, 4))
    diff(jz, 1, "failed.jsonl", "failed.jsonl")
