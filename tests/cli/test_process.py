"""What only a real process shows: pipes, signals, imports and the kernel cache."""

import json
import os
import pty
import signal
import subprocess

import pytest
from PIL import Image
from tokenizers import Regex, Tokenizer, decoders

from jiuzhang_cli.cli import console
from tests.helpers import checkpoints
from tests.helpers.processes import JZ, PIPES, SAMPLES


def test_first_runs_at_once_share_one_kernel_cache(llama, tmp_path):
    command, environment = (
        [JZ, "gen-text", "池", "-m", llama, "-n", "8"],
        os.environ | {"JZ_CACHE": str(tmp_path), "LANG": "C"},
    )
    firsts = [
        process.communicate() for process in [subprocess.Popen(command, env=environment, **PIPES) for _ in range(2)]
    ]
    later = subprocess.run(command, env=environment, check=True, **PIPES)
    assert any(b"Compiling" in stderr for _, stderr in firsts) and b"Compiling" not in later.stderr
    assert [stdout for stdout, _ in firsts] == [later.stdout] * 2


WRITERS = [
    ["gen-text", "hi"],
    ["gen-text", "--batch", SAMPLES / "prompts.txt", "-n", "2"],
    ["gen-text", "-o", "/dev/stdout", "--batch", SAMPLES / "prompts.txt", "-n", "2"],
    ["gen-image", "a frog", "-o", "-"],
    ["trace", "-v", "gen-text", "hi", "-n", "1"],
    ["mask", "--segments", "text:900", "--format", "bits"],
    ["models"],
]


@pytest.mark.parametrize("arguments", WRITERS, ids=lambda arguments: " ".join(arguments[:2]))
def test_a_closed_pipe_ends_the_run_quietly_and_a_full_disk_with_a_message(llama, arguments):
    reader, writer = os.pipe()
    os.close(reader)
    for stdout, code, message in [(writer, 141, b""), (os.open("/dev/full", os.O_WRONLY), 4, b"No space left")]:
        environment = os.environ | {"JZ_TEXT_MODEL": str(llama)}
        finished = subprocess.run([JZ, *arguments, "-q"], stdout=stdout, stderr=subprocess.PIPE, env=environment)
        os.close(stdout)
        assert (finished.returncode, finished.stderr.count(b"\n")) == (
            code,
            bool(message),
        ) and message in finished.stderr


@pytest.mark.parametrize(("tokens", "code"), [("2", 0), ("0", 2)])
def test_a_closed_stderr_changes_no_exit_code(llama, tokens, code):
    reader, writer = os.pipe()
    os.close(reader)
    command = [JZ, "gen-text", "hi", "-m", llama, "-n", tokens, "--ignore-eos", "--no-stdin"]
    assert subprocess.run(command, stdout=subprocess.DEVNULL, stderr=writer).returncode == code
    os.close(writer)


def test_a_closing_terminal_leaves_no_partial_file(llama, tmp_path):
    command = [JZ, "trace", "-v", "--timeline", "steps.json", "gen-text", "hi", "-m", llama, "--ignore-eos"]
    restore = lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)  # noqa: E731  (under nohup it is ignored)
    with subprocess.Popen([*command, "--no-stdin"], cwd=tmp_path, preexec_fn=restore, **PIPES) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGHUP)
        process.communicate()
    assert (process.returncode, list(tmp_path.iterdir())) == (129, [])


def test_writing_to_dev_stdout_keeps_the_file_behind_it(llama, tmp_path):
    (log := tmp_path / "log").write_text("earlier\n")
    with log.open("a") as stdout:
        subprocess.run([JZ, "gen-text", "hi", "-m", llama, "-n", "3", "-o", "/dev/stdout"], stdout=stdout, check=True)
    assert log.read_bytes().startswith(b"earlier\n") and log.stat().st_size > 9


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_leaves_only_whole_files(qwen, tmp_path, number, code):
    command = [JZ, "gen-image", "x", "-m", qwen, "--size", "32x32", "--count", "9000", "-o", "out.png"]
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731  (background jobs inherit it ignored)
    with subprocess.Popen(command, cwd=tmp_path, preexec_fn=restore, **PIPES) as process:
        assert process.stdout.readline() == b"out-0.png\n"
        process.send_signal(number)
        assert (process.communicate()[1], process.returncode) == (b"", code)
    assert all(file.read_bytes().endswith(b"IEND\xaeB`\x82") for file in tmp_path.iterdir())


def test_a_terminal_is_not_waited_on():
    leader, follower = pty.openpty()
    finished = subprocess.run([JZ, "gen-text"], stdin=follower, timeout=60, **PIPES)
    os.close(leader), os.close(follower)
    assert finished.returncode == 2 and b"PROMPT" in finished.stderr


@pytest.mark.parametrize("options", [[], ["--json"], ["-o", "/dev/stdout"]])
def test_a_model_cannot_steer_a_terminal(own_llama, tmp_path, options):
    """Its every token is a control sequence, here."""
    tokenizer = Tokenizer.from_file(str(own_llama / "tokenizer.json"))
    tokenizer.decoder = decoders.Replace(Regex(".+"), "a\x1b[2J\x9b\x07")
    tokenizer.save(str(own_llama / "tokenizer.json"))
    leader, follower = pty.openpty()
    subprocess.run([JZ, "gen-text", "hi", "-m", own_llama, "-n", "3", "-q", *options], stdout=follower, check=True)
    shown = os.read(leader, 9999).decode()
    os.close(leader), os.close(follower)
    assert "[2J" in shown and not set(shown) & set("\x1b\x9b\x07")


def test_a_pipe_gets_the_text_untouched(capsys):
    console.write("a\x1b[2J\tb\n")
    assert capsys.readouterr().out == "a\x1b[2J\tb\n"


def test_users_text_and_paths_pass_through_every_output_under_the_c_locale(llama, qwen, tmp_path):
    text = "池塘 Việt Nam 🐸 [bold]x[/bold] $a^$ {braces} {{ 7*7 }} %s"
    name = text.replace("/", "")
    (tmp_path / name).mkdir(), (tmp_path / name / name).symlink_to(qwen)
    (tmp_path / "schema.json").write_text(json.dumps({"const": text}))
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": text, "id": text, "output": f"{name}.png"}))

    def run(*arguments):
        environment = os.environ | {"LANG": "C", "LC_ALL": "C"}
        finished = subprocess.run([JZ, *arguments], env=environment, cwd=tmp_path, **PIPES)
        return finished.stdout.decode(), finished.stderr.decode()

    answer = run("gen-text", text, "-m", llama, "--schema", "schema.json", "--json")[0]
    tokenizer = Tokenizer.from_file(str(llama / "tokenizer.json"))
    assert text in answer and text in tokenizer.decode(json.loads(answer)["prompt_ids"])
    drawing = ["gen-image", "-m", f"{name}/{name}", "--size", "32x32", "--steps", "1"]
    assert run(*drawing, "--batch", "rows.jsonl", "-o", name)[0] == f"{name}/{name}.png\n"
    assert text in (tmp_path / name / "results.jsonl").read_text(encoding="utf-8")
    assert Image.open(tmp_path / name / f"{name}.png").text["parameters"].startswith(f"{text}\n")
    summary, stderr = run("trace", "--json", "--plot", f"{name}.svg", *drawing, text)
    assert name in summary and not stderr and name in (tmp_path / f"{name}.svg").read_text(encoding="utf-8")
    assert text in run("gen-text", "hi", "-m", text)[1]


@pytest.mark.parametrize("options", [[], ["--random-weights"], ["--quant", "q8"]])
def test_the_measured_rise_includes_the_weights(tmp_path, options):
    model = checkpoints.llama(tmp_path, hidden_size=1024, intermediate_size=4096, num_attention_heads=4, head_dim=64)
    command = [JZ, "trace", "--json", "gen-text", "-m", model, "--ids", "1,2,3"]
    result = subprocess.run([*command, "--max-tokens", "2", *options], capture_output=True, check=True)
    report = json.loads(result.stdout)
    assert report["measured_bytes"] > 0.85 * report["weight_bytes"]


@pytest.mark.parametrize(
    ("command", "code", "answers"),
    [("chat <&-", 0, False), ("gen-text hi <&- 2>&-", 0, True), ("gen-text hi <&- >&-", 4, False)],
)
def test_a_stream_may_be_closed_from_the_start(jz, llama, command, code, answers):
    expected = jz("gen-text", "hi", "-m", llama, "-n", 3).stdout
    finished = subprocess.run(["sh", "-c", f'"$0" {command} -n 3 -m "$1"', JZ, llama], **PIPES)
    assert (finished.returncode, finished.stdout) == (code, expected if answers else b"")
    assert (b"Cannot write to stdout" in finished.stderr) == (code == 4)
