"""One table of generated inputs for every machine. The rule, statelessness and kernel tests all draw from it."""

import random
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import torch

from jiuzhang_cli.backends.cpu.packer import Packer
from jiuzhang_cli.engine.buffers import Buffer, spec_of
from jiuzhang_cli.engine.machine import MACHINES
from jiuzhang_cli.engine.states import PAGE_TOKENS, first_seen, page_span
from jiuzhang_cli.machines.blocks import GGUF_BLOCKS
from jiuzhang_cli.machines.packing import matrix_size, packed_spec

WEIGHT_TYPES = (torch.bfloat16, torch.float16, torch.float32)
PACKER = Packer(1, print)


def random_blocks(type_name, rows, columns, seed=0):
    """Make a matrix of random bits, as [row, byte]. Its scales are small, of either sign where the type has one."""
    random = np.random.default_rng(seed)
    block = GGUF_BLOCKS[type_name]
    shape = (rows, columns // block.columns)
    blocks = random.integers(0, 256, (*shape, block.nbytes), np.uint8)
    if type_name == "MXFP4":
        blocks[..., 0] = random.integers(116, 122, shape)
    elif type_name == "NVFP4":
        blocks[..., :4] = random.integers(0, 16, (*shape, 4))
    elif type_name == "IQ1_M":
        blocks[..., -1] &= 0x9F  # the two highest bits of the scale's exponent
    else:
        for start in {block.scale, block.offset} - {None}:
            blocks[..., start : start + 2] = random.normal(0, 1e-3, (*shape, 1)).astype(np.float16).view(np.uint8)
    return blocks.reshape(rows, -1)


@dataclass
class Case:
    """What a machine's plain compute takes: tensors, and buffers for packed weights."""

    reads: list
    attributes: dict = field(default_factory=dict)


class Draw(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.weight_type = self.choice(WEIGHT_TYPES)
        self.scheme = {1: "q8", 4: "q4"}.get(seed % 6)

    def size(self, most=70):
        return self.choice([self.randint(1, min(most, 5)), self.randint(1, most), min(most, self.choice([8, 16, 64]))])

    def floats(self, *shape):
        return torch.randn(shape, generator=self.generator)

    def tokens(self, width=None):
        return self.floats(self.size(3), self.size(16), width or self.size())

    def matrix(self, rows, columns):
        """In a third of the draws, quantised, with the sizes rounded up to suit."""
        if self.scheme is None:
            return self.weight(rows, columns)
        plain = self.weight(-(-rows // 16) * 16, -(-columns // 64) * 64)
        return PACKER.pack(Buffer.of(plain), packed_spec(spec_of(plain), self.scheme))

    def weight(self, *shape):
        return (self.floats(*shape) / shape[1] ** 0.5).to(self.weight_type)

    def broadcasting(self, x):
        return self.floats(*(self.choice([1, size]) for size in x.shape))

    def cache(self, window=None):
        """Draw queries, new keys, paged caches with NaN wherever no query may look, and the rows."""
        heads, width = self.size(3), self.size(80)
        counts = [self.choice([1, self.size(9), self.size(90)]) for _ in range(self.size(3))]
        starts = [self.choice([0, self.size(250)]) for _ in counts]
        spans = [
            page_span(first_seen(start, window), start + count, PAGE_TOKENS)
            for start, count in zip(starts, counts, strict=True)
        ]
        columns = max(map(len, spans))
        unused = self.sample(range(columns * len(spans) + 1), columns * len(spans) + 1)
        caches = torch.full((2, len(unused), heads, PAGE_TOKENS, width), torch.nan)
        rows = torch.zeros(len(spans), columns + 2, dtype=torch.int64)
        for row, span, start, count in zip(rows, spans, starts, counts, strict=True):
            row[-2:] = torch.tensor([start, start + count])
            for index in span:
                page = row[index % columns] = unused.pop()
                filled = min(start + count - index * PAGE_TOKENS, PAGE_TOKENS)
                caches[:, page, :, :filled] = self.floats(2, heads, filled, width)
        q, new = self.floats(1, sum(counts), heads * self.size(7) * width), self.floats(1, sum(counts), heads * width)
        return 2 * q, new, list(caches), rows

    def segments(self, length):
        cuts = sorted({0, length, *(self.randint(0, length) for _ in range(5))})
        spans = zip(cuts, cuts[1:], strict=False)
        return tuple((a, b, self.randint(-1, 2), self.random() < 0.8) for a, b in spans if self.random() < 0.7)


def unary(d):
    return Case([d.tokens()])


def binary(d):
    x = d.tokens()
    return Case([x, d.broadcasting(x)])


def linear(d):
    outputs, width = matrix_size(weight := d.matrix(d.size(200), d.size(200)))
    return Case([d.tokens(width), weight, *[d.floats(outputs)] * d.randint(0, 1)])


def partial_linear(d):
    outputs, width = matrix_size(weight := d.matrix(d.size(200), d.size(200)))
    edges = range(0, outputs + 1, outputs // weight.shape[0])
    cuts = sorted(d.sample(edges, 2 * d.size(min(len(edges) // 2, 3))))
    spans = tuple(zip(cuts[::2], cuts[1::2], strict=True))
    return Case([d.choice([d.tokens(width), *[d.floats(1, 1, width)] * 3]), weight], {"spans": spans})


def gated_linear(d):
    x, weight, *_ = linear(d).reads
    return Case([x * d.choice([1, 100]), weight, d.matrix(*matrix_size(weight))])


def linear_add(d):
    x, weight, *_ = linear(d).reads
    residual = d.floats(*x.shape[:-1], matrix_size(weight)[0])
    return Case([x, weight, d.choice([residual, residual, d.broadcasting(residual)])])


def gated_add(d):
    x = d.tokens()
    return Case([x, d.broadcasting(x), d.floats(*x.shape)])


def rms_norm(d):
    width = d.size()
    return Case(
        [d.tokens(width * d.size(3)), d.floats(width)],
        {"eps": d.choice([1e-6, 0.1]), **d.choice([{}, {"offset": 1.0}])},
    )


def bare_rms_norm(d):
    width = d.size()
    return Case([d.tokens(width * d.size(3))], {"width": width, "eps": d.choice([1e-6, 0.1])})


def soft_cap(d):
    return Case([d.tokens() * d.choice([20, 1000])], {"cap": d.choice([0.5, 30.0])})


def multiply(d):
    return Case([d.tokens(), d.floats(1)]) if d.random() < 0.3 else binary(d)


def layer_norm(d):
    x = d.tokens()
    return Case([x, *[d.floats(x.shape[-1]) for _ in range(d.choice([0, 2]))]], {"eps": 1e-5})


def standardise(d):
    x = d.tokens()
    statistics = [d.floats(x.shape[-1]), d.floats(x.shape[-1]).abs() + 0.5]
    return Case([x, *statistics], {"eps": 1e-4, "inverse": d.choice([False, True])})


def affine(d):
    x = d.tokens()
    if d.random() < 0.5:
        return Case([x], {"scale": (d.uniform(-9, 9),), "shift": (0.0,)})
    return Case([x], {"scale": tuple(d.floats(x.shape[-1]).tolist()), "shift": (0.5,)})


def embedding(d):
    table = d.matrix(d.size(), d.size())
    return Case([torch.randint(matrix_size(table)[0], (d.size(3), d.size(9)), generator=d.generator), table])


def conv2d(d):
    x, outputs = d.floats(d.size(2), 2 + d.size(40), 2 + d.size(40), d.size(80)), d.size(80)
    options = d.choice(
        [*[{"stride": 1, "padding": (1, 1)}] * 3, {"stride": 2, "padding": (0, 1)}, {"stride": 2, "padding": (1, 1)}]
    )
    return Case([x, d.weight(outputs, x.shape[-1], 3, 3), d.floats(outputs)], options)


def sinusoids(d):
    count, axes = d.size(), d.choice([1, 3])
    positions = torch.randint(-50, 9000, (d.size(3), d.size(9), axes), generator=d.generator)
    is_long = d.choice([[], [torch.randint(2, positions.shape[:2], generator=d.generator)]])
    frequencies = tuple(d.floats(count * (1 + len(is_long))).sigmoid().tolist())
    return Case(
        [positions, *is_long],
        {
            "frequencies": frequencies,
            "axes": tuple(d.randrange(axes) for _ in range(count)),
            "scale": d.choice([1.0, 1.2]),
            **d.choice([{}, {"growth": 0.1, "period": d.size(3000)}]),
        },
    )


def rope(d):
    table = d.tokens(2 * d.size(40))
    partial = d.choice([{}, {"head_width": table.shape[2] + d.size(40)}])
    x = d.floats(*table.shape[:2], partial.get("head_width", table.shape[2]) * d.size(4))
    return Case([x, table], {"pairing": d.choice(["halves", "neighbours"]), **partial})


def take(d):
    x, axis = d.tokens(), d.randint(-3, 2)
    start = d.randrange(x.shape[axis])
    end = d.choice([None, d.randint(start + 1, x.shape[axis])])
    return Case([x], {"axis": axis, "start": d.choice([start, start - x.shape[axis]]), "end": end})


def take_per_group(d):
    groups, width = d.size(5), d.size()
    start = d.randrange(width)
    return Case([d.tokens(groups * width)], {"groups": groups, "start": start, "end": d.randint(start + 1, width)})


def reshape(d):
    x = d.tokens()
    return Case([x], {"shape": (1, x.shape[1], x.shape[0], x.shape[2])})


def conv3d(d):
    frames, outputs = d.size(4), d.size(9)
    x = d.floats(d.size(2), frames * d.size(6), d.size(6), d.size(9))
    return Case([x, d.weight(outputs, x.shape[-1], 3, 3, 3), d.floats(outputs)], {"frames": frames})


def stretch_table(d):
    height, width = d.size(9), d.size(9)
    attributes = {"height": height, "width": width, "tokens": height * width + d.randint(0, 3)}
    return Case([d.weight(d.size(7) ** 2, d.size())], attributes)


def concat(d):
    return Case([d.floats(2, d.size(), 3) for _ in range(d.size(3))], {"axis": 1})


def spread(d):
    x, factor = d.floats(d.size(2), d.size(5), d.size(5), d.size(9)), d.randint(2, 4)
    sources = tuple(d.randrange(x.shape[3]) for _ in range(factor**2 * d.size(5)))
    return Case([x], {"factor": factor, "sources": sources})


def upsample(d):
    x = d.floats(d.size(2), d.size(9), d.size(9), d.size(20))
    return Case([x], {"height": 2 * x.shape[1] - (d.random() < 0.3), "width": 2 * x.shape[2] - (d.random() < 0.3)})


def upsampled_conv2d(d):
    case, outputs = upsample(d), d.size()
    reads = [*case.reads, d.weight(outputs, case.reads[0].shape[3], 3, 3), d.floats(outputs)]
    return Case(reads, case.attributes | {"stride": 1, "padding": (1, 1)})


def conv2d_add(d):
    case = conv2d(d)
    shape = MACHINES["conv2d"].compute(*case.reads, **case.attributes).shape
    return Case([*case.reads, d.floats(*d.choice([shape, (1, 1, 1, shape[3]), (shape[0], 1, 1, 1)]))], case.attributes)


def biased_linear_add(d):
    x, weight, residual = linear_add(d).reads
    return Case([x, weight, d.floats(matrix_size(weight)[0]), residual])


def gelu_linear(d):
    return Case(biased_linear_add(d).reads[:3], {"approximate": d.choice(["none", "tanh"])})


def geglu_linear(d):
    outputs, width = matrix_size(weight := d.matrix(2 * d.size(100) * (16 if d.scheme else 1), d.size()))
    return Case([d.tokens(width), weight, d.floats(outputs)])


def swiglu_linear(d):
    return Case(geglu_linear(d).reads[:2])


def group_norm(d):
    groups, width = d.size(8), 1 + d.size(9)
    x = d.floats(d.size(2), 1 + d.size(30), 1 + d.size(30), groups * width) + d.choice([0, 10])
    return Case([x, d.floats(groups * width), d.floats(groups * width)], {"groups": groups, "eps": 1e-5})


def weighted_sum(d):
    x, count = d.tokens(), d.size(4)
    return Case([d.floats(count), *(d.floats(*x.shape) for _ in range(count))])


def emphasis(d):
    x = d.tokens().abs()  # so that no mean is near zero
    return Case([x, 1 + d.floats(*x.shape[:2], 1).abs()])


def gaussian(d):
    noise = d.tokens()
    return Case([d.floats(*noise.shape[:2], 2 * noise.shape[2]), noise])


def mean_of_pixels(d):
    return Case([d.floats(d.size(2), d.size(6), d.size(6), d.size(9))], {})


def pool(d):
    factor, channels = d.randint(1, 3), d.size(5)
    x = d.floats(d.size(2), factor * d.size(4), factor * d.size(4), d.size(9))
    sources = tuple(d.randrange(-1, factor**2 * x.shape[3]) for _ in range(channels * d.size(4)))
    return Case([x], {"factor": factor, "sources": sources, "channels": channels})


def pad_tokens(d):
    x = d.tokens()
    return Case([x, d.weight(1, x.shape[-1])], {"multiple": d.size(32)})


def merge_tokens(d):
    return Case([d.floats(d.size(2), 4 * d.size(9), d.size())], {"count": 4})


def grid_sample(d):
    side = d.size(7)
    return Case([d.floats(1, d.size(), 2).sigmoid() * (side - 1), d.weight(side**2, d.size())])


def update_cache(d):
    _, new, (cache, _), rows = d.cache(d.choice([None, d.size(80)]))
    return Case([cache, new, rows])


def cached_attention(d):
    window = d.choice([None, d.size(150)])
    q, _, caches, rows = d.cache(window)
    sinks = [4 * d.floats(q.shape[-1] // caches[0].shape[-1])] * (d.random() < 0.4)
    return Case([q, *caches, *sinks, rows], {"window": window})


def cached_image_attention(d):
    q, _, caches, rows = d.cache()
    return Case([q, *caches, rows])


def prefixed_attention(d):
    batch, tokens, heads, width, positions = d.size(3), d.size(9), d.size(3), d.size(40), d.size(150)
    lengths = [d.randint(1, positions) for _ in range(batch)]
    rows = [[slot, length, length] for slot, length in zip(d.sample(range(batch + 1), batch), lengths, strict=True)]
    caches = torch.full((2, batch + 1, heads, positions, width), torch.nan)
    for slot, length, _ in rows:
        caches[:, slot, :, :length] = d.floats(2, heads, length, width)
    q = 2 * d.floats(batch, tokens, heads * d.size(7) * width)
    return Case(
        [q, *d.floats(2, batch, tokens, heads * width), *caches, torch.tensor(rows)], {"text": d.randrange(tokens)}
    )


def take_tokens(d):
    x = d.floats(1, d.size(), d.size())
    return Case([x, torch.tensor(d.choices(range(x.shape[1]), k=d.size(9)))])


def attention(d):
    width = d.size(20)
    k = d.tokens(width * d.size(3))
    reads = [d.floats(*k.shape[:2], k.shape[2] * d.choice([1, 1, 2, 3])), k, d.floats(*k.shape)]
    return Case(reads, {"head_width": width, "segments": None if d.random() < 0.4 else d.segments(k.shape[1])})


def packed_attention(d):
    width = d.size(40)
    positions = torch.cat([torch.arange(d.choice([1, d.size(), d.size(400)])) for _ in range(d.size(4))])
    k = d.floats(1, len(positions), width * d.size(2))
    q = d.floats(1, len(positions), k.shape[2] * d.choice([1, 2]))
    return Case([q, k, d.floats(*k.shape), positions[None, :, None]], {"head_width": width, "causal": d.random() < 0.5})


def mixture_of_experts(d):
    width, inner, count = *(64 * d.size(2) if d.scheme else d.size() for _ in range(2)), d.size(5)
    x = d.floats(1, d.choice([1, 3, 90, 330]), width)
    attributes = {
        "top": d.randint(1, count),
        "renormalise": d.random() < 0.7,
        "scaled": d.random() < 0.3,
        "fused": d.choice([None, "gate_up", "up_gate"]),
        "activation": d.choice(["silu", "tanh_gelu", "clamped"]),
        "biased": d.random() < 0.4,
    }
    if attributes["activation"] == "clamped":
        attributes |= {"limit": d.choice([0.5, 7.0]), "gain": 1.702}
    sizes = [(2 * inner, width)] if attributes["fused"] else [(inner, width)] * 2
    stacked = d.choice([1, count])
    matrices = [
        d.matrix(stacked * rows, columns) for _ in range(count // stacked) for rows, columns in [*sizes, (width, inner)]
    ]
    scales = [d.floats(count)] * attributes["scaled"]
    biases = [d.floats(count * rows) for rows, _ in [*sizes, (width, inner)] if attributes["biased"]]
    return Case([x, d.floats(*x.shape[:2], count), *scales, *biases, *matrices], attributes)


def sigmoid_gate(d):
    x = d.tokens()
    return Case([x, d.choice([1, 100]) * d.floats(*x.shape[:2], d.choice([1, x.shape[2]]))])


def recurrent_state(d, x, *page_shape):
    """Draw a state, and rows that share out the tokens. Each works in place, or keeps a state after its last few."""
    tokens = x.shape[0] * x.shape[1]
    cuts = sorted({0, tokens, *d.sample(range(tokens), min(d.size(3), tokens))})
    kept = d.size(4)
    unused = d.sample(range(1, len(cuts) * (kept + 1)), (len(cuts) - 1) * (kept + 1))
    rows = []
    for start, end in pairwise(cuts):
        source, *targets = (unused.pop() for _ in range(kept + 1))
        targets = d.choice([[source] * kept, targets[:1] * kept, targets, [targets[0], *targets[:-1]]])
        rows.append([source, *targets, 9, 9 + end - start])
    return d.floats(len(cuts) * (kept + 1), *page_shape), torch.tensor(rows)


def keep_recent(d):
    x = d.tokens()
    recent, rows = recurrent_state(d, x, d.size(5), x.shape[2])
    return Case([recent, x, rows])


def short_convolution(d):
    recent, x, rows = keep_recent(d).reads
    return Case([recent, x, d.weight(recent.shape[1] + 1, 1, x.shape[2]), rows])


def log_decay(d):
    x = d.choice([1, 30]) * d.tokens()
    return Case([x, d.floats(x.shape[2]), d.floats(x.shape[2])])


def delta_rule(d):
    key_heads, key_width, value_width = d.size(3), d.size(), d.size()
    heads = key_heads * d.size(3)
    qkv = d.floats(d.size(3), d.size(150), 2 * key_heads * key_width + heads * value_width)
    state, rows = recurrent_state(d, qkv, heads, key_width, value_width)
    log_decays = -(3 * d.floats(*qkv.shape[:2], heads) - 3).exp()
    return Case([state, qkv, log_decays, 3 * d.floats(*log_decays.shape), rows], {"tiled": d.random() < 0.5})


def update_delta_state(d):
    case = delta_rule(d)
    state, qkv, log_decays, _, rows = case.reads
    results = MACHINES["delta_rule"].compute(*case.reads, **case.attributes)
    return Case([state, qkv, log_decays, results, rows], case.attributes)


def euler(d):
    x = d.tokens()
    return Case([x, d.floats(*x.shape), d.floats(2)])


def gelu(d):
    return Case([d.tokens()], {"approximate": d.choice(["tanh", "none"])})


def guide(d):
    return Case([d.floats(2, d.size(), d.size()), d.floats(1)])


def edit(d):
    groups = d.size(5)
    x = d.tokens(groups * d.size(40))
    tokens = x.shape[:-1].numel() + d.randint(0, 2)
    chosen = (d.floats(tokens, groups) > 0).long()
    attributes = {"operation": d.choice(["=", "+=", "*="]), "row": d.choice([None, d.randrange(tokens)])}
    return Case([x, d.floats(tokens, x.shape[-1]), chosen], attributes)


def even_width(d):
    return Case([d.tokens(2 * d.size())])


BORROWED = {
    "silu": unary,
    "tanh": unary,
    "quick_gelu": unary,
    "add": binary,
    "norm_silu": rms_norm,
    "group_norm_silu": group_norm,
    "geglu": even_width,
    "swiglu": even_width,
}
# Every other machine has a function of its own name above.
CASES = BORROWED | {name: make for name, make in globals().items() if name in MACHINES}


def cases(machine, count=25):
    return (CASES[machine](Draw(seed)) for seed in range(count))
