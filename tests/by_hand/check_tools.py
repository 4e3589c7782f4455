"""What tool calls cost: in decoding speed while a call is bound, and in the wait for the first token.

    python -m tests.by_hand.check_tools MODEL TEMPLATE

Each figure compares a request that has twenty tools with one that gives the same prompt as ids, and so binds nothing.
The prompt is cached for both, which leaves just what the tools add to its prefill.
"""

import json
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from statistics import median
from time import perf_counter

import jiuzhang_cli
from jiuzhang_cli.text.events import Token
from jiuzhang_cli.text.schemas import guard

MOST_SLOWDOWN = 0.10
MOST_SECONDS = 0.3
ROUNDS = 3
TOKENS = 64
QUESTION = "Create a note titled Ponds, whose text explains in five sentences why ponds freeze from the top."


def tool(verb, noun):
    properties = {
        "title": {"type": "string"},
        "text": {"type": "string"},
        f"{noun}_priority": {"type": "integer", "minimum": 1, "maximum": len(verb + noun)},
        "labels": {"type": "array", "items": {"enum": ["home", "work", noun]}},
    }
    schema = {"type": "object", "properties": properties, "required": ["title", "text"]}
    return {"name": f"{verb}_{noun}", "description": f"{verb.title()} a {noun}.", "parameters": schema}


TOOLS = [
    tool(verb, noun)
    for verb in ("create", "update", "share", "archive")
    for noun in ("note", "task", "event", "ticket", "letter")
]


def prompt_ids(name, template):
    model = jiuzhang_cli.load(name, chat_template=template)
    return model.text.prompt_ids(jiuzhang_cli.TextRequest(prompt=QUESTION, tools=TOOLS))


def first_token_seconds(model, **request):
    start = perf_counter()
    next(event for event in model.events(**request) if isinstance(event, Token))
    return perf_counter() - start


def token_seconds(result):
    return result.timings["decode"] / (len(result.token_ids) - 1)


def main(name, template):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:  # so that nothing here has met a tool yet
        ids = pool.submit(prompt_ids, name, template).result()
    model = jiuzhang_cli.load(name, chat_template=template, draft="none")
    plain = {"ids": ids, "no_lookahead": True, "max_tokens": TOKENS, "ignore_eos": True}
    called = {"prompt": QUESTION, "tools": TOOLS, "no_lookahead": True, "max_tokens": TOKENS, "allow_cut": True}
    print(f"The prefill of {len(ids):,} tokens takes {first_token_seconds(model, **plain):.1f} s.")
    base = median(first_token_seconds(model, **plain) for _ in range(ROUNDS))

    def added(choice, forget=False):
        if forget:
            model.text.schema_compiler.kept.cache_clear()
            guard._is_slow.cache_clear()
        return first_token_seconds(model, **called, tool_choice=choice) - base

    waits = {"required, a process's first request": added("required")}  # `auto` does only some of the same work
    for choice in ("auto", "required"):
        waits[f"{choice}, new tools"] = median(added(choice, forget=True) for _ in range(ROUNDS))
        waits[f"{choice}, the same tools again"] = median(added(choice) for _ in range(ROUNDS))
    for case, seconds in waits.items():
        print(f"{seconds:6.3f} s more before the first token: {case}")

    pairs = [(model.generate(**called, tool_choice="required"), model.generate(**plain)) for _ in range(ROUNDS)]
    bound, free = (median(map(token_seconds, results)) for results in zip(*pairs, strict=True))
    print(json.dumps(model.text.tokenizer.decode(pairs[0][0].token_ids)))
    print(f"A bound token takes {bound * 1000:.1f} ms, and a free one {free * 1000:.1f} ms: {bound / free - 1:+.1%}.")
    return bound / free - 1 < MOST_SLOWDOWN and max(waits.values()) < MOST_SECONDS


if __name__ == "__main__":
    sys.exit(0 if main(*sys.argv[1:]) else 1)
