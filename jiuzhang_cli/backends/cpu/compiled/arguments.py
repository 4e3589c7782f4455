"""The arguments of every routine. A kernel fills them in by name, and the routine reads them by name.

Each is one 64-bit word. An `Address` of 0 means that the operand is absent. The routines trust these numbers: the
level rules have checked the shapes, and the scheduler checks the tables of pages.
"""

from enum import IntEnum
from typing import NamedTuple

from jiuzhang_cli.machines.packing import FORMATS

Address = int


class Format(IntEnum):
    """How a matrix is stored. A routine with a `format` argument is compiled apart for each one that is used."""

    bfloat16 = 0
    float16 = 1
    float32 = 2
    float8_e4m3fn = 3
    vars().update({name: number for number, name in enumerate(FORMATS, start=4)})  # the quantised ones


PACKED_FORMATS = tuple(Format[name] for name in FORMATS)

# The operations of `Elementwise`.
ADD, MULTIPLY, SILU, GELU, TANH_GELU = range(5)


class OpHeader(NamedTuple):
    """What the walker reads of an op. The routine's arguments follow it, and then the next op."""

    routine: Address
    items: int
    first_chunk: int  # chunks are numbered through the whole program
    chunks: int
    waits_for: int  # this many chunks must be done before any of this op's may start
    stream: Address  # memory that the items read in order, which a waiting thread can fetch ahead
    stream_bytes_per_item: int
    nbytes: int  # of the header and the arguments


class Product(NamedTuple):
    """out = x @ weight.T + bias + residual.

    With `up`, the first product gates a second: through SiLU, or through GELU where there is an `up_bias`.
    """

    format: Format
    out: Address
    x: Address
    weight: Address
    bias: Address
    up: Address
    up_bias: Address
    residual: Address
    rows: int
    width: int
    outputs: int
    row_block: int = 0  # a wide product's work item is this many rows
    panel_block: int = 0  # by this many panels of outputs
    is_paired: int = 0  # whether Strassen's products use Winograd's inner product


class EncoderProduct(NamedTuple):
    """out = activation(x @ weight.T + bias) + residual."""

    format: Format
    out: Address
    x: Address
    weight: Address
    bias: Address
    residual: Address
    activation: int  # GELU, TANH_GELU, or 0 for none
    rows: int
    width: int
    outputs: int
    row_block: int  # a work item is this many rows
    output_block: int  # by this many outputs
    signs: Address = 0  # of a paired product: the sign of the pair that each column starts, or 0


class BlockRows(NamedTuple):
    out: Address  # [row block, depth block, row, depth]
    x: Address
    width: int
    row_block: int
    rotated: int  # if set, each so many columns are rotated first, as the matrix's were


class TurnRows(NamedTuple):
    out: Address  # [stretch, tile of rows, lane, vector, row]
    x: Address
    rows: int
    width: int


class QuarterRows(NamedTuple):
    out: Address  # [row block, factor, depth block, row, depth]
    x: Address
    half_rows: int
    width: int
    row_block: int
    is_paired: int


class Pack(NamedTuple):
    format: Format  # of the matrix as it is
    out: Address
    matrix: Address
    to_q4: int
    rows: int
    width: int


class Attention(NamedTuple):
    format: Format  # of the keys and values
    out: Address
    q: Address  # [row, query, head, channel]
    keys: Address  # [row, key, head, channel]
    values: Address
    queries: int  # in a row
    positions: int  # the keys in a row
    heads: int
    head_width: int
    query_block: int  # in a work item


class PackedAttention(NamedTuple):
    format: Format  # of the keys and values
    out: Address
    q: Address  # [token, head, channel]
    keys: Address  # [token, key head, channel]
    values: Address
    positions: Address  # a text starts at each 0
    tokens: int
    heads: int
    group: int  # query heads for each key head
    head_width: int
    causal: int
    query_block: int  # the most queries that are taken together
    item_tokens: int


class PagedAttention(NamedTuple):
    format: Format  # of the keys and values
    out: Address
    q: Address  # [token, head, channel]
    keys: Address  # [page, key head, channel, position]
    values: Address  # [page, key head, position, channel]
    sinks: Address  # one for each query head
    rows: Address  # each sequence's pages, start and end
    columns: int  # of the rows
    key_heads: int
    group: int  # query heads for each key head
    head_width: int
    window: int  # the most keys that a query sees
    block_tokens: int  # in a work item
    blocks: int  # that the longest row can have


class UpdateCache(NamedTuple):
    format: Format  # of the cache
    cache: Address
    new: Address
    rows: Address
    columns: int  # of the rows
    heads: int
    head_width: int
    is_turned: int  # whether a page lies as the keys of `PagedAttention` do


class Embedding(NamedTuple):
    format: Format
    out: Address
    ids: Address
    table: Address
    vocabulary: int
    width: int


class Sinusoids(NamedTuple):
    out: Address
    positions: Address
    is_long: Address  # for each token, whether it takes the second set of frequencies
    frequencies: Address
    frequency_count: int  # in one set
    scale: float
    growth: float
    period: int


class Swiglu(NamedTuple):
    out: Address
    x: Address
    width: int  # of the output, which is half that of `x`


class Rope(NamedTuple):
    out: Address
    x: Address
    table: Address
    width: int
    head_width: int
    turned_width: int  # the rest of each head stays as it is


class Copy(NamedTuple):
    out: Address
    x: Address
    stride: int  # floats from one run of `x` to the next
    run_floats: int


class Elementwise(NamedTuple):
    operation: int
    out: Address
    x: Address
    y: Address
    floats: int


class Gate(NamedTuple):
    out: Address
    x: Address
    gates: Address
    width: int
    gate_width: int  # the same, or 1


class ShortConvolution(NamedTuple):
    format: Format  # of the taps
    out: Address
    x: Address
    taps: Address  # [tap, channel]
    recent: Address  # [page, token, channel]
    rows: Address
    columns: int  # of the rows
    channels: int
    kept: int  # recent tokens in a page


class LogDecay(NamedTuple):
    out: Address
    x: Address
    log_rates: Address
    bias: Address
    heads: int


class DeltaRule(NamedTuple):
    results: Address  # [token, (outputs, corrections), head, channel]
    state: Address  # [page, head, key channel, value channel]
    qkv: Address
    log_decays: Address
    strengths: Address
    rows: Address
    columns: int  # of the rows
    channels: int  # of `qkv`
    heads: int
    key_heads: int
    key_width: int
    value_width: int
    is_tiled: int


class Scaling(NamedTuple):
    out: Address
    x: Address
    number: Address  # one float: the factor, or the cap
    floats: int


EDIT_SET, EDIT_ADD, EDIT_MULTIPLY = range(3)


class Edit(NamedTuple):
    operation: int
    out: Address
    x: Address
    values: Address
    chosen: Address  # [token, group]
    values_stride: int  # in floats, from one token to the next. With 0, all tokens have the same values.
    groups: int
    group_width: int


class Norm(NamedTuple):
    out: Address
    x: Address
    weight: Address
    bias: Address
    width: int
    eps: float
    offset: float = 0.0  # added to an RMS norm's weight


class GroupNorm(NamedTuple):
    out: Address
    x: Address
    weight: Address
    bias: Address
    moments: Address  # [picture, pixel block, (origin, sum, sum of squares), channel]
    scales: Address  # [picture, (mean, scale), channel]
    pixels: int  # in a picture
    channels: int
    groups: int
    eps: float
    applies_silu: int


class Routing(NamedTuple):
    """Where a mixture's tokens go.

    A choice is one of a token's `top` experts, and gets a row. A run is up to ROW_BLOCK rows of one expert.
    """

    out: Address
    scores: Address
    scales: Address  # a factor for each expert's share
    chosen: Address  # the expert of each choice
    shares: Address  # the weight of each choice
    places: Address  # where in `results` each choice's result will be, in floats
    row_tokens: Address  # the token of each row
    runs: Address  # [run, (expert, first row, rows)]. Those that are not needed have no rows.
    results: Address
    result_stride: int  # floats of room for each row
    tokens: int
    width: int
    experts: int
    top: int
    renormalise: int
    most_runs: int


class ExpertRows(NamedTuple):
    """The rows, each `width` long, that fill the inputs of an expert's runs."""

    inputs: Address
    source: Address  # the tokens, or the results of the gate and up matrices
    runs: Address
    row_tokens: Address
    input_stride: int  # floats of room for each row
    result_stride: int
    width: int
    is_wide: int  # whether a wide product will read them
    is_fused: int
    is_up_first: int
    is_gelu: int
    is_clamped: int
    limit: float  # of the clamped gate
    gain: float


class ExpertProducts(NamedTuple):
    format: Format
    results: Address
    inputs: Address
    weights: Address  # [matrix, expert] of addresses
    first_biases: Address  # [expert, output], of the first matrix
    second_biases: Address
    runs: Address
    input_stride: int
    result_stride: int
    experts: int
    matrices: int  # that each run is multiplied by
    first_matrix: int  # the results of so many earlier matrices lie before these in each run
    items: int  # in one product
    panel_block: int
    width: int
    outputs: int


class Convolution(NamedTuple):
    """One pass of a convolution, over `tiles` tiles of 4x4 pixels from `first_tile` on."""

    format: Format
    out: Address
    x: Address
    weight: Address
    bias: Address
    addend: Address
    addend_stride: int  # floats from one pixel to the next, or 0 if all pixels share one
    patches: Address  # [tile block, channel block, place, tile, channel]
    first_tile: int
    tiles: int
    tile_block: int
    height: int
    width: int
    inputs: int
    outputs: int
    doubled: int  # 1 if `x` is read as if it were upsampled


class Patches(NamedTuple):
    out: Address  # [pixel, channel, tap], from the output's `first_pixel` on
    x: Address
    first_pixel: int
    height: int
    width: int
    channels: int
    out_height: int
    out_width: int
    padding: int  # above and on the left
