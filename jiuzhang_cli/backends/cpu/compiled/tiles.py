"""Reading and making tiles: one block of each of 16 rows, interleaved as `machines/packing.py` describes.

Rows lie along the vector lanes. The instructions for each format are written from its entry in `machines/blocks.py`.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import NamedTuple

from llvmlite import ir

from jiuzhang_cli.backends.cpu.compiled.arguments import PACKED_FORMATS, Format, Pack
from jiuzhang_cli.backends.cpu.compiled.instruction_sets import SIGNED_BITS, best_set, emit_joined
from jiuzhang_cli.backends.cpu.compiled.language import (
    FORMAT,
    I8,
    I32,
    I64,
    INT,
    VOID,
    Builder,
    Value,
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
    ints,
    prefetch,
)
from jiuzhang_cli.machines.blocks import Block, Integers, Plane
from jiuzhang_cli.machines.packing import FORMATS, TILE_ROWS, in_quads, units

QUAD = 4
EACH_BYTE = 0x01010101
LARGEST_TILE_BYTES = TILE_ROWS * max(format.block.nbytes for format in FORMATS.values())


def block_of(format: Format) -> Block:
    """As it lies in a tile."""
    return in_quads(FORMATS[format.name].block)


def weight_bits(block: Block) -> int:
    return SIGNED_BITS if block.integers.table else sum(plane.width for plane in block.integers.planes)


block_columns = format_constant({format: FORMATS[format.name].columns for format in PACKED_FORMATS})
block_bytes = format_constant({format: FORMATS[format.name].block.nbytes for format in PACKED_FORMATS})
is_tiled = format_constant({format: 1 for format in PACKED_FORMATS if FORMATS[format.name].rows == TILE_ROWS})


def places(plane: Plane) -> list[tuple[int, int]]:
    """The byte and the shift of each integer's bits."""
    return [(run.start + index, run.shift) for run in plane.runs for index in range(run.length)]


@contextmanager
def each_vector(builder: Builder) -> Iterator[Value]:
    """Loop over the vectors of a tile's rows, and give the first row of each."""
    with rolled_loop(builder, I64(TILE_ROWS // LANES)) as vector:
        yield builder.mul(vector, I64(LANES))


class TileReader(NamedTuple):
    """Writes the instructions that read a vector of a tile's rows, from `lane` on."""

    builder: Builder
    block: Block
    tile: Value
    lane: Value

    def unit_at(self, byte: int) -> tuple[Value, int]:
        """The word, or half of one, that holds this byte of the block, and the bit of it at which the byte starts."""
        start, size = next(unit for unit in units(self.block) if byte < sum(unit))
        element = ir.IntType(8 * size)
        lanes = ir.VectorType(element, LANES)
        source = pointer(self.builder, self.address_of(start), element, self.lane)
        stored = self.builder.load(self.builder.bitcast(source, lanes.as_pointer()), typ=lanes, align=1)
        return self.builder.zext(stored, INTS), 8 * (byte - start)

    def address_of(self, unit_start: int) -> Value:
        return self.builder.add(self.tile, I64(TILE_ROWS * unit_start))

    def moved(self, word: Value, source: int, target: int, mask: int) -> Value:
        """The word's bits under `mask` from bit `source` on, put at bit `target`."""
        shift = self.builder.shl if target > source else self.builder.lshr
        return self.builder.and_(shift(word, ints(abs(target - source))), ints(mask << target))

    def bits(self, series: Integers, index: int, repeats: int = 1) -> Value:
        """Of one integer, or with `repeats` of EACH_BYTE, of a quad of them."""
        parts = []
        filled = 0
        for plane in series.planes:
            byte, shift = places(plane)[index]
            word, bit = self.unit_at(byte)
            parts.append(self.moved(word, bit + shift, filled, repeats * (2**plane.width - 1)))
            filled += plane.width
        return reduce(self.builder.or_, parts)

    def quad(self, column: int) -> Value:
        """The integers of four columns, before their zero is taken away."""
        series = self.block.integers
        quad = self.bits(series, column, EACH_BYTE)
        return best_set().look_up(self.builder, series.table, quad) if series.table else quad

    def factor(self, start: int, parts: Integers | None, column: int) -> Value:
        builder = self.builder
        factor = emit_load(builder, Format[self.block.float_type], self.address_of(start), self.lane)
        if not parts:
            return factor
        part = self.bits(parts, column * parts.length // self.block.columns)
        if parts.is_signed:
            part = builder.ashr(builder.shl(part, ints(24)), ints(24))
        return builder.fmul(factor, builder.sitofp(builder.sub(part, ints(parts.zero)), FLOATS))

    def scale(self, column: int) -> Value:
        return self.factor(self.block.scale, self.block.subscales, column)

    def offset(self, column: int) -> Value:
        """None for a type that has no offset."""
        if self.block.offset is None:
            return None
        offset = self.factor(self.block.offset, self.block.suboffsets, column)
        return self.builder.fneg(offset) if self.block.suboffsets else offset


def emit_regroup_bits(builder: Builder, stored: Block, tile: Value) -> None:
    """Moves the bits of any plane that `in_quads` has changed. Such a plane fills one word."""
    tiled = in_quads(stored)
    for before, after in zip(stored.integers.planes, tiled.integers.planes, strict=True):
        for lane in range(0, TILE_ROWS if before != after else 0, LANES):
            reader = TileReader(builder, tiled, tile, I64(lane))
            start = before.runs[0].start
            word, _ = reader.unit_at(start)
            sources, targets = ([8 * (byte - start) + bit for byte, bit in places(plane)] for plane in (before, after))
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

    def mixed(first: Value, second: Value, *picks: int) -> Value:
        lanes = [group + pick % QUAD + pick // QUAD * LANES for group in range(0, LANES, QUAD) for pick in picks]
        return builder.shuffle_vector(first, second, INTS(lanes))

    pairs = [(mixed(a, b, *picks), mixed(c, d, *picks)) for picks in ((0, 4, 1, 5), (2, 6, 3, 7))]
    return [mixed(*pair, *picks) for pair in pairs for picks in ((0, 1, 4, 5), (2, 3, 6, 7))]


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
    """The address of a tile of the `strip` of 16 rows. If the format has none, one is made in the `room`."""
    size: int = block_bytes(format)
    if is_tiled(format):
        return strip + block * TILE_ROWS * size
    make_tile(format, room, strip + block * size, blocks * size, rows)
    return room


def arrange(start: int, end: int, a: Pack, scratch: int) -> None:
    """Puts a matrix of a file's blocks into tiles. An item is a strip of rows."""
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
    """The values of one row of a tile, as floats."""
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
