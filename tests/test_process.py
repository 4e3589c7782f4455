"""What only a real process shows: pipes, signals, imports and the kernel cache."""

import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import checkpoints
import pytest
from processes import JZ, PIPES

from jiuzhang_cli.cli import console
from jiuzhang_cli.cli.manual import pages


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


def test_a_closed_pipe_ends_the_run_quietly(llama):
    reader, writer = os.pipe()
    os.close(reader)
    finished = subprocess.run([JZ, "gen-text", "hi", "-m", llama, "-q"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (finished.returncode, finished.stderr) == (141, b"")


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


def test_text_cannot_steer_a_terminal(monkeypatch, capsys):
    console.write("a\x1b[2J\tb\n")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    console.write("a\x1b[2J\x9b\r\tb\n")
    assert capsys.readouterr().out == "a\x1b[2J\tb\na[2J\tb\n"


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        (["gen-text", "--help"], {"torch", "numba", "numpy"}),
        (["mask", "--segments", "text,img0,target", "-o", "mask.safetensors"], {"torch", "numba", "matplotlib"}),
        (["mask", "--segments", "text,img0,target", "-o", "mask.svg"], {"torch", "numba"}),
        (["gen-image", "a frog"], {"transformers", "diffusers", "huggingface_hub", "numba"}),
        (["trace", "gen-image", "a frog"], {"numba"}),
    ],
)
def test_heavy_imports_wait(arguments, unwanted, tmp_path):
    script = "import sys; from jiuzhang_cli.cli.main import run; assert run(sys.argv[1:]) == 0; print(*sys.modules)"
    finished = subprocess.run([sys.executable, "-c", script, *arguments], cwd=tmp_path, check=True, text=True, **PIPES)
    assert not unwanted & set(finished.stdout.splitlines()[-1].split())


@pytest.mark.parametrize("options", [[], ["--random-weights"], ["--quant", "q8"]])
def test_the_measured_rise_includes_the_weights(tmp_path, options):
    model = checkpoints.llama(tmp_path, hidden_size=1024, intermediate_size=4096, num_attention_heads=4, head_dim=64)
    command = [JZ, "trace", "--json", "gen-text", "-m", model, "--ids", "1,2,3"]
    result = subprocess.run([*command, "--max-tokens", "2", *options], capture_output=True, check=True)
    report = json.loads(result.stdout)
    assert report["measured_bytes"] > 0.85 * report["weight_bytes"]


def test_the_man_pages_are_current():
    folder = Path(__file__).parent.parent / "man"
    assert {file.name: file.read_text(encoding="utf-8") for file in folder.iterdir()} == pages(), "run `make man`"
