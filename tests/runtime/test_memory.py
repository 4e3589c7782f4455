"""Fitting a run into a budget: the same results, within the memory that was allowed."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import save_file

from jiuzhang_cli import system
from jiuzhang_cli.backends.passes.bands import in_bands
from jiuzhang_cli.backends.reference.backend import ReferenceBackend
from jiuzhang_cli.checkpoints.formats.tensor_files import open_tensors
from jiuzhang_cli.checkpoints.sources.source import Source
from jiuzhang_cli.checkpoints.weights import RandomWeights, manifest
from jiuzhang_cli.engine.device import Device
from jiuzhang_cli.engine.machine import MACHINES
from jiuzhang_cli.engine.memory import lay_out
from jiuzhang_cli.engine.scheduler import Scheduler
from jiuzhang_cli.families.qwen_image.vae import Vae
from jiuzhang_cli.machines import attention, convolutions, products
from jiuzhang_cli.models.config import Config
from jiuzhang_cli.models.text import Sizes
from jiuzhang_cli.runtime.options import Options
from jiuzhang_cli.runtime.session import Session
from jiuzhang_cli.text.decoding import Decoding
from jiuzhang_cli.text.model import TextModel
from jiuzhang_cli.units import parse_bytes
from tests.helpers import checkpoints
from tests.helpers.budgets import least, tightest
from tests.helpers.cases import cases
from tests.helpers.processes import SAMPLES, measured, pixels


def pickle_weights(model):
    stored = open_tensors(model / "model.safetensors").tensors
    torch.save({name: tensor.buffer().torch().clone() for name, tensor in stored.items()}, model / "pytorch_model.bin")
    (model / "model.safetensors").unlink()


@pytest.mark.parametrize("options", [[], ["--backend", "reference"], ["--quant", "q8"], ["--random-weights"]])
def test_streamed_text_is_identical(jz, small_scale, tmp_path, options):
    model = checkpoints.llama(tmp_path / "model", hidden_size=128, num_attention_heads=4, num_hidden_layers=12)
    command = ["gen-text", "hi", "-m", model, "-n", 6, "--json", "--logprobs", 3, *options]
    capped = jz(*command, *tightest(jz, *command))
    assert "streamed" in capped.stderr and capped.json["logprobs"] == jz(*command).json["logprobs"]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("sd", []),
        ("sd", ["--init", "in.png", "--quant", "q8"]),
        ("sd", ["--lora", "lora.safetensors"]),
        ("qwen", ["--image", "in.png", "--image-size", 96, "--guidance", 2]),
        ("qwen", ["--no-prefix-cache", "--backend", "reference"]),
    ],
)
def test_the_tightest_budget_draws_the_same_pictures(jz, small_scale, request, kind, options):
    Image.linear_gradient("L").save("in.png")
    factors = {"lora_A": torch.ones(1, 32) / 8, "lora_B": torch.ones(32, 1) / 8}
    layer = "unet.down_blocks.0.attentions.0.transformer_blocks.0.attn1.to_q"
    save_file({f"{layer}.{name}.weight": factor for name, factor in factors.items()}, "lora.safetensors")
    command = ["gen-image", "a pond", "-m", request.getfixturevalue(kind), "--steps", 2, "--seed", 1, "--count", 2]
    command += ["--size", "64x64" if kind == "sd" else "96x256", *options]
    capped = jz(*command, "-o", "capped.png", *tightest(jz, *command))
    assert capped.code == jz(*command, "-o", "free.png").code == 0 and "To stay within" in capped.stderr
    assert max(np.abs(pixels(f"capped-{i}.png") - pixels(f"free-{i}.png")).max() for i in range(2)) <= 1


def test_a_streamed_run_can_be_traced_and_its_bad_weight_named(jz, small_scale, own_llama):
    command = ["gen-text", "hi", "-m", own_llama, "-n", 2]
    cap = tightest(jz, *command)
    free, capped = (jz("trace", "--json", "--stats", "--log", f"{len(m)}.jsonl", *command, *m).json for m in ([], cap))
    assert (free["residency"], capped["residency"]) == ("resident", "streamed")
    assert (
        capped["peak_bytes"] < free["peak_bytes"] and jz("trace", "diff", "0.jsonl", "2.jsonl", "--rtol", 0).code == 0
    )
    name = "model.layers.1.mlp.down_proj.weight"
    checkpoints.edit_weights(own_llama / "model.safetensors", lambda w: w[name].fill_(torch.nan))
    jz("trace", "--stats", *command, *cap).refuses(4, name)


def test_the_fastest_way_that_fits_is_chosen(jz, monkeypatch):
    monkeypatch.setattr(Device, "used_bytes", lambda _: 300_000_000)
    command = ["trace", "--dry-run", "--json", "gen-image", "x", "-m", SAMPLES / "jiuzhang-image", "--steps", 1]
    for allowed, way in [("6GiB", "resident"), ("4.5GiB", "staged"), ("2GiB", "streamed")]:
        summary = jz(*command, "--max-memory", allowed).json
        assert summary["residency"] == way and summary["peak_bytes"] < parse_bytes(allowed) - 300_000_000


def test_what_is_free_is_the_budget_and_bounds_max_memory(jz, llama, monkeypatch):
    monkeypatch.setattr(Device, "free_bytes", lambda _: 1000)
    for options in ([], ["--max-memory", "1TB"]):
        jz("gen-text", "hi", "-m", llama, *options).refuses(4, "needs", "there is only", "Lower -n")


def test_pickled_weights_are_not_counted_on_to_stream(jz, small_scale, own_llama):
    command = ["gen-text", "hi", "-m", own_llama, "-n", 2]
    cap = tightest(jz, *command)
    pickle_weights(own_llama)
    jz(*command, *cap).refuses(4, "pickled")


def test_a_pickle_counts_beside_what_is_made_from_it(jz, small_scale, tmp_path):
    model = checkpoints.llama(
        tmp_path / "model", hidden_size=256, intermediate_size=1024, num_attention_heads=4, num_hidden_layers=30
    )
    pickle_weights(model)
    refusal = jz("gen-text", "hi", "-m", model, "-n", 1, "--quant", "q8", "--max-memory", "1kB")
    assert least(refusal.stderr) > 1.4 * (model / "pytorch_model.bin").stat().st_size


@pytest.mark.parametrize("kind", ["text", "quantised", "image"])
def test_measured_memory_stays_within_the_least_budget_accepted(tmp_path, kind):
    if kind == "image":
        model = checkpoints.qwen_image(tmp_path, num_layers=10, num_attention_heads=32)
        command = ["gen-image", "x", "--size", "512x768", "--steps", 1, "-o", tmp_path / "out.png"]
    else:
        model = checkpoints.llama(tmp_path, hidden_size=768, intermediate_size=4096, num_hidden_layers=14)
        command = ["gen-text", "a pond " * 40, "-n", 3, *(["--quant", "q8"] if kind == "quantised" else [])]
    with pytest.raises(AssertionError, match="at least") as refusal:
        measured(*command, "-m", model, "--max-memory", "1MB")
    allowed = least(str(refusal.value)) + 3_000_000  # the interpreter's own size varies
    run = measured(*command, "-m", model, "--max-memory", f"{allowed}B")
    assert "streamed" in run.stderr and run.peak_bytes <= allowed


@pytest.mark.parametrize(
    ("line", "folder", "files", "statistic"),
    [
        ("0::/a/b", "a", ("memory.max", "memory.current"), "inactive_file"),
        ("0::/hidden/by/the/container", "", ("memory.max", "memory.current"), "active_file"),
        ("4:memory:/a", "memory/a", ("memory.limit_in_bytes", "memory.usage_in_bytes"), "total_inactive_file"),
    ],
)
def test_a_container_limit_counts(tmp_path, monkeypatch, line, folder, files, statistic):
    def write(folder, limit):
        folder.mkdir(parents=True, exist_ok=True)
        for file, text in zip((*files, "memory.stat"), (limit, "700", f"anon 500\n{statistic} 200"), strict=True):
            (folder / file).write_text(text + "\n")

    write(tmp_path / folder, "1000"), write(tmp_path / folder / "b", "max")
    (tmp_path / "own").write_text(f"3:cpu,cpuacct:/\n{line}\n")
    (tmp_path / "cpu.max").write_text("150000 100000\n")
    monkeypatch.setattr(system, "CGROUPS", tmp_path)
    monkeypatch.setattr(system, "OWN_CGROUPS", tmp_path / "own")
    assert system.available_bytes() == 500
    assert list(system.core_quotas()) == ([2] if line.startswith("0") else [])


@settings(max_examples=12)
@given(st.booleans(), st.integers(1, 9), st.integers(1, 2), st.integers(1, 5))
def test_slabs_leave_no_seam(qwen, decodes, height, width, halvings):
    vae = Vae.read(Config(json.loads((qwen / "vae/config.json").read_text()), "vae"))
    plan = vae.decode_plan(2 * height, width) if decodes else vae.encode_plan(32 * height, 16 * width)
    cut = in_bands(plan, max(pond.spec.nbytes for pond in plan.having("scratch")) >> halvings)
    runner, stored = Scheduler(ReferenceBackend()), RandomWeights("vae", manifest([plan]))
    inputs = {pond.name: torch.randn(pond.shape) for pond in plan.having("input")}
    runs = (runner.run(runner.load(p, stored), **inputs) for p in (plan, cut))
    expected, found = ({name: buffer.torch() for name, buffer in outputs.items()} for outputs in runs)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_slabs_shrink_a_large_picture(qwen):
    vae = Vae.read(Config(json.loads((qwen / "vae/config.json").read_text()), "vae"))
    for plan in (vae.decode_plan(128, 128), vae.encode_plan(2048, 2048)):
        size = max(pond.spec.nbytes for pond in plan.having("scratch")) // 2
        assert min(lay_out(in_bands(plan, size >> n)).nbytes for n in range(4)) < 0.6 * lay_out(plan).nbytes


@pytest.mark.parametrize("name", ["conv2d", "linear", "attention", "cached_attention", "prefixed_attention"])
def test_a_machine_gives_the_same_in_slabs(name, monkeypatch):
    expected = [MACHINES[name].compute(*case.reads, **case.attributes) for case in cases(name)]
    monkeypatch.setattr(convolutions, "SLAB_BYTES", 9000)
    monkeypatch.setattr(products, "WIDENED_AT_ONCE", 900)
    monkeypatch.setattr(attention, "SLAB_SCORES", 1)
    monkeypatch.setattr(attention, "MASK_ROWS", 2)
    found = [MACHINES[name].compute(*case.reads, **case.attributes) for case in cases(name)]
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("kind", "option"), [("sd", "--init"), ("qwen", "--image")])
def test_a_large_input_picture_keeps_to_the_budget(request, tmp_path, kind, option):
    Image.new("RGB", (5000, 5000)).save(tmp_path / "large.png")
    command = ["gen-image", "x", "-m", request.getfixturevalue(kind), option, tmp_path / "large.png", "--size", "32x32"]
    command += ["--steps", 2, "-o", tmp_path / "out.png", *["--image-size", 32] * (kind == "qwen"), "--max-memory"]
    with pytest.raises(AssertionError, match="large.png needs 400 MB"):
        measured(*command, "700MB")
    assert measured(*command, "800MB").peak_bytes <= 800e6


def test_two_models_share_one_budget_and_keep_their_own_weights(llama, small_scale):
    def loaded(session):
        return Decoding(TextModel(Source("model", llama), session), Sizes(4, 4)).stage

    roomy = Session(Options())
    stages = [loaded(roomy), loaded(roomy.for_another_model(Options()))]
    one, draft = roomy.weights.budget.claims
    assert all(stage.stream.weight_cache.nbytes > 0 for stage in stages)
    assert stages[1].stream.weight_cache.nbytes < draft <= one  # only a draft's claim is counted exactly
    equals = [Session(Options())]
    equals.append(Session(Options(), beside=equals[0]))
    for session in equals:
        loaded(session)
    assert list(equals[0].weights.budget.claims) == [one, one]
    first = Session(Options(max_memory=one * 7 // 4))
    second = Session(Options(), beside=first)
    ways = [loaded(session).stream.weight_cache.residency.way for session in (first, second)]
    assert ways[0] == "streamed"
    assert sum(first.weights.budget.claims) <= first.options.max_memory


@pytest.mark.parametrize("is_stated", [True, False])
def test_the_first_model_to_load_leaves_room_for_the_second(tmp_path, small_scale, monkeypatch, is_stated):
    llama = checkpoints.llama(tmp_path / "model", hidden_size=192, num_hidden_layers=8)

    def claim(session):
        _ = Decoding(TextModel(Source("model", llama), session), Sizes(4, 4)).stage
        return session.weights.budget.claims[session.weights.model]

    total = claim(Session(Options())) * 19 // 20
    if not is_stated:
        monkeypatch.setattr(Device, "free_bytes", lambda _: total)
    first = Session(Options(max_memory=total if is_stated else None))
    second = Session(first.options, beside=first)
    assert claim(first) + claim(second) <= total
