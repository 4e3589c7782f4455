"""jz trace."""

import itertools
import json
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.utils.flop_counter import FlopCounterMode

from jiuzhang_cli.backends.cpu import backend as tuned
from jiuzhang_cli.engine.buffers import Buffer
from jiuzhang_cli.files import LineStream
from jiuzhang_cli.inspection.tracing import levels
from jiuzhang_cli.inspection.tracing.statistics import statistics, statistics_of_each
from tests.helpers.processes import SAMPLES

EDIT = ["--image", "a.png", "--image-size", 64, "--steps", 2, "--guidance", 2]
RUNS = {
    "llama": ["gen-text", "a long enough prompt " * 40, "-n", 3, "--ignore-eos"],
    "qwen": ["gen-image", "a pond", *EDIT],
    "qwen uncached": ["gen-image", "a pond", *EDIT, "--no-prefix-cache"],
    "sd": ["gen-image", "a pond", "--steps", 3, "--init", "a.png", "--sampler", "euler-a"],
}


@pytest.fixture
def command(request, jz):
    Image.new("RGB", (72, 56), "teal").save("a.png")
    return lambda run, model=None: [*RUNS[run], "-m", model or request.getfixturevalue(run.split()[0]), "--seed", 1]


def records(file):
    header, *rest = map(json.loads, Path(file).read_text().splitlines())
    assert header["format"] == 1 and header["model"] and header["conditions"]["backend"]
    return rest


def changed_copy(folder, file, name, change):
    copy = shutil.copytree(folder, "changed")
    weights = {key: tensor.clone() for key, tensor in load_file(Path(copy, file)).items()}
    weights[name] = change(weights[name])
    save_file(weights, Path(copy, file))
    return copy


@pytest.mark.parametrize("backend", ["tuned", "reference"])
@pytest.mark.parametrize("run", RUNS)
def test_a_dry_run_with_no_weights_has_the_real_runs_steps_and_levels(jz, request, command, run, backend):
    bare = shutil.copytree(
        request.getfixturevalue(run.split()[0]), "bare", ignore=shutil.ignore_patterns("*.safetensors*")
    )
    real = jz("trace", "--log", "real.jsonl", "--json", *command(run), "--backend", backend).json
    dry = jz("trace", "--dry-run", "--log", "dry.jsonl", "--json", *command(run, bare), "--backend", backend).json
    fields = ("stage", "iteration", "step", "action", "machine", "reads", "writes", "flops")
    logs = [[[record[field] for field in fields] for record in records(f"{name}.jsonl")] for name in ("real", "dry")]
    assert logs[0] == logs[1] and len(logs[0]) == real["steps"] > 50
    assert all(dry[key] == real[key] for key in ("peak_bytes", "weight_bytes", "cache_bytes", "flops"))


def test_the_text_sample(jz):
    arguments = ["gen-text", "-m", SAMPLES / "jiuzhang-text", "--ids", ",".join(map(str, range(32))), "-n", 3]
    text = jz("trace", "--dry-run", "--log", "log.jsonl", *arguments).text
    assert all(word in text for word in ("[1, 32, 4096]", "[1, 1, 32128]", "24 caches", "33792/65536", "tokens 35"))
    levels = {}
    for written in (record["writes"][0] for record in records("log.jsonl") if record["action"] == "update_cache"):
        levels.setdefault(written["pond"], []).append(written["level"])
    assert list(levels.values()) == [[32768, 33792, 34816]] * 24
    short = jz("trace", "--dry-run", *arguments, "--max-memory", "300MB")
    assert short.code == 4 and b"Weights 4.8 GB" in short.stdout and "--max-memory" in short.stderr
    assert jz("trace", "--dry-run", *arguments, "--max-memory", "16GiB").code == 0


def test_the_image_sample(jz):
    text = jz("trace", "--dry-run", "gen-image", "a pond", "-m", SAMPLES / "jiuzhang-image").text
    expected = ("[1, 77, 768]", "bars 1000, timesteps 30", "level 16384 through iterations 0 to 29", "786432/786432")
    assert all(word in text for word in expected) and text.count("\n") < 130 and not list(Path().iterdir())


@pytest.mark.parametrize("run", ["llama", "qwen", "sd", "full size"])
def test_tables_fit_the_terminal_with_whole_cells(jz, command, monkeypatch, run):
    if run == "full size":
        arguments = [
            "--dry-run",
            "gen-image",
            "a",
            "-m",
            SAMPLES / "jiuzhang-image",
            "--size",
            "2048x2048",
            "--steps",
            1,
        ]
    else:
        arguments = command(run)
    texts = {}
    for columns in (80, 200):
        monkeypatch.setenv("COLUMNS", str(columns))
        texts[columns] = jz("trace", *arguments).text
        assert max(map(len, texts[columns].splitlines())) <= columns
    narrow, wide = (re.findall(r"\[[\d, ]+\]|\d+/\d+", text) for text in texts.values())
    assert narrow == wide and "machines" in texts[200]


def test_flops_agree_with_torchs_counter(jz, command):
    with FlopCounterMode(display=False) as counter, torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        flops = jz("trace", "--json", *command("sd"), "--backend", "reference").json["flops"]
    assert flops == pytest.approx(counter.get_total_flops(), rel=0.05)


@pytest.mark.parametrize(("run", "file"), [("llama", "out.txt"), ("qwen", "out.png"), ("sd", "out.png")])
def test_tracing_changes_no_output_and_the_backends_agree(jz, command, monkeypatch, run, file):
    monkeypatch.setattr(tuned, "HEAVY_FLOPS", 0)
    assert jz(*command(run), "-o", file).code == 0
    untraced = Path(file).read_bytes()
    Path(file).unlink()
    assert file not in jz("trace", "--stats", "--log", "a.jsonl", *command(run), "-o", file).text
    assert Path(file).read_bytes() == untraced
    assert jz("trace", "--stats", "--log", "b.jsonl", *command(run), "--backend", "reference").code == 0
    for logs in (["a.jsonl", "b.jsonl"], ["b.jsonl", "a.jsonl"]):
        result = jz("trace", "diff", *logs, "--json").json
        assert result["first_difference"] is None and result["compared"] > 50 and not result["notes"]
        assert result["complete"] and result["results_agree"]


PLANTS = [
    ("llama", "model.safetensors", "model.layers.1.mlp.up_proj.weight", "model.layers.1.mlp"),
    (
        "qwen",
        "transformer/diffusion_pytorch_model.safetensors",
        "transformer_blocks.1.attn.to_k.weight",
        "blocks.1.attn",
    ),
    ("sd", "unet/diffusion_pytorch_model.safetensors", "down_blocks.0.resnets.0.conv1.weight", "blocks.0.resnets.0"),
]


@pytest.mark.parametrize("backend", ["tuned", "reference"])
@pytest.mark.parametrize(("run", "file", "weight", "layer"), PLANTS)
def test_a_planted_nan_is_traced_to_its_layer(jz, request, command, run, file, weight, layer, backend):
    def poison(tensor):
        tensor.view(-1)[5] = torch.nan
        return tensor

    model = changed_copy(request.getfixturevalue(run), file, weight, poison)
    outcome = jz(
        "trace", "--stats", "--log", "log.jsonl", "--dump", f"*{layer}", *command(run, model), "--backend", backend
    )
    outcome.refuses(4, layer, "machine", f"weight {weight} was already bad")
    counts = [record["writes"][0]["stats"]["non_finite"] for record in records("log.jsonl")]
    assert counts[-1] and not any(counts[:-1])
    assert any(tensor.isnan().any() for tensor in load_file("ponds.safetensors").values())


def test_an_overflow_is_told_from_a_bad_weight(jz, llama, command):
    model = changed_copy(llama, "model.safetensors", "model.layers.0.mlp.down_proj.weight", lambda w: w.sign() * 3e38)
    jz("trace", "--stats", *command("llama", model)).refuses(4, "layers.0.mlp", "overflowed")


@pytest.mark.parametrize(("run", "file", "weight", "layer"), PLANTS)
def test_a_planted_drift_is_traced_to_its_layer_across_backends(jz, request, command, run, file, weight, layer):
    model = changed_copy(request.getfixturevalue(run), file, weight, lambda tensor: tensor * 1.02)
    assert jz("trace", "--stats", "--log", "a.jsonl", *command(run), "--backend", "reference").code == 0
    assert jz("trace", "--stats", "--log", "b.jsonl", *command(run, model)).code == 0
    outcome = jz("trace", "diff", "a.jsonl", "b.jsonl", "--json")
    first = json.loads(outcome.stdout)["first_difference"]
    assert outcome.code == 1 and layer in first["pond"] and first["iteration"] == 0 and 1e-3 < first["error"] < 0.1
    assert layer.encode() in jz("trace", "diff", "a.jsonl", "b.jsonl").stdout.splitlines()[0]
    assert json.loads(jz("trace", "diff", "a.jsonl", "b.jsonl", "--rtol", 100, "--json").stdout)["differing"] == 0


@given(st.integers(8, 5000), st.sampled_from(["flip", "swap", "noise"]))
def test_the_projection_measures_changes_that_the_other_statistics_miss(count, change):
    values = torch.randn(count, generator=torch.Generator().manual_seed(count))
    other = {"flip": -values, "swap": values.flip(0), "noise": values + 0.01 * values.roll(1)}[change]
    gap = torch.tensor(statistics(values.numpy())["projection"]) - torch.tensor(statistics(other.numpy())["projection"])
    assert 0.15 < gap.square().mean().sqrt() / (values - other).square().mean().sqrt() < 4


@given(st.integers(1, 30), st.integers(1, 700), st.lists(st.sampled_from([0, 1e-25, 1, 1e25]), min_size=1, max_size=5))
def test_a_pond_has_the_same_statistics_whatever_is_measured_with_it(tokens, width, sizes):
    ponds = np.random.default_rng(width).normal(size=(len(sizes), tokens, width)) * np.array(sizes)[:, None, None]
    assert statistics_of_each(ponds) == [statistics(pond) for pond in ponds]


@given(st.integers(1, 5000), st.sampled_from([1e-25, 1.0, 1e25]), st.sampled_from([0.0, np.inf, np.nan]))
def test_statistics_follow_their_definition(count, size, first):
    values = size * np.random.default_rng(count).normal(1, 2, count)
    values[0] = first
    found = statistics(values)
    values[0] = 0
    within = np.random.RandomState(1).standard_normal((1021, 8))
    across = np.random.RandomState(2).standard_normal((5, 8))
    directions = (across[:, None] * within).reshape(-1, 8)[:count]
    expected = [
        values.min(),
        values.max(),
        values.mean(),
        np.sqrt(np.mean(values**2)),
        *values @ directions / count**0.5,
    ]
    figures = [found["min"], found["max"], found["mean"], found["rms"], *found["projection"]]
    assert figures == pytest.approx(expected, abs=2e-5 * size) and found["non_finite"] == (first != 0)


def test_each_run_of_a_stage_is_logged_with_its_own_shapes(jz, llama):
    ids = ",".join(["5"] * 1030)
    assert jz("trace", "--dry-run", "--log", "log.jsonl", "gen-text", "-m", llama, "--ids", ids, "-n", 3).code == 0
    steps = records("log.jsonl")
    first_steps = [record["writes"][0]["shape"][1] for record in steps if record["step"] == 0]
    assert first_steps == [512, 512, 6, 1, 1]
    keys = next(record["writes"][0]["pond"] for record in steps if record["action"] == "update_cache")
    cached = [record["writes"][0]["shape"][2] for record in steps if record["writes"][0]["pond"] == keys]
    assert cached == [512, 1024, 1030, 1031, 1032]


def test_a_killed_run_leaves_whole_lines(jz, llama, tmp_path):
    log = tmp_path / "log.jsonl"
    arguments = ["trace", "--stats", "--log", log, "gen-text", "hi", "-m", llama, "-n", "1100", "--ignore-eos"]
    with subprocess.Popen([sys.executable, "-m", "jiuzhang_cli", *arguments]) as process:
        while process.poll() is None and not (log.exists() and log.stat().st_size > 50_000):
            time.sleep(0.02)
        process.kill()
    assert process.returncode == -9 and len(records(log)) > 30
    assert jz("trace", "diff", log, log).code == 1 and jz("trace", "diff", log, log, "--partial").code == 0


def test_a_log_that_is_interrupted_as_it_is_written_skips_no_step(jz, llama, monkeypatch):
    write_line = LineStream.write_line
    lines = itertools.count()

    def interrupted(stream, line):
        if next(lines) == 5:
            raise KeyboardInterrupt
        write_line(stream, line)

    monkeypatch.setattr(LineStream, "write_line", interrupted)
    run = ["gen-text", "hi", "-m", llama, "-n", 100, "--ignore-eos"]
    assert jz("trace", "--stats", "--log", "log.jsonl", *run).code == 130
    assert [record["step"] for record in records(Path("log.jsonl")) if "step" in record] == [0, 1, 2, 3]


def test_an_interrupted_run_leaves_an_earlier_timeline(jz, llama, monkeypatch):
    def interrupt(series, record, event):
        raise KeyboardInterrupt

    monkeypatch.setattr(levels.Levels, "__call__", interrupt)
    Path("time.json").write_text("earlier")
    assert jz("trace", "--timeline", "time.json", "--plot", "a.png", "gen-text", "hi", "-m", llama).code == 130
    assert [file.read_text() for file in Path().iterdir()] == ["earlier"]


def test_unfolding_dumps_plots_and_timelines(jz, command, monkeypatch):
    monkeypatch.setattr(levels, "MOST_COLUMNS", 8)
    files = ["--log", "log.jsonl", "--plot", "plot.png", "--timeline", "time.json", "--dump", "logits"]
    lines = (
        jz("trace", "--stats", "--ponds", "layers.1.mlp", *files, *command("llama"))
        .text.partition("\n\n")[0]
        .splitlines()
    )
    steps = records("log.jsonl")
    assert len(lines) == sum("layers.1.mlp" in step["writes"][0]["pond"] for step in steps) and "rms" in lines[0]
    assert len(jz("trace", "-v", *command("llama")).text.partition("\n\n")[0].splitlines()) == len(steps)
    spans = [event for event in json.loads(Path("time.json").read_text())["traceEvents"] if event["ph"] == "X"]
    assert len(spans) == len(steps) and all(
        a["ts"] + a["dur"] <= b["ts"] for a, b in zip(spans, spans[1:], strict=False)
    )
    dumped = load_file("ponds.safetensors")
    assert sorted(dumped) == ["decode/0/logits", "decode/1/logits", "prefill/0/logits", "prefill/1/logits"]
    assert dumped["decode/1/logits"].max() == steps[-1]["writes"][0]["stats"]["max"]
    assert Image.open("plot.png").width > 1000


def test_every_glob_takes_effect(jz, llama):
    run = ["gen-text", "hi", "-m", llama, "-n", 1]
    text = jz("trace", "--dump", "logits", "--dump", "model.norm", "--ponds", "logits", "--ponds", "norm", *run).text
    assert sorted(load_file("ponds.safetensors")) == ["prefill/0/logits", "prefill/0/model.norm"]
    assert [line.split()[2] for line in text.partition("\n\n")[0].splitlines()] == ["model.norm", "logits"]
    jz("trace", "--ponds", "nothing", "--ponds", "logits", *run).refuses(2, "--ponds nothing matches no pond")


LIGHT_RUNS = """
import sys
from jiuzhang_cli.cli.main import run

text, unet = sys.argv[1:]
dry = ["trace", "--dry-run", "--log", "log.jsonl", "--json"]
for arguments in [
    [*dry, "gen-text", "hi", "-m", text, "-n", "2"],
    ["mask", "-m", text, "--prompt", "hi"],
    ["trace", "--log", "log.jsonl", "--timeline", "time.json", "gen-text", "hi", "-m", text, "-n", "2"],
    [*dry, "gen-image", "a pond", "--steps", "1"],
    [*dry, "gen-image", "a pond", "-m", unet, "--steps", "1"],
    ["mask", "-m", "sticker", "--prompt", "a pond"],
]:
    assert run(arguments) == 0
    assert not {"torch", "numba"} & sys.modules.keys(), arguments
"""


def test_dry_runs_masks_and_plain_text_traces_import_neither_torch_nor_numba(jz, llama, sd):
    command = [sys.executable, "-c", LIGHT_RUNS, llama, sd]
    finished = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr


def test_statistics_convert_only_the_filled_part_of_a_bfloat16_cache(jz, llama, monkeypatch):
    converted = []
    as_array = Buffer.numpy

    def counted(buffer):
        if buffer.dtype == "bfloat16" and len(buffer.shape) == 4:
            converted.append(buffer.shape[2])
        return as_array(buffer)

    monkeypatch.setattr(Buffer, "numpy", counted)
    run = ["gen-text", "-m", llama, "--ids", "1,2", "-n", 4, "--ignore-eos", "--dtype", "bfloat16"]
    assert jz("trace", "--stats", "--log", "log.jsonl", "--dump", "key_cache", *run).code == 0
    assert set(converted) == {2, 3, 4, 5}
    records = [json.loads(line) for line in Path("log.jsonl").read_text().splitlines()[1:]]
    *_, last = (record["writes"][0] for record in records if record["writes"][0]["pond"].endswith("key_cache"))
    assert last["stats"] == statistics(load_file("ponds.safetensors")[f"decode/2/{last['pond']}"].float().numpy())


def test_the_bare_command_traces_the_bundled_model(jz):
    stages = [stage["name"] for stage in jz("trace", "--json").json["stages"]]
    assert stages == ["text_encoder", "prefix", "denoise", "sampler", "vae_decode"] and not list(Path().iterdir())


@pytest.mark.parametrize(
    ("before", "after", "word"),
    [
        (["--dry-run", "--stats"], [], "dry run"),
        (["--dry-run"], ["-o", "out.txt"], "-o"),
        ([], ["--json"], "--json"),
        (["--json", "-v"], [], "--log"),
        (["--plot", "a.gif"], [], ".png"),
        (["--log", "absent/a.jsonl"], [], "absent"),
        (["--log", "a.json", "--timeline", "a.json"], [], "same file"),
        (["--dump", "nothing"], [], "no pond"),
        (["--dump", "nothing", "--dump", "logits"], [], "--dump nothing matches no pond"),
        (["--dump", "logits", "--log", "ponds.safetensors"], [], "same file"),
        (["--log", "kept.jsonl"], ["-o", "kept.jsonl"], "same file"),
        (["--timeline", "kept.jsonl"], ["--schema", "kept.jsonl"], "also an input"),
        (["--log", "kept.jsonl"], ["-n", 0], "at least 1"),
        (["--log", "kept.jsonl", "--dump", "logits", "--dump", "mlp.down_prj"], [], "Did you mean mlp.down_proj?"),
        (["--graph", "a.png"], [], ".mmd"),
        (["--film", "a.png"], [], "gen-image"),
        (["--film", "a.mp4"], [], ".gif"),
        (["--film", "a.gif", "--dry-run"], [], "dry run"),
        (["--isolate"], [], "--against"),
        (["--heads"], [], "--attention"),
        (["--heads", "--attention", "a.safetensors"], [], "every head"),
        (["--log", "-"], [], "Give --log a file"),
        ([], ["--dry-run"], "--dry-run belongs to `jz trace`, so it goes before gen-text"),
        ([], ["--wet-run"], "No such option"),
    ],
)
def test_refusals(jz, llama, before, after, word):
    Path("kept.jsonl").write_text("earlier")
    jz("trace", *before, "gen-text", "hi", "-m", llama, "-n", 1, *after).refuses(2, word)
    assert [file.read_text() for file in Path().iterdir()] == ["earlier"]
