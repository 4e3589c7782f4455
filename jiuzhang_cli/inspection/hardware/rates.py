"""How fast a device does each kind of work: a share of a card's peaks, or what this machine is measured to do."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np

from jiuzhang_cli.checkpoints.quantised import packed_specs
from jiuzhang_cli.engine.buffers import WHOLE, Buffer, Piece
from jiuzhang_cli.engine.builder import Builder, call
from jiuzhang_cli.engine.machine import MACHINES, Kind
from jiuzhang_cli.engine.memory import aligned_zeros
from jiuzhang_cli.engine.plan import Plan, Spec
from jiuzhang_cli.engine.scheduler import Event
from jiuzhang_cli.inspection.hardware.cards import Card
from jiuzhang_cli.inspection.tracing.recorder import cost_of
from jiuzhang_cli.machines.fused import FUSIONS, Tree
from jiuzhang_cli.models.layers import conv, linear, one_plus
from jiuzhang_cli.runtime.options import Options
from jiuzhang_cli.runtime.session import Session

# Of a card's peaks. These are assumed: the best shapes of product reach about 80%, and a model's are not the best.
ARITHMETIC_SHARE = 0.7
BANDWIDTH_SHARE = 0.8
# A step on a GPU is a few calls from Python, however little it does. This too is assumed.
LAUNCH_SECONDS = 20e-6
PROBE_RUNS = 9
# A matrix of this many rows is well past the last cache of any processor.
STREAMED_ROWS = 1 << 18
WIDTH = 1024

WorkKind = Literal["product", "convolution", "attention", "other"]


class Rates(NamedTuple):
    flops: Mapping[WorkKind, float]  # in a second. Other steps are taken to be bound by memory.
    bytes: float  # in a second
    link_bytes: float | None  # in a second, from the host. None where weights come from a disk of unknown speed.
    launch_seconds: float


def work_kind(event: Event) -> WorkKind:
    """Tell which of a device's rates applies to a step.

    Convolutions are apart from products because a CPU's kernel for them does fewer FLOPs than are counted.
    """
    step = event.step
    kinds = _kinds(FUSIONS.get(step.machine, (step.machine,)))
    if "product" in kinds:
        is_3x3 = any(event.buffers[name].shape[2:] == (3, 3) for name in step.reads[1:2])
        return "convolution" if is_3x3 and step.options.get("stride") == 1 else "product"
    return "attention" if "attention" in kinds else "other"


def _kinds(tree: Tree) -> set[Kind]:
    """Collect the kinds of a fused machine's parts, since it has none of its own."""
    if isinstance(tree, int):
        return set()
    name, *branches = tree
    return {MACHINES[name].kind}.union(*map(_kinds, branches))


def card_rates(card: Card, arithmetic: str) -> Rates:
    flops = ARITHMETIC_SHARE * 1e12 * (card.tflops_32 if arithmetic == "float32" else card.tflops_16)
    link_bytes = None if card.kind == "mps" else BANDWIDTH_SHARE * 1e9 * card.link_gb_per_second
    by_kind: dict[WorkKind, float] = {"product": flops, "convolution": flops, "attention": flops}
    return Rates(by_kind, BANDWIDTH_SHARE * 1e9 * card.gb_per_second, link_bytes, LAUNCH_SECONDS)


class FilledWeights:
    """Weights for a probe. Their bytes are written, as untouched memory would be read from one cached page."""

    def __init__(self, plan: Plan) -> None:
        self.domain = plan.domain
        self.specs = plan.specs

    def spec(self, name: str) -> Spec:
        return self.specs[name]

    def buffer(self, name: str, piece: Piece = WHOLE) -> Buffer:
        memory = aligned_zeros(self.specs[name].nbytes)
        memory.fill(0)
        return Buffer(self.specs[name], memory)

    def read_ahead(self, name: str, piece: Piece = WHOLE) -> None:
        """Do nothing, as a probe streams no weights."""


def _probe_plan(quant: str, growth: int) -> Plan:
    """Build a plan with one step of each kind, at a model's sizes, and one that only streams a matrix."""
    plan = Builder("probe", "probe", "bfloat16")
    w = plan.root
    tokens = plan.input("tokens", 1, 2048 * growth, 512)
    product = linear(w.product, plan.input("rows", 1, 512 * growth, WIDTH), 4 * WIDTH * growth)
    stream = linear(w.stream, plan.input("row", 1, 1, WIDTH), STREAMED_ROWS)
    built = plan.finish(
        after_product=one_plus(product),  # a matrix that makes an output would never be packed in four bits
        after_stream=one_plus(stream),
        convolution=conv(w.conv, plan.input("picture", 2 * growth, 32, 32, 640), 640),
        attention=call("attention", tokens, tokens, tokens, at=w.attend, head_width=64, segments=None),
    )
    return built if quant == "none" else built.with_specs(packed_specs([built], quant))


def measured_rates(options: Options, arithmetic: str) -> Rates:
    """Time a small plan on the backend and the device that these options choose, taking each step's median."""
    rates: dict[str, list[float]] = defaultdict(list)

    def observe(event: Event) -> None:
        cost = cost_of(event)
        rates[event.step.write].append((cost.bytes if event.step.write == "stream" else cost.flops) / event.seconds)

    session = Session(options, observer=observe)
    is_host = session.device.is_host
    plan = _probe_plan(options.quant, growth=1 if is_host else 4)  # a GPU needs more to hide the cost of starting
    session.arithmetic[plan.domain] = arithmetic
    stage = session.scheduler.load(plan, FilledWeights(plan))
    inputs = {pond.name: np.ones(pond.shape, np.float32) for pond in plan.having("input")}
    for _ in range(PROBE_RUNS):
        session.scheduler.run(stage, **inputs)
    typical = {name: float(np.median(samples)) for name, samples in rates.items()}
    kinds: tuple[WorkKind, ...] = ("product", "convolution", "attention")
    return Rates({kind: typical[kind] for kind in kinds}, typical["stream"], None, 0 if is_host else LAUNCH_SECONDS)
