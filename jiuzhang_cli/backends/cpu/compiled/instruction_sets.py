"""Integer dot products and table look-ups, in the best instructions that the processor has.

They work on quads: vectors in which each 32-bit lane holds four bytes. Integer sums are exact, so every set gives the
same sums. Tests can run only the sets of their own processor, so `best_set` first compares its choice with the
portable code.
"""

import ctypes
import zlib
from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from typing import NamedTuple

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils

from jiuzhang_cli.backends.cpu.compiled.language import I8, I16, I32, I64, Builder, Value, call, pointer
from jiuzhang_cli.backends.cpu.compiled.scalars import emit_stack
from jiuzhang_cli.backends.cpu.compiled.vectors import FEATURES, INTS, LANES, emit_put, ints

BYTES = ir.VectorType(I8, 4 * LANES)
SHORTS = ir.VectorType(I16, 2 * LANES)
QUAD = 4
EACH_BYTE = 0x01010101
LARGEST_INPUT = 127
# Weights of this many bits are signed. Narrower ones are not.
SIGNED_BITS = 8
# In bytes. To permute all of a larger table takes longer than to load its entries one by one.
LARGEST_PERMUTED_TABLE = 2048

# Takes the builder, the sums so far, quads of weights, as many quads of signed inputs, and the weights' count of bits.
Dot = Callable[[Builder, Value, Sequence[Value], Sequence[Value], int], Value]
# Takes the builder, sixteen signed bytes, and a quad of indexes into them.
LookUp = Callable[[Builder, Sequence[int], Value], Value]
# Takes the builder, a table whose entries are one or two quads each, and the low and the high bytes of a quad of
# indexes into it. Gives the quads of those four entries, in order.
LookUpEntries = Callable[[Builder, Sequence[bytes], Value, Value], list[Value]]


class InstructionSet(NamedTuple):
    features: tuple[str, ...]  # that it needs, in LLVM's words
    dot: Dot
    look_up: LookUp
    signed_excess: int = 0  # its products take every signed weight to be larger by this much
    # Beside signed weights, an even input and the next may add up to at most 128 in size, or their products overflow.
    limits_pairs: bool = False
    look_up_entries: LookUpEntries | None = None  # in registers, for a table of up to LARGEST_PERMUTED_TABLE


def emit_joined(builder: Builder, pieces: Sequence[Value]) -> Value:
    """Join equal vectors end to end. Their count is a power of two."""
    while len(pieces) > 1:
        length = 2 * pieces[0].type.count
        places = ir.VectorType(I32, length)(list(range(length)))
        pieces = [builder.shuffle_vector(*pair, places) for pair in zip(pieces[::2], pieces[1::2], strict=True)]
    return pieces[0]


def in_registers(builder: Builder, name: str, result: Value, *operands: Value) -> Value:
    """Call an intrinsic that gives a `result`, which may be narrower than a vector, on each piece of the operands."""
    count = LANES * I32.width // (result.count * result.element.width)

    def piece(vector: Value, index: int) -> Value:
        length = vector.type.count // count
        places = list(range(index * length, (index + 1) * length))
        return builder.shuffle_vector(vector, vector, ir.VectorType(I32, length)(places))

    pieces = [call(builder, name, result, *(piece(operand, index) for operand in operands)) for index in range(count)]
    return emit_joined(builder, pieces)


def signed_halves(builder: Builder, vector: Value) -> tuple[Value, Value]:
    """Split each element into its low and its high half, each as an element."""
    half = vector.type([vector.type.element.width // 2] * vector.type.count)
    return builder.ashr(builder.shl(vector, half), half), builder.ashr(vector, half)


def portable_dot(builder: Builder, sums: Value, weights: Sequence[Value], inputs: Sequence[Value], bits: int) -> Value:
    """Multiply in 16 bits, as every processor can in vectors. Two products of bytes fit in them."""
    for quads in zip(weights, inputs, strict=True):
        weight_bytes, input_bytes = (signed_halves(builder, builder.bitcast(quad, SHORTS)) for quad in quads)
        pairs = builder.add(*map(builder.mul, weight_bytes, input_bytes))
        sums = builder.add(sums, builder.add(*signed_halves(builder, builder.bitcast(pairs, INTS))))
    return sums


def x86_factors(builder: Builder, weight: Value, x: Value, bits: int) -> tuple[Value, Value]:
    """Make the weights unsigned and keep the inputs signed, as x86 wants. That adds 128 to a signed weight."""
    unsigned = builder.xor(weight, ints(0x80808080)) if bits == SIGNED_BITS else weight
    return builder.bitcast(unsigned, BYTES), builder.bitcast(x, BYTES)


def avx2_pairs(builder: Builder, weight: Value, x: Value, bits: int) -> Value:
    """Multiply a quad of weights by one of inputs, and add each pair of products into 16 bits."""
    factors = x86_factors(builder, weight, x, bits)
    return in_registers(builder, "llvm.x86.avx2.pmadd.ub.sw", ir.VectorType(I16, 16), *factors)


def avx2_widened(builder: Builder, shorts: Value) -> Value:
    """Add each pair of 16-bit sums into 32 bits."""
    ones = SHORTS([1] * SHORTS.count)
    return in_registers(builder, "llvm.x86.avx2.pmadd.wd", ir.VectorType(I32, 8), shorts, ones)


def avx2_dot(builder: Builder, sums: Value, weights: Sequence[Value], inputs: Sequence[Value], bits: int) -> Value:
    """Add pairs of products into 16 bits, and keep the sums there for as long as they must fit."""
    pairs = [avx2_pairs(builder, weight, x, bits) for weight, x in zip(weights, inputs, strict=True)]
    at_once = max(2**15 // (2 * LARGEST_INPUT * 2**bits), 1)
    for first in range(0, len(pairs), at_once):
        sums = builder.add(sums, avx2_widened(builder, reduce(builder.add, pairs[first : first + at_once])))
    return sums


def vnni_dot(builder: Builder, sums: Value, weights: Sequence[Value], inputs: Sequence[Value], bits: int) -> Value:
    for weight, x in zip(weights, inputs, strict=True):
        factors = x86_factors(builder, weight, x, bits)
        sums = call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", INTS, sums, *factors)
    return sums


def arm_dot(builder: Builder, sums: Value, weights: Sequence[Value], inputs: Sequence[Value], bits: int) -> Value:
    for quads in zip(weights, inputs, strict=True):
        factors = (builder.bitcast(quad, BYTES) for quad in quads)
        sums = in_registers(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", ir.VectorType(I32, 4), sums, *factors)
    return sums


def portable_look_up(builder: Builder, table: Sequence[int], indexes: Value) -> Value:
    index_bytes = builder.bitcast(indexes, BYTES)
    found = BYTES(None)
    for index, entry in enumerate(table):
        is_entry = builder.icmp_unsigned("==", index_bytes, BYTES([index] * BYTES.count))
        found = builder.select(is_entry, BYTES([entry] * BYTES.count), found)
    return builder.bitcast(found, INTS)


def shuffled(name: str, nbytes: int, builder: Builder, table: Sequence[int], indexes: Value) -> Value:
    """Look up with the intrinsic that shuffles a register of `nbytes`, sixteen bytes at a time."""
    tables = BYTES(list(table) * (BYTES.count // len(table)))
    found = in_registers(builder, name, ir.VectorType(I8, nbytes), tables, builder.bitcast(indexes, BYTES))
    return builder.bitcast(found, INTS)


def reordered(builder: Builder, first: Value, second: Value, picks: Sequence[int]) -> Value:
    """Pick elements of two vectors. The picks are for the first group of each, and every other group follows them."""
    count = first.type.count
    size = len(picks)
    places = [group + pick % size + pick // size * count for group in range(0, count, size) for pick in picks]
    return builder.shuffle_vector(first, second, ir.VectorType(I32, count)(places))


def emit_table(builder: Builder, content: bytes) -> Value:
    """Return the address of constant bytes, which the module holds once."""
    name = f"table_{zlib.crc32(content)}"
    if name not in builder.module.globals:
        constant = cgutils.global_constant(builder.module, name, cgutils.make_bytearray(content))
        constant.align = 64
    return builder.ptrtoint(builder.module.globals[name], I64)


def interleaved(builder: Builder, kind: Value, first: Value, second: Value) -> list[Value]:
    """Interleave the elements of two vectors. The first result has the first half of each 16 bytes, as on x86."""
    size = 128 // kind.element.width
    picks = [index + side for index in range(size) for side in (0, size)]
    first, second = (builder.bitcast(vector, kind) for vector in (first, second))
    return [reordered(builder, first, second, half) for half in (picks[:size], picks[size:])]


def interleaved_places(count: int, group: int) -> list[int]:
    """List the elements of a vector in the order of `interleaved`: each group's first half, and then each second."""
    return sorted(range(count), key=lambda place: place % group >= group // 2)


def turned(builder: Builder, quad: Value) -> Value:
    """Transpose each square of four lanes by four bytes."""
    quad = builder.bitcast(quad, BYTES)
    return reordered(builder, quad, quad, [QUAD * lane + place for place in range(QUAD) for lane in range(QUAD)])


def emit_store_indexes(builder: Builder, groups: Sequence[tuple[Value, Value]]) -> Value:
    """Store groups of four indexes on the stack in 16 bits, and return their address.

    A group is a quad of low bytes and a quad of high bytes. All are stored before any is read, since a load that
    closely follows its store has to wait for it.
    """
    stored = emit_stack(builder, 2 * len(groups) * BYTES.count)
    for number, group in enumerate(groups):
        halves = interleaved(builder, BYTES, *(turned(builder, quad) for quad in group))
        emit_put(builder, stored, I64(2 * number * LANES), emit_joined(builder, halves))
    # This empty assembly tells LLVM that they may have changed. Otherwise it picks each out of its vector, slowly.
    builder.asm(ir.FunctionType(ir.VoidType(), [I64]), "", "r,~{memory}", [stored], side_effect=True)
    return stored


def emit_load_indexes(builder: Builder, stored: Value, number: int) -> list[Value]:
    """Load each lane's index of that number, from what `emit_store_indexes` wrote."""
    group, place = divmod(number, QUAD)
    order = interleaved_places(BYTES.count, 16)
    indexes = []
    for lane in range(0, LANES, 2):  # loads are scarce, so each takes two indexes
        first = group * BYTES.count + order.index(lane // QUAD * 16 + place * QUAD + lane % QUAD)
        pair = builder.load(pointer(builder, stored, I32, I64(first // 2)), typ=I32)
        indexes += [builder.zext(index, I64) for index in (builder.trunc(pair, I16), builder.lshr(pair, I32(16)))]
    return indexes


def emit_loaded_entry(builder: Builder, entries: Sequence[bytes], stored: Value, number: int) -> list[Value]:
    """Load each lane's entry for one of the `stored` indexes, as quads. Most processors' gathers are slower."""
    indexes = emit_load_indexes(builder, stored, number)
    table = emit_table(builder, b"".join(entries))
    entry = ir.IntType(8 * len(entries[0]))
    is_one_quad = entry == I32
    found = ir.VectorType(entry, LANES)(ir.Undefined)
    for slot, lane in enumerate(range(LANES) if is_one_quad else interleaved_places(LANES, QUAD)):
        value = builder.load(pointer(builder, table, entry, indexes[lane]), typ=entry)
        found = builder.insert_element(found, value, I32(slot))
    if is_one_quad:
        return [found]
    words = builder.bitcast(found, ir.VectorType(I32, 2 * LANES))
    low, high = (builder.shuffle_vector(words, words, INTS(list(range(first, first + LANES)))) for first in (0, LANES))
    return [reordered(builder, low, high, range(quad, 2 * QUAD, 2)) for quad in (0, 1)]


def vbmi_bytes(builder: Builder, table: bytes, low: Value, high: Value) -> Value:
    """Look up 64 bytes in a table of 128, 256 or 512."""
    if len(table) == 2 * BYTES.count:
        first, second = (BYTES(list(half)) for half in (table[: BYTES.count], table[BYTES.count :]))
        return call(builder, "llvm.x86.avx512.vpermi2var.qi.512", BYTES, first, low, second)
    middle = len(table) // 2
    if middle == 256:
        is_upper = builder.icmp_unsigned("!=", high, BYTES(None))
    else:
        is_upper = builder.icmp_signed("<", low, BYTES(None))
    return builder.select(
        is_upper, *(vbmi_bytes(builder, half, low, high) for half in (table[middle:], table[:middle]))
    )


def vbmi_entries(builder: Builder, entries: Sequence[bytes], low: Value, high: Value) -> list[Value]:
    """Look up the entries' first bytes, then their second, and so on, and interleave the results.

    Interleaving turns each square of 4x4 bytes, so the indexes are turned beforehand.
    """

    low, high = turned(builder, low), turned(builder, high)
    high_halves = {byte & 0xF0 for entry in entries for byte in entry}

    def looked_up(*columns: Sequence[int]) -> list[Value]:
        return interleaved(builder, BYTES, *(vbmi_bytes(builder, bytes(column), low, high) for column in columns))

    def first_and_last_pairs(a: bytes, b: bytes, c: bytes, d: bytes) -> list[list[Value]]:
        """Look up four columns of the table. If only their low halves differ, two of them share a look-up."""
        if len(high_halves) > 1:
            return [looked_up(a, b), looked_up(c, d)]
        shared = [[x & 15 | (y & 15) << 4 for x, y in zip(*pair, strict=True)] for pair in ((a, c), (b, d))]
        both = [builder.bitcast(vector, INTS) for vector in looked_up(*shared)]
        mask, common = ints(15 * EACH_BYTE), ints(min(high_halves) * EACH_BYTE)
        return [
            [builder.or_(builder.and_(builder.lshr(x, ints(shift)), mask), common) for x in both] for shift in (0, 4)
        ]

    columns = [bytes(column) for column in zip(*entries, strict=True)]
    by_word = []
    for first in range(0, len(columns), QUAD):
        pairs = zip(*first_and_last_pairs(*columns[first : first + QUAD]), strict=True)
        by_word.append([quad for pair in pairs for quad in interleaved(builder, SHORTS, *pair)])
    return [builder.bitcast(quad, INTS) for entry in zip(*by_word, strict=True) for quad in entry]


avx2_look_up = partial(shuffled, "llvm.x86.avx2.pshuf.b", 32)
avx512_look_up = partial(shuffled, "llvm.x86.avx512.pshuf.b.512", 64)
arm_look_up = partial(shuffled, "llvm.aarch64.neon.tbl1.v16i8", 16)

PORTABLE = InstructionSet((), portable_dot, portable_look_up)
AVX512 = InstructionSet(("+avx512vnni", "+avx512bw"), vnni_dot, avx512_look_up, signed_excess=128)
# The best first.
INSTRUCTION_SETS = {
    "AVX-512 VBMI": AVX512._replace(features=(*AVX512.features, "+avx512vbmi"), look_up_entries=vbmi_entries),
    "AVX-512 VNNI": AVX512,
    "AVX-VNNI": InstructionSet(("+avxvnni",), vnni_dot, avx2_look_up, signed_excess=128),
    "AVX2": InstructionSet(("+avx2",), avx2_dot, avx2_look_up, signed_excess=128, limits_pairs=True),
    "ARM dot product": InstructionSet(("+dotprod",), arm_dot, arm_look_up),
}

TRIAL_QUADS = 8
UNSIGNED_BITS = (4, 5, 6, 7)  # fewer than four take the same instructions as four
TRIAL_TABLE = tuple(range(-128, 128, 17))
TRIAL_ENTRIES = [(index * 0x9E3779B1 % 2**32).to_bytes(QUAD) for index in range(512)]


def trial_module(tried: InstructionSet) -> ir.Module:
    """Build `trial(out, weights, inputs)`, which writes a vector for each count of bits, and then the look-ups.

    Signed weights meet inputs of half the size, which is within any set's limit on pairs.
    """
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * 3), "trial")
    builder = ir.IRBuilder(function.append_basic_block())
    out, *sources = function.args
    weights, inputs = (
        [builder.load(pointer(builder, source, INTS, I64(quad)), typ=INTS, align=1) for quad in range(TRIAL_QUADS)]
        for source in sources
    )

    def lowest(bits: int) -> list[Value]:
        return [builder.and_(quad, ints(EACH_BYTE * (2**bits - 1))) for quad in weights]

    halved = [builder.bitcast(builder.ashr(builder.bitcast(x, BYTES), BYTES([1] * BYTES.count)), INTS) for x in inputs]
    halved_sums = portable_dot(builder, ints(0), [ints(EACH_BYTE)] * TRIAL_QUADS, halved, 1)
    results = [tried.dot(builder, ints(0), lowest(bits), inputs, bits) for bits in UNSIGNED_BITS]
    start = builder.mul(halved_sums, ints(-tried.signed_excess))
    results.append(tried.dot(builder, start, weights, halved, SIGNED_BITS))
    results.append(tried.look_up(builder, TRIAL_TABLE, lowest(4)[0]))
    indexes = inputs[0], lowest(1)[0]
    if tried.look_up_entries:
        results += tried.look_up_entries(builder, TRIAL_ENTRIES, *indexes)
    else:
        stored = emit_store_indexes(builder, [indexes])
        for number in range(QUAD):
            results += emit_loaded_entry(builder, TRIAL_ENTRIES, stored, number)
    for index, result in enumerate(results):
        emit_put(builder, out, I64(index * LANES), result)
    builder.ret_void()
    return module


def trial_results(tried: InstructionSet) -> np.ndarray:
    """Run the set on random bytes, and on the extremes at which a sum could overflow."""
    target = binding.Target.from_triple(binding.get_process_triple())
    machine = target.create_target_machine(numba.config.CPU_NAME, numba.config.CPU_FEATURES, opt=1, jit=True)
    with binding.create_mcjit_compiler(binding.parse_assembly(str(trial_module(tried))), machine) as engine:
        engine.finalize_object()
        trial = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(engine.get_function_address("trial"))
        random = np.random.default_rng(0)
        shape = (8, TRIAL_QUADS, LANES, 4)
        weights = random.integers(-128, 128, shape, np.int8)
        inputs = random.integers(-LARGEST_INPUT, LARGEST_INPUT + 1, shape, np.int8)
        weights[0, :, :6] = np.array([-128, -128, -1, -1, 127, 127])[:, None]
        inputs[0, :, :6] = np.array([-LARGEST_INPUT, LARGEST_INPUT] * 3)[:, None]
        results = np.empty((len(weights), len(UNSIGNED_BITS) + 2 + QUAD, LANES), np.int32)
        for arrays in zip(results, weights, inputs, strict=True):
            trial(*(array.ctypes.data for array in arrays))
    return results


@cache
def best_set() -> InstructionSet:
    """Choose the first set that this processor has, and that gives just what the portable code does."""
    for candidate in INSTRUCTION_SETS.values():
        is_present = all(feature in FEATURES for feature in candidate.features)
        if is_present and np.array_equal(trial_results(candidate), trial_results(PORTABLE)):
            return candidate
    return PORTABLE
