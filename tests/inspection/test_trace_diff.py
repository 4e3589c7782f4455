"""jz trace diff passes only if it compared everything."""

import gzip
import json
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.helpers.processes import STORED

# tests/stored/tiny runs on random weights, which are the same on every machine.
TINY = ["gen-text", "-m", STORED / "tiny", "--random-weights", "--ids", "1,2,3", "--seed", 1]
# The logs named 0.1 were written by that release: of TINY with -n 3, and of APPLE.
OLD_TEXT = STORED / "trace-0.1-text.jsonl"
APPLE = ["gen-image", "a red apple", "--steps", 2, "--seed", 1]


@pytest.fixture
def record(jz):
    def write_log(file, *command):
        outcome = jz("trace", "--stats", "--log", file, *command)
        assert outcome.code == 0, outcome.stderr
        return Path(file)

    return write_log


@pytest.fixture(params=["new", "0.1"])
def whole(request, record):
    return OLD_TEXT if request.param == "0.1" else record("whole.jsonl", *TINY, "-n", 3)


def lines_of(log):
    return Path(log).read_bytes().splitlines(keepends=True)


def saved(lines, file="changed.jsonl"):
    Path(file).write_bytes(b"".join(lines))
    return file


def difference(jz, first, second, *options):
    """Give the first difference, from logs that must fail whichever comes first."""
    outcomes = [jz("trace", "diff", *pair, "--json", *options) for pair in ((second, first), (first, second))]
    assert [outcome.code for outcome in outcomes] == [1, 1], outcomes
    found = json.loads(outcomes[1].stdout)["first_difference"]
    assert {"stage", "iteration", "step", "pond", "error"} <= found.keys()
    return found


def test_each_line_after_the_header_is_a_step_and_the_last_has_the_results(jz, record):
    header, *steps = map(json.loads, lines_of(record("a.jsonl", *TINY, "-n", 3)))
    assert header["format"] == 1 and all(step["writes"] for step in steps)
    assert [step["end"] for step in steps if "end" in step] == [steps[-1]["end"]]
    assert steps[-1]["end"] == {"steps": len(steps), "token_ids": jz(*TINY, "-n", 3, "--json").json["token_ids"]}


def test_a_log_cut_at_any_line_fails(jz, whole):
    lines = lines_of(whole)
    for count in range(1, len(lines)):
        assert "changed.jsonl" in difference(jz, whole, saved(lines[:count]))["detail"]
    for cut in (lines[:30], [*lines[:-1], lines[-1][:-40]]):
        assert "cut short" in difference(jz, saved(cut), saved(cut))["detail"]
        outcome = jz("trace", "diff", whole, "changed.jsonl", "--partial")
        assert outcome.code == 0 and "changed.jsonl is cut short" in outcome.stderr


def test_a_log_that_lacks_any_one_step_fails(jz, whole):
    lines = lines_of(whole)
    for index in range(1, len(lines)):
        changed = saved(lines[:index] + lines[index + 1 :])
        assert "changed.jsonl" in difference(jz, whole, changed)["detail"]
        assert jz("trace", "diff", whole, changed, "--partial").code == 0


def test_a_log_that_lacks_an_iteration_or_repeats_a_step_fails(jz, whole):
    lines = lines_of(whole)
    without_iteration = [line for line in lines if b'"decode", "iteration": 0' not in line]
    for changed in (without_iteration, lines[:5] + lines[4:]):
        assert "changed.jsonl" in difference(jz, saved(changed), saved(changed))["detail"]


def test_a_run_that_stopped_at_an_earlier_token_fails(jz, whole, record):
    shorter = record("shorter.jsonl", *TINY, "-n", 2)
    assert difference(jz, whole, shorter)["stage"] == "decode"
    assert jz("trace", "diff", whole, shorter, "--partial").code == 0


def test_one_changed_row_of_the_output_matrix_that_changes_the_token_fails(jz, record, llama):
    """The row is made to win by a hair, and the tolerance is too wide for any pond to differ."""
    run = ["gen-text", "hi", "-n", 1, "--temperature", 0]
    assert jz("trace", "--dump", "logits", *run, "-m", llama).code == 0
    best, runner_up = load_file("ponds.safetensors")["prefill/0/logits"].flatten().topk(2).indices.tolist()
    model = shutil.copytree(llama, "changed")
    weights = {name: tensor.clone() for name, tensor in load_file(Path(model, "model.safetensors")).items()}
    weights["lm_head.weight"][runner_up] = 1.022 * weights["lm_head.weight"][best]
    save_file(weights, Path(model, "model.safetensors"))
    logs = record("a.jsonl", *run, "-m", llama), record("b.jsonl", *run, "-m", model)
    found = difference(jz, *logs, "--rtol", 0.5)
    assert found["pond"] == "logits" and f"token 0 is {best} in one and {runner_up}" in found["detail"]
    assert difference(jz, *logs, "--rtol", 0.5, "--partial") == found


def test_a_changed_largest_logit_fails_in_logs_with_no_results(jz):
    *lines, last = lines_of(OLD_TEXT)
    step = json.loads(last)
    step["writes"][0]["stats"]["max"] *= 1.022
    assert "largest value" in difference(jz, OLD_TEXT, saved([*lines, json.dumps(step).encode()]))["detail"]


def test_another_seed_or_prompt_fails_only_if_it_changes_something(jz, record):
    greedy = record("a.jsonl", *TINY, "-n", 1)
    assert jz("trace", "diff", greedy, record("b.jsonl", *TINY, "-n", 1, "--seed", 2)).code == 0
    longer = record("b.jsonl", *TINY[:4], "--ids", "1,2,3,4", "-n", 1)
    assert "shape" in difference(jz, greedy, longer)["detail"]
    sampled = [record(f"{seed}.jsonl", *TINY, "-n", 1, "--temperature", 2, "--seed", seed) for seed in (1, 2)]
    assert "token 0" in difference(jz, *sampled)["detail"]


def test_an_answer_that_would_look_ahead_agrees_with_one_that_cannot(jz, record):
    """As on a GPU, in 16 bits, or in a log from 0.1.0."""
    run = [*TINY, "-n", 60, "--ignore-eos"]
    assert "lookahead" in [stage["name"] for stage in jz("trace", "--json", *run).json["stages"]]
    logs = [record("default.jsonl", *run), record("plain.jsonl", *run, "--no-lookahead")]
    assert jz("trace", "diff", *logs, "--json").json["results_agree"]


def test_runs_that_both_stop_at_a_nan_do_not_agree(jz, own_llama):
    weights = {name: tensor.clone() for name, tensor in load_file(own_llama / "model.safetensors").items()}
    weights["lm_head.weight"][0, 0] = torch.nan
    save_file(weights, own_llama / "model.safetensors")
    assert jz("trace", "--stats", "--log", "a.jsonl", "gen-text", "hi", "-m", own_llama).code == 4
    for options in ([], ["--partial"]):
        assert "non-finite" in difference(jz, "a.jsonl", "a.jsonl", *options)["detail"]


def test_logs_with_little_or_nothing_in_common(jz, whole):
    renamed = [line.replace(b'"pond": "model.', b'"pond": "other.') for line in lines_of(whole)]
    assert "Only 3 of" in difference(jz, whole, saved(renamed))["detail"]
    unrelated = saved(line.replace(b'"pond": "', b'"pond": "other.') for line in lines_of(whole))
    jz("trace", "diff", whole, unrelated).refuses(2, "no step in common")
    header = saved(lines_of(whole)[:1])
    jz("trace", "diff", header, header).refuses(2, "no step in common")
    jz("trace", "diff", whole, header, "--partial").refuses(2, "no step in common")


@pytest.mark.parametrize("backend", ["tuned", "reference"])
def test_earlier_text_logs_agree_with_new_ones(jz, record, backend):
    for old, tokens in ((STORED / "trace-format-1.jsonl", 1), (OLD_TEXT, 3)):
        new = record("new.jsonl", *TINY, "-n", tokens, "--backend", backend)
        result = jz("trace", "diff", old, new, "--json").json
        assert result["compared"] == 18 * tokens and result["complete"] and result["results_agree"] is None
        assert "logged no results" in result["notes"][0] and jz("trace", "diff", old, old).code == 0


@pytest.mark.parametrize("backend", ["tuned", "reference"])
def test_a_log_of_version_0_2_agrees_with_a_new_one_in_values_and_tokens(jz, record, backend):
    new = record("new.jsonl", *TINY, "-n", 2, "--backend", backend)
    result = jz("trace", "diff", STORED / "trace-0.2.jsonl", new, "--json").json
    assert result["compared"] >= 36 and result["complete"] and result["results_agree"] and not result["differing"]


def test_pictures(jz, record):
    old = saved([gzip.decompress((STORED / "trace-0.1-image.jsonl.gz").read_bytes())], "old.jsonl")
    new = record("new.jsonl", *APPLE)
    assert jz("trace", "diff", old, old, "--json").json["compared"] > 450
    assert jz("trace", "diff", old, new).code == 1  # the old log is of the earlier bundled weights
    cut = saved(line for line in lines_of(old) if b'"vae_decode"' not in line)
    assert "cut short" in difference(jz, cut, cut)["detail"]

    *lines, last = lines_of(new)
    step = json.loads(last)
    (picture,) = step["end"]["pictures"]
    assert picture["shape"][:2] == [128, 128] and len(picture["sha256"]) == 64
    picture["sha256"] = "0" * 64
    rounded_otherwise = saved([*lines, json.dumps(step).encode()])
    assert jz("trace", "diff", new, rounded_otherwise, "--json").json["results_agree"]
    assert "picture 0" in difference(jz, new, rounded_otherwise, "--rtol", 0, "--atol", 0)["detail"]
    picture["stats"]["rms"] += 1
    found = difference(jz, new, saved([*lines, json.dumps(step).encode()]))
    assert found["pond"] == "image" and "picture 0 differ by about 1/255" in found["detail"]


def test_a_picture_from_a_picture_agrees_with_the_log_that_0_1_wrote(jz, record, sd):
    old = saved([gzip.decompress((STORED / "trace-0.1-init.jsonl.gz").read_bytes())], "old.jsonl")
    Image.linear_gradient("L").save("start.png")
    run = ["gen-image", "a", "-m", sd, "--random-weights", "--init", "start.png", "--strength", 0.5]
    new = record("new.jsonl", *run, "--size", "128x128", "--steps", 2, "--guidance", 1, "--seed", 1)
    assert jz("trace", "diff", old, new, "--json").json["compared"] > 400
    masked = record("masked.jsonl", *run, "--mask", "start.png", "--size", "64x64", "--steps", 2, "--guidance", 1)
    assert any(b'"vae_encode"' in line and b'"clean"' in line for line in lines_of(masked))  # which old logs have too


def test_logs_that_are_resaved_or_not_logs(jz, record):
    log = record("a.jsonl", *TINY, "-n", 1).read_bytes()
    resaved = saved([b"\xef\xbb\xbf", log.replace(b"\n", b"\r\n"), b"\r\n"])
    assert jz("trace", "diff", "a.jsonl", resaved).text == jz("trace", "diff", "a.jsonl", "a.jsonl").text
    for content, word in [
        (b"", "not a trace"),
        (b'{"prompt": "x"}\n', "not a trace"),
        (b"\x89PNG\r\n\x1a\n", "not a trace"),
        (log.replace(b'"format": 1', b'"format": 9'), "format 9"),
        (log.replace(b'"writes"', b'"wrongs"', 1), "Line 2"),
    ]:
        jz("trace", "diff", "a.jsonl", saved([content])).refuses(2, word)
    jz("trace", "diff", "a.jsonl", "absent.jsonl").refuses(2, "absent")
    for options, word in (([], "--stats"), (["--dry-run"], "dry run")):
        assert jz("trace", *options, "--log", "b.jsonl", *TINY, "-n", 1).code == 0
        jz("trace", "diff", "b.jsonl", "b.jsonl").refuses(2, word)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, 14_000), st.binary(max_size=3), st.integers(0, 30))
def test_any_damage_gives_a_verdict_or_a_usage_error(jz, at, inserted, removed):
    log = STORED / "trace-format-1.jsonl"
    damaged = saved([log.read_bytes()[:at], inserted, log.read_bytes()[at + removed :]])
    outcome = jz("trace", "diff", log, damaged)
    assert outcome.code in (0, 1) or (outcome.code == 2 and damaged in outcome.stderr)
