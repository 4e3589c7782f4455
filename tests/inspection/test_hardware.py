"""jz trace --hardware."""

import json
from pathlib import Path

import pytest

from jiuzhang_cli.inspection.hardware import estimate, rates
from jiuzhang_cli.inspection.hardware.cards import CARDS
from tests.helpers.processes import SAMPLES

PROMPT = ",".join(map(str, range(256)))
TEXT = ["gen-text", "-m", SAMPLES / "jiuzhang-text", "--ids", PROMPT, "-n", 2]
CARD = {"memory_gib": 24, "gb_per_second": 10, "tflops_16": 1, "tflops_32": 0.25, "link_gb_per_second": 1}


def planned(jz, *arguments, **changes):
    Path("card.json").write_text(json.dumps(CARD | changes, indent=1), "utf-8-sig", newline="\r\n")
    return jz("trace", "--hardware", "card.json", "--json", *TEXT, *arguments)


def stages(summary):
    return {stage["name"]: stage for stage in summary["stages"]}


def test_each_stage_takes_what_its_bound_allows(jz):
    summary = planned(jz, "--dtype", "bfloat16").json
    prefill, decode = stages(summary).values()
    assert summary["dry_run"] and summary["fits"] and summary["residency"] == "resident"
    assert (prefill["bound_by"], decode["bound_by"]) == ("arithmetic", "memory")
    assert prefill["seconds_by_cause"]["arithmetic"] == pytest.approx(prefill["flops"] / 0.7e12, rel=0.01)
    assert decode["estimated_seconds"] == pytest.approx(summary["weight_bytes"] / 8e9, rel=0.1)
    assert summary["estimated_seconds"] == pytest.approx(prefill["estimated_seconds"] + decode["estimated_seconds"])
    assert summary["estimated_load_seconds"] == pytest.approx(summary["weight_bytes"] / 0.8e9)
    in_float32 = stages(planned(jz, "--dtype", "float32").json)["prefill"]["seconds_by_cause"]["arithmetic"]
    assert in_float32 == pytest.approx(4 * prefill["seconds_by_cause"]["arithmetic"], rel=0.01)
    quantised = planned(jz, "--dtype", "bfloat16", "--quant", "q8").json
    assert quantised["peak_bytes"] < 0.6 * summary["peak_bytes"]
    assert stages(quantised)["decode"]["estimated_seconds"] > decode["estimated_seconds"]


def test_a_small_card_streams_and_a_smaller_one_is_refused(jz):
    summary = planned(jz, memory_gib=3).json
    decode = stages(summary)["decode"]
    assert summary["residency"] == "streamed" and summary["peak_bytes"] < 3 << 30
    assert decode["bound_by"] == "transfers" and decode["seconds_by_cause"]["transfers"] > (4.8e9 - (3 << 30)) / 1e9
    assert planned(jz, "--max-memory", "3GiB").json["estimated_seconds"] == summary["estimated_seconds"]
    refused = planned(jz, memory_gib=1)
    assert refused.code == 4 and "the GPU has only" in refused.stderr and not json.loads(refused.stdout)["fits"]


def test_every_card_is_planned_for_and_documented(jz, llama):
    manual = (SAMPLES.parent / "docs/gpu.md").read_text()
    for name, card in CARDS.items():
        figures = (card.memory_gib, card.gb_per_second, card.tflops_16, card.tflops_32)
        assert f"| `{name}` | " + " | ".join(f"{figure:g}" for figure in figures) in manual
        text = jz("trace", "--hardware", name.upper().replace("-", " "), "gen-text", "hi", "-m", llama, "-n", 2).text
        assert f"On {name} it fits" in text and "an estimate" in text and "launches (" in text
        assert max(map(len, text.splitlines())) <= 80


def test_here_is_measured(jz, monkeypatch):
    monkeypatch.setattr(rates, "PROBE_RUNS", 1)
    monkeypatch.setattr(rates, "STREAMED_ROWS", 1024)
    summary = jz("trace", "--hardware", "here", "--json", *TEXT, "--quant", "q4").json
    assert summary["device"] == "cpu" and summary["estimated_seconds"] > 0 and summary["budget_bytes"] < 1 << 50
    assert all(stage["bound_by"] in ("arithmetic", "memory") for stage in summary["stages"])


def test_fused_steps_count_as_the_products_and_convolutions_in_them(jz, monkeypatch):
    slow = rates.Rates({"product": 1e6, "convolution": 2e6, "attention": 1e6}, 1e15, None, 0)
    monkeypatch.setattr(estimate, "measured_rates", lambda *_: slow)
    run = ["trace", "--hardware", "here", "--json", "gen-image", "a", "-m", SAMPLES / "jiuzhang-image", "--steps", 1]
    vae = stages(jz(*run).json)["vae_decode"]
    assert vae["estimated_seconds"] == pytest.approx(vae["flops"] / 2e6, rel=0.05)


def test_refusals(jz):
    jz("trace", "--hardware", "rtx-4091", *TEXT).refuses(2, "h200", "Did you mean rtx-4090")
    jz("trace", "--hardware", "", *TEXT).refuses(2, "h200")
    jz("trace", "--hardware", "absent.json", *TEXT).refuses(2, "absent.json")
    jz("trace", "--hardware", "t4", "--stats", *TEXT).refuses(2, "dry run")
    jz("trace", "--hardware", "t4", *TEXT, "--device", "mps").refuses(2, "--device")
    jz("trace", "--hardware", "t4", *TEXT, "--dtype", "bfloat16").refuses(2, "t4 has no bfloat16")
    planned(jz, tflops_16=0).refuses(2, "card.json", "tflops_16")
    planned(jz, tflops_16=None).refuses(2, "lacks tflops_16")
    planned(jz, memory_gb=8).refuses(2, "Did you mean memory_gib")
    Path("card.json").write_text(json.dumps(CARD))
    jz("trace", "--hardware", "card.json", "--log", "card.json", *TEXT).refuses(2, "also an input")
    Path("card.json").write_text("[]")
    jz("trace", "--hardware", "card.json", *TEXT).refuses(2, "JSON object")
