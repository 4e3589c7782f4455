"""--batch: every row once, and each as it would be alone."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from jiuzhang_cli.batches import batch as batch_module
from jiuzhang_cli.batches import lines
from jiuzhang_cli.engine.device import Device
from jiuzhang_cli.engine.scheduler import Scheduler
from tests.helpers import checkpoints
from tests.helpers.budgets import tightest
from tests.helpers.processes import INPUTS, STORED, results

ANSWER = ("prompt_ids", "token_ids", "text", "finish_reason", "seed", "logprobs")


def write_rows(rows, name="rows.jsonl"):
    Path(name).write_text("".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows))
    return name


def answers(found):
    return [{key: result.get(key) for key in ANSWER} for result in found]


@pytest.fixture
def batch(jz, llama):
    return lambda file, *more, model=llama, **options: jz(
        "gen-text", "-m", model, "-n", 4, "--batch", file, *more, **options
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_each_row_is_to_the_last_bit_what_it_is_alone(jz, tmp_path, dtype):
    model, shared = checkpoints.llama(tmp_path / "model", dtype), list(range(10, 310)) * 2
    lengths = [1, 2, 3, 20, 47, 48, 49, 50, 90, 30, 513, 514, 530, 60, 5, 90, 90, 200, 48, 21, 22, 23]
    rows = [
        {"ids": [*shared[: length - 1], 7 + n % 3], "max_tokens": 1 + n * 5 % 13, "temperature": n % 3}
        for n, length in enumerate(lengths)
    ]
    found = results(jz("gen-text", "-m", model, "--batch", write_rows(rows), "--seed", 5, "--logprobs", 2).text)
    alone = [
        jz(
            "gen-text",
            "-m",
            model,
            "--json",
            "--logprobs",
            2,
            "--seed",
            5 + n,
            *(f"--{k.replace('_', '-')}={v}" for k, v in row.items()),
        ).json
        for n, row in enumerate(rows)
    ]
    assert answers(found) == answers(alone) and sum(result["shared_tokens"] for result in found) > 1000


def test_rows_decode_together_on_one_load_and_a_prefix_is_computed_once(batch, monkeypatch):
    runs, run, loads, load = [], Scheduler.run, [], Scheduler.load
    monkeypatch.setattr(
        Scheduler, "run", lambda s, stage, **i: runs.append((i["ids"].size, len(i["rows"]))) or run(s, stage, **i)
    )
    monkeypatch.setattr(Scheduler, "load", lambda s, plan, *more: loads.append(plan) or load(s, plan, *more))
    rows = [{"ids": [9] * 100 + [20 + n, 3, 4], "max_tokens": 20 if n == 0 else 3} for n in range(40)]
    order = [json.loads(line)["index"] for line in batch(write_rows(rows), "--ignore-eos").text.splitlines()]
    # A page is shared once it is full or its row has ended, so the first few rows each read the prefix's last one.
    own_tokens = 40 * 3 + 19 + 39 * 2
    assert 100 <= sum(tokens for tokens, _ in runs) - own_tokens <= 100 + 3 * 36 and len(loads) == 1
    assert max(rows for _, rows in runs) == 4 and len(runs) == 42 and order.index(0) > 10


def test_a_row_takes_any_option_of_a_request(jz, batch, llama):
    chat, schema = [{"role": "user", "content": "hi"}], {"enum": ["a", "b"]}
    Path("chat.json").write_text(json.dumps(chat)), Path("schema.json").write_text(json.dumps(schema))
    pairs = [
        (
            {"prompt": "hi", "system": "Be brief", "max-tokens": 2.0, "id": {"k": 1}},
            ["hi", "--system", "Be brief", "-n", 2],
        ),
        (
            {"messages": chat, "template_arg": {"hurry": True}},
            ["--messages", "chat.json", "--template-arg", "hurry=true"],
        ),
        (
            {"messages": "chat.json", "schema": schema, "max_tokens": 9, "n": 1},
            ["hi", "--schema", "schema.json", "-n", 9],
        ),
        ({"prompt": "hi", "raw": True, "stop": "e", "top_k": None}, ["hi", "--raw", "--stop", "e"]),
        ({"prompt": 42, "top_p": "0.9", "stop": ["a", "b"]}, ["42", "--top-p", 0.9, "--stop", "a", "--stop", "b"]),
    ]
    found = results(batch(write_rows([row | {"seed": 3} for row, _ in pairs])).text)
    alone = [jz("gen-text", "-m", llama, "-n", 4, "--json", "--seed", 3, *options).json for _, options in pairs]
    assert answers(found) == answers(alone) and found[0]["id"] == {"k": 1}


BAD_ROWS = {
    "{not json": "JSON",
    '"a string"': "object",
    "{}": "empty",
    '{"promt": "x"}': "Did you mean prompt",
    '{"prompt": "x", "model": "other"}': "model",
    '{"prompt": "x", "temperature": NaN}': "temperature",
    '{"prompt": "x", "max_tokens": 1.5}': "max_tokens",
    '{"prompt": "x", "max_tokens": true}': "true",
    '{"prompt": "x", "raw": "perhaps"}': "raw",
    '{"prompt": ["x"]}': "prompt",
    '{"prompt": "x", "id": 1e999}': "JSON",
    '{"prompt": "\\ud800"}': "UTF-8",
    '{"prompt": "x", "ids": [1]}': "together",
    '{"ids": [99999]}': "vocabulary",
    '{"messages": "-"}': "Cannot read",
    '{"prompt": "x", "schema": {"type": "string", "minLength": 50}}': "cut short",
    json.dumps({"prompt": "池" * 900}): "context",
    '{"prompt": "Say hi", "n": 3}': "several answers",
    '{"prompt": "x", "max_tokens": 1, "max-tokens": 2}': "twice",
    json.dumps({"prompt": "a", "template_arg": "hurry=" + "[" * 5000}): "nested",
    '{"prompt": "a", "id": ' + "[" * 900 + "]" * 900 + "}": "nested",
    "x" * 9001: "longer",
}


def test_a_bad_row_gets_an_error_with_its_line_and_the_rest_run(batch, monkeypatch):
    monkeypatch.setattr(lines, "LONGEST_LINE", 9000)
    outcome = batch(write_rows(["", {"prompt": "first"}, *BAD_ROWS, {"prompt": "last"}]))
    first, *bad, last = results(outcome.stdout)
    assert outcome.code == 1 and f"{len(bad)} of" in outcome.stderr
    alone = results(batch(write_rows([{"prompt": "first"}, {"prompt": "last"}])).text)
    assert [first["token_ids"], last["token_ids"]] == [result["token_ids"] for result in alone]
    for number, (result, word) in enumerate(zip(bad, BAD_ROWS.values(), strict=True), 3):
        assert result["line"] == number and result["error"].startswith(f"Line {number}: ") and word in result["error"]


def test_a_row_of_nan_spoils_no_other(batch, own_llama):
    good = [{"ids": [5, 6, 7 + n], "seed": 1} for n in range(20)]
    expected = answers(results(batch(write_rows(good)).text))
    checkpoints.edit_weights(
        own_llama / "model.safetensors", lambda w: w["model.embed_tokens.weight"][4].fill_(torch.nan)
    )
    bad, *rest = results(batch(write_rows([{"ids": [5, 6, 4, 4, 4]}, *good]), model=own_llama).stdout)
    assert "NaN" in bad["error"] and answers(rest) == expected


def test_a_tight_budget_takes_fewer_slots_and_fails_only_the_row_that_cannot_fit(batch, monkeypatch):
    rows = write_rows([{"prompt": "a"}, {"prompt": "b", "max_tokens": 1100}, *[{"prompt": "c"}] * 14])
    free = results(batch(rows, "--seed", 1).text)
    monkeypatch.setattr(Device, "used_bytes", lambda _: 0)
    monkeypatch.setattr(Device, "reserve_bytes", 0)
    tight = results(batch(rows, "--seed", 1, "--max-memory", "0.9MB").stdout)
    assert "memory" in tight.pop(1)["error"] and answers(tight) == answers([free[0], *free[2:]])
    batch(rows, "--max-memory", "1kB").refuses(4, "needs")


def test_rows_that_each_just_fit_are_still_as_alone(batch, small_scale):
    rows = write_rows([{"ids": [5, 6, 7], "max_tokens": 520}, {"ids": list(range(10, 70))}])
    options = ["--seed", 1, "--ignore-eos", "--logprobs", 2]
    assert answers(results(batch(rows, *options, "--max-memory", "1MB").text)) == answers(
        results(batch(rows, *options).text)
    )


def test_a_resume_notices_a_change_in_a_shard_of_any_name(batch, own_llama):
    shard = (own_llama / "model.safetensors").rename(own_llama / "part-1.safetensors")
    index = {"weight_map": {"lm_head.weight": shard.name}}
    (own_llama / "model.safetensors.index.json").write_text(json.dumps(index))
    command = [write_rows([{"prompt": "a"}]), "-o", "out.jsonl", "--resume"]
    assert batch(*command, model=own_llama).code == 0
    checkpoints.edit_weights(shard, lambda w: w["lm_head.weight"].neg_())
    batch(*command, model=own_llama).refuses(2, "the model")


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(
        st.tuples(st.sampled_from(["a", "池 🐸", "{x}\u2028[b]", "{a: 1}", "-"]), st.sampled_from(["", " ", "\t"])),
        min_size=1,
        max_size=4,
    ),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig"]),
    st.booleans(),
)
def test_a_file_as_people_save_it_reads_as_a_clean_one(batch, rows, newline, encoding, piped):
    saved = newline.join(line for prompt, blank in rows for line in (blank, prompt)).encode(encoding)
    Path("saved.txt").write_bytes(saved)
    found = batch("-" if piped else "saved.txt", "--seed", 1, stdin=saved).text
    clean = batch(write_rows([{"prompt": prompt} for prompt, _ in rows]), "--seed", 1).text
    assert answers(results(found)) == answers(results(clean))


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_wide_encoding_is_named(batch, encoding):
    batch("-", stdin="café\n".encode(encoding)).refuses(2, encoding[:6].upper(), "UTF-8")


def test_a_legacy_encoding_or_json_from_a_pipe_fails_its_row(batch):
    piped = 'café\n{"prompt": "x"}\nplain'.encode("cp1252")
    legacy, unclear, plain = results(batch("-", stdin=piped).stdout)
    assert "Windows-1252" in legacy["error"] and "--batch-format" in unclear["error"] and "error" not in plain
    assert batch("-", "--batch-format", "jsonl", stdin=b'{"prompt": "x"}').code == 0


@pytest.mark.parametrize("name", ["rows-part_aa", "rows.txt", "x.jsonl.bak"])
def test_json_rows_under_another_name_are_not_prompts(batch, name):
    rows = (INPUTS / "rows-part_aa").read_bytes()
    Path(name).write_bytes(rows)
    outcome = batch(name)
    assert (outcome.code, outcome.stdout) == (1, batch("-", stdin=rows).stdout) and "--batch-format" in outcome.stderr
    assert batch(name, "--batch-format", "text").code == batch(name, "--batch-format", "jsonl").code == 0


def test_a_resume_runs_failed_rows_again(batch):
    command = [write_rows([{"prompt": "a"}, {"messages": "late.json"}, {"prompt": "c"}]), "-o", "out.jsonl", "--resume"]
    assert batch(*command).code == batch(*command).code == 1
    first, failed, last = results(Path("out.jsonl").read_bytes())
    Path("late.json").write_text('[{"role": "user", "content": "b"}]')
    assert "2 of them earlier" in batch(*command).stderr
    kept_first, mended, kept_last = results(Path("out.jsonl").read_bytes())
    assert (kept_first, kept_last) == (first, last) and "error" in failed and mended["seed"] == first["seed"] + 1


def test_the_closing_note_counts_the_cut_answers(batch):
    rows = write_rows([{"prompt": "a"}, {"prompt": "b"}, {"prompt": "c", "schema": {"const": 1}}])
    for _ in range(2):
        assert "cut by -n or the model's context: 2 of 3" in batch(rows, "-o", "out.jsonl", "--resume").stderr


def test_a_resume_takes_another_spelling_of_the_same_options(batch):
    command = [write_rows([{"prompt": "a"}]), "-o", "out.jsonl", "--resume", "--template-arg", "hurry=true"]
    assert batch(*command, "-n", 512, "--stop", "a").code == 0
    stored = {"--template-arg": ["hurry=True"], "--stop": ["a"], "--batch-format": "jsonl"}  # as format 1 first had it
    checkpoints.edit_json(Path("out.jsonl.settings.json"), options=stored)
    assert "1 of them earlier" in batch(*command, "-n", 512, "--stop", "a").stderr


@pytest.mark.parametrize(
    ("arguments", "word"),
    [
        (["gen-text", "hi", "--batch", "rows.txt"], "PROMPT"),
        (["gen-text", "hi", "--resume"], "--batch"),
        (["gen-text", "hi", "--ray", "local"], "--batch"),
        (["gen-text", "--batch", "rows.txt", "--resume"], "-o"),
        (["gen-text", "--batch", "rows.txt", "--ray", "nowhere"], "HOST:PORT"),
        (["gen-text", "--batch", "absent.txt"], "absent.txt"),
        (["gen-text", "--batch", "rows.json"], "--batch-format"),
        (["gen-text", "--batch", "-"], "no rows"),
        (["gen-text", "--batch", "rows.txt", "-o", "rows.txt"], "also an input"),
        (["gen-text", "--batch", "rows.txt", "-o", "rows.txt", "--resume"], "also an input"),
        (["gen-text", "--batch", "rows.txt", "--logprobs", 9999], "vocabulary"),
        (["trace", "gen-text", "--batch", "rows.txt"], "trace"),
        (["gen-image", "--batch", "rows.txt"], "folder"),
        (["gen-image", "--batch", "rows.txt", "-o", "out.png"], "folder"),
        (["gen-image", "--batch", "rows.txt", "-o", "rows.txt"], "folder"),
        (["gen-image", "--batch", "rows.txt", "-o", "out", "--size", "64x64"], "128x128"),
        (["gen-image"], "PROMPT"),
        (["gen-text", "--batch", "rows.jsonl.txt"], "--batch-format"),
    ],
)
def test_refusals_leave_nothing(jz, llama, monkeypatch, arguments, word):
    monkeypatch.setenv("JZ_TEXT_MODEL", str(llama))
    Path("rows.txt").write_text("a frog")
    jz(*arguments).refuses(2, word)
    assert [file.read_text() for file in Path().iterdir()] == ["a frog"]


def test_a_bad_command_line_is_not_blamed_on_json_rows_unless_one_mends_it(jz, batch):
    rows = write_rows([{"prompt": "a frog"}, {"prompt": "xyzzy", "steps": 1}])
    jz("gen-image", "--batch", rows, "-o", "out", "--size", "banana").refuses(2, "WIDTHxHEIGHT")
    batch(rows, "--temperature", 0, "--top-k", 5).refuses(2, "--top-k")
    assert not Path("out").exists() and batch(write_rows([{"prompt": "a", "temperature": 0}]), "--top-p", 0.5).code == 0
    rows = write_rows([{"prompt": "a frog"}, {"prompt": "xyzzy", "steps": 1, "guidance": 2}])
    outcome = jz("gen-image", "--batch", rows, "-o", "out", "--negative", "blur")
    assert (outcome.code, outcome.stdout) == (1, b"out/00001.png\n") and "Line 2: The model knew none" in outcome.stderr


def test_a_batch_with_no_results_yet_starts_anew_under_other_options(batch):
    command = [write_rows([{"prompt": "a"}]), "-o", "out.jsonl", "--resume"]
    batch(*command, "--max-memory", "1kB").refuses(4, "smaller model")
    assert batch(*command, "-n", 1).code == 0


def test_a_cut_anywhere_in_the_results_is_mended_with_the_stored_seed(batch):
    command = [
        write_rows([{"prompt": "池"}, "bad", {"prompt": "b"}, {"prompt": "c"}]),
        "--temperature",
        1,
        "-o",
        "out.jsonl",
    ]
    assert batch(*command).code == 1
    whole = Path("out.jsonl").read_bytes()
    for cut in [*range(0, len(whole), 173), whole.index(b"\n"), len(whole) - 1, len(whole)]:
        Path("out.jsonl").write_bytes(whole[:cut])
        assert batch(*command, "--resume").code == 1
        assert answers(results(Path("out.jsonl").read_bytes())) == answers(results(whole))


def test_resume_refuses_what_changed_and_takes_what_does_not_matter(batch, own_llama, tmp_path):
    def resumed(*more, model=own_llama):
        return batch("rows.txt", "-o", "out.jsonl", "--resume", "--schema", "schema.json", "-n", 9, *more, model=model)

    Path("rows.txt").write_text("a\nb\n"), Path("schema.json").write_text('{"enum": [1]}')
    assert resumed("--seed", 4).code == 0
    before = Path("out.jsonl").read_bytes()
    Path("rows.txt").write_bytes(b"\xef\xbb\xbfa\r\n\r\nb")
    assert (
        resumed("--threads", 1, "--max-memory", "9GB", model=shutil.copytree(own_llama, tmp_path / "moved")).code == 0
    )
    for options, word in [
        (["--seed", 0], "--seed"),
        (["--temperature", 0], "--temperature"),
        (["--backend=reference"], "--backend"),
    ]:
        resumed(*options).refuses(2, word)
    Path("out.jsonl").write_bytes(before * 2)
    resumed().refuses(2, "Line 3", "repeats")
    Path("out.jsonl").write_bytes(before)
    Path("rows.txt").write_text("a\nc\n"), Path("schema.json").write_text('{"enum": [2]}')
    checkpoints.edit_weights(own_llama / "model.safetensors", lambda w: w["model.norm.weight"][:1].zero_())
    resumed().refuses(2, "the input", "the model", "--schema")
    Path("out.jsonl.settings.json").write_text("[]")
    resumed().refuses(2, "damaged")
    assert Path("out.jsonl").read_bytes() == before


def test_a_stored_batch_of_format_1_resumes(jz):
    shutil.copytree(STORED / "batch-format-1", ".", dirs_exist_ok=True)
    command = ["gen-text", "-m", STORED / "tiny", "--random-weights", "--batch", "rows.jsonl", "-n", 3]
    assert "1 of them earlier" in jz(*command, "-o", "results.jsonl", "--resume").stderr
    assert [result["seed"] for result in results(Path("results.jsonl").read_bytes())] == [11, 12]


def test_a_batch_that_version_0_2_stored_resumes_to_its_own_answers(jz):
    shutil.copytree(STORED / "batch-0.2", ".", dirs_exist_ok=True)
    whole = Path("results.jsonl").read_bytes()
    Path("results.jsonl").write_bytes(whole.splitlines(keepends=True)[0])
    command = ["gen-text", "-m", STORED / "tiny", "--random-weights", "--batch", "rows.jsonl", "-n", 3]
    assert "1 of them earlier" in jz(*command, "-o", "results.jsonl", "--resume").stderr
    resumed = results(Path("results.jsonl").read_bytes())
    assert [row["token_ids"] for row in resumed] == [row["token_ids"] for row in results(whole)]


def test_pictures_are_as_alone_and_named_safely(jz, qwen):
    Image.linear_gradient("L").save("in.png")
    common = ["gen-image", "-m", qwen, "--size", "32x32", "--steps", 2]
    rows = [
        {"prompt": "a"},
        {"prompt": "a"},
        {"prompt": "b", "image": "in.png", "image_size": 32, "output": "池 b.webp"},
    ]
    rows += [{"prompt": "c", "count": 2, "seed": 0}, {"prompt": "x", "size": "33x33"}]
    rows += [{"prompt": "x", "output": name} for name in ("../up.png", "池 B.webp", "00000.png", "results.jsonl")]
    outcome = jz(*common, "--batch", write_rows(rows), "-o", "my/out", "--seed", 7)
    names = ["00000.png", "00001.png", "池 b.webp", "00003-0.png", "00003-1.png"]
    assert outcome.code == 1 and outcome.stdout.decode().splitlines() == [f"my/out/{name}" for name in names]
    assert ["error" in result for result in results(Path("my/out/results.jsonl").read_bytes())] == [False] * 4 + [
        True
    ] * 5
    assert len(list(Path("my").rglob("*.*"))) == len(names) + 2
    lone = [["a", "--seed", 8], ["b", "--seed", 9, "--image", "in.png", "--image-size", 32], ["c", "--seed", 1]]
    for name, options in zip([names[1], names[2], names[4]], lone, strict=True):
        assert jz(*common, *options, "-o", name).code == 0
        assert Path(name).read_bytes() == Path("my/out", name).read_bytes()


def test_a_new_batch_replaces_no_picture_and_a_broken_model_fails_no_row(jz, own_qwen):
    command = ["gen-image", "-m", own_qwen, "--size", "32x32", "-o", ".", "--batch", write_rows(["a", "b"], "rows.txt")]
    Path("00001.png").write_text("mine")
    for more in ([], ["--resume"], ["--resume"]):
        jz(*command, *more).refuses(2, "00001.png")
    Path("00001.png").unlink()
    for rows in ("rows.txt", write_rows([{"prompt": "a", "size": "96x96"}])):
        jz(*command[:-1], rows, "--max-memory", "1MB").refuses(4, "needs")
    (own_qwen / "vae/diffusion_pytorch_model.safetensors").unlink()
    jz(*command).refuses(3, "vae")
    assert not Path("results.jsonl").read_bytes()


def test_a_prompt_too_long_for_the_memory_fails_only_its_row(jz, qwen, small_scale):
    command = ["gen-image", "-m", qwen, "--size", "32x32", "--steps", 1]
    budget = tightest(jz, *command, "pond " * 200)
    rows = write_rows(["a", "pond " * 1500, "b"], "rows.txt")
    assert jz(*command, "--batch", rows, "-o", "out", *budget).code == 1
    errors = [result.get("error", "") for result in results(Path("out/results.jsonl").read_bytes())]
    assert ["needs" in error for error in errors] == [False, True, False], errors


def test_the_command_lines_pictures_are_read_once_for_all_rows(jz, sd, monkeypatch):
    Image.new("RGB", (32, 32), "red").save("start.png")
    write_whole = batch_module.write_whole

    def write_and_repaint(*arguments, **options):
        write_whole(*arguments, **options)
        Image.new("RGB", (32, 32), "blue").save("start.png")

    monkeypatch.setattr(batch_module, "write_whole", write_and_repaint)
    rows = write_rows([{"prompt": "a pond", "seed": 1}] * 2)
    assert jz("gen-image", "-m", sd, "--batch", rows, "-o", "out", "--init", "start.png", "--steps", 2).code == 0
    assert Path("out/00000.png").read_bytes() == Path("out/00001.png").read_bytes()
