"""Reading and making tiles: one block of each of 16 rows, interleaved as `machines/packing.py` describes.

Rows lie along the vector lanes. The instructions for each format are written from its entry in `machines/blocks.py`.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, reduce

from llvmlite import ir

from jiuzhang_cli.backends.cpu.compiled.arguments import PACKED_FORMATS, Format, Pack
from jiuzhang_cli.backends.cpu.compiled.instruction_sets import (
    BYTES,
    EACH_BYTE,
    LARGEST_PERMUTED_TABLE,
    QUAD,
    SIGNED_BITS,
    best_set,
    emit_joined,
    emit_loaded_entry,
    emit_store_indexes,
    reordered,
)
from jiuzhang_cli.backends.cpu.compiled.language import (
    FORMAT,
    I8,
    I16,
    I32,
    I64,
    INT,
    VOID,
    Builder,
    Value,
    call,
    format_constant,
    inlined,
    pointer,
    primitive,
    rolled_loop,
    smaller,
)
from jiuzhang_cli.backends.cpu.compiled.vectors import (
    FLOATS,
    INTS,
    LANES,
    emit_load,
    emit_put,
    emit_splat,
    emit_widen_float8,
    emit_widen_float16,
    floats,
    ints,
    prefetch,
)
from jiuzhang_cli.machines.blocks import UE4M3_NANS, Block, Grid, Integers, Plane, grid_entries, table_levels
from jiuzhang_cli.machines.packing import FORMATS, TILE_ROWS, in_quads, units

LARGEST_TILE_BYTES = TILE_ROWS * max(format.block.nbytes for format in FORMATS.values())


def block_of(format: Format) -> Block:
    """Describe the format's block as it lies in a tile."""
    return in_quads(FORMATS[format.name].block)


def weight_bits(block: Block) -> int:
    series = block.integers
    if series.table or series.grid:
        return (2 * series.zero - 1).bit_length() if series.zero else SIGNED_BITS
    return sum(plane.width for plane in series.planes)


block_columns = format_constant({format: FORMATS[format.name].columns for format in PACKED_FORMATS})
block_bytes = format_constant({format: FORMATS[format.name].block.nbytes for format in PACKED_FORMATS})
is_tiled = format_constant({format: 1 for format in PACKED_FORMATS if FORMATS[format.name].rows == TILE_ROWS})


@cache
def grid_bytes(grid: Grid, zero: int) -> list[bytes]:
    return [bytes(integer + zero for integer in entry) for entry in grid_entries(grid)]


@contextmanager
def each_vector(builder: Builder) -> Iterator[Value]:
    """Loop over the vectors of a tile's rows, and give the first row of each."""
    with rolled_loop(builder, I64(TILE_ROWS // LANES)) as vector:
        yield builder.mul(vector, I64(LANES))


def emit_float8(builder: Builder, byte: Value, coding: str) -> Value:
    """Widen the 8-bit float in the low byte of each lane."""
    value = emit_widen_float8(builder, builder.trunc(byte, ir.VectorType(I8, LANES)))
    if coding == "ue4m3":
        value = call(builder, f"llvm.fabs.v{LANES}f32", FLOATS, value)
        for not_a_number, meant in UE4M3_NANS.items():
            value = builder.select(builder.icmp_signed("==", byte, ints(not_a_number)), floats(meant), value)
    return value


def emit_number(builder: Builder, series: Integers, byte: Value) -> Value:
    """Turn a byte in each lane into the float that it stands for, once any look-up is done."""
    if series.coding in ("e4m3", "ue4m3"):
        return emit_float8(builder, byte, series.coding)
    if series.coding == "odd":
        byte = builder.add(builder.add(byte, byte), ints(1))
    signed = builder.ashr(builder.shl(byte, ints(24)), ints(24))
    return builder.sitofp(builder.sub(signed, ints(series.zero)), FLOATS)


def emit_power_of_two(builder: Builder, byte: Value) -> Value:
    """Make 2 ** (byte - 128), which for 0 and 1 is subnormal."""
    normal = builder.shl(builder.sub(byte, ints(1)), ints(23))
    subnormal = builder.shl(builder.add(byte, ints(1)), ints(21))
    return builder.bitcast(call(builder, f"llvm.smax.v{LANES}i32", INTS, normal, subnormal), FLOATS)


def each_byte(value: int) -> Value:
    return BYTES([value] * BYTES.count)


def emit_flags(builder: Builder, word: Value, bit: int) -> Value:
    """Give each byte of a quad a flag, from four neighbouring bits of the word that start at a multiple of four."""
    word_bytes = builder.bitcast(word, BYTES)
    copies = reordered(builder, word_bytes, word_bytes, [bit // 8] * QUAD)
    masks = BYTES([1 << bit % 8 + place for place in range(QUAD)] * LANES)
    return builder.icmp_unsigned("!=", builder.and_(copies, masks), each_byte(0))


def emit_even_bytes(builder: Builder, word: Value) -> Value:
    """Complete the seven bits in each byte with an eighth, which makes the count of set bits even."""
    folded = word
    for distance in (1, 2, 4):
        folded = builder.xor(folded, builder.shl(folded, ints(distance)))
    return builder.or_(word, builder.and_(folded, ints(EACH_BYTE << 7)))


@dataclass
class TileReader:
    """Writes the instructions that read a vector of a tile's rows, from `lane` on.

    It reuses what it has looked up in a grid, so each branch of the code needs a reader of its own.
    """

    builder: Builder
    block: Block
    tile: Value
    lane: Value
    columns: range | None = None  # those that will be read, if not all
    found: dict[int, Value] = field(default_factory=dict)  # the quads that were looked up, by their first columns
    stored_indexes: Value = None  # their address, where entries are loaded one by one

    def unit_at(self, byte: int) -> tuple[Value, int]:
        """Load the word, or part of one, that holds this byte of the block. Also give the byte's first bit in it."""
        start, size = next(unit for unit in units(self.block) if byte < sum(unit))
        element = ir.IntType(8 * size)
        lanes = ir.VectorType(element, LANES)
        source = pointer(self.builder, self.address_of(start), element, self.lane)
        stored = self.builder.load(self.builder.bitcast(source, lanes.as_pointer()), typ=lanes, align=1)
        return self.builder.zext(stored, INTS), 8 * (byte - start)

    def address_of(self, unit_start: int) -> Value:
        return self.builder.add(self.tile, I64(TILE_ROWS * unit_start))

    def moved(self, word: Value, source: int, target: int, mask: int) -> Value:
        """Take the word's bits under `mask` from bit `source` on, and put them at bit `target`."""
        shift = self.builder.shl if target > source else self.builder.lshr
        return self.builder.and_(shift(word, ints(abs(target - source))), ints(mask << target))

    def plane_bits(self, plane: Plane, index: int, target: int = 0, repeats: int = 1) -> Value:
        """Put one integer's bits at bit `target`. With `repeats` of EACH_BYTE, do so for a quad of them."""
        byte, shift = plane.places[index]
        word, bit = self.unit_at(byte)
        return self.moved(word, bit + shift, target, repeats * (2**plane.width - 1))

    def bits(self, series: Integers, index: int, repeats: int = 1) -> Value:
        """Join the planes of one integer or, with `repeats` of EACH_BYTE, of a quad of them."""
        parts = []
        filled = 0
        for plane in series.planes:
            parts.append(self.plane_bits(plane, index, filled, repeats))
            filled += plane.width
        return reduce(self.builder.or_, parts)

    def gathered(self, plane: Plane, first: int) -> Value:
        """Make a quad of four fields of the plane, wherever they lie."""
        builder = self.builder
        byte, shift = plane.places[first]
        if plane.places[first + 1] == (byte, shift + 1):
            word, bit = self.unit_at(byte)
            return builder.bitcast(builder.zext(emit_flags(builder, word, bit + shift), BYTES), INTS)
        return reduce(builder.or_, [self.plane_bits(plane, first + place, 8 * place) for place in range(QUAD)])

    def quad(self, column: int) -> Value:
        """Read the integers of four columns, before their zero is taken away."""
        series = self.block.integers
        if series.grid:
            return self.grid_quad(series.grid, column)
        if series.coding == "ternary":
            return self.ternary_quad(column)
        quad = self.bits(series, column, EACH_BYTE)
        if not series.table:
            return quad
        return best_set().look_up(self.builder, [level + series.zero for level in table_levels(series.table)], quad)

    def ternary_quad(self, column: int) -> Value:
        """Drop the earlier digits with a product that wraps around, and count the thirds in what is left."""
        builder = self.builder
        byte, digit = self.block.integers.planes[0].places[column]
        word, _ = self.unit_at(byte)
        fractions = builder.mul(builder.bitcast(word, BYTES), each_byte(3**digit))
        thirds = [builder.zext(builder.icmp_unsigned(">", fractions, each_byte(edge)), BYTES) for edge in (85, 170)]
        return builder.bitcast(builder.add(*thirds), INTS)

    def grid_quad(self, grid: Grid, column: int) -> Value:
        builder = self.builder
        quad = self.entry_quad(grid, column)
        if grid.nudges:
            part = column * len(grid.nudges.places) // self.block.columns
            is_down = builder.icmp_unsigned("!=", self.plane_bits(grid.nudges, part), ints(0))
            quad = builder.add(quad, builder.select(is_down, ints(-EACH_BYTE), ints(EACH_BYTE)))
        if grid.signs:
            signs = self.gathered(grid.signs, column // 32 * QUAD)
            signs = emit_even_bytes(builder, signs) if grid.signs.width == 7 else signs
            positive = builder.bitcast(quad, BYTES)
            negative = builder.sub(each_byte(2 * self.block.integers.zero), positive)
            quad = builder.bitcast(builder.select(emit_flags(builder, signs, column % 32), negative, positive), INTS)
        return quad

    def indexes(self, group: int) -> tuple[Value, Value]:
        """Read a group of four indexes into the grid, as a quad of their low bytes and one of their high bytes."""
        low, *high = [self.gathered(plane, QUAD * group) for plane in self.block.integers.planes]
        return low, high[0] if high else ints(0)

    def entry_quad(self, grid: Grid, column: int) -> Value:
        """Look up four columns in the grid, and keep the neighbours that are found with them."""
        if column not in self.found:
            quads = self.looked_up(grid, column)
            first = column - column % (QUAD * len(quads))
            self.found.update({first + QUAD * number: quad for number, quad in enumerate(quads)})
        return self.found[column]

    def looked_up(self, grid: Grid, column: int) -> list[Value]:
        """Find the quads around a column: those of a group of entries in registers, or else of one entry in memory."""
        entries = grid_bytes(grid, self.block.integers.zero)
        group_columns = QUAD * grid.width
        permute = best_set().look_up_entries
        if permute and len(entries) * grid.width <= LARGEST_PERMUTED_TABLE:
            return permute(self.builder, entries, *self.indexes(column // group_columns))
        columns = self.columns or range(self.block.columns)
        groups = range(columns[0] // group_columns, columns[-1] // group_columns + 1)
        if self.stored_indexes is None:
            self.stored_indexes = emit_store_indexes(self.builder, [self.indexes(group) for group in groups])
        number = (column - groups[0] * group_columns) // grid.width
        return emit_loaded_entry(self.builder, entries, self.stored_indexes, number)

    def block_float(self, place: int | Integers | None) -> Value:
        """Read the block's scale or offset."""
        builder = self.builder
        if place is None:
            return floats(1.0)
        if isinstance(place, Integers):
            return emit_widen_float16(builder, builder.trunc(self.bits(place, 0), ir.VectorType(I16, LANES)))
        if self.block.float_type == "e8m0":
            return emit_power_of_two(builder, self.unit_at(place)[0])
        return emit_load(builder, Format[self.block.float_type], self.address_of(place), self.lane)

    def factor(self, whole: Value, parts: Integers | None, column: int) -> Value:
        """Multiply the block's scale or offset by that of the column's part, if there are parts."""
        if not parts:
            return whole
        part = self.bits(parts, column * parts.length // self.block.columns)
        return self.builder.fmul(whole, emit_number(self.builder, parts, part))

    def scale(self, column: int) -> Value:
        whole = self.builder.fmul(self.block_float(self.block.scale), floats(self.block.fraction))
        return self.factor(whole, self.block.subscales, column)

    def offset(self, column: int) -> Value:
        """Read a column's offset, or give None for a type that has none."""
        if self.block.offset is None:
            return None
        offset = self.factor(self.block_float(self.block.offset), self.block.suboffsets, column)
        return self.builder.fneg(offset) if self.block.suboffsets else offset


def emit_regroup_bits(builder: Builder, stored: Block, tile: Value) -> None:
    """Move the bits of any plane that `in_quads` has changed. Such a plane fills one word."""
    tiled = in_quads(stored)
    for before, after in zip(stored.integers.planes, tiled.integers.planes, strict=True):
        for lane in range(0, TILE_ROWS if before != after else 0, LANES):
            reader = TileReader(builder, tiled, tile, I64(lane))
            start = before.runs[0].start
            word, _ = reader.unit_at(start)
            sources, targets = ([8 * (byte - start) + bit for byte, bit in plane.places] for plane in (before, after))
            bits = [reader.moved(word, source, target, 1) for source, target in zip(sources, targets, strict=True)]
            emit_put(builder, reader.address_of(start), reader.lane, reduce(builder.or_, bits))


def emit_transposed_words(builder: Builder, rows: Sequence[Value], start: int, count: int) -> list[Value]:
    """Read `count` words of each of LANES rows, and give a vector for each word, with a row in each lane.

    Loading puts each row into the right part of a vector, which leaves few shuffles to do.
    """
    words = ir.VectorType(I32, count)
    sources = [pointer(builder, builder.add(row, I64(start)), words, I64(0)) for row in rows]
    loaded = [builder.load(source, typ=words, align=1) for source in sources]
    groups = [emit_joined(builder, loaded[first::QUAD]) for first in range(QUAD)]
    vectors = []
    for first in range(0, count, QUAD):
        lanes = INTS([lane // QUAD * count + first + lane % QUAD for lane in range(LANES)])
        vectors += emit_squares_turned(builder, *(builder.shuffle_vector(group, group, lanes) for group in groups))
    return vectors


def emit_squares_turned(builder: Builder, a: Value, b: Value, c: Value, d: Value) -> list[Value]:
    """Transpose each square of four words from each of the four vectors."""
    halves = ((0, 4, 1, 5), (2, 6, 3, 7))
    pairs = [(reordered(builder, a, b, picks), reordered(builder, c, d, picks)) for picks in halves]
    return [
        reordered(builder, first, second, picks) for first, second in pairs for picks in ((0, 1, 4, 5), (2, 3, 6, 7))
    ]


def emit_interleave(builder: Builder, block: Block, tile: Value, lane: Value, rows: Sequence[Value]) -> None:
    """Copy the blocks at the addresses in `rows` to a vector of a tile's rows, from `lane` on."""
    words: dict[int, Value] = {}  # by the byte of the block at which each starts
    for start, size in units(block):
        if start not in words and (size == 4 or start - 2 not in words):
            count = LANES // 2 if start + 2 * LANES <= block.nbytes else QUAD
            # Near the block's end, the words start earlier, by whole units of this size.
            first = start + min(block.nbytes - 4 * count - start, 0) // size * size
            vectors = emit_transposed_words(builder, rows, first, count)
            words.update({first + 4 * index: vector for index, vector in enumerate(vectors)})
        word = words[start] if start in words else builder.lshr(words[start - 2], ints(16))
        unit = ir.IntType(8 * size)
        target = builder.add(builder.add(tile, I64(TILE_ROWS * start)), builder.mul(lane, I64(size)))
        emit_put(builder, target, I64(0), builder.trunc(word, ir.VectorType(unit, LANES)))


@primitive(VOID, FORMAT, INT, INT, INT, INT)
def make_tile(builder: Builder, format: Format, tile: Value, first: Value, row_bytes: Value, rows: Value) -> None:
    """Tile the block at `first` and those below it. Past `rows` the last repeats, so nothing outside is read."""
    stored = FORMATS[format.name]
    if stored.rows == TILE_ROWS:
        return
    with each_vector(builder) as lane:
        last = builder.sub(rows, I64(1))
        numbers = [smaller(builder, builder.add(lane, I64(index)), last) for index in range(LANES)]
        blocks = [builder.add(first, builder.mul(number, row_bytes)) for number in numbers]
        emit_interleave(builder, stored.block, tile, lane, blocks)
    emit_regroup_bits(builder, stored.block, tile)


@inlined
def lines_ahead(format: Format, strip: int, block: int, blocks: int) -> int:
    """Give the address of a tile's worth of memory to fetch while this block is read.

    Without tiles, a block lies all over its strip. So the next strip is fetched, in the order of memory.
    """
    address: int = strip + (block + (1 if is_tiled(format) else blocks)) * TILE_ROWS * block_bytes(format)
    return address


@inlined
def tile_at(format: Format, strip: int, block: int, blocks: int, rows: int, room: int) -> int:
    """Return the address of a tile of the `strip` of 16 rows. If the format has none, one is made in the `room`."""
    size: int = block_bytes(format)
    if is_tiled(format):
        return strip + block * TILE_ROWS * size
    make_tile(format, room, strip + block * size, blocks * size, rows)
    return room


def arrange(start: int, end: int, a: Pack, scratch: int) -> None:
    """Put a matrix of a file's blocks into tiles. An item is a strip of rows."""
    size = block_bytes(a.format)
    blocks = a.width // block_columns(a.format)
    for item in range(start, end):
        strip = item * TILE_ROWS * blocks * size
        for block in range(blocks):
            tile = a.out + strip + block * TILE_ROWS * size
            for line in range(0, TILE_ROWS * size, 64):
                prefetch(lines_ahead(a.format, a.matrix + strip, block, blocks) + line)
            make_tile(a.format, tile, a.matrix + strip + block * size, blocks * size, TILE_ROWS)


@primitive(VOID, FORMAT, INT, INT, INT)
def widen_block(builder: Builder, format: Format, out: Value, tile: Value, row: Value) -> None:
    """Write the values of one row of a tile, as floats."""
    block = block_of(format)
    reader = TileReader(builder, block, tile, builder.and_(row, I64(-LANES)))
    lane = builder.and_(row, I64(LANES - 1))
    for first in range(0, block.columns, LANES):
        words = ir.VectorType(I32, LANES // QUAD)(None)
        for index in range(LANES // QUAD):
            word = builder.extract_element(reader.quad(first + QUAD * index), lane)
            words = builder.insert_element(words, word, I32(index))
        integers = builder.sext(builder.bitcast(words, ir.VectorType(I8, LANES)), INTS)
        integers = builder.sitofp(builder.sub(integers, ints(block.integers.zero)), FLOATS)
        values = builder.fmul(integers, emit_splat(builder, builder.extract_element(reader.scale(first), lane)))
        if block.offset is not None:
            values = builder.fadd(values, emit_splat(builder, builder.extract_element(reader.offset(first), lane)))
        emit_put(builder, out, I64(first), values)
