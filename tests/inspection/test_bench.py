"""The reports' contents. No test here judges a speed."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import pytest
from PIL import Image

from jiuzhang_cli.errors import RunError, UsageError
from jiuzhang_cli.inspection.benchmarks import lineups, runner
from jiuzhang_cli.inspection.benchmarks.agreement import picture_differences
from jiuzhang_cli.inspection.benchmarks.baseline import Baseline
from jiuzhang_cli.inspection.benchmarks.contenders.jz_image import Picture
from jiuzhang_cli.inspection.benchmarks.results import as_text, summarise
from jiuzhang_cli.inspection.benchmarks.workload import Workload
from jiuzhang_cli.runtime.options import Options
from tests.helpers import checkpoints, hunyuan_checkpoints
from tests.helpers.processes import STORED


def make_contender(name, workload, note):
    return resolve_name(f"jiuzhang_cli.inspection.benchmarks.contenders.{name}")(workload, note)


def by_name(report):
    assert report["format"] == 1 and report["conditions"]["threads"] >= 1 and report["conditions"]["processor"]
    assert all(0 <= result["p50"] <= result["p95"] <= result["p99"] for result in report["results"])
    return {(result["name"], result["engine"]): result for result in report["results"]}


def assert_is_compared(results, name, engine):
    other = results[name, engine]
    assert other["ratio"] == pytest.approx(other["typical"] / results[name, "jz"]["typical"])


def test_text_beside_a_peer(jz, llama, among_code):
    report = jz("bench", "text", "-m", llama, "--runs", 1, "--against", "transformers", "--json").json
    results = by_name(report)
    ours, peer = results["decode", "jz"], results["decode", "transformers"]
    assert (ours["samples"], ours["unit"], report["conditions"]["weights"]) == (128, "ms/token", "bfloat16")
    assert_is_compared(results, "decode", "transformers")
    assert {"load", "first token", "sampling"} <= {name for name, _ in results}
    weight_bytes = 1e6 * results["weights", "jz"]["typical"]  # each is read once, for one operation on average
    least_milliseconds = 1000 * weight_bytes / min(report["limits"].values())
    assert 0.5 < ours["share_of_limit"] * ours["typical"] / least_milliseconds < 2
    assert results["decode", "jz, 16 prompts together"]["samples"] == 16
    assert ("whole command", "transformers") in results and f"{peer['ratio']:.2f}x" in as_text(report)
    stored = json.loads((STORED / "bench-0.1-text.json").read_text())
    Baseline.read(stored, "stored").check_figures({name for name, _ in results}, partial=False)
    assert stored["conditions"].keys() == report["conditions"].keys()


def test_a_draft_adds_whole_answers_with_it_and_without(jz, llama):
    command = ["bench", "text", "-m", llama, "--draft", llama, "--runs", 1, "--decode-tokens", 32]
    report = jz(*command, "--json").json
    results = by_name(report)
    assert_is_compared(results, "answer", "jz --no-lookahead")
    assert results["answer", "jz"]["samples"] == 3 and results["wrong guesses", "jz"]["unit"] == "%"
    assert report["conditions"]["draft"] == str(llama)
    for unused in (jz(*command, "--context", 9), jz("bench", "quality", "-m", llama, "--draft", llama)):
        assert unused.code == 2 and "--draft" in unused.stderr


def test_a_peers_batch_is_compared_with_ours():
    workload = Workload(kind="text", model="m.gguf", options=Options(), gguf_file="m.gguf")
    labels = ["jz", *(entry.label for entry in lineups.other_entries(workload, ["llama.cpp"]))]
    times = dict(zip(dict.fromkeys(labels), (8.0, 2.0, 12.0, 16.0, 6.0), strict=True))
    results = runner._results({"decode": {label: [[time]] for label, time in times.items()}}, {}, {})
    assert {result.engine: result.ratio for result in results} == {
        "jz": None,
        "jz, 16 prompts together": 0.25,
        "llama.cpp": 1.5,
        "llama.cpp, flash attention": 2,
        "llama.cpp, 16 prompts together": 3,
    }


def test_a_few_tokens_after_a_context(jz, llama):
    report = jz("bench", "text", "-m", llama, "--runs", 2, "--context", 9, "--decode-tokens", 3, "--json").json
    assert by_name(report)["decode", "jz"]["samples"] == 6 and report["conditions"]["decode_tokens"] == 3


@pytest.mark.skipif(not find_spec("llama_cpp"), reason="llama.cpp is an optional peer")
@pytest.mark.parametrize("context", [0, 70])
def test_llama_cpp_decodes_from_the_context_in_every_run(llama, tmp_path, context):
    workload = Workload(
        kind="text", model=str(llama), options=Options(), context=context, decode_tokens=3, scratch=str(tmp_path)
    )
    settled = make_contender("jz_text:SinglePrompt", workload, print).workload
    peer = make_contender("llamacpp_text:LlamaCpp", settled, print)
    peer.warm_up()
    for _ in range(2):
        peer.measure()
        assert peer.cached_tokens() == context + 3


def test_our_text_process_imports_neither_torch_nor_numba(llama):
    script = """
import sys
from jiuzhang_cli import Options
from jiuzhang_cli.inspection.benchmarks.contenders.jz_text import SinglePrompt
from jiuzhang_cli.inspection.benchmarks.workload import Workload

workload = Workload(kind="text", model=sys.argv[1], options=Options(), prefill_tokens=8, decode_tokens=2)
assert len(SinglePrompt(workload, print).measure()["decode"]) == 2
assert not {"torch", "numba"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script, llama], check=True)


def test_the_bare_command_times_the_bundled_model(jz):
    results = by_name(jz("bench", "--runs", 2, "--json").json)
    assert (results["step", "jz"]["samples"], results["vae", "jz"]["samples"]) == (16, 2)


def test_references_are_timed_with_and_without_the_cache(jz, qwen):
    Image.new("RGB", (40, 40)).save("a.png")
    options = ["--image", "a.png", "--image-size", 64, "--steps", 2, "--runs", 1, "--against", "diffusers", "--json"]
    results = by_name(jz("bench", "image", "-m", qwen, *options).json)
    for other in ("jz --no-prefix-cache", "diffusers"):
        assert_is_compared(results, "prefix and denoise", other)


def test_diffusers_draws_the_same_picture_with_klein(klein, tmp_path):
    settings = {"size": (64, 64), "steps": 2, "scratch": str(tmp_path)}
    ours = Picture(Workload(kind="image", model=str(klein), options=Options(), **settings), print)
    ours.measure()
    make_contender("diffusers_image:Diffusers", ours.workload, print).measure()
    assert picture_differences(ours.workload)["diffusers"] <= 2


def test_a_picture_model_that_diffusers_lacks_is_timed_alone(jz, tmp_path):
    hunyuan_checkpoints.write_small_files(tmp_path)
    options = Options(random_weights=True)
    workload = Workload(kind="image", model=str(tmp_path), options=options, size=(128, 384), scratch=str(tmp_path))
    picture = Picture(workload, print)
    assert len(picture.measure()["step"]) == 2
    run = ["gen-image", picture.request.prompt, "-m", tmp_path, "--size", "128x384"]
    stages = jz("trace", "--dry-run", "--json", *run).json["stages"]
    assert 2 * picture.work["step"].flops == next(stage["flops"] for stage in stages if stage["name"] == "denoise")
    with pytest.raises(UsageError, match="no peer"):
        lineups.check_settled(["diffusers"], picture.workload)


# Takes OpenVINO's place, and runs the module that it is given. It fails where the real one would report or round.
STAND_IN_OPENVINO = """
import torch

try:
    import openvino_telemetry
except ImportError:
    pass

PartialShape = tuple
converted = []


def convert_model(module, example_input, input):
    assert input == [tensor.shape for tensor in example_input]
    converted.append(type(module.network).__name__)
    return module


def compile_model(module, device, settings):
    assert device == "CPU" and settings["INFERENCE_PRECISION_HINT"] == "f32" and settings["INFERENCE_NUM_THREADS"] == 1
    return lambda arrays: dict(enumerate(out.numpy() for out in module(*map(torch.from_numpy, arrays))))
"""


@pytest.fixture
def stand_in_openvino(tmp_path, monkeypatch):
    (tmp_path / "openvino.py").write_text(STAND_IN_OPENVINO)
    (tmp_path / "openvino_telemetry.py").write_text("raise AssertionError('telemetry was imported')")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name in ("openvino", "openvino_telemetry"):
        sys.modules.pop(name, None)


def test_openvino_is_asked_for_float32_and_never_reaches_its_telemetry(sd, stand_in_openvino, tmp_path):
    options = Options(device="cpu", threads=1)
    settled = {"size": (64, 64), "peer_steps": 2, "folder": str(sd), "scratch": str(tmp_path)}
    workload = Workload(kind="image", model=str(sd), options=options, **settled)
    for contender in ("diffusers_image:Diffusers", "openvino_image:OpenVino"):
        assert make_contender(contender, workload, print).measure().keys() == {"picture", "prefix and denoise", "vae"}
    assert sys.modules["openvino"].converted == ["UNet2DConditionModel", "AutoencoderKL"]
    assert (np.load(tmp_path / "openvino.npy") == np.load(tmp_path / "diffusers.npy")).all()


@pytest.mark.skipif(not find_spec("openvino"), reason="OpenVINO is an optional peer")
def test_openvino_draws_the_same_picture(jz, sd):
    options = ["--size", "64x64", "--steps", 2, "--runs", 1, "--against", "openvino", "--json"]
    assert jz("bench", "image", "-m", sd, *options).json["largest_pixel_difference"]["openvino"] <= 2


@pytest.mark.parametrize(
    ("device", "arithmetic", "cause"),
    [("cuda", "float32", "on the CPU"), ("cpu", "bfloat16", "in float32"), ("cpu", "float32", "with a UNet")],
)
def test_what_openvino_cannot_be_compared_on(qwen, device, arithmetic, cause):
    workload = Workload(
        kind="image", model="m", options=Options(device=device), arithmetic=arithmetic, folder=str(qwen)
    )
    with pytest.raises(UsageError, match=cause):
        lineups.check_settled(["openvino"], workload)


def test_quality(jz, tmp_path):
    folder = checkpoints.llama(tmp_path / "model", hidden_size=128, num_attention_heads=4)
    results = by_name(jz("bench", "quality", "-m", folder, "--quant", "q4", "--json").json)
    assert 0 < results["KL divergence", "jz"]["typical"] < 0.1 and results["top-1 disagreement", "jz"]["samples"] == 512
    share = results["top-1 disagreement", "jz"]
    assert 0 < share["typical"] < 100 and share["p50"] == share["p95"] == share["p99"] == share["typical"]


def test_attention_with_a_baseline_and_a_plot(jz):
    command = ["bench", "attention", "--segments", "text,pad,img0:8x8,target:8x8", "--runs", 2]
    report = jz(*command, "--json", "--plot", "plot.png").json
    assert_is_compared(by_name(report), "target, prefix cached", "dense mask")
    assert Image.open("plot.png").width > 900
    for result in report["results"]:
        result["runs"] = [1e-6 if result["name"] == "whole sequence" else 1e9]
    Path("old.json").write_text(json.dumps(report, indent=1), "utf-8-sig", newline="\r\n")
    outcome = jz(*command, "--baseline", "old.json", "--max-regression", 10)
    assert outcome.code == 1 and "whole sequence" in outcome.stderr and "cached" not in outcome.stderr
    other_layout = ["bench", "attention", "--segments", "text,target"]
    jz(*other_layout, "--baseline", "old.json").refuses(2, "not comparable", "segments")


@pytest.mark.parametrize(
    ("runs", "regressed"),
    [([12, 12.1, 12.2], True), ([10.5, 10.6, 10.7], False), ([5, 12, 30], False), ([5, 5, 5], False)],
)
def test_a_slowdown_must_pass_both_the_allowance_and_the_noise(runs, regressed):
    now = summarise("decode", "jz", [[run] for run in runs])
    assert Baseline("old", {}, {"decode": [9.9, 10, 10.1]}).changes([now], 10)[0].regressed == regressed


def test_a_baseline_with_none_of_the_figures_is_refused(jz):
    report = json.loads((STORED / "bench-format-1.json").read_text())
    results = [result | {"name": "old " + result["name"]} for result in report["results"]]
    Path("old.json").write_text(json.dumps(report | {"conditions": {}, "results": results}))
    command = ["bench", "attention", "--segments", "text,img0,target", "--runs", 1]
    jz(*command, "--baseline", "old.json").refuses(2, "old.json", "none of this run's figures")


@pytest.mark.parametrize(("names", "missing"), [(["decode"], "prefill"), (["decode", "prefill", "load"], "load")])
def test_a_figure_on_one_side_only_needs_partial(names, missing):
    baseline = Baseline("old", {}, {"decode": [1], "prefill": [1]})
    with pytest.raises(UsageError, match=f"{missing}.*partial"):
        baseline.check_figures(names, partial=False)
    baseline.check_figures(names, partial=True)
    with pytest.raises(UsageError, match="none"):
        baseline.check_figures(["other"], partial=True)


def test_a_slow_run_still_times_the_whole_command_for_its_baseline(jz, llama, monkeypatch):
    monkeypatch.setattr(runner, "LONG_MILLISECONDS", 0)
    monkeypatch.setattr(runner.Benchmark, "_limits", lambda _: {"flops_per_second": 1, "bytes_per_second": 1})
    stored = json.loads((STORED / "bench-0.1-text.json").read_text())
    for result in stored["results"]:
        result["runs"] = [1e-6 if result["name"] == "whole command" else 1e9]
    Path("old.json").write_text(json.dumps(stored | {"conditions": {}}))
    outcome = jz("bench", "text", "-m", llama, "--runs", 1, "--baseline", "old.json")
    assert outcome.code == 1 and "worse than old.json: whole command" in outcome.stderr


def test_a_rise_from_zero_is_a_regression_and_a_nan_is_a_failure():
    baseline = Baseline("old", {}, {"KL divergence": [0.0]})
    now = [summarise("KL divergence", "jz", [[value]]) for value in (0.0, 0.3)]
    assert [(change.percent, change.regressed) for change in baseline.changes(now, 10)] == [(0, False), (None, True)]
    with pytest.raises(RunError, match="NaN"):
        summarise("KL divergence", "jz", [[0.1, float("nan")]])


def test_the_plot_never_replaces_an_input(jz):
    Image.new("RGB", (40, 40)).save("a.png")
    Path("old.svg").write_bytes((STORED / "bench-format-1.json").read_bytes())
    jz("bench", "--image", "a.png", "--plot", "a.png").refuses(2, "also an input")
    jz("bench", "attention", "--baseline", "old.svg", "--plot", "old.svg").refuses(2, "also an input")


@pytest.mark.parametrize("name", ["bench-format-1.json", "bench-0.2.json"])
def test_a_stored_report_of_format_1_still_reads(name):
    report = json.loads((STORED / name).read_text())
    assert len(Baseline.read(report, "stored").runs["whole sequence"]) == 2 and "dense mask" in as_text(report)


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"format": 2}', '{"format": 1, "conditions": {}, "results": []}'])
def test_a_file_that_is_no_baseline(jz, text):
    Path("old.json").write_text(text)
    jz("bench", "--baseline", "old.json").refuses(2, "old.json")


def test_percentiles():
    result = summarise("decode", "jz", [range(0, 50), range(50, 101)])
    assert (result.p50, result.p95, result.p99, result.samples) == (50, 95, 99, 101)


def test_refusals(jz, monkeypatch):
    jz("bench", "text", "--against", "diffusers").refuses(2, "llama.cpp")
    jz("bench", "text", "--against", "diffusers", "--against", "transformers").refuses(2, "diffusers is not a peer")
    jz("bench", "text", "--partial").refuses(2, "--baseline")
    jz("bench", "text", "--steps", 3).refuses(2, "--steps")
    jz("bench", "text", "-m", "nonesuch").refuses(3, "nonesuch")
    monkeypatch.setattr(lineups, "find_spec", lambda name: None)
    jz("bench", "text", "--against", "llama.cpp").refuses(2, "pip install llama-cpp-python")
    jz("bench", "image", "--against", "openvino").refuses(2, "pip install openvino")
