"""Loads `jz serve` on loopback, by hand. docs/performance.md has the figures.

usage: check_server.py throughput | endurance [MODEL] [MINUTES]
"""

import json
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from urllib.parse import urlsplit

import psutil

from tests.helpers.processes import JZ

CLIENTS = 16
BUDGET_MB = 2000
SENTENCE = "ponds freeze from the top since ice is lighter than the water under it"


@contextmanager
def serving(model, *options):
    command = [JZ, "serve", "-m", model, "--port", "0", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield psutil.Process(process.pid), urlsplit(process.stdout.readline()).netloc
        finally:
            process.terminate()


def ask(address, body, leaves_after=None):
    """Give the answer's text, or None from a client that leaves after some seconds."""
    with closing(HTTPConnection(address)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body))
        if leaves_after is not None:
            return time.sleep(leaves_after)
        content = connection.getresponse().read().decode()
    if not body.get("stream"):
        return json.loads(content)["choices"][0]["text"]
    *events, last = [line.removeprefix("data: ") for line in content.split("\n") if line]
    assert last == "[DONE]"
    return "".join(json.loads(event)["choices"][0]["text"] for event in events)


def throughput(model="smollm2"):
    """Neither side's time includes loading."""
    rows = [{"prompt": f"{n} reasons why ponds freeze:", "max_tokens": 48, "ignore_eos": True} for n in range(64)]
    command = [JZ, "gen-text", "-m", model, "--raw", "--batch", "-", "--batch-format", "jsonl", "--ordered", "-q"]

    def batch(some):
        start = time.perf_counter()
        lines = subprocess.check_output(command, input="\n".join(map(json.dumps, some)), text=True).splitlines()
        return time.perf_counter() - start, [json.loads(line)["text"] for line in lines]

    with serving(model) as (_, address), ThreadPoolExecutor(CLIENTS) as pool:
        for streams in (False, True, False, True):
            loading, _ = batch([rows[0] | {"max_tokens": 1}] * 2)
            seconds, expected = batch(rows)
            start = time.perf_counter()
            texts = list(pool.map(ask, [address] * len(rows), [row | {"stream": streams} for row in rows]))
            served = time.perf_counter() - start
            assert texts == expected
            print(f"Streams {streams}: {served:.2f} s, against {seconds - loading:.2f} s as a batch", flush=True)


def endurance(model="smollm2", minutes=10):
    """Mix short, long and new prompts. Some clients leave early, and the others must get their lone answers."""
    sizes = [(0, 2), (3, 9), (20, 40), (70, 5), (130, 64), (300, 12), (900, 4)]
    bodies = [{"prompt": "Ponds " * words + "freeze", "max_tokens": n, "ignore_eos": True} for words, n in sizes]
    with serving(model, "--max-memory", f"{BUDGET_MB}MB") as (process, address), ThreadPoolExecutor(CLIENTS) as pool:
        expected = [ask(address, body) for body in bodies]

        def is_right(seed):
            chance = random.Random(seed)
            if chance.random() < 0.2:  # these fill the pool, and push the others' pages out
                prompt = " ".join(chance.choices(SENTENCE.split(), k=chance.choice([5, 50, 200, 600])))
                return ask(address, {"prompt": prompt, "max_tokens": 8, "ignore_eos": True}) != ""
            index = chance.randrange(len(bodies))
            leaves_after = chance.random() / 10 if chance.random() < 1 / 3 else None
            text = ask(address, bodies[index] | {"stream": chance.random() < 0.5}, leaves_after)
            return leaves_after is not None or text == expected[index]

        start = time.monotonic()
        done = 0
        while time.monotonic() - start < 60 * float(minutes):
            assert all(pool.map(is_right, range(done, done + 100)))
            done += 100
            megabytes = process.memory_info().rss / 1e6
            print(f"{time.monotonic() - start:.0f} s, {done} requests: {megabytes:.0f} MB", flush=True)
            assert megabytes <= BUDGET_MB
        time.sleep(1)
        with closing(HTTPConnection(address)) as connection:
            connection.request("GET", "/health")
            assert json.load(connection.getresponse())["queued"] == 0


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
