"""The reports' contents. No test here judges a speed."""

import pytest
from PIL import Image

from jiuzhang_cli.cli.bench import as_table
from jiuzhang_cli.inspection import bench
from jiuzhang_cli.inspection.results import summarise


def by_name(report):
    assert report["format"] == 1 and report["conditions"]["threads"] >= 1 and report["conditions"]["processor"]
    assert all(0 < result["p50"] <= result["p95"] <= result["p99"] for result in report["results"])
    return {(result["name"], result["engine"]): result for result in report["results"]}


def test_text_beside_a_peer(jz, llama):
    report = jz("bench", "text", "-m", llama, "--runs", 1, "--against", "transformers", "--json").json
    results = by_name(report)
    ours, peer = results["decode", "jz"], results["decode", "transformers"]
    assert (ours["samples"], ours["unit"], report["conditions"]["weights"]) == (128, "ms/token", "bfloat16")
    assert peer["ratio"] == pytest.approx(peer["typical"] / ours["typical"])
    assert ("whole command", "transformers") in results and f"{peer['ratio']:.2f}x" in as_table(report)


def test_the_bare_command_times_the_bundled_model(jz):
    results = by_name(jz("bench", "--runs", 2, "--json").json)
    assert (results["step", "jz"]["samples"], results["vae", "jz"]["samples"]) == (16, 2)


def test_references_are_timed_with_and_without_the_cache(jz, qwen):
    Image.new("RGB", (40, 40)).save("a.png")
    options = ["--image", "a.png", "--image-size", 64, "--steps", 2, "--runs", 1, "--against", "diffusers", "--json"]
    results = by_name(jz("bench", "image", "-m", qwen, *options).json)
    assert (
        results["prefix and denoise", "jz --no-prefix-cache"]["ratio"]
        and results["prefix and denoise", "diffusers"]["ratio"]
    )


def test_percentiles():
    result = summarise("decode", "jz", "ms", [range(0, 50), range(50, 101)], None)
    assert (result.p50, result.p95, result.p99, result.samples) == (50, 95, 99, 101)


def test_refusals(jz, monkeypatch):
    jz("bench", "text", "--against", "diffusers").refuses(2, "llama.cpp")
    jz("bench", "text", "--steps", 3).refuses(2, "--steps")
    jz("bench", "text", "-m", "nonesuch").refuses(3, "nonesuch")
    monkeypatch.setattr(bench, "find_spec", lambda name: None)
    jz("bench", "text", "--against", "llama.cpp").refuses(2, "pip install llama-cpp-python")
