"""The self-check: small plans run on a GPU, through its backend, and on the CPU's reference backend, and must agree.

A fault in a driver, or in Torch's support for it, can give wrong numbers and no error. The verdict is kept for each
device, driver and version.
"""

import json
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jiuzhang_cli import __version__
from jiuzhang_cli.backends.gpu.backend import GpuBackend
from jiuzhang_cli.backends.reference.backend import ReferenceBackend
from jiuzhang_cli.engine.buffers import WHOLE, Buffer, Piece
from jiuzhang_cli.engine.builder import Builder, Scope, Value, call
from jiuzhang_cli.engine.device import Device
from jiuzhang_cli.engine.plan import Plan, Spec
from jiuzhang_cli.engine.scheduler import Scheduler
from jiuzhang_cli.engine.states import FIRST_STATE, PAGE_TOKENS
from jiuzhang_cli.errors import RunError
from jiuzhang_cli.files import write_whole
from jiuzhang_cli.machines.blocks import OWN_BLOCKS
from jiuzhang_cli.machines.packing import TILE_ROWS, packed_spec
from jiuzhang_cli.system import cache_folder

if TYPE_CHECKING:
    from jiuzhang_cli.backends.gpu.devices import Gpu

DOMAIN = "self_check"
WIDTH = 64
HEAD_WIDTH = 16
KEY_HEADS = 2
PAGES = 3
# The largest error that is allowed in each type, as a share of the largest value. Rounding alone stays well below.
TOLERANCES = {"float32": 2e-3, "float16": 1e-2, "bfloat16": 6e-2}

Inputs = dict[str, np.ndarray]


class Trial(NamedTuple):
    """A plan, which is named by its stage, and the inputs of its runs."""

    plan: Plan
    runs: Sequence[Inputs]


def disagreement(device: Device) -> str | None:
    """Say what the device gets wrong, or return None if it agrees with the CPU in every type that it has."""
    dtypes = [dtype for dtype in TOLERANCES if device.supports(dtype)]
    for trial in trials():
        expected = _outputs(Scheduler(ReferenceBackend(), device=Device(device.threads)), trial)
        for dtype in dtypes:
            found = _outputs(Scheduler(GpuBackend({DOMAIN: dtype}), device=device), trial)
            error = np.max([np.abs(a - b).max() / np.abs(b).max() for a, b in zip(found, expected, strict=True)])
            if np.isnan(error):
                return f"its results for {trial.plan.stage} in {dtype} are not numbers"
            if error > TOLERANCES[dtype]:
                return f"its results for {trial.plan.stage} in {dtype} differ from the CPU's by {error:.1%}"
    return None


def _outputs(scheduler: Scheduler, trial: Trial) -> list[np.ndarray]:
    stage = scheduler.load(trial.plan, _DrawnWeights(trial.plan))
    return [scheduler.run(stage, **inputs)["y"].numpy().copy() for inputs in trial.runs]


def trials() -> Iterator[Trial]:
    """Yield the small plans to check. None has a residual connection, which would hide a lost result."""
    yield _on_tokens("products", _products)
    yield _on_tokens("activations", _activations)
    yield _on_tokens("attention", _attention)
    yield _on_tokens("a mixture of experts", _experts)
    for format_name in OWN_BLOCKS:
        yield _quantised(format_name)
    yield _convolutions()
    yield _decoding("cached decoding", _cached_attention)
    yield _decoding("a sliding window", partial(_cached_attention, window=3))
    yield _decoding("attention sinks", partial(_cached_attention, has_sinks=True))
    yield _decoding("attention to a cached picture", partial(_cached_attention, machine="cached_image_attention"))
    yield _prefixed()
    yield _decoding("a recurrent state", _delta_net)


def _drawn(name: str, *shape: int) -> np.ndarray:
    return np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)


class _DrawnWeights:
    """A plan's weights, the same on every device. Each matrix keeps its input's scale."""

    domain = DOMAIN

    def __init__(self, plan: Plan) -> None:
        self.specs = plan.specs

    def spec(self, name: str) -> Spec:
        return self.specs[name]

    def buffer(self, name: str, piece: Piece = WHOLE) -> Buffer:
        spec = self.specs[name]
        if spec.is_packed:
            groups = np.random.default_rng(0).integers(0, 256, spec.shape, np.uint8)
            groups[..., : 4 * TILE_ROWS].view(np.uint16)[...] = 0x3C00  # scales and offsets of 1/128, in bfloat16
            return piece.of(Buffer.of(groups).view(spec))
        inputs = spec.level // spec.shape[0]
        return piece.of(Buffer.of(_drawn(name, *spec.shape) / np.float32(inputs**0.5)))

    def read_ahead(self, name: str, piece: Piece = WHOLE) -> None:
        pass


def _linear(w: Scope, x: Value, outputs: int = WIDTH) -> Value:
    return call("linear", x, w.weight(outputs, x.width), at=w)


def _on_tokens(name: str, layer: Callable[[Scope, Value], Value]) -> Trial:
    """Try a layer on many tokens and then on one, as those take different kernels."""
    builder = Builder(name, DOMAIN, tokens=24)
    plan = builder.finish(y=layer(builder.root.layer, builder.input("x", 1, "tokens", WIDTH)))
    return Trial(plan, [{"x": _drawn("x", 1, tokens, WIDTH)} for tokens in (24, 1)])


def _products(w: Scope, x: Value) -> Value:
    x = call("rms_norm", x, w.norm.weight(WIDTH), eps=1e-6)
    x = call("silu", _linear(w.gate, x)) * _linear(w.up, x)
    x = call("linear", x, w.down.weight(WIDTH, WIDTH), w.down.bias(WIDTH))
    return _linear(w.head, call("layer_norm", x, eps=1e-5))


def _activations(w: Scope, x: Value) -> Value:
    """Apply the activations side by side, so that none can flatten another's fault."""
    x = _linear(w.before, x)
    results = [call("gelu", x, approximate=kind) for kind in ("none", "tanh")]
    results += [call("quick_gelu", x), call("soft_cap", x, cap=2.0), call("sigmoid_gate", x, x)]
    return call("concat", *results, axis=-1)


def _attention(w: Scope, x: Value) -> Value:
    q, k, v = (_linear(w[name], x) for name in "qkv")
    causal = call("attention", q, k, v, head_width=HEAD_WIDTH, segments=())
    unmasked = call("attention", q, k, v, head_width=HEAD_WIDTH, segments=None)
    return call("concat", causal, unmasked, axis=-1)


def _experts(w: Scope, x: Value) -> Value:
    experts = 4
    matrices = [w[expert][name](WIDTH, WIDTH) for expert in range(experts) for name in ("gate", "up", "down")]
    mixed = call("mixture_of_experts", x, _linear(w.router, x, experts), *matrices, top=2)
    return _linear(w.head, mixed)


def _quantised(format_name: str) -> Trial:
    trial = _on_tokens(f"{format_name} products", _linear)
    packed = {pond.name: packed_spec(pond.spec, format_name) or pond.spec for pond in trial.plan.having("weight")}
    return trial._replace(plan=trial.plan.with_specs(packed))


def _convolutions() -> Trial:
    builder = Builder("convolutions", DOMAIN)
    w = builder.root
    channels = 16

    def convolved(at: Scope, x: Value, stride: int, padding: tuple[int, int]) -> Value:
        return call("conv2d", x, at.weight(channels, channels, 3, 3), at.bias(channels), stride=stride, padding=padding)

    x = convolved(w.first, builder.input("x", 2, 12, 10, channels), stride=1, padding=(1, 1))
    x = call("group_norm", x, w.norm.weight(channels), w.norm.bias(channels), groups=4, eps=1e-5)
    x = convolved(w.second, call("silu", x), stride=2, padding=(0, 1))
    x = call("conv3d", x, w.third.weight(channels, channels, 3, 3, 3), w.third.bias(channels), frames=2)
    plan = builder.finish(y=call("upsample", x, height=12, width=10))
    return Trial(plan, [{"x": _drawn("x", 2, 12, 10, channels)}])


class _Tokens(NamedTuple):
    """What a layer with a cache is given."""

    x: Value
    angles: Value  # for RoPE


def _projections(w: Scope, tokens: _Tokens) -> tuple[Value, Value, Value]:
    """Project to queries, and to keys and values with fewer heads."""
    q = call("rope", _linear(w.q, tokens.x), tokens.angles, pairing="halves")
    k = call("rope", _linear(w.k, tokens.x, KEY_HEADS * HEAD_WIDTH), tokens.angles, pairing="halves")
    return q, k, _linear(w.v, tokens.x, KEY_HEADS * HEAD_WIDTH)


def _appended(at: Scope, new: Value, rows: Value, positions: int = PAGE_TOKENS) -> Value:
    return call("update_cache", new.builder.state(at, "appended", PAGES, KEY_HEADS, positions, HEAD_WIDTH), new, rows)


def _cached_attention(
    w: Scope, tokens: _Tokens, machine: str = "cached_attention", has_sinks: bool = False, **options: Any
) -> Value:
    q, k, v = _projections(w, tokens)
    rows = q.builder.input("rows", "rows", 3, dtype="int64")
    sinks = [w.sinks(q.width // HEAD_WIDTH)] if has_sinks else []
    return call(machine, q, _appended(w.keys, k, rows), _appended(w.values, v, rows), *sinks, rows, **options)


def _delta_net(w: Scope, tokens: _Tokens) -> Value:
    x = tokens.x
    rows = x.builder.input("state_rows", "rows", 4, dtype="int64")
    taps = 4
    projected = _linear(w.qkv, x, 3 * KEY_HEADS * HEAD_WIDTH)
    recent = x.builder.state(w.recent, "recurrent", PAGES, taps - 1, projected.width)
    qkv = call("short_convolution", recent, projected, w.taps(taps, 1, projected.width), rows)
    call("keep_recent", recent, projected, rows)

    strengths = _linear(w.strengths, x, KEY_HEADS)
    log_decays = call("log_decay", _linear(w.decays, x, KEY_HEADS), w.log_rates(KEY_HEADS), w.decay_bias(KEY_HEADS))
    state = x.builder.state(w.state, "recurrent", PAGES, KEY_HEADS, HEAD_WIDTH, HEAD_WIDTH)
    results = call("delta_rule", state, qkv, log_decays, strengths, rows, tiled=False)
    call("update_delta_state", state, qkv, log_decays, results, rows, tiled=False)
    return results


def _decoding(name: str, layer: Callable[[Scope, _Tokens], Value]) -> Trial:
    """Read prompts of different lengths into two sequences, and then decode both together."""
    vocabulary = 32
    builder = Builder(name, DOMAIN, rows=2, tokens=9)
    w = builder.root.layer
    ids = builder.input("ids", 1, "tokens", dtype="int64")
    positions = builder.input("positions", 1, "tokens", 1, dtype="int64")
    frequencies = tuple(0.5**pair for pair in range(HEAD_WIDTH // 2))
    angles = call("sinusoids", positions, frequencies=frequencies, axes=(0,) * len(frequencies))
    x = call("layer_norm", call("embedding", ids, w.embedding(vocabulary, WIDTH)), eps=1e-5)
    plan = builder.finish(y=_linear(w.head, layer(w, _Tokens(x, angles))))

    def run(*rows: tuple[int, int, int]) -> Inputs:
        """Make the inputs for rows that are each a page, a start and an end."""
        places = np.array([[place for _, start, end in rows for place in range(start, end)]])
        inputs = {"ids": 7 * places % vocabulary, "positions": places[..., None]}
        if "rows" in plan.pond:
            return inputs | {"rows": np.array(rows)}
        states = [(page if start else FIRST_STATE, page, start, end) for page, start, end in rows]
        return inputs | {"state_rows": np.array(states)}

    return Trial(plan, [run((1, 0, 9)), run((2, 0, 4)), run((2, 4, 5), (1, 9, 10)), run((2, 5, 6), (1, 10, 11))])


def _prefixed() -> Trial:
    """Cache a prefix, and attend to it from a picture that is being denoised."""
    builder = Builder("attention to a cached prefix", DOMAIN)
    w = builder.root.layer
    prefix, picture = (builder.input(name, 1, 9, WIDTH) for name in ("prefix", "picture"))
    keys, values, own_keys, own_values = (
        _linear(w[name], x, KEY_HEADS * HEAD_WIDTH) for x in (prefix, picture) for name in ("k", "v")
    )
    rows, prefix_rows = (builder.input(name, 1, 3, dtype="int64") for name in ("rows", "prefix_rows"))
    caches = _appended(w.keys, keys, rows, positions=9), _appended(w.values, values, rows, positions=9)
    mixed = call("prefixed_attention", picture, own_keys, own_values, *caches, prefix_rows)
    inputs = {name: _drawn(name, 1, 9, WIDTH) for name in ("prefix", "picture")}
    return Trial(
        builder.finish(y=mixed), [inputs | {"rows": np.array([[0, 0, 9]]), "prefix_rows": np.array([[0, 9, 9]])}]
    )


def fault_of(gpu: "Gpu") -> str | None:
    """Say what the GPU gets wrong, or return None. Torch's own errors may not last, so they are raised."""
    import torch

    gpu.allocate(Spec((1,)))  # a virtual machine may report a GPU on which it cannot allocate
    subject = {"device": gpu.description, "driver": gpu.driver(), "torch": torch.__version__, "jz": __version__}
    file = cache_folder() / "devices" / f"{sha256(json.dumps(subject).encode()).hexdigest()[:16]}.json"
    verdict = _read_verdict(file)
    if verdict is None:
        verdict = subject | {"fault": disagreement(gpu)}
        gpu.release()
        with suppress(OSError, RunError):  # with a read-only cache, every run checks for itself
            file.parent.mkdir(parents=True, exist_ok=True)
            write_whole(file, json.dumps(verdict).encode())
    fault = verdict["fault"]
    return None if fault is None else f"{fault} (delete {file} to check again)"


def _read_verdict(file: Path) -> dict[str, str | None] | None:
    """Read a kept verdict, or return None if its file is missing or damaged."""
    try:
        return {"fault": json.loads(file.read_bytes())["fault"]}
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return None
