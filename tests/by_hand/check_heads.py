"""Times a head at real dimensions, on random weights. docs/speculative-decoding.md has the figures.

usage: check_heads.py write FOLDER CONFIG.json
       check_heads.py time FOLDER QUANT [ASSISTANT_FOLDER]
       check_heads.py floor MODEL QUANT DRAFT
       check_heads.py cover VOCABULARY.gguf TEXT_FILE

`write` makes a checkpoint for the published config of a Qwen3.5, a Gemma 4 or an assistant.
`floor` times any drafter that is never right against `--no-lookahead`. With `none` as DRAFT, that is the lookup.
"""

import gc
import json
import os
import sys
import zlib
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import median
from time import perf_counter
from unittest.mock import patch

import numpy as np

import jiuzhang_cli
from jiuzhang_cli.checkpoints.sources.locate import locate
from jiuzhang_cli.checkpoints.weights import manifest
from jiuzhang_cli.families.gemma.assistant import Assistant
from jiuzhang_cli.families.registry import ASSISTANTS
from jiuzhang_cli.models.config import Config
from jiuzhang_cli.models.heads import ORDERING
from jiuzhang_cli.models.text import Sizes, text_architecture
from jiuzhang_cli.text import drafting, heads
from jiuzhang_cli.text.beginning import begin_answer
from jiuzhang_cli.text.decoding import Feed
from jiuzhang_cli.text.engine import TextEngine
from jiuzhang_cli.text.lookahead import SHORTEST_ANSWER
from jiuzhang_cli.text.sizing import lone_sizes

PROMPT_TOKENS = 256
ANSWER_TOKENS = 128
SHORT_PROMPT_TOKENS = 16
TRIALS = 15
# What a head scores at most, and what it would score without that limit.
SCORED_IDS = (heads.MOST_SLICES * heads.SLICE_IDS, 1 << 24)
# A prime, so that no two rows of a matrix are alike.
NOISE = np.random.default_rng(0).standard_normal(1_000_003, np.float32)


def write(folder, config_file):
    """Write the file by hand, a tensor at a time, since a whole model need not fit in memory."""
    text = Path(config_file).read_text()
    config = Config(json.loads(text), config_file)
    tensors = {}
    if config.values["model_type"] in ASSISTANTS:
        assistant = Assistant.read(config)
        plans = assistant.plans(replace(assistant.decoder, sharing_layers=0), Sizes(1, 1))
        tensors[ORDERING] = ("I64", 8, (assistant.decoder.vocabulary,))
    else:
        architecture = text_architecture(config)
        plans = [architecture.plan(Sizes(1, 1)), *architecture.head_plans(Sizes(1, 1))]
    for name, spec in manifest(plans).items():
        is_convolution = name.endswith("conv1d.weight")
        tensors[name] = ("BF16", 2, spec.shape[::-1] if is_convolution else spec.shape)
    header, end = {}, 0
    for name, (dtype, width, shape) in tensors.items():
        start, end = end, end + width * int(np.prod(shape))
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    listed = json.dumps(header).encode()
    listed += b" " * (-(8 + len(listed)) % 64)
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "config.json").write_text(text)
    with Path(folder, "model.safetensors").open("wb") as file:
        file.write(len(listed).to_bytes(8, "little") + listed)
        for name, (_, _, shape) in tensors.items():
            if name.endswith("embed_tokens_per_layer.weight"):  # gigabytes, of which a token reads one row
                file.seek(2 * np.prod(shape), os.SEEK_CUR)
            else:
                file.writelines(random_pieces(name, shape))


def random_pieces(name, shape):
    if name == ORDERING:
        return [np.random.default_rng(0).permutation(shape[0]).data]
    values = NOISE * shape[-1] ** -0.5 if len(shape) > 1 else 0.5 + 0.1 * NOISE
    bits = (np.roll(values, zlib.crc32(name.encode()) % len(NOISE)).view(np.uint32) >> 16).astype(np.uint16)
    repeats, rest = divmod(int(np.prod(shape)), len(bits))
    return [*[bits.data] * repeats, bits[:rest].data]


def begun(model, prompt_tokens=PROMPT_TOKENS, **options):
    """Start a greedy answer that may repeat no token, so that the lookup cannot guess it either."""
    ids = np.random.default_rng(0).integers(model.architecture.vocabulary, size=prompt_tokens).tolist()
    options = {"max_tokens": ANSWER_TOKENS, "ignore_eos": True, "temperature": 0, "repetition_penalty": 100} | options
    answer = begin_answer(model, jiuzhang_cli.TextRequest(ids=tuple(ids), **options))
    engine = TextEngine(model, "model", lone_sizes(answer), bookmarks=False)
    return engine, engine.enqueue(answer)


class Wrong(drafting.Foresight):
    """Keeps a draft model's own confidence in guesses that are made wrong."""

    def choose(self, logits):
        token, confidence = super().choose(logits)
        return token ^ 1, confidence


def time_unguessable(model, prompt_tokens, tokens):
    """Step the two runs in turns, so that both meet the same load. The drafter's loading counts in its run."""
    runs = {
        name: begun(model, prompt_tokens, max_tokens=tokens, no_lookahead=name == "plain")
        for name in ("drafted", "plain")
    }
    seconds = Counter()
    while any(engine.tickets for engine, _ in runs.values()):
        for name, (engine, _) in runs.items():
            start = perf_counter()
            engine.step()
            seconds[name] += perf_counter() - start
    drafted, plain = (ticket.result() for _, ticket in runs.values())
    assert plain.token_ids == drafted.token_ids
    ratio = seconds["plain"] / seconds["drafted"]
    print(f"  {tokens} tokens after {prompt_tokens}: {seconds['plain']:.2f} s, and {ratio:.3f}x as fast with", end=" ")
    print(f"drafts, of which {drafted.accepted} of {drafted.drafted} were accepted")


def time_steps(model):
    """Time each guess just after a pass, when the processor's caches are as cold as they are in use."""
    engine, ticket = begun(model)
    engine.step()
    sequence, vocabulary = ticket.sequence, model.architecture.vocabulary
    ticket.head.probation.allows = lambda: False
    for _ in range(2):  # to leave the start of a page
        engine.step()
    times = defaultdict(list)
    for _ in range(TRIALS):
        for rows, scored in zip((1, 2, 4), (None, *SCORED_IDS), strict=True):
            start = perf_counter()
            engine.decoding.run([Feed(sequence, [0] * rows, wanted=rows, guesses=rows)], "lookahead")
            times[rows].append(perf_counter() - start)
            engine.decoding.pool.settle(sequence, sequence.length)
            if scored:
                with patch.object(heads, "spans_for", lambda *_, scored=scored: ((0, min(scored, vocabulary)),)):
                    start = perf_counter()
                    proposals = ticket.head.propose()
                    next(proposals)  # whose state the last pass left ready
                    middle = perf_counter()
                    next(proposals)
                    times[scored].append(max(middle - start, perf_counter() - middle))
    one = median(times[1])
    cost = {key: median(np.divide(seconds, times[1])) for key, seconds in times.items()}
    print(f"  a pass takes {1000 * one:.1f} ms; of 2 rows, {cost[2]:.2f} passes; of 4 rows, {cost[4]:.2f}")
    for scored in SCORED_IDS:
        even = [break_even(guesses, cost[guesses + 1] + guesses * cost[scored]) for guesses in (1, 3)]
        print(f"  a guess among {min(scored, vocabulary):,} ids takes {cost[scored]:.3f} passes,", end=" ")
        print(f"and breaks even at {even[0]:.0%} for one guess, and {even[1]:.0%} for three")


def break_even(guesses, passes):
    """Find the acceptance at which a step with so many guesses gives as many tokens as it takes passes."""
    acceptances = np.linspace(0, 1, 1001)
    return np.interp(passes, sum(acceptances**count for count in range(guesses + 1)), acceptances)


def warmed(folder, quant, draft):
    gc.disable()  # or a full collection, which takes three passes, would fall to one run or the other
    model = jiuzhang_cli.load(folder, quant=quant, draft=draft).text
    engine, ticket = begun(model, max_tokens=2)
    list(engine.events(ticket))
    return model


def time(folder, quant, draft="auto"):
    time_steps(warmed(folder, quant, draft))


def floor(folder, quant, draft):
    model = warmed(folder, quant, draft)
    with patch.object(drafting, "Foresight", Wrong):
        for lengths in product((SHORT_PROMPT_TOKENS, PROMPT_TOKENS), (SHORTEST_ANSWER, ANSWER_TOKENS)):
            time_unguessable(model, *lengths)


def cover(gguf_file, text_file):
    """Count how often a real text's next token lies in the slices that a head would score."""
    tokenizer = locate(gguf_file, None, None, print).embedded_tokenizer()
    ids = tokenizer.encode(Path(text_file).read_text(), add_special_tokens=False)
    spans = [heads.spans_for(ids[:index], 1 << 24) for index in range(32, len(ids))]
    are_scored = [any(start <= token < end for start, end in own) for token, own in zip(ids[32:], spans, strict=True)]
    scored = np.mean([sum(end - start for start, end in own) for own in spans])
    print(f"{np.mean(are_scored):.1%} of {len(spans):,} tokens are among the ids scored, which average {scored:,.0f}")


if __name__ == "__main__":
    {"write": write, "time": time, "floor": floor, "cover": cover}[sys.argv[1]](*sys.argv[2:])
