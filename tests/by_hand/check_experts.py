"""The speed checks for mixtures of experts, which are too large for CI. The weights are random.

python -m tests.by_hand.check_experts mixture|layer FOLDER [ROUNDS]

`mixture` times a small mixture beside a dense model with the same active weights. `layer` times one layer of
HunyuanImage-3.0's size beside transformers', and then in half the memory of its weights. FOLDER keeps the weights
for the next run: 0.9 GB for `mixture`, and 5 GB for `layer`.
"""

import json
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np

import jiuzhang_cli as jz
from jiuzhang_cli import system
from jiuzhang_cli.checkpoints.parts import Part
from jiuzhang_cli.checkpoints.weight_files import TEXT
from jiuzhang_cli.checkpoints.weights import manifest
from jiuzhang_cli.engine.builder import Builder
from jiuzhang_cli.models.attention_rules import Segmented
from jiuzhang_cli.models.decoder import block, rotary
from jiuzhang_cli.models.experts import STACKED_AND_FUSED
from jiuzhang_cli.models.text import Sizes

COMMON = {"head_dim": 128, "vocab_size": 4096, "max_position_embeddings": 4096, "dtype": "bfloat16"}
SMALL = COMMON | {"hidden_size": 1024, "num_hidden_layers": 8, "num_attention_heads": 8, "num_key_value_heads": 4}
MIXTURE = SMALL | {"model_type": "hunyuan_v1_moe", "intermediate_size": 384, "num_experts": 32, "moe_topk": 8}
DENSE = SMALL | {"model_type": "hunyuan_v1_dense", "intermediate_size": (8 + 1) * 384}
LAYER = COMMON | {"model_type": "hunyuan_v1_moe", "hidden_size": 4096, "intermediate_size": 3072, "moe_topk": 8}
LAYER |= {"num_hidden_layers": 1, "num_attention_heads": 32, "num_key_value_heads": 8, "num_experts": 64}
PROMPT_TOKENS = 2000
NEW_TOKENS = 96
IMAGE_TOKENS = 1024
# Every matrix is cut from one pool of random numbers, each this much further in, since drawing them all takes long.
POOL = 1 << 25
SHIFT = 64 * 67


@cache
def pool(width):
    import torch

    reach = (3 / width) ** 0.5
    return torch.empty(POOL).uniform_(-reach, reach, generator=torch.Generator().manual_seed(0)).bfloat16().float()


def drawn(shapes, width):
    """float32 tensors that bfloat16 holds exactly, and that share their memory."""
    import torch

    tensors = {}
    start = 0
    for name, shape in shapes.items():
        if len(shape) == 1:
            tensors[name] = torch.ones(shape)
        else:
            tensors[name] = pool(width).as_strided(shape, (SHIFT, shape[-1], 1)[-len(shape) :], start)
            start += SHIFT * (shape[0] if len(shape) == 3 else 1)
    return tensors


def write(file, tensors):
    """Write a safetensors file, a matrix at a time."""
    import torch

    header = {}
    end = 0
    for name, tensor in tensors.items():
        header[name] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": [end, end + 2 * tensor.numel()]}
        end += 2 * tensor.numel()
    text = json.dumps(header).encode()
    text += b" " * (-(8 + len(text)) % 64)
    with file.with_suffix(".part").open("wb") as out:
        out.write(len(text).to_bytes(8, "little") + text)
        for tensor in tensors.values():
            for matrix in tensor if tensor.ndim == 3 else [tensor]:
                out.write(matrix.bfloat16().view(torch.int16).numpy())
    file.with_suffix(".part").rename(file)


def configured(folder, config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def text_model(folder, config):
    configured(folder, config)
    if not (folder / "model.safetensors").exists():
        plan = jz.load(folder).text.architecture.plan(Sizes(1, 1))
        shapes = {name: spec.shape for name, spec in manifest([plan]).items()}
        tensors = drawn(shapes, config["hidden_size"])
        tensors["model.embed_tokens.weight"] = 32 * tensors["model.embed_tokens.weight"]  # so tokens stay distinct
        write(folder / "model.safetensors", tensors)
    return jz.load(folder)  # a model sees only the files that it was loaded from


def mixture(folder, rounds):
    models = {"mixture": text_model(folder / "mixture", MIXTURE), "dense": text_model(folder / "dense", DENSE)}
    timings = {name: [] for name in models}
    for seed in range(1 + rounds):  # the first round warms up
        ids = np.random.default_rng(seed).integers(0, COMMON["vocab_size"], PROMPT_TOKENS).tolist()
        for name, model in models.items():
            result = model.generate(ids=ids, max_tokens=1 + NEW_TOKENS, ignore_eos=True, no_lookahead=True)
            timings[name] += [result.timings] if seed else []
    ratios = []
    for stage, tokens in (("prefill", PROMPT_TOKENS), ("decode", NEW_TOKENS)):
        ours, dense = (tokens / median(run[stage] for run in runs) for runs in timings.values())
        print(f"{stage}: mixture {ours:.0f} tokens/s, dense {dense:.0f}, {ours / dense:.2f}x")
        ratios.append(ours / dense)
    return min(ratios) >= 0.85


def layer_inputs():
    x = np.random.default_rng(0).standard_normal((1, IMAGE_TOKENS, LAYER["hidden_size"]), np.float32)
    return {"x": x, "positions": np.arange(IMAGE_TOKENS).reshape(1, -1, 1)}


def our_layer(folder, **options):
    """Give a call that runs the layer on one image's tokens, and the FLOPs that it takes."""
    from jiuzhang_cli.backends.cpu.backend import total_flops

    model = jz.load(folder, **options)
    decoder = model.text.architecture
    decoder = replace(decoder, experts=(decoder.experts[0]._replace(storage=STACKED_AND_FUSED),))
    builder = Builder("layer", "text", decoder.dtype)
    x = builder.input("x", 1, IMAGE_TOKENS, decoder.width)
    angles = rotary(builder.root, builder.input("positions", 1, IMAGE_TOKENS, 1, dtype="int64"), decoder)
    one_image = Segmented([(0, IMAGE_TOKENS, 0, True)])
    plan = builder.finish(y=block(builder.root, x, angles, one_image, decoder, 0))
    (weights,) = model.session.weights.load(model.source, [Part(TEXT, [plan], ())], "")
    scheduler = model.session.scheduler
    stage = scheduler.load(plan, weights)
    inputs = layer_inputs()
    return lambda: scheduler.run(stage, **inputs)["y"].numpy(), total_flops(plan, plan.specs)


def their_layer(folder):
    """Give such a call for transformers, in float32, and write the layer's weights."""
    import torch
    from transformers.models.hunyuan_v1_moe import modeling_hunyuan_v1_moe as modeling

    config = modeling.HunYuanMoEV1Config.from_pretrained(
        folder, attn_implementation="sdpa", experts_implementation="grouped_mm"
    )
    with torch.device("meta"):
        layer = modeling.HunYuanMoEV1DecoderLayer(config, 0)
    tensors = drawn({name: weight.shape for name, weight in layer.state_dict().items()}, config.hidden_size)
    layer.load_state_dict(tensors, assign=True)
    if not (folder / "model.safetensors").exists():
        write(folder / "model.safetensors", tensors)
    x, positions = map(torch.from_numpy, layer_inputs().values())
    angles = modeling.HunYuanMoEV1RotaryEmbedding(config)(x, positions[..., 0])
    layer.self_attn.is_causal = False
    return torch.no_grad()(lambda: layer(x, position_embeddings=angles).numpy())


def timed(call):
    start = perf_counter()
    call()
    return perf_counter() - start


def within_budget(folder, budget):
    """Run the layer under a budget. Call this in a process of its own, whose peak is then this run's."""
    import torch  # noqa: F401  (the layer's attention needs it, so the budget must count it)

    run, _ = our_layer(folder, max_memory=budget)
    first = run().copy()
    return first, timed(run), system.peak_resident_bytes()


def layer(folder, rounds):
    import torch

    from jiuzhang_cli.engine.device import Device
    from jiuzhang_cli.inspection.benchmarks.limits import machine_limits

    folder = configured(folder / "layer", LAYER)
    theirs = their_layer(folder)
    ours, flops = our_layer(folder)
    result = ours().copy()
    expected = theirs()
    error = np.abs(result - expected).max() / np.abs(expected).max()
    rate = partial(machine_limits, system.usable_cores(), Device(), torch.float32)
    turns = [(timed(ours), timed(theirs), rate()["flops_per_second"]) for _ in range(rounds)]
    our_seconds, their_seconds, limit = map(median, zip(*turns, strict=True))
    share = flops / our_seconds / limit
    print(f"jz: {our_seconds:.2f} s, {flops / our_seconds / 1e9:.0f} GFLOP/s, {share:.0%} of {limit / 1e9:.0f}")
    print(f"transformers: {their_seconds:.2f} s, {their_seconds / our_seconds:.2f}x, results within {error:.0e}")

    budget = (folder / "model.safetensors").stat().st_size // 2
    with ProcessPoolExecutor(1, get_context("forkserver")) as process:
        streamed, seconds, peak = process.submit(within_budget, folder, budget).result()
    is_same = np.array_equal(streamed, result)
    print(f"within {budget / 1e9:.2f} GB: {seconds:.2f} s, peak {peak / 1e9:.2f} GB, identical: {is_same}")
    return share >= 0.85 and our_seconds < their_seconds and error < 1e-4 and peak <= budget and is_same


if __name__ == "__main__":
    check = {"mixture": mixture, "layer": layer}[sys.argv[1]]
    passed = check(Path(sys.argv[2]), int(sys.argv[3]) if sys.argv[3:] else 3)
    sys.exit(0 if passed else "A target was missed.")
