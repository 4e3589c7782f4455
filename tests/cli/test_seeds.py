"""A seed of -1 is a random one, wherever a seed is taken."""

import json
from pathlib import Path

import jiuzhang_cli
from tests.helpers.processes import results


def are_random(*seeds):
    return min(seeds) > 9 and len(set(seeds)) == len(seeds)


def test_for_text(jz, llama):
    Path("request.json").write_text(json.dumps({"messages": [{"role": "user", "content": "Hi"}], "seed": 4}))
    options = ["-m", llama, "-n", 2, "--temperature", 1, "--seed", -1]
    alone = jz("gen-text", "Hi", *options, "--json").json["seed"]
    over_a_saved_seed = jz("gen-text", "--messages", "request.json", *options, "--json").json["seed"]
    from_python = jiuzhang_cli.load(llama).generate("Hi", max_tokens=2, seed=-1).seed
    assert are_random(alone, over_a_saved_seed, from_python)
    assert jz("chat", *options, stdin=b"Hi\n").code == 0


def test_for_pictures(jz):
    def seed_of(*arguments):
        return jz("gen-image", *arguments, "--json").json["images"][0]["seed"]

    assert seed_of("a frog", "--steps", 1, "--seed", 4, "-o", "frog.png") == 4
    from_python = jiuzhang_cli.load("sticker").draw("a frog", steps=1, seed=-1).seeds[0]
    alone, remade = seed_of("a frog", "--steps", 1, "--seed", -1), seed_of("--from", "frog.png", "--seed", -1)
    assert are_random(alone, remade, from_python)


def test_for_a_batch_and_its_rows(jz, llama):
    Path("rows.csv").write_text("prompt,seed\na,\nb,\nc,-1\n")
    command = ["gen-text", "-m", llama, "-n", 1, "--batch", "rows.csv", "--ordered", "--seed", -1, "-o", "out.jsonl"]
    assert jz(*command).code == jz(*command, "--resume").code == 0
    first, second, own = (row["seed"] for row in results(Path("out.jsonl").read_bytes()))
    assert second == first + 1 and are_random(first, own - 2)
