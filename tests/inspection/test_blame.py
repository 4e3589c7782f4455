"""Blaming the right layer: each token is judged against its own scale, and with --isolate each layer by itself."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from msgspec import convert
from safetensors.torch import load_file, save_file

from jiuzhang_cli import record
from jiuzhang_cli.inspection.divergence.against import Against
from jiuzhang_cli.inspection.divergence.isolation import relative_errors
from jiuzhang_cli.inspection.divergence.replays import Files
from jiuzhang_cli.inspection.tracing.log_format import Statistics
from jiuzhang_cli.inspection.tracing.log_reading import Values
from jiuzhang_cli.inspection.tracing.statistics import statistics
from tests.helpers import checkpoints, qwen_checkpoints
from tests.helpers.pictures import picture
from tests.helpers.traces import IDS, PROMPT, report

EMBEDDING = "model.embed_tokens.weight"


def changed(folder, target, factors, file="model.safetensors"):
    """Copy a checkpoint, with these weights multiplied."""
    copy = Path(shutil.copytree(folder, target)).absolute()
    weights = {name: tensor.clone() for name, tensor in load_file(copy / file).items()}
    for name, factor in factors.items():
        weights[name] = (weights[name] * factor).to(weights[name].dtype)
    save_file(weights, copy / file)
    return copy


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return checkpoints.llama(tmp_path_factory.mktemp("deep"), num_hidden_layers=4)


def logged(jz, file, model):
    assert jz("trace", "--stats", "--log", file, "gen-text", "-m", model, *PROMPT, "-n", 1).code == 0
    return file


@given(st.integers(2, 40), st.integers(16, 1500), st.sampled_from(["noise", "scale", "swap"]))
def test_the_statistics_by_token_estimate_the_tokens_relative_errors(count, width, change):
    random = np.random.default_rng(count * width)
    tokens = random.normal(size=(count, width)) * 10.0 ** random.integers(-1, 5, (count, 1))
    other = tokens.copy()
    small = np.abs(tokens).max(axis=1).argmin()
    if change == "swap":
        other[small, :2] = tokens[small, 1::-1]
    else:
        other[small] *= 1 + 0.01 * (random.normal(size=width) if change == "noise" else 1)
    ours, theirs = (Values.of(each.shape, convert(statistics(each), Statistics)) for each in (tokens, other))
    assert 0.1 < ours.token_errors(theirs).overall / np.sqrt(np.mean(relative_errors(other, tokens) ** 2)) < 4


@given(st.integers(2, 2000), st.integers(16, 100))
def test_one_bad_token_shows_at_its_own_size_and_even_noise_is_not_magnified(count, width):
    random = np.random.default_rng(count * width)
    tokens = random.normal(size=(count, width))
    noisy = tokens + 3e-6 * random.normal(size=tokens.shape)
    faulty = noisy.copy()
    faulty[random.integers(count)] += 5e-3 * random.normal(size=width)
    sound, *others = (Values.of(each.shape, convert(statistics(each), Statistics)) for each in (tokens, noisy, faulty))
    noise, fault = map(sound.token_errors, others)
    assert max(noise.overall, noise.outlier) < 2e-5 and 1e-3 < fault.outlier < 2e-2


def test_a_fault_in_one_token_of_many_is_found(jz, deep):
    run = ["gen-text", "-m", deep, "--ids", ",".join(map(str, range(5, 105))), "-n", 1]
    for factor in (1, 1.002):
        edit = f"layers.1.residual[token=50] *= {factor}"
        assert jz("trace", "--stats", "--log", f"{factor}.jsonl", *run, "--edit", edit).code == 0
    first = report(jz("trace", "diff", "--json", "1.jsonl", "1.002.jsonl"), 1)["first_difference"]
    assert "layers.1." in first["pond"] and "One of its tokens" in first["detail"] and 1e-3 < first["error"] < 4e-3


def test_a_huge_first_token_does_not_hide_a_fault(jz, deep):
    factors = torch.ones(len(load_file(deep / "model.safetensors")[EMBEDDING]), 1)
    factors[IDS[0]] = 1e5
    sound = changed(deep, "sound", {EMBEDDING: factors})
    faulty = changed(sound, "faulty", {"model.layers.1.mlp.down_proj.weight": 1.05})
    oracle = transformers.AutoModelForCausalLM.from_pretrained(sound, dtype=torch.float32)
    with record(oracle, "recording.jsonl"):
        oracle(torch.tensor([IDS]))
    logged(jz, "faulty.jsonl", faulty)
    for other in (logged(jz, "sound.jsonl", sound), "recording.jsonl"):
        assert jz("trace", "diff", "sound.jsonl", other).code == 0
        found = report(jz("trace", "diff", "--json", "faulty.jsonl", other), 1)
        assert found["first_difference"]["pond"] == "model.layers.1.mlp.down_proj.add" and not found["notes"]

    Path("older.jsonl").write_text(Path("sound.jsonl").read_text().replace('"by_token"', '"unknown"'))
    found = report(jz("trace", "diff", "--json", "faulty.jsonl", "older.jsonl"), 1)
    assert "layers.2" in found["first_difference"]["pond"] and "no statistics by token" in found["notes"][0]


def test_a_fault_that_passes_the_tolerance_only_later_is_named_where_it_sets_in(jz, deep):
    faulty = changed(deep, "faulty", {"model.layers.1.mlp.down_proj.weight": 1.02})
    logs = logged(jz, "sound.jsonl", deep), logged(jz, "faulty.jsonl", faulty)
    found = report(jz("trace", "diff", "--json", *logs), 1)
    first = found["first_difference"]
    assert found["onset"] is None
    arguments = ["trace", "diff", *logs, "--rtol", 1.01 * first["error"]]
    assert report(jz(*arguments, "--json"), 1)["onset"]["pond"] == first["pond"]
    text = jz(*arguments, "--plot", "errors.svg").stdout.decode()
    assert "sets in earlier" in text and max(map(len, text.splitlines())) <= 80
    assert all(label in Path("errors.svg").read_text() for label in ("model.layers.3", "first difference"))
    jz("trace", "diff", *logs, "--plot", "errors.gif").refuses(2, ".png")
    jz("trace", "diff", shutil.copy(logs[0], "log.svg"), logs[1], "--plot", "log.svg").refuses(2, "input")


def test_seeds_are_mentioned_only_if_the_runs_used_them(jz, deep):
    for options, is_mentioned in ((["--temperature", 0], False), (["--temperature", 1], True)):
        for seed in (1, 2):
            run = ["gen-text", "-m", deep, "--ids", f"{seed},5", "-n", 1, "--seed", seed, *options]
            assert jz("trace", "--stats", "--log", f"{seed}.jsonl", *run).code == 0
        outcome = jz("trace", "diff", "1.jsonl", "2.jsonl")
        assert outcome.code == 1 and ("seed" in outcome.stderr) == is_mentioned


def reference_reads(monkeypatch, folder):
    monkeypatch.setattr(Against, "_files", lambda self: Files(folder, None))


def at_fault(found):
    return [layer["layer"] for layer in found["isolated"] if layer["first_difference"]]


def test_two_faults_are_each_blamed_on_their_own_layer_with_its_exact_error(jz, in_process, deep, monkeypatch):
    faults = {"model.layers.0.self_attn.v_proj.weight": 1.02, "model.layers.3.mlp.down_proj.weight": 1.5}
    faulty = changed(deep, "faulty", faults)
    reference_reads(monkeypatch, deep)
    command = ["trace", "--against", "transformers", "--isolate", "gen-text", "-m", faulty, *PROMPT]
    found = report(jz("trace", "--json", *command[1:], "-n", 1), 1)
    assert at_fault(found) == ["model.layers.3", "model.layers.0"]
    assert found["isolated"][1]["first_difference"] == "model.layers.0.self_attn.v_proj"
    assert all(layer["own_error"] < 1e-5 for layer in found["isolated"][2:])

    oracle = transformers.AutoModelForCausalLM.from_pretrained(deep, dtype=torch.float32)
    outputs = []
    oracle.model.layers[3].register_forward_hook(lambda module, given, output: outputs.append(output))
    with torch.no_grad():
        oracle(torch.tensor([IDS]))
        weight = "model.layers.3.mlp.down_proj.weight"
        oracle.get_parameter(weight).copy_(load_file(faulty / "model.safetensors")[weight])
        oracle(torch.tensor([IDS]))
    errors = (outputs[1] - outputs[0]).norm(dim=-1) / outputs[0].norm(dim=-1)
    assert found["isolated"][0]["own_error"] == pytest.approx(errors.square().mean().sqrt().item(), rel=1e-3)

    monkeypatch.setattr("jiuzhang_cli.text.sizing.CHUNK_TOKENS", 5)
    outcome = jz("trace", "--plot", "own.svg", *command[1:], "-n", 20, "--ignore-eos", "--temperature", 2)
    lines = outcome.stdout.decode().splitlines()
    assert [line.split()[0] for line in lines[1:3]] == at_fault(found) and "2 of 8 layers differ" in " ".join(lines)
    assert outcome.code == 1 and max(map(len, lines)) <= 80 and "own error" in Path("own.svg").read_text()


@pytest.mark.parametrize(
    ("family", "file", "weight", "layer"),
    [
        ("qwen", "transformer", "transformer_blocks.0.attn.to_v.weight", "transformer_blocks.0"),
        ("qwen", "text_encoder", "model.language_model.layers.2.mlp.down_proj.weight", "features"),
        ("sd", "unet", "down_blocks.0.resnets.0.conv1.weight", "down_blocks.0"),
    ],
)
def test_a_fault_in_a_picture_model_is_blamed_on_no_later_layer_or_step(
    jz, in_process, request, monkeypatch, family, file, weight, layer
):
    sound = request.getfixturevalue(family)
    (shard,) = [path for path in (sound / file).glob("*.safetensors") if weight in load_file(path)]
    faulty = changed(sound, "faulty", {weight: 1.2}, shard.relative_to(sound))
    reference_reads(monkeypatch, sound)
    run = ["gen-image", "a", "-m", faulty, "--size", "64x64", "--steps", 2, "--seed", 1, "--guidance", 2]
    outcome = jz("trace", "--against", "diffusers", "--isolate", "--json", *run, "--negative", "fog")
    assert at_fault(report(outcome, 1)) == [layer]


def test_a_sound_model_that_reads_a_picture_has_no_layer_at_fault(jz, in_process, tmp_path):
    model = qwen_checkpoints.qwen(tmp_path / "model", "qwen3_5")
    picture(70, 70, "RGB").save("a.png")
    run = ["gen-text", "What?", "-m", model, "--image", "a.png", "-n", 2, "--ignore-eos"]
    found = report(jz("trace", "--against", "transformers", "--isolate", "--json", *run), 0)
    assert 0 < found["isolated"][0]["own_error"] < 1e-4
    assert "model.visual.blocks.1" in [layer["layer"] for layer in found["isolated"]]
