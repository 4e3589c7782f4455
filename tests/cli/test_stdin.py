"""Text on stdin joins the prompt, or is left alone for a stated reason. It is never dropped unnoticed."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from tests.helpers.processes import JZ, PIPES

NOTE = b"The meeting moved to Thursday.\n"


@pytest.fixture
def prompt_of(jz, llama):
    def run(*arguments, **options):
        ids = jz("gen-text", "-m", llama, "-n", 1, "--json", *arguments, **options).json["prompt_ids"]
        return Tokenizer.from_file(str(llama / "tokenizer.json")).decode(ids, False)

    return run


def pipe_holding(content):
    reader, writer = os.pipe()
    os.write(writer, content)
    os.close(writer)
    return os.fdopen(reader, "rb")


@pytest.mark.parametrize("source", [pipe_holding, bytes], ids=["pipe", "file"])
def test_stdin_comes_before_the_prompt(jz, llama, prompt_of, source):
    assert prompt_of("Sum up.", stdin=source(NOTE)) == prompt_of("The meeting moved to Thursday.\n\nSum up.")
    assert "Read 30 characters" in jz("gen-text", "x", "-m", llama, "-n", 1, stdin=source(NOTE)).stderr


def test_stdin_and_the_prompt_are_one_more_turn_after_the_messages(prompt_of):
    Path("chat.json").write_text(json.dumps([{"role": "user", "content": "A"}, {"role": "assistant", "content": "B"}]))
    earlier = prompt_of("--messages", "chat.json") + "<|im_end|>\n"
    assert prompt_of("--messages", "chat.json", "D", stdin=b"C") == earlier + prompt_of("C\n\nD")
    assert prompt_of("--messages", "chat.json", stdin=b"C") == earlier + prompt_of("C")
    assert prompt_of("--messages", "-", "D", stdin=Path("chat.json").read_bytes()) == earlier + prompt_of("D")


def test_what_leaves_stdin_alone(prompt_of):
    plain = prompt_of("hi")
    assert prompt_of("hi", "--no-stdin", stdin=NOTE) == prompt_of("hi", stdin=b" \n") == plain
    Path("lines.txt").write_bytes(b"one\ntwo\n")
    with Path("lines.txt").open("rb", buffering=0) as loop:
        loop.readline()
        assert prompt_of("hi", stdin=os.fdopen(os.dup(loop.fileno()), "rb")) == plain
        assert loop.read() == b"two\n"


def test_stdin_that_cannot_join_is_refused(jz, llama):
    jz("gen-text", "-m", llama, "--ids", "1,2", stdin=NOTE).refuses(2, "--ids", "--no-stdin")
    jz("gen-text", "-m", llama, "--no-stdin", stdin=NOTE).refuses(2, "PROMPT")
    jz("gen-text", "-m", llama, "--schema", "-", stdin=b'{"enum": [1]}').refuses(2, "PROMPT")


@pytest.mark.parametrize(("late", "code"), [(b"", 0), (NOTE, 2)])
def test_a_silent_pipe_is_left_and_late_text_fails_the_run(llama, tmp_path, late, code):
    output = tmp_path / "answer.txt"
    script = "import jiuzhang_cli.cli.stdin as s, jiuzhang_cli.cli.main as m; s.SILENT_SECONDS = 0.1; m.main()"
    command = [Path(JZ).with_name("python"), "-c", script, "gen-text", "hi", "-m", llama, "--ignore-eos", "-o", output]
    with subprocess.Popen(command, stdin=subprocess.PIPE, **PIPES) as process:
        assert b"--no-stdin" in process.stderr.readline()
        process.stdin.write(late)
        process.stdin.flush()
        assert process.wait(timeout=120) == code
    assert output.exists() == (code == 0)


@pytest.mark.parametrize("other", ["--batch", "--messages", "--tools"])
def test_stdin_is_one_input_at_most(jz, llama, other):
    prompt = ["hi"] if other == "--tools" else []
    piped = b"[]" if other == "--tools" else b'{"enum": [1]}'
    jz("gen-text", *prompt, "-m", llama, "--schema", "-", other, "-", stdin=piped).refuses(2, "Only one input")
