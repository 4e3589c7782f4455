"""The block sizes and memory layouts that a routine and the kernel that launches it must agree on."""

import platform

# Of each thread's private memory.
SCRATCH_BYTES = 1 << 20

# The words of memory on which a team of threads meets.
# Those that different threads write are a cache line apart, which on Apple's processors is 128 bytes.
UNDRAWN = 0  # chunks that no thread has taken yet
DONE = 16  # chunks that are finished
PROGRAM = 32  # the address of the first op
CHUNKS = 33  # in the whole program
RUNS = 34  # counts the programs, so that a thread can tell when another has begun
SCRATCH = 35  # the address of the first thread's scratch
JOINED = 48  # how many of OpenMP's threads have taken a scratch
TEAM_WORDS = 64

# A narrow product's work item is this many outputs. It takes its rows this many at a time.
OUTPUT_BLOCK = 16
NARROW_ROWS = 48
# A text model's product adds up at most this many columns at a time. `dots.py` gives the order of its sums.
LONGEST_STRETCH = 1024

# An integer product takes at most this many rows at a time. It keeps at least one, rounded, in its scratch.
INTEGER_ROWS = 96
WIDEST_INTEGER_ROW = SCRATCH_BYTES // 2

# A work item of paged attention has at most this many lines, each one head of one query.
MOST_LINES = 192

# Wide routines compute this many columns at a time: outputs in a product or convolution, queries in attention.
PANEL = 32
# A wide product's work item is at most this many rows by this many panels. It adds up this much depth at a time.
ROW_BLOCK = 288
PANELS_AT_ONCE = 8
DEPTH_BLOCK = 128
# The same for each quarter of a product by Strassen's method. Half of a UNet's usual least width is one such block.
QUARTER_PANELS = 5
QUARTER_DEPTH = 160  # a paired product cuts it into five runs of whole vectors
# A row of a left factor's block has room after it for what a paired product keeps there.
FACTOR_STRIDE = QUARTER_DEPTH + 16

# An encoder's product takes a band of this many outputs, for this many rows at a time. Its weights fit the scratch.
BAND = 64
BAND_ROWS = 12
WIDEST_BAND = SCRATCH_BYTES // (4 * BAND) - 16
# Its paired kind keeps this many more floats after each row that it has scaled.
SCALED_ROW_EXTRA = 16

# A run of one expert's tokens is described by this many words. Its room is rounded up to a multiple of so many rows.
RUN_WORDS = 3
RUN_ROW_MULTIPLE = 4

# Wide attention takes a head in parts of this many channels. It keeps this much for a work item's queries.
HEAD_PART = 256
WIDEST_HEAD = 2 * HEAD_PART
QUERY_PANELS_BYTES = 528 << 10

# The delta rule keeps up to 32 columns of a head's state in its scratch.
WIDEST_DELTA_KEY = SCRATCH_BYTES // (4 * 32)

# Winograd F(4x4, 3x3) turns a 6x6 patch into 36 products. A block of tiles, with a block of input channels, fills L2.
PLACES = 36
TILE_BLOCK = 128
CHANNEL_BLOCK = 64
# Added to strides that would be powers of two, which map every row to the same cache set.
SKEW = 16

# A group norm's moments are taken over this many pixels at a time.
PIXEL_BLOCK = 256
# An elementwise work item is this many values.
ELEMENT_BLOCK = 1024


def ceil_divide(count: int, size: int) -> int:
    return -(-count // size)


def even_row_block(rows: int, most: int) -> int:
    """Return the size of the fewest equal blocks of up to `most` rows. Panel products take rows in fours."""
    blocks = ceil_divide(rows, most)
    return 4 * ceil_divide(rows, 4 * blocks)


def even_stretch(width: int) -> int:
    """Give the length of the fewest equal stretches that cover a row, in whole vectors of any processor."""
    stretches = -(-width // LONGEST_STRETCH)
    return 32 * -(-width // (32 * stretches))


def vector_lanes(features: str) -> int:
    return 16 if "+avx512f" in features.split(",") else 8


def tile_rows(lanes: int) -> int:
    """Count the rows of two vectors each that fit in the registers, beside their operands."""
    return 3 * lanes // 4


def pairing(lanes: int) -> tuple[int, ...]:
    """Say which columns of a paired product start a pair, and with what sign. The pattern repeats."""
    return (1, 0, 0, 0, -1, 0, 0, 0) if lanes == 16 else (1, 0, -1, 0, 0)


def line_floats(width: int) -> int:
    """Round a line up to whole vectors of any processor."""
    return width + -width % 16


def query_panel_bytes(head_width: int) -> int:
    """Count the bytes that wide attention keeps for a panel: two numbers for the softmax, queries and output."""
    return 4 * PANEL * (2 + 2 * (head_width + -head_width % 16))


def converts_float16(features: str) -> bool:
    """Tell whether a processor with these features has instructions that convert float16."""
    return "+f16c" in features.split(",") or platform.machine().lower() in ("arm64", "aarch64")
