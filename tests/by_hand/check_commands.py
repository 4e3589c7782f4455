"""Times whole text commands in turns with a rival, by hand. docs/performance.md has the figures.

usage: check_commands.py peer PROGRAM MODEL.gguf    PROGRAM takes a GGUF file, a prompt's file and a count of tokens
       check_commands.py shared-cores | compiling | lookahead | prompt-cache | score
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median

import jiuzhang_cli
from tests.helpers.processes import JZ

QUESTION = "Why do ponds freeze from the top?"
SCORE_IN_TRANSFORMERS = """
import sys, time, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
start = time.perf_counter()
ids = tokenizer(open(sys.argv[2]).read(), return_tensors="pt").input_ids
with torch.inference_mode():
    print(model(ids, labels=ids).loss.exp().item(), time.perf_counter() - start)
"""


def document(tokens):
    """Write a file with the start of a chapter of Python's own documentation."""
    tokenizer = jiuzhang_cli.load("smollm2").text.tokenizer
    path = Path(f"{tokens}.txt")
    path.write_text(tokenizer.decode(tokenizer.encode(topics["specialnames"])[:tokens]))
    return path


def run(*command, stdin=os.devnull, copies=1):
    """Give the seconds until every copy has ended, and the last one's peak in MB and its stdout."""
    start = time.perf_counter()
    processes = []
    for _ in range(copies):
        with Path(stdin).open() as file, Path("stdout").open("w") as stdout:
            processes.append(subprocess.Popen(map(str, command), stdin=file, stdout=stdout, stderr=subprocess.DEVNULL))
    for process in processes:
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0, command
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6, Path("stdout").read_text(errors="replace")


def compare(title, rounds, ours, theirs):
    """Time the commands in turns, and give their last outputs.

    The ratio is the median of each round's own, after one round that warms the caches.
    """
    pairs = [(ours(), theirs()) for _ in range(rounds + 1)][1:]
    ratio = median(other[0] / own[0] for own, other in pairs)
    sides = [f"{median(run[0] for run in side):.2f} s, {side[-1][1]:.0f} MB" for side in zip(*pairs, strict=True)]
    print(f"{title}: {sides[0]}, against {sides[1]}: {ratio:.2f}x", flush=True)
    return pairs[-1][0][2], pairs[-1][1][2]


def peer(program, gguf):
    Path("short.txt").write_text(QUESTION)
    for prompt, tokens, rounds in [("short.txt", 16, 41), (document(420), 128, 9)]:
        ours = partial(run, JZ, "gen-text", "--raw", "--ignore-eos", "--no-lookahead", "-n", tokens, stdin=prompt)
        compare(f"{prompt}, {tokens} out", rounds, ours, partial(run, START / program, START / gguf, prompt, tokens))


def shared_cores():
    eight = partial(run, JZ, "gen-text", QUESTION, "--ignore-eos", "-n", 32, copies=8)
    compare("Eight at once, against one thread each", 3, eight, partial(eight, "--threads", 1))


def compiling():
    os.environ["JZ_CACHE"] = str(Path("cache").absolute())
    print(f"First run: {run(JZ, 'gen-text', QUESTION, '-n', 16)[0]:.1f} s")


def lookahead():
    text = document(200).read_text()
    prompts = {
        "Copy": ["--raw", f"{text}\n\nHere is the same text again:\n\n{text[:60]}"],
        "Fresh": ["Tell me a story about a heron.", "--temperature", 0.8, "--seed", 1],
    }
    for title, prompt in prompts.items():
        command = partial(run, JZ, "gen-text", "-m", "smollm2-360m", "--ignore-eos", "-n", 160, "--json", *prompt)
        ahead, plain = map(json.loads, compare(title, 2, command, partial(command, "--no-lookahead")))
        assert ahead["token_ids"] == plain["token_ids"]
        print(f"  decoding alone: {plain['timings']['decode'] / ahead['timings']['decode']:.2f}x")


def prompt_cache():
    ask = partial(run, JZ, "gen-text", "-n", 16, "--ignore-eos", stdin=document(4000))
    cached = ["--prompt-cache", "document.cache"]

    def second_question():
        ask("What is this about?", *cached)
        return ask("Name one method.", *cached)

    ours, theirs = compare("A second question", 3, second_question, partial(ask, "Name one method."))
    assert ours == theirs


def score():
    text = document(2000)
    ours = partial(run, JZ, "score", text, "--json")
    theirs = partial(run, sys.executable, "-c", SCORE_IN_TRANSFORMERS, "HuggingFaceTB/SmolLM2-135M-Instruct", text)
    own, other = compare("Scoring 2,000 tokens", 1, ours, theirs)
    perplexity, seconds = map(float, other.split())
    print(f"  perplexity {json.loads(own)['perplexity']:.4f} against {perplexity:.4f}")
    print(f"  after loading: {seconds / json.loads(own)['timings']['score']:.2f}x")


if __name__ == "__main__":
    START = Path.cwd()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        globals()[sys.argv[1].replace("-", "_")](*sys.argv[2:])
